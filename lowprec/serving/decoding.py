"""Decoding int8 and int4 rows with only those ops that ONNX and TorchScript have.

``kernels/reference/scaled.py`` defines the layouts.
"""

import torch
from torch import Tensor

from lowprec.serving.capture import is_captured


def decode_int8(packed: Tensor) -> Tensor:
    """Return the float32 values of a matrix of packed rows."""
    scale, offset = _as_floats(_header(packed)).split(1, 1)
    return packed[:, :-8].float() * scale + offset


def decode_int4(packed: Tensor, width: int) -> Tensor:
    """Return the float32 values of a matrix of packed rows."""
    first, second = _header(packed).split(1, 1)
    is_fine = first >= 0x80000000
    span = _as_floats(torch.where(is_fine, first & 0x7FFF0000, first))
    offset = _as_floats(torch.where(is_fine, (first & 0xFFFF) * 0x10000, second))
    values = _decode_pairs(packed[:, :-8][:, :32], span, offset, is_fine, packed[:, -4:])
    if width > 64:
        codes = packed[:, 32:-8].float()
        values = torch.cat([values, _split_pairs(codes, torch.full_like(span, 16), span, offset)], 1)
    return values[:, :width]


def _decode_pairs(codes: Tensor, span: Tensor, offset: Tensor, is_fine: Tensor, ninths: Tensor) -> Tensor:
    """Decode the pairs that have a ninth bit if their row is fine. Looking bits up beats shifting them."""
    numbers = torch.arange(256, device=codes.device)
    bits = (torch.bitwise_right_shift(numbers.unsqueeze(1), numbers[:8]) & 1).float() * 256
    pairs = bits.index_select(0, (ninths.long() * is_fine.long()).flatten()).view(codes.size(0), 32)
    return _split_pairs(pairs[:, : codes.size(1)] + codes.float(), 16 + 6 * is_fine.float(), span, offset)


def _split_pairs(pairs: Tensor, radix: Tensor, span: Tensor, offset: Tensor) -> Tensor:
    # Small whole numbers are exact in float32, whose division is much the quicker.
    high = (pairs + 0.5).div_(radix).floor_()
    digits = torch.stack([pairs.sub_(high * radix), high], 2).flatten(1)
    return digits.mul_(span * (radix - 1).reciprocal()).add_(offset)


def _header(packed: Tensor) -> Tensor:
    """Return the two 32-bit words that end each row, unsigned."""
    parts = packed[:, -8:].long()
    return parts[:, 0::4] + parts[:, 1::4] * 0x100 + parts[:, 2::4] * 0x10000 + parts[:, 3::4] * 0x1000000


def _as_floats(words: Tensor) -> Tensor:
    """Return the float32 numbers that have these bits. A header holds no infinity."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
        if not is_captured():
            return words.int().view(torch.float32)
    exponent, fraction = (words >> 23) & 0xFF, words & 0x7FFFFF
    significand = torch.where(exponent > 0, fraction + 0x800000, 2 * fraction).double()
    # In float64, an inexact pow is put right by the rounding that follows.
    values = (significand * torch.pow(2.0, (exponent - 150).double())).float()
    return torch.where(words >= 0x80000000, -values, values).masked_fill(exponent == 0xFF, float("nan"))
