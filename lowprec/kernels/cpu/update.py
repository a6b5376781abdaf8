"""The arithmetic of each optimizer's rule, inside a kernel. ``reference.update`` defines it."""

import math
from typing import NamedTuple

from numba import float32, float64, int64, uint32

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Constant, inlined
from lowprec.kernels.cpu.floats import Floats, fetch, read, write_rounded
from lowprec.kernels.cpu.noise import Key, noise_lanes
from lowprec.kernels.cpu.simd import LANES, Lanes, any_lane, fill, first_lane, load, sqrt, total, view, where
from lowprec.kernels.descriptors import FP32
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule, Scalars

_A, _B, _C = STATE_MULTIPLIERS


class KernelUpdate(NamedTuple):
    """A step, inside a kernel. ``a``, ``b`` and ``c`` are the rule's state tensors, in order."""

    rule: Constant
    scalars: Scalars
    alters_gradient: Constant
    nearest: Constant
    key: Key
    a: Floats
    b: Floats
    c: Floats


@inlined
def moved(u: KernelUpdate, lr: float, w: Lanes, g: Lanes, place: tuple[int, int, int]) -> Lanes:
    """Return up to 16 weights after a step, and update their state.

    ``place`` is their position, their number, and the address of their draws. A row-wise rule arrives
    here with the row's own rate.
    """
    rule, s, (at, count, noise) = u.rule, u.scalars, place
    direction = g = _altered(u, g, w)
    if rule == Rule.ADAGRAD:
        squares = read(u.a, at, count) + g * g
        write_rounded(u.a, at, count, squares, noise_lanes(noise, _A))
        direction = g / (sqrt(squares) + s.eps)
    elif counts_steps(u):
        if rule == Rule.ROWWISE_ADAM:
            direction = s.keep * read(u.c, at, count) + s.gain * g
            write_rounded(u.c, at, count, direction, noise_lanes(noise, _C))
        w = w * s.shrink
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
    return w - lr * direction


@inlined
def row_rate(u: KernelUpdate, row: int, mean_square: float, noise: int) -> float:
    """Update the state that a row-wise rule has for a row, and return the row's learning rate."""
    s, square = u.scalars, read(u.a, row, 1)
    if u.rule == Rule.ROWWISE_ADAGRAD:
        square = square + mean_square
        write_rounded(u.a, row, 1, square, noise_lanes(noise, _A))
        return s.lr / (math.sqrt(first_lane(square)) + s.eps)
    square, steps = square + s.square_gain * (mean_square - square), read(u.b, row, 1) + 1
    write_rounded(u.a, row, 1, square, noise_lanes(noise, _A))
    write_rounded(u.b, row, 1, steps, noise_lanes(noise, _B))
    first, second = _bias_corrections(s, int64(first_lane(steps)))
    return s.lr / (first * (math.sqrt(first_lane(square) / second) + s.eps))


@inlined
def mean_square(u: KernelUpdate, table: Table, row: int, grad: int) -> float:
    squares = fill(-0.0, float32)
    for column in range(0, table.width, LANES):
        g = _altered(
            u, load(grad + 4 * column, float32, table.width - column), codec.decode(table, row, column)
        )
        squares = squares + g * g
    return total(squares) / float32(table.width)


@inlined
def is_at_rest(u: KernelUpdate, at: int, count: int) -> bool:
    """Return whether a step with no gradient would leave these elements, and their state, as they are."""
    if u.scalars.l2 != 0 or u.scalars.shrink != 1 or is_rowwise(u) or u.rule == Rule.SGD:
        return False
    has_squares = u.rule == Rule.ADAM or u.rule == Rule.AMSGRAD
    for lane in range(0, count, LANES):
        bits = view(read(u.a, at + lane, count - lane), uint32)
        if has_squares:
            bits = bits | view(read(u.b, at + lane, count - lane), uint32)
        if any_lane(bits > 0):
            return False
    return True


@inlined
def fetch_states(u: KernelUpdate, at: int, count: int) -> None:
    """Prefetch the state that has an entry for each element of the weight."""
    if u.rule != Rule.SGD and not is_rowwise(u):
        fetch(u.a, at, count, to_write=True)
    if u.rule == Rule.ADAM or u.rule == Rule.AMSGRAD:
        fetch(u.b, at, count, to_write=True)
    if u.rule == Rule.AMSGRAD or u.rule == Rule.ROWWISE_ADAM:
        fetch(u.c, at, count, to_write=True)


@inlined
def needs_noise(u: KernelUpdate, kind: int) -> bool:
    return (kind != FP32 and not u.nearest) or u.a.kind != FP32 or u.b.kind != FP32 or u.c.kind != FP32


@inlined
def is_rowwise(u: KernelUpdate) -> bool:
    return u.rule == Rule.ROWWISE_ADAGRAD or counts_steps(u)


@inlined
def counts_steps(u: KernelUpdate) -> bool:
    return u.rule == Rule.ROWWISE_ADAM or u.rule == Rule.ROWWISE_RMSPROP


@inlined
def _bias_corrections(s: Scalars, steps: int) -> tuple[float, float]:
    """Return ``1 - beta ** steps`` for both of Adam's betas, by squaring."""
    beta1, beta2, first, second = 1 - float64(s.gain), 1 - float64(s.square_gain), 1.0, 1.0
    while steps > 0:
        first, second = first * (beta1 if steps & 1 else 1.0), second * (beta2 if steps & 1 else 1.0)
        beta1, beta2, steps = beta1 * beta1, beta2 * beta2, steps >> 1
    return float32(1 - first), float32(1 - second)


@inlined
def _altered(u: KernelUpdate, g: Lanes, w: Lanes) -> Lanes:
    if not u.alters_gradient:
        return g
    return g * u.scalars.sign + u.scalars.l2 * w if u.scalars.l2 else g * u.scalars.sign
