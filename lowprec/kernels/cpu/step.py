"""Optimizer steps: one pass over a weight and its state. ``update`` has their arithmetic."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from numba import float32, int64, uint16, uint32
from torch import Tensor

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Draft, Table
from lowprec.kernels.cpu.compiler import Constant, Ints, inlined
from lowprec.kernels.cpu.floats import Floats, fetch, floats, read, write, write_rounded
from lowprec.kernels.cpu.gradients import DENSE, bring_in, given_at
from lowprec.kernels.cpu.grouping import (
    Sort,
    Sorted,
    Sorting,
    first_group,
    groups_of,
    is_sorted,
    partition_bits,
    sorted_of,
    sum_group,
)
from lowprec.kernels.cpu.idmap import mix
from lowprec.kernels.cpu.launch import Kernel, stage, words
from lowprec.kernels.cpu.noise import (
    PER_BLOCK,
    PER_CALL,
    Key,
    blocks_per_row,
    draw_rows,
    draw_run,
    noise_lanes,
    row_noise,
)
from lowprec.kernels.cpu.pointwise import AHEAD, TILE
from lowprec.kernels.cpu.simd import LANES, address_of, any_lane, fill, load, stack, store, view
from lowprec.kernels.cpu.update import (
    KernelUpdate,
    counts_steps,
    fetch_states,
    is_at_rest,
    is_rowwise,
    mean_square,
    moved,
    needs_noise,
    row_rate,
)
from lowprec.kernels.descriptors import FORMATS, FP32, INT8, Form, described
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import SEED, STEP, TABLE, Purpose, key_and_step

MAX_WIDTH = 8192  # a row's scratch space is on the stack

_ROWS_AHEAD = 20
_SLICE = 256  # entries in an item of the sparse step
_NO_STATE = (0, FP32)


def step_all_(
    weight: Tensor,
    states: list[Tensor],
    grad: Tensor,
    rule: int,
    scalars: Scalars,
    stream: Tensor,
    nearest: bool,
) -> None:
    """Apply a rule that treats each element alone to all of them."""
    own = [word for state in (*states, None, None, None)[:3] for word in floats(state)]
    update = rule, *scalars, _alters_gradient(scalars), nearest, *key_and_step(stream), *own
    _dense(-(-weight.numel() // TILE), TILE, *update, *floats(weight), *floats(grad), weight.numel())


# The address of a table's noise stream, whether it is unused, and the table's width.
_Rounding = tuple[int, bool, int]


class TableSteps:
    """Steps of some tables under one rule. Each step moves the tables' noise streams on.

    A sparse step updates the rows that a gradient's entries name. One that ``sweeps`` updates all the rows,
    as if the gradient were dense, which it also may be.
    """

    def __init__(
        self, parts: Sequence[Sequence[int]], heights: Sequence[int], width: int, sweeps: bool
    ) -> None:
        advances = _advance.over([part[-1:] for part in parts])
        self._sort = Sort(heights, [(_sweep if sweeps else _sparse).over(parts), advances])
        self._width, self._sweeps = width, sweeps

    def __call__(self, records: Sequence[int], scalars: Scalars, extents: Sequence[int] = ()) -> None:
        """Take a step, given the address of each gradient's record, and the row at which each sweep ends."""
        if self._sweeps:
            _kept, extents_at = words(extents)
            self._sort.run(records, 32, True, *scalars, extents_at, work=2 * self._width * sum(extents))
        else:
            self._sort.run(records, 32 + 2 * self._width, False, *scalars)


def table_steps(
    forms: tuple[Form, ...],
    roundings: tuple[_Rounding, ...],
    rule: Rule,
    scalars: Scalars,
    sweeps: bool = False,
    gradient_dtype: torch.dtype = torch.float32,
) -> TableSteps | None:
    """Return what steps some tables, or None unless one call can do it and their state fits them.

    ``forms`` has that of each table's rows, then of each one's first state, and so on.
    """
    return _table_steps(forms, roundings, rule, _alters_gradient(scalars), sweeps, gradient_dtype)


@lru_cache(maxsize=256)
def _table_steps(
    all_forms: tuple[Form, ...],
    roundings: tuple[_Rounding, ...],
    rule: Rule,
    alters_gradient: bool,
    sweeps: bool,
    gradient_dtype: torch.dtype,
) -> TableSteps | None:
    parts, heights, spans = [], [], []
    for number, (stream, nearest, width) in enumerate(roundings):
        forms = all_forms[number :: len(roundings)]
        table, *states = own = [described(form, width) for form in forms]
        if table is None or None in own or gradient_dtype not in FORMATS or not 0 < width <= MAX_WIDTH:
            return None
        shapes = [state[2:] for state in states if state and state.codec < INT8]
        if table.width != width or shapes != [(table.num_rows, each) for each in rule.state_widths(width)]:
            return None
        slots = [state[:2] for state in states if state] + [_NO_STATE] * (3 - len(states))
        options = FORMATS[gradient_dtype], rule, alters_gradient, nearest
        parts.append((number, *table, *options, *(word for slot in slots for word in slot), stream))
        heights.append(table.num_rows)
        spans += [
            (start, start + shape.numel() * dtype.itemsize) for start, dtype, shape in filter(None, forms)
        ]
    if any(end > start for (_, end), (start, _) in pairwise(sorted(spans))):  # threads would race
        return None
    return TableSteps(parts, heights, max(width for *_, width in roundings), sweeps)


