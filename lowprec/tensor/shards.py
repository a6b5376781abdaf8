"""``SRTensor`` as the local tensor of a ``DTensor``.

Every rank keeps the same stream, and a shard's noise differs only by where it starts. So replicas
agree, shards are independent, and row shards round exactly as the whole table would.
"""

import sys
from typing import Any, NoReturn

from torch import Tensor

from lowprec.compat.distributed import DTENSOR_PACKAGE, local_of, origin_of, watch_new_dtensors
from lowprec.compat.hooks import once
from lowprec.tensor.cache_keys import cache_key
from lowprec.tensor.subclass import SRTensor


def watch_dtensors() -> None:
    """Have each new ``DTensor`` tell a local ``SRTensor`` where it starts.

    Nothing public says that a tensor has become a shard. Every way to make one first takes a view
    of the tensor, so views call this.
    """
    if dtensor := getattr(sys.modules.get(DTENSOR_PACKAGE), "DTensor", None):
        once(watch_new_dtensors, dtensor, _place, _local_key)


def refuse_sharding(packed: SRTensor, note: str = "") -> NoReturn:
    """Raise, since torch would widen packed rows, or cut their values apart from their scale."""
    raise NotImplementedError(
        f"FSDP and DTensor cannot shard a weight stored as {packed.storage_dtype}; "
        "use DistributedDataParallel or lowprec.torchrec.shard, or store it as torch.bfloat16" + note
    )


def _place(dtensor: Any) -> None:
    local = local_of(dtensor)
    if isinstance(local, SRTensor) and local._settings.packing is not None:
        refuse_sharding(local)
    if isinstance(local, SRTensor) and type(local.stored) is Tensor:  # a traced one is placed already
        local._settings = local._settings._replace(origin=origin_of(dtensor))


def _local_key(local: Tensor) -> str:
    # torch's key leaves the local tensor out, so ranks would share graphs compiled for one origin.
    return cache_key(local) if isinstance(local, SRTensor) else ""
