import io
import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

import lowprec
from lowprec.tables.zch_table import table_of
from lowprec.torchrec import ZCHEmbeddingBagCollection, load, save, shard
from lowprec.torchrec.collections.configs import DTYPES
from lowprec.torchrec.sharding.ownership import ShardLayout
from lowprec.zch import LFU, LRU, TTL, MinCount
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    WIDE_IDS,
    Model,
    bag_configs,
    by_id,
    examples,
    jagged,
    ones,
    vectors,
)

OPTIMIZERS = {
    "rowwise": lambda p: lowprec.optim.RowwiseAdagrad(p, lr=0.01, sparse_step=True),
    "rowwise adam": lambda p: lowprec.optim.RowwiseAdam(p, lr=0.01, sparse_step=True),
    "adam": lambda p: torch.optim.Adam(p, lr=0.01),
    "momentum": lambda p: torch.optim.SGD(p, lr=0.001, momentum=0.9),
}


def build(kind="zch", optimizer="rowwise", sharding="row_wise", rows=101, seed=0, data_type=DataType.BF16):
    torch.manual_seed(seed)
    state_dtype = torch.bfloat16 if optimizer == "adam" else torch.float32
    if kind == "zch":
        tables = ZCHEmbeddingBagCollection(
            bag_configs(rows, data_type),
            eviction={"films": LFU(4), "users": TTL(50)},
            admission={"films": MinCount(3)},
            state_dtype=state_dtype,
            sparse=optimizer == "momentum",
        )
    else:
        tables = EmbeddingBagCollection(bag_configs(rows, DataType.FP32))
        if data_type != DataType.FP32:
            config = lowprec.stochastic_rounding_config(DTYPES[data_type], state_dtype=state_dtype, seed=seed)
            quantize_(tables, config)
    model = shard(Model(tables), sharding) if dist.is_initialized() else Model(tables)
    return model, OPTIMIZERS[optimizer](model.parameters())


def train(model, optimizer, steps, kind="zch"):
    rank = dist.get_rank() if dist.is_initialized() else 0
    for step in steps:
        optimizer.zero_grad()
        model(jagged(examples(8, 10 * step + rank, WIDE_IDS if kind == "zch" else range(101)))).backward()
        optimizer.step()


def contents(model, optimizer=None):
    """Return all that should survive, by id and as plain Python values."""
    model = getattr(model, "module", model)
    found = {"head": model.head.weight.tolist()}
    states = {} if optimizer is None else optimizer.state
    if optimizer is not None:
        found["head state"] = {k: torch.as_tensor(v).tolist() for k, v in states[model.head.weight].items()}
    for name, table in model.tables.embedding_bags.items():
        found[name] = by_id(table, table.weight)
        for key in sorted(set(states.get(model.head.weight, ())) - {"step"}):
            found[name, key] = by_id(table, states.get(table.weight, {}).get(key))
        if hasattr(table, "stats"):
            state = table.state_dict()
            found[name, "scores"] = by_id(table, table_of(table).index.scores)
            found[name, "metadata"] = state["seed"].item(), state["counters"].tolist()
            if getattr(table, "_is_holder", True):
                assert table_of(table).index.times == [state["counters"][0]]
    return found


def train_and_save(path, **options):
    model, optimizer = build(**options)
    train(model, optimizer, range(3), options.get("kind", "zch"))
    optimizer.param_groups[0]["lr"] = 0.0005
    save(path / "ours", model, optimizer, extra={"step": 3})
    dcp.save(model.state_dict(), checkpoint_id=path / "plain")
    return contents(model, optimizer), contents(model)


def load_and_train(path, **options):
    model, optimizer = build(seed=5, **options)
    train(model, optimizer, [7], options.get("kind", "zch"))
    assert load(path / "ours", model, optimizer) == {"step": 3}
    assert optimizer.param_groups[0]["lr"] == 0.0005
    found = contents(model, optimizer)
    tables = getattr(model, "module", model).tables.eval()
    ids = [id for id in found["films"]]  # each one must be where lookups go
    assert tables(ones(user=ids, seen=ids, bought=ids))["bought"].tolist() == list(found["films"].values())
    train(model.train(), optimizer, [3], options.get("kind", "zch"))
    return found


