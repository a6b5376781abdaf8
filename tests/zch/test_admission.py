import pytest
import torch

from lowprec import ZCHEmbedding, zch
from lowprec.tables.policies import admission
from tests.zch.support import WIDTH, held, ints

pytestmark = pytest.mark.usefixtures("device")


def test_min_count_admits_at_the_nth_sighting_and_counts_repeats():
    table = ZCHEmbedding(9, WIDTH, admission=zch.MinCount(3))
    out = table(ints(1, 1, 2, 3, 3, 3))
    out.sum().backward()
    assert out.any(1).tolist() == [False] * 3 + [True] * 3
    assert table.weight.grad.any(1).sum() == 1
    table(ints(1, 2))
    assert held(table) == {1, 3}


def test_min_count_stays_bounded_and_selective_on_an_endless_stream_of_rare_ids():
    table = ZCHEmbedding(10_000, 1, admission=zch.MinCount(2, counters=2**16))
    size, total = table.stats()["bytes"], 500_000
    for batch in torch.arange(total).split(500):
        table(batch)
    assert table.num_ids < 0.004 * total
    assert table.stats()["bytes"] == size
    table(ints(-5, -5))
    assert table.contains(ints(-5))


@pytest.mark.parametrize(("lookups", "repeats"), [(1, 1), (3, 1), (1, 3)])
def test_probability_gives_each_sighting_its_own_chance(lookups, repeats):
    count, table = 20_000, ZCHEmbedding(20_000, 1, admission=zch.Probability(0.2), seed=0)
    for _ in range(lookups):
        table(torch.arange(count).repeat(repeats))
    chance = 1 - 0.8 ** (lookups * repeats)
    assert abs(table.num_ids / count - chance) < 5 * (chance * (1 - chance) / count) ** 0.5


@pytest.mark.parametrize(("p", "expected"), [(0, 0), (1, 500)])
def test_probability_is_exact_at_its_ends_and_spares_torchs_generator(p, expected):
    table, before = ZCHEmbedding(500, 1, admission=zch.Probability(p), seed=0), torch.get_rng_state()
    table(torch.arange(500))
    assert table.num_ids == expected
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "make", [lambda: zch.MinCount(0), lambda: zch.MinCount(256), lambda: zch.Probability(1.5)]
)
def test_bad_policies_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


def test_a_sketch_above_todays_default_size_is_loaded_whole(monkeypatch):
    """Release 0.1.0 gave every row four counters, however large the table."""
    old = ZCHEmbedding(2**17, 1, admission=zch.MinCount(2))
    old(torch.tensor([7]))
    monkeypatch.setattr(admission, "_MOST_COUNTERS", 2**18)
    new = ZCHEmbedding(2**17, 1, admission=zch.MinCount(2))
    new.load_state_dict(old.state_dict())
    new(torch.tensor([7, 8]))
    assert new.contains(torch.tensor([7, 8])).tolist() == [True, False]
