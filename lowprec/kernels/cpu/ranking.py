"""Rows' eviction scores, and a binary heap of the rows with the lowest (score, row).

The heap holds every row at or below a ceiling, under a score that may have risen since.
``zch.index.victims`` sizes it.
"""

import math
from typing import Any, NamedTuple

from numba import int64

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu.compiler import Double, Doubles, Ints, Ints32, inlined
from lowprec.kernels.cpu.idmap import fetch_bucket, has, opened, row_of
from lowprec.kernels.cpu.launch import Kernel
from lowprec.kernels.cpu.simd import address_of, atomic_add, prefetch, stack
from lowprec.kernels.rules import MOST_COUNTED

SCORE_COST, HEAP_COST = 16, 128  # for a row, in the time that rounding an element takes
COUNT, TAKEN, RAN_OUT, STATE_WORDS = range(4)

_AHEAD = 32
_BLOCK = 512


class Heap(NamedTuple):
    """``state`` has the number of entries, above ``room`` if some did not fit, and the last outcome."""

    state: Ints
    keys: Doubles
    members: Ints32
    room: int
    top: Double
    top_row: int


class Rows(NamedTuple):
    """A list of rows, in which a negative one is none."""

    rows: Ints
    size: int


class Use(NamedTuple):
    """What a lookup did: the value that it gives its rows' scores, and the ids that came and went."""

    value: Double
    adds: int
    ladder: Doubles  # if not null, a row climbs one rung of it, however often it is used: see zch.adaptive
    inserts: int
    evictions: int


@Kernel
def record(first: int, last: int, header: Ints, ids: Ints, used: Rows, use: Use) -> None:
    """Give a lookup the rows of the ids that it inserted, score all its rows, and count it.

    Each use adds the same value, so the order of a row's additions cannot change their rounding.
    """
    index, (rows, count), misses = opened(header), used, 0
    scores, has_scores, end = index.scores, header[at.OCCUPIED] > header[at.SCORES], min(last, count)
    for i in range(first, end):
        if use.inserts:
            ahead = min(i + _AHEAD, end - 1)
            fetch_bucket(index, ids[ahead] if rows[ahead] < 0 else 0)  # with no branch to mispredict
            if rows[i] < 0:
                rows[i] = row_of(index, ids[i])
        row = rows[i]
        misses += row < 0
        if row < 0 or not has_scores:
            continue
        prefetch(address_of(scores) + 8 * rows[min(i + _AHEAD, end - 1)])
        if address_of(use.ladder):
            score, clock = scores[row], use.value - use.ladder[1]
            uses = int64(score) & MOST_COUNTED
            if score != clock + use.ladder[uses]:  # threads that race here write the same score
                scores[row] = clock + use.ladder[min(uses + 1, MOST_COUNTED)]
        elif not use.adds:
            if scores[row] < use.value:
                scores[row] = use.value
        elif end - first == count:
            scores[row] += use.value
        else:
            atomic_add(scores, row, use.value)
    atomic_add(header, at.MISSES, misses)
    atomic_add(header, at.HITS, end - first - misses - (0 if first else use.inserts))
    if not first:
        header[at.LOOKUPS] += 1
        header[at.INSERTS] += use.inserts
        header[at.EVICTIONS] += use.evictions


@Kernel
def scan(first: int, last: int, header: Ints, heap: Heap) -> None:
    """Append the occupied rows at or below the ceiling, in any order, for ``arrange``."""
    scores, found = opened(header).scores, stack(int64, _BLOCK)
    for start in range(first, last, _BLOCK):
        count = 0
        for row in range(start, min(start + _BLOCK, last)):
            found[count] = row
            count += _is_under(heap, scores[row], row) & (scores[row] < math.inf)
        place = atomic_add(heap.state, COUNT, count)
        for i in range(count if place + count <= heap.room else 0):
            heap.keys[place + i], heap.members[place + i] = scores[found[i]], found[i]


