"""A ZCH table on a device takes the CPU's decisions, and takes them there."""

import contextlib
import copy
import io
import random
import warnings

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag, zch
from lowprec.kernels import devices
from lowprec.tables import stamps
from lowprec.tables.index.device import DeviceIndex
from lowprec.tables.zch_table import table_of
from tests.zch.support import WIDTH, ints

pytestmark = [pytest.mark.triton_only, pytest.mark.filterwarnings("ignore:this ZCH")]

aten = torch.ops.aten

POLICIES = {
    "none": {},
    "lru": {"eviction": zch.LRU(), "on_miss": "fallback", "admission": zch.Probability(0.5)},
    "lfu": {"eviction": zch.LFU(half_life=3), "admission": zch.MinCount(2, counters=500)},
    "adaptive": {"eviction": zch.Adaptive()},
    "ttl": {"eviction": zch.TTL(2)},
}


@contextlib.contextmanager
def on_the_cpu():
    with devices._route_cpu_to("cpu"), torch.device("cpu"):
        yield


def build(policy, capacity=24, kind=ZCHEmbedding, **options):
    return kind(capacity, WIDTH, init_range=(-1, 1), seed=3, **POLICIES[policy], **options)


def batches(count, seed=0):
    chance = random.Random(seed)
    return [[int(chance.paretovariate(0.3)) % 90 - 5 for _ in range(40)] for _ in range(count)]


def history(table, lookups):
    """Return the outputs, and then all that the table holds. The first graph lives throughout."""
    outputs = [table(ints(*lookups[0][:6]))]
    outputs += [table(ints(*batch)).detach() for batch in lookups]
    return [out.detach() for out in outputs], table.state_dict()


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("route", ["triton", "reference"])
@pytest.mark.parametrize("policy", POLICIES)
def test_rows_victims_scores_and_counts_are_the_cpus(device, policy, route, monkeypatch):
    lookups = [*batches(4), [], *batches(3, seed=1)]
    with on_the_cpu():
        table = build(policy)
        expected = history(table, lookups)
    assert table.stats()["misses" if policy == "none" else "evictions"] > 0
    monkeypatch.setattr(devices, "_HAS_TRITON", route == "triton")
    with devices._route_cpu_to(route):
        table = build(policy)
        assert isinstance(table_of(table).index, DeviceIndex)
        assert_equal(history(table, lookups), expected)


def test_rows_that_expire_all_at_once_are_wiped_as_on_the_cpu(device, monkeypatch):
    def run():
        now = 0
        table = ZCHEmbedding(60, WIDTH, eviction=zch.TTL(2, lambda: now), on_miss="fallback", seed=3)
        optimizer = lowprec.optim.Adagrad(table.parameters(), sparse_step=True)
        for now, ids in enumerate([range(50), [1], [2], [70, 3], [71]]):  # noqa: B007
            optimizer.zero_grad()
            table(ints(*ids)).sum().backward()
            optimizer.step()
        assert table.num_ids == 4
        return table.state_dict(), optimizer.state[table.weight]["sum"]

    monkeypatch.setattr("lowprec.tables.index.triton_batch._LEAST_LISTED", 1)
    for name in ("_OVERSIZE", "_PATIENCE"):  # so that the first lookup's long list is dropped
        monkeypatch.setattr(f"lowprec.tables.index.triton_batch.{name}", 1)
    with on_the_cpu():
        expected = run()
    assert_equal(run(), expected)


def test_rows_that_expire_beyond_the_list_are_stamped_too(device, monkeypatch):
    monkeypatch.setattr("lowprec.tables.index.triton_batch._LEAST_LISTED", 1)
    monkeypatch.setattr("lowprec.tables.index.triton_batch._OVERSIZE", 1)
    monkeypatch.setattr("lowprec.tables.index.triton_batch._PATIENCE", 1)
    table = ZCHEmbedding(60, WIDTH, eviction=zch.TTL(2.5))
    with torch.no_grad():
        for ids in (range(50), [1], [1]):
            table(ints(*ids))
        before = stamps.now()
        table(ints(1))
    changed = table_of(table).stamps.are_after(slice(50), before)
    assert table.num_ids == 1 and changed.tolist() == [row != 1 for row in range(50)]


def saved_and_loaded(table, device, tmp_path):
    table.save(tmp_path / "table")
    other = build("lfu", device=device)
    other.load(tmp_path / "table")
    return other


def pickled(table, device, _):
    file = io.BytesIO()
    torch.save(table, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location=device, weights_only=False)


@pytest.mark.parametrize("move", [lambda table, device, _: table.to(device), saved_and_loaded, pickled])
def test_a_table_carries_on_after_a_move_to_the_device_and_back(device, move, tmp_path):
    def run(table, lookups):
        return [table(ints(*batch)).detach() for batch in lookups], table.state_dict()

    lookups = batches(7)
    with on_the_cpu():
        unmoved, table = build("lfu"), build("lfu")
        run(unmoved, lookups[:3]), run(table, lookups[:3])
        expected = run(unmoved, lookups[3:5]), run(unmoved, lookups[5:])
    table = move(table, device, tmp_path)
    assert isinstance(table_of(table).index, DeviceIndex) and table_of(table).index.device == device
    assert_equal(run(table, lookups[3:5]), expected[0])
    with on_the_cpu():
        table = move(table, torch.device("cpu"), tmp_path)
        assert not isinstance(table_of(table).index, DeviceIndex)
        assert_equal(run(table, lookups[5:]), expected[1])


