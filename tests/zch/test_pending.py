"""A row that autograd still refers to is never given away."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import lowprec
from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, held, ints

pytestmark = pytest.mark.filterwarnings("ignore:this ZCH")


@pytest.fixture(params=["dense", "sparse", "fused"])
def trained(request):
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
    sum(wrap(lambda s, ids=ids: (table(ids) * s).square().sum(), scale) for ids in batches).backward()
    return table.weight.grad, scale.grad, table.stats()


@pytest.mark.parametrize(
    ("reentrant", "second"), [(True, ints(3, 4, 2, 2)), (False, ints(3, 4, 2, 2)), (False, ints(1, 1, 3, 4))]
)
def test_activation_checkpointing_changes_no_gradient_and_no_count(reentrant, second):
    batches = [ints(1, 1, 3, 4), second]
    expected = run_twice(lambda f, x: f(x), batches)
    torch.testing.assert_close(
        run_twice(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), batches), expected
    )


def test_a_reentrant_checkpoint_that_cannot_be_replayed_says_so():
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        run_twice(lambda f, x: checkpoint(f, x, use_reentrant=True), [ints(1, 1, 3, 4)] * 2)
