import pytest
import torch

from lowprec.serving import perfect_hash

N = 100_000
PATTERNS = {
    "consecutive": torch.arange(N),
    "around zero": torch.arange(-N // 2, N // 2),
    "high bits only": torch.arange(2**16) << 48,
    "two fields": (torch.arange(300)[:, None] << 32 | torch.arange(300)).view(-1),
    "single bits": 1 << torch.arange(64),
    "opposite top bits": torch.tensor([0, -(2**63)]),
    "complements": torch.cat([torch.arange(1000), ~torch.arange(1000)]),
}


def assert_perfect(ids):
    built = perfect_hash.build(ids)
    slots = perfect_hash.slots(ids, built.multiplier, built.pilots, len(ids))
    assert torch.equal(slots.sort().values, torch.arange(len(ids)))
    assert torch.equal(built.ids[slots], ids)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_patterned_ids_fill_the_slots_exactly(pattern):
    assert_perfect(PATTERNS[pattern])


def test_so_does_every_small_number_of_ids():
    for count in range(130):
        assert_perfect(torch.randint(-(2**63), 2**63 - 1, (count,)))
        assert_perfect(torch.arange(count))


def test_the_order_of_the_ids_makes_no_difference():
    ids = torch.randint(2**62, (1000,))
    torch.testing.assert_close(perfect_hash.build(ids), perfect_hash.build(ids.flip(0)), rtol=0, atol=0)


def test_a_repeated_id_is_refused():
    with pytest.raises(ValueError, match="more than once"):
        perfect_hash.build(torch.tensor([1, 2, 1]))
