"""What one rank may do alone to a ZCH table under DDP, and how all ranks hear of what it may not."""

import copy
import gc
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel as DDP

import lowprec
from lowprec.tables.zch_table import table_of
from lowprec.zch import LRU, MinCount
from tests.distributed.ranks import on_every_rank
from tests.distributed.zch_support import (
    Model,
    assert_identical,
    batch,
    contents,
    sgd,
    step,
    traffic,
    zch,
)


@on_every_rank
def test_a_change_on_one_rank_raises_on_all_until_it_is_made_on_all(rank, _):
    model = Model(a=zch(eviction=LRU()))
    ddp, table, ids = DDP(model), model.tables.a, torch.tensor([1, 2])
    optimizer = sgd(ddp, sparse_step=True)
    step(optimizer, ddp(a=ids))
    for change in (
        lambda: table.import_rows(ids, torch.ones(2, 4)),
        lambda: table(ids),  # it moves no id, but scores them
        table.reset_parameters,
    ):
        saved = copy.deepcopy(model.state_dict())
        if rank == 1:
            change()
        with pytest.raises(RuntimeError, match=r"tables\.a\.weight is no longer the same on every rank"):
            ddp(a=batch(rank, 0))
        model.load_state_dict(saved)
        optimizer = sgd(ddp, sparse_step=True)
        step(optimizer, ddp(a=batch(rank, 0)))
    table.grow(100, optimizer)
    step(optimizer, ddp(a=batch(rank, 1, most=20)))
    assert_identical(model)
    with pytest.raises(RuntimeError, match="inside the forward pass"):
        (ddp(a=ids) + table(ids + 500 + rank).sum()).backward()


@on_every_rank
def test_erasing_an_id_that_awaits_admission_is_a_change_too(rank, _):
    model = Model(a=zch(admission=MinCount(10)))
    ddp, ids = DDP(model), torch.tensor([1, 2])
    ddp(a=ids).backward()
    if rank == 1:
        assert model.tables.a.remove(ids) == 0
    with pytest.raises(RuntimeError, match="no longer the same on every rank"):
        ddp(a=ids)


@on_every_rank
def test_eval_needs_no_other_rank_and_nor_does_a_table_outside_its_wrapper(rank, _):
    model = Model(a=zch(eviction=LRU()))
    ddp = DDP(model)
    optimizer = sgd(ddp)
    for number in range(3):
        step(optimizer, ddp(a=batch(rank, number)))
        if rank == 1:
            with torch.no_grad(), traffic() as sent:
                ddp.eval()(a=torch.arange(200))
                copy.deepcopy(model).train()(a=torch.arange(8)), ddp.state_dict()
            assert not sent
            ddp.train()
    assert_identical(model)
    del ddp
    gc.collect()
    if rank == 0:
        step(optimizer, model(a=torch.tensor([-5])))
        assert model.tables.a.contains(torch.tensor([-5]))


@on_every_rank
def test_an_error_on_one_rank_reaches_all_and_training_goes_on(rank, _):
    model = Model(a=zch(), b=zch(8, on_miss="error"))
    ddp, good = DDP(model), torch.tensor([rank])
    optimizer = sgd(ddp)
    for name in ("a", "b", "unknown"):
        error, text = ((TypeError, KeyError), None) if rank == 2 else (RuntimeError, "an error on rank 2")
        with pytest.raises(error, match=text):
            ddp(**{"a": good, "b": good} | ({name: good.float()} if rank == 2 else {}))
    with pytest.raises(KeyError, match="no room"):
        ddp(b=torch.arange(100, 120) if rank == 2 else good)
    model.tables.train(rank != 3)  # one rank brings no ids
    step(optimizer, ddp(a=good + 10, b=good))
    assert_identical(model)


@on_every_rank
def test_tables_that_cannot_be_replicas_are_refused_before_any_weight_changes(rank, _):
    torch.manual_seed(rank)
    for table in (
        zch(64 + (rank == 1)),
        zch(eviction=LRU() if rank else None),
        zch(init_range=(0, 1 + rank)),
    ):
        model = Model(a=table)
        before = contents(model)
        with pytest.raises(RuntimeError, match="needs the same tables"):
            DDP(model)
        assert contents(model) == before
    model = Model(a=zch())
    delayed = {"delay_all_reduce_named_params": [("head.bias", model.head.bias)]}
    with pytest.raises(RuntimeError, match="with delay_all_reduce_named_params"):
        DDP(model, param_to_hook_all_reduce=model.head.weight, **delayed)


@on_every_rank
def test_no_table_is_locked_during_a_collective(rank, _):
    ddp, real = DDP(zch(16, eviction=LRU())), dist.all_to_all_single

    def checked(*args, **kwargs):
        assert not table_of(ddp.module).guard.mutex._is_owned()
        return real(*args, **kwargs)

    with mock.patch.object(dist, "all_to_all_single", checked), warnings.catch_warnings(action="ignore"):
        for number in range(3):
            ddp(batch(rank, number)).sum().backward()


@on_every_rank
def test_join_that_stops_at_the_first_rank_to_finish_leaves_the_ranks_in_step(rank, _):
    ddp = DDP(Model(a=zch()))
    with pytest.raises(RuntimeError, match="exhausted"), Join([ddp], throw_on_early_termination=True):
        for number in range(1 + rank):
            ddp(a=batch(rank, number)).backward()
    assert_identical(ddp.module)


@on_every_rank
def test_wrapping_an_empty_table_sends_none_of_its_unused_rows(rank, _):
    for dtype in (torch.bfloat16, torch.int8):
        with traffic() as sent:
            DDP(lowprec.ZCHEmbedding(2_000_000, 64, dtype=dtype, seed=rank))
        assert sum(sent) < 2**20
