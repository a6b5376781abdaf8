"""Keeping stock optimizers' state in stochastically rounded bf16, where a weight asks for it."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowprec.kernels import ops
from lowprec.kernels.memory import empty_table
from lowprec.tensor.subclass import STORAGE_DTYPES, Settings, SRTensor, wrap


def keeps_16_bit_state(weight: SRTensor) -> bool:
    """Return whether stock optimizers' state for ``weight`` is bf16.

    Their state must report the weight's dtype. If that has 16 bits, plain state would stall.
    """
    settings = weight._settings
    return settings.state_dtype == torch.bfloat16 or settings.dtype in STORAGE_DTYPES


def new_state(weight: SRTensor, stored: Tensor) -> SRTensor:
    """Wrap bf16 ``stored`` as optimizer state for ``weight``, with noise of its own."""
    return wrap(stored, ops.spawn_(weight._stream), Settings(weight.dtype, torch.bfloat16))


@functools.cache
def watch_optimizers() -> None:
    """Narrow the state that ``zeros_like(weight)`` did not make.

    SGD clones the gradient for its momentum, an optimizer may be older than the conversion, and
    a checkpoint may hold fp32. The hooks are global, so they wait for the first weight in need.
    """
    register_optimizer_step_pre_hook(_narrow_state)
    register_optimizer_step_post_hook(_narrow_state)


def _narrow_state(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if type(optimizer).__module__.split(".")[:2] != ["torch", "optim"] or torch.compiler.is_compiling():
        return  # others may keep wide state on purpose, such as a master copy
    for weight, state in optimizer.state.items():
        if isinstance(weight, SRTensor) and keeps_16_bit_state(weight):
            for name, value in state.items():
                is_plain = type(value) is Tensor and value.layout == torch.strided and not value.requires_grad
                if is_plain and value.dim() and value.shape == weight.shape and value.dtype == weight.dtype:
                    state[name] = new_state(
                        weight, empty_table(value.shape, torch.bfloat16, value.device)
                    ).copy_(value)
