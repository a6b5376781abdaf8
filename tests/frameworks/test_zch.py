"""A ZCH table keeps its ids through ``from_pretrained``, weight averaging and offloading."""

import copy

import accelerate
import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.data import DataLoader
from transformers import PretrainedConfig, PreTrainedModel

import lowprec
from lowprec import zch
from tests.frameworks.jobs import Lit, lightning_trainer
from tests.tensor.drift import ulp

IDS = torch.tensor([-1, 2**60, 7, 0])
OPTIONS = {
    "default": {},
    "fp32": {"dtype": torch.float32},
    "fp16": {"dtype": torch.float16},
    "int8": {"dtype": torch.int8},
    "policies": {"eviction": zch.LFU(), "admission": zch.MinCount(2)},
    "on the CPU": {"device": "cpu"},
}


class Model(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self, config):
        super().__init__(config)
        self.head = nn.Linear(8, 1)
        if config.options is not None:
            self.table = lowprec.ZCHEmbedding(config.capacity, 8, **OPTIONS[config.options])
        self.post_init()


def train(table, ids=IDS):
    table.zero_grad()
    table(ids).square().sum().backward()
    torch.optim.SGD(table.parameters(), lr=0.1).step()


@pytest.mark.parametrize("options", OPTIONS)
def test_from_pretrained_restores_the_whole_table_and_it_trains(options, tmp_path):
    model = Model(PretrainedConfig(options=options, capacity=16))
    for _ in range(3):
        train(model.table)
    model.save_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert list(dict(loaded.table.named_parameters())) == ["weight"]
    assert not hasattr(loaded.table, "ids")
    before = loaded.table(IDS).detach()
    train(loaded.train().table)
    torch.testing.assert_close(loaded.table(IDS), 0.8 * before, rtol=0, atol=before.abs().max().item() / 64)


def test_table_that_the_checkpoint_lacks_starts_empty(tmp_path):
    Model(PretrainedConfig(options=None)).save_pretrained(tmp_path)
    table = Model.from_pretrained(tmp_path, config=PretrainedConfig(options="default", capacity=16)).table
    assert table.num_ids == 0
    assert 0 < table.train()(IDS).abs().max() <= table.init_range[1]


def test_from_pretrained_refuses_another_capacity(tmp_path):
    Model(PretrainedConfig(options="default", capacity=16)).save_pretrained(tmp_path)
    with pytest.raises((RuntimeError, ValueError), match=r"ignore_mismatched_sizes|cannot load"):
        Model.from_pretrained(tmp_path, capacity=32)


def test_offloaded_table_reads_the_same_vectors():
    model = nn.Sequential(lowprec.ZCHEmbedding(16, 8), nn.Linear(8, 1))
    train(model)
    expected = model.eval()(IDS)
    accelerate.cpu_offload(model, torch.device("cpu"))
    for _ in range(2):
        assert torch.equal(model(IDS), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_averaged_model_averages_each_id_from_when_it_came(dtype):
    table = lowprec.ZCHEmbedding(16, 8, dtype=dtype, init_range=(1, 2))
    average, expected = AveragedModel(table), {}
    for count in range(1, 5):
        train(table.train(), IDS[:count])
        average.update_parameters(table)
        for id_, vector in zip(IDS[:count].tolist(), table.eval()(IDS[:count]).detach(), strict=True):
            expected[id_] = expected.get(id_, vector).lerp(vector, 1 / count)
    assert average.module.num_ids == 4
    torch.testing.assert_close(
        average.eval()(IDS), torch.stack([*expected.values()]), rtol=3 * ulp(dtype), atol=0
    )


def test_lightnings_weight_averaging_saves_the_ids(tmp_path):
    trainer = lightning_trainer(max_epochs=1, callbacks=[pl.callbacks.WeightAveraging()])
    trainer.fit(Lit("zch"), DataLoader([{"ids": id_} for id_ in range(20)], batch_size=5))
    trainer.save_checkpoint(tmp_path / "average.ckpt")
    assert Lit.load_from_checkpoint(tmp_path / "average.ckpt", kind="zch").table.num_ids == 20


def test_table_that_evicts_is_averaged_only_while_its_ids_are_fixed():
    table = lowprec.ZCHEmbedding(4, 8, eviction=zch.LRU())
    train(table)
    average = AveragedModel(table)
    average.update_parameters(table)
    train(table, IDS + 1)
    with pytest.raises(RuntimeError, match="eviction policy"):
        average.update_parameters(table)
    assert average.module.contains(IDS).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8], ids=str)
def test_average_made_by_hand_is_never_saved_without_ids_but_a_snapshot_is(dtype):
    table = lowprec.ZCHEmbedding(16, 8, dtype=dtype)
    average, snapshot = copy.deepcopy(table), copy.deepcopy(table)
    train(table)
    average.weight.data.lerp_(table.weight.data, 0.5)
    with pytest.raises(RuntimeError, match="copy of a ZCH table whose weight has been written"):
        average.state_dict()
    assert not snapshot.state_dict()["occupied"].any()


def test_accelerate_loads_a_table_without_a_device_map_and_refuses_with_one(tmp_path):
    model, loaded = (nn.Sequential(lowprec.ZCHEmbedding(16, 8)) for _ in range(2))
    train(model)
    torch.save(model.state_dict(), path := str(tmp_path / "model.bin"))
    with pytest.raises(ValueError, match="does not have a parameter or a buffer named"):
        accelerate.load_checkpoint_and_dispatch(copy.deepcopy(loaded), path, {"": "cpu"})
    accelerate.load_checkpoint_and_dispatch(loaded, path)
    assert torch.equal(loaded.eval()(IDS), model(IDS))


def test_a_folder_with_the_vectors_under_weight_loads_with_the_mapping_that_its_error_names(tmp_path):
    model = Model(PretrainedConfig(options="default", capacity=16))
    train(model.table)
    state = {key.replace("vectors", "weight"): value for key, value in model.state_dict().items()}
    del state["table.last_digest"]
    model.save_pretrained(tmp_path, state_dict=state | {"table.format_version": torch.tensor(1)})
    with pytest.raises(ValueError, match="key_mapping"):
        Model.from_pretrained(tmp_path)
    loaded = Model.from_pretrained(tmp_path, key_mapping={r"table\.weight$": "table.vectors"})
    assert torch.equal(loaded.table(IDS), model.table(IDS))
