"""Starting values that survive 16-bit storage, however many ids a table may see.

The usual bound, ``sqrt(1 / N)``, is 3e-8 for a virtual table of 2**50 ids, and in fp16 every
such weight is zero. Here the bound has a floor, the one torchrec gives its key-value tables.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lowprec._checks import positive_int
from lowprec.integrations.dtensor import local_of
from lowprec.kernels.memory import chunks, mark_changed
from lowprec.kernels.reference import scaled
from lowprec.tables.start_distribution import least_bound, range_bounds
from lowprec.tables.store import zch_table_behind
from lowprec.tensor.subclass import storage_dtype_of

__all__ = ["uniform_", "uniform_range"]


def uniform_range(num_embeddings: int, dtype: torch.dtype) -> tuple[float, float]:
    """Return ``(low, high)`` for a table of ``num_embeddings`` ids stored as ``dtype``.

    The bound is ``sqrt(1 / num_embeddings)``, but at least 1e-3 for 16 bits or fewer, and
    ``sqrt(1 / 4e9)`` for fp32 and fp64.

    >>> uniform_range(100, torch.float16)
    (-0.1, 0.1)
    >>> uniform_range(2**50, torch.float16)
    (-0.001, 0.001)
    """
    bound = max(least_bound(dtype), math.sqrt(1 / positive_int("num_embeddings", num_embeddings)))
    return -bound, bound


def uniform_(tensor: Tensor, num_embeddings: int | None = None) -> Tensor:
    """Fill ``tensor`` from :func:`uniform_range`, using torch's generator, and return it.

    Args:
        tensor: The table. For an ``SRTensor`` the range is that of its storage. A ``DTensor``
            counts the rows of all its shards, and draws as its own ``uniform_`` does.
        num_embeddings: How many ids the table stands for; by default, its rows.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a tensor, such as a module's weight; got {type(tensor).__name__}")
    if num_embeddings is None:
        if tensor.dim() == 0:
            raise ValueError("tensor has no rows to count; pass num_embeddings")
        num_embeddings = max(1, len(tensor))
    if not tensor.is_floating_point():
        raise ValueError(f"the dtype of tensor must be floating point, got {tensor.dtype}")
    local, is_sharded = local_of(tensor).detach(), local_of(tensor) is not tensor
    dtype = storage_dtype_of(local)
    low, high, floor, ceiling = range_bounds(uniform_range(num_embeddings, dtype), dtype)
    if zch_table_behind(local) is not None:
        return torch.nn.init.uniform_(tensor, low, high)
    # torch draws 16-bit values from so few random bits that many of them are exactly zero.
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    # Values that are of the storage's own dtype are stored as they are, so none is rounded out of range.
    written = wide if dtype in scaled.DTYPES else dtype
    if is_sharded:
        draws = _sharded_like(tensor, torch.empty(local.shape, dtype=wide, device=local.device))
        local.copy_(draws.uniform_(low, high).to_local().clamp_(floor, ceiling).to(written))
    elif not local.is_meta:
        for index, _ in chunks(local.shape):
            draws = torch.empty(local[index].shape, dtype=wide, device=local.device)
            local[index] = draws.uniform_(low, high).clamp_(floor, ceiling).to(written)
    mark_changed(tensor)
    return tensor


def _sharded_like(table: Any, local: Tensor) -> Any:
    return table.from_local(
        local, table.device_mesh, table.placements, shape=table.shape, stride=table.stride()
    )