def load_plainly(path, **options):
    model, _ = build(seed=5, **options)
    state = model.state_dict()
    dcp.load(state, checkpoint_id=path / "plain")
    assert not any(model.load_state_dict(state))
    return contents(model)


def run(pool, size, function, **options):
    """Run on ``size`` ranks, or with no process group at all if that is 0."""
    results = pool.run(size, function, **options) if size else [function(**options)]
    assert all(result == results[0] for result in results)
    return results[0]


def opens_whole(path, **options):
    model, optimizer = build(seed=5, **options)
    expected = load(path, model, optimizer)
    return len(expected["films"]) > 10 and contents(model, optimizer) == expected


@pytest.mark.parametrize(("kind", "optimizer"), [("zch", "rowwise"), ("converted", "adam")])
def test_a_saved_example_of_format_1_opens_whole(pool, tmp_path, kind, optimizer):
    """Two ranks wrote it, with their ``contents`` as ``extra``. Never write it again."""
    with tarfile.open(Path(__file__).with_name("format_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    for size in (0, 2, 3):
        assert run(pool, size, opens_whole, path=tmp_path / kind, kind=kind, optimizer=optimizer)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("kind", "optimizer", "saving", "loadings"),
    [
        ("zch", "rowwise", (2, "row_wise"), [(3, "row_wise"), (1, "row_wise"), (0, None), (2, "table_wise")]),
        ("zch", "adam", (3, "row_wise"), [(2, "row_wise"), (0, None)]),
        ("zch", "momentum", (2, "table_wise"), [(3, "row_wise")]),
        ("zch", "rowwise", (0, None), [(3, "row_wise")]),
        ("converted", "adam", (2, "row_wise"), [(3, "row_wise"), (0, None), (2, 1)]),
        ("converted", "rowwise", (0, None), [(2, "row_wise")]),
    ],
)
def test_every_id_keeps_its_vector_metadata_and_state_on_other_ranks(
    pool, tmp_path, kind, optimizer, saving, loadings
):
    options = {"path": tmp_path, "kind": kind, "optimizer": optimizer}
    saved, without_optimizer = run(pool, saving[0], train_and_save, sharding=saving[1], **options)
    assert len(saved["films"]) > 10
    for size, sharding in loadings:
        assert run(pool, size, load_and_train, sharding=sharding, **options) == saved
        assert run(pool, size, load_plainly, sharding=sharding, **options) == without_optimizer


def test_the_capacity_may_change(pool, tmp_path):
    saved, _ = run(pool, 2, train_and_save, path=tmp_path)
    for size, rows in ((2, 60), (3, 1000), (0, 40)):
        assert run(pool, size, load_and_train, path=tmp_path, rows=rows) == saved


@on_ranks(2)
@pytest.mark.parametrize(("kind", "optimizer"), [("zch", "rowwise"), ("zch", "adam"), ("converted", "adam")])
def test_a_resume_on_the_same_ranks_is_exact_to_the_bit(tmp_path, kind, optimizer):
    first, second = build(kind, optimizer), build(kind, optimizer, seed=5)
    train(*first, range(2), kind)
    save(tmp_path, *first)
    model, inner = second
    load(
        tmp_path,
        model,
        CombinedOptimizer([KeyedOptimizerWrapper(dict(model.named_parameters()), lambda _: inner)]),
    )
    for run in (first, second):
        train(*run, range(2, 6), kind)
    assert contents(*first) == contents(*second)


@on_ranks(2)
def test_eviction_goes_on_in_the_same_order_after_resharding(tmp_path):
    model = shard(lowprec.ZCHEmbedding(40, 8, eviction=LRU()), 0)
    with torch.no_grad():
        for id in range(10):
            model(torch.tensor([id]))
        save(tmp_path, model)
        model = shard(lowprec.ZCHEmbedding(40, 8, eviction=LRU()))
        load(tmp_path, model)
        old = model.module.contains(torch.arange(10)).nonzero().view(-1)
        for id in range(100, 160):
            model(torch.tensor([id]))
            left = model.module.contains(old).tolist()
            assert left == sorted(left)
    assert len(old) > 1
    assert not any(left)


@on_ranks(3)
@pytest.mark.parametrize(
    ("rows", "eviction", "reason"),
    [(60, TTL(9), r"of which rank \d owns .*"), (59, LRU(), "but its capacity is 59;")],
)
def test_ids_that_do_not_fit_are_reported_by_every_rank_and_nothing_changes(tmp_path, rows, eviction, reason):
    def small():
        return shard(Model(ZCHEmbeddingBagCollection(bag_configs(rows), eviction=eviction)))

    full = shard(Model(ZCHEmbeddingBagCollection(bag_configs(60), eviction=eviction)), 0)
    on_one_rank = [
        id for id, rank in enumerate(ShardLayout(60, range(3)).owners(torch.arange(999))) if not rank
    ]
    full(ones(user=on_one_rank[:60], seen=on_one_rank[:1] * 60, bought=[0] * 60))
    save(tmp_path, full)
    model = small()
    model(ones(user=[-1], seen=[-2], bought=[-3]))
    before = contents(model)
    with pytest.raises(ValueError, match=rf"users holds 60 ids, {reason} build .* capacity >= \d+"):
        load(tmp_path, model)
    assert contents(model) == before
    state = full.state_dict()
    with pytest.raises(ValueError, match="holds 60 ids"):
        model.load_state_dict(state)
    assert contents(model)["users"] == before["users"]


@on_ranks(2)
@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_a_sharded_model_loads_an_unsharded_state_dict(kind):
    model, _ = build(kind)
    if kind == "zch":
        whole = Model(ZCHEmbeddingBagCollection(bag_configs()))
    else:
        whole = Model(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))
        quantize_(whole, lowprec.stochastic_rounding_config())
    features = jagged(examples(9, 0, range(40)))
    expected = vectors(whole.tables(features))
    model.module.load_state_dict(whole.state_dict())
    assert_close(vectors(model.eval().module.tables(features)), expected)


