"""Which weights are shards of a table. Each is an ordinary parameter, which torch takes to be replicated."""

from collections.abc import Iterable
from typing import Protocol
from weakref import WeakSet

from torch import Tensor, nn

from lowprec.distributed.ranks import Ranks


class Shard(Protocol):
    """One rank's part of a table that is spread over several."""

    weight: nn.Parameter
    _ranks: Ranks

    @property
    def _is_holder(self) -> bool:
        """Whether this rank has any of the table's rows."""


SHARDS: "WeakSet[Shard]" = WeakSet()


def shards_among(weights: Iterable[Tensor]) -> list[Shard]:
    """Return the shard of each weight that is one's."""
    shards = {id(shard.weight): shard for shard in SHARDS}
    return [shards[id(weight)] for weight in weights if id(weight) in shards]
