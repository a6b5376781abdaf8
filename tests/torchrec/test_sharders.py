import copy
import warnings
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    Pipelineable,
)
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.embeddingbag import EmbeddingBagSharder, ShardedEmbeddingBagCollection
from torchrec.distributed.planner import Topology
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    get_default_sharders,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import ShardingEnv, ShardingPlan
from torchrec.models.dlrm import DLRM
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import lowprec
from lowprec.distributed.owners import shards_of
from lowprec.torchrec import Sharder, ZCHEmbeddingBagCollection, adapt, get_sharders, shard
from lowprec.zch import LRU
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    WIDE_IDS,
    Model,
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

META = torch.device("meta")


def converted(tables):
    quantize_(tables, lowprec.stochastic_rounding_config())
    return tables


def position_weighted(tables):
    lengths = {name: 5 for config in tables.embedding_bag_configs() for name in config.feature_names}
    return FeatureProcessedEmbeddingBagCollection(tables, PositionWeightedModuleCollection(lengths))


class Summed(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, features):
        return loss_of(self.tables(features))


@on_ranks(3)
@pytest.mark.parametrize("source", ["meta", "new", "used", "converted"])
def test_ranks_that_seed_torch_differently_take_the_first_ranks_tables(source):
    def build(seed, device=None):
        torch.manual_seed(seed)
        if source == "converted":
            return converted(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))
        tables = ZCHEmbeddingBagCollection(bag_configs(), device=device)
        if source == "used":
            tables.embedding_bags["films"].import_rows(torch.arange(40), torch.randn(40, 8))
        return tables

    features = jagged(examples(20, 0, range(60)))
    expected = vectors(build(0)(features))
    for sharding in ("row_wise", 2):
        model = shard(build(dist.get_rank(), META if source == "meta" else None), sharding)
        assert_close(vectors(model(features)), expected)


@on_ranks(2)
def test_shards_of_a_converted_meta_table_get_different_rows_in_the_configs_range():
    configs = [
        EmbeddingBagConfig(400, 8, "a"),
        EmbeddingBagConfig(400, 8, "b", weight_init_min=1, weight_init_max=2),
    ]
    tables = shard(converted(EmbeddingBagCollection(configs, device=META))).module.embedding_bags
    for table, (low, high) in zip(tables.values(), [(-0.05, 0.05), (1, 2)], strict=True):
        first, second = everywhere(table.weight.stored)
        assert first.dtype == torch.bfloat16
        assert (first != second).float().mean() > 0.9
        assert low <= first.min() < first.max() <= high
        assert first.max() - first.min() > 0.9 * (high - low)


@on_ranks(2)
def test_a_table_wise_converted_table_rounds_to_the_bit_as_it_did_whole():
    whole = converted(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))
    model, features = shard(copy.deepcopy(whole), 1), ones(user=[1], seen=[2], bought=[3])
    for each in (whole, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=1e-4)
        for _ in range(20):
            each(features).values().sum().backward()
            optimizer.step()
    table, twin = model.module.embedding_bags["films"], whole.embedding_bags["films"]
    assert by_id(table, table.weight) == by_id(twin, twin.weight)


@on_ranks(2)
def test_an_adapted_virtual_dlrm_learns_under_torchrecs_optimizer_wrappers():
    configs = [EmbeddingBagConfig(2**50, 8, name, DataType.BF16, use_virtual_table=True) for name in "ab"]
    model = DLRM(EmbeddingBagCollection(configs, device=META), 2, [8], [8, 1])
    model = shard(adapt(model, 99, device="meta", eviction=LRU()))
    assert isinstance(model, DistributedModelParallel)
    wrapper = KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: torch.optim.Adagrad(p, lr=0.1))
    optimizer = CombinedOptimizer([model.fused_optimizer, wrapper])
    ids = WIDE_IDS[dist.get_rank() :: 2]
    labels = torch.rand(len(ids), 1).round()
    for _ in range(50):
        logits = model(torch.ones(len(ids), 2), ones(a=ids, b=ids))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


