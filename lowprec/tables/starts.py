"""The range of a table's starting values, as its storage holds it."""

import math

import torch

from lowprec._checks import warn
from lowprec.kernels.reference import scaled

# How far past its row's least or greatest value a decoded one may be, as a share of the row's span.
_OVERSHOOT = {torch.int8: 2.0**-20, scaled.INT4: 2.0**-6}
_TOO_MANY_ZEROS = 0.1


def checked_range(init_range: tuple[float, float], dtype: torch.dtype) -> tuple[float, float]:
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


def range_bounds(init_range: tuple[float, float], dtype: torch.dtype) -> list[float]:
    """Return the range, then the least and greatest values within it that ``dtype`` holds."""
    if dtype in scaled.DTYPES:
        low, high = init_range
        margin = (high - low) * _OVERSHOOT[dtype]
        return [low, high, *range_bounds((low + margin, high - margin), torch.float32)[2:]]
    ends = torch.tensor(init_range, dtype=torch.float64, device="cpu")
    nearest = ends.to(dtype)
    inward = torch.nextafter(nearest, nearest.new_tensor([math.inf, -math.inf]))
    is_outside = (nearest.double() < ends[0]) | (nearest.double() > ends[1])
    floor, ceiling = torch.where(is_outside, inward, nearest).tolist()
    is_usable = init_range[0] <= floor <= ceiling <= init_range[1]
    return [*init_range, *((floor, ceiling) if is_usable else init_range)]


def open_bounds(low: float, high: float, dtype: torch.dtype) -> tuple[float, float]:
    """Return the least and greatest values that no rounding to ``dtype`` takes to ``low`` or ``high``.

    If ``dtype`` holds nothing between the two, they are returned as they are.
    """
    if not low < high:
        return low, high
    _, _, floor, ceiling = range_bounds((math.nextafter(low, high), math.nextafter(high, low)), dtype)
    return floor, ceiling
