"""The noise of ``reference.philox``, drawn inside a kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.reference import philox
from lowprec.kernels.streams import key_and_step

_ROUNDS = tl.constexpr(philox.ROUNDS)


def key_for(stream: Tensor, device: torch.device) -> tuple[int, int]:
    """Return the key and the step for a launch that rounds stochastically."""
    check_not_captured(device, "stochastic rounding", "reuse one step's noise and bias the result")
    return key_and_step(stream)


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
