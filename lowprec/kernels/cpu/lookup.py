"""Reading the rows of a batch, for all its features in one call."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import torch
from numba import float32, uint64
from torch import Tensor

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, inlined
from lowprec.kernels.cpu.launch import Program, address, stage, words
from lowprec.kernels.cpu.simd import LANES, Lanes, fence, fill, prefetch, store, stream
from lowprec.kernels.descriptors import Batch, Descriptor, Form, Layout, described
from lowprec.kernels.memory import scratch

LEAST_STREAMED = 2**23  # bytes of vectors that would only push everything else out of the caches

_ROWS_AHEAD = 24
_GROUP = 4 * LANES  # columns that are summed in registers at once


class Terms(NamedTuple):
    """Rows to add up, each times its scale if there are scales."""

    rows: Ints
    size: int
    scales: Reals
    is_scaled: bool


class OutputPlace(NamedTuple):
    """Where a feature's float32 vectors are, among the outputs of a lookup or among their gradients."""

    feature: int
    tensor: int
    column: int


class _Source(NamedTuple):
    place: OutputPlace
    stride: int
    table: Table


class _Reading(NamedTuple):
    ids: Ints
    rows: Ints
    offsets: Ints
    weights: Reals
    id_starts: Ints
    bag_starts: Ints
    outputs: Ints
    fault: Ints  # a feature that has a row out of range, plus one
    is_large: int


class Reader:
    """Reads tables that stay where they are. See ``groups.read``."""

    def __init__(self, tables: Sequence[Descriptor], layout: Layout) -> None:
        self._tables, self._layout = tables, layout
        self._widths = [tables[table].width for table in layout.tables]
        self._total_width, self._widest = sum(self._widths), max(self._widths)
        self._programs: dict[tuple[bool, ...], Program] = {}

    def __call__(self, batch: Batch, are_ids: bool) -> tuple[list[Tensor], Tensor]:
        ids, offsets, weights, id_starts, bag_starts = batch
        if self._layout.is_joined:
            outputs = [scratch((bag_starts[1], self._total_width), torch.float32)]
        else:
            sizes = zip(bag_starts, bag_starts[1:], self._widths, strict=False)
            outputs = [scratch((end - first, width), torch.float32) for first, end, width in sizes]
        rows = torch.empty_like(ids) if are_ids else ids
        places, places_at = words([0, *id_starts, *bag_starts, *[output.data_ptr() for output in outputs]])
        id_starts_at, length = places_at + 8, 8 * len(id_starts)
        self._program(offsets is not None, weights is not None, are_ids).run(
            (id_starts[-1] + bag_starts[-1]) * self._widest // 2,
            *(address(ids, torch.int64), rows.data_ptr()),
            *(address(offsets, torch.int64), address(weights, torch.float32)),
            *(id_starts_at, id_starts_at + length, id_starts_at + 2 * length, places_at),
            4 * bag_starts[-1] * self._widest >= LEAST_STREAMED,
        )
        if feature := places[0]:
            least, most = map(int, ids[id_starts[feature - 1] : id_starts[feature]].aminmax())
            height = self._tables[self._layout.tables[feature - 1]].num_rows
            wrong = least if are_ids and least < 0 else most
            raise IndexError(f"index {wrong} is out of range for a table of {height:,} rows")
        return outputs, rows

    def _program(self, *kind: bool) -> Program:
        if kind not in self._programs:
            (has_offsets, has_weights, are_ids), layout = kind, self._layout
            sources = [
                (*place, self._total_width if layout.is_joined else width, *self._tables[table])
                for place, width, table in zip(
                    places_of(self._widths, layout), self._widths, layout.tables, strict=True
                )
            ]
            stages = (
                [_copy_ids.over([(f, self._tables[t].num_rows) for f, t in enumerate(layout.tables)])]
                if are_ids
                else []
            )
            if has_offsets:
                means = [layout.means[table] for table in layout.tables]
                stages.append(
                    _pool.over([(*own, mean, has_weights) for own, mean in zip(sources, means, strict=True)])
                )
            else:
                stages.append(_gather.over(sources))
            self._programs[kind] = Program(stages)
        return self._programs[kind]


@lru_cache(maxsize=1024)
def reader(forms: tuple[Form, ...], widths: tuple[int, ...], layout: Layout) -> Reader | None:
    """Return what reads these tables, or None unless kernels can read them all in place."""
    tables = [table for form, width in zip(forms, widths, strict=True) if (table := described(form, width))]
    return Reader(tables, layout) if len(tables) == len(forms) else None


def places_of(widths: Sequence[int], layout: Layout) -> list[OutputPlace]:
    """Return the place of each feature, given their widths."""
    if not layout.is_joined:
        return [OutputPlace(feature, feature, 0) for feature in range(len(widths))]
    return [
        OutputPlace(feature, 0, column) for feature, column in enumerate(accumulate(widths[:-1], initial=0))
    ]


def _all_ids(feature: int, _: int, call: _Reading) -> tuple[int, int]:
    return call.id_starts[feature + 1] - call.id_starts[feature], 1


