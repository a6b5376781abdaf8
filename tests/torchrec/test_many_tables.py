"""A collection's tables share their kernel calls, and get the bits that each would get alone."""

import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)

import lowprec
from lowprec.kernels.cpu import launch
from lowprec.tables.zch_table import table_of
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, shard
from lowprec.zch import LFU, LRU, TTL, MinCount
from tests.kernels.support import threads
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import loss_of, ones

pytestmark = pytest.mark.usefixtures("device")


def calls_in_each_step(count, pooled, features=1, prepare=lambda model: model):
    """Count kernel calls while tables fill, find known ids, and evict."""
    names = [[f"t{table}f{feature}" for feature in range(features)] for table in range(count)]
    kinds = (EmbeddingBagConfig, ZCHEmbeddingBagCollection), (EmbeddingConfig, ZCHEmbeddingCollection)
    config, collection = kinds[not pooled]
    configs = [config(64, 8, own[0], DataType.BF16, own) for own in names]
    model = prepare(collection(configs, eviction=LRU()))
    optimizer = lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
    calls, run = [], launch.Program.run

    def counted(*parts):
        calls[-1] += 1
        run(*parts)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch.Program, "run", counted)
        for ids in [range(40), range(40), range(40, 100), range(100, 101), range(101, 102)]:
            calls.append(0)
            optimizer.zero_grad()
            loss_of(model(ones(**{name: ids for own in names for name in own}))).backward()
            optimizer.step()
    assert all(t.stats()["lookups"] == len(calls) for t in model.modules() if hasattr(t, "stats"))
    return calls[1:]  # the first step makes each table's state


@pytest.mark.parametrize("pooled", [True, False])
@pytest.mark.no_gpu
def test_twenty_tables_of_three_features_cost_the_calls_of_two(pooled):
    calls = calls_in_each_step(2, pooled)
    assert 0 < calls[0] <= len(["offsets", "find", "score", "read", "spread", "lay out", "update"])
    assert calls_in_each_step(20, pooled, features=3) == calls


@on_ranks(1, 2)
def test_sharded_tables_share_their_calls_too():
    few, many = (calls_in_each_step(count, True, prepare=shard) for count in (2, 12))
    assert few == many


def converted(configs):
    quantize_(model := EmbeddingBagCollection(configs), lowprec.stochastic_rounding_config())
    return model


KINDS = {
    "zch": (DataType.BF16, lambda configs: ZCHEmbeddingBagCollection(configs, eviction=LRU())),
    "int8": (DataType.INT8, lambda configs: ZCHEmbeddingBagCollection(configs, eviction=LFU())),
    "converted": (DataType.FP32, converted),
}


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_collections_lookup_is_one_autograd_node(kind):
    names, (data_type, build) = [f"t{number}" for number in range(5)], KINDS[kind]
    model = build([EmbeddingBagConfig(1000, 8, name, data_type, [name]) for name in names])
    node = model(ones(**dict.fromkeys(names, range(16)))).values().grad_fn
    assert [type(each).__name__ for each, _ in node.next_functions if each] == ["AccumulateGrad"] * 5


@pytest.mark.no_gpu
def test_tables_that_step_together_on_threads_get_the_bits_of_tables_that_step_alone():
    configs = [
        EmbeddingBagConfig(3000, 64, "a", DataType.BF16, ["a"]),
        EmbeddingBagConfig(500, 64, "b", DataType.BF16, ["b"], pooling=PoolingType.MEAN),
        EmbeddingBagConfig(2000, 8, "c", DataType.FP16, ["c"]),
        EmbeddingBagConfig(9000, 8, "d", DataType.FP32, ["d"]),
        EmbeddingBagConfig(4000, 8, "e", DataType.BF16, ["e"]),
    ]
    eviction = {"a": LRU(), "b": LFU(), "c": TTL(1)}
    model = ZCHEmbeddingBagCollection(configs, eviction=eviction, admission={"e": MinCount(2)})
    alone = copy.deepcopy(model).embedding_bags
    together = lowprec.optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
    apart = [lowprec.optim.RowwiseAdagrad(table.parameters(), sparse_step=True) for table in alone.values()]
    with pytest.warns(UserWarning, match="is full"):
        for _ in range(5):
            ids, grad = torch.randint(6000, (5, 512, 4)), torch.randn(512, 152)
            features = KeyedJaggedTensor(list(alone), ids.view(-1), lengths=torch.full((5 * 512,), 4))
            with threads(3):
                together.zero_grad()
                (actual := model(features).values()).backward(grad)
                together.step()
            alone.zero_grad()
            expected = torch.cat([table(own) for table, own in zip(alone.values(), ids, strict=True)], dim=1)
            expected.backward(grad)
            for optimizer in apart:
                optimizer.step()
            assert torch.equal(actual, expected)
    assert all(alone[name].stats()["evictions"] for name in eviction)
    torch.testing.assert_close(model.embedding_bags.state_dict(), alone.state_dict(), rtol=0, atol=0)


