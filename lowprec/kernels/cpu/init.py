"""Starting rows afresh, with the bits of ``reference.init``, and their state with them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from numba import float32, uint16, uint32, uint64
from torch import Tensor

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Draft, Table
from lowprec.kernels.cpu.compiler import Ints, inlined
from lowprec.kernels.cpu.launch import Program, Stage, stage, words
from lowprec.kernels.cpu.noise import philox
from lowprec.kernels.cpu.simd import (
    LANES,
    Lanes,
    address_of,
    convert,
    fill,
    lane_numbers,
    load,
    prefetch,
    sqrt,
    stack,
    store,
    where,
)
from lowprec.kernels.descriptors import Descriptor, Form, NewRows, described, forms_of
from lowprec.kernels.reference.init import QUANTILE_TERMS, Bounds

_PER_CALL = 4 * LANES  # a value takes one word of a block
_ROWS_AHEAD = 8
_ADDRESS, _HALVES, _PATTERN, _FILL_WORDS = range(
    4
)  # a state's row is some 16-bit halves, which repeat in fours


class Rows(NamedTuple):
    """The rows to start, which is what a part of :func:`starts` takes as its shared record."""

    rows: Ints
    ids: Ints
    size: int
    key: int


class StartForm(NamedTuple):
    """What lasts of a ``RowStart`` for as long as its tensors stay where they are."""

    forms: tuple[Form, ...]  # of the rows, and then of the states
    width: int
    bounds: tuple[float, ...]
    values: tuple[float, ...]  # of the states


def start_of(
    table: Tensor, width: int, bounds: Sequence[float], states: Sequence[tuple[Tensor, float]]
) -> StartForm:
    """Return what :func:`starts` must know of a table."""
    forms = forms_of([table, *[state for state, _ in states]])
    return StartForm(forms, width, Bounds(*bounds), tuple([value for _, value in states]))


def has_kernel(start: StartForm) -> bool:
    """Return whether a kernel can write the table and its state."""
    table, *states = start.forms
    is_even = all(state is not None and state[1].itemsize % 2 == 0 for state in states)
    return is_even and described(table, start.width) is not None


def starts(tables: Sequence[StartForm]) -> tuple[Stage, Any]:
    """Return a stage that starts rows of each table, and the memory that it points into."""
    parts, memory = [], []
    for (form, *states), width, bounds, values in tables:
        fills = []
        for (start, dtype, shape), value in zip(filter(None, states), values, strict=True):
            fills += [start, shape[1:].numel() * dtype.itemsize // 2, _pattern(value, dtype)]
        memory.append(words(fills))
        table: Descriptor | None = described(form, width)
        parts.append((*(table or ()), *bounds, memory[-1][1], len(states)))
    return _start.over(parts), memory


def start_rows_(change: NewRows) -> bool:
    """Start rows that are in range, and return True, unless there is no kernel for that."""
    start = start_of(change.table, change.width, change.bounds, change.states)
    if has_kernel(start) and (count := change.rows.numel()):
        own, _memory = starts([start])
        rows = change.rows.data_ptr(), change.ids.data_ptr(), count, change.key
        Program([own]).run(count * cost_of(change.table.shape[1]), *rows)
    return has_kernel(start)


def cost_of(width: int) -> int:
    """Return the cost of starting a row."""
    return 2 * width + 64


@lru_cache(maxsize=64)
def _pattern(value: float, dtype: torch.dtype) -> int:
    return int(torch.full((8 // dtype.itemsize,), value, dtype=dtype, device="cpu").view(torch.int64))


def _all_rows(table: Table, _bounds: Bounds, _fills: Ints, _num_fills: int, new: Rows) -> tuple[int, int]:
    return new.size, 2 * table.width + 64


@stage(_all_rows)
def _start(
    first: int, last: int, table: Table, bounds: Bounds, fills: Ints, num_fills: int, new: Rows
) -> None:
    draws, (low, high, floor, ceiling, mean, std) = address_of(stack(uint32, _PER_CALL)), bounds
    draft = Draft(address_of(stack(float32, table.width if codec.is_scaled(table) else 0)), 0, 1)
    for i in range(first, last):
        row, ahead = new.rows[i], new.rows[min(i + _ROWS_AHEAD, last - 1)]
        codec.fetch(table, ahead, 0, table.width)
        for column in range(0, table.width, LANES):
            lane = column % _PER_CALL
            if lane == 0:
                philox(draws, lane_numbers() + column // 4, fill(new.ids[i], uint64), new.key)
            unit = (convert(load(draws + 4 * lane, uint32, LANES) >> 9, float32) + 0.5) * 2.0**-23
            x = low + unit * (high - low)
            if std:
                x = mean + std * _normal_quantile(x)
            codec.put(table, row, column, where(x < floor, floor, where(x > ceiling, ceiling, x)), draft)
        codec.commit(table, row, draft, True)
        for at in range(0, _FILL_WORDS * num_fills, _FILL_WORDS):
            state, size = fills[at + _ADDRESS], fills[at + _HALVES]
            halves = convert(fill(fills[at + _PATTERN], uint64) >> (lane_numbers() & 3) * 16, uint16)
            prefetch(state + 2 * ahead * size)
            for half in range(0, size, LANES):
                store(state + 2 * (row * size + half), halves, size - half)


@inlined
def _normal_quantile(share: Lanes) -> Lanes:
    tukey = sqrt(sqrt(sqrt(share))) - sqrt(sqrt(sqrt(where(share > 1.0, 0.0, 1.0 - share))))
    total = fill(0, float32)
    for term in QUANTILE_TERMS:
        total = total * (tukey * tukey) + term
    return total * tukey
