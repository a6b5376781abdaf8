"""Exact search of a table's rows as they are stored, on any device."""

from functools import partial

import torch
from torch import Tensor

from lowprec.kernels import ops
from lowprec.kernels.descriptors import MAX_SCALED_WIDTH, describe
from lowprec.kernels.groups import are_native
from lowprec.kernels.reference import search


def top_rows(
    stored: Tensor, width: int, queries: Tensor, k: int, occupied: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each query's ``k`` greatest inner products, in descending order, and their rows.

    Args:
        queries: A matrix of this ``width``, on the table's device.
        k: No more than there are rows to choose from.
        occupied: int64 words with a bit for each row, which is set if the row may be chosen.
    """
    queries = queries.detach().float().resolve_neg()
    keys = torch.empty(len(queries), k, dtype=torch.int64, device=queries.device)
    if keys.numel():
        # The kernel decodes rows onto the stack.
        table = describe(stored, width) if are_native(keys, [queries]) and width <= MAX_SCALED_WIDTH else None
        if table is None:
            keys = search.best_keys(
                partial(ops.gather, stored, width=width), len(stored), queries, k, occupied
            )
        else:
            keys = ops.load("cpu").best_keys(table, queries, k, occupied)
    return search.scores_and_rows(keys.topk(k).values)
