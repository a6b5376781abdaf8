"""One tile of an optimizer's step: the update rules, and their reads and writes."""

import triton
import triton.language as tl

from lowprec.kernels.cuda.clock import AFTER_NUMBERS, numbers_in
from lowprec.kernels.cuda.floats import power, read, write, write_rounded
from lowprec.kernels.cuda.grouping import AFTER_ENTRIES, SUMS
from lowprec.kernels.cuda.noise import draws_at
from lowprec.kernels.cuda.records import COUNT, START, fields, own_rows, pointer
from lowprec.kernels.cuda.scaled import read_rows, write_rows
from lowprec.kernels.cuda.tiles import BLOCKS
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule

_FIRST, _SECOND, _THIRD = map(tl.constexpr, STATE_MULTIPLIERS)
_ADAGRAD = tl.constexpr(int(Rule.ADAGRAD))
_ADAM = tl.constexpr(int(Rule.ADAM))
_AMSGRAD = tl.constexpr(int(Rule.AMSGRAD))
_MOMENTUM = tl.constexpr(int(Rule.MOMENTUM))
_NESTEROV = tl.constexpr(int(Rule.NESTEROV))
_ROWWISE_ADAGRAD = tl.constexpr(int(Rule.ROWWISE_ADAGRAD))
_ROWWISE_ADAM = tl.constexpr(int(Rule.ROWWISE_ADAM))
_ROWWISE_RMSPROP = tl.constexpr(int(Rule.ROWWISE_RMSPROP))
_SGD = tl.constexpr(int(Rule.SGD))

# A record has the numbers, the gradient's entries or else its address and blocks, and then the tables.
GRADIENT, SIZE = fields(2, AFTER_NUMBERS)
_WEIGHT, _STATES, _, _ = fields(4, AFTER_ENTRIES)


