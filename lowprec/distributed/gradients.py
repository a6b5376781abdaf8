"""Averaging the gradients of replicated tables, by sending only the rows that they have.

Every rank adds up the same entries in the same order, so all get the same bits. The average has the
form that the gradients had: unbuilt, sparse or dense.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.distributed.ranks import Form, Ranks
from lowprec.integrations.tensors import sparse_indices, sparse_values
from lowprec.kernels.descriptors import Entries
from lowprec.tables.gradients.entries import as_dense, as_sparse, joined, summed
from lowprec.tables.gradients.origin import Origin
from lowprec.tables.gradients.row_gradient import GradientParts, RowGradient, mend_, row_gradient, set_origin_
from lowprec.tables.optimizer_state import plain
from lowprec.tables.store import RowStore


class Kind(IntEnum):
    """The form of a gradient. Where the ranks' differ, the average has the last."""

    NONE = 0
    SPARSE = 1
    UNBUILT = 2
    DENSE = 3


class Sizes(NamedTuple):
    """What other ranks must know to receive a gradient."""

    kind: int = Kind.NONE
    num_entries: int = 0
    num_bags: int = 0  # if entries share their values, as those of a bag do
    has_scales: int = 0


class LocalGradient:
    """This rank's gradient of one table. Without ``has_inputs`` it has none, whatever is in ``.grad``."""

    def __init__(self, weight: Tensor, has_inputs: bool) -> None:
        self.weight, self.sizes = weight, Sizes()
        self._entries: Entries | None = None
        self._dense: Tensor | None = None
        self._store = RowStore.of(weight)
        self._origin = None if weight.grad is None else mend_(weight.grad, self._store.table())
        if not has_inputs or (grad := weight.grad) is None:
            return
        if isinstance(grad, RowGradient) and (entries := grad.entries()):
            self._take(Kind.UNBUILT, _shortened(entries, grad.num_parts > 1, weight))
        elif grad.is_sparse and grad.sparse_dim() == 1:
            entries = Entries(sparse_indices(grad)[0], sparse_values(grad).detach())
            self._take(Kind.SPARSE, entries if grad.is_coalesced() else summed(entries, len(weight)))
        else:
            self._dense = dense = (
                plain(grad.built() if isinstance(grad, RowGradient) else grad.to_dense())
                .detach()
                .to(weight.dtype)
            )
            self._rows = ((dense.amax(1) != 0) | (dense.amin(1) != 0)).nonzero().view(-1)
            self.sizes = Sizes(Kind.DENSE, len(self._rows))

    def _take(self, kind: Kind, entries: Entries) -> None:
        self._entries, num_bags = entries, 0 if entries.sources is None else len(entries.values)
        self.sizes = Sizes(kind, len(entries.rows), num_bags, entries.scales is not None)

    def tensors(self) -> list[Tensor]:
        """Return the entries, as ``_forms`` describes them."""
        if not self.sizes.num_entries:
            return []
        if self._dense is not None:
            return [self._rows, self._dense[self._rows]]
        return [tensor for tensor in self._entries or () if tensor is not None]

    def rows(self) -> list[Tensor]:
        """Return the rows that it reaches, as a list of at most one tensor. A negative row is none."""
        if self._dense is not None:
            return [self._rows]
        return [] if self._entries is None else [self._entries.rows]

    def whole(self) -> Tensor:
        """Return the gradient as a dense tensor that may be overwritten."""
        if self._dense is not None:
            return self._dense.contiguous()
        if self._entries is not None:
            return as_dense(self._entries, self.weight.shape, self.weight.dtype)
        return torch.zeros(self.weight.shape, dtype=self.weight.dtype, device=self.weight.device)

    def inherit(self, average: Tensor) -> Tensor:
        """Have ``average`` keep the rows that this rank's gradient had pinned, and return it."""
        if self._store.table() is not None:
            set_origin_(average, self._origin or Origin.now())
        return average

    def built(self, kind: int, parts: list[Entries]) -> Tensor:
        """Return the sum of ``parts``, as a gradient of that kind."""
        weight = self.weight
        if kind == Kind.UNBUILT:
            contents = GradientParts(None, 0, None, self._store.reference).with_parts(parts)
            return row_gradient(weight.shape, weight.dtype, weight.device, contents)
        none = torch.empty(0, dtype=torch.int64, device=weight.device)
        entries = joined(parts) if parts else Entries(none, none.new_empty((0, weight.shape[1])).float())
        if kind == Kind.SPARSE:
            return as_sparse(entries, weight.shape, weight.dtype)
        if self._dense is None:
            return as_dense(entries, weight.shape, weight.dtype)
        rows, values, *_ = summed(entries, len(weight))
        return self._dense.zero_().index_copy_(0, rows, values.to(weight.dtype))


