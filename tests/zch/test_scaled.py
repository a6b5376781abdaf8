"""A ZCH table of 8 or 4 bits has all that a 16-bit one has."""

import pickle

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag, zch
from tests.zch.support import WIDTH, assert_same, held, ints, snapshot, train, vectors

TOP = {torch.int8: 255, torch.int4: 15}
EVERY_DTYPE = [torch.float32, torch.bfloat16, torch.float16, *TOP]

pytestmark = pytest.mark.parametrize("dtype", TOP, ids=str)


def new(dtype, capacity=6, stock=False, **options):
    table = ZCHEmbedding(capacity, WIDTH, dtype=dtype, eviction=zch.LRU(), seed=3, **options)
    if stock:
        return table, torch.optim.Adam(table.parameters(), lr=0.1)
    return table, lowprec.optim.RowwiseAdagrad(table.parameters(), lr=0.1, sparse_step=True)


def assert_alike(found, expected, dtype):
    """Allow for one rounding to nearest in ``dtype``."""
    ids, values = expected.export_rows()
    values = values.float()
    gap = (values.amax(1) - values.amin(1))[:, None] / TOP[dtype] if dtype in TOP else values.abs() / 128
    assert held(found) == held(expected)
    assert ((found.eval()(ids) - values).abs() <= gap / 2 + 1e-7).all()


@pytest.mark.interpreted
@pytest.mark.usefixtures("device")
def test_new_ids_start_as_in_fp32_and_misses_read_zeros(dtype):
    ids, table = ints(-1, 2**62, 7), new(dtype)[0]
    assert table.init_range == (-1e-3, 1e-3) and str(dtype) in repr(table)
    found, expected = table(ids), new(torch.float32, init_range=table.init_range)[0](ids)
    assert found.abs().max() <= 1e-3
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-3 / TOP[dtype])
    assert not table.eval()(ints(8)).any()
    assert table.stats()["bytes"] - new(torch.float32)[0].stats()["bytes"] == table.weight.nbytes - 24 * WIDTH


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_pool_the_rows_that_are_there(dtype, mode):
    table = ZCHEmbeddingBag(9, WIDTH, dtype=dtype, mode=mode).eval()
    table.import_rows(ints(4, 5), torch.randn(2, WIDTH))
    rows = table.export_rows()[1]
    expected = {"sum": rows.sum(0), "mean": rows.mean(0), "max": rows.amax(0)}[mode]
    torch.testing.assert_close(table(ints(4, 99, 5)[None])[0], expected)


@pytest.mark.parametrize("stock", [False, True])
def test_a_reused_row_trains_as_a_fresh_one_does(dtype, stock):
    used, fresh = (new(dtype, 1, stock, rounding="nearest") for _ in range(2))
    train(*used, ints(1))
    fresh[0](ints(2)).sum().mul(0).backward()  # Adam counts its steps
    fresh[1].step()
    for pair in (used, fresh):
        train(*pair, ints(2))
    assert vectors(used[0]) == vectors(fresh[0])


@pytest.mark.parametrize("stock", [False, True])
def test_a_resume_is_exact_through_growth_and_eviction(dtype, stock, tmp_path):
    first, second = (new(dtype, stock=stock) for _ in range(2))
    train(*first, ints(1, 2, 3, 4, 5))
    first[0].save(tmp_path / "table", first[1])
    second[0].load(tmp_path / "table", second[1])
    for table, optimizer in (first, second):
        before = vectors(table)
        table.grow(7, optimizer)
        assert vectors(table) == before
        train(table, optimizer, ints(5, 6, 7, 8))
    assert first[0].stats()["evictions"] == 1
    assert_same(snapshot(second[0]), snapshot(first[0]))
    assert_same(snapshot(pickle.loads(pickle.dumps(first[0]))), snapshot(first[0]))


@pytest.mark.parametrize("other", EVERY_DTYPE, ids=str)
def test_checkpoints_and_deltas_pass_between_precisions(dtype, other, tmp_path):
    for source_dtype, target_dtype in [(dtype, other), (other, dtype)]:
        source, (target, optimizer) = new(source_dtype)[0], new(target_dtype, 4)
        source.import_rows(ints(7, 8, 9), torch.randn(3, WIDTH))
        source.save(tmp_path / "table", lowprec.optim.RowwiseAdagrad(source.parameters()))
        for take in (
            lambda: target.load(tmp_path / "table", optimizer),  # noqa: B023
            lambda: target.load_state_dict(source.state_dict(keep_vars=True)),  # noqa: B023
            lambda: target.apply_delta(zch.DeltaLog(source).next()),  # noqa: B023
        ):
            target.reset_parameters()
            take()
            assert_alike(target, source, target_dtype)
            assert other != dtype or vectors(target) == vectors(source)


def test_a_delta_holds_only_changed_rows_at_their_packed_size(dtype):
    (table, optimizer), serving = new(dtype, stock=True), new(dtype)[0].eval()
    table(ints(1, 2, 3))
    log = zch.DeltaLog(table)
    serving.apply_delta(log.next())
    train(table, optimizer, ints(2))  # a dense step, which writes every row
    delta = log.next()
    assert delta["ids"].tolist() == [2] and delta["vectors"].nbytes == table.weight.nbytes // 6
    serving.apply_delta(delta)
    assert vectors(serving) == vectors(table)


def test_packed_rows_of_another_width_are_refused(dtype):
    table = new(dtype)[0]
    for other in EVERY_DTYPE:
        for width in (3, 6, table.weight.stored.shape[1], 10):
            target = ZCHEmbedding(6, width, dtype=other)
            with pytest.raises(ValueError, match=f"have width {WIDTH} but"):
                target.load_state_dict(table.state_dict())
            with pytest.raises(ValueError, match="must have shape"):
                target.apply_delta(zch.DeltaLog(table).next())


def test_a_table_is_built_on_the_meta_device_and_filled_later(dtype):
    source = new(dtype)[0]
    source(ints(1, 2))
    loaded, emptied = (new(dtype, device="meta")[0] for _ in range(2))
    loaded.load_state_dict(source.state_dict(), assign=True)
    emptied.to_empty(device="cpu")(ints(1, 2))
    assert vectors(loaded) == vectors(emptied) == vectors(source)
    assert loaded.weight.storage_dtype == emptied.weight.storage_dtype == dtype
