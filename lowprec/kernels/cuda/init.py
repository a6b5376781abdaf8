"""Starting values for new rows."""

import numpy as np
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import assert_rows, check_indices, check_lengths
from lowprec.kernels.cuda.floats import FORMATS, write
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.noise import word_at
from lowprec.kernels.cuda.tiles import is_packed, packed, row_tile, row_tiles


def init_rows_(table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float]) -> None:
    """See ``reference.init_rows_``. Negative rows are passed over, and the others must be distinct."""
    check_indices(rows, ids)
    check_lengths(rows, ids)
    assert_rows(rows, len(table))
    if table.dtype not in FORMATS or not is_packed(table):
        reference.init_rows_(table, rows[rows >= 0], ids[rows >= 0], key, bounds)
        return
    low, high, floor, ceiling = np.array(bounds, np.float32)
    numbers = map(float, (low, high - low, floor, ceiling))
    grid, tile = row_tiles(len(rows), table.shape[1])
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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, columns = row_tile(ROWS, COLUMNS)
    row = tl.load(rows + items, items < count, -1)
    blocks = tl.broadcast_to(columns >> 2, (ROWS, COLUMNS))
    words = word_at(blocks, tl.load(ids + items, items < count, 0), key, columns & 3)
    x = low + ((words >> 9).to(tl.float32) + 0.5) * 2.0**-23 * span
    x = tl.where(x < floor, floor, tl.where(x > ceiling, ceiling, x))
    write(table + row * WIDTH + columns, x, (row >= 0) & (row < num_rows) & (columns < WIDTH))
