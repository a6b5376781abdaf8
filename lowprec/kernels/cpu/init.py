"""Starting rows afresh, with the bits of ``reference.init``."""

from collections.abc import Sequence
from typing import NamedTuple

from numba import float32, uint32, uint64

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Draft, Table
from lowprec.kernels.cpu.compiler import Ints
from lowprec.kernels.cpu.launch import Kernel, run
from lowprec.kernels.cpu.noise import philox
from lowprec.kernels.cpu.simd import LANES, address_of, convert, fill, lane_numbers, load, stack, where
from lowprec.kernels.descriptors import Descriptor, NewRows

_PER_CALL = 4 * LANES  # a value takes one word of a block
_ROWS_AHEAD = 8


class _Bounds(NamedTuple):
    low: float
    high: float
    floor: float
    ceiling: float


def start_rows_(
    tables: Sequence[Descriptor], states: Sequence[Descriptor], changes: Sequence[NewRows]
) -> None:
    """See ``groups.start_rows_``. ``states`` describes those of all the changes, in order."""
    values, fills, described = [], [], iter(states)
    for table, (_, rows, ids, key, bounds, own_states, _, _) in zip(tables, changes, strict=True):
        count, rows_at = rows.shape[0], rows.data_ptr()
        values += [(count, 2 * table.width + 32, *table, rows_at, ids.data_ptr(), key, *bounds)]
        for (_, value), state in zip(own_states, described, strict=False):
            fills += [(count, state.width + 32, *state, rows_at, value)]
    run(_init.parts(values), _fill.parts(fills))


@Kernel
def _init(first: int, last: int, table: Table, rows: Ints, ids: Ints, key: int, bounds: _Bounds) -> None:
    words, (low, high, floor, ceiling) = address_of(stack(uint32, _PER_CALL)), bounds
    draft = Draft(address_of(stack(float32, table.width if codec.is_scaled(table) else 0)), 0, 1)
    for i in range(first, last):
        codec.fetch(table, rows[min(i + _ROWS_AHEAD, last - 1)], 0, table.width)
        for column in range(0, table.width, LANES):
            lane = column % _PER_CALL
            if lane == 0:
                philox(words, lane_numbers() + column // 4, fill(ids[i], uint64), key)
            unit = (convert(load(words + 4 * lane, uint32, LANES) >> 9, float32) + 0.5) * 2.0**-23
            x = low + unit * (high - low)
            codec.put(table, rows[i], column, where(x < floor, floor, where(x > ceiling, ceiling, x)), draft)
        codec.commit(table, rows[i], draft, True)


@Kernel
def _fill(first: int, last: int, state: Table, rows: Ints, value: float) -> None:
    for i in range(first, last):
        codec.fetch(state, rows[min(i + _ROWS_AHEAD, last - 1)], 0, state.width)
        for column in range(0, state.width, LANES):
            codec.put(state, rows[i], column, fill(value, float32), Draft(0, 0, 1))