def test_rows_that_await_a_step_are_still_kept_after_a_move(device):
    with on_the_cpu():
        table = ZCHEmbedding(2, WIDTH, eviction=zch.LRU())
        table(ints(1)).sum().backward()
        table(ints(2))
    table.to(device)(ints(3, 4))
    assert table.contains(ints(1, 2, 3, 4)).tolist() == [True, False, True, False]


class _NoReads(TorchDispatchMode):
    """Refuses the ops that would make a GPU's host wait."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            waits = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if waits or func.overloadpacket in (aten.isin, aten.masked_scatter, aten.lift_fresh):
            raise RuntimeError(f"{func} is a synchronizing operation")
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def no_waiting(device):
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return

    def refuse(*_, **__):
        raise RuntimeError("a read is a synchronizing operation")

    def unwatched(run):
        def call(*args, **kwargs):  # the interpreter itself copies a kernel's arguments to the host
            patch.undo()
            with torch.utils._python_dispatch._disable_current_modes():
                run(*args, **kwargs)
            watch()

        return call

    def watch():
        for name in ("item", "tolist", "numpy", "cpu"):
            patch.setattr(torch.Tensor, name, refuse)

    from triton.runtime.interpreter import GridExecutor

    with pytest.MonkeyPatch.context() as outer, pytest.MonkeyPatch.context() as patch, _NoReads():
        outer.setattr(GridExecutor, "__call__", unwatched(GridExecutor.__call__))
        watch()
        yield


@pytest.mark.parametrize(
    ("policy", "gradient"), [("none", "dense"), ("lru", "fused"), ("lfu", "sparse"), ("ttl", "dense")]
)
def test_no_lookup_waits_for_the_device(device, policy, gradient):
    kind = ZCHEmbeddingBag if policy == "lfu" else ZCHEmbedding
    table = build(policy, 4, kind, sparse=gradient == "sparse")
    optimizer = lowprec.optim.Adagrad(table.parameters(), sparse_step=gradient == "fused")
    known, new = ints(*[1, 2] * 8).view(2, 8), ints(*[3, 4, 5, 6] * 8).view(2, 16)
    table(known).sum().backward()
    optimizer.step()
    table(known).sum().backward()  # so that there are rows held, a gradient and state to reset
    with no_waiting(device):
        outputs = [table(known), table(new), table.eval()(known), table(new)]
        is_held = table.contains(new)
    assert_equal(outputs[0], outputs[2])
    assert is_held[0, :4].tolist() == [True, True, False, False]


def test_a_collection_does_not_wait_if_its_input_knows_its_sizes(device):
    from torchrec import DataType, EmbeddingBagConfig, KeyedJaggedTensor

    configs = [EmbeddingBagConfig(8, WIDTH, "t", DataType.BF16, ["c", "a"])]
    tables = lowprec.torchrec.ZCHEmbeddingBagCollection(configs, device=device)
    plain, known, stale = (
        KeyedJaggedTensor(list("abc"), ints(*range(6)), lengths=ints(2, 0, 1, 0, 1, 2), length_per_key=counts)
        for counts in (None, [2, 1, 3], [2, 2, 2])
    )
    expected = tables(plain).values()
    with no_waiting(device):
        actual = tables(known).values()
    assert_equal(actual, expected)
    if device.type == "cpu":  # a GPU's failed assertion would end the process's use of it
        with pytest.raises(RuntimeError, match="add up to length_per_key"):
            tables(stale)


@pytest.mark.parametrize("read", [lambda t: t.num_ids, lambda t: t.export_rows(), lambda t: t.state_dict()])
def test_the_guard_against_waiting_notices_a_read(device, read):
    table = build("none")
    with pytest.raises(RuntimeError, match="synchronizing"), no_waiting(device):
        read(table)


@pytest.mark.parametrize("asks", ["stats", "steps"])
def test_a_full_table_warns_once_when_it_is_next_asked(device, asks):
    table = ZCHEmbedding(1, WIDTH)
    optimizer = torch.optim.SGD(table.parameters())

    def ask():
        return table.stats() if asks == "stats" else [optimizer.step() for _ in range(256)]

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        table(ints(1)), ask()
        assert not said
        table(ints(2)), ask(), ask()
    assert ["is full" in str(warning.message) for warning in said] == [True]


def test_a_lookup_that_must_fit_and_cannot_changes_nothing(device):
    table = ZCHEmbedding(2, WIDTH, eviction=zch.LRU(), on_miss="error")
    table(ints(1, 2))
    before = copy.deepcopy(table).state_dict()
    with pytest.raises(KeyError, match="id 4 is new"):
        table(ints(2, 3, 4))
    with pytest.raises(KeyError, match="id 3 is not"):
        table.eval()(ints(2, 3))
    assert_equal(table.state_dict(), before)
