import copy
import io

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import lowprec
from lowprec import optim

pytestmark = pytest.mark.usefixtures("device")


def parameters(state_dtype=torch.float32):
    torch.manual_seed(1)
    stored = torch.randn(30, 20).bfloat16()
    wrapped = lowprec.SRTensor(stored.clone(), state_dtype=state_dtype, seed=3)
    return nn.ParameterList([wrapped, stored, torch.randn(30, 20)])


def train(params, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        for p in params:
            p.grad = torch.randn(p.shape).to(p.dtype)
        optimizer.step()


@pytest.mark.parametrize("state_dtype", [torch.float32, torch.bfloat16])
def test_resuming_from_a_state_dict_is_bit_identical(state_dtype):
    straight, resumed = parameters(), parameters()
    optimizer = optim.AdamW(straight, state_dtype=state_dtype)
    train(straight, optimizer, range(3))
    file = io.BytesIO()
    torch.save((straight.state_dict(), optimizer.state_dict(), lowprec.get_rng_state(straight)), file)
    train(straight, optimizer, range(3, 6))

    file.seek(0)
    weights, state, rng = torch.load(file, weights_only=True)
    second = optim.AdamW(resumed, lr=123.0)
    resumed.load_state_dict(weights)
    second.load_state_dict(state)
    lowprec.set_rng_state(resumed, rng)
    train(resumed, second, range(3, 6))
    assert all(torch.equal(a, b) for a, b in zip(straight, resumed, strict=True))
    assert {second.state[p]["exp_avg"].dtype for p in resumed} == {state_dtype}


@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})])
def test_continues_from_the_state_of_its_torch_namesake(name, options):
    theirs = [nn.Parameter(torch.randn(30, 20))]
    peer = getattr(torch.optim, name)(theirs, lr=0.1, **options)
    train(theirs, peer, range(3))
    ours = copy.deepcopy(theirs)
    optimizer = getattr(optim, name)(ours)
    optimizer.load_state_dict(peer.state_dict())
    train(ours, optimizer, range(3, 5))
    train(theirs, peer, range(3, 5))
    torch.testing.assert_close(ours, theirs)


def test_state_dtype_follows_the_weight_by_default():
    params = parameters(torch.bfloat16)
    optimizer = optim.AdamW(params)
    train(params, optimizer, [0])
    assert [optimizer.state[p]["exp_avg"].dtype for p in params] == [torch.bfloat16] + [torch.float32] * 2


@pytest.mark.parametrize("other", [optim.RowwiseAdagrad, optim.Adam])
def test_state_of_another_optimizer_is_refused(other):
    params = parameters()
    first, second = other(params), optim.Adagrad(params, lr=0.5)
    train(params, first, [0])
    with pytest.raises(ValueError, match="'sum'"):
        second.load_state_dict(first.state_dict())
    assert not second.state
    assert second.param_groups[0]["lr"] == 0.5


def test_a_bad_gradient_stops_the_step_before_any_parameter_changes():
    first, second = nn.Parameter(torch.ones(3, 2)), nn.Parameter(torch.ones(3, 2))
    first.grad, second.grad = torch.ones(3, 2), torch.ones(3, 2).to_sparse()
    with pytest.raises(TypeError, match="whole rows"):
        optim.SGD([first, second], lr=1).step()
    assert first.eq(1).all()


def test_a_step_between_forward_and_backward_is_caught_by_autograd():
    weight = nn.Parameter(torch.ones(3, 2))
    loss, weight.grad = (weight * weight).sum(), torch.ones(3, 2)
    optim.SGD([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_closure_runs_with_gradients_and_its_loss_is_returned():
    weight = nn.Parameter(torch.ones(2))

    def closure():
        weight.sum().backward()
        return 7

    assert optim.SGD([weight], lr=0.5).step(closure) == 7
    assert weight.tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (optim.SGD, {"lr": -1}, "lr must be"),
        (optim.SGD, {"nesterov": True}, "nesterov"),
        (optim.SGD, {"differentiable": True}, "differentiable"),
        (optim.Adagrad, {"eps": float("nan")}, "eps must be"),
        (optim.Adam, {"betas": (0.9, 1.0)}, "betas"),
        (optim.AdamW, {"state_dtype": torch.float16}, "underflow"),
    ],
)
def test_bad_options_are_named(make, options, message):
    with pytest.raises(ValueError, match=message):
        make(parameters(), **options)


def test_adamw_stays_adamw_after_loading_the_state_of_adam():
    weight = nn.Parameter(torch.ones(2))
    optimizer, weight.grad = optim.AdamW([weight]), torch.zeros(2)
    optimizer.load_state_dict(torch.optim.Adam([weight], lr=0.5, weight_decay=0.5).state_dict())
    optimizer.step()
    assert weight.tolist() == [0.75, 0.75]


def test_a_module_in_place_of_its_parameters_is_named():
    with pytest.raises(TypeError, match=r"is a Linear; pass its \.parameters"):
        optim.SGD(nn.Linear(2, 2))


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_a_step_hook_runs_for_as_long_as_it_is_registered(register):
    table, seen = lowprec.ZCHEmbedding(4, 2), []
    optimizer = lowprec.optim.SGD(table.parameters(), lr=1)
    optimizer.step()
    with register(optimizer, lambda own, *_: seen.append(own)):
        optimizer.step()
    optimizer.step()
    assert seen == [optimizer]


def test_the_profiler_sees_a_step():
    optimizer = lowprec.optim.SGD(lowprec.ZCHEmbedding(4, 2).parameters(), lr=1)
    with torch.profiler.profile() as trace:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in trace.events()}
