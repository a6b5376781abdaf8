"""Ops that make a new tensor in the image of an ``SRTensor``, and so decide what stays 16-bit."""

from typing import Any

import torch
from torch import Tensor

from lowprec.compat.aten import PIN_MEMORY, TO_COPY
from lowprec.kernels.memory import use_huge_pages
from lowprec.tensor.optimizer_state import keeps_16_bit_state, new_state
from lowprec.tensor.subclass import SRTensor, implements, wrap

aten = torch.ops.aten


@implements(aten.clone.default, PIN_MEMORY)
def _clone(func: Any, tensor: SRTensor, *args: Any, **kwargs: Any) -> SRTensor:
    # The original's stream is left alone, so that a snapshot on one replica cannot split them.
    return wrap(func(tensor.stored, *args, **kwargs), tensor._stream.clone(), tensor._settings)


@implements(TO_COPY)
def _to(func: Any, tensor: SRTensor, dtype: torch.dtype | None = None, **kwargs: Any) -> Tensor:
    """A move keeps the subclass. A cast gives a plain tensor."""
    dtype = dtype or tensor.dtype
    if dtype != tensor.dtype:
        return func(tensor.stored, dtype=dtype, **kwargs)
    return wrap(func(tensor.stored, **kwargs), tensor._stream.clone(), tensor._settings)


@implements(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def _filled_like(
    func: Any, tensor: SRTensor, *value: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    """This is how optimizers make their state."""
    if dtype is None and keeps_16_bit_state(tensor._settings):
        state = new_state(tensor, torch.empty_like(tensor.stored, dtype=torch.bfloat16, **kwargs))
        return state.fill_(value[0] if value else int(func is aten.ones_like.default))
    return func(tensor.stored, *value, dtype=dtype or tensor.dtype, **kwargs)


@implements(aten.rand_like.default, aten.randn_like.default, aten.new_ones.default, aten.new_full.default)
def _plain_like(
    func: Any, tensor: SRTensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    return func(tensor.stored, *args, dtype=dtype or tensor.dtype, **kwargs)


@implements(
    aten.empty_like.default, aten.new_empty.default, aten.new_zeros.default, aten.new_empty_strided.default
)
def _new_storage(
    func: Any, tensor: SRTensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    """``to_empty`` and FSDP allocate a weight's next home with these, so it must stay 16-bit."""
    if dtype not in (None, tensor.dtype):
        return func(tensor.stored, *args, dtype=dtype, **kwargs)
    stored = use_huge_pages(func(tensor.stored, *args, **kwargs))
    return wrap(stored, tensor._stream.clone(), tensor._settings)
