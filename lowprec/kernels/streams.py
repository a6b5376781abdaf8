"""Noise streams: the few integers from which every random bit of a table follows.

A stream is an int64 tensor on the CPU, ``[seed, table, step, copied]``. It is a tensor so
that views of a table share it and compiled code can advance it. The noise of one element is a
slice of one Philox4x32-7 block::

    key     = derive(seed, table, purpose)
    counter = (position // elements per block, step)

Philox keys select unrelated permutations, so no stream is a shifted copy of another. Outside a fused
step, a table's draw is also hashed with the value that it rounds: see ``philox.hashed_with``.
"""

import ctypes
import operator
from enum import IntEnum
from functools import lru_cache

import torch
from torch import Tensor

from lowprec.kernels.devices import check_not_captured

SEED, TABLE, STEP, COPIED = range(4)  # the last has no part in the noise: see tensor/noise.py

_MASK = 2**64 - 1

# Given a stream's `data_ptr()`, it returns the four words in place, far more quickly than `numpy()` does.
words_at = (ctypes.c_int64 * 4).from_address


class Purpose(IntEnum):
    """What the bits are for."""

    ROUNDING = 0
    INIT = 1
    ADMISSION = 3
    OPTIMIZER = 4


def new_stream(seed: int, table: int = 0, step: int = 0) -> Tensor:
    """Return the stream of ``table`` under ``seed``."""
    return torch.tensor([seed, table, step, 0], dtype=torch.int64, device="cpu")


def resolve_seed(seed: int | None) -> int:
    """Return ``seed`` as a signed 64-bit integer, or draw one from torch's generator."""
    if seed is None:
        return int(torch.randint(2**63 - 1, (), device="cpu"))
    try:
        seed = operator.index(seed)
    except TypeError:
        raise TypeError(f"seed must be an integer, got {seed!r}") from None
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return signed(seed)


def key_and_step(stream: Tensor, purpose: int = Purpose.ROUNDING) -> tuple[int, int]:
    """Return the Philox key and the high half of its counter."""
    seed, table, step, _ = stream.tolist()
    return derive(seed, table, purpose), step


def key_for(stream: Tensor, device: torch.device) -> tuple[int, int]:
    """Return the key and the step with which to round on ``device``."""
    check_not_captured(device, "stochastic rounding", "reuse one step's noise and bias the result")
    return key_and_step(stream)


@lru_cache(maxsize=4096)
def derive(*words: int) -> int:
    """Hash ``words`` into a signed 64-bit key, by chaining SplitMix64's output function."""
    key = 0
    for word in words:
        key = (key + word + 0x9E3779B97F4A7C15) & _MASK
        key = ((key ^ (key >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        key = ((key ^ (key >> 27)) * 0x94D049BB133111EB) & _MASK
        key ^= key >> 31
    return signed(key)


def signed(word: int) -> int:
    """Return the int64 that has the low 64 bits of ``word``."""
    return ((word + 2**63) & _MASK) - 2**63
