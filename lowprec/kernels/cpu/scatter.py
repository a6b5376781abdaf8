"""Writing given values to a table's rows, with rounding."""

from numba import float32, uint16

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Draft, Table
from lowprec.kernels.cpu.compiler import Constant, Ints
from lowprec.kernels.cpu.floats import Floats, read
from lowprec.kernels.cpu.launch import Kernel
from lowprec.kernels.cpu.noise import PER_CALL, Key, draw_run, hashed_with
from lowprec.kernels.cpu.simd import LANES, address_of, stack, store


@Kernel
def scatter(
    first: int, last: int, table: Table, rows: Ints, values: Floats, key: Key, start: int, nearest: Constant
) -> None:
    """See ``reference.scatter_``."""
    width = table.width
    scratch, buffer = address_of(stack(float32, width)), address_of(stack(uint16, width + 2 * PER_CALL))
    for i in range(first, last):
        draft = Draft(
            scratch, 0 if nearest else draw_run(buffer, start + rows[i] * width, width, key), nearest
        )
        for column in range(0, width, LANES):
            x, own = read(values, i * width + column, width - column), draft.noise + 2 * column
            if not nearest:
                store(own, hashed_with(own, x), LANES)
            codec.put(table, rows[i], column, x, draft)
        codec.commit(table, rows[i], draft, False)
