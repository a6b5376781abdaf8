import io
import os
import signal
import time

import pytest
import torch
from torch import nn

import lowprec
from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, assert_same, hear_from, held, ints, snapshot, train, vectors

pytestmark = pytest.mark.usefixtures("device")

SETUPS = {
    "LRU, fused": ({"eviction": zch.LRU()}, lambda p: lowprec.optim.RowwiseAdagrad(p, 0.1, sparse_step=True)),
    "LFU, MinCount, bf16 state": (
        {"eviction": zch.LFU(3), "admission": zch.MinCount(2, counters=2048), "state_dtype": torch.bfloat16},
        torch.optim.Adam,
    ),
    "TTL, Probability, sparse": (
        {"eviction": zch.TTL(2), "admission": zch.Probability(0.7), "sparse": True},
        lambda p: torch.optim.SGD(p, 0.01, momentum=0.9),
    ),
    "Adaptive": ({"eviction": zch.Adaptive()}, torch.optim.Adagrad),
    "SparseAdam": ({"eviction": zch.LRU(), "sparse": True}, torch.optim.SparseAdam),
}


def build(setup="LRU, fused", capacity=40, seed=1):
    options, make = SETUPS[setup]
    table = ZCHEmbedding(capacity, WIDTH, seed=seed, **options)
    return table, make(table.parameters())


def churn(table, optimizer, steps):
    for step in steps:
        ids = torch.randint(90, (16,), generator=torch.Generator().manual_seed(step), device="cpu") - 5
        train(table, optimizer, ids.to(table.weight.device))


