import copy

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, assert_same, ints, train

pytestmark = pytest.mark.usefixtures("device")

OPTIMIZERS = {
    "momentum": (lambda p: torch.optim.SGD(p, 0.01, momentum=0.9), {}),
    "sparse momentum": (lambda p: torch.optim.SGD(p, 0.01, momentum=0.9), {"sparse": True}),
    "Adagrad": (lambda p: torch.optim.Adagrad(p, initial_accumulator_value=0.5), {"sparse": True}),
    "SparseAdam": (torch.optim.SparseAdam, {"sparse": True}),
    "AdamW": (lambda p: torch.optim.AdamW(p, amsgrad=True, foreach=True), {}),
    "bf16 Adam": (torch.optim.Adam, {"dtype": torch.bfloat16, "state_dtype": torch.bfloat16}),
    "RMSprop": (lambda p: torch.optim.RMSprop(p, momentum=0.9, centered=True), {}),
    "Rprop": (torch.optim.Rprop, {}),
    "ASGD": (lambda p: torch.optim.ASGD(p, t0=0), {}),
    "lowprec rowwise": (lambda p: lowprec.optim.RowwiseAdagrad(p, sparse_step=True), {}),
    "lowprec AdamW": (lambda p: lowprec.optim.AdamW(p, sparse_step=True), {}),
}


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_reused_row_starts_with_fresh_weights_and_optimizer_state(name, restart):
    make, options = OPTIMIZERS[name]

    def after(previous):
        """Return all that row 0 has once id 100 has taken it from ``previous`` and trained."""
        table = ZCHEmbedding(2, WIDTH, eviction=zch.LRU(), seed=0, **{"dtype": torch.float32, **options})
        optimizer = make(table.parameters())
        for _ in range(4):
            train(table, optimizer, ints(*previous, 50))
        if restart:  # this optimizer first steps after the eviction
            saved, optimizer = optimizer.state_dict(), make(table.parameters())
            optimizer.load_state_dict(saved)
        for _ in range(2):
            train(table, optimizer, ints(100, 50))
        state = [v for v in optimizer.state[table.weight].values() if torch.is_tensor(v) and v.dim()]
        return [getattr(v, "stored", v).detach().to_dense()[0] for v in (table.weight, *state)]

    assert_same(after([1, 1, 1]), after([-4]))


@pytest.mark.parametrize(
    ("make", "name", "start"), [(torch.optim.Rprop, "step_size", 0.25), (torch.optim.Adagrad, "sum", 0.25)]
)
def test_state_that_does_not_start_at_zero_returns_to_its_start(make, name, start):
    table = ZCHEmbedding(1, WIDTH, eviction=zch.LRU())
    optimizer = make(
        table.parameters(), **{"lr" if name == "step_size" else "initial_accumulator_value": start}
    )
    for _ in range(3):
        train(table, optimizer, ints(1))
    table(ints(2))
    assert optimizer.state[table.weight][name].eq(start).all()


def test_every_optimizer_of_a_table_is_reset():
    table = ZCHEmbedding(1, WIDTH, eviction=zch.LRU())
    optimizers = [torch.optim.Adagrad(table.parameters()) for _ in range(2)]
    for optimizer in optimizers:
        train(table, optimizer, ints(1))
    train(table, optimizers[0], ints(2))
    assert [bool(o.state[table.weight]["sum"].any()) for o in optimizers] == [True, False]


@pytest.mark.parametrize("route", ["load", "copy"])
def test_a_first_lookup_inside_a_closure_still_gets_fresh_state(route):
    table = ZCHEmbedding(1, WIDTH, eviction=zch.LRU())
    optimizer = torch.optim.Adagrad(table.parameters())
    train(table, optimizer, ints(6))
    resumed = copy.deepcopy(table) if route == "copy" else ZCHEmbedding(1, WIDTH, eviction=zch.LRU())
    if route == "load":
        resumed.load_state_dict(table.state_dict())
    second = torch.optim.Adagrad(resumed.parameters())
    second.load_state_dict(optimizer.state_dict())
    second.step(lambda: resumed(ints(2)).sum().backward())
    assert second.state[resumed.weight]["sum"].eq(1).all()


