"""Collectives on an ``SRTensor``."""

from typing import Any

import torch.distributed as dist

from lowprec.distributed.ddp_tables import watch_ddp
from lowprec.integrations.aten import Op, map_tensors, tensors_in
from lowprec.tensor.handlers import implements
from lowprec.tensor.reads import read
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, values_of


@implements("collective")
def _collective(func: Op, *args: Any, **kwargs: Any) -> Any:
    """Send the reported dtype, since the other ranks may hold plain tensors, and write back.

    These ops write to their first argument without saying so in their schemas.
    """
    writes = func.overloadpacket.__name__.endswith("_")
    if not (writes and any(isinstance(tensor, SRTensor) for tensor in tensors_in(args[0]))):
        return read(func, *args, **kwargs)
    if func.namespace != "c10d" or "recv" in func.__name__:
        # Writing back means waiting, and a rank that waits to receive may never get to send.
        raise NotImplementedError(f"{func} cannot write to an SRTensor; use a plain tensor, then copy_ it")
    wide = map_tensors(SRTensor, values_of, args[0])
    result = read(func, wide, *args[1:], **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    if work := dist.Work.unbox(work):
        work.wait()
    for target, values in zip(tensors_in(args[0]), tensors_in(wide), strict=True):
        if isinstance(target, SRTensor) and values is not target.stored:
            target.copy_(values)
    return (args[0], result[-1]) if isinstance(result, tuple) else result


@on_first_use
def _install(_: Settings) -> None:
    watch_ddp()