def through_torch_save(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("route", ["state dicts", "file"])
@pytest.mark.parametrize("setup", SETUPS)
def test_resuming_in_mid_churn_is_bit_identical(setup, route, tmp_path):
    table, optimizer = build(setup)
    resumed, second = build(setup, seed=2)
    churn(table, optimizer, range(15))
    if route == "file":
        table.save(tmp_path / "table", optimizer)
        resumed.load(tmp_path / "table", second)
    else:
        saved = through_torch_save((table.state_dict(), optimizer.state_dict(), lowprec.get_rng_state(table)))
        resumed.load_state_dict(saved[0])
        second.load_state_dict(saved[1])
        lowprec.set_rng_state(resumed, saved[2])
    evictions = table.stats()["evictions"]
    churn(table, optimizer, range(15, 30))
    churn(resumed, second, range(15, 30))
    assert 0 < evictions < table.stats()["evictions"]
    assert_same(snapshot(resumed), snapshot(table))


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_plain_tensors_that_safetensors_takes(assign):
    import safetensors.torch

    table, optimizer = build("LFU, MinCount, bf16 state")
    churn(table, optimizer, range(5))
    state = nn.Sequential(table).state_dict()
    assert {type(value) for value in through_torch_save(state).values()} == {torch.Tensor}
    serving = nn.Sequential(ZCHEmbedding(40, WIDTH, device="meta" if assign else "cpu"))
    serving.load_state_dict(safetensors.torch.load(safetensors.torch.save(state)), assign=assign)
    assert vectors(serving[0]) == vectors(table)
    assert serving[0].weight.stored.dtype == torch.bfloat16


def test_a_state_dict_stays_true_while_its_rows_change_hands():
    table, optimizer = build()
    churn(table, optimizer, range(5))
    state, expected = table.state_dict(), vectors(table)
    churn(table, optimizer, range(5, 15))
    with torch.inference_mode():
        table.load_state_dict(state)
    assert vectors(table) == expected
    churn(table, optimizer, range(2))
    assert vectors(table) != expected


@pytest.mark.filterwarnings("error:load_state_dict gave")
@pytest.mark.parametrize("remedy", ["its own state", "load", "reset_parameters"])
def test_state_that_was_mended_after_a_state_dict_gets_no_warning(remedy, tmp_path):
    (table, optimizer), (other, theirs) = build(capacity=100), build(capacity=100)
    churn(table, optimizer, range(2))
    churn(other, theirs, range(2, 4))
    table.load_state_dict(other.state_dict())
    if remedy == "its own state":
        optimizer.load_state_dict(theirs.state_dict())
    elif remedy == "load":
        table.load(other.state_dict())
    else:
        table.reset_parameters()
    table.save(tmp_path / "table", optimizer)
    churn(table, optimizer, range(4, 6))


def test_a_meta_tables_state_dict_has_the_real_shapes_and_allocates_nothing():
    def shapes(capacity, device):
        options = {"eviction": zch.LRU(), "admission": zch.MinCount(2), "device": device}
        return {k: (v.shape, v.dtype) for k, v in ZCHEmbedding(capacity, 1, **options).state_dict().items()}

    assert shapes(100_000, "meta") == shapes(100_000, "cpu")
    assert shapes(2**31 - 1, "meta")["ids"][0] == (2**31 - 1,)


def state_by_id(table, optimizer):
    saved = table.state_dict()
    rows = saved["occupied"].nonzero().view(-1)
    per_row = [v for v in optimizer.state[table.weight].values() if torch.is_tensor(v) and v.dim()]
    parts = [
        saved["vectors"],
        saved["eviction_scores"],
        *(getattr(v, "stored", v).to_dense() for v in per_row),
    ]
    return {int(saved["ids"][row]): [part[row].tolist() for part in parts] for row in rows}


@pytest.mark.parametrize("setup", SETUPS)
def test_growing_and_loading_at_another_capacity_keep_each_ids_state(setup, tmp_path):
    table, optimizer = build(setup)
    churn(table, optimizer, range(10))
    expected = state_by_id(table, optimizer)
    table.save(tmp_path / "table", optimizer)
    for capacity in (len(expected), 70):
        other, second = build(setup, capacity, seed=2)
        other.load(tmp_path / "table", second)
        assert state_by_id(other, second) == expected

    weight = table.weight
    table.grow(70, optimizer)
    assert table.weight is weight
    assert state_by_id(table, optimizer) == expected
    churn(table, optimizer, range(10, 20))
    churn(other, second, range(10, 20))
    assert state_by_id(table, optimizer) == state_by_id(other, second)


def test_growing_keeps_an_unapplied_gradient():
    table = ZCHEmbedding(1, WIDTH, dtype=torch.float32, init_range=(1, 1), eviction=zch.LRU())
    optimizer = lowprec.optim.SGD(table.parameters(), lr=1, sparse_step=True)
    table(ints(1)).sum().backward()
    table.grow(2, optimizer)
    with pytest.warns(UserWarning, match="is full"):
        (3 * table(ints(2, 3)).sum()).backward()
        hear_from(table)
    optimizer.step()
    assert vectors(table) == {1: [0] * WIDTH, 2: [-2] * WIDTH}


@pytest.mark.parametrize("eviction", [None, zch.LRU()])
@pytest.mark.parametrize("change", [lambda t: t.grow(50), lambda t: t.load_state_dict(t.state_dict())])
def test_a_backward_pass_from_before_growing_or_loading_raises(change, eviction):
    table = ZCHEmbedding(40, WIDTH, eviction=eviction)
    loss = table(ints(1)).sum()
    change(table)
    with pytest.raises(RuntimeError, match="between steps"):
        loss.backward()


def test_a_sketch_is_resized_with_its_table():
    table = ZCHEmbedding(10, 1, admission=zch.MinCount(2))
    table.grow(100_000)
    assert len(table.state_dict()["admission_counts"]) == 400_000


def test_a_subclass_keeps_what_it_adds():
    class Scaled(ZCHEmbedding):
        def __init__(self):
            super().__init__(4, WIDTH)
            self.scale, self.tower = nn.Parameter(torch.rand(())), nn.Linear(WIDTH, 1)

    first, second = Scaled(), Scaled()
    first(ints(3))
    second.load_state_dict(first.state_dict())
    assert second.scale == first.scale
    assert_same(snapshot(second), snapshot(first))
    result = second.load_state_dict({"stray": torch.ones(())}, strict=False)
    assert result.unexpected_keys == ["stray"]
    assert {"vectors", "ids", "scale"} <= set(result.missing_keys)


def test_growing_refuses_to_shrink_and_a_strangers_optimizer():
    table, _ = build()
    with pytest.raises(ValueError, match="below the present"):
        table.grow(39)
    with pytest.raises(ValueError, match="does not train the table"):
        table.grow(50, build()[1])
    assert table.capacity == 40


DAMAGE = {
    "holds 40 ids but capacity is 39": {},
    "width 6": {"vectors": torch.zeros(40, 6)},
    "id 7 appears more than once": {"ids": torch.full((40,), 7)},
    "upgrade lowprec": {"format_version": torch.tensor(5)},
    "'ids' must be torch.int64": {"ids": torch.arange(40.0)},
    "'occupied' must be": {"occupied": torch.ones(3, dtype=torch.bool)},
    "no tensor called 'ids'": {"ids": None},
    "not finite": {"eviction_scores": torch.full((40,), torch.nan, dtype=torch.float64)},
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(message):
    source, optimizer = build()
    churn(source, optimizer, range(10))
    state = {k: v for k, v in {**source.state_dict(), **DAMAGE[message]}.items() if v is not None}
    table, _ = build(capacity=40 if DAMAGE[message] else 39, seed=2)
    table(ints(1000))
    before = snapshot(table)
    for load in (table.load, lambda state: table.load_state_dict(state, strict=False)):
        with pytest.raises(ValueError, match=message):
            load(state)
        assert_same(snapshot(table), before)


@pytest.mark.parametrize(
    ("damage", "message"),
    [(lambda b: b[:-9], "truncated"), (lambda b: b"", "truncated"), (lambda b: b[:-1] + b"\x07", "checksum")],
)
def test_a_damaged_file_is_refused_and_changes_nothing(damage, message, tmp_path):
    table, optimizer = build()
    table.save(path := tmp_path / "table")
    path.write_bytes(damage(path.read_bytes()))
    churn(table, optimizer, range(2))
    before = snapshot(table)
    with pytest.raises(ValueError, match=message):
        table.load(path)
    assert_same(snapshot(table), before)


def test_another_optimizers_state_is_refused(tmp_path):
    table, optimizer = build()
    table.save(tmp_path / "table", optimizer)
    with pytest.raises(ValueError, match="state of RowwiseAdagrad"):
        table.load(tmp_path / "table", torch.optim.Adagrad(table.parameters()))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("Adagrad", {}), ("SGD", {"momentum": 0.9})])
