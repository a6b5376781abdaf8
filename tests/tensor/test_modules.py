"""Casting and moving a converted model, and the way back to plain tensors."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import lowprec
from lowprec import dequantize_
from tests.tensor.drift import STORAGES, assert_stored, assert_trains, converted, same_bits, table, ulp
from tests.tensor.test_reads import Widest

pytestmark = pytest.mark.usefixtures("device")

CASTS = {
    "to its device": (lambda m: m.to(torch.get_default_device()), torch.float32),
    "float": (nn.Module.float, torch.float32),
    "half": (nn.Module.half, torch.float16),
    "bfloat16": (nn.Module.bfloat16, torch.bfloat16),
    "double": (nn.Module.double, torch.float64),
    "to both": (lambda m: m.to(torch.get_default_device(), torch.bfloat16), torch.bfloat16),
    "type": (lambda m: m.type(torch.float64), torch.float64),
    "there and back": (lambda m: m.half().double().bfloat16().float(), torch.float32),
}


def tied():
    model = nn.Sequential(table(), nn.Linear(32, 256))
    model[1].weight = model[0].weight
    return model


@contextlib.contextmanager
def swapping(is_on):
    torch.__future__.set_swap_module_params_on_conversion(is_on)
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.filterwarnings("ignore:.*eps underflows")
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("name", CASTS)
def test_cast_changes_the_reported_dtype_and_nothing_else(name, storage, swaps):
    cast, dtype = CASTS[name]
    model, calls = converted(tied(), storage), []
    weight = model[0].weight
    nn.init.normal_(weight)
    weight.note, weight.grad = "kept", torch.ones(256, 32)
    weight.register_hook(lambda grad: calls.append(grad.dtype))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    optimizer = torch.optim.SGD([weight], lr=ulp(storage) / 8)
    before, address = weight.stored.clone(), weight.stored.data_ptr()

    with swapping(swaps):
        assert cast(model) is model
    assert model[0].weight is model[1].weight is weight
    assert weight.dtype == weight.grad.dtype == model(torch.arange(3)).dtype == dtype
    assert same_bits(weight, before)
    assert (weight.stored.data_ptr(), weight.note) == (address, "kept")
    assert_trains(model[0], storage, optimizer=optimizer)
    assert calls == [dtype, "accumulated"] * 16


def test_shallow_copy_of_a_module_casts_itself():
    twin = copy.copy(converted(table()))
    assert twin.double() is twin
    assert_trains(twin)


def test_cast_builds_no_wide_table():
    module = converted(table()).bfloat16()
    with Widest() as widest:
        module.float()
    assert widest.numel == 0


def test_move_that_changes_nothing_works_between_forward_and_backward():
    module = converted(table())
    loss, view = module(torch.arange(256)).sum(), module.weight[0]
    module.to(torch.get_default_device())
    loss.backward()
    assert (module.weight.grad == 1).all()
    assert view.data_ptr() == module.weight.data_ptr()


def test_half_warns_of_eps_and_fp8_is_refused():
    module = converted(table())
    with pytest.warns(UserWarning, match="eps underflows"):
        module.half()
    with pytest.raises(TypeError, match=r"cannot report torch\.float8_e5m2"):
        module.to(torch.float8_e5m2)
    assert_trains(module.float())


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("built_on_meta", [True, False])
def test_model_from_the_meta_device_trains_like_one_that_never_was_there(storage, built_on_meta):
    with torch.device("meta" if built_on_meta else torch.get_default_device()):
        model = converted(tied(), storage)
    model[0].weight.note = "kept"
    model.to("meta", torch.float64).float()
    assert model(torch.arange(3, device="meta")).shape == (3, 256)
    model.to_empty(device=torch.get_default_device())
    assert model[1].weight is model[0].weight
    assert model[0].weight.note == "kept"
    twin = converted(tied(), storage)
    for each in (model, twin):
        each[0].reset_parameters()
        assert_trains(each[0], storage)
    assert same_bits(model[0].weight, twin[0].weight)


def test_huge_table_converts_on_the_meta_device():
    module = converted(nn.EmbeddingBag(10**10, 128, device="meta"))
    assert module.weight.nbytes == 10**10 * 128 * 2


def test_deleted_model_frees_its_table_without_the_garbage_collector():
    module = converted(table()).to(torch.get_default_device())
    stored = weakref.ref(module.weight.stored)
    gc.disable()
    try:
        del module
        assert stored() is None
    finally:
        gc.enable()


def test_zch_table_keeps_its_ids_and_storage_through_a_cast():
    module, ids = lowprec.ZCHEmbedding(256, 32, seed=0), torch.tensor([-1, 2**50])
    expected = module(ids).detach().double()
    assert torch.equal(module.double().eval()(ids), expected)
    assert_stored(module.weight)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float64])
def test_dequantize_gives_a_plain_model_with_its_ties_hooks_and_optimizer(dtype):
    model, calls = converted(tied()), []
    weight = model[0].weight
    nn.init.normal_(weight)
    weight.register_hook(calls.append)
    weight.grad = torch.ones(256, 32)
    optimizer, values = torch.optim.SGD([weight], lr=1), weight.stored.clone()

    dequantize_(model, dtype)
    assert model[0].weight is model[1].weight is weight
    assert type(weight) is nn.Parameter
    assert torch.equal(weight, values)
    assert weight.dtype == (dtype or torch.float32)
    model[0](torch.arange(256)).sum().backward()
    optimizer.step()
    assert len(calls) == 1
    assert torch.equal(weight, values.to(weight.dtype) - 2)
    assert b"lowprec" not in pickle.dumps(copy.deepcopy(model))
    assert_trains(converted(model.float())[0])


def test_dequantize_refuses_a_dtype_that_cannot_hold_the_values():
    model = converted(nn.Sequential(table(), table()))
    model[1].weight.data.fill_(1e6)
    with pytest.raises(ValueError, match=r"1\.weight holds .* overflow"):
        dequantize_(model, torch.float16)
    with pytest.raises(ValueError, match="16 bits or more"):
        dequantize_(model, torch.int8)
    assert_stored(model[0].weight)
