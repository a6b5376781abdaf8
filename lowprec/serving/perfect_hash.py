"""A minimal perfect hash, whose lookup is a few integer ops and one read.

An id's hash picks a bucket of about two ids. Each bucket has a *pilot*, a number that is mixed into
its ids' hashes to pick their slots. Pilots are found by trial, for the fullest buckets first, so that
no two ids get one slot and no slot is left over.
"""

import mmap
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels.memory import empty_table
from lowprec.kernels.streams import derive, signed
from lowprec.serving.capture import is_captured

CHUNK = 2**15  # ids or buckets at a time, which bounds the memory that a build needs
MAX_IDS = 2**31 - 1

_SPREAD = 0x2545F4914F6CDD1D  # the odd multiplier in `_slots`
_LEAST_TRIALS = 2**12  # a round with fewer would spend its time in Python
_MOST_ROUNDS = 2**12
_ATTEMPTS = 16


class PerfectHash(NamedTuple):
    """``ids[slots(id)] == id`` for each id that it was built on. ``ids`` and ``pilots`` end with a spare."""

    ids: Tensor
    pilots: Tensor
    multiplier: Tensor


def slots(ids: Tensor, multiplier: Tensor, pilots: Tensor, count: int) -> Tensor:
    """Return a slot below ``count`` for each int64, or 0 if there are no slots."""
    hashes = _hashes(ids, multiplier)
    return _slots(hashes ^ pilots.index_select(0, _scaled(hashes, count // 2 + 1)), count)


def slots_in_bank(ids: Tensor, line: list[Tensor], pilots: Tensor) -> Tensor:
    """As ``slots``, where ``line`` has the words of each id's table: see ``arrays``."""
    hashes = _hashes(ids, line[0])
    piloted = hashes.bitwise_xor_(taken(pilots, within(hashes, line[1], line[2])))
    return within(piloted.mul_(0x2545F4914F6CDD1D), line[3], line[4])


def taken(values: Tensor, places: Tensor) -> Tensor:
    """Return ``values[places]``. torch gives each line of a gather to one thread, so a long one is cut.."""
    if is_captured() or not places.is_cpu or places.size(0) < 32768:
        return values.gather(0, places)
    spare = -places.size(0) % 16
    lines = (torch.cat([places, places[:spare]]) if spare else places).view(16, -1)
    return values.expand(16, -1).gather(1, lines).view(-1)[: places.size(0)]


def within(hashes: Tensor, length: Tensor, bias: Tensor) -> Tensor:
    """Map the range of int64 onto a run, in order."""
    return torch.addcmul(bias, hashes >> 32, length) >> 32


def build(ids: Tensor, room: int = 0) -> PerfectHash:
    """Return the hash of distinct ids, whatever their order. Its tensors have ``room`` for that many."""
    if len(ids) > MAX_IDS:
        raise ValueError(f"a frozen table holds at most {MAX_IDS:,} ids, but this one has {len(ids):,}")
    room = max(room, len(ids))
    for attempt in range(_ATTEMPTS):
        multiplier = ids.new_tensor([signed(derive(attempt) | 1)])
        pilots = empty_table([room // 2 + 2], torch.int64, "cpu").zero_()
        if _find_pilots_(pilots[: len(ids) // 2 + 1], ids, multiplier):
            placed = empty_table([room + 1], torch.int64, "cpu").zero_()
            for some in ids.split(CHUNK):
                placed[slots(some, multiplier, pilots, len(ids))] = some
            return PerfectHash(placed, pilots, multiplier)
    raise ValueError("the table is damaged: an id appears in it more than once")


def scratch(count: int, dtype: torch.dtype) -> Tensor:
    """Return zeros whose memory goes back to the system when they are freed. The allocator's may not."""
    return torch.frombuffer(
        mmap.mmap(-1, (count + 1) * dtype.itemsize, access=mmap.ACCESS_COPY), dtype=dtype
    )[:count]


def _hashes(ids: Tensor, multiplier: Tensor) -> Tensor:
    product = ids * multiplier
    return (product ^ (product >> 32)).mul_(0x5851F42D4C957F2D)


def _slots(piloted: Tensor, count: int) -> Tensor:
    return _scaled(piloted * 0x2545F4914F6CDD1D, count)


def _scaled(hashes: Tensor, count: int) -> Tensor:
    """Map the range of int64 onto ``range(count)``, in order."""
    return ((hashes >> 32) + 0x80000000) * count >> 32


def _find_pilots_(pilots: Tensor, ids: Tensor, multiplier: Tensor) -> bool:
    """Fill in each bucket's pilot. Return False if this multiplier will not do."""
    hashes = scratch(len(ids), torch.int64)
    for some, out in zip(ids.split(CHUNK), hashes.split(CHUNK), strict=True):
        out.copy_(_hashes(some, multiplier))
    ordered = hashes.numpy()
    ordered.sort()  # which brings each bucket's together
    if (ordered[1:] == ordered[:-1]).any():
        return False
    starts = scratch(len(pilots) + 1, torch.int32).numpy()
    for some in hashes.split(CHUNK):
        np.add.at(starts[1:], _scaled(some, len(pilots)).numpy(), np.int32(1))
    sizes = starts[1:].astype(np.min_scalar_type(starts.max()))
    starts.cumsum(out=starts)

    is_taken, random = scratch(len(ids), torch.bool).numpy(), np.random.default_rng(0)
    for size in range(sizes.max(), 1, -1):
        for buckets in _in_chunks(sizes == size):
            members = ordered[starts[buckets] + np.arange(size)[:, None]]
            if (found := _place(members, is_taken, random)) is None:
                return False
            pilots.numpy()[buckets] = found

    # The last free slots would take for ever to hit by trial, but a lone id's pilot can be solved for.
    free, inverse = np.flatnonzero(~is_taken), signed(pow(_SPREAD, -1, 2**64))
    for buckets in _in_chunks(sizes == 1):
        targets, free = free[: len(buckets)], free[len(buckets) :]
        wanted = ((targets << 32) + len(ids) - 1) // len(ids) - 2**31 << 32
        pilots.numpy()[buckets] = ordered[starts[buckets]] ^ wanted * inverse
    return True


def _in_chunks(mask: np.ndarray) -> list[np.ndarray]:
    (places,) = mask.nonzero()
    return [places[first : first + CHUNK] for first in range(0, len(places), CHUNK)]


def _place(members: np.ndarray, is_taken: np.ndarray, random: np.random.Generator) -> np.ndarray | None:
    """Take free slots for each column of hashes, and return its pilot."""
    size, count = members.shape
    pilots, waiting = np.empty(count, np.int64), np.arange(count)
    for _ in range(_MOST_ROUNDS):
        repeats = min(_LEAST_TRIALS, len(is_taken)) // len(waiting) + 1
        trials = random.integers(-(2**63), 2**63, (len(waiting), repeats))
        wanted = _slots(torch.from_numpy(members[:, waiting, None] ^ trials), len(is_taken)).numpy()
        fits = ~is_taken[wanted].any(0)
        (hopeful,) = fits.any(1).nonzero()
        chosen = fits[hopeful].argmax(1)
        claims = wanted[:, hopeful, chosen].T
        # Of all the claims on a slot, the first wins. A bucket is placed if all of its claims do.
        is_first = np.zeros(claims.size, bool)
        is_first[np.unique(claims.reshape(-1), return_index=True)[1]] = True
        wins = is_first.reshape(-1, size).all(1)
        is_taken[claims[wins]] = True
        pilots[waiting[hopeful[wins]]] = trials[hopeful[wins], chosen[wins]]
        if not len(waiting := np.delete(waiting, hopeful[wins])):
            return pilots
    return None
