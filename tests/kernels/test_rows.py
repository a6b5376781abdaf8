"""Each back end's kernels that start, read and sum rows, against the reference."""

import pytest
import torch

from lowprec.kernels import reference
from tests.kernels.support import BF16, FP16, FP32, FP64, Guards, every_value, same_bits, threads

# These share one compiled kernel, while each of 16, 32, 64, 128 and 256 has its own.
ODD_WIDTHS = (1, 2, 15, 17, 33, 48, 65, 130)
BOUNDS = [-0.1, 0.3, -0.09, 0.29]


def both(backend, name, *arguments):
    """Return the results of a kernel, run among guards, and of its reference."""
    with Guards() as guards:
        guarded = [guards.around(x, 1) if isinstance(x, torch.Tensor) else x for x in arguments]
        found = getattr(backend, name)(*guarded)
    return found, getattr(reference, name)(*arguments)


def bags(num_rows, num_bags=12):
    """Return rows and offsets, with missing rows, empty bags and a bag that is all missing."""
    sizes = torch.cat([torch.tensor([0, 2, 40]), torch.randint(5, (num_bags - 4,)), torch.tensor([0])])
    rows = torch.randint(-1, num_rows, (int(sizes.sum()),))
    rows[:4] = torch.tensor([-1, -1, 0, num_rows - 1])
    return rows, torch.nn.functional.pad(sizes.cumsum(0), (1, 0))


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.interpreted
def test_new_rows_have_the_references_bits_and_others_keep_theirs(backend, few, dtype):
    rows, ids = torch.tensor([8, 0, 3, 5, 4]), torch.tensor([0, -1, 2**63 - 1, -(2**63), 2**32])
    for width in few((*ODD_WIDTHS, 64), (1, 17, 260)):
        expected = torch.randn(9, width).to(dtype)
        with Guards() as guards:
            found = guards.around(expected, 1)
            backend.init_rows_(found, guards.around(rows), guards.around(ids), -77, BOUNDS)
        reference.init_rows_(expected, rows, ids, -77, BOUNDS)
        assert same_bits(found, expected)


@pytest.mark.parametrize(
    ("dtype", "widths"), [(BF16, (*ODD_WIDTHS, 64)), (FP16, ODD_WIDTHS), (FP32, [1, 17])]
)
@pytest.mark.interpreted
def test_gather_matches_the_reference(backend, few, dtype, widths):
    for width in few(widths, (1, 260)):
        for rows in (bags(20)[0], torch.arange(0)):
            assert same_bits(*both(backend, "gather", torch.randn(20, width).to(dtype), rows))


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.interpreted
def test_gather_reads_every_16_bit_value_exactly(backend, dtype):
    table = every_value(dtype).view(-1, 8)
    found = backend.gather(table, torch.arange(len(table)))
    torch.testing.assert_close(found, table.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "widths", "mode"),
    [
        (BF16, (*ODD_WIDTHS, 16, 128), "sum"),
        (BF16, ODD_WIDTHS, "weighted"),
        (FP16, ODD_WIDTHS, "mean"),
        (FP32, ODD_WIDTHS, "sum"),
    ],
)
@pytest.mark.interpreted
def test_pool_matches_the_reference(backend, few, dtype, widths, mode):
    for width in few(widths, (17, 260) if dtype == FP16 else (17,)):
        table, (rows, offsets) = torch.randn(20, width).to(dtype), bags(20)
        weights = torch.randn(len(rows)).masked_fill(rows < 0, torch.nan) if mode == "weighted" else None
        torch.testing.assert_close(*both(backend, "pool", table, rows, offsets, weights, mode == "mean"))


@pytest.mark.parametrize("offsets", [[0], [0, 0, 0]])
@pytest.mark.interpreted
def test_pool_of_no_rows_is_zero(backend, offsets):
    found, _ = both(
        backend, "pool", torch.ones(3, 5, dtype=BF16), torch.arange(0), torch.tensor(offsets), None, False
    )
    assert torch.equal(found, torch.zeros(len(offsets) - 1, 5))


@pytest.mark.parametrize("mean", [False, True])
@pytest.mark.interpreted
def test_bag_entries_match_the_reference(backend, mean):
    assert all(map(same_bits, *both(backend, "bag_entries", *bags(20), mean)))


