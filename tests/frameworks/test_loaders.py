"""accelerate's offloading and loaders, transformers' ``from_pretrained``, and torchao's saved configs."""

import copy
import json
import subprocess
import sys

import accelerate
import pytest
import safetensors.torch
import torch
from torch import nn
from torchao.core.config import config_from_dict, config_to_dict
from torchao.quantization import FqnToConfig, Int8WeightOnlyConfig, quantize_
from transformers import GPT2Config, GPT2LMHeadModel, PretrainedConfig, PreTrainedModel, TorchAoConfig

import lowprec
from lowprec import SRTensor, stochastic_rounding_config
from tests.tensor.drift import STORAGES, assert_stored, assert_trains, converted, same_bits

IDS = torch.arange(8)[None]


def tower(storage=torch.bfloat16):
    return converted(nn.Sequential(nn.Embedding(256, 32), nn.Linear(32, 4)), storage)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("where", ["cpu", "disk"])
def test_offloaded_model_gives_the_same_outputs_and_comes_back_converted(where, storage, tmp_path):
    model = tower(storage)
    expected = model(IDS).detach()
    if where == "cpu":
        accelerate.cpu_offload(model, torch.device("cpu"))
    else:
        accelerate.disk_offload(model, tmp_path, torch.device("cpu"))
    for _ in range(2):
        assert model[0].weight.is_meta
        assert torch.equal(model(IDS), expected)
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_trains(model[0], storage)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("device_map", [{"": "cpu"}, "auto"], ids=str)
def test_model_that_is_built_empty_and_dispatched_stays_converted(device_map, storage, tmp_path):
    model = tower(storage)
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    with accelerate.init_empty_weights():
        loaded = tower(storage)
        loaded[0].weight = loaded[0].weight  # as a tie would
    loaded = accelerate.load_checkpoint_and_dispatch(loaded, str(tmp_path / "model.safetensors"), device_map)
    assert torch.equal(loaded(IDS), model(IDS))
    assert_trains(loaded[0], storage)


def test_requires_grad_is_refused_where_no_weight_is_being_replaced():
    with pytest.raises(TypeError, match=r"use nn\.Parameter"):
        SRTensor(torch.ones(2).bfloat16(), requires_grad=True)


class Converted(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.table, self.head = nn.Embedding(256, 32), nn.Linear(32, 1)
        quantize_(self, stochastic_rounding_config(state_dtype=torch.bfloat16))
        self.post_init()

    def forward(self, ids):
        return self.head(self.table(ids))


def test_model_that_converts_itself_comes_back_from_pretrained_with_fresh_noise(tmp_path):
    model = Converted(PretrainedConfig())
    assert_trains(model.table)
    model.save_pretrained(tmp_path)
    loaded = Converted.from_pretrained(tmp_path)
    assert torch.equal(loaded(IDS), model(IDS))
    assert_stored(torch.zeros_like(loaded.table.weight))
    assert lowprec.get_rng_state(loaded)["table.weight"][2] > lowprec.get_rng_state(model)["table.weight"][2]
    assert_trains(loaded.table)


@pytest.mark.parametrize(
    "config",
    [
        lambda: stochastic_rounding_config(torch.float16, state_dtype=torch.bfloat16, seed=3),
        lambda: FqnToConfig({"table": stochastic_rounding_config(seed=-1)}),
    ],
)
def test_config_survives_torchaos_serialisation(config):
    assert config_from_dict(json.loads(json.dumps(config_to_dict(config())))) == config()


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    sizes = {"vocab_size": 256, "n_positions": 16, "n_embd": 32, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    model.save_pretrained(folder := tmp_path_factory.mktemp("gpt2"))
    return model, folder


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (lambda: TorchAoConfig(stochastic_rounding_config()), ["wte", "wpe"]),
        (lambda: TorchAoConfig(stochastic_rounding_config(), None, True), ["wte", "wpe"]),
        (lambda: TorchAoConfig(stochastic_rounding_config(), modules_to_not_convert=["wpe"]), ["wte"]),
        (lambda: TorchAoConfig(FqnToConfig({"transformer.wte": stochastic_rounding_config()})), ["wte"]),
    ],
)
def test_torchao_config_gives_a_tied_model_that_trains_and_is_saved_converted(
    gpt2, config, expected, tmp_path
):
    plain, folder = gpt2
    model = GPT2LMHeadModel.from_pretrained(folder, quantization_config=config())
    model.save_pretrained(tmp_path)
    for each in (model, GPT2LMHeadModel.from_pretrained(tmp_path)):
        names = [name for name, weight in each.named_parameters() if isinstance(weight, SRTensor)]
        assert names == [f"transformer.{name}.weight" for name in expected]
        assert all(weight.requires_grad and weight.dtype == torch.float32 for weight in each.parameters())
        assert each.lm_head.weight is each.transformer.wte.weight
        assert same_bits(each.lm_head.weight, plain.lm_head.weight.bfloat16())
        assert_trains(each.transformer.wte)


