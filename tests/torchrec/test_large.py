"""Collections and shards that pay only for their ids, or keep them in files."""

import errno
import shutil
import sys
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
from lowprec.distributed.ranks import Ranks
from lowprec.io import restore_table
from lowprec.io.formats import folder
from lowprec.tables.memory import disk, limits, paging
from lowprec.torchrec import adapt, load, save, shard
from lowprec.zch import LRU, TTL, MinCount
from tests.torchrec import seeded_runs
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import by_id
from tests.zch.support import assert_same, open_files, peak_of, train


@pytest.mark.filterwarnings("ignore:this ZCH")
def test_a_collection_in_files_gives_the_bits_of_one_in_memory(monkeypatch, tmp_path):
    build = partial(seeded_runs.zch_bags, **seeded_runs.POLICIES)
    expected = seeded_runs.run(build())
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    assert seeded_runs.run(build(storage=tmp_path)) == expected


@on_ranks(2)
def test_every_rank_hears_that_one_is_out_of_memory():
    with pytest.raises(MemoryError, match="way out"), Ranks(dist.group.WORLD).together():
        limits.check_fits(2**60 * dist.get_rank(), "it", "a way out")


def test_adapt_gives_files_to_the_tables_that_are_named(tmp_path):
    configs = [EmbeddingBagConfig(2**50, 8, name) for name in "ab"]
    stock = EmbeddingBagCollection(configs, device=torch.device("meta"))
    tables = adapt(stock, capacity=2 * 10**9, storage={"a": tmp_path})
    assert tables.embedding_bags["a"].capacity == 2 * 10**9
    assert len(open_files(tmp_path)) == 1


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
        assert len(open_files(folder / "rows")) == 3  # on this rank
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


def thinned(dtype, sharding="row_wise", count=0):
    """Return a huge table and its optimizer. It has held ``count`` ids, and holds every tenth of them."""
    policies = {"eviction": LRU(), "admission": MinCount(2, 10**6), "on_miss": "fallback"}
    model = nn.Sequential(ZCHEmbedding(2 * 10**9, 16, dtype=dtype, seed=0, **policies))
    model = model if sharding is None else shard(model, sharding)
    optimizer, ids = lowprec.optim.Adam(model.parameters(), lr=0.1, sparse_step=True), torch.arange(count)
    train(model, optimizer, torch.cat([ids, ids, -ids[dist.get_rank() :: 2][:50]]))  # the last are seen once
    getattr(model, "module", model)[0].remove(ids[ids % 10 > 0])
    return model, optimizer


def by_ids(model, optimizer):
    table = getattr(model, "module", model)[0]
    state = optimizer.state[table.weight].get("exp_avg")  # a rank with no rows has none
    rows = table.eval()(torch.arange(0, 3000, 10)).tolist()
    return rows, by_id(table.train(), state)


@on_ranks(2)
@pytest.mark.parametrize(("dtype", "sharding"), [(torch.bfloat16, "row_wise"), (torch.int8, 1)])
def test_a_folder_leaves_out_the_rows_that_ids_have_left(tmp_path, dtype, sharding):
    first, second = thinned(dtype, sharding, 3000), thinned(dtype, sharding, 50)
    save(tmp_path, *first)
    assert sum(map(len, folder.read(tmp_path, Ranks(), []).tables["0."])) == 300
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 400_000  # the sketch has a million bytes
    expected, ids = by_ids(*first), torch.arange(-100, 3000)
    for other in (None, "row_wise", 0):
        load(tmp_path, *(run := thinned(dtype, other)))
        assert by_ids(*run) == expected
    small = nn.Sequential(ZCHEmbedding(1, 16, dtype=dtype, device="meta"))
    frozen = lowprec.freeze(small, checkpoint=tmp_path)
    torch.testing.assert_close(frozen(ids[100::10]), torch.tensor(expected[0]))
    load(tmp_path, *second)
    assert_same(*(run[0].module[0].metadata(ids)["sightings"] for run in (first, second)))
    for run in (first, second):
        train(*run, ids[::3])
    assert_same(second[0].eval()(ids).detach(), first[0].eval()(ids).detach())


