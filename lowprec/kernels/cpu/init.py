"""Uniform starting values, with the bits of ``reference.init``."""

from numba import float32, uint32, uint64
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.floats import fetch, write
from lowprec.kernels.cpu.launch import FORMATS, Floats, Ints, Kernel
from lowprec.kernels.cpu.noise import philox
from lowprec.kernels.cpu.simd import LANES, address_of, convert, fill, lane_numbers, load, stack, where
from lowprec.kernels.tasks import Task

_PER_CALL = 4 * LANES  # a value takes one word of a block


def init_rows_(table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float]) -> Task[None]:
    """See ``reference.init_rows_``."""
    if table.dtype not in FORMATS or not table.is_contiguous():
        reference.init_rows_(table, rows, ids, key, bounds)
    elif count := rows.numel():
        num_rows, width = table.shape
        least, most = map(int, rows.aminmax())
        if least < 0 or most >= num_rows:
            raise IndexError(f"rows {least} to {most} are out of range for a table of {num_rows:,} rows")
        inputs = rows.contiguous(), ids.contiguous().view(count)
        yield _init.job(count, table, width, *inputs, key, *bounds, cost=2 * width)


@Kernel
def _init(
    first: int,
    last: int,
    table: Floats,
    width: int,
    rows: Ints,
    ids: Ints,
    key: int,
    low: float,
    high: float,
    floor: float,
    ceiling: float,
) -> None:
    words = address_of(stack(uint32, _PER_CALL))
    for i in range(first, last):
        fetch(table, rows[min(i + 8, last - 1)] * width, width)
        for column in range(0, width, LANES):
            lane = column % _PER_CALL
            if lane == 0:
                philox(words, lane_numbers() + column // 4, fill(ids[i], uint64), key)
            unit = (convert(load(words + 4 * lane, uint32, LANES) >> 9, float32) + 0.5) * 2.0**-23
            x = low + unit * (float32(high) - float32(low))
            x = where(x < floor, floor, where(x > ceiling, ceiling, x))
            write(table, rows[i] * width + column, width - column, x)
