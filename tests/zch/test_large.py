"""A table that pays only for its ids gives the bits of one that is filled when it is built."""

import copy
import pickle
import sys

import psutil
import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.tables.index import host, host_growth
from lowprec.tables.memory import paging
from lowprec.tables.zch_table import table_of
from lowprec.zch import LFU, LRU, TTL, Adaptive, DeltaLog, MinCount
from tests.zch.support import WIDTH, assert_same, at_line, ints, peak_of, snapshot, train, vectors

HUGE = 2_000_000_000

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems count memory in other ways")


def adagrad(table, **options):
    options = {"sparse_step": True, "initial_accumulator_value": 0.5} | options
    return lowprec.optim.Adagrad(table.parameters(), lr=0.1, **options)


def batches(count, size=40):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(30 * (step + 1), (size,), generator=generator) for step in range(count)]


def resident():
    return psutil.Process().memory_info().rss


@pytest.fixture(params=["memory", "files"])
def both(request, monkeypatch, tmp_path):
    """Return what ``run(**options)`` does for a filled table, and for a small one that is made to page."""

    def compare(run):
        expected = run()
        monkeypatch.setattr(paging, "PAGED_BYTES", 0)
        monkeypatch.setattr(host, "_LEAST_ROOM", 1)
        assert_same(run(storage=tmp_path / "rows" if request.param == "files" else None), expected)

    return compare


@pytest.mark.parametrize("is_restored", [False, True])
@pytest.mark.parametrize("kind", [lowprec.optim.RowwiseAdagrad, torch.optim.Adagrad])
def test_rows_first_used_by_a_state_dict_start_their_state_unless_it_was_restored(both, kind, is_restored):
    def trained(ids, **options):
        table = ZCHEmbedding(10, WIDTH, seed=1, sparse=True, **options)
        optimizer = kind(table.parameters(), lr=0.1, initial_accumulator_value=0.5)
        train(table, optimizer, ids)
        table.grow(50, optimizer)
        return table, optimizer

    def run(**options):
        (table, optimizer), (other, theirs) = trained(ints(0), **options), trained(ints(0))
        train(other, theirs, torch.arange(30))
        if is_restored:
            optimizer.load_state_dict(theirs.state_dict())
        table.load_state_dict(other.state_dict())
        train(table, optimizer, torch.arange(30))
        assert (
            not is_restored
            or (optimizer.state[table.weight]["sum"] >= theirs.state[other.weight]["sum"]).all()
        )
        return snapshot(table)

    both(run)


@pytest.mark.parametrize(
    ("dtype", "policies"),
    [
        (torch.bfloat16, {"eviction": LRU()}),
        (torch.float32, {"eviction": TTL(2)}),
        (torch.float16, {"eviction": LFU(3), "admission": MinCount(2)}),
        (torch.int8, {"eviction": Adaptive()}),
        (torch.int4, {"admission": MinCount(2)}),
    ],
)
def test_training_and_fallbacks_give_the_same_bits(both, dtype, policies):
    def run(**options):
        table = ZCHEmbeddingBag(
            150, WIDTH, mode="sum", dtype=dtype, on_miss="fallback", seed=1, **policies, **options
        )
        optimizer, seen = adagrad(table), []
        for ids in batches(10):
            scales = torch.ones(10, 4, requires_grad=True)
            optimizer.zero_grad()
            (table.train()(ids.view(10, 4), per_sample_weights=scales) - 1).square().sum().backward()
            optimizer.step()
            seen += [scales.grad, table.eval()(-ids.view(10, 4)).detach(), snapshot(table)]
        return seen

    both(run)


@pytest.mark.parametrize(
    "make",
    [
        lambda table: adagrad(table, sparse_step=False, weight_decay=0.1),
        lambda table: torch.optim.AdamW(table.parameters(), lr=0.1, weight_decay=0.5),
    ],
)
def test_a_dense_step_reaches_the_rows_that_were_never_used(both, make):
    def run(**options):
        table = ZCHEmbedding(150, WIDTH, seed=1, **options)
        optimizer = make(table)
        for ids in batches(2):
            train(table, optimizer, ids)
        return snapshot(table), optimizer.state_dict()["state"]

    both(run)


