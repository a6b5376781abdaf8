"""Reading and writing the rows of a table in any format.

A table of packed rows is uint8, and its shape does not tell its width. So kernels that have no
values to take that from are given it as ``width``, which other tables ignore.
"""

import torch
from torch import Tensor

from lowprec.kernels.memory import CHUNK_ELEMENTS
from lowprec.kernels.reference import scaled
from lowprec.kernels.reference.philox import hashed_with, noise_at
from lowprec.kernels.reference.rounding import round_with_noise
from lowprec.kernels.rules import working_dtype
from lowprec.kernels.streams import key_for


def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """Give distinct packed ``rows`` their ``values``. The table's first value has position ``start``."""
    width = values.shape[1]
    size = max(1, CHUNK_ELEMENTS // max(1, width))
    for some_rows, some_values in zip(rows.split(size), values.split(size), strict=True):
        positions, draws = start + positions_of(some_rows, width), None
        if not nearest:
            draws = hashed_with(noise_at(positions, 16, *key_for(stream, table.device)), some_values)
        write_rows_(table, some_rows, some_values, draws)


def width_of(table: Tensor, width: int) -> int:
    """Return how many values a row has."""
    return width if scaled.is_scaled(table) else table.shape[1]


def positions_of(rows: Tensor, width: int) -> Tensor:
    """Return the place of each value of ``rows`` in the table, which selects its noise."""
    return rows.unsqueeze(1) * width + torch.arange(width, device=rows.device)


def read_rows(table: Tensor, rows: Tensor, width: int) -> Tensor:
    """Return ``rows`` in float32 or wider."""
    if scaled.is_scaled(table):
        return scaled.decode(table[rows], scaled.dtype_of(table.shape[1], width), width)
    return table[rows].to(working_dtype(table))


def write_rows_(table: Tensor, rows: Tensor, exact: Tensor, draws: Tensor | None) -> None:
    """Round ``exact`` into ``rows`` with 16-bit ``draws``, or without them to nearest."""
    if scaled.is_scaled(table):
        table[rows] = scaled.reencode(
            table[rows], exact, scaled.dtype_of(table.shape[1], exact.shape[1]), draws
        )
    elif draws is None or table.element_size() > 2:
        table[rows] = exact.to(table.dtype)
    else:
        table[rows] = round_with_noise(exact, table.dtype, draws, 16)