@on_ranks(2)
def test_position_weights_get_the_mean_gradient_though_the_model_returns_an_awaitable():
    keys, parts = ["seen", "bought"], [examples(4, rank) for rank in range(2)]
    tables = EmbeddingBagCollection(bag_configs()[:1], is_weighted=True, device=META)
    whole = adapt(
        FeatureProcessedEmbeddingBagCollection(
            tables, PositionWeightedModuleCollection(dict.fromkeys(keys, 5))
        )
    )
    model = shard(copy.deepcopy(whole))
    loss_of(model(jagged(parts[dist.get_rank()], keys))).backward()
    (loss_of(whole(jagged(parts[0] + parts[1], keys))) / 2).backward()
    actual, expected = (
        [p.grad for p in each._feature_processors.parameters()] for each in (model.module, whole)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_an_empty_shard_misses_without_a_warning():
    model = shard(ZCHEmbeddingBagCollection(bag_configs())).eval()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert not model(ones(user=range(9), seen=range(9), bought=range(9))).values().any()


@dataclass
class Batch(Pipelineable):
    features: object

    def to(self, device, non_blocking):
        return self

    def record_stream(self, stream):
        pass


class Pipelined(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables, self.head = ZCHEmbeddingBagCollection(bag_configs(), seed=0), nn.Linear(24, 1)

    def forward(self, batch):
        loss = self.head(self.tables(batch.features).values()).square().sum()
        return loss, loss.detach()


@on_ranks(2)
@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel", {"users": "data_parallel"}])
def test_torchrecs_train_pipeline_gives_the_losses_of_a_plain_loop(sharding):
    batches = [Batch(jagged(examples(4, 10 * dist.get_rank() + step))) for step in range(4)]
    plain = Pipelined()
    plain, pipelined = shard(copy.deepcopy(plain), sharding), shard(plain, sharding)
    optimizer, expected = torch.optim.SGD(plain.parameters(), lr=0.01), []
    for batch in batches:
        optimizer.zero_grad()
        expected.append(plain(batch)[0])
        expected[-1].backward()
        optimizer.step()
    optimizer, stream = torch.optim.SGD(pipelined.parameters(), lr=0.01), iter(batches)
    pipeline = TrainPipelineSparseDist(pipelined, optimizer, torch.device("cpu"))
    assert_close([pipeline.progress(stream) for _ in batches], expected)
    assert pipelined.module.tables.is_pipelined


@on_ranks(2)
def test_sharders_work_with_a_plan_by_hand_and_with_torchrecs_planner():
    features = jagged(examples(5, 0, range(50)))
    for whole in (
        ZCHEmbeddingBagCollection(bag_configs()),
        converted(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32))),
    ):
        sharder = Sharder(type(whole))
        plan = construct_module_sharding_plan(
            whole, {"films": row_wise(), "users": table_wise(1)}, sharder, device_type="cpu"
        )
        for options in (
            {"plan": ShardingPlan({"tables": plan}), "sharders": [sharder]},
            {"sharders": get_sharders()},
        ):
            model = DistributedModelParallel(Model(copy.deepcopy(whole)), **options)
            assert model.module.tables.unsharded_module_type is type(whole)
            assert_close(vectors(model.module.tables(features)), vectors(whole(features)))
        plan = construct_module_sharding_plan(
            whole, {"films": column_wise([0, 1]), "users": row_wise()}, sharder, device_type="cpu"
        )
        with pytest.raises(ValueError, match="'films' must be sharded row_wise or table_wise"):
            DistributedModelParallel(whole, plan=ShardingPlan({"": plan}), sharders=[sharder])


