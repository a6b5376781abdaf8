import copy
import functools
import io
import warnings

import pytest
import torch
from torch.testing import assert_close
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.models.dlrm import DLRM
from torchrec.modules.embedding_configs import TimestampBasedEvictionPolicy

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection
from lowprec.torchrec.collections.zch_collections import tables_of
from lowprec.zch import LRU, TTL, MinCount
from tests.torchrec.samples import (
    WIDE_IDS,
    assert_same_by_id,
    bag_configs,
    by_id,
    examples,
    jagged,
    loss_of,
    ones,
    sequence_configs,
    vectors,
)

pytestmark = pytest.mark.usefixtures("device")


def renumbered(batch):
    return [{f: [(WIDE_IDS.index(i), w) for i, w in bag] for f, bag in example.items()} for example in batch]


def copy_rows(ours, stock):
    """Give both collections the same vector for WIDE_IDS[i] and row i."""
    for name, table in tables_of(ours).items():
        values = torch.randn(len(WIDE_IDS), table.embedding_dim).bfloat16()
        table.import_rows(torch.tensor(WIDE_IDS), values)
        tables_of(stock)[name].weight.data[: len(values)] = values


def assert_same_gradients(ours, stock):
    for name, table in tables_of(ours).items():
        expected = dict(zip(WIDE_IDS, tables_of(stock)[name].weight.grad.tolist(), strict=False))
        assert_same_by_id(by_id(table, table.weight.grad), expected)


@pytest.mark.parametrize("kind", ["sum", "mean", "weighted"])
def test_pooled_outputs_and_gradients_are_torchrecs(kind):
    pooling, weighted = PoolingType.MEAN if kind == "mean" else PoolingType.SUM, kind == "weighted"
    ours = ZCHEmbeddingBagCollection(bag_configs(pooling=pooling), weighted)
    stock = EmbeddingBagCollection(bag_configs(data_type=DataType.FP32, pooling=pooling), weighted)
    copy_rows(ours, stock)
    batch, keys = examples(9, 0), ["bought", "user", "seen"]
    inputs = jagged(batch, keys, weighted), jagged(renumbered(batch), keys, weighted)
    actual, expected = ours(inputs[0]), stock(inputs[1])
    assert (actual.keys(), actual.length_per_key()) == (expected.keys(), expected.length_per_key())
    assert_close(actual.values(), expected.values())
    (loss_of(actual) + loss_of(expected)).backward()
    assert_same_gradients(ours, stock)
    assert_close(inputs[0].weights().grad, inputs[1].weights().grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("pooling", [PoolingType.SUM, PoolingType.MEAN])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.int16], ids=str)
@pytest.mark.parametrize("lengths", [[1] * 6, [1, 1, 0, 2, 1, 1]], ids=["single", "as many ids as bags"])
def test_bags_of_one_id_train_as_in_torchrec(pooling, dtype, lengths):
    ours = ZCHEmbeddingBagCollection(bag_configs(pooling=pooling))
    stock = EmbeddingBagCollection(bag_configs(data_type=DataType.FP32, pooling=pooling))
    copy_rows(ours, stock)
    keys, rows, lengths = ["bought", "user", "seen"], torch.tensor([2, 0, 1, 1, 2, 3]), torch.tensor(lengths)
    actual = ours(KeyedJaggedTensor(keys, torch.tensor(WIDE_IDS)[rows], lengths=lengths.to(dtype)))
    expected = stock(KeyedJaggedTensor(keys, rows, lengths=lengths))
    assert_close(actual.values(), expected.values())
    (loss_of(actual) + loss_of(expected)).backward()
    assert_same_gradients(ours, stock)


def test_sequence_outputs_and_gradients_are_torchrecs():
    ours = ZCHEmbeddingCollection(sequence_configs(), need_indices=True)
    stock = EmbeddingCollection(sequence_configs(data_type=DataType.FP32))
    copy_rows(ours, stock)
    batch = examples(9, 0)
    actual, expected = ours(jagged(batch)), stock(jagged(renumbered(batch)))
    assert list(actual) == list(expected)
    assert ours.embedding_names_by_table() == stock.embedding_names_by_table()
    for name in actual:
        assert_close(actual[name].values(), expected[name].values())
        assert_close(actual[name].lengths(), expected[name].lengths())
        assert_close(actual[name].weights(), jagged(batch)[name.split("@")[0]].values())
    (loss_of(actual) + loss_of(expected)).backward()
    assert_same_gradients(ours, stock)


