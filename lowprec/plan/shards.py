"""What each rank holds of a split tensor, as DTensor lays it out on the meta device."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh


class Shard(NamedTuple):
    """The part of a table on one rank."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]


def split(shape: tuple[int, ...], dim: int, ranks: int) -> list[Shard]:
    """Return each rank's shard of a tensor that is split along ``dim``."""

    # Shards never grow with the rank, so all between two equal ones are the same.
    def between(first: int, last: int) -> list[Shard]:
        shard = _local(shape, dim, ranks, first)
        if shard == _local(shape, dim, ranks, last):
            return [shard] * (last - first + 1)
        middle = (first + last) // 2
        return between(first, middle) + between(middle + 1, last)

    return between(0, ranks - 1)


@lru_cache(maxsize=1024)
def _local(shape: tuple[int, ...], dim: int, ranks: int, rank: int) -> Shard:
    # A mesh with no back end needs no process group, and leaves the caller's own alone.
    with torch.device("cpu"):
        mesh = DeviceMesh("meta", torch.arange(ranks), _init_backend=False, _rank=rank)
    local = dtensor.empty(shape, device_mesh=mesh, placements=[dtensor.Shard(dim)]).to_local()
    return Shard(tuple(local.shape), local.stride())
