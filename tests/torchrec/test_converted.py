"""A stock collection that ``quantize_`` has converted runs as one group, and gives what torchrec would."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torchao.quantization import quantize_
from torchrec import DataType, EmbeddingBagCollection, EmbeddingCollection, PoolingType

import lowprec
from tests.torchrec.samples import bag_configs, examples, jagged, loss_of, ones, sequence_configs, vectors

pytestmark = pytest.mark.usefixtures("device")

BUILDS = {
    "sum": lambda: EmbeddingBagCollection(bag_configs(data_type=DataType.FP32)),
    "mean": lambda: EmbeddingBagCollection(bag_configs(data_type=DataType.FP32, pooling=PoolingType.MEAN)),
    "weighted": lambda: EmbeddingBagCollection(bag_configs(data_type=DataType.FP32), is_weighted=True),
    "sequence": lambda: EmbeddingCollection(sequence_configs(data_type=DataType.FP32)),
}
OPTIMIZERS = {
    "stock": lambda model: torch.optim.Adam(model.parameters(), 0.1),
    "by rows": lambda model: lowprec.optim.RowwiseAdagrad(model.parameters(), 0.1, sparse_step=True),
}


def converted(kind="sum", dtype=torch.bfloat16):
    torch.manual_seed(0)
    quantize_(model := BUILDS[kind](), lowprec.stochastic_rounding_config(dtype=dtype))
    return model


def batch(seed=0):
    return jagged(examples(9, seed, range(101)), ["bought", "user", "seen"])


def is_grouped(model):
    return "_Read" in model(batch()).values().grad_fn.name()


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)
@pytest.mark.parametrize("kind", BUILDS)
def test_it_trains_to_the_bits_of_torchrecs_own_forward(kind, dtype, optimizer, device):
    if device.type != "cpu" and optimizer == "by rows":
        pytest.skip("a GPU adds up the gradients of a table's features in another order")
    model, stock = converted(kind, dtype), converted(kind, dtype)
    assert type(model) is type(BUILDS[kind]())
    del stock.forward
    optimizers = [OPTIMIZERS[optimizer](each) for each in (model, stock)]
    for seed in range(3):
        outputs = [each(batch(seed)) for each in (model, stock)]
        torch.testing.assert_close(*map(vectors, outputs), rtol=0, atol=0)
        for output, own in zip(outputs, optimizers, strict=True):
            own.zero_grad()
            loss_of(output).backward()
            own.step()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_a_hook_on_a_table_is_still_called():
    model, calls = converted(), []
    assert is_grouped(model)
    with model.embedding_bags["users"].register_forward_hook(lambda *_: calls.append(1)):
        model(batch())
    assert calls == [1, 1] and is_grouped(model)


def test_options_that_are_set_on_a_table_later_are_obeyed():
    model = converted()
    model.embedding_bags["films"].padding_idx = 3
    pooled = model(ones(user=[3], seen=[3], bought=[4]))
    assert not pooled["seen@films"].any() and pooled["seen@users"].any() and pooled["bought"].any()


@pytest.mark.parametrize("stray", [-1, 101])
@pytest.mark.no_gpu
def test_an_id_outside_its_table_is_refused(stray):
    with pytest.raises(IndexError, match=str(stray)):
        converted()(ones(user=[1], seen=[2], bought=[stray]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_reads_its_own_tables(duplicate):
    model = converted()
    other, expected = duplicate(model), model(batch()).values()
    with torch.no_grad():
        for weight in model.parameters():
            weight.zero_()
    assert is_grouped(other) and torch.equal(other(batch()).values(), expected)


def test_dequantizing_gives_the_stock_forward_back():
    model = converted()
    expected = model(batch()).values()
    lowprec.dequantize_(model)
    assert "forward" not in vars(model)
    torch.testing.assert_close(model(batch()).values(), expected)


def test_it_is_freed_without_the_garbage_collector():
    model = converted()
    model(batch())
    alive = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert alive() is None
    finally:
        gc.enable()
