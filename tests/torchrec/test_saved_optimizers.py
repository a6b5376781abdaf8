"""``save`` and ``load`` keep what the wrappers around an optimizer remember."""

from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close
from torchrec import DataType, EmbeddingBagCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, get_sharders, load, save, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Model, bag_configs, examples, jagged


class EveryThird(OptimizerWrapper):
    """It nests the inner state dict beside a count of its own."""

    calls = 0

    def step(self, closure=None):
        self.calls += 1
        if self.calls % 3 == 1:
            super().step(closure)

    def state_dict(self):
        return {"inner": super().state_dict(), "calls": self.calls}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["inner"])
        self.calls = state_dict["calls"]


class Lookahead(torch.optim.Optimizer):
    """It is not torchrec's, and has state of its own for each parameter."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.state = inner, inner.param_groups, defaultdict(dict)

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        for weight in self.param_groups[0]["params"]:
            weight.copy_(self.state[weight].setdefault("slow", weight + 0).lerp_(weight, 0.5))


def keyed(module):
    return KeyedOptimizerWrapper(dict(module.named_parameters()), lowprec.optim.RowwiseAdagrad)


def warm(inner, lr=0.1):
    stages = [WarmupStage(WarmupPolicy.LINEAR, 2, 0.1), WarmupStage(WarmupPolicy.STEP, 20, 0.9)]
    return WarmupOptimizer(inner, stages, lr)


def clipped(inner):
    return GradientClippingOptimizer(inner, GradientClipping.NORM)


def combined(optimizers):
    return CombinedOptimizer([(str(number), each) for number, each in enumerate(optimizers)])


WRAPPERS = {
    "warm-up": lambda m: [clipped(warm(keyed(m)))],
    "around a combination": lambda m: [warm(CombinedOptimizer([m.fused_optimizer, keyed(m)]))],
    "two warm-ups": lambda m: [clipped(combined(warm(keyed(each)) for each in m.module.children()))],
    "own state dict": lambda m: [EveryThird(warm(keyed(m)))],
    "own state": lambda m: [keyed(m.module.tables), Lookahead(torch.optim.Adam(m.module.head.parameters()))],
}


def build():
    return shard(Model(ZCHEmbeddingBagCollection(bag_configs())))


def train(model, optimizers, steps):
    losses = []
    for step in steps:
        for optimizer in optimizers:
            optimizer.zero_grad()
        losses.append(model(jagged(examples(4, 10 * step + dist.get_rank(), range(30)))))
        losses[-1].backward()
        for optimizer in optimizers:
            optimizer.step()
    return losses


def assert_resumes(path, build, wrap):
    first, second, third = ((model := build(), wrap(model)) for _ in range(3))
    train(*first, range(4))
    train(*third, [9])
    save(path, *first)
    expected = train(*first, range(4, 9))
    for run in (second, third):
        load(path, *run)
        assert_close(train(*run, range(4, 9)), expected, rtol=0, atol=0)


@on_ranks(2)
@pytest.mark.parametrize("name", WRAPPERS)
def test_a_resume_under_wrappers_is_exact(tmp_path, name):
    assert_resumes(tmp_path, build, WRAPPERS[name])


@on_ranks(2)
def test_a_stock_data_parallel_table_resumes_with_its_state(tmp_path):
    def build_stock():
        model = Model(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))
        constraints = {name: ParameterConstraints(["data_parallel"]) for name in ("films", "users")}
        planner = EmbeddingShardingPlanner(Topology(2, "cpu"), constraints=constraints)
        sharders = get_sharders()
        return DistributedModelParallel(model, plan=planner.plan(model, sharders), sharders=sharders)

    assert_resumes(tmp_path, build_stock, lambda model: [torch.optim.Adagrad(model.parameters())])


@on_ranks(2)
def test_state_that_differs_by_rank_is_refused_and_not_dropped(tmp_path):
    model = build()
    optimizer = Lookahead(torch.optim.SGD(model.parameters(), lr=0.01))
    train(model, [optimizer], [0])
    with pytest.raises(ValueError, match="state of Lookahead, which differs between the ranks"):
        save(tmp_path, model, optimizer)
    with pytest.raises(TypeError, match="ZeroRedundancyOptimizer"):
        save(tmp_path, model, ZeroRedundancyOptimizer(model.module.head.parameters(), torch.optim.Adam))


def test_a_warm_up_that_is_new_or_gone_is_mentioned(tmp_path):
    model = nn.Linear(2, 1)
    save(tmp_path / "without", model, keyed(model))
    (optimizer := warm(keyed(model))).step()
    save(tmp_path / "with", model, optimizer)
    with pytest.warns(UserWarning, match="lacks the state of '__warmup'"):
        load(tmp_path / "without", model, optimizer)
    with pytest.warns(UserWarning, match="no such wrapper"):
        load(tmp_path / "with", model, keyed(model))
