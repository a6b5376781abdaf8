"""Reading and writing fp32, bf16 and fp16 memory as float32.

Conversions are spelled out on the bits, so that a GPU and the interpreter cannot differ.
"""

import torch
import triton
import triton.language as tl

FORMATS = (torch.float32, torch.bfloat16, torch.float16)
TYPES = dict(zip((*FORMATS, torch.uint8), (tl.float32, tl.bfloat16, tl.float16, tl.uint8), strict=True))

_INFINITY = tl.constexpr(0x7F800000)
_FP16_NORMAL = tl.constexpr((127 - 14) << 23)  # the float32 pattern of the least normal fp16 value
_FP16_REBIAS = tl.constexpr((127 - 15) << 23)


@triton.jit
def read(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Return the values, with zeros where ``mask`` is false."""
    if pointers.dtype.element_ty == tl.float32:
        x = tl.load(pointers, mask, 0.0)
    else:
        code = tl.load(pointers.to(tl.pointer_type(tl.int16)), mask, 0).to(tl.int32)
        if pointers.dtype.element_ty == tl.bfloat16:
            bits = code << 16
        else:
            magnitude = code & 0x7FFF
            tiny = (magnitude.to(tl.float32) * 2.0**-24).to(tl.int32, bitcast=True)
            bits = tl.where(magnitude < 0x400, tiny, (magnitude << 13) + _FP16_REBIAS)
            bits = tl.where(magnitude < 0x7C00, bits, bits | _INFINITY) | (code >> 15 << 31)
        x = bits.to(tl.float32, bitcast=True)
    return x


@triton.jit
def write(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Store ``x``, rounding to nearest and to even."""
    if pointers.dtype.element_ty == tl.float32:
        tl.store(pointers, x, mask)
    else:
        bits = x.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        if pointers.dtype.element_ty == tl.bfloat16:
            code = (magnitude + 0x7FFF + ((magnitude >> 16) & 1)) >> 16
        else:
            code = tl.minimum((magnitude - _FP16_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13, 0x7C00)
            # From 0.5 up, float32 has the spacing of fp16's subnormals, so the addition rounds.
            tiny = (tl.abs(x) + 0.5).to(tl.int32, bitcast=True) - 0x3F000000
            code = tl.where(magnitude < _FP16_NORMAL, tiny, code)
        _store_code(pointers, code, bits, mask)


@triton.jit
def write_rounded(pointers: tl.tensor, x: tl.tensor, draws: tl.tensor, mask: tl.tensor) -> None:
    """Store ``x``, rounding stochastically with 16-bit ``draws`` as ``round_with_noise`` does."""
    if pointers.dtype.element_ty == tl.float32:
        tl.store(pointers, x, mask)
    else:
        bits = x.to(tl.int32, bitcast=True)
        magnitude = bits & 0x7FFFFFFF
        if pointers.dtype.element_ty == tl.bfloat16:
            #   eeeeeeee mmmmmmm | mmmmmmmmmmmmmmmm
            # +                  | 16 random bits
            code = tl.where(magnitude < _INFINITY, tl.minimum((magnitude + draws) >> 16, 0x7F7F), 0x7F80)
        else:
            code = (magnitude - _FP16_REBIAS + (draws >> 3)) >> 13
            # Subnormals are evenly spaced, 2**-24 apart: count in units of 2**-16 of that spacing.
            halves = (tl.minimum(magnitude, _FP16_NORMAL).to(tl.float32, bitcast=True) * 2.0**41).to(tl.int32)
            code = tl.where(magnitude < _FP16_NORMAL, (((halves + 1) >> 1) + draws) >> 16, code)
            code = tl.where(magnitude < _INFINITY, tl.minimum(code, 0x7BFF), 0x7C00)
        _store_code(pointers, code, bits, mask)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return a float64 to whole powers, by squaring, since Triton's own ``pow`` is approximate."""
    result, left = tl.full(exponent.shape, 1, tl.float64), exponent
    if len(exponent.shape) > 0:
        left = tl.max(exponent)
    while left > 0:
        result = tl.where((exponent & 1) == 1, result * base, result)
        base, exponent, left = base * base, exponent >> 1, left >> 1
    return result


@triton.jit
def _store_code(pointers: tl.tensor, code: tl.tensor, bits: tl.tensor, mask: tl.tensor) -> None:
    """Store a 16-bit magnitude with the sign of the float32 ``bits``, or NaN if they are one."""
    code = tl.where((bits & 0x7FFFFFFF) > _INFINITY, 0x7FFF, code) | ((bits >> 16) & 0x8000)
    tl.store(pointers.to(tl.pointer_type(tl.int16)), code.to(tl.int16), mask)
