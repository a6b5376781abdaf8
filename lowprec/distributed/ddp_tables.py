"""Which of a model's tables are taken from ``DistributedDataParallel``, and kept as replicas."""

import torch.distributed as dist
from torch import Tensor, nn

from lowprec.distributed import copying
from lowprec.distributed.max_norm import has_max_norm
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.replicas import Replicas
from lowprec.distributed.shards import shards_among
from lowprec.integrations.ddp import Wrapping, patch_constructor
from lowprec.integrations.patching import once


def watch_ddp() -> None:
    """Have each DDP that is built from now on keep lowprec's tables identical, and refuse shards."""
    if dist.is_available():
        once(patch_constructor, _take_tables)


def _take_tables(wrapping: Wrapping) -> Replicas | None:
    _refuse_shards(wrapping)
    ranks, tables = Ranks(wrapping.group, wrapping.device), _tables_of(wrapping)
    if wrapping.obstacle and ranks.size > 1 and any(map(copying.is_whole_zch, tables.values())):
        raise RuntimeError(
            "DistributedDataParallel cannot keep a ZCH table the same on every rank with "
            f"{wrapping.obstacle}; leave that out, or shard the table with lowprec.torchrec.shard"
        )
    tables = {} if wrapping.obstacle else tables
    replicas = Replicas(tables, ranks) if tables else None
    if ranks.size > 1 and not wrapping.is_copy:
        if replicas is not None:
            replicas.copy_from(0)
        _copy_rounded({name: each for name, each in wrapping.parameters.items() if name not in tables}, ranks)
    return replicas


def _tables_of(wrapping: Wrapping) -> dict[str, nn.Module]:
    """Return the ZCH tables and converted embeddings that DDP would sync, by the names of their weights."""
    modules: dict[int, nn.Module] = {}
    for module in wrapping.module.modules():
        # Of modules that share a weight, the one with `max_norm` must stand for all.
        if _is_table(module) and (id(module.weight) not in modules or has_max_norm(module)):
            modules[id(module.weight)] = module
    return {name: modules[id(each)] for name, each in wrapping.parameters.items() if id(each) in modules}


def _is_table(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return copying.is_whole_zch(module)
    weight = dict(module.named_parameters(recurse=False)).get("weight")
    if weight is None or copying.noise_of(weight) is None or not weight.numel():
        return False
    return weight.requires_grad or has_max_norm(module)


def _copy_rounded(parameters: dict[str, Tensor], ranks: Ranks) -> None:
    """Give the first rank's bits and noise to the ``SRTensor``s left to DDP, which sends only values."""
    if rounded := {name: each for name, each in parameters.items() if copying.noise_of(each) is not None}:
        copying.check_alike([copying.describe_weight(*each) for each in rounded.items()], ranks)
        for weight in rounded.values():
            copying.copy_rows(weight, ranks, 0)
        copying.copy_noise(list(rounded.values()), ranks, 0)


def _refuse_shards(wrapping: Wrapping) -> None:
    for shard in shards_among(wrapping.parameters.values()):
        first, second = map(dist.get_process_group_ranks, (wrapping.group, shard._ranks.group))
        if len(set(first) & set(second)) > 1:
            raise RuntimeError(
                "this model has sharded tables, and DistributedDataParallel would overwrite every rank's "
                "rows with the first rank's. lowprec.torchrec.shard replicates the rest of a model itself: "
                "give it the whole model, and use what it returns with no DDP around it. Under a framework "
                "that always applies DDP, leave the model unsharded."
            )
