"""The literal tables here stand for what users have saved. An id of 100 or more is shard 1's."""

import numpy as np
import pytest
import torch

from lowprec.io.saved_table import SavedTable
from lowprec.torchrec.sharding import boundaries
from lowprec.torchrec.sharding.ownership import ShardLayout

UNEVEN = [1, 10, 11, 0, 1, 2, 100, 2]  # shards of five rows and of three


class ByHundreds(ShardLayout):
    def owners(self, ids):
        return (ids >= 100).numpy().astype(int)


def found(saved):
    spans = []
    for ids in torch.tensor(saved).chunk(2):
        spans.append(
            boundaries.spans_in(SavedTable({}, {"ids": ids, "occupied": ids >= 10}), ByHundreds(8, [0, 1]))
        )
    shards = boundaries.saved_shards([4, 4], spans)
    return shards and np.concatenate(shards).tolist()


@pytest.mark.parametrize(
    ("saved", "bounds_and_needs"),
    [
        (UNEVEN, [0, 5, 8, 5, 3]),
        ([10, 11, 12, 100, 101, 0, 0, 2], [0, 3, 8, 3, 5]),
        ([0, 10, 0, 0, 0, 0, 100, 0], [0, 4, 8, 2, 3]),  # even shards leave no marks
        ([0] * 8, [0, 4, 8, 0, 0]),
        ([10, 100, 11, 0, 0, 0, 0, 0], None),
    ],
)
def test_the_shards_that_saved_a_table_are_found_from_its_ids(saved, bounds_and_needs):
    assert found(saved) == bounds_and_needs


@pytest.mark.parametrize(("sizes", "expected"), [([5, 3], UNEVEN), ([4, 4], [0, 10, 11, 0, 0, 0, 100, 0])])
def test_only_uneven_shards_mark_their_free_ends(sizes, expected):
    ids = torch.tensor([0, 10, 11, 0, 0, 0, 100, 0])
    for number, own in enumerate(ids.split(sizes)):
        boundaries.mark_(own, own >= 10, number, ShardLayout(8, [0, 1], sizes))
    assert ids.tolist() == expected