def _alters_gradient(scalars: Scalars) -> bool:
    return scalars.sign != 1 or scalars.l2 != 0


class _Own(NamedTuple):
    """A table in a step, inside a kernel."""

    number: int
    table: Table
    gradient_kind: Constant
    rule: Constant
    alters_gradient: Constant
    nearest: Constant
    a: Floats
    b: Floats
    c: Floats
    stream: Ints


class _Step(NamedTuple):
    sorting: Sorting
    scalars: Scalars


class _Sweep(NamedTuple):
    step: _Step
    extents: Ints  # the row at which each table's sweep ends


@Kernel
def _dense(first: int, last: int, update: KernelUpdate, weight: Floats, grad: Floats, size: int) -> None:
    noise = buffer = address_of(stack(uint16, TILE + 2 * PER_CALL))
    for tile in range(first * TILE, last * TILE, TILE):
        count = min(TILE, size - tile)
        if needs_noise(update, weight.kind):
            noise = draw_run(buffer, tile, count, update.key)
        _move_run(update, weight, grad, (tile, tile), count, noise)


def _all_slices(own: _Own, call: _Step) -> tuple[int, int]:
    gradient = sorted_of(own.number, call.sorting)
    items = gradient.partitions * _slices(gradient)
    return items if is_sorted(call.sorting) else 0, 2 * own.table.width * gradient.size // items


