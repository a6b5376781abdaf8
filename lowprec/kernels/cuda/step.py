"""Optimizer steps. Each element of a weight and of its state belongs to one program."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices
from lowprec.kernels.cuda.clock import numbers_of, tick_all
from lowprec.kernels.cuda.floats import FORMATS, TYPES, read
from lowprec.kernels.cuda.grouping import AFTER_ENTRIES, OWN_TILING, padded_sums
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import draws_at, hashed_with
from lowprec.kernels.cuda.records import (
    Records,
    Tiling,
    by_launch,
    own_form,
)
from lowprec.kernels.cuda.scaled import has_kernel, read_rows, table_tiles, write_rows
from lowprec.kernels.cuda.step_tiles import SIZE, step_tile, step_tile_of_rows
from lowprec.kernels.cuda.tiles import flat_programs, packed, row_tile
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.device_steps import DeviceStep
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import key_for


def can_step(step: DeviceStep) -> bool:
    """Return whether ``step_`` can take a step."""
    grad = _values(step)
    return grad.dtype in FORMATS and all(has_kernel(x, grad.shape[1]) for x in (step.table, *step.states))


def step_(steps: Sequence[DeviceStep]) -> None:
    """Take steps whose shapes have been checked. Sparse ones share their launches, and so do dense ones."""
    described = []
    for step in steps:
        form, tiles = _form(step)
        described.append((_kind(step), form, (step, numbers_of(step), (form, tiles))))
    shares_memory = len({step.table.untyped_storage().data_ptr() for step in steps}) < len(steps)
    for own in [[own] for *_, own in described] if shares_memory else by_launch(described):
        _step_alike(*zip(*own, strict=True))


def dense_step_(
    weight: Tensor,
    states: list[Tensor],
    grad: Tensor,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """See ``reference.dense_step_``."""
    if can_step(
        step := DeviceStep(weight, states, grad, Rule(rule), Scalars(*scalars), stream.tolist(), nearest)
    ):
        step_([step])
    else:
        numbers_of(step)  # which refuses a capture
        reference.dense_step_(weight, states, grad, rule, scalars, stream, nearest)


def sparse_step_(
    weight: Tensor,
    states: list[Tensor],
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """See ``reference.sparse_step_``."""
    entries = Entries(rows, values, sources, scales)
    if can_step(
        step := DeviceStep(weight, states, entries, Rule(rule), Scalars(*scalars), stream.tolist(), nearest)
    ):
        step_([step])
    else:
        reference.sparse_step_(weight, states, *entries, rule, scalars, stream, nearest)


def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """See ``reference.scatter_``."""
    if values.dtype not in FORMATS or not has_kernel(table, values.shape[1]):
        reference.scatter_(table, rows, values, stream, start, nearest)
        return
    check_indices(rows)
    key = (0, 0) if nearest else key_for(stream, table.device)
    grid, tile = table_tiles(table, *values.shape)
    inputs = (packed(rows), packed(values), len(rows), len(table), *key, start)
    launch(_scatter, grid, table, *inputs, NEAREST=nearest, **tile)


def _values(step: DeviceStep) -> Tensor:
    return step.gradient.values if isinstance(step.gradient, Entries) else step.gradient


def _is_flat(step: DeviceStep) -> bool:
    """Return whether a step treats all elements alike, so that the width does not matter."""
    return isinstance(step.gradient, Tensor) and not step.rule.num_rowwise and not is_scaled(step.table)


def _kind(step: DeviceStep) -> tuple[Any, ...]:
    return step.table.device, _is_flat(step), isinstance(step.gradient, Entries)


def _form(step: DeviceStep) -> tuple[tuple[Any, ...], int]:
    """Return the constants that follow ``ALIGNED`` in the function of a step's tiles, and how many it has."""
    table, grad = step.table, _values(step)
    dtypes = [TYPES[x.dtype] for x in (grad, table, *step.states, table, table, table)]
    shared = *dtypes[:5], int(step.rule), step.nearest
    if _is_flat(step):
        return (*shared, not grad.numel() % 8), flat_programs(grad.numel())
    count = len(step.gradient.rows if isinstance(step.gradient, Entries) else grad)
    (down, across), tile = table_tiles(table, count, grad.shape[1])
    return (*shared, tile["WIDTH"], tile["BITS"], tile["ROWS"], tile["COLUMNS"]), down if across else 0


def _step_alike(steps: Sequence[DeviceStep], numbers: Sequence[tuple[Any, ...]], tiling: Tiling) -> None:
    like, tables = steps[0], [(step.table, *step.states) for step in steps]
    if isinstance(like.gradient, Entries):
        gradients: list[Any] = [step.gradient for step in steps]
        sizes = [len(step.table) for step in steps]
        records, rows, _sums = padded_sums(gradients, sizes, numbers, tables, tiling)
        records.launch_tiles(_step_rows, OWN_TILING, rows, ALIGNED=records.is_aligned)
        return
    grads, blank = [packed(_values(step)) for step in steps], (0,) * (AFTER_ENTRIES.value - SIZE.value - 1)
    counts = [-(-grad.numel() // 8) if _is_flat(like) else len(grad) for grad in grads]
    described = [(*n, g, g.numel(), *blank, *own) for n, g, own in zip(numbers, grads, tables, strict=True)]
    records = Records(counts, described, like.table.device, tiling)
    if any(step.clock for step in steps):
        launch(tick_all, len(steps), records.words)
    if _is_flat(like):
        records.launch_tiles(_step_all, 0, ALIGNED=records.is_aligned)
    else:
        records.launch_tiles(_step_rows, 0, None, ALIGNED=records.is_aligned)


@kernel
def _step_all(
    records: tl.tensor,
    num_records: tl.int64,
    ALIGNED: tl.constexpr,
    TILING: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            step_tile(record, tile, ALIGNED, *FORMS[number])


@kernel
def _step_rows(
    records: tl.tensor,
    num_records: tl.int64,
    rows: tl.tensor,
    ALIGNED: tl.constexpr,
    TILING: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    """Step ``rows``, which are distinct and in range or else negative; without them, every row."""
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            step_tile_of_rows(record, tile, rows, ALIGNED, *FORMS[number])


@kernel
def _scatter(
    table: tl.tensor,
    rows: tl.tensor,
    values: tl.tensor,
    count: tl.int64,
    num_rows: tl.int64,
    key: tl.int64,
    step: tl.int64,
    start: tl.int64,
    NEAREST: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, columns = row_tile(ROWS, COLUMNS)
    row = tl.load(rows + items, items < count, -1)
    tl.device_assert(row < num_rows, "a row is out of range for its table")
    present, at = (row >= 0) & (row < num_rows), row * WIDTH + columns + start
    x = read(values + items * WIDTH + columns, present & (columns < WIDTH))
    before = read_rows(table, row, columns, present, WIDTH, BITS)
    draws = hashed_with(draws_at(at >> 3, at & 7, key, step), x)
    write_rows(table, row, columns, present, x, before, draws, WIDTH, BITS, NEAREST)
