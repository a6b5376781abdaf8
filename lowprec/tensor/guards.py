"""Keeping the parts of torch that see only an ``SRTensor``'s outside from misreading it."""

from torch import Tensor

from lowprec.compat.compiler import never_compile_alone
from lowprec.compat.distributed import refuse_fsdp1
from lowprec.compat.hooks import once
from lowprec.compat.tensors import guard_data_assignment
from lowprec.tensor.handlers import overrides
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use

_NEVER_MAPPED = 1 << 55


@overrides(Tensor.data_ptr)
def _identify(tensor: SRTensor) -> int:
    """Return a number that tells ties apart, but faults if a foreign kernel takes it for fp32 memory."""
    address = tensor.stored.data_ptr()
    return address and address | _NEVER_MAPPED


@on_first_use
def _install(_: Settings) -> None:
    once(guard_data_assignment, _would_have_no_memory)
    once(refuse_fsdp1, SRTensor)
    own = vars(SRTensor)
    entries = own["__torch_function__"].__func__, own["__torch_dispatch__"].__func__
    once(never_compile_alone, *entries, own["data"].fget, own["data"].fset)


def _would_have_no_memory(target: Tensor, source: Tensor) -> bool:
    """Return whether this is ``plain.data = sr_tensor``."""
    return isinstance(source, SRTensor) and not isinstance(target, SRTensor)
