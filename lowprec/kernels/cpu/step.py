"""Optimizer steps: one pass over a weight and its state. ``reference.update`` defines them."""

import math
from typing import Any, NamedTuple

import torch
from numba import float32, int64, uint16
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.floats import fetch, read, write, write_rounded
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
    packed,
)
from lowprec.kernels.cpu.noise import (
    PER_BLOCK,
    PER_CALL,
    blocks_per_row,
    draw_rows,
    draw_run,
    noise_lanes,
    row_noise,
)
from lowprec.kernels.cpu.pointwise import AHEAD, TILE
from lowprec.kernels.cpu.simd import LANES, address_of, fill, first_lane, sqrt, stack, total, where
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule, Scalars
from lowprec.kernels.streams import key_and_step
from lowprec.kernels.tasks import Task, finish

_MAX_WIDTH = 8192  # a row's scratch space is on the stack
_ROWS_AHEAD = 12
_A, _B, _C = STATE_MULTIPLIERS


class _Update(NamedTuple):
    """A step, inside a kernel. ``a``, ``b`` and ``c`` are the rule's state tensors, in order."""

    rule: int
    scalars: Scalars
    alters_gradient: int
    nearest: int
    weight: Floats
    a: Floats
    b: Floats
    c: Floats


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
        finish(sparse_step_(weight, states, rows, grad, None, None, rule, scalars, stream, nearest))
    else:
        update, size = _update(weight, states, rule, scalars, stream, nearest), weight.numel()
        _dense(-(-size // TILE), *update, packed(grad), size, cost=TILE)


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
) -> Task[None]:
    """See ``reference.sparse_step_``."""
    num_rows, width = weight.shape
    if not (_is_supported(weight, states, values) and 0 < width <= _MAX_WIDTH):
        reference.sparse_step_(weight, states, rows, values, sources, scales, rule, scalars, stream, nearest)
        return
    size, *entries = yield from group(rows, sources, scales, num_rows, values.shape[0])
    update = _update(weight, states, rule, scalars, stream, nearest)
    yield _sparse.job(size, *update, packed(values), width, *entries, scales is not None, cost=2 * width)


def _is_supported(weight: Tensor, states: list[Tensor], grad: Tensor) -> bool:
    return grad.dtype in FORMATS and all(t.dtype in FORMATS and t.is_contiguous() for t in (weight, *states))


def _update(
    weight: Tensor, states: list[Tensor], rule: int, scalars: list[float], stream: Tensor, nearest: bool
) -> tuple[Any, ...]:
    """Return the arguments that both kernels start with."""
    s = Scalars(*scalars)
    alters_gradient = s.sign != 1 or s.l2 != 0
    return rule, s, alters_gradient, nearest, key_and_step(stream), *(weight, *states, None, None, None)[:4]


@Kernel
def _dense(
    first: int,
    last: int,
    rule: Constant,
    s: StepScalars,
    alters: Constant,
    nearest: Constant,
    key: Key,
    weight: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    grad: Floats,
    size: int,
) -> None:
    update = _Update(rule, s, alters, nearest, weight, a, b, c)
    noise = buffer = address_of(stack(uint16, TILE + 2 * PER_CALL))
    for tile in range(first * TILE, last * TILE, TILE):
        count = min(TILE, size - tile)
        if _needs_noise(update):
            noise = draw_run(buffer, tile, count, key)
        for lane in range(0, count, LANES):
            at, left = tile + lane, count - lane
            fetch(grad, at + AHEAD, 1)
            _fetch_all(update, at + AHEAD, 1)
            _step_lanes(update, s.lr, at, left, read(grad, at, left), noise + 2 * lane)


@Kernel
def _sparse(
    first: int,
    last: int,
    rule: Constant,
    s: StepScalars,
    alters: Constant,
    nearest: Constant,
    key: Key,
    weight: Floats,
    a: Floats,
    b: Floats,
    c: Floats,
    values: Floats,
    width: Width,
    rows: Ints,
    starts: Ints,
    sources: Ints,
    scales: Reals,
    scaled: Constant,
) -> None:
    update = _Update(rule, s, alters, nearest, weight, a, b, c)
    per_tile = max(1, min(LANES, 1024 // width))
    blocks = per_tile * blocks_per_row(width) + LANES
    counters, buffer = stack(int64, blocks), address_of(stack(uint16, PER_BLOCK * blocks))
    grads, rates = (address_of(stack(float32, per_tile * width)), FP32), stack(float32, LANES)
    for tile in range(first, last, per_tile):
        count = min(per_tile, last - tile)
        if _needs_noise(update):
            draw_rows(buffer, counters, rows, tile, count, width, key)

        # Rows are handled in two sweeps, so that one row's root and division overlap the next's sums.
        for i in range(count):
            row, ahead = rows[tile + i], rows[min(tile + i + _ROWS_AHEAD, last - 1)]
            _fetch_all(update, ahead * width, width)
            sum_group(grads, i * width, values, width, (starts, sources, scales, scaled), tile + i, last)
            if rule == Rule.ROWWISE_ADAGRAD:
                fetch(a, ahead, 1)
                squares = read(a, row, 1) + _mean_square(update, row * width, grads, i * width, width)
                write_rounded(a, row, 1, squares, noise_lanes(row_noise(buffer, i, row, width), _A))
                rates[i] = s.lr / (math.sqrt(first_lane(squares)) + s.eps)

        for i in range(count):
            row, lr = rows[tile + i], rates[i] if rule == Rule.ROWWISE_ADAGRAD else s.lr
            for column in range(0, width, LANES):
                g, noise = read(grads, i * width + column, width - column), row_noise(buffer, i, row, width)
                _step_lanes(update, lr, row * width + column, width - column, g, noise + 2 * column)


@inlined
def _step_lanes(u: _Update, lr: float, at: int, count: int, g: Any, noise: int) -> None:
    """Update up to 16 elements. Row-wise Adagrad arrives here as SGD at the row's own rate."""
    rule, s = u.rule, u.scalars
    w = read(u.weight, at, count)
    direction = g = _altered(u, g, w)
    if rule == Rule.ADAGRAD:
        squares = read(u.a, at, count) + g * g
        write_rounded(u.a, at, count, squares, noise_lanes(noise, _A))
        direction = g / (sqrt(squares) + s.eps)
    elif rule != Rule.SGD and rule != Rule.ROWWISE_ADAGRAD:
        mean = s.keep * read(u.a, at, count) + s.gain * g
        write_rounded(u.a, at, count, mean, noise_lanes(noise, _A))
        direction = g + s.keep * mean if rule == Rule.NESTEROV else mean
        if rule == Rule.ADAM or rule == Rule.AMSGRAD:
            square = read(u.b, at, count)
            square = square + s.square_gain * (g * g - square)
            write_rounded(u.b, at, count, square, noise_lanes(noise, _B))
            if rule == Rule.AMSGRAD:
                peak = read(u.c, at, count)
                square = where(peak > square, peak, square)
                write_rounded(u.c, at, count, square, noise_lanes(noise, _C))
            direction = mean / (sqrt(square) * s.root_scale + s.eps)
            w = w * s.shrink
    if u.nearest:
        write(u.weight, at, count, w - lr * direction)
    else:
        write_rounded(u.weight, at, count, w - lr * direction, noise_lanes(noise, 1))


@inlined
def _needs_noise(u: _Update) -> bool:
    return (u.weight[1] != FP32 and not u.nearest) or u.a[1] != FP32 or u.b[1] != FP32 or u.c[1] != FP32


@inlined
def _altered(u: _Update, g: Any, w: Any) -> Any:
    if not u.alters_gradient:
        return g
    return g * u.scalars.sign + u.scalars.l2 * w if u.scalars.l2 else g * u.scalars.sign


@inlined
def _mean_square(u: _Update, at: int, grads: Floats, grad_at: int, width: int) -> float:
    squares = fill(-0.0, float32)
    for column in range(0, width, LANES):
        left = width - column
        g = _altered(u, read(grads, grad_at + column, left), read(u.weight, at + column, left))
        squares = squares + g * g
    return total(squares) / float32(width)


@inlined
def _fetch_all(u: _Update, at: int, count: int) -> None:
    """Prefetch the weight, and the state that has an entry for each of its elements."""
    fetch(u.weight, at, count)
    if u.rule != Rule.SGD and u.rule != Rule.ROWWISE_ADAGRAD:
        fetch(u.a, at, count)
    if u.rule == Rule.ADAM or u.rule == Rule.AMSGRAD:
        fetch(u.b, at, count)
    if u.rule == Rule.AMSGRAD:
        fetch(u.c, at, count)
