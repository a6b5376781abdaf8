"""What a pickle or a deep copy of an ``SRTensor`` holds."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.tensor.noise import for_copy

OWN_ATTRIBUTES = ("stored", "_stream", "_settings")
_RETIRED = ("lowprec.unwritten_copy", "is_optimizer_state")  # attributes in pickles from release 0.2


def parts_of(tensor: Any) -> tuple[Any, ...]:
    """Return what a pickle holds: the arguments of ``subclass._rebuild``."""
    attributes = foreign_attributes(vars(tensor))
    return tensor.stored, tensor._stream, tuple(tensor._settings), tensor.requires_grad, attributes


def checked_stream(stream: Tensor) -> Tensor:
    """Return a saved stream on the CPU. ``torch.load(map_location=...)`` moves it with the values."""
    if stream.shape != (4,) or stream.dtype != torch.int64:
        raise ValueError(f"a saved SRTensor has a malformed noise stream: {stream!r}")
    return stream.cpu().contiguous()


def restore_(tensor: Any, requires_grad: bool, attributes: dict[str, Any]) -> None:
    """Give a tensor that was made of a pickle's first three parts the other two."""
    vars(tensor).update({name: value for name, value in attributes.items() if name not in _RETIRED})
    tensor.requires_grad_(requires_grad)


def deep_copy(tensor: Any, memo: dict[int, Any], wrap: Callable[..., Any]) -> Any:
    """Return a deep copy, made by ``wrap``. Tensors that shared a stream still do."""
    stream = tensor._stream
    if id(stream) not in memo:
        memo[id(stream)] = for_copy(stream)
    new = wrap(copy.deepcopy(tensor.stored, memo), memo[id(stream)], tensor._settings)
    vars(new).update(copy.deepcopy(foreign_attributes(vars(tensor)), memo))
    new.requires_grad_(tensor.requires_grad)
    return new


def foreign_attributes(attributes: dict[str, Any]) -> dict[str, Any]:
    """Return those of a tensor's attributes that others have set on it."""
    return {name: value for name, value in attributes.items() if name not in OWN_ATTRIBUTES}
