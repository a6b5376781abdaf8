"""Philox4x32-7 (Salmon, Moraes, Dror and Shaw, SC 2011), with 32-bit words held in int64."""

import torch
from torch import Tensor

ROUNDS = 7  # the fewest with which its authors found it to pass BigCrush
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
VALUE_FACTORS = (0x2C1B3C6D, 0x88B5, 0xDB2D)  # odd, so that each product is a permutation

_WORD = 2**32 - 1


def noise_run(start: int, count: int, bits: int, key: int, step: int, device: torch.device) -> Tensor:
    """Return ``bits`` random bits (16 or 32) for each of ``count`` positions from ``start``."""
    per_block = 128 // bits
    first, skip = divmod(start, per_block)
    blocks = first + torch.arange((skip + count + per_block - 1) // per_block, device=device)
    return _split(philox(blocks, step, key), bits).flatten()[skip : skip + count]


def noise_at(positions: Tensor, bits: int, key: int, step: int) -> Tensor:
    """Return the bits that ``noise_run`` gives at each of ``positions``."""
    per_block = 128 // bits
    pieces = _split(philox(positions // per_block, step, key), bits)
    return pieces.gather(-1, (positions % per_block).unsqueeze(-1)).squeeze(-1)


def hashed_with(draws: Tensor, x: Tensor) -> Tensor:
    """Return 16-bit ``draws``, each put through a permutation that the float32 bits of ``x`` select.

    A draw stays exactly uniform. Two different values get unrelated draws from the same one.
    """
    spread, first, second = VALUE_FACTORS
    bits = x.float().view(torch.int32).long() & _WORD
    key = (bits ^ bits >> 16) * spread & _WORD
    draws = (draws + (key >> 16)) * first & 0xFFFF
    draws = ((draws ^ draws >> 8) + key) * second & 0xFFFF
    return (draws ^ draws >> 7) * first & 0xFFFF


def philox(low: Tensor, high: Tensor | int, key: int, rounds: int = ROUNDS) -> Tensor:
    """Return the four words, in a last dimension, of the counters with these 64-bit halves."""
    high = torch.zeros_like(low) + high
    a, b, c, d = low & _WORD, (low >> 32) & _WORD, high & _WORD, (high >> 32) & _WORD
    for turn in range(rounds):
        # A product may wrap past the sign bit; its 64 bits are right all the same.
        first, second = a * MULTIPLIERS[0], c * MULTIPLIERS[1]
        a = ((second >> 32) ^ b ^ ((key + turn * KEY_STEPS[0]) & _WORD)) & _WORD
        c = ((first >> 32) ^ d ^ (((key >> 32) + turn * KEY_STEPS[1]) & _WORD)) & _WORD
        b, d = second & _WORD, first & _WORD
    return torch.stack(torch.broadcast_tensors(a, b, c, d), dim=-1)


def _split(words: Tensor, bits: int) -> Tensor:
    if bits == 32:
        return words
    return torch.stack([words & 0xFFFF, words >> 16], dim=-1).flatten(-2)
