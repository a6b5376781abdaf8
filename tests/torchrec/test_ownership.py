import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lowprec.torchrec.sharding.ownership import ShardLayout, Stripes

COUNT = 24_000


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("stride", [1, -1, 2, 3, 24, 2**32, 2**48])
def test_patterned_ids_spread_as_evenly_as_random_ones(size, stride):
    counts = np.bincount(ShardLayout(100, range(size)).owners(torch.arange(COUNT) * stride), minlength=size)
    assert abs(counts - COUNT / size).max() < 5 * (COUNT / size * (1 - 1 / size)) ** 0.5


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize(("count", "stride"), [(200, 1), (COUNT, 1), (COUNT, 2), (COUNT, 24)])
def test_no_rank_gets_much_over_its_share_of_a_plain_tables_small_or_even_ids(size, count, stride):
    counts = np.bincount(Stripes(10**9, range(size)).owners(torch.arange(count) * stride), minlength=size)
    assert counts.max() <= 1.25 * count / size


@given(st.integers(1, 3000), st.sets(st.integers(0, 9), min_size=1))
def test_stripes_give_each_id_one_row_and_each_rank_its_share(rows, holders):
    layout, ids = Stripes(rows, sorted(holders)), torch.arange(rows)
    owners, local = torch.from_numpy(layout.owners(ids).astype(np.int64)), layout.local_rows(ids)
    for rank in holders:
        assert abs(layout.rows_of(rank) - rows / len(holders)) < 1
        assert layout.rows_of(rank) == ShardLayout(rows, sorted(holders)).rows_of(rank)
        assert local[owners == rank].tolist() == list(range(layout.rows_of(rank)))
        assert torch.equal(layout.part(ids, rank), ids[owners == rank])
