"""Starting values and state for new rows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices, check_lengths
from lowprec.kernels.cuda.floats import FORMATS
from lowprec.kernels.cuda.idmap_fill import fill_rows_
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.noise import word_at
from lowprec.kernels.cuda.records import (
    COUNT,
    Records,
    by_launch,
    fields,
    own_form,
    own_rows,
    pointer,
    single,
)
from lowprec.kernels.cuda.scaled import has_kernel, table_form, write_rows
from lowprec.kernels.cuda.tiles import is_packed, packed
from lowprec.kernels.descriptors import NewRows
from lowprec.kernels.reference.init import QUANTILE_TERMS, Bounds
from lowprec.kernels.reference.rows import width_of

_MOST_STATES = 8

# Each state then has three words: its address, the 16-bit halves in a row of it, and two halves to repeat.
_TABLE, _NUM_ROWS, _ROWS, _IDS, _SPILL, _SPILLED = fields(6)
_KEY, _LOW, _SPAN, _FLOOR, _CEILING, _MEAN, _STD, _NUM_STATES, _STATES = fields(9, 8)
_TERMS = tl.constexpr(QUANTILE_TERMS)


def start_rows_(changes: Sequence[NewRows]) -> None:
    """See ``groups.start_rows_``. The tables share a launch."""
    described = []
    for table, rows, ids, key, bounds, states, width, spill in changes:
        check_indices(rows, ids)
        check_lengths(rows, ids)
        width = width_of(table, width)
        fills, others = _split(states) if has_kernel(table, width) else (None, list(states))
        if spill is not None and (fills is None or others):
            rows = ids = torch.cat([rows, spill.listed()])
            spill = None
        if fills is None:
            reference.init_rows_(table, rows[rows >= 0], ids[rows >= 0], key, bounds, width)
        elif width and len(rows):
            low, high, *rest = np.array(Bounds(*bounds), np.float32)
            numbers = key, *map(float, (low, high - low, *rest)), len(fills) // 3
            record = table, len(table), packed(rows), packed(ids), *(spill or (None, None)), *numbers, *fills
            form, tiles = table_form(table, len(rows), width)
            described += [(table.device, form, (len(rows), record, (form, tiles)))]
        for state, value in others:
            fill_rows_(state, rows, value)
    for own in by_launch(described):
        counts, listed, tiling = zip(*own, strict=True)
        Records(counts, listed, listed[0][0].device, tiling).launch_tiles(_start_rows, 0)


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """See ``reference.init_rows_``. Negative rows are passed over, and the others must be distinct."""
    start_rows_([NewRows(table, rows, ids, key, bounds, (), width)])


def _split(states: Sequence[tuple[Tensor, float]]) -> tuple[list[Any], list[tuple[Tensor, float]]]:
    """Return the words of the states that the kernel can fill, and the other states."""
    words: list[Any] = []
    others = []
    for state, value in states:
        if state.dtype in (*FORMATS, torch.int32) and is_packed(state) and len(words) < 3 * _MOST_STATES:
            words += [state, state.shape[1:].numel() * state.itemsize // 2, _halves(value, state.dtype)]
        else:
            others += [(state, value)]
    return words, others


@lru_cache(maxsize=64)
def _halves(value: float, dtype: torch.dtype) -> int:
    return int(torch.full((2,), value, dtype=dtype, device="cpu").view(torch.int32)[0])


@kernel
def _start_rows(records: tl.tensor, num_records: tl.int64, TILING: tl.constexpr, FORMS: tl.constexpr) -> None:
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            _start_tile(record, tile, *FORMS[number])


@triton.jit
def _start_tile(
    record: tl.tensor,
    tile: tl.tensor,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, exists, columns = own_rows(record, tile, WIDTH, ROWS, COLUMNS)
    count, num_rows = tl.load(record + COUNT), tl.load(record + _NUM_ROWS)
    total = count + tl.load(pointer(record + _SPILLED, tl.int64), tl.load(record + _SPILLED) != 0, 0)
    while tl.max((exists & (items < total)).to(tl.int32)) > 0:  # the items after the list's are the spill's
        is_listed, is_spilled = items < count, exists & (items >= count) & (items < total)
        spilled = tl.load(pointer(record + _SPILL, tl.int32) + items - count, is_spilled, -1).to(tl.int64)
        row = tl.maximum(tl.load(pointer(record + _ROWS, tl.int64) + items, is_listed, -1), spilled)
        tl.device_assert(row < num_rows, "a row is out of range for its table")
        present = (row >= 0) & (row < num_rows)
        if tl.max(present.to(tl.int32)) > 0:
            ids = tl.where(is_listed, tl.load(pointer(record + _IDS, tl.int64) + items, is_listed, 0), row)
            blocks = tl.broadcast_to(columns >> 2, (ROWS, COLUMNS))
            words = word_at(blocks, ids, tl.load(record + _KEY), columns & 3)
            unit = ((words >> 9).to(tl.float32) + 0.5) * 2.0**-23
            x = single(record + _LOW) + unit * single(record + _SPAN)
            if single(record + _STD) != 0:
                x = single(record + _MEAN) + single(record + _STD) * _normal_quantile(x)
            floor, ceiling = single(record + _FLOOR), single(record + _CEILING)
            x = tl.where(x < floor, floor, tl.where(x > ceiling, ceiling, x))
            table = pointer(record + _TABLE, DTYPE)
            write_rows(table, row, columns, present, x, None, None, WIDTH, BITS, True)
            _fill_states(record, row, columns, present, COLUMNS)
        items += count


@triton.jit
def _normal_quantile(share: tl.tensor) -> tl.tensor:
    rest = tl.maximum(1 - share, 0.0)
    tukey = tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(share))) - tl.sqrt_rn(tl.sqrt_rn(tl.sqrt_rn(rest)))
    total = tl.zeros_like(share)
    for number in tl.static_range(len(_TERMS.value)):
        total = total * (tukey * tukey) + _TERMS.value[number]
    return total * tukey


@triton.jit
def _fill_states(
    record: tl.tensor, row: tl.tensor, columns: tl.tensor, present: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """The program with a row's first columns fills all of its state."""
    number = tl.full((), 0, tl.int64)
    while (number < tl.load(record + _NUM_STATES)) & (tl.min(columns) == 0):
        state = record + _STATES + 3 * number
        size, done = tl.load(state + 1), tl.full((), 0, tl.int64)
        halves = (tl.load(state + 2) >> (columns & 1) * 16).to(tl.int16)
        while done < size:
            at = done + columns
            tl.store(pointer(state, tl.int16) + row * size + at, halves, present & (at < size))
            done += COLUMNS
        number += 1
