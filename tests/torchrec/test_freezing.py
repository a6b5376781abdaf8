import io

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingCollection,
    KeyedJaggedTensor,
    PoolingType,
)

import lowprec
from lowprec import ZCHEmbeddingBag, freeze
from lowprec.distributed.owners import shards_of
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, save, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import (
    FEATURES,
    WIDE_IDS,
    bag_configs,
    examples,
    jagged,
    ones,
    sequence_configs,
    vectors,
)

pytestmark = pytest.mark.usefixtures("device")

SMALL_IDS = range(101)


def converted(collection, dtype=torch.bfloat16):
    quantize_(collection, lowprec.stochastic_rounding_config(dtype))
    return collection


COLLECTIONS = {
    "sum": lambda: ZCHEmbeddingBagCollection(bag_configs()),
    "mean": lambda: ZCHEmbeddingBagCollection(
        bag_configs(pooling=PoolingType.MEAN), on_miss={"users": "fallback"}
    ),
    "weighted": lambda: ZCHEmbeddingBagCollection(bag_configs(), is_weighted=True),
    "sequence": lambda: ZCHEmbeddingCollection(sequence_configs(), need_indices=True),
    "converted": lambda: converted(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32), True)),
    "converted sequence": lambda: converted(EmbeddingCollection(sequence_configs(data_type=DataType.FP32))),
}


def trained(kind):
    collection = COLLECTIONS[kind]()
    collection(jagged(examples(4, 0, SMALL_IDS)))
    return collection.eval()


@pytest.mark.parametrize("kind", COLLECTIONS)
def test_a_frozen_collection_gives_the_live_ones_outputs(kind):
    live = trained(kind)
    frozen = freeze(live)
    saved = io.BytesIO()
    torch.jit.save(torch.jit.script(frozen), saved)
    scripted = torch.jit.load(io.BytesIO(saved.getvalue()))
    fewest = int("converted" in kind)  # torchrec's own forward fails on an empty batch
    for count, keys in [(40, FEATURES), (fewest, FEATURES[::-1])]:
        features = jagged(examples(count, 1, SMALL_IDS), keys)
        expected = live(features)
        for output in (frozen(features), scripted(features)):
            assert list(output.keys()) == list(expected.keys())
            for key in expected.keys():  # noqa: SIM118 (it may be a KeyedTensor)
                parts = ("values", "lengths", "weights_or_none") if isinstance(output, dict) else ("clone",)
                for part in parts:
                    assert_close(getattr(output[key], part)(), getattr(expected[key], part)())


def test_features_may_have_batch_sizes_of_their_own():
    live = trained("sum")
    inverse = FEATURES, torch.tensor([[0, 0, 0], [1, 0, 1], [2, 1, 0]])
    features = KeyedJaggedTensor(
        FEATURES,
        torch.arange(101),
        lengths=torch.tensor([20, 20, 20, 20, 0, 21]),
        stride_per_key_per_rank=[[1], [2], [3]],
        inverse_indices=inverse,
    )
    assert_close(freeze(live)(features).values(), live(features).values())


@pytest.mark.parametrize(
    ("keys", "lengths", "error", "message"),
    [
        (FEATURES[:2], [1, 2], KeyError, "lacks the feature 'bought'"),
        (FEATURES, [1, 1, 2], ValueError, "add up to 4"),
        (FEATURES, [4, -1, 0], ValueError, "none negative"),
        (FEATURES, [1, 1, 0, 1], ValueError, "a length for each bag"),
        (["user", "user", "seen"], [1, 1, 1], ValueError, "appears twice"),
    ],
)
def test_bad_features_are_named(keys, lengths, error, message):
    with pytest.raises(error, match=message):
        freeze(trained("sum"))(KeyedJaggedTensor(keys, torch.arange(3), lengths=torch.tensor(lengths)))


def test_a_converted_collection_with_code_of_its_own_keeps_it():
    live, features = trained("converted"), jagged(examples(4, 1, SMALL_IDS))
    live.embedding_bags["films"].register_forward_hook(lambda _, __, output: 2 * output)
    frozen = freeze(live)
    assert frozen.embedding_bags["films"].num_ids == 101
    assert_close(frozen(features).values(), live(features).values())


