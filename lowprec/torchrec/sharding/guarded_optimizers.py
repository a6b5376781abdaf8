"""Telling torch's and torchrec's training tools that a shard differs by rank."""

from functools import partial

from torch.optim import Optimizer

from lowprec.distributed import rank_local, whole_model
from lowprec.distributed.shards import Shard, shards_among
from lowprec.integrations.optimizer_hooks import weights_of
from lowprec.integrations.patching import once
from lowprec.integrations.torchrec_optimizers import Norm, replace_norm, rewrite_keyed_state


def watch_shard(shard: Shard) -> None:
    """Have clipping, loss scaling, DDP and optimizers' state dicts allow for ``shard``."""
    once(replace_norm, _norm_for)
    once(rewrite_keyed_state, rank_local.marked, rank_local.unmarked)
    whole_model.watch_shard(shard)


def _norm_for(optimizer: Optimizer) -> Norm | None:
    weights = weights_of(optimizer)
    return partial(whole_model.norm_and_gradients, weights) if shards_among(weights) else None
