"""What every rank's share of a table has.

A shard's state dict has the keys and shapes of the whole table's, with a ``ShardedTensor`` for all
that is kept by row. So ``torch.distributed.checkpoint`` can read it on any number of ranks.
"""

import torch
from torch import Tensor, nn

from lowprec.compat.torchrec_shards import ShardedTensor
from lowprec.distributed.ranks import Ranks
from lowprec.kernels.streams import TABLE
from lowprec.torchrec.ownership import Layout


class Shard(nn.Module):
    """What both kinds of shard have. A rank that holds none of a table has one too, with no ids."""

    weight: nn.Parameter
    _layout: Layout
    _ranks: Ranks

    @property
    def _is_holder(self) -> bool:
        """Whether this rank has any of the table's rows."""
        return self._ranks.own in self._layout.holders

    @property
    def _number(self) -> int:
        """This shard's place among those of its table."""
        return self._layout.holders.index(self._ranks.own) if self._is_holder else 0

    def _own_stream(self, stream: Tensor) -> Tensor:
        """Return this shard's noise stream, given the first shard's. No two shards round alike."""
        stream = stream.clone()
        stream[TABLE] += self._number << 32
        return stream


def outline_of(saved: Tensor) -> Tensor:
    """Return a tensor with no memory that has the whole shape and the dtype of a state dict's."""
    return torch.empty(shape_of(saved), dtype=saved.dtype, device="meta")


def shape_of(saved: Tensor) -> tuple[int, ...]:
    """Return the whole shape of a state dict's tensor. A ``ShardedTensor``'s own ``size`` warns."""
    return tuple(saved.metadata().size if isinstance(saved, ShardedTensor) else saved.shape)