def test_config_that_was_made_before_transformers_was_imported_converts_the_embeddings(gpt2, tmp_path):
    saved = GPT2LMHeadModel.from_pretrained(
        gpt2[1], quantization_config=TorchAoConfig(stochastic_rounding_config())
    )
    saved.save_pretrained(tmp_path)
    script = """
import sys, lowprec
config = lowprec.stochastic_rounding_config()
assert "transformers" not in sys.modules
from transformers import TorchAoConfig
wrapped = TorchAoConfig(config)
from transformers import GPT2LMHeadModel as Model
converted = Model.from_pretrained(sys.argv[1], quantization_config=wrapped)
for model in converted, Model.from_pretrained(sys.argv[2]):
    print(type(model.transformer.wte.weight).__name__)
"""
    command = [sys.executable, "-c", script, gpt2[1], tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.split()) == (0, ["SRTensor"] * 2), done.stderr


@pytest.mark.parametrize("storage", [torch.int8, torch.int4], ids=str)
def test_packed_rows_load_from_floats_and_from_their_own_form(gpt2, storage, tmp_path):
    plain, folder = gpt2
    expected = converted(copy.deepcopy(plain), storage).lm_head.weight.stored
    config = TorchAoConfig(stochastic_rounding_config(storage))
    model = GPT2LMHeadModel.from_pretrained(folder, quantization_config=config)
    model.save_pretrained(tmp_path)
    for each in (model, GPT2LMHeadModel.from_pretrained(tmp_path)):
        assert each.lm_head.weight is each.transformer.wte.weight
        assert each.lm_head.weight.requires_grad
        assert torch.equal(each.lm_head.weight.stored, expected)


def test_value_that_would_overflow_fp16_is_refused_and_not_loaded_as_infinity(gpt2, tmp_path):
    model = copy.deepcopy(gpt2[0])
    model.lm_head.weight.data[0, 0] = 1e6
    model.save_pretrained(tmp_path)
    config = TorchAoConfig(stochastic_rounding_config(torch.float16))
    with pytest.raises(ValueError, match="would overflow in float16"):
        GPT2LMHeadModel.from_pretrained(tmp_path, quantization_config=config)


def test_packed_rows_are_offloaded_and_dispatched_as_they_are(tmp_path):
    model = tower(torch.int8)
    expected, stored = model(IDS).detach(), model[0].weight.stored.clone()
    safetensors.torch.save_model(model, path := str(tmp_path / "model.safetensors"))
    with accelerate.init_empty_weights():
        loaded = tower(torch.int8)
    accelerate.load_checkpoint_and_dispatch(loaded, path, {"": "cpu"})
    assert torch.equal(loaded[0].weight.stored, stored)
    assert torch.equal(accelerate.cpu_offload(model, torch.device("cpu"))(IDS), expected)


class Narrow(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config, pack=False):
        super().__init__(config)
        self.table, self.head = nn.Embedding(16, 3), nn.Linear(3, 1)
        int8 = stochastic_rounding_config(torch.int8)
        quantize_(self, FqnToConfig({"table": int8}) if pack else int8, None)
        self.post_init()


@pytest.mark.parametrize("loader", ["torch", "transformers", "accelerate"])
def test_narrow_table_that_was_saved_packed_loads_as_bf16(loader, tmp_path):
    saved = Narrow(PretrainedConfig(), pack=True)
    saved.save_pretrained(tmp_path)
    if loader == "torch":
        (model := Narrow(PretrainedConfig())).load_state_dict(saved.state_dict())
    elif loader == "transformers":
        model = Narrow.from_pretrained(tmp_path)
    else:
        with accelerate.init_empty_weights():
            model = Narrow(PretrainedConfig())
        accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), {"": "cpu"})
    assert same_bits(model.table.weight, saved.table.weight.bfloat16())
    assert model.table.weight.requires_grad


def test_config_that_mixes_ours_with_others_is_refused_and_names_the_way(gpt2):
    mixed = FqnToConfig({"transformer.wte": stochastic_rounding_config(), "lm_head": Int8WeightOnlyConfig()})
    with pytest.raises(ValueError, match="and then call quantize_"):
        GPT2LMHeadModel.from_pretrained(gpt2[1], quantization_config=TorchAoConfig(mixed))


def test_named_configs_that_were_made_before_transformers_was_imported_are_refused(gpt2):
    script = """
import sys, lowprec
from torchao.quantization import FqnToConfig
config = FqnToConfig({"transformer.wte": lowprec.stochastic_rounding_config()})
from transformers import GPT2LMHeadModel, TorchAoConfig
GPT2LMHeadModel.from_pretrained(sys.argv[1], quantization_config=TorchAoConfig(config, None, True))
"""
    done = subprocess.run(
        [sys.executable, "-c", script, gpt2[1]], capture_output=True, text=True, timeout=200
    )
    assert done.returncode
    assert "import transformers before you make the configs" in done.stdout + done.stderr


def test_empty_packed_weight_has_the_shape_of_its_values():
    shape = converted(nn.Embedding(16, 32, device="meta"), torch.int8).weight.shape
    assert shape == torch.empty(shape).shape == (16, 32)
    assert (shape != (16, 31), shape[1:], shape.numel()) == (True, (32,), 512)