@triton.jit
def step_tile(
    record: tl.tensor,
    tile: tl.tensor,
    ALIGNED: tl.constexpr,
    GRAD: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """An item is a Philox block of 8 elements. If all are whole, or ``EVEN``, each is one wide access."""
    blocks, lanes = tile * BLOCKS + tl.arange(0, BLOCKS)[:, None], tl.arange(0, 8)[None, :]
    at = blocks * 8 + lanes
    mask = at < (tl.load(record + COUNT) * 8 if EVEN else tl.load(record + SIZE))
    weight, first, second, third = _tables(record, DTYPE, FIRST, SECOND, THIRD, ALIGNED)
    key, step, lr, sign, l2, shrink, numbers = numbers_in(record)
    w = read(weight + at, mask)
    g = _altered(read(pointer(record + GRADIENT, GRAD, ALIGNED) + at, mask), w, sign, l2)
    draws = draws_at(blocks, lanes, key, step)
    direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
    w = _moved(w, direction, lr, shrink, RULE)
    if NEAREST:
        write(weight + at, w, mask)
    else:
        write_rounded(weight + at, w, draws, mask)


@triton.jit
def step_tile_of_rows(
    record: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    ALIGNED: tl.constexpr,
    GRAD: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, exists, columns = own_rows(record, tile, COLUMNS, ROWS, COLUMNS)  # it goes across by itself
    weight, first, second, third = _tables(record, DTYPE, FIRST, SECOND, THIRD, ALIGNED)
    key, step, lr, sign, l2, shrink, numbers = numbers_in(record)
    if rows is None:
        row, grad = tl.where(exists, items, -1), pointer(record + GRADIENT, GRAD, ALIGNED)
    else:
        row = tl.load(rows + tl.load(record + START) + items, exists, -1)
        grad = pointer(record + SUMS, tl.float32, True)
    origin = row * WIDTH
    eps, keep, gain, square_gain, _ = numbers
    COUNTS_STEPS: tl.constexpr = (RULE == _ROWWISE_ADAM) | (RULE == _ROWWISE_RMSPROP)
    IS_ROWWISE: tl.constexpr = COUNTS_STEPS | (RULE == _ROWWISE_ADAGRAD)

    if IS_ROWWISE:
        squares, nonzero = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.int32)
        for left in range(0, WIDTH, COLUMNS):
            mask = (row >= 0) & (left + columns < WIDTH)
            w = read_rows(weight, row, left + columns, tl.where(l2 != 0, row, -1) >= 0, WIDTH, BITS)
            given = read(grad + items * WIDTH + left + columns, mask)
            g = _altered(given, w, sign, l2)
            squares += g * g
            nonzero += (given != 0).to(tl.int32)
        square, mean_square = (
            read(first + row, row >= 0),
            tl.div_rn(tl.sum(squares, 1, keep_dims=True), WIDTH * 1.0),
        )
        if COUNTS_STEPS:
            row = tl.where(tl.sum(nonzero, 1, keep_dims=True) > 0, row, -1)
            square += square_gain * (mean_square - square)
            steps = read(second + row, row >= 0) + 1
            root = tl.sqrt_rn(tl.div_rn(square, _bias_correction(square_gain, steps)))
            divisor = _bias_correction(gain, steps) * (root + eps)
        else:
            square += mean_square
            divisor = tl.sqrt_rn(square) + eps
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
        if RULE == _ROWWISE_ADAM:
            mean = keep * read(third + at, mask) + gain * g
            write_rounded(third + at, mean, draws * _THIRD & 0xFFFF, mask)
            direction = tl.div_rn(mean, divisor)
        elif IS_ROWWISE:
            direction = tl.div_rn(g, divisor)
        else:
            direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
        moved = _moved(w, direction, lr, shrink, RULE)
        write_rows(weight, row, left + columns, row >= 0, moved, w, draws, WIDTH, BITS, NEAREST)

    if IS_ROWWISE:
        tl.debug_barrier()
        own = draws_at(origin >> 3, origin & 7, key, step)
        write_rounded(first + row, square, own * _FIRST & 0xFFFF, row >= 0)
        if COUNTS_STEPS:
            write_rounded(second + row, steps, own * _SECOND & 0xFFFF, row >= 0)


@triton.jit
def _bias_correction(gain: tl.tensor, steps: tl.tensor) -> tl.tensor:
    beta = 1 - gain.to(tl.float64) + tl.zeros(steps.shape, tl.float64)
    return (1 - power(beta, steps.to(tl.int64))).to(tl.float32)


@triton.jit
def _tables(
    record: tl.tensor,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    weight, first = pointer(record + _WEIGHT, DTYPE, ALIGNED), pointer(record + _STATES, FIRST, ALIGNED)
    second, third = (
        pointer(record + _STATES + 1, SECOND, ALIGNED),
        pointer(record + _STATES + 2, THIRD, ALIGNED),
    )
    return weight, first, second, third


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
    if RULE == _SGD:
        direction = g
    else:
        moment = read(first + at, mask)
        moment = moment + g * g if RULE == _ADAGRAD else keep * moment + gain * g
        if RULE == _MOMENTUM:
            direction = moment
        elif RULE == _NESTEROV:
            direction = g + keep * moment
        elif RULE == _ADAGRAD:
            direction = tl.div_rn(g, tl.sqrt_rn(moment) + eps)
        else:
            square = read(second + at, mask)
            square += square_gain * (g * g - square)
            write_rounded(second + at, square, draws * _SECOND & 0xFFFF, mask)
            if RULE == _AMSGRAD:
                square = tl.maximum(read(third + at, mask), square, propagate_nan=tl.PropagateNan.ALL)
                write_rounded(third + at, square, draws * _THIRD & 0xFFFF, mask)
            direction = tl.div_rn(moment, tl.sqrt_rn(square) * root_scale + eps)
        write_rounded(first + at, moment, draws * _FIRST & 0xFFFF, mask)
    return direction


@triton.jit
def _moved(
    w: tl.tensor, direction: tl.tensor, lr: tl.tensor, shrink: tl.tensor, RULE: tl.constexpr
) -> tl.tensor:
    if (RULE == _ADAM) | (RULE == _AMSGRAD) | (RULE == _ROWWISE_ADAM) | (RULE == _ROWWISE_RMSPROP):
        w *= shrink
    return w - lr * direction