@pytest.mark.parametrize("capacity", [151, 100_000])
def test_growing_saving_copying_and_deltas_give_the_same_bits(both, capacity, tmp_path):
    def run(**options):
        def build(capacity):
            table = ZCHEmbedding(capacity, WIDTH, eviction=LRU(), on_miss="fallback", seed=1, **options)
            return table, adagrad(table)

        (table, optimizer), (resumed, other), (serving, _) = build(150), build(capacity), build(capacity)
        log, (first, second, third) = DeltaLog(table), batches(3)
        serving.apply_delta(log.next())
        train(table, optimizer, first)
        train(resumed, other, torch.arange(1000, 1100))
        table.grow(capacity, optimizer)
        train(table, optimizer, second)
        table.remove(second[20:])
        table.save(tmp_path / "table", optimizer)
        resumed.load(tmp_path / "table", other)
        copies = copy.deepcopy((table, optimizer)), pickle.loads(pickle.dumps((table, optimizer)))
        for pair in [(table, optimizer), (resumed, other), *copies]:
            train(*pair, third)
            assert_same(snapshot(pair[0]), snapshot(table))
        serving.apply_delta(log.next())
        assert vectors(serving) == vectors(table)
        assert_same(lowprec.freeze(table)(torch.arange(-99, 99)), table.eval()(torch.arange(-99, 99)))
        shared = {name: value.detach().clone() for name, value in table.state_dict(keep_vars=True).items()}
        resumed.reset_parameters()
        return snapshot(table), snapshot(serving)["vectors"], snapshot(resumed), shared["vectors"].float()

    both(run)


def test_a_table_from_the_meta_device_is_the_same(both):
    def run(**options):
        table = ZCHEmbedding(150, WIDTH, seed=1, device="meta", **options).to_empty(device="cpu")
        train(table, adagrad(table), batches(1)[0])
        return snapshot(table)

    both(run)


def test_sharing_a_table_fills_it(monkeypatch):
    expected = snapshot(ZCHEmbedding(150, WIDTH, seed=1))["vectors"]
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    table = ZCHEmbedding(150, WIDTH, seed=1).share_memory()
    assert table.weight.is_shared()
    assert torch.equal(table.weight.stored, expected)


def test_an_interrupt_while_the_index_grows_leaves_each_id_its_own_vector(monkeypatch):
    def stop():
        raise KeyboardInterrupt

    filled = ZCHEmbedding(50, WIDTH, seed=1)
    filled(torch.arange(20))
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    monkeypatch.setattr(host, "_LEAST_ROOM", 1)
    for line in range(0, 10_000, 7):
        table = ZCHEmbedding(50, WIDTH, eviction=LRU(), seed=1)
        table(torch.arange(5))
        was_stopped = at_line(line, stop, lambda table=table: table(torch.arange(20)))
        assert table.num_ids in (5, 20)
        assert vectors(table).items() <= vectors(filled).items()
        table(torch.arange(20))
        assert vectors(table) == vectors(filled)
        if not was_stopped:
            break


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
def test_two_billion_rows_cost_what_their_ids_do(dtype, tmp_path):
    def use(capacity):
        table, resumed, serving = (
            ZCHEmbedding(capacity, 64, dtype=dtype, eviction=LRU(), on_miss="fallback", seed=0)
            for _ in range(3)
        )
        optimizer, other = adagrad(table), adagrad(resumed)
        train(table, optimizer, torch.arange(1000))
        table.eval()(-torch.arange(1000))
        table.save(tmp_path / "table", optimizer)
        resumed.load(tmp_path / "table", other)
        resumed.grow(capacity + 1, other)
        serving.apply_delta(DeltaLog(resumed).next())
        assert_same(copy.deepcopy(serving).export_rows(), table.export_rows())
        serving.on_miss = "zeros"
        assert lowprec.freeze(serving).num_ids == 1000
        return table, resumed, serving, optimizer, other

    use(1000)  # kernels are loaded
    size, before = (tmp_path / "table").stat().st_size, resident()
    kept = use(HUGE)
    assert resident() - before < 50e6
    assert (tmp_path / "table").stat().st_size == size
    assert kept[0].stats()["bytes"] < 1e6


def test_loading_growing_and_a_base_delta_take_little_memory_beyond_their_results(tmp_path):
    def build(optimize=adagrad):
        table = ZCHEmbedding(10_000, 1024, dtype=torch.float32, eviction=LRU())
        return table, optimize(table)

    def stock(table):
        return torch.optim.Adagrad(table.parameters())

    (table, optimizer), (fresh, other), (plain, theirs) = build(), build(), build(stock)
    for ids in torch.arange(10_000).split(2000):
        train(table, optimizer, ids)
    table.save(tmp_path / "ours", optimizer)
    plain.load(tmp_path / "ours")
    plain.save(tmp_path / "stock", theirs)
    calls = [
        lambda: fresh.load(tmp_path / "ours", other),
        lambda: table.load(tmp_path / "ours", optimizer),
        lambda: plain.load(tmp_path / "stock", theirs),
        lambda: table.grow(10**8, optimizer),
        lambda: DeltaLog(table).next(tmp_path / "base"),
        lambda: fresh.apply_delta(tmp_path / "base"),
    ]
    peaks = [peak_of(call) for call in calls]
    assert max(peaks) < 0.3 * 2 * 10_000 * 1024 * 4, peaks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux reports a peak that can be reset")
