"""Each figure of a plan, against what training allocates or a sum done by hand."""

from dataclasses import replace

import pytest
import torch

from lowprec import ZCHEmbeddingBag, optim, zch
from lowprec.kernels import devices
from lowprec.plan import Cost, Table, estimate
from tests.kernels.support import BF16, FP16, FP32

OPTIMIZERS = {
    "sgd": (optim.SGD, {}),
    "momentum": (optim.SGD, {"momentum": 0.5}),
    "rowwise-adagrad": (optim.RowwiseAdagrad, {}),
    "adagrad": (optim.Adagrad, {}),
    "rowwise-adam": (optim.RowwiseAdam, {}),
    "rowwise-adam-no-momentum": (optim.RowwiseAdam, {"betas": (0, 0.999)}),
    "adam": (optim.Adam, {}),
    "adamw": (optim.AdamW, {}),
    "amsgrad": (optim.Adam, {"amsgrad": True}),
}


def state_bytes(optimizer):
    (state,) = optimizer.state.values() or [{}]
    return sum(value.nbytes for value in state.values() if torch.is_tensor(value) and value.dim())


@pytest.mark.parametrize("state_dtype", [FP32, BF16])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weights_and_state_are_what_a_step_allocates(name, state_dtype, monkeypatch):
    monkeypatch.setitem(devices._routes, "cpu", "reference")  # saves compiling a kernel for each case
    table = ZCHEmbeddingBag(101, 24, state_dtype=state_dtype)
    kind, options = OPTIMIZERS[name]
    optimizer = kind(table.parameters(), **options)
    table(torch.tensor([[1, 2]])).sum().backward()
    optimizer.step()
    (cost,) = estimate([(101, 24)], optimizer=name, state_dtype=state_dtype, gradients="dense").ranks
    assert cost[:3] == (table.weight.stored.nbytes, state_bytes(optimizer), table.weight.grad.nbytes)


@pytest.mark.parametrize(("dtype", "size"), [(torch.int8, 25 + 8), (torch.int4, 13 + 8)])
def test_packed_weights_are_what_a_table_allocates(dtype, size):
    plan = estimate([(101, 25)], dtype=dtype)
    assert plan.ranks[0].weights == ZCHEmbeddingBag(101, 25, dtype=dtype).weight.nbytes == 101 * size
    assert str(plan).startswith(str(dtype).removeprefix("torch."))


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if not name.startswith("rowwise")])
def test_fp32_column_is_what_plain_torch_allocates(name):
    table, (kind, options) = torch.nn.EmbeddingBag(101, 24), OPTIMIZERS[name]
    optimizer = getattr(torch.optim, kind.__name__)(table.parameters(), **options)
    table(torch.tensor([[1, 2]])).sum().backward()
    optimizer.step()
    plan = estimate(
        [Table(101, 24, zch=False)], dtype=FP16, optimizer=name, state_dtype=BF16, gradients="dense"
    )
    assert plan.fp32[0][:4] == (table.weight.nbytes, state_bytes(optimizer), table.weight.grad.nbytes, 0)


@pytest.mark.parametrize("rows", [1, 1000, 100_001])
@pytest.mark.parametrize("admission", [None, zch.MinCount(2), zch.MinCount(2, 999), zch.Probability(0.5)])
def test_index_is_what_a_table_allocates(rows, admission):
    table = ZCHEmbeddingBag(rows, 2, admission=admission)
    (cost,) = estimate([Table(rows, 2, admission=admission)]).ranks
    assert cost.weights + cost.zch_index == table.stats()["bytes"]


@pytest.mark.parametrize("eviction", [zch.Adaptive(), zch.LRU(), zch.LFU(), zch.TTL(49)])
def test_index_includes_what_a_table_adds_once_it_evicts(eviction):
    table = ZCHEmbeddingBag(50_000, 2, eviction=eviction)
    with torch.no_grad():
        for ids in torch.arange(51_000).view(51, 1, -1):
            table(ids)
    assert table.stats()["evictions"]
    (cost,) = estimate([Table(50_000, 2, eviction=eviction)]).ranks
    assert cost.zch_index == pytest.approx(table.stats()["bytes"] - cost.weights, rel=0.01)


