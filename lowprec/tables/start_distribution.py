"""How a table's starting values are drawn, and their range as its storage holds it."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch

from lowprec._checks import warn
from lowprec.kernels.reference import scaled

# How far past its row's least or greatest value a decoded one may be, as a share of the row's span.
_OVERSHOOT = {torch.int8: 2.0**-20, scaled.INT4: 2.0**-6}
_TOO_MANY_ZEROS = 0.1
_REACH = 6  # standard deviations, which no draw passes
_FLOORS = {
    **dict.fromkeys((torch.bfloat16, torch.float16, *scaled.DTYPES), 1e-3),
    **dict.fromkeys((torch.float32, torch.float64), math.sqrt(1 / 4e9)),
}


class Start(NamedTuple):
    """Values from ``low`` to ``high``. With a ``std`` they are normal, and otherwise uniform."""

    low: float
    high: float
    mean: float = 0.0
    std: float = 0.0

    @property
    def range(self) -> tuple[float, float]:
        """Finite bounds of the values."""
        if not self.std:
            return self.low, self.high
        return max(self.low, self.mean - _REACH * self.std), min(self.high, self.mean + _REACH * self.std)

    def scaled(self, factor: float, shift: float = 0.0) -> "Start":
        """Return the start whose values are ``factor`` times these, plus ``shift``."""
        low, high = sorted([end * factor + shift for end in self.range])
        return Start(low, high, self.mean * factor + shift, self.std * abs(factor))

    def checked(self, dtype: torch.dtype) -> "Start":
        """Return it, or raise if ``dtype`` cannot hold it. If much of it would flush to zero, widen it."""
        if not self.std >= 0:
            raise ValueError(f"std must be 0 or more, got {self.std!r}")
        _check_range("the starting values' range", self.range, dtype)
        low, high = (self.mean - self.std, self.mean + self.std) if self.std else self.range
        if low == high or _share_flushed(low, high, dtype) <= _TOO_MANY_ZEROS:
            return self
        factor = least_bound(dtype) / max(-low, high)
        warn(f"these starting values would round to zero in {dtype}, so they are scaled up by {factor:.3g}")
        return self.scaled(factor)

    def bounds(self, dtype: torch.dtype) -> list[float]:
        """Return the ``kernels.reference.init.Bounds`` that draw it."""
        bounds = range_bounds(self.range, dtype)
        if self.std:
            bounds[:2] = map(NormalDist(self.mean, self.std).cdf, self.range)
        return [*bounds, self.mean, self.std]


def least_bound(dtype: torch.dtype) -> float:
    """Return the floor of the init policy's bound, or raise if no table has this ``dtype``."""
    if dtype not in _FLOORS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, _FLOORS))}, got {dtype!r}")
    return _FLOORS[dtype]


def checked_range(init_range: tuple[float, float], dtype: torch.dtype) -> tuple[float, float]:
    """Return a range that the user set, unchanged, warning if ``dtype`` flushes much of it."""
    try:
        low, high = map(float, init_range)
    except (TypeError, ValueError):
        raise TypeError(f"init_range must be a pair of numbers (low, high), got {init_range!r}") from None
    _check_range("init_range", (low, high), dtype)
    if (lost := _share_flushed(low, high, dtype)) > _TOO_MANY_ZEROS:
        warn(
            f"{lost:.0%} of init_range={init_range!r} rounds to zero in {dtype}; widen it, or leave it unset"
        )
    return low, high


def _check_range(name: str, ends: tuple[float, float], dtype: torch.dtype) -> None:
    (low, high), most = ends, _info(dtype).max
    if not (-most <= low <= high <= most and high - low <= torch.finfo(torch.float32).max):
        raise ValueError(f"{name} must have low <= high, within the range of {dtype}; got {ends!r}")


def _share_flushed(low: float, high: float, dtype: torch.dtype) -> float:
    flushed = _info(dtype).smallest_normal * _info(dtype).eps / 2
    if low == high:
        return float(0 < abs(low) <= flushed)
    return max(0.0, min(high, flushed) - max(low, -flushed)) / (high - low)


def _info(dtype: torch.dtype) -> torch.finfo:
    return torch.finfo(torch.float32 if dtype in scaled.DTYPES else dtype)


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
