"""Recall and NDCG over all items."""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_TOP = 20
_GROUPS = 256
_SCORES_AT_ONCE = 1 << 22


def ranking_quality(
    users: Tensor, items: Tensor, seen: NDArray[Any], wanted: NDArray[Any]
) -> dict[str, float]:
    """Rank the items that a user has not seen by the product of their vectors, and average over users.

    ``seen`` and ``wanted`` each have a sorted line of users and a line of items, and share no pair. Only
    users in ``wanted`` count. Items that tie, as all do for a user with no row, share their places evenly.
    """
    # Scores that overflow would tie, and NaN would come first.
    if not torch.isfinite(users.abs().max() * items.abs().max() * users.shape[1]):
        return {"recall_at_20": math.nan, "ndcg_at_20": math.nan}
    scored, owners, counts = np.unique(wanted[0], return_inverse=True, return_counts=True)
    seen = seen[:, np.isin(seen[0], scored)]
    seen, wanted = np.stack([np.searchsorted(scored, seen[0]), seen[1]]), np.stack([owners, wanted[1]])
    above, through = _places(users[scored], items, seen, wanted)
    first, last, ties = np.minimum(above, _TOP), np.minimum(through, _TOP), through - above
    gains = np.append(0, np.cumsum(1 / np.log2(np.arange(_TOP) + 2)))  # of the first 0, 1, 2... places
    found = np.bincount(owners, (last - first) / ties)
    gained = np.bincount(owners, (gains[last] - gains[first]) / ties)
    return {
        "recall_at_20": float(np.mean(found / counts)),
        "ndcg_at_20": float(np.mean(gained / gains[np.minimum(counts, _TOP)])),
    }


def _places(users: Tensor, items: Tensor, seen: NDArray[Any], wanted: NDArray[Any]) -> NDArray[np.int64]:
    """Return how many items score above each wanted one, and how many no lower. Exact only near the top."""
    places = np.repeat([[_TOP], [_TOP + 1]], wanted.shape[1], 1)
    padded = torch.nn.functional.pad(items, (0, 0, 0, -len(items) % _GROUPS))
    at_once = max(_SCORES_AT_ONCE // len(padded), 1)
    scratch = users.new_empty(min(at_once, len(users)), len(padded))
    for start in range(0, len(users), at_once):
        own = users[start : start + at_once]
        scores = torch.mm(own, padded.T, out=scratch[: len(own)])
        table, span = scores.numpy(), (start, start + len(own))
        hidden = seen[:, slice(*np.searchsorted(seen[0], span))]
        table[hidden[0] - start, hidden[1]] = table[:, len(items) :] = -np.inf
        # An item below the best of 20 groups is not in the top 20. That rules out most, with no sort.
        floors = scores.view(len(own), -1, _GROUPS).amax(1).topk(_TOP).values[:, -1].numpy()
        pairs = np.arange(*np.searchsorted(wanted[0], span))
        lines = wanted[0, pairs] - start
        values = table[lines, wanted[1, pairs]]
        is_near = values >= floors[lines]
        for pair, line, value in zip(pairs[is_near], lines[is_near], values[is_near], strict=True):
            places[:, pair] = np.count_nonzero(table[line] > value), np.count_nonzero(table[line] >= value)
    return places