@on_ranks(2)
def test_a_fallback_frozen_from_listed_rows_reads_what_the_shards_did(tmp_path):
    def build():
        return nn.Sequential(ZCHEmbedding(500, 4, on_miss="fallback", seed=0, device="meta"))

    with mock.patch.object(paging, "PAGED_BYTES", 0):
        model, ids = shard(build()), torch.arange(-500, 500)
        model(torch.arange(300))
        model.module[0].remove(torch.arange(1, 300, 2))
        save(tmp_path, model)
        assert_same(lowprec.freeze(build(), checkpoint=tmp_path)(ids), model.eval()(ids).detach())


@on_ranks(2)
@pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other ways")
@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_a_load_takes_little_memory_beyond_its_result(tmp_path, kind):
    def build(rows, sharding):
        table = ZCHEmbedding(rows, 1024, dtype=torch.float32) if kind == "zch" else nn.Embedding(rows, 1024)
        model = nn.Sequential(table) if sharding is None else shard(nn.Sequential(table), sharding)
        return model, lowprec.optim.Adagrad(model.parameters(), sparse_step=True)

    rows, sharded = 10_000, "row_wise" if kind == "zch" else None
    first = build(rows, sharded)
    first[0](torch.arange(rows)).sum().backward()
    first[1].step()
    path, size = tmp_path / ("all" if sharded else str(dist.get_rank())), 2 * rows * 1024 * 4
    assert peak_of(partial(save, path, *first)) < 0.15 * size
    expected = first[0].eval()(torch.arange(0, rows, 99)).detach()
    for run, share in [(first, 0.5), (build(rows, sharded and 0), 1), (build(rows, None), 1)]:
        assert peak_of(partial(load, path, *run)) < 0.3 * share * size
        assert_same(run[0].eval()(torch.arange(0, rows, 99)).detach(), expected)


@on_ranks(2)
def test_a_load_changes_every_table_or_none(tmp_path):
    def build(first):
        tables = [ZCHEmbedding(10**6, 4, storage=storage) for storage in (None, tmp_path / "rows")]
        model = shard(nn.Sequential(*tables))
        for table in model.module:
            table(torch.arange(first, first + 20)).sum().backward()
        return model, lowprec.optim.Adam(model.parameters(), sparse_step=True)

    def held(model):
        return [by_id(table, table.weight[:40]) for table in model.module]

    def install_after_deleting(*arguments, write=restore_table.write_vectors):
        dist.barrier()
        shutil.rmtree(tmp_path / "saved", ignore_errors=True)
        write(*arguments)

    first, second = build(0), build(100)
    first[1].step()
    save(tmp_path / "saved", *first)
    before, full = held(second[0]), OSError(errno.ENOSPC, "No space left on device")
    failure = (
        {"side_effect": full} if dist.get_rank() else {"side_effect": disk._Handle.allocate, "autospec": True}
    )
    with pytest.raises(OSError, match="No space"), mock.patch.object(disk._Handle, "allocate", **failure):
        load(tmp_path / "saved", *second)  # the second table's optimizer state needs new files
    assert held(second[0]) == before
    with mock.patch.object(restore_table, "write_vectors", install_after_deleting):
        load(tmp_path / "saved", *second)
    assert held(second[0]) == held(first[0])


@on_ranks(2)
@pytest.mark.parametrize("replicate", [DistributedDataParallel, partial(shard, sharding="data_parallel")])
def test_huge_replicas_copy_only_the_first_ranks_rows_in_use_and_remove_alike(replicate):
    rank = dist.get_rank()
    table = ZCHEmbedding(2 * 10**9, 4, on_miss="fallback", seed=rank)
    table(torch.arange(100 * rank))
    model = replicate(table)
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