@stage(_all_ids)
def _copy_ids(first: int, last: int, feature: int, num_rows: int, call: _Reading) -> None:
    start, strays = call.id_starts[feature], 0
    for i in range(start + first, start + last):
        call.rows[i] = call.ids[i]
        strays += uint64(call.rows[i]) >= uint64(num_rows)
    if strays:
        call.fault[0] = feature + 1


def _all_rows(source: _Source, call: _Reading) -> tuple[int, int]:
    feature = source.place.feature
    return call.id_starts[feature + 1] - call.id_starts[feature], source.table.width


@stage(_all_rows)
def _gather(first: int, last: int, source: _Source, call: _Reading) -> None:
    table, rows, start = source.table, call.rows, call.id_starts[source.place.feature]
    _fetch_first(table, rows, start + first, start + last)
    streams = call.is_large != 0 and (_output(source, call, 0) | 4 * (source.stride | table.width)) & 63 == 0
    for i in range(first, last):
        codec.fetch(table, rows[start + min(i + _ROWS_AHEAD, last - 1)], 0, table.width)
        row, out = rows[start + i], _output(source, call, i)
        is_present, ahead = _is_present(row, source, call), _output(source, call, i + _ROWS_AHEAD // 2)
        for column in range(0, table.width, LANES):
            if not streams:
                prefetch(ahead + 4 * column)
            x = codec.decode(table, row, column) if is_present else fill(0, float32)
            put(out + 4 * column, x, table.width - column, streams)
    fence()


def _all_bags(source: _Source, _mean: int, _weighted: int, call: _Reading) -> tuple[int, int]:
    feature = source.place.feature
    bags = call.bag_starts[feature + 1] - call.bag_starts[feature]
    return bags, source.table.width * (
        1 + (call.id_starts[feature + 1] - call.id_starts[feature]) // max(bags, 1)
    )


@stage(_all_bags)
def _pool(
    first: int, last: int, source: _Source, mean: Constant, is_weighted: Constant, call: _Reading
) -> None:
    table, feature = source.table, source.place.feature
    terms, first_bag = (
        Terms(call.rows, call.id_starts[feature + 1], call.weights, is_weighted != 0),
        call.bag_starts[feature],
    )
    _fetch_first(table, terms.rows, max(call.offsets[first_bag + first], 0), terms.size)
    for bag in range(first, last):
        start, stop = span_of(call.offsets, first_bag + bag, terms.size)
        size = 0
        for i in range(start, stop):
            size += _is_present(terms.rows[i], source, call)
        span, divisor = (start, stop, _ROWS_AHEAD), max(size, 1) if mean else 1
        sum_span(_output(source, call, bag), table, terms, span, divisor, float32(1))


@inlined
def sum_span(
    out: int, table: Table, terms: Terms, span: tuple[int, int, int], divisor: int, factor: float
) -> None:
    """Write the sum of some rows, over ``divisor`` and times ``factor``. Rows out of range are passed over.

    ``span`` is the first term, the end of these terms, and how many terms to prefetch ahead.
    """
    (start, stop, ahead), rows = span, terms.rows
    for column in range(0, table.width, _GROUP):
        left = table.width - column
        a = b = c = d = fill(0, float32)
        for i in range(start, stop):
            codec.fetch(table, rows[min(i + ahead, terms.size - 1)], column, min(left, _GROUP))
            row = rows[i]
            if uint64(row) < uint64(table.num_rows):
                scale = terms.scales[i] if terms.is_scaled else float32(1)
                a = a + scale * codec.decode(table, row, column)
                b = b + scale * codec.decode(table, row, column + LANES)
                c = c + scale * codec.decode(table, row, column + 2 * LANES)
                d = d + scale * codec.decode(table, row, column + 3 * LANES)
        store(out + 4 * column, a / divisor * factor, left)
        store(out + 4 * (column + LANES), b / divisor * factor, left - LANES)
        store(out + 4 * (column + 2 * LANES), c / divisor * factor, left - 2 * LANES)
        store(out + 4 * (column + 3 * LANES), d / divisor * factor, left - 3 * LANES)


@inlined
def put(address: int, x: Lanes, count: int, streams: bool) -> None:
    """Write up to 16 float32 values. If it ``streams``, they must be a whole cache line."""
    if streams:
        stream(address, x)
    else:
        store(address, x, count)


@inlined
def span_of(offsets: Ints, bag: int, count: int) -> tuple[int, int]:
    """Return a bag's entries. Callers check offsets; this only keeps bad ones within memory."""
    return max(offsets[bag], 0), min(offsets[bag + 1], count)


@inlined
def _output(source: _Source, call: _Reading, bag: int) -> int:
    return call.outputs[source.place.tensor] + 4 * (bag * source.stride + source.place.column)


@inlined
def _fetch_first(table: Table, rows: Ints, start: int, stop: int) -> None:
    for i in range(start, min(start + _ROWS_AHEAD, stop)):
        codec.fetch(table, rows[i], 0, min(table.width, _GROUP))


@inlined
def _is_present(row: int, source: _Source, call: _Reading) -> bool:
    if row >= source.table.num_rows:
        call.fault[0] = source.place.feature + 1
    return 0 <= row < source.table.num_rows
