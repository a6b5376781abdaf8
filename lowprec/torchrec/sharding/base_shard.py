"""What every rank's share of a table has.

A shard's state dict has the keys and shapes of the whole table's, with a ``ShardedTensor`` for all
that is kept by row. So ``torch.distributed.checkpoint`` can read it on any number of ranks.
"""

import torch
from torch import Tensor

from lowprec.distributed import shards
from lowprec.integrations.torchrec_shards import ShardedTensor
from lowprec.torchrec.sharding.ownership import ShardLayout


class PlacedShard(shards.Shard):
    """A shard whose rows are placed by a ``ShardLayout``."""

    _layout: ShardLayout


def outline_of(saved: Tensor) -> Tensor:
    """Return a tensor with no memory that has the whole shape and the dtype of a state dict's."""
    return torch.empty(shape_of(saved), dtype=saved.dtype, device="meta")


def shape_of(saved: Tensor) -> tuple[int, ...]:
    """Return the whole shape of a state dict's tensor. A ``ShardedTensor``'s own ``size`` warns."""
    return tuple(saved.metadata().size if isinstance(saved, ShardedTensor) else saved.shape)
