"""Keeping the parts of torch that see only an ``SRTensor``'s outside from misreading it."""

from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from lowprec.tensor.subclass import SRTensor, overrides

_NEVER_MAPPED = 1 << 55


@overrides(Tensor.data_ptr)
def _identify(tensor: SRTensor) -> int:
    """Return a number that tells ties apart, but faults if a foreign kernel takes it for fp32 memory."""
    address = tensor.stored.data_ptr()
    return address and address | _NEVER_MAPPED


def _can_take_data(target: Tensor, source: Tensor) -> bool:
    """Refuse ``plain.data = sr_tensor``, which would leave a plain tensor with no memory behind it."""
    if isinstance(source, SRTensor) and not isinstance(target, SRTensor):
        return False
    with torch._C.DisableTorchFunction():
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(target, source)


def _never_compile_alone(function: Any) -> None:
    """Let Dynamo inline ``function``, but not compile it when eager code between graphs calls it."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


# Only tensor subclasses and dispatch modes have this key, so plain tensors pay nothing.
_LIBRARY = torch.library.Library("aten", "IMPL")
_LIBRARY.impl("_has_compatible_shallow_copy_type", _can_take_data, "PythonTLSSnapshot")

_never_compile_alone(SRTensor.__torch_function__)
_never_compile_alone(SRTensor.__torch_dispatch__)
_never_compile_alone(vars(SRTensor)["data"].fget)
_never_compile_alone(vars(SRTensor)["data"].fset)