def test_an_error_in_one_table_leaves_it_unchanged_and_the_others_whole_and_unlocked():
    configs = [
        EmbeddingBagConfig(rows, 4, name, DataType.BF16) for rows, name in [(9, "a"), (2, "b"), (9, "c")]
    ]
    model, roomy = (ZCHEmbeddingBagCollection(configs, on_miss="error", seed=0) for _ in range(2))
    with pytest.raises(KeyError, match="no room"):
        model(ones(a=[1, 2, 3], b=[1, 2, 3], c=[1, 2, 3]))
    assert [table.num_ids for table in model.embedding_bags.values()] == [3, 0, 3]
    features = ones(a=[3, 2], b=[1, 2], c=[3, 1])
    assert torch.equal(model(features).values(), roomy(features).values())


def weighted(ids, weights):
    return KeyedJaggedTensor(["a", "b"], torch.tensor(ids), weights, torch.ones(len(ids), dtype=torch.int32))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_an_activation_checkpoint_gives_each_table_its_own_weights(use_reentrant):
    """Only the first table has new ids, so it ends last in the first pass, and first in the second."""
    model = ZCHEmbeddingBagCollection([EmbeddingBagConfig(4, 4, name, DataType.BF16) for name in "ab"], True)
    model(weighted([7, 8, 3, 4], torch.ones(4)))
    weights = torch.tensor([1.0, 2.0, 30.0, 40.0], requires_grad=True)
    pooled = checkpoint(
        lambda own: model(weighted([1, 2, 3, 4], own)).values(), weights, use_reentrant=use_reentrant
    )
    pooled.sum().backward()
    assert [weight.grad[:, 0].tolist() for weight in model.parameters()] == [[0, 0, 1, 2], [30, 40, 0, 0]]


def test_a_weight_learns_from_the_fallback_row_that_it_read_though_the_next_feature_takes_that_row():
    config = EmbeddingBagConfig(1, 4, "t", DataType.BF16, ["a", "b"])
    options = {"eviction": TTL({"a": 9, "b": 9}), "admission": MinCount(3), "on_miss": "fallback"}
    model, weights = ZCHEmbeddingBagCollection([config], True, **options), torch.ones(6, requires_grad=True)
    pooled = model(weighted([1, 2, 3, 4, 4, 4], weights))["a"]
    pooled.sum().backward()
    assert model.embedding_bags["t"].num_ids == 1
    assert torch.equal(weights.grad[:3], pooled.sum(1))


def test_collections_that_share_a_table_share_one_lock():
    configs = [EmbeddingBagConfig(4, 4, name, DataType.BF16) for name in "ab"]
    first, second = ZCHEmbeddingBagCollection(configs), ZCHEmbeddingBagCollection(configs[::-1])
    second.embedding_bags["a"] = first.embedding_bags["a"]
    for model in (first, second):
        model(ones(a=[1], b=[2]))
    tables = [*first.embedding_bags.values(), *second.embedding_bags.values()]
    assert len({table_of(table).guard for table in tables}) == 1


@on_ranks(2)
def test_a_full_shard_says_what_it_is_at_the_users_line():
    model = shard(ZCHEmbeddingBagCollection([EmbeddingBagConfig(2, 4, "a", DataType.BF16)]))
    with pytest.warns(UserWarning, match="this rank's shard of a ZCH table is full") as caught:
        loss_of(model(ones(a=range(50))))
    assert [warning.filename for warning in caught if "is full" in str(warning.message)] == [__file__]


def test_each_table_of_a_sequence_collection_may_have_one_backward_pass_of_its_own():
    configs = [EmbeddingConfig(2, 4, name, DataType.FP32, [name]) for name in "ab"]
    model = ZCHEmbeddingCollection(configs, eviction=LRU())
    optimizer = lowprec.optim.SGD(model.parameters(), lr=1, sparse_step=True)
    first, second = (each.values() for each in model(ones(a=[1, 2], b=[1, 2])).values())
    first.sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    with pytest.warns(UserWarning, match="is full"), torch.no_grad():
        model(ones(a=[1, 2], b=[3, 4]))  # the rows of "b" still wait for their gradient
        model.embeddings["b"].stats()  # a GPU's table warns when it is asked
    second.sum().backward()
    optimizer.step()
    for before, after in zip((first, second), model(ones(a=[1, 2], b=[1, 2])).values(), strict=True):
        assert torch.equal(after.values(), before - 1)
    with pytest.raises(RuntimeError, match="a second time"):
        first.sum().backward()


@pytest.mark.interpreted
def test_a_gradient_of_zeros_that_has_no_memory_is_read_as_zeros():
    model = ZCHEmbeddingBagCollection([EmbeddingBagConfig(2, 4, "a", DataType.BF16, ["a"])])
    optimizer = lowprec.optim.SGD(model.parameters(), lr=1, sparse_step=True)
    (before := model(ones(a=[1, 2])).values()).sgn().sum().backward()
    optimizer.step()
    assert torch.equal(model(ones(a=[1, 2])).values(), before)
