"""Sharding a weighted managed-collision collection, whose per-sample weights torchrec's sharder drops."""

from typing import Any

import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import (
    ManagedCollisionEmbeddingBagCollectionSharder,
    ShardedManagedCollisionEmbeddingBagCollection,
)
from torchrec.distributed.mc_modules import ManagedCollisionCollectionSharder
from torchrec.distributed.types import ShardingEnv
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection

from lowprec.integrations.torchrec import fused_params_of, sharding_under_way
from lowprec.integrations.torchrec_collections import collision_modules, collision_parts
from lowprec.torchrec.managed_collision.tables import USE_ZCH_COLLECTION


class CollisionBagSharder(ManagedCollisionEmbeddingBagCollectionSharder):
    """torchrec's sharder for a ``ManagedCollisionEmbeddingBagCollection``, but one that keeps weights."""

    def shard(
        self,
        module: ManagedCollisionEmbeddingBagCollection,
        params: dict[str, Any],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedManagedCollisionEmbeddingBagCollection:
        listed = (each for each in sharding_under_way().sharders if each.module_type is self.module_type)
        bags = EmbeddingBagCollectionSharder(next(filter(None, map(fused_params_of, (self, *listed))), None))
        if not collision_parts(module).tables.is_weighted():
            stock = ManagedCollisionEmbeddingBagCollectionSharder(bags)
            return stock.shard(module, params, env, device, module_fqn)
        return ShardedWeightedBags(module, params, bags, env, device or torch.device("cuda"))


class ShardedWeightedBags(ShardedManagedCollisionEmbeddingBagCollection):
    """Preprocesses the ids itself, since that is the step in which torchrec loses their weights."""

    def __init__(
        self,
        module: ManagedCollisionEmbeddingBagCollection,
        params: dict[str, Any],
        bags: EmbeddingBagCollectionSharder,
        env: ShardingEnv,
        device: torch.device,
    ) -> None:
        super().__init__(module, params, bags, ManagedCollisionCollectionSharder(), env, device)
        maps, configs = collision_parts(self).maps, collision_parts(module).maps.embedding_configs()
        tables = {feature: config.name for config in configs for feature in config.feature_names}
        self._table_to_preprocess = tables if maps.need_preprocess else {}
        maps.need_preprocess = False

    def input_dist(self, ctx: Any, features: KeyedJaggedTensor) -> Any:
        weights = features.weights()
        if weights.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                "these per-sample weights require a gradient, but a sharded managed-collision collection "
                f"sends them none; detach them, or {USE_ZCH_COLLECTION}"
            )
        maps, values = collision_modules(collision_parts(self).maps), []
        for name, feature in features.to_dict().items():
            if (table := self._table_to_preprocess.get(name)) is not None:
                feature = maps[table].preprocess({table: feature})[table]
            values.append(feature.values())
        preprocessed = KeyedJaggedTensor(
            features.keys(),
            torch.cat(values),
            weights,
            features.lengths(),
            stride_per_key_per_rank=features.stride_per_key_per_rank() or None,
            inverse_indices=features.inverse_indices_or_none(),
        )
        return super().input_dist(ctx, preprocessed)