class Model(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.zch = ZCHEmbeddingBagCollection(bag_configs(), device=device, on_miss={"users": "fallback"})
        self.rows = converted(
            EmbeddingCollection(sequence_configs(data_type=DataType.FP32), device=device), torch.int8
        )
        self.lone = ZCHEmbeddingBag(101, 5, mode="max", dtype=torch.int4, device=device)
        self.top, self.norm = nn.Linear(24, 4, device=device), nn.BatchNorm1d(4, device=device)
        self.words, self.scores = nn.Embedding(9, 4, device=device), nn.Linear(4, 9, device=device)
        self.scores.weight = converted(self.words, torch.int8).weight

    def forward(self, wide, small):
        pooled = self.norm(self.top(self.zch(wide).values()))
        pooled = self.scores(pooled + self.words(small.values()[:1] % 9))
        return pooled, self.lone(wide.values()[None]), vectors(self.rows(small))


def inputs(seed, ids=WIDE_IDS):
    return jagged(examples(6, seed, ids)), jagged(examples(6, seed, SMALL_IDS))


@on_ranks(3)
@pytest.mark.parametrize("plan", ["row_wise", {"films": "data_parallel", "users": 1}], ids=["rows", "tables"])
def test_a_sharded_model_and_its_checkpoints_freeze_to_its_outputs(plan, tmp_path):
    model = shard(Model(), plan)
    optimizer = lowprec.optim.SGD(model.parameters(), lr=0.1)
    pooled, lone, sequences = model(*inputs(dist.get_rank(), WIDE_IDS[::2]))
    (pooled.square().sum() + lone.sum() + sum(each.sum() for each in sequences.values())).backward()
    optimizer.step()
    for buffer in model.module.norm.buffers():
        dist.broadcast(buffer, 0)
    save(tmp_path / "ours", model, optimizer)
    dcp.save(model.state_dict(), checkpoint_id=tmp_path / "torch")
    expected = model.eval()(*inputs(9))

    frozen = freeze(model)
    assert type(frozen) is Model
    assert_close(frozen(*inputs(9)), expected)
    if dist.get_rank() == 0:  # alone, so a collective would hang
        for folder in ("ours", "torch"):
            from_folder = freeze(Model(torch.device("meta")), checkpoint=tmp_path / folder)
            assert_close(from_folder.state_dict(), frozen.state_dict(), rtol=0, atol=0)
            assert_close(from_folder(*inputs(9)), expected)


@on_ranks(3)
def test_a_fallback_reads_the_same_rows_when_shards_are_uneven(tmp_path):
    def build(device=None):
        return nn.Sequential(
            ZCHEmbeddingBag(60, 4, dtype=torch.int8, on_miss="fallback", init_range=(-1, 1), device=device)
        )

    model, ids = shard(build()), torch.arange(300)
    model(ids[shards_of(ids, 3) != 1][None, :56])
    assert model.module[0].capacity != 20
    save(tmp_path, model)
    expected = model.eval()(ids[:, None])
    for frozen in (freeze(model), freeze(build("meta"), checkpoint=tmp_path)):
        assert_close(frozen(ids[:, None]), expected)


def test_a_checkpoint_is_read_in_pieces_and_narrowed(tmp_path):
    table = ZCHEmbeddingBag(70_000, 8, eviction=lowprec.zch.TTL(1))
    for ids in (torch.arange(69_000), torch.arange(0, 69_000, 7), torch.arange(-50, 0)):
        table(ids[None])
    save(tmp_path, table)
    frozen = freeze(ZCHEmbeddingBag(1, 8, device="meta"), dtype=torch.int8, checkpoint=tmp_path)
    assert frozen.num_ids == table.num_ids < 69_000
    assert_close(frozen.state_dict(), freeze(table, dtype=torch.int8).state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_another_model_is_refused(tmp_path):
    def model(table, width=2):
        return nn.Sequential(table, nn.Linear(4, width))

    with pytest.raises(FileNotFoundError, match="no finished checkpoint"):
        freeze(ZCHEmbeddingBag(9, 4), checkpoint=tmp_path)
    save(tmp_path, model(ZCHEmbeddingBag(9, 4)))
    for other, message in [
        (model(ZCHEmbeddingBag(9, 5)), "have width 4, but the model's have 5"),
        (model(ZCHEmbeddingBag(9, 4), 3), r"1.weight has shape \(2, 4\)"),
        (model(converted(nn.EmbeddingBag(9, 4))), "no place for the checkpoint's 0."),
        (model(ZCHEmbeddingBag(9, 4)).append(nn.Linear(1, 1)), "has no 2.weight"),
        (model(ZCHEmbeddingBag(9, 4)).append(ZCHEmbeddingBag(9, 4)), "has no ZCH table for 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            freeze(other, checkpoint=tmp_path)
    for file in tmp_path.glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(ValueError, match="damaged"):
        freeze(model(ZCHEmbeddingBag(9, 4)), checkpoint=tmp_path)


def test_a_frozen_collection_has_torchrecs_accessors():
    frozen = freeze(trained("weighted"))
    assert frozen.is_weighted() and frozen.device == torch.get_default_device()
    assert [config.name for config in frozen.embedding_bag_configs()] == ["films", "users"]
    with pytest.raises(ValueError, match="has no weights"):
        frozen(ones(user=[1], seen=[1], bought=[1]))


@on_ranks(2)
def test_a_model_frozen_from_shards_keeps_no_hold_on_them():
    model, ids = shard(nn.Sequential(ZCHEmbeddingBag(100, 4))), torch.arange(8).view(4, 2)
    model(ids)
    torch.save(frozen := freeze(model), io.BytesIO())
    assert_close(torch.jit.script(frozen)(ids), model.eval()(ids))
