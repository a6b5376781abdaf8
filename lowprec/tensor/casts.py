"""Keeping a module converted through ``to``, ``half``, ``to_empty`` and the like."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.integrations.dtensor import local_of, with_local
from lowprec.integrations.module_hooks import around_casts, own_parameters
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import can_assign_data, restore_hooks
from lowprec.tensor.dtypes import REPORTED_DTYPES
from lowprec.tensor.handlers import moving
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, stand_in, wrap
from lowprec.tensor.swap import keep_attributes

Conversion = Callable[[Tensor], Tensor]


def warn_of_fp16(name: str) -> None:
    """Say what goes wrong when a weight that trains reports fp16."""
    warn(
        f"{name} is float16, and so are its gradients. Stock optimizers' eps underflows there and makes "
        "untouched rows NaN: set eps to 1e-4 or more, use lowprec.optim, or keep the model in float32."
    )


def _keep_converted(module: nn.Module, fn: Conversion, apply: Callable[[Conversion], nn.Module]) -> nn.Module:
    """Cast or move a module.

    Left alone, torch would build a cast table in full. It also swaps a subclass for a new tensor, even
    when nothing changes, which drops hooks and attributes, and cuts DDP off from the gradient.
    """
    own = {id(p) for p in own_parameters(module).values() if isinstance(local_of(p), SRTensor)}
    if not own:
        return apply(fn)
    swapped: list[tuple[Tensor, dict[str, Any]]] = []

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in own:
            return fn(tensor)
        result = _applied(fn, tensor, f"the weight of this {type(module).__name__}")
        if isinstance(result, SRTensor) and _takes_data(tensor, result.stored):
            return stand_in(result)
        swapped.append((tensor, vars(tensor)))
        return result

    module = apply(convert)
    for parameter, attributes in swapped:
        keep_attributes(attributes, parameter)
        restore_hooks(parameter)
    return module


def _applied(fn: Conversion, parameter: Tensor, name: str) -> Tensor:
    """Return ``fn(parameter)``, except that a cast changes only the dtype that is reported."""
    local = local_of(parameter)
    dtype = fn(torch.empty((0,) * local.dim(), dtype=local.dtype, device=local.device)).dtype
    if dtype not in REPORTED_DTYPES:
        raise TypeError(f"{name} is an SRTensor, which cannot report {dtype}; call lowprec.dequantize_ first")
    if dtype == torch.float16 != local.dtype and parameter.requires_grad:
        warn_of_fp16(name)
    cast = wrap(local.stored, local._stream, local._settings._replace(dtype=dtype))
    with moving():
        result = fn(with_local(parameter, cast))
    if not isinstance(local_of(result), SRTensor):
        raise TypeError(f"this move would leave {name} no longer an SRTensor; call lowprec.dequantize_ first")
    return result


def _takes_data(parameter: Tensor, stored: Tensor) -> bool:
    """Return whether torch would assign a tensor like ``stored`` to ``parameter.data``."""
    return can_assign_data(parameter, stored) and not (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
    )


@on_first_use
def _install(_: Settings) -> None:
    once(around_casts, _keep_converted)
