"""Admission policies, which keep rare ids from taking rows. An id not yet admitted is a miss."""

from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor

from lowprec._checks import positive_int
from lowprec.kernels.idmaps import hashed
from lowprec.kernels.rules import MOST_COUNTED, SKETCH_HASHES
from lowprec.kernels.streams import Purpose, derive

_MOST_COUNTERS = 2**25


@dataclass(frozen=True)
class MinCount:
    """Admit an id at its ``n``-th sighting in training.

    Sightings are counted in a count-min sketch of one-byte counters. Whenever a quarter of them
    are in use all are halved, so old sightings fade and few ids (about 0.4%) are admitted early.

    Args:
        n: From 1 to 255. Repeats within a batch count.
        counters: The size of the sketch. By default four for each row, from 2**18 up to 2**25.
    """

    n: int
    counters: int | None = None

    def __post_init__(self) -> None:
        positive_int("n", self.n, MOST_COUNTED)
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


def sketch_size(policy: MinCount, capacity: int) -> int:
    """Return how many counters a table's sketch has."""
    # Ids land all over it, so unlike the rows it cannot be paid for as it fills.
    return policy.counters or min(max(4 * capacity, 2**18), _MOST_COUNTERS)


def for_saved_sketch(policy: MinCount, size: int, capacity: int) -> MinCount:
    """Return the policy that keeps a saved sketch of 0.1.0's default size, which had no limit."""
    is_kept = policy.counters is None and size == 4 * capacity > _MOST_COUNTERS
    return MinCount(policy.n, size) if is_kept else policy


def counters_of(ids: Tensor, seed: int, size: int) -> Tensor:
    """Return the places of each id's counters in a sketch, with a row for each hash."""
    return torch.stack([hashed(ids, key) for key in sketch_keys(seed)]) % size


def sketch_keys(seed: int) -> tuple[int, ...]:
    """Return the key of each of a sketch's hashes."""
    return tuple(derive(seed, Purpose.ADMISSION, -1 - number) for number in range(SKETCH_HASHES))
