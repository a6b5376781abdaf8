"""Philox4x32-7, sixteen blocks at a time. It gives the bits of ``reference.philox``."""

from typing import NamedTuple

from numba import uint16, uint32, uint64

from lowprec.kernels.cpu.compiler import Ints, inlined
from lowprec.kernels.cpu.simd import (
    LANES,
    Lanes,
    address_of,
    convert,
    fill,
    interleave,
    lane_numbers,
    load,
    store,
    view,
)
from lowprec.kernels.reference.philox import KEY_STEPS, MULTIPLIERS, ROUNDS, VALUE_FACTORS

PER_BLOCK = 8  # 16-bit draws in a block
PER_CALL = LANES * PER_BLOCK

_WORD = 2**32 - 1


class Key(NamedTuple):
    """What selects a write's noise."""

    philox: int
    step: int


@inlined
def noise_lanes(address: int, multiplier: int) -> Lanes:
    """Return 16 draws, each times ``multiplier``, from a buffer that a function below has filled."""
    return convert(load(address, uint16, LANES) * multiplier, uint32)


@inlined
def hashed_with(address: int, x: Lanes) -> Lanes:
    """Return the 16 draws at ``address`` as ``reference.philox.hashed_with`` does, in 16-bit lanes."""
    bits = view(x, uint32)
    key = (bits ^ bits >> 16) * VALUE_FACTORS[0]
    draws = (load(address, uint16, LANES) + convert(key >> 16, uint16)) * VALUE_FACTORS[1]
    draws = ((draws ^ draws >> 8) + convert(key, uint16)) * VALUE_FACTORS[2]
    return (draws ^ draws >> 7) * VALUE_FACTORS[1]


@inlined
def draw_run(buffer: int, start: int, count: int, key: Key) -> int:
    """Draw for ``count`` positions from ``start``, and return the address of the first draw.

    ``buffer`` needs room for ``count + 2 * PER_CALL`` draws.
    """
    skip = start & (PER_BLOCK - 1)
    for at in range(0, skip + count, PER_CALL):
        philox(buffer + 2 * at, lane_numbers() + ((start + at) >> 3), fill(key[1], uint64), key[0])
    return buffer + 2 * skip


@inlined
def blocks_per_row(width: int) -> int:
    """Return the most blocks that one row of a table can overlap."""
    return width >> 3 if width & 7 == 0 else (width + 14) >> 3


@inlined
def draw_rows(buffer: int, counters: Ints, rows: Ints, first: int, count: int, width: int, key: Key) -> None:
    """Draw for ``count`` whole rows from ``rows[first]``; ``row_noise`` finds each one's draws.

    ``counters`` and ``buffer`` need room for these rows' blocks and ``LANES`` more.
    """
    blocks = blocks_per_row(width)
    for i in range(count):
        number = rows[first + i] * width >> 3
        for block in range(0, blocks, LANES):
            store(
                address_of(counters) + 8 * (i * blocks + block),
                lane_numbers() + (number + block),
                blocks - block,
            )
    for block in range(0, count * blocks, LANES):
        low = load(address_of(counters) + 8 * block, uint64, LANES)
        philox(buffer + 16 * block, low, fill(key[1], uint64), key[0])


@inlined
def row_noise(buffer: int, i: int, row: int, width: int) -> int:
    """Return the address of the draws for ``row``, the ``i``-th given to ``draw_rows``."""
    return buffer + 16 * i * blocks_per_row(width) + 2 * (row * width & 7)


@inlined
def philox(address: int, low: Lanes, high: Lanes, key: int) -> None:
    """Write the 16-byte blocks of the counters whose halves are ``low`` and ``high``."""
    # Words sit in 64-bit lanes, as the widening multiply wants. Their upper halves are junk.
    a, b, c, d = low, low >> 32, high, high >> 32
    for turn in range(ROUNDS):
        first, second = (a & _WORD) * MULTIPLIERS[0], (c & _WORD) * MULTIPLIERS[1]
        a = (second >> 32) ^ b ^ ((key & _WORD) + turn * KEY_STEPS[0])
        c = (first >> 32) ^ d ^ ((key >> 32) + turn * KEY_STEPS[1])
        b, d = second, first
    front, back = (a & _WORD) | (b << 32), (c & _WORD) | (d << 32)
    store(address, interleave(front, back, 0), LANES)
    store(address + 8 * LANES, interleave(front, back, 1), LANES)
