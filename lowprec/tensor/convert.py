"""Turning a module's parameter into an ``SRTensor``, and back."""

import torch
from torch import Tensor, nn

from lowprec.integrations.dtensor import local_of
from lowprec.tensor.casts import warn_of_fp16
from lowprec.tensor.dtypes import REPORTED_DTYPES
from lowprec.tensor.packing import check_rows, check_values, converted, packing_for, width_in
from lowprec.tensor.state_dict_hooks import detach_hooks
from lowprec.tensor.subclass import Settings, SRTensor, wrap
from lowprec.tensor.swap import check_replaceable, replace_


def check_convertible(name: str, parameter: Tensor, dtype: torch.dtype) -> None:
    """Raise if converting ``parameter`` would fail or overflow, and warn of what else it would lose."""
    if type(parameter) is not nn.Parameter or parameter.layout != torch.strided:
        raise TypeError(
            f"{name} is a {type(parameter).__name__}, not a plain dense parameter; "
            "convert the model before sharding, parametrising or quantizing it"
        )
    if parameter.dtype not in REPORTED_DTYPES:
        raise TypeError(
            f"{name} has dtype {parameter.dtype}; only weights of 16 or more bits can be converted"
        )
    check_replaceable(name, parameter)
    check_rows(name, parameter.shape, dtype)
    check_values(name, parameter.detach(), width_in(parameter.shape), dtype)
    if parameter.dtype == torch.float16 and parameter.requires_grad:
        warn_of_fp16(name)


def convert_(
    parameter: Tensor, dtype: torch.dtype, state_dtype: torch.dtype, stream: Tensor, nearest: bool = False
) -> None:
    """Make ``parameter`` an ``SRTensor`` in place, so that ties and optimizers still refer to it."""
    width = width_in(parameter.shape)
    stored, packing = converted(parameter.detach(), width, dtype), packing_for(dtype, width)
    settings = Settings(parameter.dtype, state_dtype, nearest, packing=packing)
    new = new_parameter(stored, stream, settings, parameter.requires_grad)
    grad = parameter.grad
    replace_(parameter, new)
    parameter.grad = grad


def new_parameter(
    stored: Tensor, stream: Tensor, settings: Settings, requires_grad: bool = True
) -> nn.Parameter:
    """Return an ``SRTensor`` parameter on ``stored``."""
    return nn.Parameter(wrap(stored, stream, settings), requires_grad)


def dequantize_(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Make each ``SRTensor`` parameter of ``model`` a plain one, in place.

    Ties, hooks and gradients survive. So do optimizers, unless the reported dtype changes.

    Args:
        model: A converted model that has not been sharded.
        dtype: By default, the dtype that each parameter reports. A 16-bit storage dtype copies nothing.

    >>> model = nn.Embedding(10, 4)
    >>> model.weight = nn.Parameter(SRTensor(model.weight.detach().bfloat16()))
    >>> dequantize_(model)
    >>> type(model.weight).__name__, model.weight.dtype
    ('Parameter', torch.float32)
    """
    if dtype is not None and dtype not in REPORTED_DTYPES:
        raise ValueError(f"dtype must be a floating-point dtype of 16 bits or more, got {dtype!r}")
    weights: list[SRTensor] = []
    for name, parameter in model.named_parameters():
        if isinstance(parameter, SRTensor):
            check_replaceable(name, parameter)
            check_values(name, parameter.stored, width_in(parameter.shape), dtype or parameter.dtype)
            weights.append(parameter)
        elif isinstance(local_of(parameter), SRTensor):
            raise TypeError(f"{name} is sharded; load the model's state_dict into an unconverted one instead")
    for weight in weights:
        grad = weight.grad
        values = converted(weight.stored, width_in(weight.shape), dtype or weight.dtype)
        replace_(weight, nn.Parameter(values, weight.requires_grad))
        weight.grad = None if grad is None else grad.to(weight.dtype)
    for module in model.modules():
        detach_hooks(module)
