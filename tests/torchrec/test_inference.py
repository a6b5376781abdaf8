import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.testing import assert_close
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.inference.state_dict_transform import state_dict_gather

import lowprec
from lowprec.torchrec import ZCHEmbeddingBagCollection, copy_to_stock, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Model, bag_configs, examples, jagged, sequence_configs, vectors

pytestmark = pytest.mark.usefixtures("device")

TOOLS = {
    "quantize_inference_model": quantize_inference_model,
    "quantize_embeddings": lambda model: quantize_embeddings(model, torch.qint8, inplace=False),
}


def features(seed):
    return jagged(examples(9, seed, range(101)))


def stock_model(rows=101):
    return Model(EmbeddingBagCollection(bag_configs(rows, DataType.FP32)))


@pytest.mark.parametrize(
    ("tool", "build"),
    [
        *((tool, stock_model) for tool in TOOLS),
        (
            "quantize_inference_model",
            lambda: Model(EmbeddingCollection(sequence_configs(101, DataType.FP32))),
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int4])
@pytest.mark.no_gpu
def test_a_converted_model_is_quantized_as_its_plain_twin_is(tool, build, dtype):
    model = build()
    quantize_(model, lowprec.stochastic_rounding_config(dtype))
    twin = copy.deepcopy(model)
    lowprec.dequantize_(twin)
    quantized, expected = TOOLS[tool](model).tables, TOOLS[tool](twin).tables
    assert type(quantized).__module__.startswith("torchrec.quant")
    assert_close(vectors(quantized(features(0))), vectors(expected(features(0))), rtol=0, atol=0)


@pytest.mark.parametrize("tool", TOOLS)
def test_quantizing_a_zch_model_points_to_freeze(tool):
    model = Model(ZCHEmbeddingBagCollection(bag_configs()))
    for each in (model, lowprec.freeze(model)):
        with pytest.raises(TypeError, match=r"cannot quantize tables.*lowprec.freeze"):
            TOOLS[tool](each)


@on_ranks(2)
def test_a_zch_model_reaches_a_stock_one_only_by_id(tmp_path):
    model, stock = shard(Model(ZCHEmbeddingBagCollection(bag_configs()))), stock_model()
    model(features(dist.get_rank()))
    before = copy.deepcopy(stock.state_dict())
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path)
    with pytest.raises(KeyError, match="weight"):
        state_dict_gather(model.state_dict(), stock.state_dict())
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*weight"):
        dcp.load({"model": stock.state_dict()}, checkpoint_id=tmp_path)
    assert_close(stock.state_dict(), before, rtol=0, atol=0)

    copy_to_stock(model, stock)
    assert_close(stock(features(5)), model.eval()(features(5)))


def test_stock_state_still_passes_through_both_tools(tmp_path):
    source, gathered, loaded = stock_model(), stock_model(), stock_model()
    state_dict_gather(source.state_dict(), gathered.state_dict())
    dcp.save(source.state_dict(), checkpoint_id=tmp_path)
    dcp.load(loaded.state_dict(), checkpoint_id=tmp_path)
    assert_close([gathered.state_dict(), loaded.state_dict()], [source.state_dict()] * 2)


@pytest.mark.parametrize("on_miss", ["zeros", "fallback", "error"])
def test_a_stock_row_is_what_its_id_reads(on_miss):
    table, stock = lowprec.ZCHEmbedding(20, 4, on_miss=on_miss), nn.Embedding(10, 4)
    table(torch.tensor([9, 0, 4]))
    copy_to_stock(lowprec.freeze(table), stock)
    table.on_miss = on_miss.replace("error", "zeros")
    assert torch.equal(stock.weight, table.eval()(torch.arange(10)))


def test_a_stock_model_that_does_not_fit_is_left_alone():
    model = Model(ZCHEmbeddingBagCollection(bag_configs()))
    model(features(0))
    stock = stock_model(rows=50)
    before = copy.deepcopy(stock.state_dict())
    with pytest.raises(ValueError, match="outside the stock table's 50 rows"):
        copy_to_stock(model, stock)
    assert_close(stock.state_dict(), before, rtol=0, atol=0)
    with pytest.raises(ValueError, match="only one of the two models has"):
        copy_to_stock(model, stock.tables)
    with pytest.raises(TypeError, match="not on the meta device"):
        copy_to_stock(model, stock.to("meta"))
