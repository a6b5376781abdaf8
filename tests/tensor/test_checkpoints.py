import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn, optim
from torchao.quantization import FqnToConfig, quantize_

import lowprec
from lowprec import get_rng_state, set_rng_state, stochastic_rounding_config
from lowprec.tensor.saved_guard import TableValues
from tests.tensor.drift import STORAGES, assert_stored, assert_trains, converted, same_bits, table
from tests.tensor.test_modules import swapping, tied
from tests.tensor.test_subclass import through_torch_save

pytestmark = pytest.mark.usefixtures("device")

BF16 = torch.bfloat16


def tower():
    return nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 1))


@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_state_dict_has_the_same_keys_and_the_plain_storage_itself(storage):
    model = converted(tower(), storage)
    state = model.state_dict()
    assert list(state) == list(tower().state_dict())
    assert (type(state["0.weight"]), state["0.weight"].dtype) == (TableValues, storage)
    assert state["0.weight"].data_ptr() == model[0].weight.stored.data_ptr()
    assert model.state_dict(keep_vars=True)["0.weight"] is model[0].weight


def tie_after_conversion(model):
    model[1].weight = nn.Parameter(torch.ones(256, 32))
    model[1].weight = converted(model)[0].weight


ROUTES = {
    "default": converted,
    "by name": lambda m: quantize_(m, FqnToConfig({"0": stochastic_rounding_config()}), filter_fn=None),
    "only the embedding is passed": lambda m: converted(m[0]),
    "tied afterwards": tie_after_conversion,
}


@pytest.mark.parametrize("route", ROUTES)
def test_linear_layer_tied_to_a_table_saves_plain_and_loads_converted(route):
    model = tied()
    ROUTES[route](model)
    state = model.state_dict()
    assert [(type(state[key]), state[key].dtype) for key in ("0.weight", "1.weight")] == [
        (TableValues, BF16)
    ] * 2
    model.load_state_dict(tied().state_dict(), assign=True)
    assert_stored(model[1].weight)


LOAD_WITHOUT_LOWPREC = """
import sys, torch
sys.modules["lowprec"] = None
saved = torch.load(sys.argv[1], weights_only=True)
model = torch.nn.Sequential(torch.nn.Embedding(256, 32), torch.nn.Linear(32, 1))
model.load_state_dict(saved["model"])
assert torch.equal(model(torch.arange(256)), saved["output"])
assert saved["optimizer"]["state"][0]["exp_avg"].dtype == torch.bfloat16
"""


@pytest.mark.no_gpu
def test_checkpoint_loads_where_lowprec_cannot_be_imported(tmp_path):
    model = converted(tower(), state_dtype=BF16)
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, range(2))
    saved = {**checkpoint(model, optimizer), "output": model(torch.arange(256))}
    torch.save(saved, tmp_path / "saved.pt")
    subprocess.run(
        [sys.executable, "-c", LOAD_WITHOUT_LOWPREC, tmp_path / "saved.pt"], check=True, timeout=120
    )


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("how", ["copy", "assign", "assign on meta", "swap", "swap and assign"])
@pytest.mark.parametrize("saved_dtype", [torch.float32, *STORAGES], ids=str)
def test_plain_checkpoint_loads_to_nearest_and_the_model_stays_converted(storage, how, saved_dtype):
    with torch.device("meta" if "meta" in how else torch.get_default_device()):
        model = converted(tower(), storage)
    state, noise = tower().state_dict(), get_rng_state(model)
    state["0.weight"] = saved = state["0.weight"].to(saved_dtype)
    with swapping("swap" in how):
        model.load_state_dict(state, assign="assign" in how)
    assert state["0.weight"] is saved
    assert same_bits(model[0].weight, saved.to(storage))
    assert model[0].weight.dtype == torch.float32
    torch.testing.assert_close(get_rng_state(model), noise)
    assert_trains(model[0], storage)


def test_checkpoint_that_does_not_fit_is_refused_by_name():
    module = converted(table(), torch.float16)
    before = module.weight.stored.clone()
    with pytest.raises(ValueError, match=r"the checkpoint's weight holds 1e\+06, which would overflow"):
        module.load_state_dict({"weight": torch.full((256, 32), 1e6)})
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        module.load_state_dict({"weight": torch.ones(3, 32)})
    assert same_bits(module.weight, before)


