"""A run that resumes from an ordinary state dict, with no ``set_rng_state``, never replays its noise."""

import pytest
import torch
from torch import nn

import lowprec
from tests.tensor.drift import START, assert_follows, converted, same_bits, table, ulp
from tests.tensor.test_subclass import through_torch_save

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

BF16, IDS = torch.bfloat16, torch.arange(256)


def zch():
    return lowprec.ZCHEmbedding(256, 32, init_range=(START, START), seed=0)


def initialised_after_conversion():
    module = converted(table())
    nn.init.normal_(module.weight).data.zero_().add_(START)
    return module


def step(module, kind=torch.optim.SGD):
    module.zero_grad()
    module(IDS).sum().backward()
    kind(module.parameters(), lr=ulp(BF16) / 8).step()


def into_own_state_dict(module, saved):
    own = module.state_dict()
    own.update(saved)
    return own


FORMS = {
    "torch.save": lambda _, saved: through_torch_save(saved, weights_only=True),
    "without metadata": lambda _, saved: dict(saved),
    "into its own state dict": into_own_state_dict,
}


@pytest.mark.parametrize("kind", [torch.optim.SGD, lowprec.optim.SGD])
@pytest.mark.parametrize("build", [lambda: converted(table()), initialised_after_conversion, zch])
@pytest.mark.parametrize("form", FORMS)
def test_job_that_restarts_at_every_step_stays_unbiased(form, build, kind):
    module = build()
    for _ in range(16):
        step(module, kind)
        saved, module = module.state_dict(), build()
        module.load_state_dict(FORMS[form](module, saved))
    assert_follows(module.weight, START - 2 * ulp(BF16), BF16, 16)


@pytest.mark.parametrize("saved_at", [0, 2])
@pytest.mark.parametrize("build", [lambda: converted(table()), zch])
def test_resume_through_torch_save_with_the_same_seed_is_exact(build, saved_at):
    module, resumed = build(), build()
    for _ in range(saved_at):
        step(module)
    resumed.load_state_dict(through_torch_save(module.state_dict(), weights_only=True))
    for each in (module, resumed):
        step(each)
    assert same_bits(resumed.weight, module.weight)


@pytest.mark.parametrize("form", FORMS)
def test_replica_that_alone_puts_its_weights_back_still_agrees(form):
    modules = converted(table()), converted(table())
    for _ in range(2):
        for each in modules:
            step(each)
        modules[0].load_state_dict(FORMS[form](modules[0], modules[0].state_dict()))
    assert same_bits(modules[0].weight, modules[1].weight)
