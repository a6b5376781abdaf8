"""Finding where each shard's rows lie in a saved table, so that every id can return to its own row.

A checkpoint is read in even parts, but shards with uneven quotas wrote it in uneven ones. An id's hash names
its shard, so only free rows are in doubt. Such a shard therefore marks its first and last rows, if they are
free: their entry in ``ids``, which is otherwise 0, is the shard's number plus one.
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from torch import Tensor

from lowprec.io.saved_table import SavedTable
from lowprec.torchrec.sharding.ownership import ShardLayout

_NOWHERE = 2**62


def mark_(ids: Tensor, occupied: Tensor, number: int, layout: ShardLayout) -> None:
    """Mark the saved rows of shard ``number``, unless ``layout`` is even."""
    if layout.spans != ShardLayout(layout.rows, layout.holders).spans:
        for span in layout.spans_of(layout.holders[number]):
            for row in (0, span.size - 1):
                ids[row] = ids[row] if occupied[row] else number + 1


def spans_in(saved: SavedTable, layout: ShardLayout) -> np.ndarray:
    """Return the first and the end of each shard's rows in one part of a saved table."""
    ids, occupied, holders = saved.rows["ids"].cpu(), saved.rows["occupied"], layout.holders
    owners = layout.owners(ids[rows := occupied.nonzero().view(-1)])
    marked = ((ids > 0) & (ids <= len(holders)) & ~occupied).nonzero().view(-1)
    spans = np.array([[_NOWHERE, -_NOWHERE]] * len(holders))
    for places, numbers in ((rows, np.searchsorted(holders, owners)), (marked, ids[marked].numpy() - 1)):
        np.minimum.at(spans[:, 0], numbers, places.numpy())
        np.maximum.at(spans[:, 1], numbers, places.numpy() + 1)
    return spans


def saved_shards(lengths: Sequence[int], spans: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the bounds between the shards that wrote some parts, and how many rows each needs.

    Return None if the table was not sharded as it is now. The parts have ``lengths``, and ``spans_in`` them.
    """
    firsts = np.array([0, *accumulate(lengths)])
    shifted = np.stack(spans) + firsts[:-1, None, None]
    starts, ends = shifted[..., 0].min(0), shifted[..., 1].max(0)
    needed, count = np.maximum(ends - starts, 0), len(starts)
    share, extra = divmod(int(firsts[-1]), count)
    even = np.array([0, *accumulate(share + (number < extra) for number in range(count))])
    for bounds in (np.array([0, *accumulate(needed)]), even):
        if bounds[-1] == firsts[-1] and ((bounds[:-1] <= starts) & (ends <= bounds[1:])).all():
            return bounds, np.maximum(ends - bounds[:-1], 0)
    return None