def averages(
    ranks: Ranks, gradients: Sequence[LocalGradient], sizes: Sequence[Sequence[Sizes]], divisor: int
) -> list[Tensor | None]:
    """Return each table's average, or None if no rank has a gradient. ``sizes`` is by table, then rank."""
    results: list[Tensor | None] = [None] * len(gradients)
    by_rows = []
    for number, (gradient, own) in enumerate(zip(gradients, sizes, strict=True)):
        kind = max(each.kind for each in own)
        if kind == Kind.DENSE and sum(each.num_entries for each in own) > len(gradient.weight):
            # The rows would be more than the table, as when it is tied to an output layer.
            whole = gradient.whole().div_(divisor).to(ranks.device)
            dist.all_reduce(whole, group=ranks.group)
            results[number] = whole.to(gradient.weight.device)
        elif kind != Kind.NONE:
            by_rows.append((number, kind))
    forms = [
        [form for number, _ in by_rows for form in _forms(sizes[number][rank], gradients[number].weight)]
        for rank in range(ranks.size)
    ]
    sent = [tensor for number, _ in by_rows for tensor in gradients[number].tensors()]
    received = list(map(iter, ranks.gather_uneven(sent, forms)))
    for number, kind in by_rows:
        parts, device = [], gradients[number].weight.device
        for (_, num_entries, num_bags, has_scales), tensors in zip(sizes[number], received, strict=True):
            if num_entries:
                rows, values = next(tensors).to(device), next(tensors).to(device).div_(divisor)
                rest = [next(tensors).to(device) if is_sent else None for is_sent in (num_bags, has_scales)]
                parts.append(Entries(rows, values, *rest))
        results[number] = gradients[number].built(kind, parts)
    return [
        result if result is None else gradient.inherit(result)
        for gradient, result in zip(gradients, results, strict=True)
    ]


def _shortened(entries: Entries, is_sum: bool, weight: Tensor) -> Entries:
    """Return a short form of an unbuilt gradient, if possible without waiting for its device.

    A sum of several gradients is never sent as it is. It may hold the last average, and would grow with each.
    """
    num_rows, is_on_cpu = len(weight), entries.rows.is_cpu
    if not is_sum and len(entries.values) < (min(len(entries.rows), num_rows) if is_on_cpu else num_rows):
        return entries
    if is_on_cpu or len(entries.rows) < num_rows:
        return summed(entries, num_rows)
    rows = entries.rows.new_full((num_rows + 1,), -1)  # a negative row lands on the last
    rows[entries.rows] = entries.rows
    return Entries(rows[:-1], as_dense(entries, weight.shape, entries.values.dtype))


def _forms(sizes: Sizes, weight: Tensor) -> list[Form]:
    _, count, num_bags, has_scales = sizes
    real, indices = torch.promote_types(weight.dtype, torch.float32), (torch.int64, (count,))
    forms: list[Form] = [indices, (real, (num_bags or count, weight.shape[1]))]
    return forms + [indices] * bool(num_bags) + [(torch.float32, (count,))] * has_scales if count else []
