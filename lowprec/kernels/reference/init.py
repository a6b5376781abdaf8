"""Starting values that depend on a key and a row's id alone."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.memory import CHUNK_ELEMENTS
from lowprec.kernels.reference.philox import philox
from lowprec.kernels.reference.rows import width_of
from lowprec.kernels.reference.scaled import dtype_of, encode, is_scaled

# A least-squares fit of the normal quantile as an odd polynomial in Tukey's, with the highest power first.
QUANTILE_TERMS = 3.3852184, -3.1780014, 0.33041865, 2.6794698, -1.2215613, 5.4670634


class Bounds(NamedTuple):
    """How starting values are drawn.

    A draw is uniform from ``low`` to ``high``. With a ``std``, it is then taken as a quantile of that normal
    distribution. Last it is clamped, so that rounding to the table's dtype cannot take it out of range.
    """

    low: float
    high: float
    floor: float
    ceiling: float
    mean: float = 0.0
    std: float = 0.0


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """Give each of ``rows`` the values of its id. ``bounds`` is a ``Bounds``."""
    own = Bounds(*bounds)
    low, high, floor, ceiling, mean, std = torch.tensor(own, dtype=torch.float32, device=table.device)
    width = width_of(table, width)
    blocks = torch.arange((width + 3) // 4, device=table.device)
    size = max(1, CHUNK_ELEMENTS // max(1, width))
    for some_rows, some_ids in zip(rows.split(size), ids.split(size), strict=True):
        words = philox(blocks, some_ids.unsqueeze(1), key).flatten(1)[:, :width]
        unit = ((words >> 9).float() + 0.5) * 2.0**-23
        x = low + unit * (high - low)
        x = (mean + std * normal_quantile(x) if own.std else x).clamp(floor, ceiling)
        table[some_rows] = (
            encode(x, dtype_of(table.shape[1], width)) if is_scaled(table) else x.to(table.dtype)
        )


def normal_quantile(share: Tensor) -> Tensor:
    """Return the standard normal's, within 0.002. It takes no logarithm, so all devices get the same bits."""
    tukey = _eighth_root(share) - _eighth_root((1 - share).clamp(min=0))
    total = torch.zeros_like(share)
    for term in QUANTILE_TERMS:
        total = total * (tukey * tukey) + term
    return total * tukey


def _eighth_root(x: Tensor) -> Tensor:
    for _ in range(3):
        x = x.double().sqrt().float()  # torch's float32 root is not always the nearest
    return x
