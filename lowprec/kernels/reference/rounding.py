"""Stochastic rounding, with the random bits as an argument."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.memory import chunks
from lowprec.kernels.reference.philox import hashed_with, noise_run
from lowprec.kernels.rules import working_dtype
from lowprec.kernels.streams import key_for


class Format(NamedTuple):
    """A floating-point format, and how many random bits rounding into it takes."""

    mantissa: int
    min_exponent: int
    max_code: int
    container: torch.dtype
    noise_bits: int = 0


TARGETS = {
    torch.bfloat16: Format(7, -126, 0x7F7F, torch.int16, 16),
    torch.float16: Format(10, -14, 0x7BFF, torch.int16, 16),
    torch.float8_e4m3fn: Format(3, -6, 0x7E, torch.int8, 32),
    torch.float8_e5m2: Format(2, -14, 0x7B, torch.int8, 32),
}
_SOURCES = {
    torch.float32: Format(23, -126, 0x7F7FFFFF, torch.int32),
    torch.float64: Format(52, -1022, 0x7FEFFFFFFFFFFFFF, torch.int64),
}
_POINT = 61  # where a significand's leading bit goes, leaving an int64 room for a carry


def round_with_noise(x: Tensor, dtype: torch.dtype, noise: Tensor, bits: int) -> Tensor:
    """Round float32 or float64 ``x`` to ``dtype``, given uniform ``noise`` in [0, 2**bits).

    The magnitude is written in fixed point, in units of the target's spacing, and the noise
    carries into the kept part with the probability that the fraction gives::

          kept bits . fraction (``bits`` wide, rounded if the value has more)
        +         0 . noise

    NaN becomes the all-ones NaN of its sign, a zero keeps its sign, a finite value past the range
    saturates, and an infinity becomes what torch's cast makes of it.
    """
    source, target = _SOURCES[x.dtype], TARGETS[dtype]
    pattern = x.view(source.container).long()
    magnitude = pattern & torch.iinfo(source.container).max
    above_subnormal = ((magnitude >> source.mantissa) - 1).clamp(min=0)
    significand = (magnitude - (above_subnormal << source.mantissa)) << (_POINT - source.mantissa)
    binade = above_subnormal + (source.min_exponent - target.min_exponent)

    # Below the target's first binade the spacing stops shrinking, so more bits are dropped.
    shift = (_POINT - target.mantissa - bits - binade.clamp(max=0)).clamp(max=63)
    fixed = ((significand >> (shift - 1)) + 1) >> 1
    code = (binade.clamp(min=0) << target.mantissa) + ((fixed + noise) >> bits)
    code = code.clamp(max=target.max_code)

    infinity = torch.full((), torch.inf, device=x.device).to(dtype).view(target.container)
    largest = torch.iinfo(target.container).max
    code = torch.where(magnitude > source.max_code, infinity, code)
    code = torch.where(x.isnan(), largest, code)
    return torch.where(pattern < 0, code - largest - 1, code).to(target.container).view(dtype)


def round_(out: Tensor, x: Tensor, stream: Tensor, start: int, by_value: bool = False) -> None:
    """Round ``x`` into ``out``. Its elements, in row-major order, have positions from ``start``.

    ``by_value`` hashes each draw with its element, and is for 16-bit targets.
    """
    key, step = key_for(stream, x.device)
    bits = TARGETS[out.dtype].noise_bits
    for index, position in chunks(x.shape, start):
        piece = x[index].to(working_dtype(x))
        noise = noise_run(position, piece.numel(), bits, key, step, x.device).view(piece.shape)
        out[index] = round_with_noise(
            piece, out.dtype, hashed_with(noise, piece) if by_value else noise, bits
        )


def round_integer_with_noise(x: Tensor, noise: Tensor, bits: int) -> Tensor:
    """Round float32 or float64 ``x`` to whole numbers, given uniform ``noise`` in [0, 2**bits)."""
    # A negative number's distance from its floor may not be representable; a magnitude's is.
    magnitude = x.abs()
    whole = magnitude.floor()
    fraction = ((magnitude - whole).nan_to_num(0) * 2.0**bits).round().long()
    return (whole + ((fraction + noise) >> bits)).copysign(x)


def round_integer(x: Tensor, stream: Tensor) -> Tensor:
    """Round ``x`` to whole numbers of its own dtype."""
    key, step = key_for(stream, x.device)
    out = x.new_empty(x.shape)
    for index, position in chunks(x.shape):
        piece = x[index].to(working_dtype(x))
        noise = noise_run(position, piece.numel(), 32, key, step, x.device)
        out[index] = round_integer_with_noise(piece, noise.view(piece.shape), 32)
    return out