@stage(_all_slices)
def _sparse(first: int, last: int, own: _Own, call: _Step) -> None:
    """An item is a slice of a partition's rows."""
    table, width, u = own.table, own.table.width, _update_of(own, call.scalars)
    gradient, given = sorted_of(own.number, call.sorting), given_at(call.sorting.records[own.number])
    values = Table(given.values, own.gradient_kind, -1, width)  # the sort has checked the sources
    slices = _slices(gradient)
    per_tile = max(2, min(LANES, 256 // width))  # short, so that prefetches come at an even pace
    blocks = per_tile * blocks_per_row(width) + LANES
    counters, buffer = stack(int64, blocks), address_of(stack(uint16, PER_BLOCK * blocks))
    grads, rates = address_of(stack(float32, per_tile * width)), stack(float32, LANES)
    is_idle = stack(int64, LANES)
    if first == 0:
        bring_in(given, codec.row_bytes(values))
    for partition in range(first // slices, (last - 1) // slices + 1):
        groups = groups_of(gradient, partition)
        rows, size = groups.rows, groups.size
        start = size * max(first - partition * slices, 0) // slices
        stop = size * min(last - partition * slices, slices) // slices
        for tile in range(start, stop, per_tile):
            count = min(per_tile, stop - tile)
            if needs_noise(u, table.codec):
                draw_rows(buffer, counters, rows, tile, count, width, u.key)

            # Rows are handled in two sweeps, so that one row's root and division overlap the next's sums.
            for i in range(count):
                row, ahead, grad = (
                    rows[tile + i],
                    rows[min(tile + i + _ROWS_AHEAD, stop - 1)],
                    grads + 4 * i * width,
                )
                codec.fetch(table, ahead, 0, width, to_write=True)
                fetch_states(u, ahead * width, width)
                sum_group(grad, values, groups, tile + i, given.factor)
                if counts_steps(u):
                    fetch(u.b, ahead, 1, to_write=True)
                    is_idle[i] = _is_zero(grad, width)
                    if is_idle[i]:
                        continue
                if is_rowwise(u):
                    fetch(u.a, ahead, 1, to_write=True)
                    square = mean_square(u, table, row, grad)
                    rates[i] = row_rate(u, row, square, row_noise(buffer, i, row, width))

            for i in range(count):
                if counts_steps(u) and is_idle[i]:
                    continue
                row, lr = rows[tile + i], rates[i] if is_rowwise(u) else u.scalars.lr
                draft = Draft(grads + 4 * i * width, row_noise(buffer, i, row, width), u.nearest)
                _move_row(u, table, row, lr, draft.scratch, draft)

            for i in range(count if codec.is_scaled(table) else 0):
                if counts_steps(u) and is_idle[i]:
                    continue
                row = rows[tile + i]
                codec.commit(
                    table,
                    row,
                    Draft(grads + 4 * i * width, row_noise(buffer, i, row, width), u.nearest),
                    False,
                )


def _all_tiles(own: _Own, call: _Sweep) -> tuple[int, int]:
    tiles = -(-call.extents[own.number] // _rows_in_tile(own.table))
    return tiles if is_sorted(call.step.sorting) else 0, 2 * max(TILE, own.table.width)


@stage(_all_tiles)
def _sweep(first: int, last: int, own: _Own, call: _Sweep) -> None:
    """An item is a tile of rows. Their gradient is summed into scratch space, unless it is dense."""
    table, width, u = own.table, own.table.width, _update_of(own, call.step.scalars)
    gradient, given = (
        sorted_of(own.number, call.step.sorting),
        given_at(call.step.sorting.records[own.number]),
    )
    values, per_tile = Table(given.values, FP32, -1, width), _rows_in_tile(table)
    sums, spare = address_of(stack(float32, per_tile * width)), address_of(stack(float32, width))
    buffer = address_of(stack(uint16, per_tile * width + 2 * PER_CALL))
    start, stop = first * per_tile, min(last * per_tile, call.extents[own.number])
    bits = partition_bits(gradient, table.num_rows)
    _clear(sums, per_tile * width)
    for partition in range(start >> bits, ((stop - 1) >> bits) + 1):
        groups = groups_of(gradient, partition)
        low, high = max(start, partition << bits), min(stop, (partition + 1) << bits)
        group = first_group(groups, low)
        for tile in range(low, high, per_tile):
            count, before = min(per_tile, high - tile), group
            while group < groups.size and groups.rows[group] < tile + count:
                sum_group(sums + 4 * (groups.rows[group] - tile) * width, values, groups, group, given.factor)
                group += 1
            is_dense = given.num_values == DENSE
            if is_dense or group > before or not is_at_rest(u, tile * width, count * width):
                grads = given.values + 4 * tile * width if is_dense else sums
                _move_tile(u, table, tile, count, grads, (buffer, spare))
            if group > before:
                _clear(sums, count * width)


@inlined
def _move_tile(
    u: KernelUpdate, table: Table, first: int, count: int, grads: int, room: tuple[int, int]
) -> None:
    """Step a run of rows. ``room`` has the addresses of space for their draws, and for one row's values."""
    (noise, spare), width = room, table.width
    if needs_noise(u, table.codec):
        noise = draw_run(noise, first * width, count * width, u.key)
    if not (codec.is_scaled(table) or is_rowwise(u)):
        _move_run(
            u,
            Floats(table.address, table.codec),
            Floats(grads, FP32),
            (first * width, 0),
            count * width,
            noise,
        )
        return
    for i in range(count):
        row, grad, draft = first + i, grads + 4 * i * width, Draft(spare, noise + 2 * i * width, u.nearest)
        if not (counts_steps(u) and _is_zero(grad, width)):
            lr = (
                row_rate(u, row, mean_square(u, table, row, grad), draft.noise)
                if is_rowwise(u)
                else u.scalars.lr
            )
            fetch_states(u, row * width + AHEAD, width)
            _move_row(u, table, row, lr, grad, draft)
            codec.commit(table, row, draft, False)


@inlined
def _move_run(
    u: KernelUpdate, weight: Floats, grad: Floats, starts: tuple[int, int], count: int, noise: int
) -> None:
    """Step ``count`` elements, whatever rows they are in, from these positions in the weight and gradient."""
    for lane in range(0, count, LANES):
        at, left, draws = starts[0] + lane, count - lane, noise + 2 * lane
        fetch(grad, starts[1] + lane + AHEAD, 1)
        fetch(weight, at + AHEAD, 1)
        fetch_states(u, at + AHEAD, 1)
        w = moved(
            u, u.scalars.lr, read(weight, at, left), read(grad, starts[1] + lane, left), (at, left, draws)
        )
        if u.nearest:
            write(weight, at, left, w)
        else:
            write_rounded(weight, at, left, w, noise_lanes(draws, 1))


@inlined
def _move_row(u: KernelUpdate, table: Table, row: int, lr: float, grad: int, draft: Draft) -> None:
    """Step a row, which the caller then commits."""
    for column in range(0, table.width, LANES):
        left = table.width - column
        place = row * table.width + column, left, draft.noise + 2 * column
        w = moved(u, lr, codec.decode(table, row, column), load(grad + 4 * column, float32, left), place)
        codec.put(table, row, column, w, draft)


@inlined
def _rows_in_tile(table: Table) -> int:
    return max(1, TILE // table.width)


@inlined
def _clear(values: int, count: int) -> None:
    for at in range(0, count, LANES):
        store(values + 4 * at, fill(0, float32), count - at)


@inlined
def _update_of(own: _Own, scalars: Scalars) -> KernelUpdate:
    key = Key(mix(mix(mix(own.stream[SEED]) + own.stream[TABLE]) + Purpose.ROUNDING.value), own.stream[STEP])
    return KernelUpdate(own.rule, scalars, own.alters_gradient, own.nearest, key, own.a, own.b, own.c)


def _once(_: Ints, call: _Step) -> tuple[int, int]:
    return 1 if is_sorted(call.sorting) else 0, 0


@stage(_once)
def _advance(_first: int, _last: int, stream: Ints, _: _Step) -> None:
    stream[STEP] += 1


@inlined
def _slices(gradient: Sorted) -> int:
    return gradient.size // (gradient.partitions * _SLICE) + 1


@inlined
def _is_zero(values: int, count: int) -> bool:
    bits = fill(0, uint32)
    for at in range(0, count, LANES):
        bits = bits | view(load(values + 4 * at, float32, count - at), uint32)
    return not any_lane(bits << 1 > 0)