@on_ranks(2)
def test_an_optimizers_own_state_dict_cannot_be_saved_as_if_it_were_replicated(tmp_path):
    model, optimizer = build(rows=100)
    train(model, optimizer, [0])
    with pytest.raises(dcp.CheckpointException, match=r"lowprec\.save"):
        dcp.save({"optimizer": optimizer.state_dict()}, checkpoint_id=tmp_path)
    file, before = io.BytesIO(), contents(model, optimizer)
    torch.save(optimizer.state_dict(), file)  # a file for each rank is sound
    optimizer = OPTIMIZERS["rowwise"](model.parameters())
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert contents(model, optimizer) == before


@on_ranks(2)
def test_wrong_checkpoints_and_optimizers_are_refused_on_every_rank(tmp_path):
    model, optimizer = build()
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        load(tmp_path, model)
    train(model, optimizer, [0])
    save(tmp_path, model, optimizer)
    train(model, optimizer, [1])
    before = contents(model, optimizer)
    with pytest.raises(FileExistsError, match="new folder"):
        save(tmp_path, model)
    with pytest.raises(ValueError, match="not that of Adam"):
        load(tmp_path, model, OPTIMIZERS["adam"](model.parameters()))
    with pytest.raises(ValueError, match="not in the model"):
        load(tmp_path, model, build()[1])
    with pytest.raises(ValueError, match="no place for"):
        load(tmp_path, build("converted")[0])
    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        load(tmp_path / "other" if dist.get_rank() else tmp_path, model)
    assert contents(model, optimizer) == before


