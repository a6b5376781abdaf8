"""Reading rows, and summing their gradients. A negative row number stands for no row.

A table's gradient is a list of entries: entry ``i`` adds ``scales[i] * values[sources[i]]`` to
row ``rows[i]``. Without ``sources`` each entry has its own value; without ``scales`` they are 1.
"""

import torch
from torch import Tensor

from lowprec.kernels.reference.rows import read_rows, width_of
from lowprec.kernels.rules import working_dtype


def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """Return ``rows`` of ``table`` in float32 or wider, with zeros for no row."""
    present, width = rows >= 0, width_of(table, width)
    out = torch.zeros(len(rows), width, dtype=working_dtype(table), device=table.device)
    out[present] = read_rows(table, rows[present], width)
    return out


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """Return the sum or mean of each bag. ``offsets`` runs from 0 to ``len(rows)``."""
    bags, scales = bag_entries(rows, offsets, mean)
    vectors = gather(table, rows, width)
    if mean:
        vectors = vectors * scales.unsqueeze(1)
    if weights is not None:
        vectors = vectors * torch.where(rows >= 0, weights, 0).unsqueeze(1)
    return vectors.new_zeros(len(offsets) - 1, vectors.shape[1]).index_add_(0, bags, vectors)


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """Return each entry's bag and, for a mean, its share of that bag (else an empty tensor)."""
    bags = torch.repeat_interleave(offsets.diff(), output_size=len(rows))
    if not mean:
        return bags, torch.empty(0, dtype=torch.float32, device=rows.device)
    counts = rows.new_zeros(len(offsets) - 1).index_add_(0, bags, (rows >= 0).long())
    return bags, counts.clamp(min=1).float().reciprocal()[bags]


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """Return the distinct rows in ascending order, and the sum of each one's entries."""
    present = rows >= 0
    terms = values[present if sources is None else sources[present]].to(working_dtype(values))
    if scales is not None:
        terms = terms * scales[present].unsqueeze(1)
    distinct, groups = rows[present].unique(return_inverse=True)
    if len(distinct) and distinct[-1] >= num_rows:
        raise IndexError(f"row {int(distinct[-1])} is out of range for a table of {num_rows:,} rows")
    return distinct, terms.new_zeros(len(distinct), values.shape[1]).index_add(0, groups, terms)
