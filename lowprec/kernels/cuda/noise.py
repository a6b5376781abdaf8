"""The noise of ``reference.philox``, drawn inside a kernel."""

import triton
import triton.language as tl

from lowprec.kernels.reference import philox

_ROUNDS = tl.constexpr(philox.ROUNDS)
_SPREAD, _FIRST, _SECOND = map(tl.constexpr, philox.VALUE_FACTORS)


@triton.jit
def word_at(low: tl.tensor, high: tl.tensor, key: tl.tensor, place: tl.tensor) -> tl.tensor:
    """Return word ``place`` of the Philox block whose counter has these int64 halves."""
    high = tl.zeros_like(low) + high
    a, b, c, d = tl.philox(
        tl.cast(key, tl.int64),
        low.to(tl.uint32),
        (low >> 32).to(tl.uint32),
        high.to(tl.uint32),
        (high >> 32).to(tl.uint32),
        _ROUNDS,
    )
    return tl.where(place < 2, tl.where(place == 0, a, b), tl.where(place == 2, c, d))


@triton.jit
def draws_at(blocks: tl.tensor, lanes: tl.tensor, key: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Return 16 bits for each position ``8 * blocks + lanes``. Broadcasting shares a block's cost."""
    word = word_at(blocks, step, key, lanes >> 1)
    return tl.where((lanes & 1) == 0, word & 0xFFFF, word >> 16).to(tl.int32)


@triton.jit
def hashed_with(draws: tl.tensor, x: tl.tensor) -> tl.tensor:
    """See ``reference.philox.hashed_with``. Products wrap, and only their low bits are used."""
    bits = x.to(tl.int32, bitcast=True)
    key = (bits ^ (bits >> 16 & 0xFFFF)) * _SPREAD
    draws = (draws + (key >> 16)) * _FIRST & 0xFFFF
    draws = ((draws ^ draws >> 8) + key) * _SECOND & 0xFFFF
    return (draws ^ draws >> 7) * _FIRST & 0xFFFF