def test_an_optimizer_goes_on_from_the_state_of_its_namesake(tmp_path, order, name, options):
    runs = []
    for library in (lowprec.optim, torch.optim)[::order]:
        table = ZCHEmbedding(8, WIDTH, dtype=torch.float32)
        runs.append((table, getattr(library, name)(table.parameters(), lr=0.01, **options)))
    train(*runs[0], ints(1, 2))
    runs[0][0].save(tmp_path / "table", runs[0][1])
    runs[1][0].load(tmp_path / "table", runs[1][1])
    for run in runs:
        train(*run, ints(2, 3))
    torch.testing.assert_close(*(table(ints(1, 2, 3)) for table, _ in runs))


def test_another_eviction_policy_starts_its_scores_afresh_and_says_so():
    source, optimizer = build()
    churn(source, optimizer, range(10))
    table = ZCHEmbedding(40, WIDTH, eviction=zch.TTL(1))
    with pytest.warns(UserWarning, match="another eviction policy"):
        table.load_state_dict(source.state_dict())
    table(ints())
    assert held(table) == held(source)
    table(ints())
    assert not held(table)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.no_gpu
def test_killing_the_writer_leaves_a_whole_file(tmp_path):
    path, table = tmp_path / "table", ZCHEmbedding(100_000, 64)
    table(ints(1))
    table.save(path)
    interrupted = 0
    for delay in (0, 0.002, 0.005, 0.01, 0.02):
        if not (child := os.fork()):
            try:
                for _ in range(1000):
                    table.save(path)
            finally:
                os._exit(1)
        deadline = time.monotonic() + 30
        while len(os.listdir(tmp_path)) == 1 and time.monotonic() < deadline:
            time.sleep(0.0005)
        time.sleep(delay)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
        table.load(path)
        assert held(table) == {1}
        for draft in set(tmp_path.iterdir()) - {path}:
            draft.unlink()
            interrupted += 1
    assert interrupted


def test_import_warm_starts_from_an_existing_model_and_resets_state():
    table, optimizer = build(capacity=5)
    train(table, optimizer, ints(0, 100))
    existing = nn.Embedding(4, WIDTH)
    table.import_rows(torch.arange(4), existing.weight)
    assert torch.equal(table.eval()(torch.arange(4)), existing.weight.bfloat16().float())
    assert optimizer.state[table.weight]["sum"].bool().tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("ids", "values", "message"),
    [
        (ints(2, 2), torch.ones(2, WIDTH), "id 2 appears more than once"),
        (ints(2, 3, 4), torch.ones(3, WIDTH), "would hold 4 ids"),
        (ints(2), torch.ones(1, 2), "must have shape"),
        (ints(2), torch.full((1, WIDTH), 1e6), "overflow"),
    ],
)
def test_a_bad_import_changes_nothing(ids, values, message):
    table = ZCHEmbedding(3, WIDTH, dtype=torch.float16)
    table(ints(1))
    before = snapshot(table)
    with pytest.raises(ValueError, match=message):
        table.import_rows(ids, values)
    assert_same(snapshot(table), before)
