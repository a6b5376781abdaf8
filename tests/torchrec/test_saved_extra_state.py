import tarfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from lowprec import freeze
from lowprec.torchrec import load, save, shard
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import Remembering

VOCABULARY = {"words": {"a": 1, "b": 2}, 7: (None, [])}


@pytest.mark.parametrize(
    ("saved", "fresh"),
    [(VOCABULARY, {"words": {}}), (None, {"a": 1}), ({}, None), (torch.ones(3), torch.ones(0))],
)
def test_extra_state_comes_back_whatever_the_new_model_starts_with(tmp_path, saved, fresh):
    save(tmp_path, nn.Sequential(Remembering(saved)))
    model = nn.Sequential(Remembering(fresh))
    assert repr(freeze(model, checkpoint=tmp_path)[0].value) == repr(saved)
    assert model[0].value is fresh
    load(tmp_path, model)
    assert repr(model[0].value) == repr(saved)


@on_ranks(2)
def test_every_rank_gets_it(tmp_path):
    save(tmp_path, shard(Remembering(VOCABULARY)))
    load(tmp_path, model := shard(Remembering({})))
    assert model.module.value == VOCABULARY


def test_a_saved_example_of_format_2_opens(tmp_path):
    """Never write it again."""
    with tarfile.open(Path(__file__).with_name("extra_state.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    load(tmp_path / "saved", model := Remembering(None))
    assert model.value == VOCABULARY
    assert model.table.export_rows()[1].tolist() == [[1, 2]]


def test_it_must_be_in_both_the_checkpoint_and_the_model(tmp_path):
    models = {"with": Remembering(1), "without": nn.ModuleDict({"table": Remembering(1).table})}
    for name, model in models.items():
        save(tmp_path / name, model)
    for name, model in zip(models, reversed(models.values()), strict=True):
        with pytest.raises(ValueError, match="_extra_state; is it another model's"):
            load(tmp_path / name, model)
        with pytest.raises(ValueError, match="_extra_state; is it another model's"):
            freeze(model, checkpoint=tmp_path / name)


def test_entries_that_dcp_holds_apart_are_put_together(tmp_path):
    dcp.save(
        {"model": Remembering({"a": 1, "b": {"c": 2}}).state_dict()}, checkpoint_id=tmp_path, no_dist=True
    )
    load(tmp_path, model := Remembering({"a": 0}))
    assert model.value == {"a": 1, "b": {"c": 2}}
