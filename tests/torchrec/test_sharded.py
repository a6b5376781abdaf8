"""Every rank also runs the unsharded model on all the ranks' examples, and compares."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    KeyedJaggedTensor,
    PoolingType,
)

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, shard
from lowprec.torchrec.collections.zch_collections import tables_of
from lowprec.zch import LRU, TTL, MinCount
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    WIDE_IDS,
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

SHARDINGS = ["row_wise", "table_wise", 1]  # the last leaves the other ranks with no table


def build(kind, is_zch, data_type=DataType.BF16, **options):
    data_type = data_type if is_zch else DataType.FP32
    if kind == "sequence":
        tables = (ZCHEmbeddingCollection if is_zch else EmbeddingCollection)(
            sequence_configs(data_type=data_type), **options
        )
    else:
        configs = bag_configs(101, data_type, PoolingType.MEAN if kind == "mean" else PoolingType.SUM)
        weighted = kind in ("weighted", "learned weights")
        tables = (ZCHEmbeddingBagCollection if is_zch else EmbeddingBagCollection)(
            configs, weighted, **options
        )
    if not is_zch:
        quantize_(tables, lowprec.stochastic_rounding_config())
    return tables


def batches(ids):
    """Yield each rank's examples: even batches, short ones, one id for all, no ids, no examples."""
    ranks = range(dist.get_world_size())
    yield [examples(6, rank, ids) for rank in ranks]
    yield [examples([5, 0, 2][rank], 10 + rank, ids) for rank in ranks]
    yield [examples(3, rank, ids[1:2]) for rank in ranks]
    yield [examples(3, 20 + rank, ids, longest=4 * rank) for rank in ranks]
    yield [examples(2, rank, ids, longest=0) for rank in ranks]
    yield [[] for _ in ranks]


def compare(whole, sharded, parts, learned=False):
    rank, size = dist.get_rank(), dist.get_world_size()
    features = jagged(parts[rank], learned=learned)
    every = jagged([example for part in parts for example in part], learned=learned)
    actual, expected = sharded(features), whole(every)
    for name, values in vectors(actual).items():
        assert_close(torch.cat(everywhere(values.detach())), vectors(expected)[name])
    for model, output in ((sharded, actual), (whole, expected)):
        model.zero_grad()
        loss_of(output).backward()
    for name, table in tables_of(sharded.module).items():
        twin = tables_of(whole)[name]
        assert_same_by_id(by_id(table, table.weight.grad), by_id(twin, twin.weight.grad), size)
    if learned:
        grads = everywhere(features.weights().grad.split(features.length_per_key()))
        joined = torch.cat([own[key] for key in range(3) for own in grads])
        assert_close(joined, every.weights().grad, rtol=1e-4, atol=1e-4)


@on_ranks(2, 3)
@pytest.mark.parametrize("kind", ["sum", "mean", "weighted", "learned weights", "sequence"])
@pytest.mark.parametrize("is_zch", [True, False])
def test_sharded_equals_unsharded_in_outputs_and_gradients(kind, is_zch):
    for sharding in SHARDINGS if kind in ("mean", "sequence") else SHARDINGS[: 4 - dist.get_world_size()]:
        whole = build(kind, is_zch, **{"admission": MinCount(2)} if is_zch else {})  # it makes for misses
        sharded = shard(copy.deepcopy(whole), sharding)
        # The unsharded stock collection cannot take a batch with no examples.
        for parts in batches(WIDE_IDS) if is_zch else filter(any, batches(range(101))):
            compare(whole, sharded, parts, kind == "learned weights")
        if is_zch:
            assert tables_of(whole)["films"].stats()["misses"] > 0
            unknown = [examples(6, rank, [*WIDE_IDS, *range(1, 30)]) for rank in range(dist.get_world_size())]
            compare(whole.eval(), sharded.eval(), unknown, kind == "learned weights")


@on_ranks(1, 2, 3)
@pytest.mark.parametrize("sparse_step", [False, True])
def test_training_follows_the_unsharded_model_on_the_mean_loss(sparse_step):
    rank, size = dist.get_rank(), dist.get_world_size()
    whole = Model(build("mean", True, DataType.FP32, eviction=TTL(2)))
    sharded = shard(copy.deepcopy(whole), {"users": "table_wise"})
    optimizers = [
        lowprec.optim.RowwiseAdagrad(model.parameters(), eps=1, sparse_step=True)
        if sparse_step
        else torch.optim.SGD(model.parameters(), lr=0.003, momentum=0.5)
        for model in (whole, sharded)
    ]
    for parts in list(batches(WIDE_IDS)) + list(batches(WIDE_IDS))[:2]:
        (whole(jagged([example for part in parts for example in part])) / size).backward()
        sharded(jagged(parts[rank])).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(sharded.module.head.weight, whole.head.weight)
    for name, table in sharded.module.tables.embedding_bags.items():
        twin = whole.tables.embedding_bags[name]
        assert twin.stats()["evictions"] > 0
        assert_same_by_id(by_id(table, table.weight), by_id(twin, twin.weight))


