"""Data-parallel tables act as the unsharded model would on all the ranks' batches."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection, PoolingType
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

import lowprec
from lowprec.torchrec import (
    ZCHEmbeddingBagCollection,
    ZCHEmbeddingCollection,
    get_sharders,
    load,
    save,
    shard,
)
from lowprec.zch import LFU, MinCount
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    Model,
    assert_same_by_id,
    bag_configs,
    by_id,
    everywhere,
    examples,
    jagged,
    loss_of,
    ones,
    sequence_configs,
    vectors,
)

FP32, MIXED = DataType.FP32, {"films": "data_parallel"}
KINDS = {
    "zch": lambda: ZCHEmbeddingBagCollection(bag_configs(101, FP32, PoolingType.MEAN), admission=MinCount(3)),
    "weighted": lambda: ZCHEmbeddingBagCollection(bag_configs(101, FP32), is_weighted=True),
    "sequences": lambda: ZCHEmbeddingCollection(sequence_configs(101, FP32)),
    "stock": lambda: EmbeddingBagCollection(bag_configs(101, FP32)),
    "stock sequences": lambda: EmbeddingCollection(sequence_configs(101, FP32)),
}


def tables(collection):
    return dict(next(collection.children()).items())


def parts_of(step):
    """The last rank has no examples at every other step."""
    sizes = [4 + rank for rank in range(dist.get_world_size() - 1)] + [step % 2]
    return [examples(size, 10 * step + rank, range(40)) for rank, size in enumerate(sizes)]


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(jagged(parts_of(step)[dist.get_rank()])).backward()
        optimizer.step()


def converted(collection):
    quantize_(collection, lowprec.stochastic_rounding_config(seed=dist.get_rank()))
    return collection


@on_ranks(3)
@pytest.mark.parametrize("kind", KINDS)
def test_replicated_tables_train_as_the_whole_model_does(kind):
    for sharding, sparse_step in ((MIXED, True), ("data_parallel", False)):
        whole = KINDS[kind]()
        models = whole, shard(copy.deepcopy(whole), sharding).module
        optimizers = [lowprec.optim.SGD(m.parameters(), lr=0.01, sparse_step=sparse_step) for m in models]
        for step in range(3):
            parts = parts_of(step)
            joined = jagged([example for part in parts for example in part], learned=True)
            own = jagged(parts[dist.get_rank()], learned=True)
            (loss_of(whole(joined)) / 3).backward()
            loss_of(models[1](own)).backward()
            if kind == "weighted":
                assert_close(sum(everywhere(own.weights().grad.sum())), 3 * joined.weights().grad.sum())
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        for twin, table in zip(*(tables(model).values() for model in models), strict=True):
            assert_same_by_id(by_id(table, table.weight), by_id(twin, twin.weight))
        assert type(tables(models[1])["films"]) is type(tables(whole)["films"])


@on_ranks(2)
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_copies_stay_bit_identical_whatever_their_seeds_and_resume_in_any_plan(tmp_path, kind, device):
    def build(sharding="data_parallel"):
        if kind == "zch":
            collection = ZCHEmbeddingBagCollection(bag_configs(30), device=device, eviction=LFU(4))
        else:
            collection = converted(EmbeddingBagCollection(bag_configs(40, FP32), device=torch.device(device)))
        model = shard(Model(collection), sharding)
        return model, lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.01, sparse_step=True)

    def contents(model):
        return [by_id(table, table.weight) for table in tables(model.module.tables).values()]

    torch.manual_seed(dist.get_rank())
    first, second, third = build(), build(), build("table_wise")
    train(*first, range(6))
    assert_close(*everywhere(first[0].state_dict()), rtol=0, atol=0)
    assert kind == "converted" or tables(first[0].module.tables)["films"].stats()["evictions"]
    save(tmp_path, *first)
    load(tmp_path, *second)
    load(tmp_path, *third)
    assert contents(third[0]) == contents(first[0])
    for run in (first, second):
        train(*run, range(6, 9))
    assert contents(second[0]) == contents(first[0])


@on_ranks(2)
@pytest.mark.parametrize("mode", ["max", "sum"])
def test_a_table_that_stands_alone_can_be_replicated_and_is_served_with_no_other_rank(mode):
    whole = nn.Sequential(lowprec.ZCHEmbeddingBag(20, 4, mode=mode, dtype=torch.float32))
    model, ids = shard(copy.deepcopy(whole), {"0": "data_parallel"}), torch.arange(12).view(2, 3, 2) % 7
    model(ids[dist.get_rank()]).sum().backward()
    (whole(ids.view(6, 2)).sum() / 2).backward()
    table, twin = model.module[0], whole[0]
    assert_same_by_id(by_id(table, table.weight.grad), by_id(twin, twin.weight.grad))
    assert table.stats() == twin.stats()
    if dist.get_rank():
        with torch.no_grad():
            assert_close(model.eval()(ids[0] + 3), whole.eval()(ids[0] + 3))


@on_ranks(2)
@pytest.mark.parametrize("sharding", [MIXED, "data_parallel"])
def test_bad_input_on_one_rank_raises_on_all_and_training_goes_on(sharding):
    whole = KINDS["stock"]()
    model = shard(copy.deepcopy(whole), sharding)
    with pytest.raises(IndexError, match="101"):
        model(ones(user=[1], seen=[2], bought=[100 + dist.get_rank()]))
    features = ones(user=[1], seen=[2], bought=[3])
    assert_close(vectors(model(features)), vectors(whole(features)))


@on_ranks(2)
def test_the_planner_can_replicate_any_table_and_our_optimizers_step_them_all():
    def trained(is_sharded):
        torch.manual_seed(0)
        model = nn.ModuleList([ZCHEmbeddingBagCollection(bag_configs(101, FP32)), KINDS["stock"]()])
        initial = copy.deepcopy(model[1].state_dict())
        if is_sharded:
            constraints = {name: ParameterConstraints(["data_parallel"]) for name in ("films", "users")}
            planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
            plan = planner.plan(model, get_sharders())
            model = DistributedModelParallel(model, plan=plan, sharders=get_sharders())
        collections = getattr(model, "module", model)
        collections[1].load_state_dict(initial)  # torchrec's sharder draws new values
        optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), lr=0.1, sparse_step=True)
        features = ones(user=[1, 2], seen=[2, 2], bought=[3, 100])
        for _ in range(3):
            optimizer.zero_grad()
            sum(loss_of(each(features)) for each in collections).backward()
            optimizer.step()
        return [vectors(each(features)) for each in collections]

    assert_close(trained(True), trained(False))


@on_ranks(2)
def test_a_table_with_a_fused_optimizer_keeps_its_values_when_it_is_replicated():
    whole, features = KINDS["stock"](), ones(user=[1, 2], seen=[2, 2], bought=[3, 100])
    expected = vectors(whole(features))
    _apply_optimizer_in_backward(torch.optim.SGD, whole.parameters(), {"lr": 0.1})
    assert_close(vectors(shard(whole, MIXED)(features)), expected)


@on_ranks(2)
def test_a_way_of_training_that_would_miss_the_average_raises():
    model, features = shard(KINDS["zch"](), "data_parallel"), ones(user=[1], seen=[2], bought=[3])
    weight = next(model.parameters())
    with pytest.raises(RuntimeError, match="only this rank's"):
        torch.autograd.grad(loss_of(model(features)), weight)
    weight.register_post_accumulate_grad_hook(lambda _: None)
    with pytest.raises(RuntimeError, match="only this rank's"):
        loss_of(model(features)).backward()


@on_ranks(2)
def test_copies_that_have_come_to_differ_raise_on_every_rank():
    model = shard(nn.Sequential(lowprec.ZCHEmbedding(20, 4)), "data_parallel")
    if dist.get_rank():
        model.module[0].import_rows(torch.tensor([5]), torch.ones(1, 4))
    with pytest.raises(RuntimeError, match="no longer the same on every rank"):
        model(torch.tensor([1]))
