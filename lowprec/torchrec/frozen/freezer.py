"""What ``freeze`` does with torchrec's collections, and with sharded models."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import pooling_type_to_str

from lowprec.serving.freezer import Freezer, name_of
from lowprec.serving.live_rows import TableRows, is_zch
from lowprec.serving.spread_rows import sharded_contents
from lowprec.torchrec.collections import guards
from lowprec.torchrec.collections.features import Schema
from lowprec.torchrec.collections.zch_collections import schema_of, tables_of
from lowprec.torchrec.frozen.collections import (
    FrozenCollection,
    FrozenEmbeddingBagCollection,
    FrozenEmbeddingCollection,
)
from lowprec.torchrec.managed_collision.module import ZCHManagedCollisionModule
from lowprec.torchrec.sharding.base_shard import PlacedShard
from lowprec.torchrec.sharding.sharded_modules import ReplicatedTable, ShardedCollection, ShardedTable
from lowprec.torchrec.stock_sharders import is_ours

_T = TypeVar("_T")


class TorchrecFreezer(Freezer):
    """Also freezes collections, and gathers sharded tables from all ranks."""

    def connect(self, frozen: nn.Module) -> None:
        super().connect(frozen)
        for module in frozen.modules():
            if isinstance(module, FrozenCollection):
                module.regroup()

    def unwrapped(self, module: nn.Module) -> nn.Module | None:
        return module.module if isinstance(module, DistributedModelParallel) else super().unwrapped(module)

    def replacement(self, prefix: str, module: nn.Module, group: str) -> nn.Module | None:
        name, kind = name_of(prefix), type(module).__name__
        if isinstance(module, (ShardedTable, ReplicatedTable)):
            return self.table(prefix, module, module.mode, group)
        if isinstance(module, ShardedCollection):
            return self._collection(prefix, module, module._schema)
        if isinstance(module, (ShardedModule, PlacedShard)):
            raise TypeError(
                f"{name} is a {kind}, which freeze cannot gather; save the model with lowprec.save, "
                "and call freeze(unsharded_model, checkpoint=folder)"
            )
        if isinstance(module, ZCHManagedCollisionModule):
            raise TypeError(f"{name} is a {kind}, which cannot be frozen; use a ZCH collection")
        if not isinstance(module, (EmbeddingBagCollection, EmbeddingCollection)) or not is_ours(module):
            return super().replacement(prefix, module, group)
        tables = tables_of(module).values()
        if any(map(is_zch, tables)):
            guards.check_not_subclassed(prefix.rstrip("."), module)
        elif type(module) not in guards.COLLECTIONS or not all(map(_is_ordinary, tables)):
            return None  # its own code must run, and will call the frozen tables
        return self._collection(prefix, module, schema_of(module))

    def read(self, prefix: str, table: Any, build: Callable[[TableRows], _T]) -> _T:
        if isinstance(table, PlacedShard) and not self.checkpoint:
            return build(sharded_contents(table))
        return super().read(prefix, table, build)

    def _collection(self, prefix: str, collection: nn.Module, schema: Schema) -> nn.Module:
        prefix += "embedding_bags." if schema.is_pooled else "embeddings."
        live, frozen = tables_of(collection), {}
        for config in sorted(schema.configs, key=lambda config: config.name):
            table, mode = live[config.name], pooling_type_to_str(config.pooling) if schema.is_pooled else None
            mode = table.mode if isinstance(table, nn.EmbeddingBag) else mode
            frozen[config.name] = self.table(f"{prefix}{config.name}.", table, mode, prefix)
        frozen = {config.name: frozen[config.name] for config in schema.configs}
        if schema.is_pooled:
            return FrozenEmbeddingBagCollection(schema.configs, frozen, schema.is_weighted)
        return FrozenEmbeddingCollection(schema.configs, frozen, schema.need_indices)


def _is_ordinary(table: nn.Module) -> bool:
    return type(table) in (nn.Embedding, nn.EmbeddingBag) and guards.runs_only_stock_code(table)
