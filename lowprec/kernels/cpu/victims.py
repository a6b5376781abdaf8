"""Finding the rows with the lowest (score, row), exactly, without a scan of the table at every step.

One scan puts about a sixteenth of the rows, all those at or below some ceiling, in a binary heap. Scores only
rise, so the heap holds the true lowest rows until it runs out, each under a score that may have risen since.
Victims do not depend on the ceiling, so the heap is only a cache and is never saved.
"""

import math
from typing import NamedTuple

from numba import float64, int32, int64

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu.compiler import Doubles, Ints, Ints32, inlined
from lowprec.kernels.cpu.idmap import has, opened, put
from lowprec.kernels.cpu.simd import address_of, pointer_at, prefetch

# A heap is also of no use while it lacks the victims of a lookup that has yet to evict them.
EMPTY, READY, PENDING = range(3)

_SAMPLE = 1024


class Kept(NamedTuple):
    """The rows that must keep their ids: a lookup's own, and some lists. A negative row is none."""

    used: Ints
    size: int
    lists: Ints  # pairs of an address and a length
    num_lists: int


class _Heap(NamedTuple):
    header: Ints
    ceiling: Doubles
    keys: Doubles
    rows: Ints32
    room: int


@inlined
def take(header: Ints, victims: Ints, limits: Doubles, wanted: int, kept: Kept) -> int:
    """Remove up to ``wanted`` victims from the heap, and return how many.

    Victim ``i`` must score below ``limits[i]``, and those never rise.
    """
    index, heap, taken, has_scanned = opened(header), _heap(header), 0, False
    scores, keys, rows = index.scores, heap.keys, heap.rows
    _pin(index.pinned, kept)
    count = aside = end = header[at.HEAP_COUNT]  # rows that must stay wait at the end of the arrays
    while taken < wanted:
        if header[at.HEAP_STATE] != READY or (count == 0 and heap.ceiling[0] < limits[taken]):
            count = aside = end = _scan(heap)
            has_scanned = True
        if count == 0 or keys[0] >= limits[taken]:
            break
        key, row = keys[0], rows[0]
        if scores[row] != key and _is_under(heap, scores[row], row):
            _sink(heap, count, 0, scores[row], row)
            continue
        count -= 1
        _sink(heap, count, 0, keys[count], rows[count])
        prefetch(address_of(scores) + 8 * rows[min(1, count)])
        prefetch(address_of(scores) + 8 * rows[min(2, count)])
        if scores[row] == key and has(index.pinned, row):
            aside -= 1
            keys[aside], rows[aside] = key, row
        elif scores[row] == key:
            victims[taken], taken = row, taken + 1
            put(index.pinned, row, 1)  # against another scan
    header[at.HEAP_COUNT] = count
    for i in range(aside, end):
        offer(header, keys[i], rows[i])
    for i in range(taken):
        put(index.pinned, victims[i], 0)
    _unpin(header, kept, has_scanned)
    return taken


@inlined
def offer(header: Ints, score: float, row: int) -> None:
    """Tell the heap of a row that it lacks, whose score will be ``score`` or more."""
    heap, place = _heap(header), header[at.HEAP_COUNT]
    if header[at.HEAP_STATE] != READY or not _is_under(heap, score, row):
        return
    if place == heap.room:
        header[at.HEAP_STATE] = EMPTY
        return
    keys, rows, header[at.HEAP_COUNT] = heap.keys, heap.rows, place + 1
    while place > 0 and _is_before(score, row, keys[(place - 1) >> 1], rows[(place - 1) >> 1]):
        parent = (place - 1) >> 1
        keys[place], rows[place] = keys[parent], rows[parent]
        place = parent
    keys[place], rows[place] = score, row


@inlined
def may_be_below(header: Ints, limit: float) -> bool:
    """Return False only if no row scores below ``limit``."""
    heap = _heap(header)
    least = heap.keys[0] if header[at.HEAP_COUNT] else heap.ceiling[0]
    return header[at.HEAP_STATE] == EMPTY or least < limit


