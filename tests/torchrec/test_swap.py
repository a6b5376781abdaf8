import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, EmbeddingBagConfig, EmbeddingCollection
from torchrec.models.dlrm import DLRM

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, adapt
from lowprec.zch import LRU
from tests.torchrec.samples import bag_configs, examples, jagged, ones, sequence_configs, vectors

pytestmark = pytest.mark.usefixtures("device")

META = torch.device("meta")


def test_a_virtual_fp16_model_on_the_meta_device_trains():
    configs = bag_configs(2**50, DataType.FP16)[:1]
    model = DLRM(EmbeddingBagCollection(configs, device=META), 2, [8], [8, 1])
    assert adapt(model, capacity=50, eviction=LRU()) is model
    table = model.sparse_arch.embedding_bag_collection.embedding_bags["films"]
    optimizer = torch.optim.Adagrad(model.parameters())
    model(torch.ones(2, 2), ones(seen=[2**49, -1], bought=[0, 0])).sum().backward()
    before = table.export_rows()[1]
    optimizer.step()
    assert (table.capacity, table.num_ids, before.dtype) == (50, 3, torch.float16)
    assert before.all() and before.abs().max() <= 1e-3
    assert not torch.equal(table.export_rows()[1], before)
    assert configs[0].num_embeddings == 2**50


@pytest.mark.parametrize("pooled", [True, False])
def test_keep_values_leaves_the_outputs_as_they_were(pooled):
    stock = (
        EmbeddingBagCollection(bag_configs(20, DataType.FP32), is_weighted=True)
        if pooled
        else EmbeddingCollection(sequence_configs(20, DataType.FP32))
    )
    quantize_(stock, lowprec.stochastic_rounding_config())
    features = jagged(examples(6, 0, range(20)))
    ours = adapt(stock.eval(), {"films": 30}, keep_values=True)
    assert type(ours) is (ZCHEmbeddingBagCollection if pooled else ZCHEmbeddingCollection)
    assert not ours.training
    assert [(len(p), p.stored.dtype) for p in ours.parameters()] == [
        (30, torch.bfloat16),
        (20, torch.bfloat16),
    ]
    assert_close(vectors(ours(features)), vectors(stock(features)))


def test_a_baseline_that_rounds_to_nearest_still_does():
    stock = EmbeddingBagCollection(bag_configs(20, DataType.FP32))
    quantize_(stock, lowprec.stochastic_rounding_config(rounding="nearest"))
    for weight in adapt(stock, keep_values=False).parameters():
        assert (weight.detach().fill_(1).add_(0.003) == 1).all()


def test_dropping_values_is_not_silent():
    with pytest.warns(UserWarning, match="keep_values"):
        adapt(EmbeddingBagCollection(bag_configs()))


def test_trained_values_are_dropped_only_on_request():
    model = nn.Sequential(stock := EmbeddingBagCollection(bag_configs()))
    stock.embedding_bags["users"].weight.data[3, 0] = 2
    with pytest.raises(ValueError, match="'users' has been trained or loaded"):
        adapt(model)
    assert model[0] is stock
    assert adapt(model, keep_values=False)[0].embedding_bags["users"].num_ids == 0


def test_a_collection_with_two_names_stays_one_and_frozen_tables_stay_frozen():
    stock = EmbeddingBagCollection(bag_configs(), device=META).requires_grad_(False)
    model = adapt(nn.ModuleDict({"a": stock, "b": stock}), device="meta", dtype={"users": torch.float32})
    assert model["a"] is model["b"] is not stock
    assert [(p.is_meta, p.requires_grad, isinstance(p, lowprec.SRTensor)) for p in model.parameters()] == [
        (True, False, True),
        (True, False, False),
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'films' is virtual"),
        ({"capacity": {"film": 5}}, "names"),
        ({"capacity": 0}, "at least 1"),
        ({"capacity": 5, "dtype": torch.int16}, "cannot be stored"),
        ({"capacity": 5, "keep_values": True}, "101 rows and capacity 5"),
    ],
)
def test_a_refused_model_is_left_as_it_was(options, message):
    parts = [EmbeddingCollection(sequence_configs()), EmbeddingBagCollection(bag_configs(2**50), device=META)]
    model = nn.ModuleList(parts)
    with pytest.raises(ValueError, match=message):
        adapt(model, **options)
    assert list(model) == parts


def test_what_a_swap_would_lose_is_refused():
    class Custom(EmbeddingBagCollection):
        pass

    with pytest.raises(TypeError, match="subclass"):
        adapt(Custom(bag_configs()))
    with pytest.raises(ValueError, match="no stock"):
        adapt(nn.Linear(1, 1))
    stock, head = EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)), nn.Linear(8, 101)
    head.weight = stock.embedding_bags["films"].weight
    with pytest.raises(ValueError, match="tied"):
        adapt(nn.Sequential(stock, head))


def test_a_table_that_keeps_its_values_gets_the_whole_capacity():
    ours = adapt(EmbeddingBagCollection(bag_configs(10, DataType.FP32)), 50, keep_values=True)
    assert [(table.num_ids, table.capacity) for table in ours.embedding_bags.values()] == [(10, 50)] * 2


def test_hooks_are_kept_and_so_are_the_settings_of_tables_that_an_option_does_not_name():
    stock = EmbeddingBagCollection(bag_configs(20, DataType.FP32))
    quantize_(stock, lowprec.stochastic_rounding_config(state_dtype=torch.bfloat16))
    stock.register_forward_hook(lambda _, __, output: 2 * output.values())
    tables = adapt(stock, keep_values=True, state_dtype={"films": torch.float32})
    batch = jagged(examples(6, 0, range(20)))
    assert_close(tables(batch), stock(batch))
    states = {name: torch.zeros_like(table.weight) for name, table in tables.embedding_bags.items()}
    assert {name: state.element_size() for name, state in states.items()} == {"films": 4, "users": 2}


def test_one_packed_dtype_leaves_a_narrow_table_in_bf16_and_a_dict_does_not():
    def storages(dtype):
        configs = [EmbeddingBagConfig(10, 1, "linear"), EmbeddingBagConfig(10, 16, "deep")]
        adapted = adapt(EmbeddingBagCollection(configs, device=META), dtype=dtype)
        return [table.weight.storage_dtype for table in adapted.embedding_bags.values()]

    assert storages(torch.int8) == [torch.bfloat16, torch.int8]
    assert storages({"linear": torch.int8, "deep": torch.int8}) == [torch.int8] * 2
