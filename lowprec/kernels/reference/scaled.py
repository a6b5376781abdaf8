"""Rows of 8-bit or 4-bit codes, each with a scale and an offset that are fitted to it.

A value is ``code * scale + offset``, in float32. A row is its codes and then two little-endian
32-bit words, and a row of zero bytes holds zeros. The int8 layout is that of torch's and FBGEMM's
fused lookups::

    int8         | a code in each byte | scale: float32            | offset: float32 |
    int4, plain  | a + 16 * b          | span: float32             | offset: float32 |
    int4, fine   | a + 22 * b, low 8   | 1, span: 15, offset: 16   | 32 ninth bits   |

An int4 byte holds two neighbours, ``a`` and ``b``, and their scale is the row's span over the
highest code. Rounding noise grows with the scale, so a row that has zero within its range, as nearly
all do, is *fine*: it keeps its span and offset in bf16, and spends the word saved on a ninth bit for
each of its first 32 pairs, which then have 22 levels instead of 16. The span's sign bit marks it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
DTYPES = (torch.int8, INT4)
HEADER_BYTES = 8

FINE_PAIRS = 32
FINE_RADIX = 22  # the largest whose square fits in nine bits
LARGEST = 2.0**126  # so that a span cannot overflow
LEAST_SPAN = 2.0**-100  # so that a scale is normal and has a finite inverse
HALF = 0x8000  # the draw that rounds to nearest


def row_bytes(dtype: torch.dtype, width: int) -> int:
    """Return the size of a packed row."""
    return (width if dtype == torch.int8 else (width + 1) // 2) + HEADER_BYTES


def is_scaled(table: Tensor) -> bool:
    """Return whether a kernel's ``table`` holds packed rows."""
    return table.dtype == torch.uint8


def dtype_of(size: int, width: int) -> torch.dtype:
    """Return the format whose rows of ``width`` values take ``size`` bytes. At width 1 they agree."""
    for dtype in DTYPES:
        if size == row_bytes(dtype, width):
            return dtype
    raise ValueError(f"a packed row of {size} bytes cannot hold {width} values")


def decode(packed: Tensor, dtype: torch.dtype, width: int) -> Tensor:
    """Return the float32 values of uint8 rows, which lie along the last dimension."""
    codes = packed[..., :-HEADER_BYTES]
    header = packed[..., -HEADER_BYTES:].clone(memory_format=torch.contiguous_format)
    first, second = header.view(torch.int32).split(1, -1)
    if dtype == torch.int8:
        return codes.float() * _float(first) + _float(second)
    is_fine = first < 0
    span = _float(torch.where(is_fine, first & 0x7FFF0000, first))
    offset = _float(torch.where(is_fine, first << 16, second))
    places = torch.arange(codes.shape[-1], dtype=torch.int32, device=packed.device)
    has_ninth = is_fine & (places < FINE_PAIRS)
    pairs = codes + torch.where(has_ninth, (second >> places % FINE_PAIRS & 1) << 8, 0)
    radix = torch.where(has_ninth, FINE_RADIX, 16).int()
    high = pairs // radix
    scale = span * _reciprocal_of_top(has_ninth)
    values = torch.stack([(pairs - high * radix) * scale, high * scale], -1).flatten(-2)
    return values[..., :width] + offset


