"""Uniform starting values that depend on a key and a row's id alone."""

import torch
from torch import Tensor

from lowprec.kernels.memory import CHUNK_ELEMENTS
from lowprec.kernels.reference.philox import philox
from lowprec.kernels.reference.rows import width_of
from lowprec.kernels.reference.scaled import dtype_of, encode, is_scaled


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """Give each of ``rows`` the values of its id.

    ``bounds`` is (low, high, floor, ceiling): values are drawn from the first pair and clamped
    to the second, so that rounding to the table's dtype cannot take them out of range.
    """
    low, high, floor, ceiling = torch.tensor(bounds, dtype=torch.float32, device=table.device)
    width = width_of(table, width)
    blocks = torch.arange((width + 3) // 4, device=table.device)
    size = max(1, CHUNK_ELEMENTS // max(1, width))
    for some_rows, some_ids in zip(rows.split(size), ids.split(size), strict=True):
        words = philox(blocks, some_ids.unsqueeze(1), key).flatten(1)[:, :width]
        unit = ((words >> 9).float() + 0.5) * 2.0**-23
        x = (low + unit * (high - low)).clamp(floor, ceiling)
        table[some_rows] = (
            encode(x, dtype_of(table.shape[1], width)) if is_scaled(table) else x.to(table.dtype)
        )
