"""Starting values that survive 16-bit storage, however many ids a table may see.

The usual bound, ``sqrt(1 / N)``, is 3e-8 for a virtual table of 2**50 ids, and in fp16 every
such weight is zero. Here the bound has a floor, the one torchrec gives its key-value tables.
"""

import math
from typing import Any

import torch
from torch import Tensor

from lowprec._checks import positive_int, warn
from lowprec.compat.distributed import local_of
from lowprec.kernels.memory import chunks, mark_changed
from lowprec.kernels.reference import scaled

__all__ = ["uniform_", "uniform_range"]

_WIDE_FLOOR = math.sqrt(1 / 4e9)
_FLOORS = {
    **dict.fromkeys((torch.bfloat16, torch.float16, *scaled.DTYPES), 1e-3),
    **dict.fromkeys((torch.float32, torch.float64), _WIDE_FLOOR),
}
# How far past its row's least or greatest value a decoded one may be, as a share of the row's span.
_OVERSHOOT = {torch.int8: 2.0**-20, scaled.INT4: 2.0**-6}
_TOO_MANY_ZEROS = 0.1


def uniform_range(num_embeddings: int, dtype: torch.dtype) -> tuple[float, float]:
    """Return ``(low, high)`` for a table of ``num_embeddings`` ids stored as ``dtype``.

    The bound is ``sqrt(1 / num_embeddings)``, but at least 1e-3 for 16 bits or fewer, and
    ``sqrt(1 / 4e9)`` for fp32 and fp64.

    >>> uniform_range(100, torch.float16)
    (-0.1, 0.1)
    >>> uniform_range(2**50, torch.float16)
    (-0.001, 0.001)
    """
    if dtype not in _FLOORS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, _FLOORS))}, got {dtype!r}")
    bound = max(math.sqrt(1 / positive_int("num_embeddings", num_embeddings)), _FLOORS[dtype])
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
    local = local_of(tensor)
    stored = getattr(local, "stored", local).detach()
    if num_embeddings is None:
        if tensor.dim() == 0:
            raise ValueError("tensor has no rows to count; pass num_embeddings")
        num_embeddings = max(1, len(tensor))
    dtype = getattr(local, "storage_dtype", stored.dtype)
    if not tensor.is_floating_point():
        raise ValueError(f"the dtype of tensor must be floating point, got {tensor.dtype}")
    if dtype in scaled.DTYPES:
        stored = tensor.detach()  # packed rows are written through their codec
    low, high, floor, ceiling = _bounds(uniform_range(num_embeddings, dtype), dtype)
    # torch draws 16-bit values from so few random bits that many of them are exactly zero.
    wide = torch.promote_types(stored.dtype, torch.float32)
    if local is not tensor:
        draws = _sharded_like(tensor, stored.new_empty(stored.shape, dtype=wide)).uniform_(low, high)
        stored.copy_(draws.to_local().clamp_(floor, ceiling))
    elif not stored.is_meta:
        for index, _ in chunks(stored.shape):
            draws = torch.empty_like(stored[index], dtype=wide)
            stored[index] = draws.uniform_(low, high).clamp_(floor, ceiling)
    mark_changed(tensor)
    return tensor


def _sharded_like(table: Any, local: Tensor) -> Any:
    return table.from_local(
        local, table.device_mesh, table.placements, shape=table.shape, stride=table.stride()
    )


def _checked_range(init_range: tuple[float, float], dtype: torch.dtype) -> tuple[float, float]:
    """Return a range that the user set, unchanged, warning if ``dtype`` flushes much of it."""
    try:
        low, high = map(float, init_range)
    except (TypeError, ValueError):
        raise TypeError(f"init_range must be a pair of numbers (low, high), got {init_range!r}") from None
    info = torch.finfo(torch.float32 if dtype in scaled.DTYPES else dtype)
    if not (-info.max <= low <= high <= info.max and high - low <= torch.finfo(torch.float32).max):
        raise ValueError(f"init_range must have low <= high, within the range of {dtype}; got {init_range!r}")
    flushed = info.smallest_normal * info.eps / 2
    lost = (
        max(0.0, min(high, flushed) - max(low, -flushed)) / (high - low)
        if high > low
        else 0 < abs(low) <= flushed
    )
    if lost > _TOO_MANY_ZEROS:
        warn(
            f"{lost:.0%} of init_range={init_range!r} rounds to zero in {dtype}; widen it, or leave it unset"
        )
    return low, high


def _bounds(init_range: tuple[float, float], dtype: torch.dtype) -> list[float]:
    """Return the range, then the least and greatest values within it that ``dtype`` holds."""
    if dtype in scaled.DTYPES:
        low, high = init_range
        margin = (high - low) * _OVERSHOOT[dtype]
        return [low, high, *_bounds((low + margin, high - margin), torch.float32)[2:]]
    ends = torch.tensor(init_range, dtype=torch.float64, device="cpu")
    nearest = ends.to(dtype)
    inward = torch.nextafter(nearest, nearest.new_tensor([math.inf, -math.inf]))
    is_outside = (nearest.double() < ends[0]) | (nearest.double() > ends[1])
    floor, ceiling = torch.where(is_outside, inward, nearest).tolist()
    is_usable = init_range[0] <= floor <= ceiling <= init_range[1]
    return [*init_range, *((floor, ceiling) if is_usable else init_range)]
