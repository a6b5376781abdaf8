"""The rows that have the greatest inner products with some queries. See ``reference.search``.

An item of work is a block of queries and a part of the table. It decodes four rows at a time, scores them
against the whole block, and keeps a heap of each query's best. So it needs no memory for the other scores.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from numba import float32, int32, int64, uint32
from torch import Tensor

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, inlined
from lowprec.kernels.cpu.idmap import has
from lowprec.kernels.cpu.launch import Kernel, address, team_for
from lowprec.kernels.cpu.simd import (
    LANES,
    Lanes,
    address_of,
    fill,
    first_lane,
    lane_bits,
    load,
    lowest_bit,
    multiply_add,
    pointer_at,
    stack,
    store,
    total,
    view,
)
from lowprec.kernels.descriptors import Descriptor
from lowprec.kernels.reference.search import LOW_BITS, NO_KEY

_TILE = 4  # rows
_BLOCK = 4 * LANES  # the most queries whose sums stay in registers
_FEW = 4  # up to this many queries, most lanes would be idle, so each takes dot products of its own
_ROWS_AHEAD = 32
_PARTS_PER_THREAD = 2


class _Queries(NamedTuple):
    """Blocks of ``vectors`` times 16 queries, column by column. With no vectors, query by query."""

    values: Reals
    number: int
    vectors: Constant


class _Heaps(NamedTuple):
    """``k`` keys for each query and part, with the least first."""

    keys: Ints
    parts: int
    k: int


def best_keys(table: Descriptor, queries: Tensor, k: int, occupied: Tensor | None) -> Tensor:
    """Return some keys for each query, among which are its ``k`` best."""
    count, work = len(queries), table.num_rows * table.width * (1 + len(queries) // LANES)
    vectors = 0 if count <= _FEW else 1 if count <= LANES else 2 if count <= 2 * LANES else 4
    size = LANES * vectors or count
    blocks, team = -(-count // size), team_for(work)
    parts = 1 if team == 1 else -(-_PARTS_PER_THREAD * team // blocks)
    if vectors:
        queries = F.pad(queries, (0, 0, 0, -count % size)).reshape(blocks, size, -1).transpose(1, 2)
    queries, keys = queries.contiguous(), torch.full((count, parts, k), NO_KEY, device="cpu")
    given = address(occupied, torch.int64), address(queries, torch.float32), count, vectors
    _search(blocks * parts, work // (blocks * parts), *table, *given, address(keys), parts, k)
    return keys.flatten(1)


@Kernel
def _search(first: int, last: int, table: Table, occupied: Ints, queries: _Queries, heaps: _Heaps) -> None:
    size = LANES * queries.vectors if queries.vectors else queries.number
    rows, tile = stack(int64, _TILE), stack(float32, _TILE * _padded(table.width))
    scores, floors = stack(float32, _TILE * _BLOCK), stack(float32, _BLOCK)
    for item in range(first, last):
        start, part = item // heaps.parts * size, item % heaps.parts
        block, used = address_of(queries.values) + 4 * start * table.width, min(size, queries.number - start)
        for query in range(_BLOCK):  # a score below a query's floor cannot enter its heap
            floors[query] = -math.inf
        row, end = table.num_rows * part // heaps.parts, table.num_rows * (part + 1) // heaps.parts
        while row < end:
            row, filled = _decode_tile(table, occupied, row, end, rows, tile)
            if queries.vectors:
                _score_together(tile, table.width, block, queries.vectors, scores)
            for i in range(filled):
                own = pointer_at(address_of(scores) + 4 * _BLOCK * i, float32)
                if queries.vectors:
                    places = _not_below(own, floors, queries.vectors) & (2 << used - 1) - 1
                else:
                    vector = address_of(tile) + 4 * i * _padded(table.width)
                    places = _score_singly(vector, table.width, block, used, own, floors)
                while places:
                    query, places = lowest_bit(places), places & places - 1
                    heap = address_of(heaps.keys) + 8 * heaps.k * ((start + query) * heaps.parts + part)
                    floors[query] = _offer(pointer_at(heap, int64), heaps.k, own[query], rows[i])


@inlined
def _decode_tile(
    table: Table, occupied: Ints, row: int, end: int, rows: Ints, tile: Reals
) -> tuple[int, int]:
    """Decode the next occupied rows. Return the row after them, and how many they are."""
    filled = 0
    while filled < _TILE and row < end:
        if not address_of(occupied) or has(occupied, row):
            codec.fetch(table, row + _ROWS_AHEAD, 0, table.width)
            vector = address_of(tile) + 4 * filled * _padded(table.width)
            for column in range(0, table.width, LANES):
                store(vector + 4 * column, codec.decode(table, row, column), LANES)
            rows[filled], filled = row, filled + 1
        row += 1
    return row, filled


@inlined
def _score_together(tile: Reals, width: int, block: int, vectors: int, scores: Reals) -> None:
    zero, stride = fill(0, float32), _padded(width)
    a = b = c = d = zero, zero, zero, zero
    for column in range(width):
        own = _vectors_at(block + 4 * LANES * vectors * column, vectors)
        a, b = _added(a, own, tile[column]), _added(b, own, tile[stride + column])
        c, d = _added(c, own, tile[2 * stride + column]), _added(d, own, tile[3 * stride + column])
    _keep(address_of(scores), a, vectors)
    _keep(address_of(scores) + 4 * _BLOCK, b, vectors)
    _keep(address_of(scores) + 8 * _BLOCK, c, vectors)
    _keep(address_of(scores) + 12 * _BLOCK, d, vectors)


@inlined
def _score_singly(vector: int, width: int, block: int, used: int, scores: Reals, floors: Reals) -> int:
    """Score one row, and return a bit for each query whose floor it is not below."""
    places = 0
    for query in range(used):
        sums = fill(0, float32)
        for column in range(0, width, LANES):
            own = load(block + 4 * (query * width + column), float32, width - column)
            sums = multiply_add(own, load(vector + 4 * column, float32, LANES), sums)
        scores[query] = total(sums)
        places |= int64(not scores[query] < floors[query]) << query
    return places


@inlined
def _not_below(scores: Reals, floors: Reals, vectors: int) -> int:
    """Return a bit for each score that is not below its floor, as NaN never is."""
    places = 0
    for first in range(0, LANES * vectors, LANES):
        own = load(address_of(scores) + 4 * first, float32, LANES)
        places |= (lane_bits(own < load(address_of(floors) + 4 * first, float32, LANES)) ^ 0xFFFF) << first
    return places


@inlined
def _offer(heap: Ints, k: int, score: float, row: int) -> float:
    """Put a row in a heap if it beats the least there. Return the least score that a later row must have."""
    bits = int64(int32(first_lane(view(fill(score, float32) + 0.0, uint32))))
    key, place = (LOW_BITS if math.isnan(score) else _ordered(bits)) << 32 | LOW_BITS - row, 0
    if key > heap[0]:
        while 2 * place + 1 < k:
            child = 2 * place + 1
            child += heap[min(child + 1, k - 1)] < heap[child]
            if heap[child] > key:
                break
            heap[place], place = heap[child], child
        heap[place] = key
    return first_lane(view(fill(_ordered((heap[0] >> 32) + 1), uint32), float32))  # NaN until it is full


@inlined
def _ordered(bits: int) -> int:
    """Turn a float's signed bits into an integer that sorts as the float does, or back."""
    return bits ^ bits >> 63 & LOW_BITS


@inlined
def _vectors_at(start: int, count: int) -> tuple[Lanes, ...]:
    """Return four vectors, of which those past ``count`` repeat the first. LLVM drops their sums."""
    return (
        load(start, float32, LANES),
        load(start + 4 * LANES * (1 % count), float32, LANES),
        load(start + 4 * LANES * (2 % count), float32, LANES),
        load(start + 4 * LANES * (3 % count), float32, LANES),
    )


@inlined
def _added(sums: tuple[Lanes, ...], queries: tuple[Lanes, ...], value: float) -> tuple[Lanes, ...]:
    values = fill(value, float32)
    return (
        multiply_add(queries[0], values, sums[0]),
        multiply_add(queries[1], values, sums[1]),
        multiply_add(queries[2], values, sums[2]),
        multiply_add(queries[3], values, sums[3]),
    )


@inlined
def _keep(start: int, sums: tuple[Lanes, ...], count: int) -> None:
    store(start, sums[0], LANES)
    if count > 1:
        store(start + 4 * LANES, sums[1], LANES)
    if count > 2:
        store(start + 8 * LANES, sums[2], LANES)
        store(start + 12 * LANES, sums[3], LANES)


@inlined
def _padded(width: int) -> int:
    return width + -width % LANES
