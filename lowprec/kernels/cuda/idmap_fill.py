"""Filling rows of a tensor of any layout, when only the GPU knows which."""

import torch
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.launch import kernel, launch

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(32)
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fill_rows_(tensor: Tensor, rows: Tensor, value: float) -> None:
    """See ``reference.idmap.fill_rows_``."""
    table, word = tensor.detach().view(len(tensor), -1), _WORDS[tensor.element_size()]
    (height, width), (down, across) = table.shape, table.stride()
    memory = table.as_strided([(height - 1) * down + (width - 1) * across + 1], [1]).view(word)
    bits = table.new_full((1,), value).view(word)
    launch(_fill_rows, -(-len(rows) // _ROWS.value), memory, width, down, across, rows, len(rows), bits)


@kernel
def _fill_rows(
    table: tl.tensor,
    width: tl.int64,
    down: tl.int64,
    across: tl.int64,
    rows: tl.tensor,
    count: tl.int64,
    bits: tl.tensor,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    row = tl.load(rows + at, at < count, other=-1)[:, None]
    first = tl.full([], 0, tl.int64)
    while first < width:
        column = (first + tl.arange(0, _COLUMNS))[None, :]
        tl.store(table + row * down + column * across, tl.load(bits), (row >= 0) & (column < width))
        first += _COLUMNS
