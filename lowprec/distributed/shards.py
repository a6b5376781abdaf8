"""One rank's share of a table, as saving and clipping see it. ``lowprec.torchrec`` makes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol
from weakref import WeakSet

import numpy as np
from torch import Tensor, nn

from lowprec.distributed.ranks import Ranks
from lowprec.kernels.streams import TABLE


class ShardLayout(Protocol):
    """Which ranks hold a table."""

    @property
    def rows(self) -> int:
        """The capacity of the whole table."""

    @property
    def holders(self) -> Sequence[int]:
        """The ranks that have any of its rows."""

    def owners(self, ids: Tensor) -> np.ndarray:
        """Return the rank that owns each id."""


class Shard(nn.Module):
    """What both kinds of shard have. A rank that holds none of a table has one too, with no ids."""

    weight: nn.Parameter
    sparse: bool
    _layout: ShardLayout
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


class IdShard(Shard):
    """A shard of a ZCH table. It holds the ids that hash to its rank, so their number varies."""

    def _fits(self, rows: np.ndarray) -> bool:
        """Return whether the shards may use this many rows each."""
        raise NotImplementedError

    def _check_room(self, needed: np.ndarray, name: str) -> None:
        """Raise unless the shards may use this many rows each."""
        raise NotImplementedError

    def _take(self, replace: Callable[[], None]) -> None:
        """Have ``replace`` replace this shard's contents. Every rank calls this."""
        raise NotImplementedError


SHARDS: "WeakSet[Shard]" = WeakSet()


def shards_among(weights: Iterable[Tensor]) -> list[Shard]:
    """Return the shard of each weight that is one's."""
    shards = {id(shard.weight): shard for shard in SHARDS}
    return [shards[id(weight)] for weight in weights if id(weight) in shards]