@on_ranks(2)
@pytest.mark.parametrize("is_zch", [True, False])
@pytest.mark.parametrize("sparse_step", [False, True])
def test_shards_keep_small_updates_with_noise_of_their_own(is_zch, sparse_step):
    tables, ids = build("sequence", is_zch), torch.arange(80)
    if is_zch:
        tables.embeddings["films"].import_rows(ids, torch.ones(80, 8))
    else:
        nn.init.ones_(tables.embeddings["films"].weight)
    model = shard(Model(tables)).module.tables
    table, steps, step = model.embeddings["films"], 40, 2**-11
    optimizer = lowprec.optim.SGD if sparse_step else torch.optim.SGD
    optimizer = optimizer([table.weight], lr=step, **{"sparse_step": True} if sparse_step else {})
    for _ in range(steps):
        optimizer.zero_grad()
        (-model(ones(user=[0] * 80, seen=[0] * 80, bought=ids.tolist()))["bought"].values().sum()).backward()
        optimizer.step()
    assert table.weight.stored.dtype == torch.bfloat16
    values = torch.tensor([row for id, row in by_id(table, table.weight).items() if id < 80])
    spread = 2**-7 * (steps / 16 * 15 / 16 / values.numel()) ** 0.5  # each step is 1/16 of the spacing
    assert abs(values.mean() - (1 + steps * step)) < 5 * spread
    first, second = everywhere(table.weight.stored[:20])
    assert (first != second).float().mean() > 0.5


@on_ranks(2, 3)
@pytest.mark.parametrize("mode", [None, "sum", "mean", "max"])
def test_zch_modules_outside_a_collection_are_sharded_too(mode):
    rank, size = dist.get_rank(), dist.get_world_size()
    options = {"admission": MinCount(2), "eviction": TTL({"a": 5, "b": 9})}
    whole = (
        lowprec.ZCHEmbeddingBag(101, 8, mode=mode, **options)
        if mode
        else lowprec.ZCHEmbedding(101, 8, **options)
    )
    sharded = shard(copy.deepcopy(whole))
    ids = torch.randint(-20, 20, (size, 4, 3))
    weights = [torch.rand(size, 4, 3)] if mode == "sum" else []
    actual = sharded(ids[rank], *[x for w in weights for x in (None, w[rank])], feature="a")
    expected = whole(ids.flatten(0, 1), *[x for w in weights for x in (None, w.flatten(0, 1))], feature="a")
    assert_close(actual, expected[4 * rank : 4 * rank + 4])
    (actual.exp().sum() + expected.exp().sum()).backward()
    table = sharded.module
    assert_same_by_id(by_id(table, table.weight.grad), by_id(whole, whole.weight.grad), size)


@on_ranks(3)
def test_bad_input_on_one_rank_is_raised_on_all_and_changes_nothing():
    good = ones(user=[1], seen=[2], bought=[3])
    cases = [
        (True, ones(user=[1]), KeyError, "lacks the features"),
        (True, KeyedJaggedTensor(good.keys(), torch.ones(3), lengths=good.lengths()), TypeError, "int64"),
        (False, ones(user=[101], seen=[2], bought=[3]), IndexError, "id 101 is outside"),
        (False, ones(user=[-1], seen=[2], bought=[3]), IndexError, "id -1 is outside"),
    ]
    for is_zch, bad, error, message in cases:
        model = shard(build("sum", is_zch))
        with pytest.raises(error, match=message):
            model(bad if dist.get_rank() == 1 else good)
        assert not any(getattr(table, "num_ids", 0) for table in model.module.embedding_bags.values())
        assert model(good)["user"].count_nonzero() == 4


@on_ranks(3)
def test_an_error_on_an_ids_owner_is_raised_on_all_ranks():
    model, known = shard(build("sum", True, on_miss="error")), ones(user=[1], seen=[2], bought=[3])
    expected = vectors(model(known))
    with pytest.raises(KeyError, match="id 77 is not in the table"):
        vectors(model.eval()(ones(user=[77], seen=[2], bought=[3]) if dist.get_rank() == 2 else known))
    assert_close(vectors(model(known)), expected)


@on_ranks(3)
def test_capacity_need_not_divide_by_the_ranks_and_every_row_is_used():
    for capacity in (2, 10):
        model = shard(ZCHEmbeddingBagCollection(bag_configs(capacity)[:1], eviction=LRU()))
        table = model.module.embedding_bags["films"]
        with torch.no_grad():
            for id in range(0, 120, 4):
                assert model(ones(seen=[id], bought=[id]))["seen"].all()
        assert sum(everywhere(table.num_ids)) == capacity
        assert model.state_dict()["embedding_bags.films.counters"].tolist() == [30, 150, 30, 0, 30 - capacity]


