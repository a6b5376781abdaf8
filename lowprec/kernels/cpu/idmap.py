"""The map from id to row. ``zch.index.host`` launches these kernels, and keeps their rows in range.

An id's hash picks a bucket, which is one cache line of 32-bit words::

    | 15 slots | how many ids have passed this bucket because it was full |

    a slot is 0, or  | spare bits of the hash | row + 1 |

``ids[row]`` settles whether a slot with the right hash is the right id, so no id is reserved. A slot
never moves, so threads can insert or erase side by side, and can search while others do.
"""

import math
from typing import Any, NamedTuple

import torch
from numba import float64, int64, uint32, uint64
from torch import Tensor

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu.compiler import Double, Doubles, Ints, inlined
from lowprec.kernels.cpu.launch import Kernel, address
from lowprec.kernels.cpu.simd import (
    LANES,
    address_of,
    atomic_add,
    atomic_replace,
    lane_bits,
    load,
    lowest_bit,
    pointer_at,
    prefetch,
    stack,
)

FIND_COST, CHANGE_COST = 32, 96  # for an id, in the time that rounding an element takes

_PASSED = LANES - 1
_SLOTS = (1 << _PASSED) - 1  # the lanes that are slots
_BATCH = 64  # ids whose cache misses overlap
_AHEAD = 16


class Index(NamedTuple):
    """The parts of an index's memory, inside a kernel."""

    buckets: Any
    num_buckets: int
    row_mask: int
    ids: Ints
    scores: Doubles
    occupied: Ints
    pinned: Ints


def hash_ids(ids: Tensor, key: int) -> Tensor:
    """See ``reference.idmap.hash_ids``."""
    hashes = torch.empty_like(ids)
    _hash([(ids.numel(), 2, address(hashes), address(ids, torch.int64), key)])
    return hashes


@Kernel
def find(first: int, last: int, header: Ints, wanted: Ints, rows: Ints, misses: Ints) -> None:
    """Write the row of each wanted id, or -1, and count the latter."""
    index, hashes, missed = opened(header), stack(int64, _BATCH), 0
    for start in range(first, last, _BATCH):
        count = min(_BATCH, last - start)
        for i in range(count):
            hashes[i] = mix(wanted[start + i])
            prefetch(_line(index, home(hashes[i], index.num_buckets)))
        for i in range(count):
            bucket = home(hashes[i], index.num_buckets)
            matches = _matches(index, bucket, hashes[i])
            row = _row_in(index, bucket, lowest_bit(matches | 1 << _PASSED))
            prefetch(address_of(index.ids) + 8 * row if matches else _line(index, bucket + 1))
            rows[start + i] = row if matches else -1 if index.buckets[LANES * bucket + _PASSED] == 0 else -2
        for i in range(start, start + count):
            if rows[i] == -2 or (rows[i] >= 0 and index.ids[rows[i]] != wanted[i]):
                rows[i] = row_of(index, wanted[i])
            missed += rows[i] < 0
    atomic_add(misses, 0, missed)


@Kernel
def lowest_free(_first: int, _last: int, header: Ints, rows: Ints, count: int) -> None:
    """Write the lowest ``count`` free rows. There must be that many."""
    occupied, row = opened(header).occupied, header[at.FIRST_FREE]
    for i in range(count):
        while has(occupied, row):
            row = (row | 63) + 1 if occupied[row >> 6] == -1 else row + 1
        rows[i] = row
        row += 1
    header[at.NEXT_FREE] = row


@Kernel
def unlink(first: int, last: int, header: Ints, rows: Ints) -> None:
    """Take the ids of distinct, occupied rows out of the buckets. ``vacate`` goes in the same call."""
    index, has_scores = opened(header), header[at.OCCUPIED] > header[at.SCORES]
    for i in range(first, last):
        prefetch(address_of(index.ids) + 8 * rows[min(i + 2 * _AHEAD, last - 1)])
        fetch_bucket(index, index.ids[rows[min(i + _AHEAD, last - 1)]])
        row = rows[i]
        hashed = mix(index.ids[row])
        bucket, slot = home(hashed, index.num_buckets), _tag(index, hashed) | row + 1
        while not _lanes_with(index, bucket, slot):
            atomic_add(index.buckets, LANES * bucket + _PASSED, -1)
            bucket = _next(index, bucket)
        index.buckets[LANES * bucket + lowest_bit(_lanes_with(index, bucket, slot))] = 0
        index.ids[row] = 0
        if has_scores:
            index.scores[row] = math.inf


@Kernel
def vacate(_first: int, _last: int, header: Ints, rows: Ints, count: int, reused: int) -> None:
    """Mark rows as free. The first ``reused`` of them are about to be taken again."""
    occupied = opened(header).occupied
    for i in range(count):
        put(occupied, rows[i], 0)
        header[at.FIRST_FREE] = min(header[at.FIRST_FREE], rows[i])
        if i >= reused:
            header[at.NEXT_FREE] = min(header[at.NEXT_FREE], rows[i])
    header[at.SIZE] -= count