@on_ranks(2)
def test_torchrecs_stock_sharder_refuses_our_tables():
    for tables in (
        EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)),
        EmbeddingCollection(sequence_configs(data_type=DataType.FP32)),
    ):
        with pytest.raises(TypeError, match="lose their values and their rounding"):
            DistributedModelParallel(Model(converted(tables)))


@on_ranks(2)
def test_a_forgotten_sharder_is_named_before_anything_changes():
    stock = EmbeddingBagCollection(bag_configs(data_type=DataType.FP32))
    for tables, sharders in (
        (ZCHEmbeddingBagCollection(bag_configs(data_type=DataType.FP32)), None),
        (ZCHEmbeddingBagCollection(bag_configs(), device=META), get_default_sharders()),
        (lowprec.ZCHEmbedding(10, 4), None),
    ):
        model = nn.Sequential(stock, tables)
        with pytest.raises(TypeError, match=r"no sharder for this ZCH.*lowprec\.torchrec\.get_sharders"):
            DistributedModelParallel(model, sharders=sharders)
        assert model[0] is stock


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_planner_keeps_every_placement_of_a_stock_table_and_offers_ours_only_what_works(device):
    def options(model, sharders):
        found = EmbeddingEnumerator(Topology(2, device), batch_size=8).enumerate(model, sharders)
        return {(option.path, option.sharding_type, option.compute_kernel) for option in found}

    def build():
        pooled = [EmbeddingBagCollection(bag_configs(data_type=DataType.FP32), True) for _ in range(2)]
        sequences = EmbeddingCollection(sequence_configs(data_type=DataType.FP32))
        return nn.ModuleList([pooled[0], sequences, position_weighted(pooled[1])])

    model = nn.ModuleDict({"stock": build(), "ours": converted(build()), "more": build()})
    theirs, ours = options(model, get_default_sharders()), options(model, get_sharders())
    assert {option for option in theirs if not option[0].startswith("ours")} <= ours
    assert {option[1:] for option in ours if option[0].startswith("ours")} == {
        ("row_wise", "fused"),
        ("table_wise", "fused"),
        ("data_parallel", "dense"),
    }


@on_ranks(2)
@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_the_planner_shards_a_feature_processed_collection(kind):
    keys, parts = ["seen", "bought"], [examples(4, rank, range(50)) for rank in range(2)]
    tables = position_weighted(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)[:1], True))
    whole = Summed(adapt(tables, keep_values=False) if kind == "zch" else converted(tables))
    model = DistributedModelParallel(copy.deepcopy(whole), sharders=get_sharders())
    assert model.state_dict().keys() == whole.state_dict().keys()
    loss = model(jagged(parts[dist.get_rank()], keys))
    loss.backward()
    (expected := whole(jagged(parts[0] + parts[1], keys)) / 2).backward()
    assert_close(sum(everywhere(loss.detach())) / 2, expected)
    actual, expected = ([p.grad for p in m.tables.split()[0].parameters()] for m in (model.module, whole))
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_stock_tables_with_fused_optimizers_stay_torchrecs():
    fused, plain = (EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)) for _ in range(2))
    _apply_optimizer_in_backward(torch.optim.SGD, fused.parameters(), {"lr": 0.1})
    features = ones(user=[1], seen=[2], bought=[3])
    expected = vectors(plain(features))
    model = shard(nn.ModuleDict({"fused": fused, "plain": plain, "again": plain}), "table_wise").module
    assert isinstance(model["fused"], ShardedEmbeddingBagCollection)
    assert model["again"] is model["plain"] is not plain
    assert_close(vectors(model["plain"](features)), expected)


@on_ranks(2)
def test_table_wise_balances_bytes():
    configs = [EmbeddingBagConfig(rows, 8, f"t{rows}") for rows in (10, 50, 20, 21)]
    plan = shard(ZCHEmbeddingBagCollection(configs), "table_wise").plan.plan[""]
    assert {name: own.ranks for name, own in plan.items()} == {"t50": [0], "t21": [1], "t20": [1], "t10": [1]}


