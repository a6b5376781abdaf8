"""``SRTensor`` as the local tensor of a ``DTensor``.

Every rank keeps the same stream, and a shard's noise differs only by where it starts. So replicas
agree, shards are independent, and row shards round exactly as the whole table would.
"""

import sys
from typing import NoReturn

from torch import Tensor

from lowprec.integrations.compiler import stop_caching_traced_graphs
from lowprec.integrations.dtensor import DTENSOR_PACKAGE, local_of, origin_of, watch_new_dtensors
from lowprec.integrations.patching import once
from lowprec.tensor.subclass import SRTensor


def watch_dtensors() -> None:
    """Have each new ``DTensor`` tell a local ``SRTensor`` where it starts.

    Nothing public says that a tensor has become a shard. Every way to make one first takes a view
    of the tensor, so views call this.
    """
    if dtensor := getattr(sys.modules.get(DTENSOR_PACKAGE), "DTensor", None):
        once(watch_new_dtensors, dtensor, _place)


def refuse_sharding(packed: SRTensor, note: str = "") -> NoReturn:
    """Raise, since torch would widen packed rows, or cut their values apart from their scale."""
    raise NotImplementedError(
        f"FSDP and DTensor cannot shard a weight stored as {packed.storage_dtype}; "
        "use DistributedDataParallel or lowprec.torchrec.shard, or store it as torch.bfloat16" + note
    )


def _place(dtensor: Tensor) -> None:
    if not isinstance(local := local_of(dtensor), SRTensor):
        return
    if local._settings.packing is not None:
        refuse_sharding(local)
    if type(local.stored) is Tensor:
        local._settings = local._settings._replace(origin=origin_of(dtensor))
    else:  # That cache's key leaves the local tensor out, so ranks would share graphs traced for one origin.
        stop_caching_traced_graphs()
