import pytest
import torch

from lowprec import ZCHEmbedding, zch
from tests.zch.support import WIDTH, assert_same, hear_from, held, ints, snapshot

pytestmark = pytest.mark.usefixtures("device")


def table_with(eviction, capacity=3):
    return ZCHEmbedding(capacity, WIDTH, eviction=eviction).requires_grad_(False)


@pytest.mark.parametrize("policy", [zch.LRU(), zch.LFU(50), zch.TTL(30)], ids=repr)
def test_victims_are_exactly_the_lowest_over_many_turnovers(policy):
    capacity = 20_000  # enough that the queue of victims holds a small, sampled share
    table, scores = table_with(policy, capacity), torch.zeros(400_000, dtype=torch.float64)
    present = torch.zeros(len(scores), dtype=torch.bool)
    for now in range(1, 200):
        batch = (torch.rand(600) ** 3 * len(scores)).long()
        table(batch)
        after = torch.zeros_like(present).index_fill_(0, table.export_rows()[0], True)
        gone, candidates = present & ~after, (present & after).index_fill_(0, batch, False)
        assert after[batch].all()
        if isinstance(policy, zch.TTL):
            assert (scores[gone] < now - 30).all()
            assert (scores[candidates] >= now - 30).all()
        elif gone.any():
            assert table.num_ids == capacity
            assert scores[gone].max() <= scores[candidates].min()
        scores[gone], present = 0, after
        if isinstance(policy, zch.LFU):
            scores.index_add_(0, batch, torch.full((600,), 2 ** (now / 50), dtype=torch.float64))
        else:
            scores[batch] = now
    assert table.stats()["evictions"] > 2 * capacity


@pytest.mark.parametrize(("half_life", "survivor"), [(1000, 1), (1, 2)])
def test_lfu_forgets_old_popularity_at_its_half_life(half_life, survivor):
    table = table_with(zch.LFU(half_life), 2)
    table(ints(*[1] * 50))
    for _ in range(10):
        table(ints(2))
    table(ints(3))
    assert held(table) == {survivor, 3}


def test_lfu_keeps_its_order_past_the_range_of_a_float():
    table = table_with(zch.LFU(1))
    for _ in range(1030):
        table(ints(1, 1, 2, 3, 3))
    table(ints(4))
    assert held(table) == {1, 3, 4}


def test_ttl_follows_the_users_clock_which_never_runs_backwards():
    now = [1000]
    table = table_with(zch.TTL(60, clock=lambda: now[0]), 9)
    for now[0], i, expected in [(1000, 1, {1}), (1060, 2, {1, 2}), (0, 3, {1, 2, 3}), (1061, 4, {2, 3, 4})]:
        table(ints(i))
        assert held(table) == expected


def test_features_that_share_a_table_have_their_own_ttl_and_share_a_step():
    table, history = table_with(zch.TTL({"query": 1, "user": 3}), 9), []
    table(ints(1, 3), feature="user")
    table(ints(2, 3), feature="query")
    for _ in range(4):
        table(ints(), feature="user")
        table(ints(), feature="query")
        history.append(held(table))
    assert history == [{1, 2, 3}, {1, 3}, {1, 3}, set()]


@pytest.mark.parametrize(
    ("policy", "message"), [(zch.TTL({"user": 3}), "feature="), (zch.TTL(3, lambda: float("nan")), "finite")]
)
def test_a_lookup_that_ttl_cannot_date_changes_nothing(policy, message):
    table = table_with(policy)
    before = snapshot(table)
    with pytest.raises(ValueError, match=message):
        table(ints(1))
    assert_same(snapshot(table), before)


@pytest.mark.parametrize("policy", [zch.LRU(), zch.LFU(), zch.TTL(5)], ids=repr)
def test_new_ids_beyond_the_room_there_is_are_misses(policy):
    table = table_with(policy)
    table(ints(1))
    with pytest.warns(UserWarning, match="is full"):
        out = table(ints(5, 6, 7, 8, 1, 5))
        hear_from(table)
    assert out.any(1).tolist() == [True, True, False, False, True, True]
    assert (
        table.stats().items() >= {"hits": 2, "inserts": 3, "misses": 2, "evictions": 0, "load": 1.0}.items()
    )


@pytest.mark.parametrize("batch_size", [5000, 40_000])
def test_a_row_takes_at_most_40_bytes_beyond_its_vector(batch_size):
    table = ZCHEmbedding(100_000, 16, eviction=zch.LFU(), admission=zch.MinCount(1)).requires_grad_(False)
    for batch in torch.arange(160_000).split(batch_size):
        table(batch)
    rowwise_state = 4
    assert 2 * 16 + 20 < table.stats()["bytes"] / table.capacity + rowwise_state <= 2 * 16 + 40


@pytest.mark.parametrize(
    "make", [lambda: zch.LFU(0), lambda: zch.TTL(0), lambda: zch.TTL({}), lambda: zch.TTL(1, clock=5)]
)
def test_bad_policies_are_refused(make):
    with pytest.raises((ValueError, TypeError), match="must be"):
        make()