def test_features_may_have_batch_sizes_of_their_own():
    tables = ZCHEmbeddingBagCollection(bag_configs())
    inverse = ["user", "seen", "bought"], torch.tensor([[0, 0, 0], [1, 0, 1], [0, 1, 2]])
    short = KeyedJaggedTensor(
        inverse[0],
        torch.tensor([7, 8, 9, 1, 2, 3]),
        lengths=torch.ones(6, dtype=torch.int32),
        stride_per_key_per_rank=[[1], [2], [3]],
        inverse_indices=inverse,
    )
    assert_close(
        vectors(tables(short)), vectors(tables(ones(user=[7] * 3, seen=[9, 8, 9], bought=[1, 2, 3])))
    )


def test_order_of_features_and_unknown_features_change_nothing():
    tables = ZCHEmbeddingBagCollection(bag_configs())
    first = vectors(tables(ones(user=[1, 2], seen=[3, 4], bought=[5, 6])))
    assert_close(vectors(tables(ones(bought=[5, 6], other=[0, 0], user=[1, 2], seen=[3, 4]))), first)


@pytest.mark.parametrize(
    ("data_type", "dtype"),
    [(DataType.BF16, torch.bfloat16), (DataType.FP16, torch.float16), (DataType.FP32, torch.float32)],
)
def test_data_type_is_the_storage(data_type, dtype):
    weight = ZCHEmbeddingBagCollection(bag_configs(data_type=data_type)).embedding_bags["films"].weight
    assert getattr(weight, "stored", weight).dtype == dtype
    assert isinstance(weight, lowprec.SRTensor) == (dtype != torch.float32)


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({}, -0.05, 0.05),
        ({"weight_init_min": 1.0, "weight_init_max": 2.0}, 1.0, 2.0),
        ({"weight_init_max": 0.5}, -0.05, 0.5),
        ({"init_fn": functools.partial(torch.nn.init.uniform_, a=-3, b=-2)}, -3, -2),
    ],
)
def test_new_vectors_fill_the_configs_range(options, low, high):
    tables = ZCHEmbeddingCollection([EmbeddingConfig(400, 8, "t", DataType.BF16, **options)])
    values = tables(ones(t=range(400)))["t"].values()
    assert low <= values.min() < low + (high - low) / 50
    assert high - (high - low) / 50 < values.max() <= high


def test_an_init_fn_that_cannot_be_used_is_refused():
    with pytest.raises(ValueError, match=r"table 't'.*would be lost"):
        ZCHEmbeddingCollection([EmbeddingConfig(10, 8, "t", init_fn=torch.Tensor.exponential_)])


def test_vectors_depend_on_seed_table_and_id_alone():
    configs, features = sequence_configs(), ones(user=[5], seen=[5], bought=[5])
    first = vectors(ZCHEmbeddingCollection(configs, seed=1)(features))
    assert_close(vectors(ZCHEmbeddingCollection(configs[::-1], seed=1)(features)), first)
    assert torch.equal(first["seen@films"], first["bought"])
    assert not torch.equal(first["seen@films"], first["seen@users"])
    assert not torch.equal(vectors(ZCHEmbeddingCollection(configs, seed=2)(features))["user"], first["user"])


def test_policies_apply_by_table():
    tables = ZCHEmbeddingBagCollection(
        bag_configs(3), eviction={"films": LRU()}, admission={"users": MinCount(3)}
    )
    with torch.no_grad():
        for id in range(5):
            tables(ones(user=[-1], seen=[id], bought=[id]))
    assert set(tables.embedding_bags["films"].export_rows()[0].tolist()) == {2, 3, 4}
    assert tables.embedding_bags["users"].export_rows()[0].tolist() == [-1]


def test_features_of_one_table_may_have_their_own_ttls():
    tables = ZCHEmbeddingBagCollection(bag_configs()[:1], eviction=TTL({"seen": 1, "bought": 100}))
    with torch.no_grad():
        for step in range(6):
            tables(ones(seen=[step], bought=[100 + step]))
    held = set(tables.embedding_bags["films"].export_rows()[0].tolist())
    assert held >= {5, *range(100, 106)}
    assert not held & {0, 1, 2}