@pytest.mark.parametrize("rows", [500, 5000, 500_000])
@pytest.mark.parametrize("form", ["sparse-step", "sparse"])
def test_gradient_bytes_are_those_of_a_backward_pass_over_uniform_ids(form, rows):
    table = ZCHEmbeddingBag(rows, 24, mode="sum", sparse=form == "sparse")
    optimizer = optim.SGD(table.parameters(), sparse_step=form == "sparse-step")
    table(torch.randint(rows, (512, 10))).sum().backward()
    grad = optimizer.param_groups[0]["params"][0].grad
    parts = grad.entries() if form == "sparse-step" else (grad._indices(), grad._values())
    (cost,) = estimate([Table(rows, 24, ids_per_example=10)], gradients=form, batch_size=512).ranks
    assert cost.gradients == pytest.approx(sum(part.nbytes for part in parts if part is not None), rel=0.02)


def test_work_of_a_step_is_the_sum_that_the_docs_give():
    # 200 ids in 100 bags, in a table so large that none repeats.
    plan = estimate([Table(10**9, 10, ids_per_example=2)], batch_size=100)
    gradient = 100 * 40 + 200 * 16
    for cost, row, roundings in [(plan.ranks[0], 20, 2000), (plan.fp32[0], 40, 0)]:
        forward, backward, update = 200 * (24 + row) + 100 * 40, 200 * 40 + gradient, 2 * 200 * (row + 4)
        assert cost[4:] == (forward + backward + update, 0, 2 * 2000 + 4 * 2000 + roundings)


def test_a_dense_step_works_on_every_row():
    table = Table(1000, 10, zch=False)
    (cost,) = estimate([table], optimizer="adam", state_dtype=BF16, gradients="dense", batch_size=1).ranks
    assert cost.bytes_moved == (8 + 20 + 40) + (40 + 2 * 40_000) + 2 * 3 * 20_000
    assert cost.operations == 2 * 10 + (13 + 3) * 10_000


@pytest.mark.parametrize(
    ("sharding", "sent"),
    [
        # A bag of two ids has one in a given quarter 7 times in 16.
        ("row", [3 * (800 * 8 + 700 * (8 + 260 + 260))] * 4),
        ("column", [3 * (3200 * 8 + 1600 * (8 + 68 + 68))] * 4),  # all ids, and a quarter of each vector
        ("table", [3 * 1600 * 260, *[3200 * 8 + 1600 * (8 + 260)] * 3]),  # the owner only answers
    ],
)
def test_bytes_sent_follow_the_sharding_and_not_the_dtype(sharding, sent):
    plan = estimate([Table(1000, 64, ids_per_example=2)], sharding=sharding, ranks=4, batch_size=1600)
    assert [cost.bytes_sent for cost in plan.ranks] == [cost.bytes_sent for cost in plan.fp32] == sent


def test_a_rank_with_no_rows_holds_nothing_and_only_sends():
    last = estimate([(5, 8)], ranks=4).ranks[3]
    assert last.bytes_sent > 0 and last._replace(bytes_sent=0) == Cost()


def test_a_table_costs_the_ids_that_it_holds_in_memory_or_in_files():
    table = ZCHEmbeddingBag(2 * 10**9, 64)
    for ids in torch.arange(30_000).split(1000):
        table(ids[None])
    planned = Table(2 * 10**9, 64, held=30_000)
    (cost,), stored = estimate([planned]).ranks, estimate([replace(planned, storage=True)])
    assert 1 <= (cost.weights + cost.zch_index) / table.stats()["bytes"] < 1.05
    assert (cost.weights, cost.state) == (30_000 * 128, 30_000 * 4)
    assert stored.disk == (cost.weights + cost.state,)
    assert stored.ranks[0].total == cost.total - stored.disk[0]
    assert estimate([planned], gradients="dense").ranks[0].weights == 2 * 10**9 * 128
