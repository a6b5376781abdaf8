"""Summing the gradients of many tables by row, in a fixed order and without atomics.

One stable sort makes a run of each row's entries, and the run's first entry adds it up. So that a
hot row does not hold up the rest, a table's sorted list is cut into spans, and those that lie
within one run are summed beforehand, side by side::

    sorted rows   3 3 5 5 | 5 5 5 5 | 5 5 5 5 | 5 8 9 9
    row 5 adds        . .   span 1    span 2    .

A span has 32 entries. Blocks of 32 spans are then summed in the same way.
"""

from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices, check_lengths
from lowprec.kernels.cuda.clock import AFTER_NUMBERS, NO_NUMBERS, tick
from lowprec.kernels.cuda.floats import FORMATS, TYPES, read
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import (
    COUNT,
    START,
    Records,
    Tiling,
    fields,
    own_form,
    own_rows,
    own_tile,
    pointer,
)
from lowprec.kernels.cuda.tiles import packed, row_tiles
from lowprec.kernels.descriptors import Entries

_SPAN, _BLOCK, _KEYS = tl.constexpr(32), tl.constexpr(32 * 32), tl.constexpr(512)

# The key of an entry is its row plus `_BASE`, so that each table's entries stay together.
_ROWS, _VALUES, _SOURCES, _SCALES, _NUM_VALUES, _NUM_ROWS, _BASE = fields(7, AFTER_NUMBERS)
SUMS, _SPANS, _BLOCKS, AFTER_ENTRIES = fields(4, _BASE.value + 1)  # each has float32 rows
_BY_SPAN, _BY_BLOCK, _BY_RUN, OWN_TILING = range(4)


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``. The result's size depends on the data, so this waits for the device."""
    if values.dtype not in FORMATS or not values.shape[1]:
        return reference.sum_rows(rows, values, sources, scales, num_rows)
    _, distinct, sums = padded_sums([Entries(rows, values, sources, scales)], [num_rows], [NO_NUMBERS], [()])
    places = (distinct >= 0).nonzero().squeeze(1)
    return distinct[places], sums[: len(rows) * values.shape[1]].view(-1, values.shape[1])[places]


