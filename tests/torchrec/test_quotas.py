"""A capacity that holds a vocabulary unsharded holds it sharded, and never holds more."""

import io
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close

import lowprec
from lowprec import ZCHEmbedding
from lowprec.torchrec import load, save, shard
from lowprec.torchrec.sharding import quotas
from lowprec.torchrec.sharding.ownership import ShardLayout
from lowprec.torchrec.sharding.quotas import Quotas
from lowprec.zch import LFU, LRU, TTL, MinCount
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import by_id, everywhere


def vocabulary(size):
    return torch.randint(-(2**62), 2**62, (size,), generator=torch.Generator().manual_seed(size))


def contents(model):
    return by_id(model.module[0], model.module[0].weight)


def build(capacity, **options):
    model = shard(nn.Sequential(ZCHEmbedding(capacity, 4, seed=0, **options)))
    return model, lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.1, sparse_step=True)


def train(model, optimizer, ids):
    optimizer.zero_grad()
    (model(ids[dist.get_rank() :: dist.get_world_size()]) - 1).square().sum().backward()
    optimizer.step()


def resume(folder, route, first, second):
    if route == "save":
        save(folder, *first)
        load(folder, *second)
        load(folder, whole := nn.Sequential(ZCHEmbedding(300, 4)))
        assert by_id(whole[0], whole[0].weight) == contents(first[0])
    else:
        dcp.save(first[0].state_dict(), checkpoint_id=folder)
        torch.save(first[1].state_dict(), file := io.BytesIO())
        second[1].load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        dcp.load(state := second[0].state_dict(), checkpoint_id=folder)
        second[0].load_state_dict(state)
        lowprec.set_rng_state(second[0].module, lowprec.get_rng_state(first[0].module))