@Kernel
def arrange(_first: int, _last: int, heap: Heap) -> None:
    """Put the entries in the order of a heap."""
    count = heap.state[COUNT]
    for place in range(count // 2 - 1, -1, -1):
        _sink(heap, count, place, heap.keys[place], heap.members[place])


@Kernel
def offer(_first: int, _last: int, header: Ints, heap: Heap, added: Rows) -> None:
    """Add those of the new rows that are at or below the ceiling."""
    scores = opened(header).scores
    for i in range(added.size):
        row = added.rows[i]
        if _is_under(heap, scores[row], row):
            if heap.state[COUNT] < heap.room:
                _push(heap, heap.state[COUNT], scores[row], row)
            heap.state[COUNT] += 1


@Kernel
def take(
    _first: int,
    _last: int,
    header: Ints,
    heap: Heap,
    victims: Rows,
    limit: Double,
    used: Rows,
    pinned: Rows,
    claims: Doubles,
) -> None:
    """Remove as many rows as ``victims`` has room for, of those below ``limit`` and in neither list.

    If ``claims`` is not null, each victim must also be below its own entry there. They never rise.
    """
    index, (state, keys, members, _, _, _) = opened(header), heap
    scores, count, taken = index.scores, state[COUNT], 0
    aside = end = count  # rows that must stay wait at the end of the arrays
    if not count or keys[0] >= limit:
        state[TAKEN], state[RAN_OUT] = 0, count == 0
        return
    _pin(index.pinned, used)
    _pin(index.pinned, pinned)
    while taken < victims.size and count > 0 and keys[0] < limit:
        key, row = keys[0], members[0]
        if address_of(claims) and key >= claims[taken]:
            break
        if scores[row] != key and _is_under(heap, scores[row], row):
            _sink(heap, count, 0, scores[row], row)
            continue
        count -= 1
        _sink(heap, count, 0, keys[count], members[count])
        prefetch(address_of(scores) + 8 * members[min(1, count)])
        prefetch(address_of(scores) + 8 * members[min(2, count)])
        if scores[row] != key:
            continue
        if has(index.pinned, row):
            aside -= 1
            keys[aside], members[aside] = key, row
        else:
            victims.rows[taken] = row
            taken += 1
    state[TAKEN], state[RAN_OUT] = taken, taken < victims.size and count == 0
    for i in range(aside, end):
        _push(heap, count, keys[i], members[i])
        count += 1
    state[COUNT] = count
    _unpin(index.pinned, used)
    _unpin(index.pinned, pinned)


@inlined
def _pin(bits: Ints, own: Rows) -> None:
    for i in range(own.size):
        row = own.rows[i]
        if row >= 0:
            bits[row >> 6] |= 1 << (row & 63)


@inlined
def _unpin(bits: Ints, own: Rows) -> None:
    for i in range(own.size):
        bits[max(own.rows[i], 0) >> 6] = 0


@inlined
def _is_under(heap: Heap, score: float, row: int) -> bool:
    return not _is_before(heap.top, heap.top_row, score, row)


@inlined
def _is_before(key: float, row: int, other_key: float, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@inlined
def _push(heap: Any, place: int, key: float, row: int) -> None:
    keys, members = heap.keys, heap.members
    while place > 0 and _is_before(key, row, keys[(place - 1) >> 1], members[(place - 1) >> 1]):
        parent = (place - 1) >> 1
        keys[place], members[place] = keys[parent], members[parent]
        place = parent
    keys[place], members[place] = key, row


@inlined
def _sink(heap: Any, count: int, place: int, key: float, row: int) -> None:
    """Put (key, row) at ``place``, and move it down to where it belongs."""
    keys, members, child = heap.keys, heap.members, 2 * place + 1
    while child < count:
        if child + 1 < count:
            child += _is_before(keys[child + 1], members[child + 1], keys[child], members[child])
        if not _is_before(keys[child], members[child], key, row):
            break
        keys[place], members[place] = keys[child], members[child]
        place, child = child, 2 * child + 1
    keys[place], members[place] = key, row
