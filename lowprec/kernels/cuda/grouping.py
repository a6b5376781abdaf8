"""Summing a gradient's entries by row, in a fixed order and without atomics.

A stable sort makes a run of each row's entries, and the run's first entry adds it up. So that a
hot row does not hold up the rest, the sorted list is cut into spans, and those that lie within
one run are summed beforehand, side by side::

    sorted rows   3 3 5 5 | 5 5 5 5 | 5 5 5 5 | 5 8 9 9
    row 5 adds        . .   span 1    span 2    .
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.compat.tensors import assert_on_device
from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import assert_rows, check_indices, check_lengths
from lowprec.kernels.cuda.floats import FORMATS, read
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.tiles import packed, row_tile, row_tiles

_SPAN = tl.constexpr(32)


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``. The result's size depends on the data, so this waits for the device."""
    if values.dtype not in FORMATS or not values.shape[1]:
        return reference.sum_rows(rows, values, sources, scales, num_rows)
    distinct, sums = padded_sums(rows, values, sources, scales, num_rows)
    places = (distinct >= 0).nonzero().squeeze(1)
    return distinct[places], sums[places]


def padded_sums(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """Return ``sum_rows`` spread over a place for each entry. A spare place has row -1 and no sum."""
    check_indices(rows, sources)
    check_lengths(rows, sources, scales)
    count, (num_values, width) = len(rows), values.shape
    assert_rows(rows, num_rows)
    if sources is None and count > num_values:
        raise IndexError(f"a gradient has {count:,} entries but only {num_values:,} values")
    if sources is not None:
        has_value = (rows < 0) | ((sources >= 0) & (sources < num_values))
        assert_on_device(has_value.all(), "the source of a gradient's entry is out of range")

    # A radix sort takes half as many passes over narrow keys.
    keys = rows.clamp(-1, num_rows).to(torch.int32 if num_rows < 2**31 else torch.int64)
    keys, order = keys.sort(stable=True)
    ends = torch.searchsorted(keys, keys, right=True)
    terms = (
        packed(values),
        order if sources is None else sources[order],
        None if scales is None else scales.float()[order],
        num_values,
    )
    spans = values.new_empty((count // _SPAN.value, width), dtype=torch.float32)
    grid, tile = row_tiles(len(spans), width)
    launch(_sum_spans, grid, spans, ends, *terms, len(spans), **tile)
    distinct, sums = rows.new_empty(count), values.new_empty((count, width), dtype=torch.float32)
    grid, tile = row_tiles(count, width)
    launch(_sum_runs, grid, distinct, sums, spans, keys, ends, *terms, count, num_rows, **tile)
    return distinct, sums


@triton.jit
def _term(
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    num_values: tl.tensor,
    entry: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    source = tl.load(sources + entry, wanted, -1)
    x = read(values + source * WIDTH + columns, (source >= 0) & (source < num_values) & (columns < WIDTH))
    if scales is not None:
        x *= tl.load(scales + entry, wanted, 0.0)
    return x


@kernel
def _sum_spans(
    spans: tl.tensor,
    ends: tl.tensor,
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    num_values: tl.int64,
    num_spans: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    span, columns = row_tile(ROWS, COLUMNS)
    first = span * _SPAN
    is_whole = tl.load(ends + first, span < num_spans, 0) >= first + _SPAN
    if tl.max(is_whole.to(tl.int32)) > 0:
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for place in range(_SPAN):
            total += _term(values, sources, scales, num_values, first + place, is_whole, columns, WIDTH)
        tl.store(spans + span * WIDTH + columns, total, is_whole & (columns < WIDTH))


@kernel
def _sum_runs(
    distinct: tl.tensor,
    sums: tl.tensor,
    spans: tl.tensor,
    keys: tl.tensor,
    ends: tl.tensor,
    values: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    num_values: tl.int64,
    count: tl.int64,
    num_rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, columns = row_tile(ROWS, COLUMNS)
    row = tl.load(keys + first, first < count, -1).to(tl.int64)
    before = tl.load(keys + first - 1, (first > 0) & (first < count), -1)
    is_first = (row != before) & (row >= 0) & (row < num_rows)
    entry, end = first, tl.load(ends + first, is_first, 0)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    left = tl.max(end - entry)
    while left > 0:
        is_span = (entry % _SPAN == 0) & (entry + _SPAN <= end)
        total += tl.load(spans + entry // _SPAN * WIDTH + columns, is_span & (columns < WIDTH), 0.0)
        total += _term(values, sources, scales, num_values, entry, (entry < end) & ~is_span, columns, WIDTH)
        entry += tl.where(is_span, _SPAN, 1)
        left = tl.max(end - entry)
    tl.store(sums + first * WIDTH + columns, total, is_first & (columns < WIDTH))
    if tl.program_id(1) == 0:
        tl.store(distinct + first, tl.where(is_first, row, -1), first < count)
