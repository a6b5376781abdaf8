import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from lowprec.plan.shards import split


def test_a_column_shard_has_its_own_stride_and_not_the_tables():
    assert split((1000, 64), 1, 4) == [((1000, 16), (16, 1))] * 4


def test_a_split_of_the_last_of_three_dimensions_changes_both_outer_strides():
    assert split((8, 16, 32), 2, 4) == [((8, 16, 8), (128, 8, 1))] * 4


def test_five_rows_over_four_ranks_leave_the_last_none():
    shards = split((5, 8), 0, 4)
    assert [shard.shape for shard in shards] == [(2, 8), (2, 8), (1, 8), (0, 8)]


@given(st.tuples(st.integers(1, 70), st.integers(1, 70)), st.integers(0, 1), st.integers(1, 40))
def test_every_rank_gets_its_chunk(shape, dim, ranks):
    chunks = [tuple(chunk.shape) for chunk in torch.empty(shape).chunk(ranks, dim)]
    shards = split(shape, dim, ranks)
    assert len(shards) == ranks and [shard.shape for shard in shards if all(shard.shape)] == chunks


@pytest.mark.filterwarnings("error")
def test_planning_needs_no_process_group_and_ignores_one_that_exists():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    assert split((91, 3), 0, 2)[1].shape == (45, 3) and not dist.is_initialized()
    dist.init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
    try:
        assert split((93, 3), 0, 8)[7].shape == (9, 3)
        assert (dist.get_rank(), dist.get_world_size()) == (2, 3)
    finally:
        dist.destroy_process_group()