class Trainer(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model


@on_ranks(2)
def test_a_child_may_be_called_model_and_a_table_may_have_a_slash_in_its_name(tmp_path):
    def trainer(seed):
        tables = ZCHEmbeddingBagCollection([EmbeddingBagConfig(50, 4, "user/id", DataType.BF16)], seed=seed)
        model = shard(Trainer(tables))
        return model, OPTIMIZERS["rowwise"](model.parameters())

    first, second, features = trainer(0), trainer(1), ones(**{"user/id": range(10)})
    first[0].module.model(features).values().sum().backward()
    first[1].step()
    save(tmp_path, *first)
    load(tmp_path, *second)
    assert_close(*(vectors(model.module.model(features)) for model, _ in (first, second)), rtol=0, atol=0)
    assert_close(*(optimizer.state[next(model.parameters())]["sum"] for model, optimizer in (first, second)))


@on_ranks(2)
def test_a_compiled_model_is_saved_as_the_model_and_a_nested_one_is_refused(tmp_path):
    first, second = build(), build(seed=5)
    train(*first, [0])
    with pytest.raises(ValueError, match="model is a DistributedModelParallel inside another module"):
        save(tmp_path, Trainer(first[0]))
    save(tmp_path, torch.compile(first[0], backend="eager"), first[1])
    for model in (second[0], torch.compile(second[0], backend="eager")):
        train(*second, [1])
        load(tmp_path, model, second[1])
        assert contents(*second) == contents(*first)


def test_what_a_subclass_of_a_zch_module_adds_is_restored(tmp_path):
    class Projected(lowprec.ZCHEmbedding):
        def __init__(self):
            super().__init__(10, 4)
            self.projection, self.scale = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    first, second = nn.Sequential(Projected()), nn.Sequential(Projected())
    expected = first(torch.tensor([7]))
    save(tmp_path, first)
    load(tmp_path, second)
    assert_close(second.eval()(torch.tensor([7])), expected)
    assert_close(second[0].projection.weight, first[0].projection.weight)
    assert_close(second[0].scale, first[0].scale)


@on_ranks(2)
def test_rekeyed_optimizer_state_cannot_be_saved_as_if_it_were_replicated(tmp_path):
    def keyed():
        return KeyedOptimizerWrapper(dict(model.named_parameters()), lambda p: torch.optim.Adagrad(p))

    model, _ = build(rows=100)
    optimizer, fresh = keyed(), keyed()
    train(model, optimizer, [0])
    fresh.load_state_dict(optimizer.state_dict())
    assert contents(model, fresh) == contents(model, optimizer)
    plain = torch.optim.Adagrad(model.parameters())
    plain.load_state_dict(optimizer._optimizer.state_dict())
    assert all(set(entry) == {"step", "sum"} for each in (optimizer, plain) for entry in each.state.values())
    combined = CombinedOptimizer([fresh])
    for state in (
        optimizer.state_dict(),
        combined.state_dict(),
        get_optimizer_state_dict(model.module, plain),
    ):
        with pytest.raises(dcp.CheckpointException, match=r"lowprec\.save"):
            dcp.save({"optimizer": state}, checkpoint_id=tmp_path)


@on_ranks(2)
def test_load_state_dict_resets_optimizer_state_only_if_ids_move():
    model, optimizer = build()
    train(model, optimizer, range(2))
    before = contents(model, optimizer)
    model.load_state_dict(model.state_dict())
    assert contents(model, optimizer) == before
    sums = optimizer.state[model.module.tables.embedding_bags["users"].weight]["sum"]
    assert sums.any()
    whole = Model(ZCHEmbeddingBagCollection(bag_configs(), eviction={"films": LFU(4), "users": TTL(50)}))
    whole(jagged(examples(8, 0)))
    model.module.load_state_dict(whole.state_dict(), strict=False)
    assert not sums.any()


@on_ranks(2)
def test_state_by_column_keeps_its_shape_on_a_shard_that_gets_one_id(tmp_path):
    first, second = (shard(lowprec.ZCHEmbedding(50, 4, dtype=torch.float32), how) for how in (0, "row_wise"))
    saved, loaded = (torch.optim.Adafactor(model.parameters()) for model in (first, second))
    first(torch.tensor([7])).sum().backward()
    saved.step()
    save(tmp_path, first, saved)
    load(tmp_path, second, loaded)
    assert loaded.state[second.module.weight]["col_var"].shape == (1, 4)


@on_ranks(2)
def test_what_fsdp_has_sharded_is_saved_and_loaded_whole(tmp_path):
    def trained(model):
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.arange(6)).sum().backward()
        optimizer.step()
        return model, optimizer

    model, optimizer = trained(fully_shard(nn.Embedding(6, 4), mesh=dist.init_device_mesh("cpu", (2,))))
    save(tmp_path / "sharded", model, optimizer)
    whole, before = trained(nn.Embedding(6, 4)), model.weight.full_tensor()
    load(tmp_path / "sharded", *whole)
    assert torch.equal(whole[0].weight, before)
    whole[1].step()
    save(path := tmp_path / str(dist.get_rank()), *whole)
    dist.barrier()
    load(path.with_name("0"), model, optimizer)
    moments = optimizer.state[model.weight]["exp_avg"].full_tensor()
    assert torch.equal(moments, whole[1].state[whole[0].weight]["exp_avg"])
    assert torch.equal(model.weight.full_tensor(), whole[0].weight)
