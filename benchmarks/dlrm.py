"""A whole training step of torchrec's DLRM in Criteo's shape: 13 numbers, 26 ids, and synthetic batches."""

import tempfile
from typing import Any

import torch
import torch.distributed as dist
from collection import NAMES, WIDTH, configs, fill
from harness import Contender, compare, on_gpu

import lowprec

BATCH, NUMBERS, LR = 2048, 13, 0.01

# About the sizes of the Criteo Kaggle data's vocabularies, with the largest held to a million.
SIZES = [1500, 600, 10**6, 10**6, 300, 24, 12_500, 600, 3, 93_000, 5700, 10**6, 3200]
SIZES += [27, 15_000, 10**6, 10, 5700, 2200, 4, 10**6, 18, 15, 286_000, 100, 143_000]


def whole_step() -> None:
    with tempfile.TemporaryDirectory() as folder:
        dist.init_process_group(
            "nccl" if on_gpu() else "gloo", f"file://{folder}/store", rank=0, world_size=1
        )
        try:
            compare(f"DLRM step: batch {BATCH:,}, 26 tables of width {WIDTH}", _ours(), [_stock()], _batch)
        finally:
            dist.destroy_process_group()


def _ours() -> Contender:
    from lowprec.torchrec import ZCHEmbeddingBagCollection

    fill(tables := ZCHEmbeddingBagCollection(configs("BF16", SIZES), eviction=lowprec.zch.LRU()))
    model = _dlrm(tables)
    sparse = lowprec.optim.RowwiseAdagrad(tables.parameters(), LR, sparse_step=True)
    return _contender("on ZCH tables, bf16, LRU", model, [sparse])


def _stock() -> Contender:
    from torchrec import EmbeddingBagCollection
    from torchrec.distributed import DistributedModelParallel
    from torchrec.optim import RowWiseAdagrad
    from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

    tables = EmbeddingBagCollection(configs("FP32", SIZES), device=torch.device("meta"))
    apply_optimizer_in_backward(RowWiseAdagrad, tables.parameters(), {"lr": LR})
    model = DistributedModelParallel(_dlrm(tables), device=torch.get_default_device())
    return _contender("stock, DistributedModelParallel, fused", model, [])


def _dlrm(tables: Any) -> Any:
    from torchrec.models.dlrm import DLRM

    return DLRM(tables, NUMBERS, [512, 256, WIDTH], [512, 256, 1], dense_device=torch.get_default_device())


def _contender(name: str, model: Any, optimizers: list[Any]) -> Contender:
    from torchrec import KeyedJaggedTensor

    dense = [weight for key, weight in model.named_parameters() if "embedding_bags" not in key]
    optimizers, lengths = [*optimizers, torch.optim.SGD(dense, LR)], torch.ones(26 * BATCH, dtype=torch.int32)

    def step(batch: tuple[torch.Tensor, ...]) -> None:
        numbers, ids, labels = batch
        for optimizer in optimizers:
            optimizer.zero_grad()
        logits = model(numbers, KeyedJaggedTensor(NAMES, ids, lengths=lengths))
        torch.nn.functional.binary_cross_entropy_with_logits(logits.view(-1), labels).backward()
        for optimizer in optimizers:
            optimizer.step()

    return Contender(name, step)


def _batch() -> tuple[torch.Tensor, ...]:
    ids = torch.cat([torch.randint(size, (BATCH,)) for size in SIZES])
    return torch.rand(BATCH, NUMBERS), ids, torch.randint(2, (BATCH,)).float()