def test_two_tables_cannot_train_one_weight():
    first, second = ZCHEmbedding(2, WIDTH), ZCHEmbedding(2, WIDTH)
    second.weight = first.weight
    first(ints(1))
    with pytest.raises(RuntimeError, match="share one weight"):
        second(ints(2))


@pytest.mark.parametrize("route", ["state dicts", "optimizer first", "deepcopy", "optimizer copied first"])
def test_a_resumed_optimizer_hears_of_a_reused_row_before_its_first_step(route):
    def build():
        table = ZCHEmbedding(1, WIDTH, eviction=zch.LRU())
        return table, torch.optim.Adagrad(table.parameters())

    old = build()
    train(*old, ints(1))
    if route == "deepcopy":
        table, optimizer = copy.deepcopy(old)
    elif route == "optimizer copied first":
        optimizer, table = copy.deepcopy(old[::-1])
    else:
        table, optimizer = new = build()
        for place in (0, 1) if route == "state dicts" else (1, 0):
            new[place].load_state_dict(copy.deepcopy(old[place].state_dict()))
    assert optimizer.state[table.weight]["sum"].all()
    train(table, torch.optim.SGD(table.parameters()), ints(2))
    assert not optimizer.state_dict()["state"][0]["sum"].any()


def expire(table):
    for _ in range(3):
        table(ints(1))


def remove_by_delta(table):
    source = ZCHEmbedding(2, WIDTH)
    source(ints(1))
    table.apply_delta(zch.DeltaLog(source).next())


@pytest.mark.interpreted
@pytest.mark.parametrize("remove", [expire, remove_by_delta, ZCHEmbedding.reset_parameters])
def test_an_id_that_has_gone_leaves_neither_its_vector_nor_its_state(remove):
    table = ZCHEmbedding(2, WIDTH, eviction=zch.TTL(1), seed=0)
    optimizer, unused = torch.optim.Adagrad(table.parameters()), table.state_dict()["vectors"]
    train(table, optimizer, ints(1, 2))
    remove(table)
    assert_same(table.state_dict()["vectors"][1], unused[1])
    assert not optimizer.state[table.weight]["sum"][1].any()


@pytest.mark.parametrize("optimize", [torch.optim.Adam, lowprec.optim.Adam], ids=["stock", "ours"])
@pytest.mark.parametrize("also", ["nothing", "optimizer first", "optimizer last", "put back"])
def test_loading_older_weights_leaves_no_id_with_the_optimizer_state_of_another(optimize, also):
    table = ZCHEmbedding(4, WIDTH, eviction=zch.LRU())
    optimizer = optimize(table.parameters())
    train(table, optimizer, ints(1, 2, 3, 4))
    early, its_state = copy.deepcopy((table.state_dict(), optimizer.state_dict()))
    train(table, optimizer, ints(1, 5, 6))
    late, its_late_state = copy.deepcopy((table.state_dict(), optimizer.state_dict()))
    if also == "optimizer first":
        optimizer.load_state_dict(its_state)
    table.load_state_dict(early)
    if also == "optimizer last":
        optimizer.load_state_dict(its_state)
    if also == "put back":
        table.load_state_dict(late)
    saved = its_state if also.startswith("optimizer") else its_late_state
    expected = 0.9 * saved["state"][0]["exp_avg"][1:]
    if also == "nothing":
        expected[:2] = 0  # the rows of ids 2 and 3 had gone to 5 and 6
    assert saved["state"][0]["exp_avg"].all()
    train(table, optimizer, ints(1))
    torch.testing.assert_close(optimizer.state[table.weight]["exp_avg"][1:] + 0, expected, rtol=0.02, atol=0)