@inlined
def _scan(heap: _Heap) -> int:
    """Make a new heap of the rows that are not pinned, and return its size: 0 only if there are none."""
    index, num_rows = opened(heap.header), heap.header[at.ROOM]
    stride, count = num_rows // min(_SAMPLE, heap.room) + 1, 0
    for row in range(0, num_rows, stride):
        heap.keys[count], heap.rows[count] = math.inf if has(index.pinned, row) else index.scores[row], row
        count += 1
    _lower_ceiling(heap, count, min(count * (heap.room // 2) // num_rows + 1, count))
    count = 0
    for row in range(num_rows):
        score = index.scores[row]
        if score <= heap.ceiling[0] and score < math.inf and not has(index.pinned, row):
            if count == heap.room:  # the sample misled
                count = _lower_ceiling(heap, count, count // 2)
            if _is_under(heap, score, row):
                heap.keys[count], heap.rows[count] = score, row
                count += 1
    _arrange(heap, count)
    heap.header[at.HEAP_STATE] = READY
    return count


@inlined
def _lower_ceiling(heap: _Heap, count: int, wanted: int) -> int:
    """Keep the lowest ``wanted`` of ``count`` entries, and make the last of them the ceiling."""
    keys, rows = heap.keys, heap.rows
    _arrange(heap, count)
    for end in range(count - 1, count - 1 - wanted, -1):
        heap.ceiling[0], heap.header[at.CEILING_ROW] = keys[0], rows[0]
        _sink(heap, end, 0, keys[end], rows[end])
        keys[end], rows[end] = heap.ceiling[0], heap.header[at.CEILING_ROW]
    for i in range(wanted):
        keys[i], rows[i] = keys[count - wanted + i], rows[count - wanted + i]
    return wanted


@inlined
def _pin(bits: Ints, kept: Kept) -> None:
    for number in range(-1, kept.num_lists):
        rows, size = _list(kept, number)
        for i in range(size):
            if rows[i] >= 0:
                put(bits, rows[i], 1)


@inlined
def _unpin(header: Ints, kept: Kept, were_left_out: bool) -> None:
    index = opened(header)
    for number in range(-1, kept.num_lists):
        rows, size = _list(kept, number)
        for i in range(size):
            row = rows[i]
            if row >= 0:
                if were_left_out and has(index.pinned, row) and index.scores[row] < math.inf:
                    offer(header, index.scores[row], row)
                put(index.pinned, row, 0)


@inlined
def _list(kept: Kept, number: int) -> tuple[Ints, int]:
    if number < 0:
        return kept.used, kept.size
    return pointer_at(kept.lists[2 * number], int64), kept.lists[2 * number + 1]


@inlined
def _heap(header: Ints) -> _Heap:
    start = address_of(header)
    keys = pointer_at(start + 8 * header[at.HEAP_KEYS], float64)
    rows = pointer_at(start + 8 * header[at.HEAP_ROWS], int32)
    ceiling = pointer_at(start + 8 * at.CEILING, float64)
    return _Heap(header, ceiling, keys, rows, header[at.HEAP_ROWS] - header[at.HEAP_KEYS])


@inlined
def _is_under(heap: _Heap, score: float, row: int) -> bool:
    return not _is_before(heap.ceiling[0], heap.header[at.CEILING_ROW], score, row)


@inlined
def _is_before(key: float, row: int, other_key: float, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@inlined
def _arrange(heap: _Heap, count: int) -> None:
    for place in range(count // 2 - 1, -1, -1):
        _sink(heap, count, place, heap.keys[place], heap.rows[place])


@inlined
def _sink(heap: _Heap, count: int, place: int, key: float, row: int) -> None:
    """Put (key, row) at ``place``, and move it down to where it belongs."""
    keys, rows, child = heap.keys, heap.rows, 2 * place + 1
    while child < count:
        if child + 1 < count:
            child += _is_before(keys[child + 1], rows[child + 1], keys[child], rows[child])
        if not _is_before(keys[child], rows[child], key, row):
            break
        keys[place], rows[place] = keys[child], rows[child]
        place, child = child, 2 * child + 1
    keys[place], rows[place] = key, row
