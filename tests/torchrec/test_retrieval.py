"""Padding, initialisers, ``insert=False``, ``sample`` and ``topk`` in collections, shards and replicas."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor, PoolingType

import lowprec
from lowprec.torchrec import adapt, shard
from tests.torchrec.processes import on_ranks


def adapted(init_fn=nn.init.normal_, **options):
    config = EmbeddingBagConfig(200, 8, "films", init_fn=init_fn, pooling=PoolingType.MEAN)
    stock = EmbeddingBagCollection([config], device=torch.device("meta"))
    return adapt(nn.Sequential(stock), padding_idx=0, seed=1, **options)


def bags(ids):
    return KeyedJaggedTensor(["films"], ids.flatten(), lengths=torch.full((len(ids),), ids.shape[1]))


def test_an_init_fn_sets_how_ids_start_even_on_the_meta_device():
    model = adapted(partial(nn.init.trunc_normal_, a=-1, b=1), device="meta").to_empty(device="cpu")
    found = model(bags(torch.arange(1, 200).view(-1, 1))).values()
    assert found.abs().max() <= 1 and found.std().item() == pytest.approx(0.54, abs=0.04)


def test_an_init_fn_that_copies_a_matrix_needs_keep_values():
    matrix = torch.randn(9, 8)
    config = EmbeddingBagConfig(9, 8, "films", init_fn=lambda weight: weight.data.copy_(matrix))
    with pytest.raises(ValueError, match=r"'films'.*import_rows"):
        adapt(EmbeddingBagCollection([config]), keep_values=False)
    tables = adapt(EmbeddingBagCollection([config]), keep_values=True)
    assert torch.equal(tables(bags(torch.arange(9).view(-1, 1))).values(), matrix)


@on_ranks(2)
@pytest.mark.parametrize("placement", ["row_wise", "data_parallel", 1])
def test_a_sharded_table_answers_as_a_whole_one_does(placement):
    rank, whole, model = dist.get_rank(), adapted(), shard(adapted(device="meta"), placement)
    table, expected = model.module[0].embedding_bags["films"], whole[0].embedding_bags["films"]
    batches = torch.arange(60).view(2, 10, 3) * (torch.arange(3) > 0)
    found = [whole(bags(batch)).values() for batch in batches]
    assert_close(model(bags(batches[rank])).values(), found[rank])

    strangers = bags(batches[rank] * 2)
    assert_close(
        model.module[0](strangers, insert=False).values(), whole[0](strangers, insert=False).values()
    )
    assert set(table.sample(2000 + rank).tolist()) == set(expected.export_rows()[0].tolist())
    queries = torch.randn(2 + rank, 8, generator=torch.Generator().manual_seed(rank))
    for k in (rank, 35):
        assert_close(table.topk(queries, k), expected.topk(queries, k))
    if placement != "data_parallel":
        with pytest.raises(ValueError, match="same insert"):
            model.module[0](strangers, insert=bool(rank)).values()


@on_ranks(2)
def test_replicas_train_on_their_own_negatives_and_stay_identical():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.items = lowprec.ZCHEmbedding(20, 8, padding_idx=0, eviction=lowprec.zch.LRU())
            nn.init.normal_(self.items.weight)

        def forward(self, ids):
            return (self.items(ids) * self.items(self.items.sample(len(ids)), insert=False)).sum()

    torch.manual_seed(dist.get_rank())
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randint(40, (6,)) * torch.arange(6).clamp(max=1)).backward()
        optimizer.step()
    dist.all_gather_object(copies := [None, None], model.module.items.export_rows())
    assert_close(*copies, rtol=0, atol=0)
    assert model.module.items.stats()["evictions"] and 0 not in copies[0][0]
