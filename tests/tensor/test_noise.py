"""An average in a copy of a weight is unbiased, and taking a copy changes nothing for the weight."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import lowprec
from tests.tensor.drift import START, assert_follows, constant, converted, same_bits, table, ulp

pytestmark = pytest.mark.usefixtures("device")

BF16 = torch.bfloat16


def built_again(fill):
    def derive(model):
        twin = converted(table())
        fill(twin, model)
        return twin.weight

    return derive


def assign_data(twin, model):
    twin.weight.data = model.weight.data.clone()


COPIES = {
    "clone": lambda m: m.weight.clone().detach(),
    "clone of a clone": lambda m: m.weight.data.clone().clone(),
    "to": lambda m: m.weight.data.to(torch.get_default_device(), copy=True),
    "contiguous": lambda m: m.weight.data.T.contiguous().view(256, 32),
    "empty_like": lambda m: torch.empty_like(m.weight).copy_(m.weight.data),
    "new_zeros": lambda m: m.weight.new_zeros(256, 32).add_(m.weight.data),
    "deepcopy": lambda m: copy.deepcopy(m).weight,
    "deepcopy of the data": lambda m: copy.deepcopy(m.weight.data),
    "deepcopy, then a cast": lambda m: (
        copy.deepcopy(m).to(torch.get_default_device()).double().float().weight
    ),
    "deepcopy, then a pickle": lambda m: pickle.loads(pickle.dumps(copy.deepcopy(m))).weight,
    "pickle": lambda m: pickle.loads(pickle.dumps(m)).weight,
    "built again": lambda m: converted(table()).weight,
    "AveragedModel": lambda m: AveragedModel(m).module.weight,
    "load_state_dict": built_again(lambda twin, m: twin.load_state_dict(m.state_dict())),
    "copy_": built_again(lambda twin, m: twin.weight.data.copy_(m.weight.data)),
    "data =": built_again(assign_data),
}


def stepper(model, lr=None, kind=torch.optim.SGD):
    model.weight.grad = torch.ones(model.weight.shape)
    return kind(model.parameters(), lr=lr or ulp(BF16) / 16).step


def move_towards(shadow, weight):
    shadow.sub_(0.1 * (shadow - weight))


def z_of_average(model, shadow, update=move_towards, kind=torch.optim.SGD):
    """Return the error of a running average, in standard errors."""
    step, exact = stepper(model, kind=kind), shadow.detach().double()
    for _ in range(40):
        step()
        with torch.no_grad():
            update(shadow, model.weight)
            exact.lerp_(model.weight.double(), 0.1)
    error = shadow.detach().double() - exact
    return abs(error.mean() / error.std() * error.numel() ** 0.5)


@pytest.mark.parametrize("name", COPIES)
def test_running_average_in_a_copy_is_unbiased(name):
    model = converted(table())
    shadow = COPIES[name](model)
    assert isinstance(shadow, lowprec.SRTensor)
    assert z_of_average(model, shadow) < 4
    assert z_of_average(model, COPIES[name](model), kind=lowprec.optim.SGD) < 4


@pytest.mark.parametrize("storage", [BF16, torch.int8, torch.int4], ids=str)
@pytest.mark.parametrize("name", ["clone", "to", "deepcopy"])
def test_copy_rounds_as_its_weight_only_while_their_values_are_the_same(name, storage):
    model = converted(nn.Embedding(256, 32), storage)
    same, other, step = COPIES[name](model), COPIES[name](model), torch.randn(256, 32) / 20
    exact = model.weight.detach() + step
    for each, change in ((same, step), (other, step + 1e-6), (model.weight, step)):
        each.data.add_(change)
    assert torch.equal(same, model.weight)
    errors = torch.stack([(each.detach() - exact).view(-1).sign() for each in (other, model.weight)])
    # An element's errors agree more often than not even with independent noise, but never always.
    assert torch.corrcoef(errors)[0, 1] < 0.6


def test_the_same_measure_rejects_an_average_with_the_weights_very_noise():
    def in_a_fused_step(shadow, weight):
        shadow.grad = shadow - weight
        lowprec.optim.SGD([shadow], lr=0.1).step()

    shadow = nn.Parameter(constant(256, 32))
    assert z_of_average(converted(table()), shadow, in_a_fused_step, lowprec.optim.SGD) > 8


@pytest.mark.parametrize("name", ["clone", "deepcopy"])
def test_compiled_average_is_unbiased(name):
    torch.compiler.reset()
    model = converted(table())
    update = torch.compile(lambda mean, weight: mean.sub_(0.1 * (mean - weight)), backend="aot_eager")
    assert z_of_average(model, COPIES[name](model), update) < 4


@pytest.mark.parametrize("compiles", [False, True])
def test_clones_that_are_updated_and_brought_back_never_repeat_their_noise(compiles):
    torch.compiler.reset()

    def updated(weight):
        return weight.clone().add_(5e-4).clone().add_(5e-4)

    update = torch.compile(updated, backend="aot_eager", fullgraph=True) if compiles else updated
    weight = constant(10_000)
    for _ in range(40):
        weight.copy_(update(weight))
    assert_follows(weight, START + 40e-3, BF16, 80)


def run(model, steps, between=lambda model: None, shadow=None):
    """Train by updating a clone, as some optimizers do, and keep an average."""
    between(model)
    shadow = copy.deepcopy(model) if shadow is None else shadow
    for _ in range(steps):
        model.weight.data.copy_(model.weight.data.clone().add_(1e-3))
        shadow.weight.data.lerp_(model.weight.data, 0.3)
        between(model)
    return model, shadow


def evaluate_other_weights(model):
    backup = model.weight.data.clone()
    model.weight.data.copy_(constant(256, 32, seed=5))
    model.weight.data.copy_(backup)


@pytest.mark.parametrize(
    "snapshot",
    [*(COPIES[name] for name in ("clone", "empty_like", "deepcopy", "pickle")), evaluate_other_weights],
)
def test_replica_that_takes_snapshots_agrees_with_one_that_does_not(snapshot):
    for ours, theirs in zip(run(converted(table()), 4, snapshot), run(converted(table()), 4), strict=True):
        assert same_bits(ours.weight, theirs.weight)


@pytest.mark.parametrize("how", ["copy_", "state dicts"])
def test_replica_that_alone_borrows_its_average_agrees_with_one_that_does_not(how):
    model, other = converted(table()), converted(table())
    average = copy.deepcopy(model)
    for _ in range(4):
        for each in (model, other):
            stepper(each, ulp(BF16) / 2)()
        average.weight.data.mul_(0.5).add_(model.weight.data, alpha=0.5)
        backup = copy.deepcopy(model)
        for source in (average, backup):
            if how == "copy_":
                model.weight.data.copy_(source.weight.data)
            else:
                model.load_state_dict(source.state_dict())
    assert same_bits(model.weight, other.weight)


@pytest.mark.parametrize("saved_at", [0, 3])
@pytest.mark.parametrize("how", ["pickle", "state dicts"])
def test_model_and_its_average_resume_exactly(how, saved_at):
    both = nn.ModuleList(run(converted(table()), saved_at))
    saved = pickle.dumps(both if how == "pickle" else (both.state_dict(), lowprec.get_rng_state(both)))
    run(both[0], 3, shadow=both[1])
    resumed = pickle.loads(saved)
    if how == "state dicts":
        (weights, streams), resumed = resumed, converted(nn.ModuleList([table(), table()]))
        resumed.load_state_dict(weights)
        lowprec.set_rng_state(resumed, streams)
    run(resumed[0], 3, shadow=resumed[1])
    assert all(same_bits(ours.weight, theirs.weight) for ours, theirs in zip(resumed, both, strict=True))


@pytest.mark.parametrize("options", [{}, {"max_norm": 8.0}], ids=str)
def test_deep_copy_that_trains_is_a_saved_run(options):
    model = converted(table(**options))
    stepper(model)()
    twin = copy.deepcopy(model)
    for each in (model, twin):
        each(torch.arange(9))
        stepper(each)()
        each.weight.data.mul_(0.999)
    assert same_bits(model.weight, twin.weight)


MERGES = {
    "lerp_": lambda weight, client: weight.lerp_(client, 1.0),
    "copy_": lambda weight, client: weight.copy_(client),
    "copy_ of plain values": lambda weight, client: weight.copy_(client + 0),
    "add_": lambda weight, client: weight.add_(client - weight),
}


@pytest.mark.parametrize("merge", MERGES)
def test_copies_that_train_in_rounds_and_are_merged_back_get_new_noise_each_round(merge):
    model = converted(table())
    for _ in range(8):
        client = copy.deepcopy(model)
        step = stepper(client)
        for _ in range(4):
            step()
        MERGES[merge](model.weight.data, client.weight.data)
    assert_follows(model.weight, START - 2 * ulp(BF16), BF16, 32)
