"""Keeping torchrec's own sharders, which a program gets by default, away from our tables."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.types import ShardedModule

from lowprec.integrations.patching import once
from lowprec.integrations.torchrec import watch_sharding, watch_stock_shards
from lowprec.modules.zch_module import TableModule
from lowprec.tables.store import zch_table_of
from lowprec.tensor.subclass import SRTensor, on_first_use

_HOW_TO_SHARD = "Use lowprec.torchrec.shard(model), or pass sharders=lowprec.torchrec.get_sharders()."


def guard_stock_sharders() -> None:
    """Have torchrec raise rather than replicate or replace our tables. It waits for the first of them."""
    once(watch_sharding, _refuse_forgotten_sharders)
    once(watch_stock_shards, _refuse_stock_sharder)


def is_ours(module: nn.Module) -> bool:
    """Return whether ``module`` holds a ZCH table or a converted one."""
    return _has_zch(module) or any(isinstance(parameter, SRTensor) for parameter in module.parameters())


def _has_zch(module: nn.Module) -> bool:
    return any(isinstance(child, TableModule) for child in module.modules())


def _refuse_forgotten_sharders(model: nn.Module, sharders: Any, env: Any) -> None:
    """torchrec has no sharder for a ZCH table, and would put the whole of it on every rank."""
    if isinstance(model, ShardedModule) or (env.world_size if env else dist.get_world_size()) == 1:
        return
    if not isinstance(model, (TableModule, EmbeddingBagCollection, EmbeddingCollection)):
        for child in model.children():
            _refuse_forgotten_sharders(child, sharders, env)
        return
    # A list that leaves out a table which stands alone asks for it to be replicated.
    is_meant = sharders is not None and (
        isinstance(model, TableModule) or any(sharder.module_type is type(model) for sharder in sharders)
    )
    if _has_zch(model) and not is_meant:
        raise TypeError(
            f"DistributedModelParallel was given no sharder for this {type(model).__name__}. {_HOW_TO_SHARD}"
        )


def _refuse_stock_sharder(weight: Tensor) -> None:
    if isinstance(weight, SRTensor) or zch_table_of(weight) is not None:
        raise TypeError(
            "torchrec's stock sharder would replace lowprec's tables with its own, and lose their values and "
            f"their rounding. {_HOW_TO_SHARD} To shard a converted nn.EmbeddingBag, put it in a collection."
        )


on_first_use(lambda _: guard_stock_sharders())
