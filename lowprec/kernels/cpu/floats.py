"""Reading and writing arrays of fp32, bf16 and fp16 as float32 vectors."""

import platform
from typing import NamedTuple

from numba import float32, uint16, uint32
from numba.core.registry import cpu_target
from torch import Tensor

from lowprec.kernels.cpu.compiler import Constant, inlined
from lowprec.kernels.cpu.launch import address
from lowprec.kernels.cpu.simd import (
    Lanes,
    any_lane,
    convert,
    fill,
    from_half,
    load,
    prefetch,
    prefetch_to_write,
    store,
    to_half,
    view,
    where,
)
from lowprec.kernels.descriptors import BF16, FORMATS, FP32

_INFINITY = 0x7F800000
_FP16_NORMAL = (127 - 14) << 23  # the float32 pattern of the least normal fp16 value
_FP16_REBIAS = (127 - 15) << 23

# On x86 without F16C, LLVM would convert by calling routines that Numba lacks.
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_CONVERTS_FP16 = not _IS_X86 or "+f16c" in cpu_target.target_context.codegen().magic_tuple()[2]


class Floats(NamedTuple):
    """An array, and the format of its elements."""

    address: int
    kind: Constant


def floats(tensor: Tensor | None) -> tuple[int, int]:
    """Return the words of a ``Floats``."""
    return (0, FP32) if tensor is None else (address(tensor), FORMATS[tensor.dtype])


@inlined
def read(array: Floats, at: int, count: int) -> Lanes:
    """Return up to 16 elements from position ``at``."""
    start, kind = array
    if kind == FP32:
        return load(start + 4 * at, float32, count)
    bits = load(start + 2 * at, uint16, count)
    if kind == BF16:
        return view(convert(bits, uint32) << 16, float32)
    return from_half(bits) if _CONVERTS_FP16 else _widen_fp16(bits)


@inlined
def write(array: Floats, at: int, count: int, x: Lanes) -> None:
    """Store up to 16 elements, rounding to nearest."""
    start, kind = array
    if kind == FP32:
        store(start + 4 * at, x, count)
    else:
        store(start + 2 * at, _nearest_bf16(x) if kind == BF16 else _nearest_fp16(x), count)


@inlined
def write_rounded(array: Floats, at: int, count: int, x: Lanes, draws: Lanes) -> None:
    """Store up to 16 elements, rounding stochastically with 16-bit ``draws``."""
    start, kind = array
    if kind == FP32:
        store(start + 4 * at, x, count)
    else:
        store(start + 2 * at, _round_bf16(x, draws) if kind == BF16 else _round_fp16(x, draws), count)


@inlined
def fetch(array: Floats, at: int, count: int, to_write: bool = False) -> None:
    """Start loading ``count`` elements from position ``at``."""
    size = element_bytes(array[1])
    first = array[0] + size * at
    for line in range(0, size * count, 64):
        fetch_line(first + line, to_write)
    if count & (count - 1):  # other lengths divide a cache line, or are a whole number of them
        fetch_line(first + size * count - 1, to_write)


@inlined
def fetch_line(address: int, to_write: bool) -> None:
    """Start loading a cache line."""
    if to_write:
        prefetch_to_write(address)
    else:
        prefetch(address)


@inlined
def element_bytes(kind: int) -> int:
    """Return the size of an element."""
    return 4 if kind == FP32 else 2


@inlined
def _round_bf16(x: Lanes, draws: Lanes) -> Lanes:
    #   s eeeeeeee mmmmmmm | mmmmmmmmmmmmmmmm
    # +                    | 16 random bits
    bits = view(x, uint32)
    return _with_extremes(bits, (bits + draws) >> 16, 0x7F7F0000, 0x7F7F)


@inlined
def _round_fp16(x: Lanes, draws: Lanes) -> Lanes:
    bits = view(x, uint32)
    magnitude = bits & 0x7FFFFFFF
    code = (magnitude - (_FP16_NORMAL - (1 << 23)) + (draws >> 3)) >> 13
    # Subnormals are evenly spaced, 2**-24 apart: count in units of 2**-16 of that spacing.
    tiny = magnitude < _FP16_NORMAL
    halves = convert(view(where(tiny, magnitude, 0), float32) * 2.0**41, uint32)
    code = where(tiny, (((halves + 1) >> 1) + draws) >> 16, code)
    return _with_extremes(bits, code | (bits >> 16 & 0x8000), 0x477FE000, 0x7BFF)


@inlined
def _with_extremes(bits: Lanes, code: Lanes, largest_bits: int, largest_code: int) -> Lanes:
    """Narrow ``code``, putting right the lanes past the largest value: infinity follows that, then NaN."""
    magnitude = bits & 0x7FFFFFFF
    is_extreme = magnitude > largest_bits
    if any_lane(is_extreme):
        extreme = where(magnitude < _INFINITY, fill(largest_code, uint32), largest_code + 1)
        extreme = where(magnitude > _INFINITY, 0x7FFF, extreme)
        code = where(is_extreme, extreme | (bits >> 16 & 0x8000), code)
    return convert(code, uint16)


@inlined
def _nearest_bf16(x: Lanes) -> Lanes:
    bits = view(x, uint32)
    code = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return convert(where((bits & 0x7FFFFFFF) > _INFINITY, 0x7FFF, code), uint16)


@inlined
def _nearest_fp16(x: Lanes) -> Lanes:
    if _CONVERTS_FP16:
        return to_half(x)
    bits = view(x, uint32)
    magnitude = bits & 0x7FFFFFFF
    code = (magnitude - _FP16_REBIAS + 0xFFF + ((magnitude >> 13) & 1)) >> 13
    # From 0.5 up, float32 has the spacing of fp16's subnormals, so the addition rounds.
    tiny = view(view(magnitude, float32) + 0.5, uint32) - 0x3F000000
    code = where(magnitude < _FP16_NORMAL, tiny, where(code > 0x7C00, 0x7C00, code))
    return convert(where(magnitude > _INFINITY, 0x7FFF, code) | (bits >> 16 & 0x8000), uint16)


@inlined
def _widen_fp16(bits: Lanes) -> Lanes:
    code = convert(bits, uint32)
    magnitude = code & 0x7FFF
    tiny = view(convert(magnitude, float32) * 2.0**-24, uint32)
    wide = where(magnitude < 0x400, tiny, (magnitude << 13) + _FP16_REBIAS)
    return view(where(magnitude < 0x7C00, wide, wide | _INFINITY) | (code >> 15 << 31), float32)
