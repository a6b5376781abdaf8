"""Admission policies, which keep rare ids from taking rows. An id not yet admitted is a miss."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from lowprec._checks import positive_int
from lowprec.kernels.host import idmap_for
from lowprec.kernels.streams import Purpose, derive
from lowprec.zch.idmap import hashed

_HASHES = 4
_MOST_COUNTED = 255


@dataclass(frozen=True)
class MinCount:
    """Admit an id at its ``n``-th sighting in training.

    Sightings are counted in a count-min sketch of one-byte counters. Whenever a quarter of them
    are in use all are halved, so old sightings fade and few ids (about 0.4%) are admitted early.

    Args:
        n: From 1 to 255. Repeats within a batch count.
        counters: The size of the sketch. By default four for each row, and at least 2**18.
    """

    n: int
    counters: int | None = None

    def __post_init__(self) -> None:
        positive_int("n", self.n, _MOST_COUNTED)
        if self.counters is not None:
            positive_int("counters", self.counters)


@dataclass(frozen=True)
class Probability:
    """Admit an id with probability ``p`` at each sighting in training. The table's seed decides."""

    p: float

    def __post_init__(self) -> None:
        if not (isinstance(self.p, Real) and 0 <= float(self.p) <= 1):
            raise ValueError(f"p must be a number from 0 to 1, got {self.p!r}")


Admission = MinCount | Probability


def lucky(policy: Probability, ids: Tensor, sightings: Tensor, seed: int, step: int) -> Tensor:
    """Return which of the distinct ``ids`` win at least one of their draws."""
    draws = (hashed(ids, derive(seed, Purpose.ADMISSION, step)) >> 10).double() * 2.0**-53
    return draws >= torch.pow(1.0 - policy.p, sightings.double())


class Sketch:
    """The counts behind ``MinCount``."""

    def __init__(self, counts: Tensor, in_use: int = 0) -> None:
        self.counts = counts
        self.in_use = in_use

    @classmethod
    def empty(cls, policy: MinCount, capacity: int) -> "Sketch":
        return cls(torch.zeros(cls.size(policy, capacity), dtype=torch.uint8, device="cpu"))

    @staticmethod
    def size(policy: MinCount, capacity: int) -> int:
        return policy.counters or max(4 * capacity, 2**18)

    def count(self, ids: Tensor, sightings: Tensor, seed: int) -> Tensor:
        """Add the sightings of the distinct ``ids``, and return their totals."""
        places = _places(ids, seed, len(self.counts))
        before = self.counts[places]
        totals = (before.amin(0) + sightings).clamp(max=_MOST_COUNTED)
        # Raising each counter only as far as the new total keeps shared counters low.
        self.counts.scatter_reduce_(0, places.view(-1), totals.byte().repeat(_HASHES), "amax")
        self.in_use += int((before == 0).sum())
        while 4 * self.in_use > len(self.counts):
            self.counts >>= 1
            self.in_use = int(self.counts.count_nonzero())
        return totals


class DeviceSketch:
    """A ``Sketch`` on a device. Only reading ``in_use`` waits for it."""

    def __init__(self, counts: Tensor, in_use: int = 0) -> None:
        self.counts = counts
        self._in_use = counts.new_full((), in_use, dtype=torch.int64)

    @property
    def in_use(self) -> int:
        return int(self._in_use)

    def count(self, ids: Tensor, sightings: Tensor, is_counted: Tensor, seed: int) -> Tensor:
        """Add the sightings where ``is_counted``, which marks distinct ids. Other totals are zero."""
        places = _places(ids, seed, len(self.counts))
        before = self.counts[places]
        totals = (before.amin(0) + sightings).clamp(max=_MOST_COUNTED) * is_counted
        self.counts.scatter_reduce_(0, places.view(-1), totals.byte().repeat(_HASHES), "amax")
        self._in_use += ((before == 0) & is_counted).sum()
        is_crowded = (4 * self._in_use > len(self.counts)) & is_counted.any()
        idmap_for(ids.device).fade_(self.counts, self._in_use, is_crowded)
        return totals


def _places(ids: Tensor, seed: int, size: int) -> Tensor:
    keys = [derive(seed, Purpose.ADMISSION, -1 - number) for number in range(_HASHES)]
    return torch.stack([hashed(ids, key) for key in keys]) % size