def test_load_over_a_table_of_narrow_rows_never_holds_two_indexes(tmp_path):
    count, table = 3_000_000, ZCHEmbedding(HUGE, 8, eviction=LRU())
    with torch.no_grad():
        for ids in torch.arange(count).split(2**18):
            table(ids)
    expected, size = table.eval()(ints(0, 77, count - 1)).detach(), table.stats()["bytes"]
    table.save(tmp_path / "table")
    assert peak_of(lambda: table.load(tmp_path / "table")) < 0.3 * size  # the index is 0.6 of it
    assert table.num_ids == count
    assert torch.equal(table(ints(0, 77, count - 1)), expected)


def test_what_needs_every_row_refuses_and_names_the_way_out():
    table, sparse = ZCHEmbedding(HUGE, 512), ZCHEmbedding(HUGE, 512, sparse=True)
    plain = ZCHEmbedding(HUGE, 512, dtype=torch.float32)
    for each in (table, sparse):
        each(ints(1)).sum().backward()
    for call, way_out in [
        (table.state_dict, "save"),
        (lambda: lowprec.freeze(ZCHEmbedding(HUGE, 512, on_miss="fallback")), "on_miss"),
        (lambda: pickle.dumps(table), "save"),
        (table.share_memory, "fork"),
        (plain.half, "with that dtype"),
        (torch.optim.AdamW(table.parameters()).step, "sparse_step=True"),
        (torch.optim.RMSprop(table.parameters()).step, "sparse_step=True"),
        (lambda: torch.optim.Adagrad(table.parameters(), initial_accumulator_value=1), "sparse_step=True"),
        (lambda: torch.optim.Adagrad(plain.parameters(), initial_accumulator_value=1), "sparse_step=True"),
    ]:
        with pytest.raises(MemoryError, match=f"GiB to spare.*{way_out}"):
            call()
    before = vectors(sparse)
    torch.optim.SGD(sparse.parameters(), lr=1.0).step()
    assert vectors(sparse) != before
    assert table_of(table).extent == table_of(sparse).extent == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", [torch.optim.Adagrad, torch.optim.Adam, torch.optim.SparseAdam])
def test_torchs_optimizers_train_two_billion_rows_at_the_cost_of_their_ids(kind, dtype):
    def run(capacity):
        table = ZCHEmbedding(capacity, 64, dtype=dtype, seed=0, sparse=kind is torch.optim.SparseAdam)
        optimizer = kind(table.parameters(), lr=0.1)
        for ids in batches(3):
            train(table, optimizer, ids)
        return vectors(table), optimizer

    expected, before = run(1000)[0], resident()
    found, _optimizer = run(HUGE)
    assert found == expected
    assert resident() - before < 50e6


@pytest.mark.parametrize("eviction", [None, TTL(9)])
def test_an_index_that_grows_a_little_at_each_step_loses_no_change(monkeypatch, eviction):
    def run():
        table, generator = (
            ZCHEmbedding(30_000, 2, eviction=eviction, seed=1),
            torch.Generator().manual_seed(0),
        )
        for step in range(150):
            with torch.no_grad():
                table(torch.randint(10**5, (10 * step,), generator=generator))
            table.remove(torch.randint(10**5, (50,), generator=generator))
            table = copy.deepcopy(table) if step == 70 else table
        return snapshot(table), table.contains(torch.arange(10**5))

    expected = run()
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    monkeypatch.setattr(host, "_SLOW_ROOM", 1)
    monkeypatch.setattr(host_growth, "_PIECE", 128)
    assert_same(run(), expected)


def test_a_table_that_never_steps_takes_no_more_memory_for_each_write():
    table, ids = ZCHEmbedding(HUGE, 1), torch.arange(5000)
    table.import_rows(ids, torch.ones(5000, 1))
    before = table.stats()["bytes"]
    for _ in range(150):
        table.import_rows(ids, torch.ones(5000, 1))
    assert table.stats()["bytes"] == before
    assert torch.equal(table_of(table).stamps.rows_after(0, table_of(table).extent), ids)
