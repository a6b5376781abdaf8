"""Optimizer steps. Each element of a weight and of its state belongs to one program."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import assert_rows, check_indices
from lowprec.kernels.cuda.floats import FORMATS, read, write, write_rounded
from lowprec.kernels.cuda.grouping import padded_sums
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import draws_at
from lowprec.kernels.cuda.scaled import has_kernel, read_rows, table_tiles, write_rows
from lowprec.kernels.cuda.tiles import flat_programs, flat_tile, packed, row_tile
from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule
from lowprec.kernels.streams import key_for

_FIRST, _SECOND, _THIRD = map(tl.constexpr, STATE_MULTIPLIERS)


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
    arguments, constants = _common(weight, states, rule, scalars, stream, nearest)
    if not _has_kernel(weight, states, grad):
        reference.dense_step_(weight, states, grad, rule, scalars, stream, nearest)
    elif rule == Rule.ROWWISE_ADAGRAD or is_scaled(weight):
        _launch_by_rows(None, packed(grad), arguments, constants)
    else:
        launch(_step_all, flat_programs(grad.numel()), packed(grad), grad.numel(), *arguments, **constants)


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
    arguments, constants = _common(weight, states, rule, scalars, stream, nearest)
    if _has_kernel(weight, states, values):
        _launch_by_rows(*padded_sums(rows, values, sources, scales, len(weight)), arguments, constants)
    else:
        reference.sparse_step_(weight, states, rows, values, sources, scales, rule, scalars, stream, nearest)


def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """See ``reference.scatter_``."""
    if not _has_kernel(table, [], values):
        reference.scatter_(table, rows, values, stream, start, nearest)
        return
    check_indices(rows)
    assert_rows(rows, len(table))
    key = (0, 0) if nearest else key_for(stream, table.device)
    grid, tile = table_tiles(table, *values.shape)
    inputs = (packed(rows), packed(values), len(rows), len(table), *key, start)
    launch(_scatter, grid, table, *inputs, NEAREST=nearest, **tile)


def _has_kernel(weight: Tensor, states: list[Tensor], grad: Tensor) -> bool:
    return grad.dtype in FORMATS and all(has_kernel(table, grad.shape[1]) for table in (weight, *states))


def _common(
    weight: Tensor, states: list[Tensor], rule: int, scalars: list[float], stream: Tensor, nearest: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the last arguments of both kernels, and their constants."""
    is_rounded = any(table.element_size() <= 2 for table in (states if nearest else (weight, *states)))
    key = key_for(stream, weight.device) if is_rounded else (0, 0)
    if states:
        check_not_captured(weight.device, "an optimizer's step", "use one step's bias correction and decay")
    tables = (weight, *states, None, None, None)[:4]
    return (*tables, *key, *map(float, scalars)), {"RULE": Rule(rule).name, "NEAREST": nearest}