@on_ranks(2)
def test_what_cannot_be_sharded_is_refused_on_every_rank():
    rank = dist.get_rank()
    with pytest.raises(ValueError, match="ranks have different tables"):
        shard(ZCHEmbeddingBagCollection(bag_configs(100 + rank)))
    with pytest.raises(ValueError, match="a rank below 2, got 2"):
        shard(ZCHEmbeddingBagCollection(bag_configs()), 1 + rank)
    with pytest.raises(ValueError, match="no torchrec collection"):
        shard(nn.Linear(1, 1))
    with pytest.raises(ValueError, match="sharded already"):
        shard(shard(ZCHEmbeddingBagCollection(bag_configs())))
    full = nn.Sequential(table := lowprec.ZCHEmbedding(101, 8))
    ids = torch.arange(999)
    table(ids[shards_of(ids, 2) == 0][:101])  # more than one shard has rows, even with its spare ones
    with pytest.raises(ValueError, match="capacity >="):
        shard(full)
    assert full[0] is table
    assert table.num_ids == 101


def test_shard_says_that_it_needs_a_process_group():
    with pytest.raises(RuntimeError, match="torchrun"):
        shard(ZCHEmbeddingBagCollection(bag_configs()))


@on_ranks(2)
@pytest.mark.parametrize("sharding", ["row_wise", 1])
def test_stock_tables_with_fused_optimizers_take_the_first_ranks_values(sharding):
    tables = EmbeddingBagCollection([EmbeddingBagConfig(70_000, 4, "t", feature_names=["t"])])
    tables.embedding_bags["t"].weight.detach().copy_(torch.arange(70_000)[:, None] + dist.get_rank())
    _apply_optimizer_in_backward(torch.optim.SGD, tables.parameters(), {"lr": 0.1})
    ids = [0, 34_999, 35_000, 65_535, 65_536, 69_999]
    assert shard(tables, sharding)(ones(t=ids))["t"].tolist() == [[id] * 4 for id in ids]


@on_ranks(2)
def test_building_it_by_hand_neither_breaks_a_tie_nor_unconverts_a_bag():
    model = nn.ModuleDict(
        {"t": EmbeddingCollection(sequence_configs(10, DataType.FP32)), "out": nn.Linear(8, 10)}
    )
    model["out"].weight = model["t"].embeddings["films"].weight
    with pytest.raises(ValueError, match="tied to a Linear"):
        DistributedModelParallel(converted(model), sharders=get_sharders())
    model = converted(nn.Sequential(nn.EmbeddingBag(100, 8, mode="sum"), nn.Linear(8, 1)))
    with pytest.raises(TypeError, match="stock sharder would replace"):
        DistributedModelParallel(model, sharders=[EmbeddingBagSharder()])


@on_ranks(2)
def test_a_sharder_that_cannot_see_the_model_refuses_a_tie_at_the_first_backward():
    def build():
        tables = EmbeddingCollection(sequence_configs(10, DataType.FP32))
        return nn.ModuleDict({"t": tables, "out": nn.Linear(8, 10)})

    def shard_alone(tables):
        sharder, choices = Sharder(EmbeddingCollection), dict.fromkeys(tables.embeddings, row_wise())
        plan = construct_module_sharding_plan(tables, choices, sharder, 2, 2, "cpu")
        return sharder.shard(tables, plan, ShardingEnv.from_process_group(dist.group.WORLD))

    model = build()
    model["out"].weight = model["t"].embeddings["films"].weight
    model["t"] = shard_alone(converted(model)["t"])
    with pytest.raises(RuntimeError, match="sharding it broke the tie"):
        model["out"](torch.ones(8)).sum().backward()

    reference = converted(build())["t"]
    shard_alone(reference)
    reference(ones(user=[1], seen=[2], bought=[3]))["bought"].values().sum().backward()
    assert reference.embeddings["films"].weight.grad is not None
