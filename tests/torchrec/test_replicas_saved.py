"""Saving, following and freezing models whose tables are whole on every rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, shard
from tests.torchrec.processes import on_ranks

IDS = torch.arange(5)


def build():
    return nn.Sequential(lowprec.ZCHEmbedding(100, 16), nn.Linear(16, 1))


@on_ranks(2)
def test_replicas_resume_when_only_one_keeps_a_log(tmp_path):
    def start():
        model = DistributedDataParallel(build())
        return model, lowprec.DeltaLog(model) if dist.get_rank() == 0 else None

    (model, log), server = start(), build().eval()
    model(IDS).sum().backward()
    if log is not None:
        lowprec.apply_delta(server, log.next())
    lowprec.save(tmp_path, model, log=log)
    model, log = start()
    lowprec.load(tmp_path, model, log=log)
    model(IDS + 1).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    assert model.module[0].num_ids == 6
    if log is not None:
        lowprec.apply_delta(server, log.next())
        assert torch.equal(server(IDS), model.module.eval()(IDS))


@on_ranks(2)
def test_a_data_parallel_table_is_frozen_and_followed_as_a_sharded_one_is():
    model, server = shard(build(), "data_parallel"), build().eval()
    log = lowprec.DeltaLog(model)
    for first in range(2):
        model(IDS + first).sum().backward()
        dist.all_gather_object(deltas := [None, None], log.next())
        for delta in deltas:
            lowprec.apply_delta(server, delta)
    expected = model.eval()(IDS + 1)
    assert_close(server(IDS + 1), expected)
    assert_close(lowprec.freeze(model)(IDS + 1), expected)


@on_ranks(2)
def test_ranks_that_each_save_alone_to_one_folder_leave_one_checkpoint(tmp_path):
    (model := build())(IDS)
    for number in range(15):
        dist.barrier()
        try:
            lowprec.save(path := tmp_path / str(number), model, extra=dist.get_rank())
            has_saved = True
        except FileExistsError:
            has_saved = False
        dist.barrier()
        assert has_saved == (lowprec.load(path, build()) == dist.get_rank())


@on_ranks(2)
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam])
def test_the_state_of_an_optimizer_in_the_backward_pass_goes_to_an_unsharded_model(kind, tmp_path):
    def build():
        tables = ZCHEmbeddingBagCollection([EmbeddingBagConfig(100, 16, "films")])
        apply_optimizer_in_backward(kind, tables.parameters(), {"lr": 0.1})
        return nn.Sequential(tables)

    batch = KeyedJaggedTensor(["films"], IDS, lengths=torch.ones_like(IDS))
    sharded, whole = shard(build()), build()
    sharded(batch).values().sum().backward()
    lowprec.save(tmp_path, sharded, sharded.fused_optimizer)
    lowprec.load(tmp_path, whole, whole[0].fused_optimizer)
    for each in (sharded, whole):
        (3 * each(batch).values().sum()).backward()
    assert_close(whole(batch).values(), sharded(batch).values())
