"""How work is divided among programs. Every offset is int64, since tables pass 2**31 elements."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCKS = 128  # Philox blocks of 8 elements in a flat tile: one for each thread of four warps
_TILE = 8 * _BLOCKS
_WIDEST = 256

BLOCKS = tl.constexpr(_BLOCKS)


def is_packed(tensor: Tensor) -> bool:
    """Return whether a tensor's memory holds just its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg()


def packed(tensor: Tensor) -> Tensor:
    """Return an input as a kernel must have it."""
    return tensor if is_packed(tensor) else tensor.resolve_neg().contiguous()


def flat_programs(size: int, skip: int = 0) -> int:
    """Return how many programs ``flat_tile`` needs."""
    return -(-(size + skip) // _TILE) if size else 0


@triton.jit
def flat_tile(size: tl.tensor, skip: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return this program's blocks, their lanes, the offsets of its elements, and which exist.

    A tile starts where a block does, so the first begins ``skip`` lanes before the tensor.
    """
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)[:, None]
    lanes = tl.arange(0, 8)[None, :]
    at = blocks * 8 + lanes - skip
    return blocks, lanes, at, (at >= 0) & (at < size)


def row_tiles(count: int, width: int, whole_rows: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the constants that cover ``count`` rows with ``row_tile``."""
    columns = 1 << (max(width, 8) - 1).bit_length()
    columns = columns if whole_rows else min(columns, _WIDEST)
    rows = max(1, _TILE // columns)
    return (-(-count // rows), -(-width // columns)), {"WIDTH": width, "ROWS": rows, "COLUMNS": columns}


@triton.jit
def row_tile(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return this program's items, as a column, and its columns, as a row."""
    items = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return items, tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
