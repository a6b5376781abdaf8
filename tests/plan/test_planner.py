import pytest
import torch

from lowprec import zch
from lowprec.plan import Table, estimate


def test_ten_billion_rows_over_512_ranks_are_planned_without_allocating_them():
    with torch.profiler.profile(profile_memory=True) as profile:
        plan = estimate([Table(10**10 + 1, 128, eviction=zch.LRU())], optimizer="adam", ranks=512)
    assert sum(shards["table0"].shape[0] for shards in plan.shards) == 10**10 + 1
    # With L = ln 1e9, each shard has sqrt(2 L * 19,531,251 * 511 / 512) + 2 L / 3 spare rows.
    assert plan.spare == (28_438 * 128 * (2 + 8),) * 512
    assert sum(cost.weights for cost in plan.ranks) == (10**10 + 1) * 128 * 2
    assert sum(cost.state for cost in plan.ranks) == (10**10 + 1) * 128 * 8
    assert 0 < sum(max(0, event.self_cpu_memory_usage) for event in profile.events()) < 2**20
    assert not plan.warnings


def test_whole_tables_go_largest_first_to_the_rank_that_holds_least():
    tables = [Table(rows * 10**6, 64, name=str(rows)) for rows in (2, 9, 3, 5)]
    plan = estimate(tables, sharding="table", ranks=2)
    assert [set(shards) for shards in plan.shards] == [{"9"}, {"2", "3", "5"}]
    assert plan.shards[0]["9"] == ((9 * 10**6, 64), (64, 1))


def test_a_table_may_have_its_own_sharding_and_costs_add_up():
    tables = [Table(5, 8), Table(100, 6, sharding="column", zch=False), Table(7, 2, sharding="table")]
    plan = estimate(tables, ranks=4)
    assert [table.sharding for table in plan.tables] == ["row", "column", "table"]
    assert plan.shards[0] == {"table0": ((2, 8), (8, 1)), "table1": ((100, 2), (2, 1))}
    assert plan.shards[3] == {"table2": ((7, 2), (2, 1))}
    assert [cost.weights for cost in plan.ranks] == [432, 432, 416, 28]
    assert [cost.state for cost in plan.ranks] == [408, 408, 404, 28]  # each column shard has its own
    assert plan.spare == (3 * 20, 3 * 20, 4 * 20, 0)  # shards of so small a table have all five rows


def test_layouts_that_zch_cannot_have_or_pays_for_are_pointed_out():
    assert "5 ranks or more" in estimate([(10**10, 8)], ranks=4).warnings[0]
    assert "index of all its rows" in estimate([(100, 8)], sharding="column", ranks=4).warnings[0]
    assert not estimate([(10**10, 8)], ranks=5).warnings
    assert not estimate([Table(10**10, 8, zch=False)], sharding="column", ranks=4).warnings


def test_an_index_past_the_limit_costs_the_same_for_each_row():
    small, large = (estimate([(rows, 8)]).ranks[0].zch_index / rows for rows in (10**9, 10**10))
    assert large == pytest.approx(small)


def test_planning_leaves_torchs_generator_alone_and_ignores_its_modes():
    before = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"):
        plan = estimate([(12_345, 7)], ranks=3)
    assert plan.ranks[0][:2] == (4115 * 7 * 2, 4115 * 4)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: estimate([]), ValueError, "empty"),
        (lambda: estimate((10, 4)), TypeError, "list of Table"),
        (lambda: estimate(Table(10, 4)), TypeError, "list of Table"),
        (lambda: estimate([(1e10, 4)]), TypeError, "rows must be an integer"),
        (lambda: estimate([Table(1, 1, name="a")] * 2), ValueError, "two tables are named 'a'"),
        (lambda: estimate([(10, 4)], dtype="bf16"), ValueError, "dtype must be one of torch.bfloat16"),
        (lambda: estimate([(10, 4)], state_dtype=torch.float16), ValueError, "state_dtype"),
        (lambda: estimate([(10, 4)], optimizer=torch.optim.Adam), ValueError, "'adam'"),
        (lambda: estimate([(10, 4)], gradients="none"), ValueError, "gradients"),
        (lambda: estimate([(10, 4)], sharding="grid"), ValueError, "'grid'"),
        (lambda: Table(10, 4, eviction="lru"), TypeError, "lowprec.zch"),
        (lambda: Table(10, 4, ids_per_example=float("nan")), ValueError, "ids_per_example"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
