"""``SRTensor`` as the local tensor of a ``DTensor``.

Every rank keeps the same stream, and a shard's noise differs only by where it starts. So replicas
agree, shards are independent, and row shards round exactly as the whole table would.
"""

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor

_API = "torch.distributed.tensor._api"  # never imported here: it is slow to load, and few need it


def local_of(value: Any) -> Any:
    """Return this rank's part of a ``DTensor``, and anything else as it is."""
    dtensor = getattr(sys.modules.get(_API), "DTensor", ())
    return value._local_tensor if isinstance(value, dtensor) else value


def with_local(like: Any, local: Tensor) -> Tensor:
    """Return ``local``, distributed as ``like`` is. It has an entry for each element, or for each row."""
    if local_of(like) is like:
        return local
    meta = like._spec.tensor_meta._replace(dtype=local.dtype)
    if local.dim() < like.dim():
        meta = meta._replace(shape=like.shape[:1], stride=(1,))
    return type(like)(local, like._spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def watch_dtensors() -> None:
    """Have each new ``DTensor`` tell a local ``SRTensor`` where it starts.

    Nothing public says that a tensor has become a shard. Every way to make one first takes a view
    of the tensor, so views call this.
    """
    if dtensor := getattr(sys.modules.get(_API), "DTensor", None):
        _watch(dtensor)


@functools.cache
def _watch(dtensor: Any) -> None:
    from lowprec.tensor.subclass import SRTensor

    initialise = dtensor.__init__
    own_key: Any = getattr(dtensor, "_stable_hash_for_caching", None)  # torch 2.11 has none

    @torch._disable_dynamo
    @functools.wraps(initialise)
    def place(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        local = self._local_tensor
        if isinstance(local, SRTensor) and type(local.stored) is Tensor:  # a traced one is placed already
            local._settings = local._settings._replace(origin=origin_of(self))

    def cache_key(self: Any) -> str:
        # torch's key leaves the local tensor out, so ranks would share graphs compiled for one origin.
        local = self._local_tensor
        return own_key(self) + (local._stable_hash_for_caching() if isinstance(local, SRTensor) else "")

    dtensor.__init__ = place
    if own_key is not None:
        dtensor._stable_hash_for_caching = cache_key


def origin_of(dtensor: Any) -> int:
    """Count the elements of all the shards that come before this rank's, in row-major order."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    whole = dtensor.shape
    own, offsets = compute_local_shape_and_global_offset(whole, dtensor.device_mesh, dtensor.placements)
    return sum(math.prod(own[:i]) * offset * math.prod(whole[i + 1 :]) for i, offset in enumerate(offsets))
