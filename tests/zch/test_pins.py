"""A row that autograd still refers to is never given away."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lowprec
from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, held, ints

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("ignore:this ZCH")]


@pytest.fixture(params=["dense", "sparse", "fused"])
def trained(request, device):
    options = {"dtype": torch.float32, "init_range": (1, 1), "sparse": request.param == "sparse"}
    table = ZCHEmbedding(3, WIDTH, eviction=zch.LRU(), **options)
    return table, lowprec.optim.SGD(table.parameters(), lr=1, sparse_step=request.param == "fused")


def values(table, *ids):
    return table.eval()(ints(*ids))[:, 0].tolist()


def test_two_forwards_then_one_backward(trained):
    table, optimizer = trained
    (2 * table(ints(1, 2)).sum() + 4 * table(ints(3, 4)).sum()).backward()
    optimizer.step()
    assert values(table, 1, 2, 3, 4) == [-1, -1, -3, 0]


def test_an_accumulated_gradient_keeps_its_rows_until_the_step(trained):
    table, optimizer = trained
    for i in (1, 2, 3, 4):
        table(ints(i)).sum().backward()
    assert held(table) == {1, 2, 3}
    optimizer.step()
    table(ints(4))
    assert held(table) == {2, 3, 4}


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_the_gradient_frees_its_rows(trained, set_to_none):
    table, _ = trained
    loss = table(ints(1, 2, 3)).sum()
    loss.backward()
    table.zero_grad(set_to_none)
    table(ints(4, 5, 6))
    assert held(table) == {4, 5, 6}


@pytest.mark.interpreted
def test_a_gradient_left_after_the_step_does_not_reach_the_next_id(trained):
    table, optimizer = trained
    table(ints(1, 2, 3)).sum().backward()
    optimizer.step()
    (3 * table(ints(4)).sum()).backward()
    optimizer.step()
    assert values(table, 2, 3, 4) == [-1, -1, -2]


@pytest.mark.parametrize("training", [True, False])
def test_a_graph_keeps_its_rows_only_while_it_lives(trained, training):
    table, _ = trained
    table(ints(1, 2, 3))
    out = table.train(training)(ints(1, 2, 3))
    assert not table.train()(ints(4)).any()
    del out
    assert table(ints(4)).all()


def test_a_retained_graph_keeps_its_rows_past_a_step(trained):
    table, optimizer = trained
    loss = table(ints(1, 2, 3)).sum()
    loss.backward(retain_graph=True)
    optimizer.step()
    table(ints(4))
    assert held(table) == {1, 2, 3}


@pytest.mark.interpreted
def test_ttl_waits_for_a_pending_backward():
    table = ZCHEmbedding(9, WIDTH, eviction=zch.TTL(1))
    out = table(ints(1))
    for _ in range(3):
        table(ints(2))
    assert held(table) == {1, 2}
    del out
    table(ints(2))
    assert held(table) == {2}


def run_twice(wrap, batches):
    """Two lookups and one backward. Ids 3 and 4 miss in the first and are admitted in the second."""
    policies = {"eviction": zch.LRU(), "admission": zch.MinCount(2)}
    table = ZCHEmbedding(3, WIDTH, init_range=(-1, 1), seed=0, **policies)
    scale = torch.ones((), requires_grad=True)
    batches = [ids.to(scale.device) for ids in batches]
    sum(wrap(lambda s, ids=ids: (table(ids) * s).square().sum(), scale) for ids in batches).backward()
    return table.weight.grad, scale.grad, table.stats()


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "non-reentrant": partial(checkpoint, use_reentrant=False),
    "nested": lambda f, x: checkpoint(
        lambda y: checkpoint(f, y, use_reentrant=False).exp().log(), x, use_reentrant=False
    ),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("batches", [[ints(1, 1, 3, 4), ints(3, 4, 2, 2)], [ints(1, 1), ints(1, 1)]])
def test_activation_checkpointing_changes_no_gradient_and_no_count(kind, batches):
    torch.testing.assert_close(run_twice(CHECKPOINTS[kind], batches), run_twice(lambda f, x: f(x), batches))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_that_cannot_tell_two_lookups_apart_says_so(kind):
    with pytest.raises(RuntimeError, match="outside the checkpoint"):
        run_twice(CHECKPOINTS[kind], [ints(1, 1, 3, 4)] * 2)


def test_a_reentrant_checkpoint_between_lookups_does_not_free_their_rows(trained):
    table, _ = trained
    scale = torch.ones((), requires_grad=True)
    first = table(ints(1)).sum()
    ids = ints(2)  # a backward pass has no default device
    second = checkpoint(lambda s: table(ids).sum() * s, scale, use_reentrant=True)
    (first + second + table(ints(3)).sum()).backward()
    table(ints(4))
    assert held(table) == {1, 2, 3}


def test_a_checkpoint_refuses_a_frozen_table_that_still_takes_in_ids():
    table, scale = (
        ZCHEmbedding(3, WIDTH, eviction=zch.LRU()).requires_grad_(False),
        torch.ones(1, requires_grad=True),
    )
    with pytest.raises(RuntimeError, match="eval mode"):
        checkpoint(lambda s: table(ints(1)) * s, scale, use_reentrant=False).sum().backward()


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.interpreted
def test_a_fallback_row_that_goes_to_a_new_id_cannot_spoil_a_gradient(checkpointed):
    options = {"mode": "sum", "on_miss": "fallback", "admission": zch.MinCount(2), "init_range": (-1, 1)}
    table, weights = lowprec.ZCHEmbeddingBag(1, WIDTH, **options), torch.ones(1, 1, requires_grad=True)
    pool = partial(table, ints(1).view(1, 1), None)
    out = checkpoint(pool, weights, use_reentrant=False) if checkpointed else pool(weights)
    table(ints(2, 2).view(1, 2))
    if checkpointed:
        with pytest.raises(RuntimeError, match="fell back"):
            out.sum().backward()
    else:
        out.sum().backward()
        torch.testing.assert_close(weights.grad.sum(), out.sum())


def gradient_of(table, *ids, scale=1):
    return torch.autograd.grad(scale * table(ints(*ids)).sum(), table.weight)[0]


def add_in_place(total, gradient):
    return gradient.to_dense().clone() if total is None else total.add_(gradient)


SUMS = {
    "out of place": lambda total, gradient: gradient * 1 if total is None else total + gradient,
    "in place": add_in_place,
    "into zeros": lambda total, gradient: (torch.zeros(3, WIDTH) if total is None else total).add_(gradient),
    "through a list": lambda total, gradient: (
        torch.tensor(gradient.to_dense().tolist()) + (0 if total is None else total)
    ),
}


@pytest.mark.parametrize("add", SUMS)
def test_gradients_that_are_taken_and_summed_by_hand_reach_only_the_ids_that_earned_them(trained, add):
    (table, optimizer), total = trained, None
    for ids, scale in [((1, 2), 100), ((3, 4), 1), ((5, 1), 10)]:
        total = SUMS[add](total, gradient_of(table, *ids, scale=scale))
    table.weight.grad = total
    optimizer.step()
    assert values(table, 1, 2, 3, 4, 5) == [-109, -99, 0, 0, 0]
    table.train()(ints(6, 7, 8))
    assert held(table) == {6, 7, 8}


def test_a_gradient_of_two_lookups_that_was_taken_by_hand_keeps_the_rows_of_both(trained):
    table, _ = trained
    (gradient,) = torch.autograd.grad(table(ints(1)).sum() + table(ints(2)).sum(), table.weight)
    table(ints(3, 4, 5))
    assert held(table) == {1, 2, 3}
    del gradient
    table(ints(4, 5, 6))
    assert held(table) == {4, 5, 6}


def test_a_gradient_that_was_only_measured_or_is_of_something_else_pins_nothing(trained):
    (table, _), scale = trained, torch.ones((), requires_grad=True)
    norms = [(gradient_of(table, 1, 2, 3) * 2).norm()]
    norms += torch.autograd.grad((table(ints(4, 5, 6)) * scale).sum(), scale)
    table(ints(7, 8, 9))
    assert table.stats()["misses"] == 0 and all(norms)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("target", [lambda weight: weight, lambda weight: weight.data])
def test_a_gradient_that_is_applied_by_hand_frees_its_rows(dtype, target):
    table = ZCHEmbedding(2, WIDTH, dtype=dtype, init_range=(1, 1), eviction=zch.LRU())
    for first in (0, 2, 4):
        gradient = gradient_of(table, first, first + 1)
        with torch.no_grad():
            target(table.weight).sub_(3 * gradient)
    assert values(table, 4, 5) == [-2, -2]


def test_a_gradient_taken_by_hand_leaves_plain_tensors_in_an_optimizer():
    table = ZCHEmbedding(2, WIDTH, eviction=zch.LRU())
    optimizer = torch.optim.SGD(table.parameters(), momentum=0.9)
    table.weight.grad = gradient_of(table, 1)
    optimizer.step()
    assert type(optimizer.state[table.weight]["momentum_buffer"]) is torch.Tensor


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_checkpoint_whose_graph_is_dropped_or_never_made_pins_nothing(kind, mode):
    table, scale = ZCHEmbedding(2, WIDTH, eviction=zch.LRU()), torch.ones((), requires_grad=True)
    with mode():
        for ids in torch.arange(10).view(5, 2):
            CHECKPOINTS[kind](lambda s, ids=ids: table(ids) * s, scale)
    assert table.stats()["misses"] == 0


def test_a_backward_pass_from_before_a_delta_that_removed_ids_raises():
    table, source = ZCHEmbedding(1, WIDTH), ZCHEmbedding(1, WIDTH)
    source(ints(2))
    loss = table(ints(1)).sum()
    table.apply_delta(zch.DeltaLog(source).next())
    with pytest.raises(RuntimeError, match="between steps"):
        loss.backward()