def test_torchrecs_dlrm_learns_with_ours():
    configs = [EmbeddingBagConfig(64, 8, name, DataType.BF16) for name in "ab"]
    model = DLRM(ZCHEmbeddingBagCollection(configs), 2, [8], [8, 1])
    optimizer = lowprec.optim.Adagrad(model.parameters(), lr=0.1, sparse_step=True)
    features, labels = ones(a=WIDE_IDS, b=WIDE_IDS[::-1]), torch.rand(len(WIDE_IDS), 1).round()
    for _ in range(60):  # the dense input says nothing, so only the tables can learn the labels
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            model(torch.ones(len(labels), 2), features), labels
        )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert loss < 0.1


def test_copies_and_state_dicts_keep_the_ids():
    tables, features = ZCHEmbeddingBagCollection(bag_configs()), jagged(examples(5, 0))
    expected, file = vectors(tables(features)), io.BytesIO()
    torch.save(tables, file)
    loaded = ZCHEmbeddingBagCollection(bag_configs(), device="meta").to_empty(
        device=torch.get_default_device()
    )
    loaded.load_state_dict(tables.state_dict())
    for twin in (loaded, copy.deepcopy(tables), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_close(vectors(twin.eval()(features)), expected)


def test_hooks_on_an_inner_table_run_until_they_are_removed():
    tables, features = ZCHEmbeddingBagCollection(bag_configs()), ones(user=[1], seen=[2], bought=[3])
    plain, users, gradients = tables(features).to_dict(), tables.embedding_bags["users"], []
    with (
        users.register_forward_hook(lambda _, __, output: output + 1),
        users.register_full_backward_pre_hook(lambda _, given: gradients.append(given[0])),
        warnings.catch_warnings(action="ignore"),  # torch says that ids have no gradient
    ):
        hooked = tables(features)
        hooked.values().sum().backward()
    torch.testing.assert_close(
        hooked.to_dict(), plain | {key: plain[key] + 1 for key in ("user", "seen@users")}
    )
    torch.testing.assert_close(gradients, [torch.ones(2, 4)])
    torch.testing.assert_close(tables(features).to_dict(), plain)


def kjt(values=(1, 2, 3), lengths=(1, 1, 1), keys=("user", "seen", "bought"), weights=(1.0, 1.0, 1.0)):
    weights = weights and torch.tensor(weights)
    return KeyedJaggedTensor(list(keys), torch.tensor(values), weights, torch.tensor(lengths))


@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        (kjt(keys=("other", "seen", "bought")), KeyError, "lacks the features .'user'"),
        (kjt(values=(1.0, 2.0, 3.0)), TypeError, "int64"),
        (kjt(lengths=(1, 1, 5)), ValueError, "add up to 7"),
        (kjt(lengths=(-1, 2, 2)), ValueError, "negative"),
        (kjt(lengths=(2**63 - 1, 2**63 - 1, 5)), ValueError, "too long"),  # in int64 they make 3
        (kjt(lengths=(1, 1, 1, 0)), ValueError, "4 lengths"),
        (kjt(weights=None), ValueError, "no weights"),
        (kjt(weights=(1.0,)), ValueError, "a float for each"),
        (torch.tensor([1]), TypeError, "KeyedJaggedTensor"),
    ],
)
def test_bad_input_is_refused_before_any_table_changes(features, error, message):
    tables = ZCHEmbeddingBagCollection(bag_configs(), is_weighted=True)
    with pytest.raises(error, match=message):
        tables(features)
    assert [table.num_ids for table in tables.embedding_bags.values()] == [0, 0]


@pytest.mark.parametrize(
    ("configs", "options", "message"),
    [
        ([], {}, "empty"),
        (bag_configs() * 2, {}, "name of its own"),
        (bag_configs(2**50), {}, "adapt"),
        (bag_configs(data_type=DataType.INT2), {}, "'films': data_type"),
        (bag_configs(pooling=PoolingType.MEAN), {"is_weighted": True}, "SUM"),
        (bag_configs(), {"eviction": {"film": LRU()}}, "names .'film'"),
        (bag_configs(), {"eviction": {"films": TTL({"seen": 1})}}, "TTL for each"),
        (
            [EmbeddingBagConfig(9, 8, "t", virtual_table_eviction_policy=TimestampBasedEvictionPolicy())],
            {},
            "TTL",
        ),
    ],
)
def test_bad_configs_are_refused(configs, options, message):
    with pytest.raises(ValueError, match=message):
        ZCHEmbeddingBagCollection(configs, **options)
