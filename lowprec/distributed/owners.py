"""Which shard of a table owns an id. Checkpoints, deltas and frozen tables all rely on this rule."""

import math

from torch import Tensor

from lowprec.kernels.idmaps import hashed
from lowprec.kernels.streams import derive

# A key of its own: with the index's hash, a rank's ids would crowd into one part of its index.
OWNER_KEY = derive(int.from_bytes(b"owner"))

_LOG_ODDS = math.log(1e9)  # against a shard's ids outnumbering its rows while the table has room


def shards_of(ids: Tensor, count: int) -> Tensor:
    """Return the number of each id's shard, among ``count``."""
    # In place, since on a large batch a new tensor costs more than the arithmetic.
    return hashed(ids, OWNER_KEY).bitwise_right_shift_(31).mul_(count).bitwise_right_shift_(32)


def spare_rows(capacity: int, count: int) -> int:
    """Return how many rows each of ``count`` shards needs beyond its share, by Bernstein's bound."""
    variance = -(-capacity // count) * (1 - 1 / count)
    return math.ceil(math.sqrt(2 * _LOG_ODDS * variance) + 2 * _LOG_ODDS / 3)
