"""The map from id to row. ``tables.index.host`` owns its memory, and keeps rows in range.

An id's hash picks a bucket, which is one cache line of 32-bit words::

    | 15 slots | how many ids have passed this bucket because it was full |

    a slot is 0, or  | spare bits of the hash | row + 1 |

``ids[row]`` settles whether a slot with the right hash is the right id, so no id is reserved. A slot
never moves, so threads can insert side by side, and a search is safe while another process writes.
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
    count_bits,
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
_RUN = 32  # words of occupied bits that are counted together


class OpenIndex(NamedTuple):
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
    _hash(ids.numel(), 2, address(hashes), address(ids, torch.int64), key)
    return hashes


def insert(header: int, ids: Tensor, rows: Tensor, score: float) -> None:
    """Put distinct ids that are absent into rows that are free."""
    _link(len(rows), CHANGE_COST, header, address(ids, torch.int64), address(rows, torch.int64), score)
    _occupy(1, 0, header, rows.data_ptr(), len(rows))


def erase(header: int, rows: Tensor) -> None:
    """Free distinct, occupied rows."""
    _erase(1, 0, header, address(rows, torch.int64), len(rows))


def lowest_free(header: int, count: int) -> Tensor:
    """Return the lowest ``count`` free rows."""
    rows = torch.empty(count, dtype=torch.int64, device="cpu")
    _lowest_free(1, 0, header, rows.data_ptr(), count)
    return rows


def nth_rows(header: int, places: Tensor) -> Tensor:
    """Return the occupied rows that have these ascending places among them."""
    rows = torch.empty_like(places)
    _nth_rows(1, 0, header, address(places, torch.int64), rows.data_ptr(), len(rows))
    return rows


@inlined
def find_all(header: Ints, wanted: Ints, rows: Ints, first: int, last: int) -> int:
    """Write the row of each wanted id, or -1, and return how many are the latter."""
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
    return missed


@inlined
def list_free(header: Ints, rows: Ints, count: int) -> None:
    """Write the lowest ``count`` free rows. They may lie past the index's room."""
    occupied, row = opened(header).occupied, header[at.FIRST_FREE]
    for i in range(count):
        while row < header[at.ROOM] and has(occupied, row):
            row = (row | 63) + 1 if occupied[row >> 6] == -1 else row + 1
        rows[i] = row
        row += 1


@inlined
def remove(header: Ints, rows: Ints, count: int, are_reused: bool) -> None:
    """Take the ids of distinct, occupied rows out of the buckets. Rows that ``are_reused`` stay occupied."""
    index = opened(header)
    for i in range(count):
        prefetch(address_of(index.ids) + 8 * rows[min(i + 2 * _AHEAD, count - 1)])
        _fetch_bucket(index, index.ids[rows[min(i + _AHEAD, count - 1)]])
        row = rows[i]
        hashed = mix(index.ids[row])
        bucket, slot = home(hashed, index.num_buckets), _tag(index, hashed) | row + 1
        while not _lanes_with(index, bucket, slot):
            index.buckets[LANES * bucket + _PASSED] -= 1
            bucket = _next(index, bucket)
        index.buckets[LANES * bucket + lowest_bit(_lanes_with(index, bucket, slot))] = 0
        if not are_reused:
            index.ids[row] = 0
            if header[at.NUM_CLOCKS]:
                index.scores[row] = math.inf
            put(index.occupied, row, 0)
            header[at.FIRST_FREE] = min(header[at.FIRST_FREE], row)
            header[at.SIZE] -= 1


@inlined
def link(header: Ints, ids: Ints, rows: Ints, first: int, last: int, score: float) -> None:
    """Put absent ids into the buckets, with rows that have none."""
    index = opened(header)
    for i in range(first, last):
        ahead = min(i + _AHEAD, last - 1)
        _fetch_bucket(index, ids[ahead])
        prefetch(address_of(index.ids) + 8 * rows[ahead])
        prefetch(address_of(index.scores) + 8 * rows[ahead])
        index.ids[rows[i]], hashed = ids[i], mix(ids[i])
        if header[at.NUM_CLOCKS]:
            index.scores[rows[i]] = score
        bucket, slot = home(hashed, index.num_buckets), _tag(index, hashed) | rows[i] + 1
        while True:
            lanes = _lanes_with(index, bucket, 0)
            if not lanes:
                atomic_add(index.buckets, LANES * bucket + _PASSED, 1)
                bucket = _next(index, bucket)
            elif atomic_replace(index.buckets, LANES * bucket + lowest_bit(lanes), 0, slot):
                break


