"""torchrec's ways to choose an optimizer, against FBGEMM and against torch's own."""

import copy

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch.distributed.optim import _apply_optimizer_in_backward as apply_optimizer_in_backward
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim import optimizers as placeholders
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import lowprec
from lowprec.torchrec import adapt, get_sharders, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Model, bag_configs, examples, jagged, vectors


def stock_model():
    torch.manual_seed(0)
    return Model(EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)))


def ours(model, kind):
    if kind == "zch":
        return adapt(model, keep_values=True)
    quantize_(model, lowprec.stochastic_rounding_config(torch.float16))
    return model


def unweighted(batch):
    """torchrec's sharded collection would use the weights, though the collection is not weighted."""
    features = jagged(batch)
    return KeyedJaggedTensor(features.keys(), features.values(), lengths=features.lengths())


def backward(model, steps=range(3), ranks=(0,)):
    for step in steps:
        batch = [example for rank in ranks for example in examples(5, 10 * step + rank, range(101))]
        (model(unweighted(batch)) / len(ranks)).backward()


@torch.no_grad()
def answers(model):
    return vectors(getattr(model, "module", model).tables(unweighted(examples(60, 99, range(101)))))


def assert_near(model, expected, kind):
    assert_close(answers(model), answers(expected), rtol=0, atol=1e-5 if kind == "zch" else 1e-2)


@pytest.mark.parametrize("kind", ["zch", "converted"])
@pytest.mark.parametrize("is_applied_first", [True, False])
@pytest.mark.parametrize("optimizer", [torch.optim.Adagrad, torch.optim.Adam, RowWiseAdagrad])
def test_an_unsharded_collection_steps_in_the_backward_pass_as_a_stock_one_does(
    kind, is_applied_first, optimizer
):
    expected, model = stock_model(), stock_model() if is_applied_first else ours(stock_model(), kind)
    for each in (expected, model):
        apply_optimizer_in_backward(optimizer, each.tables.parameters(), {"lr": 0.1, "eps": 0.1})
    model = ours(model, kind) if is_applied_first else model
    for each in (expected, model):
        backward(each)
    assert_near(model, expected, kind)
    assert all(weight.grad is None for weight in model.tables.parameters())
    if is_applied_first or kind == "zch":
        assert model.tables.fused_optimizer.params == dict(model.tables.named_parameters())


def test_a_table_that_has_grown_still_steps_in_the_backward_pass():
    table = lowprec.ZCHEmbedding(2, 4, dtype=torch.float32, init_range=(1, 1.001))
    apply_optimizer_in_backward(torch.optim.SGD, table.parameters(), {"lr": 1})
    table.grow(4)
    table(torch.tensor([5])).sum().backward()
    assert table(torch.tensor([5])).abs().max() < 0.01


@on_ranks(1)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": EmbOptimType.EXACT_SGD, "momentum": 0.9},
        {"optimizer": EmbOptimType.EXACT_ADAGRAD, "eps": 0.1},
        {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
        {
            "optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
            "weight_decay": 0.1,
            "weight_decay_mode": WeightDecayMode.L2,
        },
    ],
)
def test_fused_params_beside_our_sharders_train_as_they_do_in_fbgemm(options):
    def sharded(model):
        stock = EmbeddingBagCollectionSharder({"learning_rate": 0.1, **options})
        return DistributedModelParallel(model, device=torch.device("cpu"), sharders=[stock, *get_sharders()])

    expected, model = sharded(stock_model()), sharded(ours(stock_model(), "zch"))
    expected.load_state_dict(stock_model().state_dict())
    assert type(expected.module.tables).__module__.startswith("torchrec")
    for each in (expected, model):
        backward(each)
    assert_near(model, expected, "zch")
    assert model.fused_optimizer.params.keys() == expected.fused_optimizer.params.keys()


@on_ranks(2)
@pytest.mark.parametrize("kind", ["zch", "converted"])
def test_any_placement_steps_in_the_backward_pass_and_follows_the_fused_optimizers_rate(kind):
    for sharding in ("row_wise", 1, {"films": "data_parallel"}):
        expected, model = stock_model(), stock_model()
        for each in (expected, model):
            apply_optimizer_in_backward(RowWiseAdagrad, each.tables.parameters(), {"lr": 0.1, "eps": 0.1})
        model = shard(ours(model, kind), sharding)
        assert [name for name, _ in in_backward_optimizer_filter(model.named_parameters())] == [
            name for name, _ in expected.named_parameters() if "tables" not in name
        ]
        backward(expected, ranks=(0, 1))
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 0.1
        backward(model, ranks=[dist.get_rank()])
        for group in model.fused_optimizer.param_groups:
            group["lr"] = 0
        backward(model, [3], [dist.get_rank()])
        assert_near(model, expected, kind)


@on_ranks(2)
@pytest.mark.parametrize("way", ["load", "state dict"])
def test_a_fused_optimizer_resumes(tmp_path, way):
    def build():
        model = shard(ours(stock_model(), "zch"), fused_params={"optimizer": EmbOptimType.ADAM, "beta1": 0.5})
        dense = dict(in_backward_optimizer_filter(model.named_parameters()))
        return model, CombinedOptimizer(
            [model.fused_optimizer, KeyedOptimizerWrapper(dense, torch.optim.SGD)]
        )

    (first, optimizer), (second, other) = build(), build()
    backward(first, ranks=[dist.get_rank()])
    if way == "load":
        lowprec.save(tmp_path, first, optimizer)
        lowprec.load(tmp_path, second, other)
    else:
        second.load_state_dict(first.state_dict())
        other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for each in (first, second):
        backward(each, [3], [dist.get_rank()])
    assert_close(answers(second), answers(first), rtol=0, atol=0)


@on_ranks(1)
def test_an_optimizer_or_option_that_we_lack_raises_before_anything_changes():
    model = ours(stock_model(), "zch")
    tables = model.tables
    for fused_params, message in [
        ({"optimizer": EmbOptimType.LAMB}, "cannot run in the backward pass"),
        ({"gradient_clipping": True, "max_gradient": 1}, "sets gradient_clipping, max_gradient"),
        ({"weight_decay": 0.1, "weight_decay_mode": WeightDecayMode.DECOUPLE}, "mode DECOUPLE"),
        ({"learning_rate": -1}, "lr must be"),
    ]:
        with pytest.raises(ValueError, match=message):
            shard(model, fused_params=fused_params)
    assert model.tables is tables
    apply_optimizer_in_backward(
        placeholders.LarsSGD, (stock := stock_model()).tables.parameters(), {"lr": 0.1}
    )
    with pytest.raises(ValueError, match="asks for LarsSGD"):
        ours(stock, "zch")


def test_one_of_torchrecs_placeholders_trains_a_collection_that_is_then_converted():
    expected, model = stock_model(), stock_model()
    for kind, each in [(torch.optim.SGD, expected), (placeholders.SGD, model)]:
        apply_optimizer_in_backward(kind, each.tables.parameters(), {"lr": 0.1})
    for each in (expected, ours(model, "converted")):
        backward(each)
    assert_near(model, expected, "converted")
