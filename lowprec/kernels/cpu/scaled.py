"""Decoding and encoding packed rows, with the bits of ``reference.scaled``.

A row is given by the address of its first byte, its number of bits, and its width.
"""

import math

from numba import float32, int32, int64, uint8, uint16, uint32, uint64

from lowprec.kernels.cpu.compiler import inlined
from lowprec.kernels.cpu.noise import noise_lanes
from lowprec.kernels.cpu.simd import (
    LANES,
    Lanes,
    any_lane,
    convert,
    doubled,
    evens,
    fill,
    first_bytes,
    first_lane,
    greatest,
    lane_bits,
    lane_numbers,
    least,
    load,
    odds,
    pointer_at,
    rint,
    spread_bytes,
    store,
    view,
    where,
)
from lowprec.kernels.reference.scaled import FINE_PAIRS, FINE_RADIX, HALF, HEADER_BYTES, LARGEST, LEAST_SPAN

_INFINITY, _NAN = 0x7F800000, 0x7FC00000


@inlined
def row_bytes(bits: int, width: int) -> int:
    """Return the size of a row."""
    return (width * bits + 7 >> 3) + HEADER_BYTES


@inlined
def decode(start: int, bits: int, width: int, column: int) -> Lanes:
    """Return 16 values from ``column`` on, with zeros past the row's end."""
    left, header = width - column, start + row_bytes(bits, width) - HEADER_BYTES
    if left <= 0:
        return fill(0, float32)
    first, second = pointer_at(header, int32)[0], pointer_at(header, int32)[1]
    # The header follows the codes, so eight bytes can be read from any of them.
    if bits == 8:
        codes = load(start + column, uint8, LANES) if left > 8 else _eight_bytes(start + column)
        x = convert(convert(codes, uint32), float32) * _float(first) + _float(second)
    else:
        is_fine, lanes = first < 0, convert(lane_numbers(), uint16)
        has_ninth = is_fine & (column < 2 * FINE_PAIRS)
        ninths = second >> (column >> 1 & FINE_PAIRS - 1) if has_ninth else 0
        pairs = convert(doubled(_eight_bytes(start + (column >> 1))), uint16)
        pairs = where((fill(1, uint16) << (lanes >> 1)) & ninths > 0, pairs + 256, pairs)
        # (pairs + 1) * 93 >> 11 is pairs // 22, for all nine-bit numbers.
        high = (pairs + 1) * 93 >> 11 if has_ninth else pairs >> 4
        codes = where(lanes & 1 > 0, high, pairs - high * (FINE_RADIX if has_ninth else 16))
        span = _float(first & 0x7FFF0000 if is_fine else first)
        scale = span * _reciprocal_of_top(has_ninth)
        x = convert(convert(codes, uint32), float32) * scale + _float(first << 16 if is_fine else second)
    return x if left >= LANES else where(_is_inside(left), x, 0)


@inlined
def holds(start: int, bits: int, width: int, values: int) -> bool:
    """Return whether a row decodes to the float32 values at the address ``values``."""
    for column in range(0, width, LANES):
        change = load(values + 4 * column, float32, width - column) - decode(start, bits, width, column)
        if lane_bits(view(change, uint32) << 1 > 0):
            return False
    return True