def test_safetensors_saves_and_loads_a_tied_model(tmp_path):
    model, other = converted(tied()), converted(tied())
    nn.init.normal_(model[0].weight)
    safetensors.torch.save_model(model, tmp_path / "model")
    safetensors.torch.load_model(other, tmp_path / "model")
    assert same_bits(other[1].weight, model[0].weight)
    assert (tmp_path / "model").stat().st_size < 256 * 32 * 2 + 256 * 4 + 512
    assert_trains(other[0])


def test_safetensors_refuses_the_subclass_rather_than_misread_it():
    with pytest.raises(RuntimeError):
        safetensors.torch.save({"weight": converted(table()).weight.detach()})


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        chance = torch.Generator("cpu").manual_seed(step)
        ids = torch.randint(256, (200,), generator=chance, device="cpu").to(torch.get_default_device())
        (model(ids).float() - 1).square().mean().backward()
        optimizer.step()


def checkpoint(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "noise": get_rng_state(model)}


class OwnAdam(optim.Adam):
    pass


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.01, momentum=0.9),
    "Adagrad": optim.Adagrad,
    "AdamW": lambda p: optim.AdamW(p, eps=1e-4),
    "AdamW foreach": lambda p: optim.AdamW(p, foreach=True),
    "AdamW fused": lambda p: optim.AdamW(p, fused=True, amsgrad=True),
    "a subclass": OwnAdam,
    "lowprec": lowprec.optim.AdamW,
}


@pytest.mark.filterwarnings("ignore:.*eps underflows")
@pytest.mark.parametrize("saved_at", [0, 1, 3])
@pytest.mark.parametrize(
    ("name", "model_dtype", "state_dtype"),
    [
        *((name, torch.float32, state_dtype) for name in OPTIMIZERS for state_dtype in (torch.float32, BF16)),
        *(("AdamW", model_dtype, torch.float32) for model_dtype in STORAGES),
    ],
    ids=str,
)
def test_resume_is_exact_with_the_noise_state_and_not_without(name, model_dtype, state_dtype, saved_at):
    def start(seed):
        model = converted(tower().to(model_dtype), state_dtype=state_dtype, seed=seed)
        return model, OPTIMIZERS[name](model.parameters())

    model, optimizer = start(0)
    train(model, optimizer, range(saved_at))
    saved = through_torch_save(checkpoint(model, optimizer), weights_only=True)
    train(model, optimizer, range(saved_at, 6))

    for restores_noise in (True, False):
        resumed, optimizer = start(1)
        resumed.load_state_dict(saved["model"])
        optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
        if restores_noise:
            set_rng_state(resumed, saved["noise"])
        train(resumed, optimizer, range(saved_at, 6))
        assert same_bits(resumed[0].weight, model[0].weight) == restores_noise


def test_bf16_optimizer_state_is_saved_plain_and_stays_stochastic():
    model = converted(tower(), state_dtype=BF16)
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer, range(1))
    saved = optimizer.state_dict()["state"][0]
    for name in ("exp_avg", "exp_avg_sq"):
        assert type(saved[name]) is torch.Tensor
        assert_stored(optimizer.state[model[0].weight][name])
        assert same_bits(saved[name], optimizer.state[model[0].weight][name])


@pytest.mark.parametrize(
    ("state", "error"),
    [
        ({"0.weight": torch.ones(4, dtype=torch.int64)}, r"but the model's are \['0.weight', '1.weight'\]"),
        (
            {"0.weight": torch.ones(4, dtype=torch.int64), "1.weight": torch.ones(4)},
            "must be an int64 tensor",
        ),
        (torch.ones(4), "must be the dict"),
    ],
)
def test_noise_state_of_another_model_is_refused_whole(state, error):
    model = converted(nn.Sequential(table(), table()))
    before = get_rng_state(model)
    with pytest.raises((TypeError, ValueError), match=error):
        set_rng_state(model, state)
    torch.testing.assert_close(get_rng_state(model), before)