@on_ranks(2)
def test_a_shard_imports_only_its_own_ids_and_cannot_be_resized_alone():
    model, values = shard(lowprec.ZCHEmbedding(100, 8)), torch.randn(30, 8).bfloat16().float()
    model.module.import_rows(torch.arange(30), values)
    assert sum(everywhere(model.module.num_ids)) == 30
    assert_close(model.eval()(torch.arange(30)), values)
    with pytest.raises(RuntimeError, match="one shard"):
        model.module.grow(200)


@on_ranks(2)
def test_a_forward_pass_with_no_backward_pass_frees_its_rows_at_once():
    model = shard(ZCHEmbeddingBagCollection([EmbeddingBagConfig(100, 4, "t")], eviction=LRU()))
    gc.disable()
    try:
        for start in range(0, 300, 20):
            assert model(ones(t=range(start, start + 20))).values().any(1).all()
    finally:
        gc.enable()


@on_ranks(2)
def test_ranks_that_name_different_features_are_refused():
    model = shard(lowprec.ZCHEmbedding(100, 4, eviction=TTL({"a": 1, "b": 50})))
    with pytest.raises(ValueError, match=r"same feature=, but they passed \['a', 'b'\]"):
        model(torch.arange(20), feature="ab"[dist.get_rank()])
    assert model.module.num_ids == 0
    assert model(torch.arange(20), feature="b").any(1).all()


@on_ranks(2)
@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_each_output_may_be_changed_in_place(sharding):
    features = jagged(examples(6, dist.get_rank()))
    sequences = shard(build("sequence", True), sharding)
    bags = shard(ZCHEmbeddingBagCollection([EmbeddingBagConfig(99, 4, "user")]), sharding)
    lone = shard(lowprec.ZCHEmbedding(99, 4), sharding)
    for outputs in (
        vectors(sequences(features)).values(),
        [bags(features).values()],
        [lone(features.values())],
    ):
        before = [own.detach().clone() for own in outputs]
        sum(own.add_(1).square_().sum() for own in outputs).backward()
        assert_close(list(outputs), [(own + 1).square() for own in before])


@on_ranks(2)
def test_a_rank_with_no_table_gets_float32_vectors_under_any_default_dtype():
    whole, features = build("sum", True), jagged(examples(6, dist.get_rank()))
    model = shard(copy.deepcopy(whole), 0)
    torch.set_default_dtype(torch.bfloat16)
    try:
        actual = model(features).values()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(actual, whole(features).values())


@on_ranks(2)
def test_rows_that_one_rank_would_refuse_are_imported_by_none():
    table, values = shard(lowprec.ZCHEmbedding(100, 8, dtype=torch.float16)).module, torch.ones(30, 8)
    with pytest.raises(ValueError, match="id 0 appears more than once"):
        table.import_rows(torch.arange(30) % 29, values)
    values[3] = 1e6
    with pytest.raises(ValueError, match="would overflow"):
        table.import_rows(torch.arange(30), values)
    assert table.num_ids == 0


@on_ranks(2)
def test_the_hooks_of_what_is_sharded_still_run_and_those_of_its_tables_are_refused():
    table, tables = lowprec.ZCHEmbedding(100, 8), EmbeddingBagCollection(bag_configs(20, DataType.FP32))
    table.register_forward_hook(lambda _, __, output: output + 1)
    tables.register_forward_hook(lambda _, __, output: output["bought"] + 1)
    hook = tables.embedding_bags["users"].register_forward_hook(lambda *_: None)
    ids, features = torch.arange(9), jagged(examples(4, 0, range(20)))
    expected = table(ids), tables(features)
    with pytest.raises(ValueError, match="table 'users' has a forward or forward hooks of its own"):
        shard(nn.Sequential(table, tables))
    hook.remove()
    model = shard(nn.Sequential(table, tables)).module
    assert_close((model[0](ids), model[1](features)), expected)


@on_ranks(2)
def test_an_embedding_dict_is_sharded_saved_and_frozen(tmp_path):
    def build():
        tables = {"a": lowprec.ZCHEmbedding(100, 8, seed=1), "b": lowprec.ZCHEmbeddingBag(100, 4, seed=2)}
        return lowprec.EmbeddingDict(tables)

    inputs = {"a": torch.arange(9), "b": torch.arange(6).view(2, 3)}
    model, loaded, expected = shard(build()), shard(build()), build()(inputs)
    assert_close(model(inputs), expected)
    assert sum(everywhere(model.module["a"].num_ids)) == 9
    lowprec.torchrec.save(tmp_path, model)
    lowprec.torchrec.load(tmp_path, loaded)
    assert_close(loaded.eval()(inputs), expected)
    assert_close(lowprec.freeze(model)(inputs), expected)
