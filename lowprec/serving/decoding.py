"""Decoding int8 and int4 rows with only those ops that ONNX and TorchScript have.

``kernels/reference/scaled.py`` defines the layouts.
"""

import functools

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


def int4_as_int8(packed: Tensor) -> list[Tensor]:
    """Return the same values as int8 rows: the first 64 columns, and any others. No exporter takes this."""
    codes = packed[:, :-8]
    first, second = packed[:, -8:].clone(memory_format=torch.contiguous_format).view(torch.int32).unbind(1)
    is_fine = first < 0
    span = torch.where(is_fine, first & 0x7FFF0000, first).view(torch.float32)
    offset = torch.where(is_fine, first << 16, second)
    ninths = _ninth_bits().index_select(0, (second * is_fine).view(torch.uint8).int()).view(torch.int16)
    pairs = ninths.view(-1, 32)[:, : codes.size(1)].add_(codes[:, :32])
    parts = [(pairs, 16 + 6 * is_fine.short())]
    if codes.size(1) > 32:
        parts.append((codes[:, 32:].short(), pairs.new_full([1], 16)))
    return [_int8_rows(own, radix, span, offset) for own, radix in parts]


@functools.cache
def _ninth_bits() -> Tensor:
    """Return what each byte adds to its eight pairs, as one 16-byte item, which is quick to look up."""
    numbers = torch.arange(256, dtype=torch.int16, device="cpu")
    return ((numbers[:, None] >> numbers[:8] & 1) << 8).view(torch.complex128).view(-1)


def _int8_rows(pairs: Tensor, radix: Tensor, span: Tensor, offset: Tensor) -> Tensor:
    """Write each ``a + radix * b`` as the bytes ``a, b``. ``b`` comes by multiplying, within 16 bits."""
    rows, scale = pairs.new_empty(len(pairs), pairs.size(1) + 4), span * (radix - 1).float().reciprocal()
    rows[:, -4:] = torch.stack([scale.view(torch.int32), offset], 1).view(torch.int16)
    high = (pairs * (2048 / radix[:, None]).short()).add_(64).bitwise_right_shift_(11).bitwise_and_(31)
    torch.add(pairs, high.mul_(256 - radix[:, None]), out=rows[:, :-4])
    return rows.view(torch.uint8)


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
