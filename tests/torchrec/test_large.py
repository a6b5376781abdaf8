"""Collections and shards that pay only for their ids, or keep them in files."""

import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

import lowprec
from lowprec import ZCHEmbedding
from lowprec.rows import paging
from lowprec.torchrec import adapt, load, save, shard
from lowprec.zch import TTL
from tests.torchrec import seeded_runs
from tests.torchrec.processes import on_ranks
from tests.zch.support import assert_same


@pytest.mark.filterwarnings("ignore:this ZCH")
def test_a_collection_in_files_gives_the_bits_of_one_in_memory(monkeypatch, tmp_path):
    build = partial(seeded_runs.zch_bags, **seeded_runs.POLICIES)
    expected = seeded_runs.run(build())
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    assert seeded_runs.run(build(storage=tmp_path)) == expected


def test_adapt_gives_files_to_the_tables_that_are_named(tmp_path):
    configs = [EmbeddingBagConfig(2**50, 8, name) for name in "ab"]
    stock = EmbeddingBagCollection(configs, device=torch.device("meta"))
    tables = adapt(stock, capacity=2 * 10**9, storage={"a": tmp_path})
    assert tables.embedding_bags["a"].capacity == 2 * 10**9
    assert len(list(tmp_path.iterdir())) == 1


@on_ranks(2)
@pytest.mark.parametrize("eviction", [None, TTL(1)])
def test_huge_shards_in_files_save_only_their_rows_in_use_and_resume_exactly(eviction):
    def build(**options):
        table = ZCHEmbedding(2 * 10**9, 4, eviction=eviction, on_miss="fallback", seed=0, **options)
        model = nn.Sequential(table) if table.weight.is_cpu else shard(nn.Sequential(table))
        return model, lowprec.optim.Adam(model.parameters(), lr=0.1, sparse_step=True)

    def step(model, optimizer, number):
        optimizer.zero_grad()
        ids = torch.arange(50) + 30 * number + 7 * dist.get_rank()
        (model.train()(ids) - 1).square().sum().backward()
        optimizer.step()
        return model.eval()(torch.arange(-50, 200)).detach()

    with tempfile.TemporaryDirectory() as own:
        names = [own]
        dist.broadcast_object_list(names)
        folder = Path(names[0])
        first, second = build(device="meta", storage=folder / "rows"), build(device="meta")
        for number in range(3):
            last = step(*first, number)
        save(folder / "saved", *first)
        assert len(list((folder / "rows").iterdir())) == 6
        assert sum(path.stat().st_size for path in (folder / "saved").iterdir()) < 200_000
        load(folder / "saved", *second)
        assert_same(step(*second, 3), step(*first, 3))

        whole = build()
        load(folder / "saved", *whole)
        assert_same(whole[0].eval()(torch.arange(60, 110)).detach(), last[110:160])
        dist.barrier()


@on_ranks(2)
def test_freezing_shards_or_their_short_checkpoint_keeps_the_fallbacks():
    def build(capacity):
        return nn.Sequential(ZCHEmbedding(capacity, 4, on_miss="fallback", seed=0, device="meta"))

    with tempfile.TemporaryDirectory() as own, mock.patch.object(paging, "PAGED_BYTES", 0):
        names, model, ids = [own], shard(build(500)), torch.arange(-200, 200)
        dist.broadcast_object_list(names)
        model(torch.arange(30))
        expected = model.eval()(ids).detach()
        save(Path(names[0], "saved"), model)
        assert_same(lowprec.freeze(model)(ids), expected)
        assert_same(lowprec.freeze(build(1), checkpoint=Path(names[0], "saved"))(ids), expected)
        dist.barrier()


@on_ranks(2)
def test_huge_replicas_copy_only_the_first_ranks_rows_in_use_and_remove_alike():
    rank = dist.get_rank()
    table = ZCHEmbedding(2 * 10**9, 4, on_miss="fallback", seed=rank)
    table(torch.arange(100 * rank))
    model = DistributedDataParallel(table)
    optimizer = lowprec.optim.Adam(model.parameters(), lr=0.1, sparse_step=True)
    for number in range(2):
        optimizer.zero_grad()
        model(torch.arange(3) + 3 * rank + 6 * number).sum().backward()
        optimizer.step()
        assert table.remove(torch.tensor([6 * number + 5])) == 1
    found = [None, None]
    dist.all_gather_object(found, table.eval()(torch.arange(-50, 50)).detach())
    assert_same(*found)
    assert table.num_ids == 10
