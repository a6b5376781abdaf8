"""No decision that all ranks must share is taken from one rank's shard."""

import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, get_total_norm
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Model, assert_same_by_id, bag_configs, by_id, everywhere, examples, jagged

PLANS = ("row_wise", 1, {"films": 0})


def pair(kind, sharding):
    """Return a model, and a sharded copy of it."""
    configs = bag_configs(data_type=DataType.FP32)
    whole = Model(ZCHEmbeddingBagCollection(configs) if kind == "zch" else EmbeddingBagCollection(configs))
    return whole, shard(copy.deepcopy(whole), sharding)


def backward(whole, model, step=0):
    parts = [examples(5, 10 * step + rank, range(40)) for rank in range(dist.get_world_size())]
    (whole(jagged([example for part in parts for example in part])) / len(parts)).backward()
    model(jagged(parts[dist.get_rank()])).backward()


def assert_alike(model, whole):
    for name, twin in whole.tables.embedding_bags.items():
        table = model.module.tables.embedding_bags[name]
        assert_same_by_id(by_id(table, table.weight), by_id(twin, twin.weight))
    assert_close(model.module.head.weight, whole.head.weight)
    assert all(torch.equal(each, model.module.head.weight) for each in everywhere(model.module.head.weight))


@on_ranks(3)
@pytest.mark.parametrize("kind", ["zch", "stock"])
def test_torchs_clipping_uses_the_unsharded_models_norm(kind):
    for sharding, order, sparse_step in zip(PLANS, (2, math.inf, 1), (True, True, False), strict=True):
        models = pair(kind, sharding)
        optimizers = [lowprec.optim.SGD(m.parameters(), lr=1, sparse_step=sparse_step) for m in models]
        backward(*models)
        expected, actual = (clip_grad_norm_(m.parameters(), 0.5, order) for m in models)
        assert_close(actual, expected)
        assert expected > 5 and len(set(everywhere(actual.item()))) == 1
        for optimizer in optimizers:
            optimizer.step()
        assert_alike(models[1], models[0])


@on_ranks(2)
@pytest.mark.parametrize("declared", [False, True])
def test_torchrecs_clipping_uses_the_unsharded_models_norm(declared):
    def clipper(module, groups):
        keyed = KeyedOptimizerWrapper(dict(module.named_parameters()), lambda p: torch.optim.SGD(p, lr=1))
        return GradientClippingOptimizer(keyed, GradientClipping.NORM, 0.5, 2, declared, groups)

    for sharding in PLANS:
        for part in ("", "tables"):  # with only tables, a rank may have no gradient at all
            whole, model = pair("zch", sharding)
            groups = {weight: [dist.group.WORLD] for weight in model.module.tables.parameters()}
            first = clipper(whole.get_submodule(part), None)
            second = clipper(model.module.get_submodule(part), groups)
            backward(whole, model)
            first.step()
            second.step()
            assert_close(second.last_total_grad_norm, first.last_total_grad_norm)
            assert_alike(model, whole)


@on_ranks(2)
def test_get_total_norm_is_the_whole_models():
    def norm(model):
        return get_total_norm([p.grad for p in model.parameters() if p.grad is not None])

    for kind, sharding in [("zch", {"films": 0}), ("zch", "table_wise"), ("stock", 1)]:
        backward(*(models := pair(kind, sharding)))
        assert_close(*map(norm, models))


@on_ranks(2)
@pytest.mark.parametrize("foreach", [None, True])
def test_a_norm_of_ones_own_and_clipping_by_value_act_on_every_gradient(foreach):
    backward(*(models := pair("stock", 1)))
    for model in models:
        nn.utils.clip_grads_with_norm_(model.parameters(), 1, torch.tensor(4.0), foreach)
        nn.utils.clip_grad_value_(model.parameters(), 0.5, foreach)
        clip_grad_norm_(model.parameters(), 0.5, foreach=foreach)
        torch.optim.SGD(model.parameters(), lr=1).step()
    assert_alike(models[1], models[0])