@Kernel
def link(first: int, last: int, header: Ints, ids: Ints, rows: Ints, score: Double) -> None:
    """Put absent ids into the buckets, with free rows. ``occupy`` goes in the same call."""
    index, has_scores = opened(header), header[at.OCCUPIED] > header[at.SCORES]
    for i in range(first, last):
        ahead = min(i + _AHEAD, last - 1)
        fetch_bucket(index, ids[ahead])
        prefetch(address_of(index.ids) + 8 * rows[ahead])
        prefetch(address_of(index.scores) + 8 * rows[ahead])
        index.ids[rows[i]], hashed = ids[i], mix(ids[i])
        if has_scores:
            index.scores[rows[i]] = score
        bucket, slot = home(hashed, index.num_buckets), _tag(index, hashed) | rows[i] + 1
        while True:
            lanes = _lanes_with(index, bucket, 0)
            if not lanes:
                atomic_add(index.buckets, LANES * bucket + _PASSED, 1)
                bucket = _next(index, bucket)
            elif atomic_replace(index.buckets, LANES * bucket + lowest_bit(lanes), 0, slot):
                break


@Kernel
def occupy(_first: int, _last: int, header: Ints, rows: Ints, count: int) -> None:
    """Mark rows as taken. They must include all that ``lowest_free`` last gave."""
    occupied = opened(header).occupied
    for i in range(count):
        put(occupied, rows[i], 1)
    header[at.SIZE] += count
    header[at.FIRST_FREE] = header[at.NEXT_FREE]


@Kernel
def _hash(first: int, last: int, hashes: Ints, ids: Ints, key: int) -> None:
    for i in range(first, last):
        hashes[i] = mix(mix(ids[i]) ^ key)


@inlined
def opened(header: Ints) -> Any:
    """Return the ``Index`` whose memory starts with ``header``."""
    start = address_of(header)
    return Index(
        pointer_at(start + 8 * header[at.BUCKETS], uint32),
        header[at.NUM_BUCKETS],
        header[at.ROW_MASK],
        pointer_at(start + 8 * header[at.IDS], int64),
        pointer_at(start + 8 * header[at.SCORES], float64),
        pointer_at(start + 8 * header[at.OCCUPIED], int64),
        pointer_at(start + 8 * header[at.PINNED], int64),
    )


@inlined
def row_of(index: Index, wanted: int) -> int:
    """Return the row of an id, or -1."""
    hashed = mix(wanted)
    bucket = home(hashed, index.num_buckets)
    for _ in range(index.num_buckets):
        matches = _matches(index, bucket, hashed)
        while matches:
            row = _row_in(index, bucket, lowest_bit(matches))
            if row >= 0 and index.ids[row] == wanted:  # another thread may have emptied the slot
                return row
            matches &= matches - 1
        if not index.buckets[LANES * bucket + _PASSED]:
            break
        bucket = _next(index, bucket)
    return -1


@inlined
def fetch_bucket(index: Index, wanted: int) -> None:
    """Prefetch the bucket in which the search for an id begins."""
    prefetch(_line(index, home(mix(wanted), index.num_buckets)))


@inlined
def mix(value: int) -> int:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    x = uint64(value) + uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(x ^ (x >> uint64(31)))


@inlined
def home(hashed: int, size: int) -> int:
    """Return a place below ``size``, from the top half of a hash."""
    return int64((uint64(hashed) >> uint64(32)) * uint64(size) >> uint64(32))


@inlined
def has(bits: Ints, row: int) -> bool:
    """Return whether the bit of ``row`` is set."""
    return bits[row >> 6] >> (row & 63) & 1 != 0


@inlined
def put(bits: Ints, row: int, value: int) -> None:
    """Set the bit of ``row`` to ``value``."""
    bits[row >> 6] = bits[row >> 6] & ~(1 << (row & 63)) | value << (row & 63)


@inlined
def _matches(index: Index, bucket: int, hashed: int) -> int:
    """Return the lanes whose slots have the tag of this hash."""
    slots = _slots(index, bucket)
    return lane_bits(((slots ^ _tag(index, hashed)) - 1) < index.row_mask) & _SLOTS


@inlined
def _lanes_with(index: Index, bucket: int, slot: int) -> int:
    return lane_bits((_slots(index, bucket) ^ slot) < 1) & _SLOTS


@inlined
def _tag(index: Index, hashed: int) -> int:
    return hashed & 0xFFFFFFFF & ~index.row_mask


@inlined
def _row_in(index: Index, bucket: int, lane: int) -> int:
    return (int64(index.buckets[LANES * bucket + lane]) & index.row_mask) - 1


@inlined
def _slots(index: Index, bucket: int) -> Any:
    return load(_line(index, bucket), uint32, LANES)


@inlined
def _line(index: Index, bucket: int) -> int:
    return address_of(index.buckets) + 4 * LANES * bucket


@inlined
def _next(index: Index, bucket: int) -> int:
    return bucket + 1 if bucket + 1 < index.num_buckets else 0
