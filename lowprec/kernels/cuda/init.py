"""Starting values and state for new rows."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices, check_lengths
from lowprec.kernels.cuda.floats import FORMATS, TYPES
from lowprec.kernels.cuda.idmap_fill import fill_rows_
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.noise import word_at
from lowprec.kernels.cuda.records import Records, by_kind, fields, own_rows, pointer, single
from lowprec.kernels.cuda.scaled import has_kernel, table_tiles, write_rows
from lowprec.kernels.cuda.tiles import is_packed, packed
from lowprec.kernels.descriptors import NewRows
from lowprec.kernels.reference.rows import width_of

_MOST_STATES = 8

# Each state then has three words: its address, the 16-bit halves in a row of it, and two halves to repeat.
_TABLE, _NUM_ROWS, _ROWS, _IDS, _KEY, _LOW, _SPAN, _FLOOR, _CEILING, _NUM_STATES, _STATES = fields(11)


def start_rows_(changes: Sequence[NewRows]) -> None:
    """See ``groups.start_rows_``. Tables of one width and format share a launch."""
    described = []
    for table, rows, ids, key, bounds, states, width, _ in changes:
        check_indices(rows, ids)
        check_lengths(rows, ids)
        width, others = width_of(table, width), list(states)
        if has_kernel(table, width):
            fills, others = _split(states)
            low, high, floor, ceiling = np.array(bounds, np.float32)
            numbers = map(float, (low, high - low, floor, ceiling))
            record = table, len(table), packed(rows), packed(ids), key, *numbers, len(fills) // 3, *fills
            described += [((table.device, table.dtype, table.shape[1], width), (width, len(rows), record))]
        else:
            reference.init_rows_(table, rows[rows >= 0], ids[rows >= 0], key, bounds, width)
        for state, value in others:
            fill_rows_(state, rows, value)
    for own in by_kind(described):
        (width, *_), counts, listed = zip(*own, strict=True)
        table = listed[0][0]
        if width and any(counts):
            (_, across), tile = table_tiles(table, 0, width)
            records = Records(counts, listed, table.device)
            records.launch(_start_rows, tile["ROWS"], across=across, DTYPE=TYPES[table.dtype], **tile)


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
        if state.dtype in FORMATS and is_packed(state) and len(words) < 3 * _MOST_STATES:
            words += [state, state.shape[1:].numel() * state.itemsize // 2, _halves(value, state.dtype)]
        else:
            others += [(state, value)]
    return words, others


@lru_cache(maxsize=64)
def _halves(value: float, dtype: torch.dtype) -> int:
    return int(torch.full((2,), value, dtype=dtype, device="cpu").view(torch.int32)[0])


@kernel
def _start_rows(
    records: tl.tensor,
    num_records: tl.int64,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    record, items, exists, columns = own_rows(records, num_records, ROWS, COLUMNS)
    row, num_rows = (
        tl.load(pointer(record + _ROWS, tl.int64) + items, exists, -1),
        tl.load(record + _NUM_ROWS),
    )
    tl.device_assert(row < num_rows, "a row is out of range for its table")
    present = (row >= 0) & (row < num_rows)
    if tl.max(present.to(tl.int32)) > 0:
        ids = tl.load(pointer(record + _IDS, tl.int64) + items, exists, 0)
        blocks = tl.broadcast_to(columns >> 2, (ROWS, COLUMNS))
        words = word_at(blocks, ids, tl.load(record + _KEY), columns & 3)
        x = single(record + _LOW) + ((words >> 9).to(tl.float32) + 0.5) * 2.0**-23 * single(record + _SPAN)
        floor, ceiling = single(record + _FLOOR), single(record + _CEILING)
        x = tl.where(x < floor, floor, tl.where(x > ceiling, ceiling, x))
        write_rows(pointer(record + _TABLE, DTYPE), row, columns, present, x, None, None, WIDTH, BITS, True)

        number = tl.full((), 0, tl.int64)
        while (number < tl.load(record + _NUM_STATES)) & (tl.program_id(1) == 0):
            state = record + _STATES + 3 * number
            size, done = tl.load(state + 1), tl.full((), 0, tl.int64)
            halves = (tl.load(state + 2) >> (columns & 1) * 16).to(tl.int16)
            while done < size:
                at = done + columns
                tl.store(pointer(state, tl.int16) + row * size + at, halves, present & (at < size))
                done += COLUMNS
            number += 1
