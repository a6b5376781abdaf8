"""Averaging through a state dict cannot be right, so it raises. All else works as with plain tensors."""

import copy
import io

import pytest
import safetensors.torch
import torch

from tests.io.support import Model, answers, train, trainable
from tests.zch.support import assert_same

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8], ids=str)

UPDATES = {
    "mul_": lambda mean, new: mean.mul_(0.9).add_(new, alpha=0.1),
    "lerp_": lambda mean, new: mean.lerp_(new, 0.1),
    "operator": lambda mean, new: mean.__isub__(0.1 * (mean - new)),
    "copy_": lambda mean, new: mean.copy_(0.9 * mean + 0.1 * new),
    "data": lambda mean, new: mean.data.copy_(0.9 * mean.float() + 0.1 * new.float()),
    "assigning data": lambda mean, new: setattr(mean, "data", 0.9 * mean.data + 0.1 * new.data),
    "flattened": lambda mean, new: mean.copy_((0.9 * mean.flatten() + 0.1 * new.flatten()).view_as(mean)),
    "clamp_": lambda mean, new: mean.clamp_(0, 1),
    "foreach": lambda mean, new: torch._foreach_lerp_([mean], [new], 0.1),
}


@pytest.mark.parametrize("key", ["converted.weight", "tables.a.vectors"])
@pytest.mark.parametrize("name", UPDATES)
def test_an_update_of_a_state_dicts_table_raises_and_changes_nothing(dtype, key, name):
    mean, new = Model(dtype=dtype), Model(dtype=dtype, seed=1)
    before = answers(mean)
    with pytest.raises(RuntimeError, match="AveragedModel"):
        UPDATES[name](mean.state_dict()[key], new.state_dict()[key])
    assert answers(mean) == before


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_saved_copied_and_loaded_as_plain_tensors_are(dtype, assign):
    model, optimizer = trainable(dtype=dtype)
    train(model, optimizer, 0)
    state = model.state_dict()
    torch.save(state, buffer := io.BytesIO())
    reopened = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert {type(value) for value in reopened.values()} == {torch.Tensor}
    assert_same(state["converted.weight"].float() * 2, reopened["converted.weight"].float() * 2)
    for each in (reopened, copy.deepcopy(state), safetensors.torch.load(safetensors.torch.save(state))):
        other = Model(dtype=dtype, seed=1)
        other.load_state_dict(each, assign=assign)
        assert answers(other) == answers(model)


def test_a_zch_table_refuses_vectors_that_were_averaged_in_float32_too(dtype):
    model = Model(dtype=dtype)
    state, key = model.state_dict(), "tables.a.vectors"
    with pytest.raises(RuntimeError, match="AveragedModel"):
        model.load_state_dict(state | {key: (state[key].float() + state[key].float()) / 2})
