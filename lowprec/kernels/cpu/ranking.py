"""Rows' eviction scores, and a binary heap of the rows with the lowest (score, row).

The heap is two arrays, ``keys`` and ``members``, with its size in ``size[0]``. It holds every
row at or below a ceiling, under a score that may have risen since; ``zch.victims`` sizes it.
"""

import math
from typing import Any

from lowprec.kernels.cpu.bitmap import has
from lowprec.kernels.cpu.launch import Doubles, Ints, Kernel, inlined
from lowprec.kernels.cpu.simd import address_of, prefetch


@Kernel
def score(
    first: int,
    last: int,
    scores: Doubles,
    freed: Ints,
    num_freed: int,
    added: Ints,
    num_added: int,
    used: Ints,
    num_used: int,
    value: float,
    adds: int,
) -> None:
    """Reset the scores of freed and added rows, then add ``value`` to each used row's or raise it to that."""
    for i in range(num_freed):
        scores[freed[i]] = math.inf
    for i in range(num_added):
        scores[added[i]] = 0.0 if adds else -math.inf
    for i in range(num_used):
        prefetch(address_of(scores) + 8 * used[min(i + 32, num_used - 1)])
        if used[i] >= 0:
            scores[used[i]] = scores[used[i]] + value if adds else max(scores[used[i]], value)


@Kernel
def offer(
    first: int,
    last: int,
    keys: Doubles,
    members: Ints,
    size: Ints,
    scores: Doubles,
    rows: Ints,
    top: float,
    top_row: int,
) -> None:
    """Add those of ``rows`` that are at or below the ceiling. There must be room for all."""
    for i in range(first, last):
        if not _is_before(top, top_row, scores[rows[i]], rows[i]):
            _push((keys, members), size[0], scores[rows[i]], rows[i])
            size[0] += 1


@Kernel
def take(
    first: int,
    last: int,
    keys: Doubles,
    members: Ints,
    size: Ints,
    scores: Doubles,
    top: float,
    top_row: int,
    victims: Ints,
    wanted: int,
    limit: float,
    held: Ints,
    in_use: Ints,
) -> None:
    """Remove up to ``wanted`` rows that score below ``limit`` and are in neither bitmap.

    ``size[1]`` gets how many, and ``size[2]`` whether the heap ran out first.
    """
    heap, count, taken = (keys, members), size[0], 0
    aside = end = count  # rows that must stay wait at the end of the arrays
    while taken < wanted and count > 0 and keys[0] < limit:
        key, row = keys[0], members[0]
        if scores[row] != key and not _is_before(top, top_row, scores[row], row):
            _sink(heap, count, scores[row], row)
            continue
        count -= 1
        _sink(heap, count, keys[count], members[count])
        prefetch(address_of(scores) + 8 * members[min(1, count)])
        prefetch(address_of(scores) + 8 * members[min(2, count)])
        if scores[row] != key:
            continue
        if has(held, row) or has(in_use, row):
            aside -= 1
            keys[aside], members[aside] = key, row
        else:
            victims[taken] = row
            taken += 1
    size[1], size[2] = taken, taken < wanted and count == 0
    for i in range(aside, end):
        _push(heap, count, keys[i], members[i])
        count += 1
    size[0] = count


@inlined
def _is_before(key: float, row: int, other_key: float, other_row: int) -> bool:
    return (key < other_key) | ((key == other_key) & (row < other_row))


@inlined
def _push(heap: Any, place: int, key: float, row: int) -> None:
    keys, members = heap
    while place > 0 and _is_before(key, row, keys[(place - 1) >> 1], members[(place - 1) >> 1]):
        parent = (place - 1) >> 1
        keys[place], members[place] = keys[parent], members[parent]
        place = parent
    keys[place], members[place] = key, row


@inlined
def _sink(heap: Any, count: int, key: float, row: int) -> None:
    """Put (key, row) in place of the root."""
    keys, members = heap
    place, child = 0, 1
    while child < count:
        if child + 1 < count:
            child += _is_before(keys[child + 1], members[child + 1], keys[child], members[child])
        if not _is_before(keys[child], members[child], key, row):
            break
        keys[place], members[place] = keys[child], members[child]
        place, child = child, 2 * child + 1
    keys[place], members[place] = key, row