@inlined
def occupy(header: Ints, rows: Ints, count: int, are_lowest: bool) -> None:
    """Mark free rows as taken."""
    occupied = opened(header).occupied
    for i in range(count):
        put(occupied, rows[i], 1)
        header[at.EXTENT] = max(header[at.EXTENT], rows[i] + 1)
        if are_lowest or rows[i] == header[at.FIRST_FREE]:
            header[at.FIRST_FREE] = rows[i] + 1
    header[at.SIZE] += count


@Kernel
def _link(first: int, last: int, header: Ints, ids: Ints, rows: Ints, score: Double) -> None:
    link(header, ids, rows, first, last, score)


@Kernel
def _occupy(_first: int, _last: int, header: Ints, rows: Ints, count: int) -> None:
    occupy(header, rows, count, False)


@Kernel
def _erase(_first: int, _last: int, header: Ints, rows: Ints, count: int) -> None:
    remove(header, rows, count, False)


@Kernel
def _lowest_free(_first: int, _last: int, header: Ints, rows: Ints, count: int) -> None:
    list_free(header, rows, count)


@Kernel
def _nth_rows(_first: int, _last: int, header: Ints, places: Ints, rows: Ints, count: int) -> None:
    occupied, word, before, end = opened(header).occupied, 0, 0, header[at.ROOM] + 63 >> 6
    for i in range(count):
        while places[i] - before >= 64 * _RUN and word + _RUN <= end:  # it cannot be in so few words
            for step in range(_RUN):
                before += count_bits(occupied[word + step])
            word += _RUN
        while word + 1 < end and before + count_bits(occupied[word]) <= places[i]:
            before, word = before + count_bits(occupied[word]), word + 1
        bits = occupied[word]
        for _ in range(min(places[i] - before, 64)):
            bits &= bits - 1
        rows[i] = 64 * word + (lowest_bit(bits) & 63)


@Kernel
def _hash(first: int, last: int, hashes: Ints, ids: Ints, key: int) -> None:
    for i in range(first, last):
        hashes[i] = mix(mix(ids[i]) ^ key)


@inlined
def opened(header: Ints) -> OpenIndex:
    """Return the ``OpenIndex`` whose memory starts with ``header``."""
    start = address_of(header)
    return OpenIndex(
        pointer_at(start + 8 * header[at.BUCKETS], uint32),
        header[at.NUM_BUCKETS],
        header[at.ROW_MASK],
        pointer_at(start + 8 * header[at.IDS], int64),
        pointer_at(start + 8 * header[at.SCORES], float64),
        pointer_at(start + 8 * header[at.OCCUPIED], int64),
        pointer_at(start + 8 * header[at.PINNED], int64),
    )


@inlined
def row_of(index: OpenIndex, wanted: int) -> int:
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
def _fetch_bucket(index: OpenIndex, wanted: int) -> None:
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
def _matches(index: OpenIndex, bucket: int, hashed: int) -> int:
    """Return the lanes whose slots have the tag of this hash."""
    slots = _slots(index, bucket)
    return lane_bits(((slots ^ _tag(index, hashed)) - 1) < index.row_mask) & _SLOTS


@inlined
def _lanes_with(index: OpenIndex, bucket: int, slot: int) -> int:
    return lane_bits((_slots(index, bucket) ^ slot) < 1) & _SLOTS


@inlined
def _tag(index: OpenIndex, hashed: int) -> int:
    return hashed & 0xFFFFFFFF & ~index.row_mask


@inlined
def _row_in(index: OpenIndex, bucket: int, lane: int) -> int:
    return (int64(index.buckets[LANES * bucket + lane]) & index.row_mask) - 1


@inlined
def _slots(index: OpenIndex, bucket: int) -> Any:
    return load(_line(index, bucket), uint32, LANES)


@inlined
def _line(index: OpenIndex, bucket: int) -> int:
    return address_of(index.buckets) + 4 * LANES * bucket


@inlined
def _next(index: OpenIndex, bucket: int) -> int:
    return bucket + 1 if bucket + 1 < index.num_buckets else 0