@pytest.mark.parametrize(("dtype", "scaled"), [(FP32, False), (FP32, True), (BF16, False)])
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.interpreted
def test_sum_rows_matches_the_reference_for_any_number_of_sorting_passes(backend, few, dtype, scaled, shared):
    sizes = [
        (1, 5),
        (2, 0),
        (3, 1),
        (17, 90),
        (2**11, 3000),
        (2**11 + 1, 3000),
        (2**31 - 1, 50),
        (2**40, 2500),
    ]
    for width, (num_rows, count) in few(
        zip(ODD_WIDTHS, sizes, strict=True), [(2, (2, 0)), (17, (2**31 - 1, 20))]
    ):
        choices = torch.cat([torch.randint(num_rows, (count // 3,)), torch.tensor([-1, 0, num_rows - 1])])
        rows = choices[torch.randint(len(choices), (count,))]
        values = torch.randn(7 if shared else count, width).to(dtype)
        sources = torch.randint(7, (count,)) if shared else None
        scales = torch.randn(count) if scaled else None
        torch.testing.assert_close(*both(backend, "sum_rows", rows, values, sources, scales, num_rows))


def test_thread_count_changes_no_bit(cpu):
    table, (rows, offsets) = torch.randn(5000, 33).to(BF16), bags(5000, 40_000)
    values, distinct = torch.randn(100, 33), torch.randperm(5000)

    def results():
        fresh = torch.zeros_like(table)
        cpu.init_rows_(fresh, distinct, distinct * 7, 1, BOUNDS)
        sums = cpu.sum_rows(rows, values, rows % 100, None, 5000)
        pooled = cpu.pool(table, rows, offsets, None, False)
        return fresh, cpu.gather(table, rows), pooled, *cpu.bag_entries(rows, offsets, True), *sums

    expected = results()
    with threads(3):
        assert all(map(same_bits, results(), expected))


@pytest.mark.interpreted
def test_strided_and_float64_tensors_give_the_references_results(backend):
    rows, offsets = (x.repeat_interleave(2)[::2] for x in bags(20))
    for table in (
        torch.randn(20, 5).to(BF16),
        torch.randn(5, 20).to(BF16).t(),
        torch.randn(20, 5, dtype=FP64),
    ):
        for name, arguments in [
            ("gather", (table, rows)),
            ("pool", (table, rows, offsets, None, False)),
            ("sum_rows", (rows, table, rows.abs(), None, 20)),
        ]:
            torch.testing.assert_close(
                getattr(backend, name)(*arguments), getattr(reference, name)(*arguments)
            )


@pytest.mark.parametrize("row", [9, 2**32, 2**62, 2**63 - 1])
def test_a_row_past_the_end_raises_and_changes_nothing(cpu, row):
    rows, offsets = torch.tensor([0, row, 1]), torch.tensor([0, 1, 3])
    with Guards() as guards:
        table = guards.around(torch.ones(9, 5, dtype=BF16))
        for call in (
            lambda: cpu.gather(table, rows),
            lambda: cpu.pool(table, rows, offsets, None, False),
            lambda: cpu.sum_rows(rows, torch.ones(3, 5), None, None, 9),
            lambda: cpu.init_rows_(table, rows, rows, 0, BOUNDS),
            lambda: cpu.init_rows_(table, -rows, rows, 0, BOUNDS),
        ):
            with pytest.raises(IndexError, match="out of range for a table of 9 rows"):
                call()
    assert (table == 1).all()


@pytest.mark.parametrize("sources", [[0, 2, 1], [0, -1, 1], None])
def test_an_entry_without_a_value_raises(cpu, sources):
    with pytest.raises(IndexError):
        cpu.sum_rows(torch.arange(3), torch.ones(2, 5), sources and torch.tensor(sources), None, 9)


def test_narrow_indices_and_short_arguments_are_refused(cpu):
    table, rows, offsets = torch.ones(9, 5, dtype=BF16), torch.arange(4), torch.tensor([0, 4])
    with pytest.raises(TypeError, match="int64"):
        cpu.gather(table, rows.int())
    for call in (
        lambda: cpu.pool(table, rows, offsets, torch.ones(3), False),
        lambda: cpu.sum_rows(rows, torch.ones(4, 5), rows[:3], None, 9),
        lambda: cpu.sum_rows(rows, torch.ones(4, 5), None, torch.ones(3), 9),
        lambda: cpu.init_rows_(table, rows, rows[:3], 0, BOUNDS),
    ):
        with pytest.raises((RuntimeError, ValueError), match=r"shape|as many"):
            call()


@pytest.mark.parametrize("offsets", [[-5, 2, 4], [0, 2, 30], [0, 30, 2]])
@pytest.mark.interpreted
def test_offsets_past_the_ends_touch_no_memory_outside(backend, offsets):
    with Guards() as guards:
        rows, table = guards.around(torch.arange(4)), guards.around(torch.ones(9, 5, dtype=BF16))
        pooled = backend.pool(table, rows, torch.tensor(offsets), None, False)
        backend.bag_entries(rows, torch.tensor(offsets), True)
    assert (pooled.sum(0) == 4).all()
