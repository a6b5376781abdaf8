"""Keeping the parts of torch that see only an ``SRTensor``'s outside from misreading it."""

from collections.abc import Sequence
from types import NotImplementedType
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from lowprec.integrations.compiler import never_compile_alone
from lowprec.integrations.dtensor import before_fsdp1_flattens
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import guard_data_assignment
from lowprec.tensor.handlers import overrides
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use

_NEVER_MAPPED = 1 << 55

# The streams of the weights that FSDP1 has inspected, by id. A weight's views share its stream.
_SEEN_BY_FSDP1: "WeakValueDictionary[int, Tensor]" = WeakValueDictionary()


@overrides(Tensor.data_ptr)
def _identify(tensor: SRTensor) -> int:
    """Return a number that tells ties apart, but faults if a foreign kernel takes it for fp32 memory."""
    address = tensor.stored.data_ptr()
    return address and address | _NEVER_MAPPED


@overrides(torch.cat)
def _refuse_flattening(tensors: Sequence[Tensor], *_: object, **__: object) -> NotImplementedType:
    """Raise as FSDP1 joins a table to its fp32 buffer, which it does before it changes the model."""
    for tensor in tensors if _SEEN_BY_FSDP1 else ():
        if isinstance(tensor, SRTensor) and tensor.dim() == 1 and id(tensor._stream) in _SEEN_BY_FSDP1:
            raise RuntimeError(
                "FullyShardedDataParallel (FSDP1) flattens parameters into one buffer, which a lowprec "
                "table cannot share. Use torch.distributed.fsdp.fully_shard (FSDP2) for a converted "
                "table and lowprec.torchrec.shard for a ZCH one, or list it in FSDP's ignored_modules."
            )
    return NotImplemented


def _note_fsdp1(weight: SRTensor) -> None:
    _SEEN_BY_FSDP1[id(weight._stream)] = weight._stream


@on_first_use
def _install(_: Settings) -> None:
    once(guard_data_assignment, _would_have_no_memory)
    once(before_fsdp1_flattens, SRTensor, _note_fsdp1)
    own = vars(SRTensor)
    entries = own["__torch_function__"].__func__, own["__torch_dispatch__"].__func__
    once(never_compile_alone, *entries, own["data"].fget, own["data"].fset)


def _would_have_no_memory(target: Tensor, source: Tensor) -> bool:
    """Return whether this is ``plain.data = sr_tensor``."""
    return isinstance(source, SRTensor) and not isinstance(target, SRTensor)
