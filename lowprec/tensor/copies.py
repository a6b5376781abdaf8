"""Ops that make a new tensor in the image of an ``SRTensor``, and so decide what stays 16-bit.

torch builds some reads, such as dropout, in a tensor that it makes with these ops. So only a call that
asks for a new tensor gets an ``SRTensor``. Inside any other call, and in a backward pass, it is plain.
"""

from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import PIN_MEMORY, TO_COPY, Op
from lowprec.integrations.autograd import backward_pass_id
from lowprec.kernels.memory import use_huge_pages
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tensor.bf16_state import keeps_16_bit_state, new_state
from lowprec.tensor.handlers import CALL, implements
from lowprec.tensor.noise import for_copy
from lowprec.tensor.subclass import SRTensor, wrap

aten = torch.ops.aten

_ASKS_FOR_A_TENSOR = {
    *(torch.clone, Tensor.clone, Tensor.contiguous, Tensor.pin_memory, Tensor.module_load),
    *(Tensor.to, Tensor.type_as, Tensor.cpu, Tensor.cuda, Tensor.xpu),
    *(torch.zeros_like, torch.ones_like, torch.full_like),
    *(torch.empty_like, Tensor.new_empty, Tensor.new_zeros, Tensor.new_empty_strided),
}


def is_scratch(if_unknown: bool = False) -> bool:
    """Return whether the tensor being made is for torch's own use within an op.

    That is not known for an op that comes through a ``DTensor`` or the compiler.
    """
    function = CALL.function
    if CALL.is_move or function in _ASKS_FOR_A_TENSOR:
        return False
    is_known = function is not None and not hasattr(function, "overloadpacket")
    return is_known or backward_pass_id() != -1 or if_unknown


def _stream_for(tensor: SRTensor) -> Tensor:
    """Return the stream for a new tensor that is made from ``tensor``."""
    return tensor._stream if CALL.is_move else for_copy(tensor._stream)


@implements(aten.clone.default, PIN_MEMORY)
def _clone(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Any:
    if is_scratch():
        return NotImplemented
    return wrap(func(tensor.stored, *args, **kwargs), _stream_for(tensor), tensor._settings)


@implements(TO_COPY)
def _to(func: Op, tensor: SRTensor, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
    """A move keeps the subclass. A cast gives a plain tensor."""
    if dtype not in (None, tensor.dtype):
        return func(tensor.stored, dtype=dtype, **kwargs)
    return _clone(func, tensor, **kwargs)


@implements(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default)
def _filled_like(
    func: Op, tensor: SRTensor, *value: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    """This is how optimizers make their state."""
    if torch.device(kwargs.get("device") or tensor.device).type == "cpu" and type(tensor.stored) is Tensor:
        is_narrow = dtype is None and keeps_16_bit_state(tensor._settings)
        nbytes = tensor.numel() * (2 if is_narrow else (dtype or tensor.dtype).itemsize)
        check_fits(nbytes, "a tensor of the table's shape, such as an optimizer's state,", USE_SPARSE_STEP)
    if dtype is None and keeps_16_bit_state(tensor._settings) and not is_scratch():
        state = new_state(tensor, torch.empty_like(tensor.stored, dtype=torch.bfloat16, **kwargs))
        return state.fill_(value[0] if value else int(func is aten.ones_like.default))
    return func(tensor.stored, *value, dtype=dtype or tensor.dtype, **kwargs)


@implements(aten.rand_like.default, aten.randn_like.default, aten.new_ones.default, aten.new_full.default)
def _plain_like(
    func: Op, tensor: SRTensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    return func(tensor.stored, *args, dtype=dtype or tensor.dtype, **kwargs)


@implements(
    aten.empty_like.default, aten.new_empty.default, aten.new_zeros.default, aten.new_empty_strided.default
)
def _new_storage(
    func: Op, tensor: SRTensor, *args: Any, dtype: torch.dtype | None = None, **kwargs: Any
) -> Tensor:
    """``to_empty`` and FSDP allocate a weight's next home with these, so it must stay 16-bit."""
    if dtype not in (None, tensor.dtype) or is_scratch(if_unknown=True):
        return func(tensor.stored, *args, dtype=dtype or tensor.dtype, **kwargs)
    stored = use_huge_pages(func(tensor.stored, *args, **kwargs))
    return wrap(stored, _stream_for(tensor), tensor._settings)
