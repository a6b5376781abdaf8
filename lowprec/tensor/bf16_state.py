"""Keeping stock optimizers' state in stochastically rounded bf16, where a weight asks for it."""

import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.dtensor import local_of, with_local
from lowprec.integrations.module_hooks import has_state_dict_hook
from lowprec.integrations.optimizer_hooks import allow_foreach
from lowprec.integrations.patching import once
from lowprec.kernels import ops
from lowprec.kernels.streams import Purpose, derive, new_stream
from lowprec.tensor.dtypes import STORAGE_DTYPES
from lowprec.tensor.noise import for_copy
from lowprec.tensor.ranges import to_nearest
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, wrap


def keeps_16_bit_state(settings: Settings) -> bool:
    """Return whether stock optimizers' state for a weight with these settings is bf16.

    Their state must report the weight's dtype. If that has 16 bits, plain state would stall.
    """
    return settings.state_dtype == torch.bfloat16 or settings.dtype in STORAGE_DTYPES


def new_state(weight: SRTensor, stored: Tensor) -> SRTensor:
    """Wrap bf16 ``stored`` as optimizer state for ``weight``."""
    settings = weight._settings._replace(state_dtype=torch.bfloat16, nearest=False, packing=None)
    return wrap(stored, for_copy(weight._stream), settings)


@on_first_use
def _install(settings: Settings) -> None:
    once(allow_foreach, SRTensor)
    # Nothing tells a weight which optimizers hold it, so these cannot go on the instance.
    if keeps_16_bit_state(settings):
        once(register_optimizer_step_pre_hook, _before_step)
        once(register_optimizer_step_post_hook, _after_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if is_stock(optimizer):
        _key_state(optimizer)


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if is_stock(optimizer):
        _narrow_state(optimizer)


def is_stock(optimizer: Optimizer) -> bool:
    """Return whether it is one of torch's. Others may keep wide state on purpose, such as a master copy."""
    return (type(optimizer).__module__ + ".").startswith("torch.optim.")


@disable_dynamo
def _narrow_state(optimizer: Optimizer) -> None:
    """Narrow the state that ``zeros_like(weight)`` did not make.

    SGD clones the gradient for its momentum, an optimizer may be older than the conversion, and
    torch widens a checkpoint as it loads it.
    """
    for weight, state in _states(optimizer):
        for name, value in state.items():
            own = local_of(value)
            is_plain = type(own) is Tensor and own.layout == torch.strided and not own.requires_grad
            if is_plain and own.dim() and own.shape == weight.shape and own.dtype == weight.dtype:
                state[name] = with_local(value, new_state(weight, to_nearest(own, torch.bfloat16)))


@disable_dynamo
def _key_state(optimizer: Optimizer) -> None:
    """Make the state's noise follow from the weight's, so that a checkpoint need not hold it."""
    _narrow_state(optimizer)
    for weight, state in _states(optimizer):
        ops.advance_(weight._stream)
        seed, table, step, _ = weight._stream.tolist()
        for name, value in state.items():
            if isinstance(own := local_of(value), SRTensor):
                key = derive(seed, table, Purpose.OPTIMIZER, zlib.crc32(str(name).encode()))
                own._stream = new_stream(key, table=step)
        if not has_state_dict_hook(optimizer, _save_plain):
            optimizer.register_state_dict_post_hook(_save_plain)


def _states(optimizer: Optimizer) -> Iterator[tuple[SRTensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if isinstance(weight := local_of(parameter), SRTensor) and keeps_16_bit_state(weight._settings):
                yield weight, optimizer.state.get(parameter, {})


def _save_plain(_: Optimizer, saved: dict[str, Any]) -> None:
    def plain(value: Any) -> Any:
        own = local_of(value)
        # torch casts what it loads to the weight's dtype, and second moments underflow in fp16.
        is_safe = isinstance(own, SRTensor) and own.dtype != torch.float16
        return with_local(value, own.stored.detach()) if is_safe else value

    for number, state in saved["state"].items():
        saved["state"][number] = {name: plain(value) for name, value in state.items()}
