"""The rows that have the greatest inner products with some queries, found a piece of the table at a time.

A score and its row make one int64 *key*, which sorts as the results do. So pieces merge in any order::

    | the score's bits, made to sort as an integer | 2**31 - 1 - row |

Of equal scores the lowest row comes first. NaN is the greatest score, as in ``torch.topk``.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from lowprec.kernels.memory import chunk_size

LOW_BITS = 2**31 - 1
NO_KEY = -(2**63)  # below that of every score


def best_keys(
    read: Callable[[Tensor], Tensor], num_rows: int, queries: Tensor, k: int, occupied: Tensor | None
) -> Tensor:
    """Return the ``k`` greatest keys of each query. ``read`` gives the vectors of some rows."""
    best = torch.full((len(queries), k), NO_KEY, device=queries.device)
    size = max(chunk_size(queries) // 2 // max(queries.shape), k)
    for first in range(0, num_rows, size):
        rows = torch.arange(first, min(first + size, num_rows), device=queries.device)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            keys = keys_of(queries @ read(rows).float().T, rows)
        if occupied is not None:
            keys.masked_fill_(occupied[rows >> 6] >> (rows & 63) & 1 == 0, NO_KEY)
        best = torch.cat([best, keys], dim=1).topk(k, sorted=False).values
    return best


def keys_of(scores: Tensor, rows: Tensor) -> Tensor:
    """Return the key of each float32 score."""
    ranks = _ordered((scores + 0.0).view(torch.int32)).masked_fill_(scores.isnan(), LOW_BITS)
    return ranks.long() << 32 | LOW_BITS - rows


def scores_and_rows(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Undo ``keys_of``."""
    return _ordered((keys >> 32).int()).view(torch.float32), LOW_BITS - (keys & LOW_BITS)


def _ordered(bits: Tensor) -> Tensor:
    return bits ^ bits >> 31 & LOW_BITS