@on_ranks(2)
@pytest.mark.parametrize("sharding", ["row_wise", 1])
def test_an_overflow_in_one_shard_skips_the_step_on_every_rank(sharding):
    model = shard(nn.Sequential(lowprec.ZCHEmbedding(20, 4), nn.Identity()), sharding)
    table, dense = model.module[0], nn.Parameter(torch.ones(()))
    for weights in ([table.weight], [table.weight, dense]):
        optimizer = lowprec.optim.SGD(weights, lr=1, sparse_step=True)
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for scale, is_skipped in ((math.inf, True), (math.nan, True), (1.0, False)):
            optimizer.zero_grad()
            loss = (model(torch.arange(8)) * torch.tensor([scale, *[1] * 7])[:, None]).sum() + dense
            before = by_id(table, table.weight), dense.item()
            scaler.scale(loss).backward()
            if is_skipped:
                with pytest.raises(RuntimeError, match="non-finite"):
                    clip_grad_norm_(weights, 1, error_if_nonfinite=True)
            scaler.step(optimizer)
            scaler.update()
            assert ((by_id(table, table.weight), dense.item()) == before) == is_skipped
        assert everywhere(scaler.get_scale()) == [1, 1]


@on_ranks(2)
@pytest.mark.parametrize("kind", ["zch", "stock"])
def test_ddp_and_lbfgs_refuse_a_sharded_model_before_any_weight_changes(kind):
    whole, model = pair(kind, "row_wise")
    for inner in (model, nn.Sequential(model), nn.Sequential(model.module.tables)):
        with pytest.raises(RuntimeError, match="with no DDP around it"):
            DistributedDataParallel(inner)
    with pytest.raises(RuntimeError, match="RowwiseAdagrad"):
        torch.optim.LBFGS(model.parameters()).step(lambda: 0)
    assert_alike(model, whole)


@on_ranks(2)
def test_fsdp_cannot_train_a_sharded_table():
    tables = shard(EmbeddingBagCollection(bag_configs(100, DataType.FP32))).module
    model = fully_shard(Model(tables), mesh=dist.init_device_mesh("cpu", (2,)))
    with pytest.raises(RuntimeError, match="Have FSDP ignore"):
        model(jagged(examples(2, 0, range(40))))


@on_ranks(2)
@pytest.mark.parametrize("sparse_step", [True, False])
def test_clipping_counts_all_of_the_layers_that_fsdp_shards_beside_the_tables(sparse_step):
    def grads(model):
        return [weight.grad for weight in model.parameters() if weight.grad is not None]

    def clip_as_torchrec(model):
        keyed = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: torch.optim.SGD(p, lr=0))
        clipper = GradientClippingOptimizer(keyed, GradientClipping.NORM, 0.25)
        clipper.step()
        return clipper.last_total_grad_norm

    whole = Model(ZCHEmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))
    model = copy.deepcopy(whole)
    model.tables = shard(model.tables).module
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard(model, mesh=mesh, ignored_params=set(model.tables.parameters()))
    _optimizers = [lowprec.optim.SGD(m.tables.parameters(), sparse_step=sparse_step) for m in (whole, model)]
    backward(whole, model)
    for norm in (
        lambda m: get_total_norm(grads(m)),
        lambda m: clip_grad_norm_(m.parameters(), 0.5),
        clip_as_torchrec,
    ):
        assert_close(norm(model), norm(whole))
        assert_close(model.head.weight.grad.full_tensor(), whole.head.weight.grad)


@on_ranks(2)
def test_fsdp1_says_what_to_use_unless_it_ignores_the_table():
    converted = nn.Embedding(8, 4)
    quantize_(converted, lowprec.stochastic_rounding_config())
    for table in (converted, lowprec.ZCHEmbedding(8, 4)):
        model, stored = nn.Sequential(table, nn.Linear(4, 1)), table.weight.stored.clone()
        for keep in (False, True):
            with pytest.raises(RuntimeError, match=r"fully_shard.*lowprec\.torchrec\.shard"):
                FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=keep)
        assert torch.equal(table.weight.stored, stored) and model[1].weight.shape == (1, 4)
    model = nn.Sequential(converted, nn.Linear(4, 1))
    expected = model(torch.arange(8))
    model = FullyShardedDataParallel(model, device_id=torch.device("cpu"), ignored_modules=[converted])
    assert_close(model(torch.arange(8)), expected)