@inlined
def encode(start: int, bits: int, width: int, values: int, noise: int, nearest: int) -> None:
    """Store the float32 values at the address ``values``, with the draws at ``noise`` or to nearest."""
    low, high, is_finite = _range(values, width)
    divisor = max(high - low, float32(LEAST_SPAN))
    span, inverse = divisor if high > low else float32(0), float32(1) / divisor
    is_fine, ninths = (bits == 4) & (low <= 0) & (high >= 0) & (high > low), 0
    if bits == 8:
        span = span / float32(255)
    elif is_fine:
        span = _fine_span(span, width <= 2 * FINE_PAIRS or _range(values, 2 * FINE_PAIRS)[1] == high)
    else:
        span = span / float32(15) / _reciprocal_of_top(False)
    ceiling = high if high - low == divisor else float32(math.inf)
    for column in range(0, width, LANES):
        left, has_ninth = width - column, is_fine & (column < 2 * FINE_PAIRS)
        radix = 256 if bits == 8 else FINE_RADIX if has_ninth else 16
        top, scale = float32(radix - 1), span if bits == 8 else span * _reciprocal_of_top(has_ninth)
        x = load(values + 4 * column, float32, left)
        x = where(x > low, x, low)  # and NaN becomes the least
        x = where(x < high, x, high)
        code = rint((x - low) * (inverse * top))
        fixed = code * 2.0**16 + rint((x - (code * scale + low)) * (inverse * top) * 2.0**16)
        limit = top * float32(2**16)
        fixed = where(x < ceiling, where(fixed > 0, fixed, 0), limit)
        fixed = convert(where(fixed < limit, fixed, limit), uint32)
        codes = (fixed + (fill(HALF, uint32) if nearest else noise_lanes(noise + 2 * column, 1))) >> 16
        if bits == 8:
            store(start + column, convert(codes, uint8), left)
        else:
            digits = convert(codes if left >= LANES else where(_is_inside(left), codes, 0), uint16)
            pairs = evens(digits) + odds(digits) * radix
            ninths |= (lane_bits(pairs > 255) & 0xFF) << (column >> 1 & FINE_PAIRS - 1)
            if left >= LANES - 1:
                pointer_at(start + (column >> 1), uint64)[0] = first_bytes(convert(pairs, uint8))
            else:
                store(start + (column >> 1), convert(pairs, uint8), left + 1 >> 1)

    first, second = _bits(span), _bits(low) if is_finite else _NAN
    if is_fine:
        draws = pointer_at(noise, uint16)
        draw = HALF if nearest else int64(draws[0]) + int64(draws[1]) & 0xFFFF
        first, second = (first + draw | 0x80000000) & 0xFFFF0000 | second + draw >> 16, ninths
    pointer_at(start + row_bytes(bits, width) - HEADER_BYTES, int64)[0] = second << 32 | first


@inlined
def _fine_span(span: float, is_top_fine: bool) -> float:
    stored, top = first_lane(_float(_bits(span) + HALF & 0xFFFF0000)), FINE_RADIX - 1 if is_top_fine else 15
    return span + (stored - float32(top) * (stored * _reciprocal_of_top(is_top_fine)))


@inlined
def _reciprocal_of_top(has_ninth: bool) -> float:
    return float32(1 / (FINE_RADIX - 1)) if has_ninth else float32(1 / 15)


@inlined
def _range(values: int, width: int) -> tuple[float, float, bool]:
    """Return the ends of a row's codes, and whether its values are finite. If not, the ends are 0."""
    low = high = fill(pointer_at(values, float32)[0], float32)
    largest = fill(0, uint32)
    for column in range(0, width, LANES):
        x = load(values + 4 * column, float32, width - column)
        if width - column < LANES:
            x = where(_is_inside(width - column), x, low)
        magnitude = view(x, uint32) << 1
        low, high = where(x < low, x, low), where(x > high, x, high)
        largest = where(magnitude > largest, magnitude, largest)
    if any_lane(largest > (_INFINITY << 1) - 1):
        return float32(0), float32(0), False
    return _saturated(least(low)), _saturated(greatest(high)), True


@inlined
def _saturated(end: float) -> float:
    return min(max(end, float32(-LARGEST)), float32(LARGEST)) + float32(0)


@inlined
def _eight_bytes(address: int) -> Lanes:
    return spread_bytes(pointer_at(address, uint64)[0])


@inlined
def _is_inside(count: int) -> Lanes:
    return convert(lane_numbers(), uint32) < count


@inlined
def _float(bits: int) -> Lanes:
    return view(fill(bits, uint32), float32)


@inlined
def _bits(x: float) -> int:
    return int64(first_lane(view(fill(x, float32), uint32)))