@on_ranks(2, 3)
@pytest.mark.parametrize("eviction", [None, TTL(100), TTL(1)])
def test_every_id_of_a_vocabulary_gets_a_row_at_first_sight(eviction):
    for size in (1, 4, 27, 1000):
        for ids in (torch.arange(size), vocabulary(size)):
            for batch in (size, size // 4 + 1):
                whole = ZCHEmbedding(size, 4, seed=0, eviction=eviction)
                model, _ = build(size, on_miss="error", eviction=eviction)
                for part in (*ids.split(batch), ids):
                    own = part[dist.get_rank() :: dist.get_world_size()]
                    assert_close(model(own), whole(own), rtol=0, atol=0)
                assert contents(model).keys() == set(ids.tolist())


@on_ranks(3)
@pytest.mark.parametrize("options", [{}, {"eviction": LRU()}, {"eviction": LFU(9), "admission": MinCount(2)}])
def test_a_table_fills_before_it_evicts_or_turns_ids_away_and_never_overfills(options):
    (model, optimizer), ids = build(300, **options), vocabulary(400)
    table = model.module[0]
    for part in ids[:300].split(50):
        train(model, optimizer, part.repeat(2))
    assert contents(model).keys() == set(ids[:300].tolist())
    assert len(set(everywhere(table.capacity))) > 1
    with warnings.catch_warnings(action="ignore"):
        for part in ids[300:].split(50):
            train(model, optimizer, part.repeat(2))
            assert sum(everywhere(table.num_ids)) == sum(everywhere(table.stats()["capacity"])) == 300
    assert contents(model).keys() >= set((ids[350:] if options else ids[:300]).tolist())


@on_ranks(3)
def test_a_full_table_can_be_sharded_imported_and_loaded():
    ids, whole = vocabulary(101), ZCHEmbedding(101, 4, seed=1)
    whole(ids)
    expected, first, second = by_id(whole, whole.weight), build(101)[0], build(101)[0]
    first.module[0].import_rows(*whole.export_rows())
    second.module[0].load_state_dict(whole.state_dict())
    assert contents(first) == contents(second) == contents(shard(nn.Sequential(whole))) == expected
    with pytest.raises(ValueError, match="holds 102 ids, but its capacity is 101"):
        first.module[0].import_rows(torch.tensor([0]), torch.ones(1, 4))
    first.module[0].reset_parameters()
    first(torch.arange(101))
    assert contents(first).keys() == set(range(101))


@on_ranks(3)
@pytest.mark.parametrize("route", ["save", "state dicts"])
def test_a_resume_with_uneven_quotas_is_exact(tmp_path, route):
    first, second = (build(300, eviction=LRU(), admission=MinCount(2)) for _ in range(2))
    batches = [part.repeat(2) for part in vocabulary(413).split(59)]
    for ids in batches[:5]:
        train(*first, ids)
    assert len(set(everywhere(first[0].module[0].capacity))) > 1
    resume(tmp_path, route, first, second)
    for ids in (*batches[4:], batches[0]):
        for run in (first, second):
            train(*run, ids)
    assert contents(first[0]) == contents(second[0])


def owned(model, rank, count):
    ids = vocabulary(20 * count)
    return ids[torch.from_numpy(model.module[0]._layout.owners(ids) == rank)][:count]


@on_ranks(2)
def test_a_shard_gives_up_the_rows_of_ids_that_have_expired():
    model, optimizer = build(60, eviction=TTL(1), on_miss="error")
    for rank in (0, 1, 0):
        train(model, optimizer, ids := owned(model, rank, 50))
        assert contents(model).keys() == set(ids.tolist())
        for _ in range(2):
            train(model, optimizer, ids[:0])


@on_ranks(2)
def test_a_tiny_table_evicts_nothing_before_it_is_full():
    model, optimizer = build(20, eviction=LRU())
    train(model, optimizer, ids := torch.cat([owned(model, 0, 18), owned(model, 1, 2)]))
    assert contents(model).keys() == set(ids.tolist())


@on_ranks(2)
@pytest.mark.parametrize("route", ["save", "state dicts"])
@pytest.mark.parametrize("gone", [slice(0, 3), slice(25, 40), slice(0, 40), slice(38, 43), slice(40, 50)])
def test_a_resume_with_uneven_quotas_and_gaps_keeps_each_ids_optimizer_state(tmp_path, route, gone):
    first, second = (build(60, eviction=TTL(3)) for _ in range(2))
    ids = torch.cat([owned(first[0], 0, 40), owned(first[0], 1, 10)])
    kept = torch.cat([ids[: gone.start], ids[gone.stop :]])
    train(*first, ids.repeat_interleave(2))
    for _ in range(4):
        train(*first, kept.repeat_interleave(torch.arange(len(kept)) % 7 + 1))
    assert contents(first[0]).keys() == set(kept.tolist())
    resume(tmp_path, route, first, second)
    for run in (first, second):
        train(*run, ids)
    assert contents(first[0]) == contents(second[0])


@on_ranks(2)
def test_requests_that_a_pipeline_sends_ahead_are_counted():
    table = build(600, on_miss="error")[0].module[0]
    sent = []
    for ids in (*vocabulary(600).split([290, 2, 290, 2, 2, 14]), None):
        if ids is not None:
            context = table.create_context()
            sent.append((context, table.input_dist(context, ids[dist.get_rank() :: 2]).wait().wait()))
        if len(sent) == 2 or ids is None:
            table.compute_and_output_dist(*sent.pop(0))
    assert sum(everywhere(table.num_ids)) == 600


@on_ranks(2)
def test_a_request_that_is_sent_in_eval_and_answered_in_training_is_counted():
    table = build(100, on_miss="error")[0].module[0].eval()
    sent = table.input_dist(context := table.create_context(), torch.arange(100)).wait().wait()
    table.train().compute_and_output_dist(context, sent)
    assert sum(everywhere(table.num_ids)) == 100


@on_ranks(2)
def test_a_ranks_optimizer_state_from_before_spare_rows_still_loads():
    (model, optimizer), (_, fresh) = build(100), build(100)
    train(model, optimizer, vocabulary(20))
    saved = optimizer.state_dict()
    sums = saved["state"][0]["sum"]
    saved["state"][0]["sum"] = sums[:50]
    fresh.load_state_dict(saved)
    assert len(sums) > 50 and torch.equal(fresh.state_dict()["state"][0]["sum"], sums)


@on_ranks(2)
def test_a_table_with_ample_room_or_none_needs_no_further_collective():
    ample, full = build(10_000), build(20, eviction=LRU())
    for _ in range(2):
        train(*full, vocabulary(20))
    with mock.patch.object(quotas, "census") as census:
        for size in range(1, 6):
            train(*ample, vocabulary(100 + size))
            train(*full, vocabulary(size))
    census.assert_not_called()


@pytest.mark.parametrize(("capacity", "count"), [(100, 2), (10**4, 8), (10**6, 512), (10**9, 64)])
def test_spare_rows_are_few_and_enough_for_all_but_one_shard_in_a_billion(capacity, count):
    from scipy.stats import binom

    most = Quotas(ShardLayout(capacity, range(count)), evicts=False).most
    assert binom.sf(most.min(), capacity, 1 / count) < 1e-9
    assert most.max() < capacity / count + 7 * np.sqrt(capacity / count) + 16


@pytest.mark.parametrize("eviction", [None, LRU()])
@pytest.mark.usefixtures("device")
@pytest.mark.filterwarnings("ignore:this ZCH")
def test_an_index_gives_out_no_row_that_is_withheld(eviction):
    table = ZCHEmbedding(8, 4, eviction=eviction)
    with torch.no_grad():
        for withheld, ids in ((8, [0]), (5, [1, 2]), (5, [3, 4]), (3, [5, 6, 7])):
            table._held.withheld = withheld
            table(torch.tensor(ids))
            assert not table.state_dict()["occupied"][8 - withheld :].any()
    assert set(table.export_rows()[0].tolist()) == ({3, 4, 5, 6, 7} if eviction else {1, 2, 3, 5, 6})


@on_ranks(2)
def test_a_shard_keeps_its_last_rows_when_the_ids_before_them_are_removed():
    (model, optimizer), ids = build(60), vocabulary(2000)
    owners = torch.from_numpy(model.module[0]._layout.owners(ids).astype(np.int64))
    first, second = ids[owners == 0][:45], ids[owners == 1][:45]
    train(model, optimizer, first.view(torch.uint64))
    before = contents(model)
    assert model.module[0].remove(first[:40].view(torch.uint64)) == (0 if dist.get_rank() else 40)
    with warnings.catch_warnings(action="ignore"):
        train(model, optimizer, second)
    again, _ = build(60)
    again.load_state_dict(model.state_dict())
    assert contents(again).keys() & set(first.tolist()) == set(first[40:].tolist())
    assert all(str(contents(again)[key]) == str(before[key]) for key in first[40:].tolist())
