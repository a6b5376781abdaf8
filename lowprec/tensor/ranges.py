"""Telling whether values fit in 16 bits, before they are put there."""

from collections.abc import Iterable

import torch
from torch import Tensor

from lowprec._checks import warn
from lowprec.kernels.memory import empty_table

_FP16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
_FP16_FLUSH = 2.0**-25  # the greatest that rounds to zero


def check_fp16_range(name: str, pieces: Iterable[Tensor]) -> None:
    """Raise if a value in any of ``pieces`` would overflow in fp16, and warn if most would flush to zero."""
    largest, nonzero, flushed = 0.0, 0, 0
    for values in pieces:
        magnitudes = values.abs().nan_to_num_(0, 0)
        largest = max(largest, float(magnitudes.max()))
        own = int(magnitudes.count_nonzero())
        nonzero, flushed = nonzero + own, flushed + own - int((magnitudes > _FP16_FLUSH).count_nonzero())
    if largest >= _FP16_OVERFLOW:
        raise ValueError(
            f"{name} holds {largest:.6g}, which would overflow in float16; store it as torch.bfloat16"
        )
    if 2 * flushed > nonzero:
        warn(
            f"{flushed / nonzero:.0%} of the nonzero values of {name} flush to zero in float16; "
            "store it as torch.bfloat16, or fill it with lowprec.init.uniform_"
        )


def to_nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``values`` in ``dtype``, without a copy if they are in it already."""
    if values.dtype == dtype:
        return values
    return empty_table(values.shape, dtype, values.device).copy_(values)
