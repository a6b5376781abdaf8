"""Turning a module's parameter into an ``SRTensor``, and keeping its checkpoints plain."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.kernels.memory import chunks, empty_table
from lowprec.tensor.optimizer_state import keeps_16_bit_state, watch_optimizers
from lowprec.tensor.subclass import STORAGE_DTYPES, Settings, SRTensor, storage_of, wrap
from lowprec.tensor.swap import check_replaceable, replace_

_FP16_OVERFLOW = 65520.0  # the least magnitude that rounds to infinity
_FP16_FLUSH = 2.0**-25  # the greatest that rounds to zero


def check_convertible(name: str, parameter: Tensor, dtype: torch.dtype) -> None:
    """Raise if converting ``parameter`` would fail or overflow, and warn of what else it would lose."""
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise TypeError(
            f"{name} is a {type(parameter).__name__}, not a plain dense parameter; "
            "convert the model before sharding, parametrising or quantizing it"
        )
    if parameter.dtype not in (torch.float64, torch.float32, *STORAGE_DTYPES):
        raise TypeError(
            f"{name} has dtype {parameter.dtype}; only weights of 16 or more bits can be converted"
        )
    check_replaceable(name, parameter)
    check_range(name, parameter, dtype)
    if parameter.dtype == torch.float16:
        warnings.warn(
            f"{name} is float16, and so are its gradients. Stock optimizers' eps underflows there and makes "
            "untouched rows NaN: set eps to 1e-4 or more, use lowprec.optim, or convert a float32 model.",
            stacklevel=2,
        )


def check_range(name: str, values: Tensor, dtype: torch.dtype) -> None:
    """Raise if ``values`` would overflow in ``dtype``, and warn if most would flush to zero."""
    if dtype != torch.float16 or values.dtype == dtype or values.is_meta:
        return
    largest, nonzero, flushed = 0.0, 0, 0
    for index, _ in chunks(values.shape) if values.numel() else ():
        magnitudes = values.detach()[index].abs().nan_to_num_(0, 0)
        largest = max(largest, float(magnitudes.max()))
        own = int(magnitudes.count_nonzero())
        nonzero, flushed = nonzero + own, flushed + own - int((magnitudes > _FP16_FLUSH).count_nonzero())
    if largest >= _FP16_OVERFLOW:
        raise ValueError(
            f"{name} holds {largest:.6g}, which would overflow in float16; store it as torch.bfloat16"
        )
    if 2 * flushed > nonzero:
        warnings.warn(
            f"{flushed / nonzero:.0%} of the nonzero values of {name} flush to zero in float16; "
            "store it as torch.bfloat16, or fill it with lowprec.init.uniform_",
            stacklevel=2,
        )


def convert_(parameter: Tensor, dtype: torch.dtype, state_dtype: torch.dtype, stream: Tensor) -> None:
    """Make ``parameter`` an ``SRTensor`` in place, so that ties and optimizers still refer to it."""
    stored = to_nearest(parameter.detach(), dtype)
    new = new_parameter(stored, stream, Settings(parameter.dtype, state_dtype), parameter.requires_grad)
    grad = parameter.grad
    replace_(parameter, new)
    parameter.grad = grad


def new_parameter(
    stored: Tensor, stream: Tensor, settings: Settings, requires_grad: bool = True
) -> nn.Parameter:
    """Return an ``SRTensor`` parameter on ``stored``."""
    weight = wrap(stored, stream, settings)
    if keeps_16_bit_state(weight):
        watch_optimizers()
    return nn.Parameter(weight, requires_grad)


def keep_checkpoints_plain(module: nn.Module) -> None:
    """Have ``module`` save its own ``SRTensor``\\ s as plain tensors, and stay converted on load."""
    if _save_plain not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_plain)
        module.register_load_state_dict_pre_hook(_load_converted)


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module._parameters.items():
        saved = state.get(prefix + name)
        if isinstance(saved, SRTensor) and saved is not parameter:  # keep_vars=True asks for the parameter
            state[prefix + name] = saved.stored


def _load_converted(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any) -> None:
    for name, parameter in module._parameters.items():
        key = prefix + name
        if isinstance(parameter, SRTensor) and isinstance(state.get(key), Tensor):
            # Loading rounds to nearest, as conversion does, and spends no noise.
            values, dtype = storage_of(state[key]).detach(), parameter.stored.dtype
            check_range(f"the checkpoint's {key}", values, dtype)
            state[key] = wrap(to_nearest(values, dtype), parameter._stream, parameter._settings)


def to_nearest(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``values`` in ``dtype``, without a copy if they are in it already."""
    if values.dtype == dtype:
        return values
    return empty_table(values.shape, dtype, values.device).copy_(values)