def encode(values: Tensor, dtype: torch.dtype, draws: Tensor | None = None) -> Tensor:
    """Pack rows, given a uniform draw in [0, 2**16) for each value. Without draws, round to nearest.

    The codes run from the row's least value to its greatest. A constant row is held exactly, -0
    becomes 0, and magnitudes past 2**126 saturate. No code stands for NaN or infinity, so a row
    that has either becomes all NaN.

    A row is rewritten at every step, so a float32 error that always has one sign would add up. Each
    value is therefore measured from what its nearest code really decodes to, and the span makes up for
    the error in ``decode``'s reciprocals.
    """
    x = values.float()
    if not x.shape[-1]:
        return x.new_zeros((*x.shape[:-1], HEADER_BYTES), dtype=torch.uint8)
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    is_finite = low.isfinite() & high.isfinite()
    low, high = (torch.where(is_finite, end, 0).clamp(-LARGEST, LARGEST) + 0.0 for end in (low, high))
    x = torch.where(is_finite, x, 0).clamp(low, high)
    divisor = (high - low).clamp(min=LEAST_SPAN)
    span = torch.where(high > low, divisor, 0)
    inverse = _divided(torch.ones_like(divisor), divisor)
    noise = HALF if draws is None else draws.int()

    def codes_up_to(top: Tensor | int, scale: Tensor) -> Tensor:
        nearest = ((x - low) * (inverse * top)).round()
        rest = ((x - (nearest * scale + low)) * (inverse * top) * 2.0**16).round()
        fixed = (nearest * 2.0**16 + rest).clamp(min=0).clamp(max=top * 2.0**16)
        # The greatest value is the top code's by definition, whichever way that code's own error goes.
        fixed = torch.where((x == high) & (high - low == divisor), top * 2.0**16, fixed)
        return (fixed.int() + noise) >> 16

    if dtype == torch.int8:
        scale = _divided(span, 255)
        codes, first, second = codes_up_to(255, scale), _bits(scale), _bits(low)
    else:
        is_fine = (low <= 0) & (high >= 0) & (high > low)
        columns = torch.arange(x.shape[-1], device=x.device)
        radix = torch.where(is_fine & (columns < 2 * FINE_PAIRS), FINE_RADIX, 16).int()
        is_top_fine = x[..., : 2 * FINE_PAIRS].amax(-1, keepdim=True) == high
        span = torch.where(is_fine, _fine_span(span, is_top_fine), _divided(_divided(span, 15), 1 / 15))
        scale = span * _reciprocal_of_top(radix == FINE_RADIX)
        digits = codes_up_to(radix - 1, scale) * torch.where(columns % 2 == 1, radix, 1)
        digits = F.pad(digits, (0, x.shape[-1] % 2))
        codes = digits[..., ::2] + digits[..., 1::2]
        ninths = codes[..., :FINE_PAIRS] >> 8
        ninths = (ninths << columns[: ninths.shape[-1]]).sum(-1, keepdim=True).int()
        # Rounding the span and offset outward would widen the row at every write. They are rounded
        # stochastically instead. The sum of two draws is independent of any one draw, so each
        # product of a code and the span keeps its expected value.
        draw = HALF if draws is None else draws[..., :2].sum(-1, keepdim=True).int() & 0xFFFF
        both = (_bits(-span) + draw) & -0x10000 | (_bits(low) + draw) >> 16 & 0xFFFF
        first, second = torch.where(is_fine, both, _bits(span)), torch.where(is_fine, ninths, _bits(low))
    header = torch.cat([first, torch.where(is_finite, second, 0x7FC00000)], -1)
    return torch.cat([codes.to(torch.uint8), header.view(torch.uint8)], -1)


def reencode(packed: Tensor, values: Tensor, dtype: torch.dtype, draws: Tensor | None = None) -> Tensor:
    """Return the rows that replace ``packed``. One that already holds its values keeps its bits."""
    is_same = (decode(packed, dtype, values.shape[-1]) == values.float()).all(-1, keepdim=True)
    return torch.where(is_same, packed, encode(values, dtype, draws))


def _fine_span(span: Tensor, is_top_fine: Tensor) -> Tensor:
    """Take out of ``span`` what ``decode`` adds to the nearest bf16 span, in the greatest value's column."""
    stored, top = _float(_bits(span) + HALF & -0x10000), torch.where(is_top_fine, FINE_RADIX - 1, 15)
    return span + (stored - top * (stored * _reciprocal_of_top(is_top_fine)))


def _reciprocal_of_top(has_ninth: Tensor) -> Tensor:
    return torch.where(has_ninth, 1 / (FINE_RADIX - 1), 1 / 15).float()


def _divided(x: Tensor, divisor: Tensor | float) -> Tensor:
    """Round once. Given a plain number, torch may multiply by its reciprocal instead."""
    return x / (torch.zeros_like(x) + divisor)


def _float(bits: Tensor) -> Tensor:
    return bits.view(torch.float32)


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32)
