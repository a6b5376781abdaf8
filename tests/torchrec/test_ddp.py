"""Collections under plain DDP, and tables that a sharded model leaves to its own DDP."""

import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel

import lowprec
from lowprec.tables.gradients.row_gradient import RowGradient
from lowprec.torchrec import Sharder, ZCHEmbeddingBagCollection, ZCHEmbeddingCollection
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    assert_same_by_id,
    bag_configs,
    by_id,
    everywhere,
    examples,
    jagged,
    loss_of,
    sequence_configs,
)


def batches(step):
    """Return every rank's examples. In each step, one rank has none."""
    size = dist.get_world_size()
    return [examples(3 * ((rank + step) % size), 10 * step + rank, range(60)) for rank in range(size)]


def train(model, batch, scale=1, steps=5):
    optimizer = lowprec.optim.SGD(model.parameters(), lr=0.01, sparse_step=True)
    for step in range(steps):
        optimizer.zero_grad()
        (loss_of(model(jagged(batch(batches(step))))) * scale).backward()
        optimizer.step()


def own(parts):
    return parts[dist.get_rank()]


def assert_identical(module):
    first, *others = everywhere({k: getattr(v, "stored", v) for k, v in module.state_dict().items()})
    for other in others:
        assert_close(other, first, rtol=0, atol=0)


@on_ranks(1, 3)
def test_zch_collections_train_as_one_process_would_on_all_the_batches():
    for kind, configs in [
        (ZCHEmbeddingBagCollection, bag_configs),
        (ZCHEmbeddingCollection, sequence_configs),
    ]:
        torch.manual_seed(dist.get_rank())
        collection = kind(configs(data_type=DataType.FP32), eviction=lowprec.zch.TTL(1))
        ddp, alone = DistributedDataParallel(collection), copy.deepcopy(collection)
        train(ddp, own)
        train(alone, lambda parts: [example for part in parts for example in part], 1 / dist.get_world_size())
        assert_identical(collection)
        for ours, theirs in zip(collection.modules(), alone.modules(), strict=True):
            if hasattr(ours, "export_rows"):
                assert isinstance(ours.weight.grad, RowGradient)
                assert ours.stats() == theirs.stats()
                probe = torch.arange(60)
                assert torch.equal(ours.contains(probe), theirs.contains(probe))
                (ids, vectors), (their_ids, their_vectors) = ours.export_rows(), theirs.export_rows()
                assert_close(vectors[ids.argsort()], their_vectors[their_ids.argsort()])


@on_ranks(2)
def test_rounded_collections_stay_lazy_and_identical():
    torch.manual_seed(dist.get_rank())
    converted = EmbeddingBagCollection(bag_configs(data_type=DataType.FP32))
    quantize_(converted, lowprec.stochastic_rounding_config())
    for collection in (converted, ZCHEmbeddingBagCollection(bag_configs(30), eviction=lowprec.zch.LFU())):
        train(DistributedDataParallel(collection), own)
        assert all(isinstance(weight.grad, RowGradient) for weight in collection.parameters())
        assert_identical(collection)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.sharded = ZCHEmbeddingBagCollection(bag_configs(data_type=DataType.FP32))
        self.lone = lowprec.ZCHEmbedding(100, 8, dtype=torch.float32)

    def forward(self, features):
        pooled = self.sharded(features)
        return {"films": pooled["bought"] * 1, "lone": self.lone(features.values())}


@on_ranks(2)
def test_inside_a_sharded_model_whole_tables_are_replicas_and_shards_are_not():
    alone = Mixed()
    model = DistributedModelParallel(
        copy.deepcopy(alone), device=torch.device("cpu"), sharders=[Sharder(ZCHEmbeddingBagCollection)]
    )
    optimizers = [lowprec.optim.SGD(each.parameters(), lr=0.01, sparse_step=True) for each in (model, alone)]
    for step in range(3):
        parts = [examples(3, 10 * step + rank, range(60)) for rank in range(2)]
        sum(each.sin().sum() for each in model(jagged(own(parts))).values()).backward()
        sum(each.sin().sum() / 2 for each in alone(jagged(parts[0] + parts[1])).values()).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_identical(model.module.lone)
    assert_close(model.module.lone.eval()(torch.arange(60)), alone.lone.eval()(torch.arange(60)))
    films, twin = (each.sharded.embedding_bags["films"] for each in (model.module, alone))
    assert_same_by_id(by_id(films, films.weight), by_id(twin, twin.weight))