def _launch_by_rows(
    rows: Tensor | None, grad: Tensor, arguments: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    (programs, _), tile = table_tiles(arguments[0], *grad.shape)
    if grad.numel():
        launch(_step_rows, programs, grad, rows, len(grad), *arguments, **constants, **tile)


@kernel
def _step_all(
    grad: tl.tensor,
    size: tl.tensor,
    weight: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    key: tl.int64,
    step: tl.int64,
    lr: tl.tensor,
    sign: tl.tensor,
    l2: tl.tensor,
    shrink: tl.tensor,
    eps: tl.tensor,
    keep: tl.tensor,
    gain: tl.tensor,
    square_gain: tl.tensor,
    root_scale: tl.tensor,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
) -> None:
    blocks, lanes, at, mask = flat_tile(size, 0)
    w = read(weight + at, mask)
    g = _altered(read(grad + at, mask), w, sign, l2)
    draws = draws_at(blocks, lanes, key, step)
    numbers = (eps, keep, gain, square_gain, root_scale)
    direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
    w = _moved(w, direction, lr, shrink, RULE)
    if NEAREST:
        write(weight + at, w, mask)
    else:
        write_rounded(weight + at, w, draws, mask)


@kernel
def _step_rows(
    grad: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    weight: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    key: tl.int64,
    step: tl.int64,
    lr: tl.tensor,
    sign: tl.tensor,
    l2: tl.tensor,
    shrink: tl.tensor,
    eps: tl.tensor,
    keep: tl.tensor,
    gain: tl.tensor,
    square_gain: tl.tensor,
    root_scale: tl.tensor,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step ``rows``, which are distinct and in range or else negative; without them, every row."""
    items, columns = row_tile(ROWS, COLUMNS)
    row = tl.where(items < count, items, -1) if rows is None else tl.load(rows + items, items < count, -1)
    origin = row * WIDTH

    if RULE == "ROWWISE_ADAGRAD":
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for left in range(0, WIDTH, COLUMNS):
            mask = (row >= 0) & (left + columns < WIDTH)
            w = read_rows(weight, row, left + columns, (row >= 0) & (l2 != 0), WIDTH, BITS)
            g = _altered(read(grad + items * WIDTH + left + columns, mask), w, sign, l2)
            squares += g * g
        total = read(first + row, row >= 0) + tl.div_rn(tl.sum(squares, 1, keep_dims=True), WIDTH * 1.0)
        # Several threads read a row's state and its weights. None may write until all have.
        tl.debug_barrier()

    for left in range(0, WIDTH, COLUMNS):
        at, mask = origin + left + columns, (row >= 0) & (left + columns < WIDTH)
        w = read_rows(weight, row, left + columns, row >= 0, WIDTH, BITS)
        g = _altered(read(grad + items * WIDTH + left + columns, mask), w, sign, l2)
        if WIDTH % 8 == 0:
            blocks = ((origin + left) >> 3) + tl.arange(0, COLUMNS // 8)[None, :]
            draws = draws_at(blocks[:, :, None], tl.arange(0, 8)[None, None, :], key, step)
            draws = tl.reshape(draws, (ROWS, COLUMNS))
        else:
            draws = draws_at(at >> 3, at & 7, key, step)
        if RULE == "ROWWISE_ADAGRAD":
            direction = tl.div_rn(g, tl.sqrt_rn(total) + eps)
        else:
            numbers = (eps, keep, gain, square_gain, root_scale)
            direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
        moved = _moved(w, direction, lr, shrink, RULE)
        write_rows(weight, row, left + columns, row >= 0, moved, w, draws, WIDTH, BITS, NEAREST)

    if RULE == "ROWWISE_ADAGRAD":
        tl.debug_barrier()
        own = draws_at(origin >> 3, origin & 7, key, step)
        write_rounded(first + row, total, own * _FIRST & 0xFFFF, row >= 0)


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
    present, at = (row >= 0) & (row < num_rows), row * WIDTH + columns + start
    x = read(values + items * WIDTH + columns, present & (columns < WIDTH))
    before = read_rows(table, row, columns, present, WIDTH, BITS)
    draws = draws_at(at >> 3, at & 7, key, step)
    write_rows(table, row, columns, present, x, before, draws, WIDTH, BITS, NEAREST)


@triton.jit
def _altered(g: tl.tensor, w: tl.tensor, sign: tl.tensor, l2: tl.tensor) -> tl.tensor:
    return tl.where(l2 != 0, g * sign + w * l2, g * sign)


@triton.jit
def _direction(
    g: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    third: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    draws: tl.tensor,
    numbers: tl.tuple,
    RULE: tl.constexpr,
) -> tl.tensor:
    """Update state that has the weight's shape, and return what the learning rate multiplies."""
    eps, keep, gain, square_gain, root_scale = numbers
    if RULE == "SGD":
        direction = g
    else:
        moment = read(first + at, mask)
        moment = moment + g * g if RULE == "ADAGRAD" else keep * moment + gain * g
        if RULE == "MOMENTUM":
            direction = moment
        elif RULE == "NESTEROV":
            direction = g + keep * moment
        elif RULE == "ADAGRAD":
            direction = tl.div_rn(g, tl.sqrt_rn(moment) + eps)
        else:
            square = read(second + at, mask)
            square += square_gain * (g * g - square)
            write_rounded(second + at, square, draws * _SECOND & 0xFFFF, mask)
            if RULE == "AMSGRAD":
                square = tl.maximum(read(third + at, mask), square, propagate_nan=tl.PropagateNan.ALL)
                write_rounded(third + at, square, draws * _THIRD & 0xFFFF, mask)
            direction = tl.div_rn(moment, tl.sqrt_rn(square) * root_scale + eps)
        write_rounded(first + at, moment, draws * _FIRST & 0xFFFF, mask)
    return direction


@triton.jit
def _moved(
    w: tl.tensor, direction: tl.tensor, lr: tl.tensor, shrink: tl.tensor, RULE: tl.constexpr
) -> tl.tensor:
    if RULE == "ADAM" or RULE == "AMSGRAD":
        w *= shrink
    return w - lr * direction
