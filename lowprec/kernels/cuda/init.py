"""Starting values for new rows."""

import numpy as np
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import assert_rows, check_indices, check_lengths
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import word_at
from lowprec.kernels.cuda.scaled import has_kernel, table_tiles, write_rows
from lowprec.kernels.cuda.tiles import packed, row_tile
from lowprec.kernels.reference.rows import width_of


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """See ``reference.init_rows_``. Negative rows are passed over, and the others must be distinct."""
    check_indices(rows, ids)
    check_lengths(rows, ids)
    assert_rows(rows, len(table))
    width = width_of(table, width)
    if not has_kernel(table, width):
        reference.init_rows_(table, rows[rows >= 0], ids[rows >= 0], key, bounds, width)
        return
    low, high, floor, ceiling = np.array(bounds, np.float32)
    numbers = map(float, (low, high - low, floor, ceiling))
    grid, tile = table_tiles(table, len(rows), width)
    launch(_init_rows, grid, table, packed(rows), packed(ids), len(rows), len(table), key, *numbers, **tile)


@kernel
def _init_rows(
    table: tl.tensor,
    rows: tl.tensor,
    ids: tl.tensor,
    count: tl.int64,
    num_rows: tl.int64,
    key: tl.int64,
    low: tl.tensor,
    span: tl.tensor,
    floor: tl.tensor,
    ceiling: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, columns = row_tile(ROWS, COLUMNS)
    row = tl.load(rows + items, items < count, -1)
    blocks = tl.broadcast_to(columns >> 2, (ROWS, COLUMNS))
    words = word_at(blocks, tl.load(ids + items, items < count, 0), key, columns & 3)
    x = low + ((words >> 9).to(tl.float32) + 0.5) * 2.0**-23 * span
    x = tl.where(x < floor, floor, tl.where(x > ceiling, ceiling, x))
    write_rows(table, row, columns, (row >= 0) & (row < num_rows), x, None, None, WIDTH, BITS, True)
