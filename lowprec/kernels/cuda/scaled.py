"""Reading and writing whole rows in any format. Packed rows get the bits of ``reference.scaled``.

A tile has a row of the table in each of its rows. ``BITS`` is 8 or 4 for packed rows, else 0.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.floats import FORMATS, TYPES, read, write, write_rounded
from lowprec.kernels.cuda.tiles import is_packed, row_tiles
from lowprec.kernels.reference import scaled

_WIDEST = 8192  # a packed row is written by one program, from its registers

_FINE_PAIRS = tl.constexpr(scaled.FINE_PAIRS)
_FINE_RADIX = tl.constexpr(scaled.FINE_RADIX)
_LARGEST = tl.constexpr(scaled.LARGEST)
_LEAST_SPAN = tl.constexpr(scaled.LEAST_SPAN)
_HALF = tl.constexpr(scaled.HALF)


def has_kernel(table: Tensor, width: int) -> bool:
    """Return whether the functions here can read and write ``table``."""
    return is_packed(table) and (table.dtype in FORMATS or (scaled.is_scaled(table) and width <= _WIDEST))


def table_tiles(table: Tensor, count: int, width: int) -> tuple[tuple[int, int], dict[str, int]]:
    """Return the grid and the constants, ``BITS`` among them, that cover ``count`` rows of ``table``."""
    bits = (
        (8 if scaled.dtype_of(table.shape[1], width) == torch.int8 else 4) if scaled.is_scaled(table) else 0
    )
    grid, tile = row_tiles(count, width, whole_rows=bits > 0)
    return grid, {**tile, "BITS": bits}


def table_form(table: Tensor, count: int, width: int) -> tuple[tuple[Any, ...], int]:
    """Return ``DTYPE, WIDTH, BITS, ROWS, COLUMNS``, and the number of tiles that cover ``count`` rows."""
    (down, across), tile = table_tiles(table, count, width)
    return (TYPES[table.dtype], width, tile["BITS"], tile["ROWS"], tile["COLUMNS"]), down * across


@triton.jit
def read_rows(
    table: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    present: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
) -> tl.tensor:
    """Return the values, with zeros past the width and in rows that are not ``present``."""
    mask = present & (columns < WIDTH)
    if BITS == 0:
        x = read(table + row * WIDTH + columns, mask)
    else:
        SIZE: tl.constexpr = (WIDTH * BITS + 7) // 8
        start = table + row * (SIZE + 8)
        first, second = _load_word(start + SIZE, present), _load_word(start + SIZE + 4, present)
        if BITS == 8:
            x = tl.load(start + columns, mask, 0).to(tl.float32) * _float(first) + _float(second)
        else:
            is_fine, places = first < 0, (columns >> 1).to(tl.int32)
            has_ninth = is_fine & (places < _FINE_PAIRS)
            pairs = tl.load(start + places, mask, 0).to(tl.int32)
            pairs += tl.where(has_ninth, (second >> (places % _FINE_PAIRS) & 1) << 8, 0)
            high = tl.where(has_ninth, pairs // _FINE_RADIX, pairs >> 4)
            codes = tl.where(columns & 1 == 1, high, pairs - high * tl.where(has_ninth, _FINE_RADIX, 16))
            span = _float(tl.where(is_fine, first & 0x7FFF0000, first))
            scale = span * _reciprocal_of_top(has_ninth)
            x = codes.to(tl.float32) * scale + _float(tl.where(is_fine, first << 16, second))
        x = tl.where(mask, x, 0.0)
    return x


@triton.jit
def write_rows(
    table: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    present: tl.tensor,
    x: tl.tensor,
    before: tl.tensor,
    draws: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    NEAREST: tl.constexpr,
) -> None:
    """Store ``x``. A packed row must lie within the tile, and keeps its bits if it equals ``before``."""
    is_inside = columns < WIDTH
    if BITS != 0:
        if before is not None:
            present &= tl.max((is_inside & (x != before)).to(tl.int32), 1, keep_dims=True) > 0
        _encode(table, row, columns, present, x, draws, WIDTH, BITS, NEAREST)
    elif NEAREST:
        write(table + row * WIDTH + columns, x, present & is_inside)
    else:
        write_rounded(table + row * WIDTH + columns, x, draws, present & is_inside)


@triton.jit
def _encode(
    table: tl.tensor,
    row: tl.tensor,
    columns: tl.tensor,
    present: tl.tensor,
    x: tl.tensor,
    draws: tl.tensor,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    NEAREST: tl.constexpr,
) -> None:
    is_inside = columns < WIDTH
    is_finite = tl.max(tl.where(is_inside, _bits(x) & 0x7FFFFFFF, 0), 1, keep_dims=True) < 0x7F800000
    x = tl.where(is_finite, x, 0.0)
    low = _within_range(tl.min(tl.where(is_inside, x, _LARGEST), 1, keep_dims=True))
    high = _within_range(tl.max(tl.where(is_inside, x, -_LARGEST), 1, keep_dims=True))
    divisor = tl.maximum(high - low, _LEAST_SPAN)
    span = tl.where(high > low, divisor, 0.0)
    is_fine = (low <= 0) & (high >= 0) & (high > low)
    x = tl.minimum(tl.maximum(x, low), high)
    if BITS == 8:
        radix, scale = 256, tl.div_rn(span, 255.0)
    else:
        has_ninth = is_fine & (columns < 2 * _FINE_PAIRS)
        is_top_fine = tl.max(tl.where(is_inside & has_ninth, x, -_LARGEST), 1, keep_dims=True) == high
        span = tl.where(is_fine, _fine_span(span, is_top_fine), tl.div_rn(tl.div_rn(span, 15.0), 1 / 15))
        radix, scale = tl.where(has_ninth, _FINE_RADIX, 16), span * _reciprocal_of_top(has_ninth)

    top = (radix - 1) * 1.0
    inverse = tl.div_rn(1.0, divisor) * top
    nearest = _rounded((x - low) * inverse)
    fixed = nearest * 65536.0 + _rounded((x - (nearest * scale + low)) * inverse * 65536.0)
    fixed = tl.minimum(tl.maximum(fixed, 0.0), top * 65536.0)
    fixed = tl.where((x == high) & (high - low == divisor), top * 65536.0, fixed).to(tl.int32)
    codes = tl.where(is_inside, (fixed + (_HALF if NEAREST else draws)) >> 16, 0)

    if BITS == 8:
        places, first, second = columns, _bits(scale), _bits(low)
    else:
        digits = codes * tl.where(columns & 1 == 1, radix, 1)
        codes = tl.sum(tl.reshape(digits, (x.shape[0], x.shape[1] // 2, 2)), 2)
        places = tl.arange(0, x.shape[1] // 2)[None, :]
        ninths = tl.sum(codes >> 8 << (places % _FINE_PAIRS), 1, keep_dims=True)
        draw = _HALF if NEAREST else tl.sum(tl.where(columns < 2, draws, 0), 1, keep_dims=True) & 0xFFFF
        both = (_bits(-span) + draw) & -0x10000 | (_bits(low) + draw) >> 16 & 0xFFFF
        first, second = tl.where(is_fine, both, _bits(span)), tl.where(is_fine, ninths, _bits(low))

    # Several threads read a row's header. None may write until all have.
    tl.debug_barrier()
    SIZE: tl.constexpr = (WIDTH * BITS + 7) // 8
    start = table + row * (SIZE + 8)
    tl.store(start + places, codes.to(tl.uint8), present & (places < SIZE))
    _store_word(start + SIZE, first, present)
    _store_word(start + SIZE + 4, tl.where(is_finite, second, 0x7FC00000), present)


@triton.jit
def _fine_span(span: tl.tensor, is_top_fine: tl.tensor) -> tl.tensor:
    stored, top = _float(_bits(span) + _HALF & -0x10000), tl.where(is_top_fine, _FINE_RADIX - 1.0, 15.0)
    return span + (stored - top * (stored * _reciprocal_of_top(is_top_fine)))


@triton.jit
def _reciprocal_of_top(has_ninth: tl.tensor) -> tl.tensor:
    return tl.where(has_ninth, 1 / (_FINE_RADIX - 1), 1 / 15)


@triton.jit
def _rounded(x: tl.tensor) -> tl.tensor:
    """From 2**23 up, every float32 is whole, so the addition rounds to even."""
    whole = tl.where(tl.abs(x) < 2.0**23, tl.abs(x) + 2.0**23 - 2.0**23, tl.abs(x))
    return tl.where(x < 0, -whole, whole)


@triton.jit
def _within_range(end: tl.tensor) -> tl.tensor:
    return tl.where(end == 0, 0.0, tl.minimum(tl.maximum(end, -_LARGEST), _LARGEST))


@triton.jit
def _load_word(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A word may lie at any address, so it goes by bytes."""
    places = tl.arange(0, 4)[None, :]
    return tl.sum(tl.load(pointers + places, mask, 0).to(tl.int32) << 8 * places, 1, keep_dims=True)


@triton.jit
def _store_word(pointers: tl.tensor, word: tl.tensor, mask: tl.tensor) -> None:
    places = tl.arange(0, 4)[None, :]
    tl.store(pointers + places, (word >> 8 * places).to(tl.uint8), mask)


@triton.jit
def _float(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)