def padded_sums(
    gradients: Sequence[Entries],
    sizes: Sequence[int],
    numbers: Sequence[Any],
    rest: Sequence[Any],
    *tilings: Tiling,
) -> tuple[Records, Tensor, Tensor]:
    """Return each gradient's ``sum_rows``, with a place for each entry. A spare place has row -1 and no sum.

    Their tables have ``sizes`` rows. Their records, which are returned too, begin with ``numbers``, whose
    clocks are ticked, and end with ``rest``. Each has the address of its sums, in the flat tensor returned.
    """
    like, counts = gradients[0].values, [len(entries.rows) for entries in gradients]
    shares = [  # of the sums, the spans and the blocks, in whole units of 16 bytes
        -(-(count // size * entries.values.shape[1]) // 4) * 4
        for entries, count in zip(gradients, counts, strict=True)
        for size in (1, _SPAN.value, _BLOCK.value)
    ]
    sums = like.new_empty(sum(shares), dtype=torch.float32)
    places = accumulate((4 * share for share in shares), initial=sums.data_ptr())
    own, base = [], 1
    for entries, size, before, after in zip(gradients, sizes, numbers, rest, strict=True):
        own.append(
            (*before, *_checked(*entries), len(entries.values), size, base, *islice(places, 3), *after)
        )
        base += size + 1
    by_size = [[_form(entries, size) for entries in gradients] for size in (_SPAN.value, _BLOCK.value, 1)]
    records = Records(counts, own, like.device, *by_size, *tilings)

    # A radix sort takes half as many passes over narrow keys.
    keys = like.new_empty(records.total, dtype=torch.int32 if base < 2**31 else torch.int64)
    records.launch(_make_keys, _KEYS.value, keys)
    keys, order = keys.sort(stable=True)

    for tiling, length in (_BY_SPAN, _SPAN.value), (_BY_BLOCK, _BLOCK.value):
        records.launch_tiles(_sum_spans, tiling, keys, order, SIZE=length, ALIGNED=records.is_aligned)
    distinct = torch.empty_like(order)
    records.launch_tiles(_sum_runs, _BY_RUN, distinct, keys, order, ALIGNED=records.is_aligned)
    return records, distinct, sums


def _form(entries: Entries, size: int) -> tuple[tuple[Any, ...], int]:
    """Return ``DTYPE, WIDTH, ROWS, COLUMNS``, and the number of tiles with a row for ``size`` entries."""
    width = entries.values.shape[1]
    (down, across), tile = row_tiles(len(entries.rows) // size, width)
    return (TYPES[entries.values.dtype], width, tile["ROWS"], tile["COLUMNS"]), down * across


def _checked(rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None) -> tuple[Any, ...]:
    check_indices(rows, sources)
    check_lengths(rows, sources, scales)
    if sources is None and len(rows) > len(values):
        raise IndexError(f"a gradient has {len(rows):,} entries but only {len(values):,} values")
    sources = None if sources is None else packed(sources)
    return packed(rows), packed(values), sources, None if scales is None else packed(scales.float())


@kernel
def _make_keys(records: tl.tensor, num_records: tl.int64, keys: tl.tensor) -> None:
    record, first = own_tile(records, num_records, _KEYS)
    entry = first + tl.arange(0, _KEYS)
    exists, num_rows = entry < tl.load(record + COUNT), tl.load(record + _NUM_ROWS)
    row = tl.load(pointer(record + _ROWS, tl.int64) + entry, exists, -1)
    source = _source(record, entry, exists)
    has_value = (source >= 0) & (source < tl.load(record + _NUM_VALUES))
    tl.device_assert(row < num_rows, "a row is out of range for its table")
    tl.device_assert((row < 0) | has_value, "the source of an entry of a gradient is out of range")
    key = tl.where((row >= 0) & (row < num_rows) & has_value, row, -1) + tl.load(record + _BASE)
    tl.store(keys + tl.load(record + START) + entry, key.to(keys.dtype.element_ty), exists)
    if first == 0:
        tick(record)


@kernel
def _sum_spans(
    records: tl.tensor,
    num_records: tl.int64,
    keys: tl.tensor,
    order: tl.tensor,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    TILING: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    """Sum spans from their entries, or blocks from their spans."""
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            _sum_tile_of_spans(record, tile, keys, order, SIZE, ALIGNED, *FORMS[number])


@kernel
def _sum_runs(
    records: tl.tensor,
    num_records: tl.int64,
    distinct: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    ALIGNED: tl.constexpr,
    TILING: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            _sum_tile_of_runs(record, tile, distinct, keys, order, ALIGNED, *FORMS[number])


@triton.jit
def _sum_tile_of_spans(
    record: tl.tensor,
    tile: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    SIZE: tl.constexpr,
    ALIGNED: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, _exists, columns = own_rows(record, tile, WIDTH, ROWS, COLUMNS)
    start, spans = tl.load(record + START), pointer(record + _SPANS, tl.float32, True)
    at, end = start + items * SIZE, start + tl.load(record + COUNT)
    key = tl.load(keys + at, at < end, 0)
    is_whole = _has_key(keys, at + SIZE - 1, key >= tl.load(record + _BASE), end, key)
    if tl.max(is_whole.to(tl.int32)) > 0:
        mask = is_whole & (columns < WIDTH)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for place in range(_SPAN):
            if SIZE == _SPAN:
                total += _term(record, order, at + place, is_whole, columns, DTYPE, ALIGNED, WIDTH)
            else:
                total += tl.load(spans + (items * _SPAN + place) * WIDTH + columns, mask, 0.0)
        out = spans if SIZE == _SPAN else pointer(record + _BLOCKS, tl.float32, True)
        tl.store(out + items * WIDTH + columns, total, mask)


@triton.jit
def _sum_tile_of_runs(
    record: tl.tensor,
    tile: tl.tensor,
    distinct: tl.tensor,
    keys: tl.tensor,
    order: tl.tensor,
    ALIGNED: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, exists, columns = own_rows(record, tile, WIDTH, ROWS, COLUMNS)
    spans, blocks = pointer(record + _SPANS, tl.float32, True), pointer(record + _BLOCKS, tl.float32, True)
    start, is_inside = tl.load(record + START), columns < WIDTH
    first, end = start + items, start + tl.load(record + COUNT)
    key = tl.load(keys + first, exists, 0)
    row = key.to(tl.int64) - tl.load(record + _BASE)
    is_first = (row >= 0) & (key != tl.load(keys + first - 1, exists & (items > 0), 0))
    at, is_open, total = first, is_first, tl.zeros((ROWS, COLUMNS), tl.float32)
    while tl.max(is_open.to(tl.int32)) > 0:
        place = at - start
        is_block = _has_key(keys, at + _BLOCK - 1, is_open & (place % _BLOCK == 0), end, key)
        is_span = _has_key(keys, at + _SPAN - 1, is_open & (place % _SPAN == 0), end, key)
        total += tl.load(blocks + place // _BLOCK * WIDTH + columns, is_block & is_inside, 0.0)
        total += tl.load(spans + place // _SPAN * WIDTH + columns, is_span & ~is_block & is_inside, 0.0)
        total += _term(record, order, at, is_open & ~is_span, columns, DTYPE, ALIGNED, WIDTH)
        at += tl.where(is_block, _BLOCK, tl.where(is_span, _SPAN, 1))
        is_open = _has_key(keys, at, is_open, end, key)
    tl.store(pointer(record + SUMS, tl.float32, True) + items * WIDTH + columns, total, is_first & is_inside)
    if tl.min(columns) == 0:
        tl.store(distinct + first, tl.where(is_first, row, -1), exists)


@triton.jit
def _has_key(keys: tl.tensor, at: tl.tensor, wanted: tl.tensor, end: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.load(keys + at, wanted & (at < end), -1) == key


@triton.jit
def _source(record: tl.tensor, entry: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    has_sources = tl.load(record + _SOURCES) != 0
    listed = tl.load(pointer(record + _SOURCES, tl.int64) + entry, wanted & has_sources, 0)
    return tl.where(has_sources, listed, entry)


@triton.jit
def _term(
    record: tl.tensor,
    order: tl.tensor,
    at: tl.tensor,
    wanted: tl.tensor,
    columns: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return what the entries at these places of the sorted list add to their rows."""
    entry = tl.load(order + at, wanted, 0) - tl.load(record + START)
    values = pointer(record + _VALUES, DTYPE, ALIGNED)
    x = read(values + _source(record, entry, wanted) * WIDTH + columns, wanted & (columns < WIDTH))
    has_scales = tl.load(record + _SCALES) != 0
    return x * tl.load(pointer(record + _SCALES, tl.float32) + entry, wanted & has_scales, 1.0)
