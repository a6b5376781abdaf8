"""Collectives on an ``SRTensor``, and keeping the noise of DDP's replicas the same."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from lowprec.compat.distributed import replicated_parameters
from lowprec.compat.hooks import once
from lowprec.compat.tensors import tree_leaves, tree_map_only
from lowprec.tensor.handlers import implements
from lowprec.tensor.reads import read
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, values_of


@implements("collective")
def _collective(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Send the reported dtype, since the other ranks may hold plain tensors, and write back.

    These ops write to their first argument without saying so in their schemas.
    """
    writes = func.overloadpacket.__name__.endswith("_")
    if not (writes and any(isinstance(tensor, SRTensor) for tensor in tree_leaves(args[0]))):
        return read(func, *args, **kwargs)
    if func.namespace != "c10d" or "recv" in func.__name__:
        # Writing back means waiting, and a rank that waits to receive may never get to send.
        raise NotImplementedError(f"{func} cannot write to an SRTensor; use a plain tensor, then copy_ it")
    wide = tree_map_only(SRTensor, values_of, args[0])
    result = read(func, wide, *args[1:], **kwargs)
    work = result[-1] if isinstance(result, tuple) else result
    if work := dist.Work.unbox(work):
        work.wait()
    for target, values in zip(tree_leaves(args[0]), tree_leaves(wide), strict=True):
        if isinstance(target, SRTensor) and values is not target.stored:
            target.copy_(values)
    return (args[0], result[-1]) if isinstance(result, tuple) else result


def _share_streams(ddp: nn.Module, name: str, _: Any) -> None:
    """Give every replica the streams of the first, as DDP is about to give it the weights."""
    if not isinstance(ddp, DistributedDataParallel) or name != "module":
        return
    weights = [p for p in replicated_parameters(ddp) if isinstance(p, SRTensor)]
    streams = [weight._stream for weight in weights]
    if streams:
        first = [[stream.tolist() for stream in streams]]
        dist.broadcast_object_list(first, group=ddp.process_group, device=weights[0].device, group_src=0)
        # If the ranks hold different models, DDP goes on to say so.
        for stream, values in zip(streams, first[0], strict=False):
            stream.numpy()[:] = values
        _share_packed_rows([w.stored for w in weights if w._settings.packing], ddp.process_group)


def _share_packed_rows(tables: list[Tensor], group: Any) -> None:
    """DDP sends values, which a replica would encode to other bits unless it has these already."""
    if tables:
        shapes: list[Any] = [None] * group.size()
        dist.all_gather_object(shapes, [table.shape for table in tables], group=group)
        for table in tables if shapes.count(shapes[0]) == len(shapes) else ():
            dist.broadcast(table, group=group, group_src=0)


@on_first_use
def _install(_: Settings) -> None:
    once(register_module_module_registration_hook, _share_streams)
