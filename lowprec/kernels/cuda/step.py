"""Optimizer steps. Each element of a weight and of its state belongs to one program."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices
from lowprec.kernels.cuda.clock import AFTER_NUMBERS, numbers_in, numbers_of, tick_all
from lowprec.kernels.cuda.floats import FORMATS, TYPES, read, write, write_rounded
from lowprec.kernels.cuda.grouping import AFTER_ENTRIES, padded_sums
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import draws_at
from lowprec.kernels.cuda.records import COUNT, START, Records, by_kind, fields, own_rows, own_tile, pointer
from lowprec.kernels.cuda.scaled import has_kernel, read_rows, table_tiles, write_rows
from lowprec.kernels.cuda.tiles import BLOCKS, packed, row_tile
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.device_steps import DeviceStep
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule, Scalars
from lowprec.kernels.streams import key_for

_FIRST, _SECOND, _THIRD = map(tl.constexpr, STATE_MULTIPLIERS)

# A record has the numbers, the gradient's entries or else its address and blocks, and then the tables.
_GRAD, _SIZE = fields(2, AFTER_NUMBERS)
_WEIGHT, _STATES, _, _ = fields(4, AFTER_ENTRIES)


def can_step(step: DeviceStep) -> bool:
    """Return whether ``step_`` can take a step."""
    grad = _values(step)
    return grad.dtype in FORMATS and all(has_kernel(x, grad.shape[1]) for x in (step.table, *step.states))


def step_(steps: Sequence[DeviceStep]) -> None:
    """Take steps whose shapes have been checked. Those that one compiled kernel serves share its launches."""
    described = [(_kind(step), (step, numbers_of(step))) for step in steps]
    shares_memory = len({step.table.untyped_storage().data_ptr() for step in steps}) < len(steps)
    for own in [[pair] for _, pair in described] if shares_memory else by_kind(described):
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
    return (
        isinstance(step.gradient, Tensor) and step.rule != Rule.ROWWISE_ADAGRAD and not is_scaled(step.table)
    )


def _kind(step: DeviceStep) -> tuple[Any, ...]:
    table, values = step.table, _values(step)
    shape = None if _is_flat(step) else (type(step.gradient), table.shape[1], values.shape[1])
    return table.device, shape, step.rule, step.nearest, *(x.dtype for x in (table, values, *step.states))


def _step_alike(steps: Sequence[DeviceStep], numbers: Sequence[tuple[Any, ...]]) -> None:
    like, tables = steps[0], [(step.table, *step.states) for step in steps]
    weight, width, rows, sums = like.table, _values(like).shape[1], None, None
    if isinstance(like.gradient, Entries):
        gradients: list[Any] = [step.gradient for step in steps]
        records, rows, sums = padded_sums(gradients, [len(step.table) for step in steps], numbers, tables)
    else:
        grads, blank = (
            [packed(_values(step)) for step in steps],
            (0,) * (AFTER_ENTRIES.value - _SIZE.value - 1),
        )
        counts = [-(-grad.numel() // 8) if _is_flat(like) else len(grad) for grad in grads]
        described = zip(numbers, grads, tables, strict=True)
        records = Records(
            counts, [(*n, g, g.numel(), *blank, *own) for n, g, own in described], weight.device
        )
        if any(step.clock for step in steps):
            launch(tick_all, len(steps), records.words)
    dtypes = [TYPES[x.dtype] for x in (_values(like), weight, *like.states, weight, weight, weight)]
    constants: dict[str, Any] = dict(zip(("GRAD", "DTYPE", "FIRST", "SECOND", "THIRD"), dtypes, strict=False))
    constants.update(RULE=Rule(like.rule).name, NEAREST=like.nearest, ALIGNED=records.is_aligned)
    if _is_flat(like):
        records.launch(_step_all, BLOCKS.value, EVEN=not any(grad.numel() % 8 for grad in grads), **constants)
    elif width:
        _, tile = table_tiles(weight, 0, width)
        records.launch(_step_rows, tile["ROWS"], rows, sums, **constants, **tile)


@kernel
def _step_all(
    records: tl.tensor,
    num_records: tl.int64,
    GRAD: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
    ALIGNED: tl.constexpr,
    EVEN: tl.constexpr,
) -> None:
    """An item is a Philox block of 8 elements. If all are whole, or ``EVEN``, each is one wide access."""
    record, block = own_tile(records, num_records, BLOCKS)
    blocks, lanes = block + tl.arange(0, BLOCKS)[:, None], tl.arange(0, 8)[None, :]
    at = blocks * 8 + lanes
    mask = at < (tl.load(record + COUNT) * 8 if EVEN else tl.load(record + _SIZE))
    weight, first, second, third = _tables(record, DTYPE, FIRST, SECOND, THIRD, ALIGNED)
    key, step, lr, sign, l2, shrink, numbers = numbers_in(record)
    w = read(weight + at, mask)
    g = _altered(read(pointer(record + _GRAD, GRAD, ALIGNED) + at, mask), w, sign, l2)
    draws = draws_at(blocks, lanes, key, step)
    direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
    w = _moved(w, direction, lr, shrink, RULE)
    if NEAREST:
        write(weight + at, w, mask)
    else:
        write_rounded(weight + at, w, draws, mask)


@kernel
def _step_rows(
    records: tl.tensor,
    num_records: tl.int64,
    rows: tl.tensor,
    sums: tl.tensor,
    GRAD: tl.constexpr,
    DTYPE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    RULE: tl.constexpr,
    NEAREST: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step ``rows``, which are distinct and in range or else negative; without them, every row."""
    record, items, exists, columns = own_rows(records, num_records, ROWS, COLUMNS)
    weight, first, second, third = _tables(record, DTYPE, FIRST, SECOND, THIRD, ALIGNED)
    key, step, lr, sign, l2, shrink, numbers = numbers_in(record)
    if rows is None:
        row, grad = tl.where(exists, items, -1), pointer(record + _GRAD, GRAD, ALIGNED)
    else:
        start = tl.load(record + START)
        row, grad = tl.load(rows + start + items, exists, -1), sums + start * WIDTH
    origin = row * WIDTH

    if RULE == "ROWWISE_ADAGRAD":
        squares = tl.zeros((ROWS, COLUMNS), tl.float32)
        for left in range(0, WIDTH, COLUMNS):
            mask = (row >= 0) & (left + columns < WIDTH)
            w = read_rows(weight, row, left + columns, tl.where(l2 != 0, row, -1) >= 0, WIDTH, BITS)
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
            direction = tl.div_rn(g, tl.sqrt_rn(total) + numbers[0])
        else:
            direction = _direction(g, first, second, third, at, mask, draws, numbers, RULE)
        moved = _moved(w, direction, lr, shrink, RULE)
        write_rows(weight, row, left + columns, row >= 0, moved, w, draws, WIDTH, BITS, NEAREST)

    if RULE == "ROWWISE_ADAGRAD":
        tl.debug_barrier()
        own = draws_at(origin >> 3, origin & 7, key, step)
        write_rounded(first + row, total, own * _FIRST & 0xFFFF, row >= 0)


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
