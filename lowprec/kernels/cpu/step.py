"""Optimizer steps: one pass over a weight and its state. ``reference.update`` defines them."""

import math
from typing import Any

import torch
from numba import float32, int64, uint16
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.floats import NEAREST, fetch, read, write
from lowprec.kernels.cpu.grouping import group, sum_group
from lowprec.kernels.cpu.launch import (
    FORMATS,
    FP32,
    Constant,
    Floats,
    Ints,
    Kernel,
    Key,
    Reals,
    StepScalars,
    Width,
    inlined,
)
from lowprec.kernels.cpu.noise import PER_BLOCK, PER_CALL, blocks_per_row, draw_rows, draw_run, row_noise
from lowprec.kernels.cpu.pointwise import AHEAD, TILE
from lowprec.kernels.cpu.simd import LANES, address_of, fill, first_lane, sqrt, stack, total, where
from lowprec.kernels.rules import Rule
from lowprec.kernels.streams import Purpose, key_and_step

_MAX_WIDTH = 8192  # a row's scratch space is on the stack
_ROWS_AHEAD = 12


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
    if not _is_supported(weight, states, grad):
        reference.dense_step_(weight, states, grad, rule, scalars, stream, nearest)
    elif rule == Rule.ROWWISE_ADAGRAD:
        rows = torch.arange(len(weight), device="cpu")
        sparse_step_(weight, states, rows, grad, None, None, rule, scalars, stream, nearest)
    else:
        update, size = _update(weight, states, rule, scalars, stream, nearest), weight.numel()
        _dense(-(-size // TILE), *update, grad.contiguous(), size, cost=TILE)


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
    num_rows, width = weight.shape
    if not (_is_supported(weight, states, values) and 0 < width <= _MAX_WIDTH):
        reference.sparse_step_(weight, states, rows, values, sources, scales, rule, scalars, stream, nearest)
        return
    size, *entries = group(rows, sources, scales, num_rows, len(values))
    update = _update(weight, states, rule, scalars, stream, nearest)
    _sparse(size, *update, values.contiguous(), width, *entries, scales is not None, cost=2 * width)


def _is_supported(weight: Tensor, states: list[Tensor], grad: Tensor) -> bool:
    return grad.dtype in FORMATS and all(t.dtype in FORMATS and t.is_contiguous() for t in (weight, *states))


def _update(
    weight: Tensor, states: list[Tensor], rule: int, scalars: list[float], stream: Tensor, nearest: bool
) -> list[Any]:
    """Return the arguments that both kernels start with."""
    arguments = [rule, scalars, nearest, weight, key_and_step(stream)]
    for number, state in enumerate(states):
        arguments += state, key_and_step(stream, Purpose.STATE + number)
    return arguments + [None, (0, 0)] * (3 - len(states))


@Kernel
def _dense(
    first: int,
    last: int,
    rule: Constant,
    s: StepScalars,
    nearest: Constant,
    weight: Floats,
    weight_key: Key,
    a: Floats,
    a_key: Key,
    b: Floats,
    b_key: Key,
    c: Floats,
    c_key: Key,
    grad: Floats,
    size: int,
) -> None:
    room = TILE + 2 * PER_CALL
    buffer = address_of(stack(uint16, 4 * room))
    for tile in range(first * TILE, last * TILE, TILE):
        count = min(TILE, size - tile)
        noise = (
            NEAREST if nearest or weight[1] == FP32 else draw_run(buffer, tile, count, weight_key),
            NEAREST if a[1] == FP32 else draw_run(buffer + 2 * room, tile, count, a_key),
            NEAREST if b[1] == FP32 else draw_run(buffer + 4 * room, tile, count, b_key),
            NEAREST if c[1] == FP32 else draw_run(buffer + 6 * room, tile, count, c_key),
        )
        for lane in range(0, count, LANES):
            at, left = tile + lane, count - lane
            fetch(grad, at + AHEAD, 1)
            _fetch_all(rule, (weight, a, b, c), at + AHEAD, 1)
            _step_lanes(rule, s, s.lr, (weight, a, b, c), at, left, read(grad, at, left), noise, lane)


@Kernel
def _sparse(
    first: int,
    last: int,
    rule: Constant,
    s: StepScalars,
    nearest: Constant,
    weight: Floats,
    weight_key: Key,
    a: Floats,
    a_key: Key,
    b: Floats,
    b_key: Key,
    c: Floats,
    c_key: Key,
    values: Floats,
    width: Width,
    rows: Ints,
    starts: Ints,
    sources: Ints,
    scales: Reals,
    scaled: Constant,
) -> None:
    rowwise = rule == Rule.ROWWISE_ADAGRAD
    a_width = 1 if rowwise else width
    per_tile = max(1, min(LANES, 1024 // width))
    blocks = per_tile * blocks_per_row(width) + LANES
    counters, room = stack(int64, blocks), 2 * PER_BLOCK * blocks
    buffer = address_of(stack(uint16, 2 * room))
    grads = address_of(stack(float32, per_tile * width)), FP32
    rates = stack(float32, LANES)
    for tile in range(first, last, per_tile):
        count = min(per_tile, last - tile)
        if not nearest and weight[1] != FP32:
            draw_rows(buffer, counters, rows, tile, count, width, weight_key)
        if a[1] != FP32:
            draw_rows(buffer + room, counters, rows, tile, count, a_width, a_key)
        if b[1] != FP32:
            draw_rows(buffer + 2 * room, counters, rows, tile, count, width, b_key)
        if c[1] != FP32:
            draw_rows(buffer + 3 * room, counters, rows, tile, count, width, c_key)

        # Rows are handled in two sweeps, so that one row's root and division overlap the next's sums.
        for i in range(count):
            row, span = rows[tile + i], (starts[tile + i], starts[tile + i + 1], starts[last])
            sum_group(grads, i * width, values, width, span, sources, scales, scaled)
            ahead = rows[min(tile + i + _ROWS_AHEAD, last - 1)]
            _fetch_all(rule, (weight, a, b, c), ahead * width, width)
            rates[i] = s.lr
            if rowwise:
                fetch(a, ahead, 1)
                squares = read(a, row, 1) + _mean_square(s, weight, row * width, grads, i * width, width)
                write(a, row, 1, squares, row_noise(buffer + room, i, row, 1), 0)
                rates[i] = s.lr / (math.sqrt(first_lane(squares)) + s.eps)

        for i in range(count):
            row = rows[tile + i]
            noise = (
                NEAREST if nearest else row_noise(buffer, i, row, width),
                row_noise(buffer + room, i, row, width),
                row_noise(buffer + 2 * room, i, row, width),
                row_noise(buffer + 3 * room, i, row, width),
            )
            for column in range(0, width, LANES):
                at, left = row * width + column, width - column
                g = read(grads, i * width + column, left)
                _step_lanes(rule, s, rates[i], (weight, a, b, c), at, left, g, noise, column)


@inlined
def _step_lanes(
    rule: int, s: StepScalars, lr: float, arrays: Any, at: int, count: int, g: Any, noise: Any, lane: int
) -> None:
    """Update up to 16 elements. Row-wise Adagrad arrives here as SGD at the row's own rate."""
    weight, a, b, c = arrays
    w = read(weight, at, count)
    direction = g = _effective(s, g, w)
    if rule == Rule.ADAGRAD:
        squares = read(a, at, count) + g * g
        write(a, at, count, squares, noise[1], lane)
        direction = g / (sqrt(squares) + s.eps)
    elif rule != Rule.SGD and rule != Rule.ROWWISE_ADAGRAD:
        mean = s.keep * read(a, at, count) + s.gain * g
        write(a, at, count, mean, noise[1], lane)
        direction = g + s.keep * mean if rule == Rule.NESTEROV else mean
        if rule == Rule.ADAM or rule == Rule.AMSGRAD:
            square = read(b, at, count)
            square = square + s.square_gain * (g * g - square)
            write(b, at, count, square, noise[2], lane)
            if rule == Rule.AMSGRAD:
                peak = read(c, at, count)
                square = where(peak > square, peak, square)
                write(c, at, count, square, noise[3], lane)
            direction = mean / (sqrt(square) * s.root_scale + s.eps)
    write(weight, at, count, w * s.shrink - lr * direction, noise[0], lane)


@inlined
def _effective(s: StepScalars, g: Any, w: Any) -> Any:
    return g * s.sign + s.l2 * w if s.l2 else g * s.sign


@inlined
def _mean_square(s: StepScalars, weight: Floats, at: int, grads: Floats, grad_at: int, width: int) -> float:
    squares = fill(0, float32)
    for column in range(0, width, LANES):
        g = _effective(
            s, read(grads, grad_at + column, width - column), read(weight, at + column, width - column)
        )
        squares = squares + g * g
    return total(squares) / float32(width)


@inlined
def _fetch_all(rule: int, arrays: Any, at: int, count: int) -> None:
    """Prefetch the weight, and the state that has an entry for each of its elements."""
    fetch(arrays[0], at, count)
    if rule != Rule.SGD and rule != Rule.ROWWISE_ADAGRAD:
        fetch(arrays[1], at, count)
    if rule == Rule.ADAM or rule == Rule.AMSGRAD:
        fetch(arrays[2], at, count)
    if rule == Rule.AMSGRAD:
        fetch(arrays[3], at, count)
