"""The modules that take the place of collections and ZCH tables under ``DistributedModelParallel``."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

from lowprec.distributed.ranks import Ranks
from lowprec.integrations.module_internals import has_own_calls
from lowprec.kernels.descriptors import Batch
from lowprec.modules.embedding import ZCHEmbeddingBag
from lowprec.modules.zch_module import TableModule
from lowprec.tables.checks import check_not_exported
from lowprec.tables.lookups.bags import as_bags, check_ids, lone_batch
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.collections.features import Member
from lowprec.torchrec.collections.fused_params import Choice
from lowprec.torchrec.collections.in_backward import for_shards
from lowprec.torchrec.collections.zch_collections import schema_of, tables_of
from lowprec.torchrec.sharding.base_shard import PlacedShard
from lowprec.torchrec.sharding.data_parallel import MixedContext, MixedExchange, materialize
from lowprec.torchrec.sharding.dense_shard import DenseShard
from lowprec.torchrec.sharding.sharded_lookup import Context, Exchange
from lowprec.torchrec.sharding.zch_shard import ZCHShard
from lowprec.zch import TTL


class _Sharded(ShardedModule, FusedOptimizerModule):
    _exchange: Exchange
    _unsharded_type: type[nn.Module]

    def _connect(self, tables: dict[str, Any], ranks: Ranks, is_weighted: bool) -> None:
        kind = Exchange if all(isinstance(table, PlacedShard) for table in tables.values()) else MixedExchange
        self._exchange, self._ranks = kind(tables, ranks, is_weighted), ranks
        shards = [table for table in tables.values() if isinstance(table, PlacedShard) and ranks.size > 1]
        self._as_built = [(shard, shard.weight) for shard in shards[:1]]  # FSDP would replace them all

    def _step_in_backward(self, choices: Mapping[str, Choice]) -> None:
        """Give the tables that are named these optimizers."""
        keys = {id(weight): key for key, weight in self.named_parameters()}
        by_key = {keys[id(table.weight)]: name or "weight" for name, table in self._exchange.tables.items()}
        own = {key: choices[name] for key, name in by_key.items() if name in choices}
        self._fused = CombinedOptimizer(for_shards(dict(self.named_parameters()), own))

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        """The optimizers that step in the backward pass."""
        return self._fused

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._unsharded_type

    def create_context(self) -> Context:
        return MixedContext()

    def compute(self, ctx: Context, dist_input: Any) -> Any:
        return self._exchange.answer(ctx, dist_input)

    def output_dist(self, ctx: Context, output: Any) -> Any:
        return self._exchange.reply(ctx, output)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        check_not_exported()
        return self._exchanged(*args, **kwargs)

    @torch.compiler.disable
    def _exchanged(self, *args: Any, **kwargs: Any) -> Any:
        for shard, weight in self._as_built:
            if shard.weight is not weight:
                raise RuntimeError(
                    "a sharded table's weight has been replaced, as FSDP does, which mixes the rows of "
                    "different ranks. Have FSDP ignore the sharded modules, or use lowprec.torchrec.shard "
                    "alone."
                )
        return super().forward(*args, **kwargs)


class ShardedCollection(_Sharded):
    """A collection of either kind. Like torchrec's, it returns an awaitable that acts as the result.

    A table with no ``holders`` is kept whole on every rank.
    """

    def __init__(self, collection: Any, holders: Mapping[str, Sequence[int] | None], ranks: Ranks) -> None:
        super().__init__()
        self._schema = schema = schema_of(collection)
        self._unsharded_type, tables, shards = type(collection), tables_of(collection), {}
        with ranks.together():
            for name, table in tables.items():
                kind, own = ZCHShard if isinstance(table, TableModule) else DenseShard, holders[name]
                shards[name] = table if own is None else kind(table, own, ranks)
        for config in schema.configs:
            shard: Any = shards[config.name]
            if holders[config.name] is not None:
                shard._take_over(tables[config.name], *([config] if isinstance(shard, DenseShard) else []))
            else:
                materialize(shard, config, ranks)
        self.add_module("embedding_bags" if schema.is_pooled else "embeddings", nn.ModuleDict(shards))
        self._connect(shards, ranks, schema.is_weighted)
        self.training = collection.training

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor, *, insert: bool = True) -> Any:
        schema, ctx.insert = self._schema, bool(insert)

        def read() -> tuple[Batch, bool, Any]:
            for name, table in self._exchange.tables.items():
                if has_own_calls(table):
                    raise RuntimeError(
                        f"table {name!r} has a hook, but a sharded collection does not call its tables; "
                        "register the hook on the collection"
                    )
            given = schema.read(features, next(self.parameters()).device)
            return given.batch, schema.is_pooled and given.inverse is None, partial(schema.output, given)

        return self._exchange.request(ctx, schema.members, read)

    def embedding_bag_configs(self) -> list[BaseEmbeddingConfig]:
        """Return the configs of the whole tables."""
        return self._schema.configs

    embedding_configs = embedding_bag_configs


class _Alone(_Sharded):
    """A ``ZCHEmbedding`` or ``ZCHEmbeddingBag`` outside any collection. It returns a plain tensor."""

    weight: nn.Parameter

    def _stand_for(self, whole: TableModule, ranks: Ranks) -> None:
        self.mode = whole.mode if isinstance(whole, ZCHEmbeddingBag) else None
        self.include_last_offset = getattr(whole, "include_last_offset", False)
        self._unsharded_type = type(whole)
        self._connect({"": self}, ranks, False)

    def input_dist(
        self,
        ctx: Context,
        input: Tensor,
        offsets: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        *,
        feature: str | None = None,
        insert: bool = True,
    ) -> Any:
        eviction, ctx.insert = table_of(self).policies.eviction, bool(insert)
        if isinstance(eviction, TTL) and isinstance(eviction.ttl, Mapping):
            # An owner makes one lookup for all the ranks' ids, so they all get its feature's TTL.
            calls = self._ranks.gather((self.training, feature))
            if any(training for training, _ in calls) and any(other != feature for _, other in calls):
                raise ValueError(
                    f"every rank must pass the same feature=, but they passed {[name for _, name in calls]}; "
                    "make one call for each feature, with no ids on a rank that has none"
                )

        def read() -> tuple[Batch, bool, Any]:
            device, width = self.weight.device, self.weight.shape[1]
            if self.mode is not None:
                bags = as_bags(
                    input,
                    offsets,
                    per_sample_weights,
                    self.mode,
                    self.include_last_offset,
                    device,
                    keep_offsets=True,
                )
                return bags, False, lambda results: results[0]
            if offsets is not None or per_sample_weights is not None:
                raise TypeError(
                    "a ZCHEmbedding takes ids alone; offsets and weights are for a ZCHEmbeddingBag"
                )
            check_ids(input, device)
            return lone_batch(input), False, lambda results: results[0].view(*input.shape, width)

        return self._exchange.request(ctx, [Member("", self.mode, feature)], read)

    def output_dist(self, ctx: Context, output: Any) -> Tensor:
        return super().output_dist(ctx, output).wait()


class ShardedTable(ZCHShard, _Alone):
    """This rank's shard of a table that stands alone."""

    def __init__(self, whole: TableModule, holders: Sequence[int], ranks: Ranks) -> None:
        with ranks.together():
            super().__init__(whole, holders, ranks)
        self._take_over(whole)
        self._stand_for(whole, ranks)


class ReplicatedTable(TableModule, _Alone):
    """This rank's copy of a table that stands alone. It takes over the rows and ids of ``whole``."""

    def __init__(self, whole: TableModule, ranks: Ranks) -> None:
        _Alone.__init__(self)
        materialize(whole, None, ranks)
        self.weight, self.sparse, self._held = whole.weight, whole.sparse, table_of(whole)
        self.train(whole.training)
        self._stand_for(whole, ranks)
