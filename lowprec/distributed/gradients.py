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

from lowprec.compat.tensors import sparse_indices, sparse_values
from lowprec.distributed.channel import Channel, Form
from lowprec.kernels.descriptors import Entries
from lowprec.tables.entries import as_dense, as_sparse, joined, summed
from lowprec.tables.gradient import Contents, RowGradient, mend_, row_gradient, set_origin_
from lowprec.tables.origin import Origin
from lowprec.tables.state import plain
from lowprec.tables.store import RowStore


class Kind(IntEnum):
    """The form of a gradient. Where the ranks' differ, the average has the last."""

    NONE = 0
    SPARSE = 1
    UNBUILT = 2
    DENSE = 3


class Outline(NamedTuple):
    """What other ranks must know to receive a gradient."""

    kind: int = Kind.NONE
    num_entries: int = 0
    num_bags: int = 0  # if entries share their values, as those of a bag do
    has_scales: int = 0


class Share:
    """This rank's gradient of one table. Without ``has_inputs`` it has none, whatever is in ``.grad``."""

    def __init__(self, weight: Tensor, has_inputs: bool) -> None:
        self.weight, self.outline = weight, Outline()
        self._entries: Entries | None = None
        self._dense: Tensor | None = None
        self._table = RowStore.of(weight).table
        self._origin = None if weight.grad is None else mend_(weight.grad, self._table())
        if not has_inputs or (grad := weight.grad) is None:
            return
        if isinstance(grad, RowGradient) and (entries := grad.entries()):
            # Bags are sent as they are, if they are fewer than their ids. A sum of several gradients is
            # not, since it may hold the last average, and would double in length at each one.
            is_compact = len(entries.values) < len(entries.rows) and grad.num_parts == 1
            self._take(Kind.UNBUILT, entries if is_compact else summed(entries, len(weight)))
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
            self.outline = Outline(Kind.DENSE, len(self._rows))

    def _take(self, kind: Kind, entries: Entries) -> None:
        self._entries, num_bags = entries, 0 if entries.sources is None else len(entries.values)
        self.outline = Outline(kind, len(entries.rows), num_bags, entries.scales is not None)

    def tensors(self) -> list[Tensor]:
        """Return the entries, as ``_forms`` describes them."""
        if not self.outline.num_entries:
            return []
        if self._dense is not None:
            return [self._rows, self._dense[self._rows]]
        return [tensor for tensor in self._entries or () if tensor is not None]

    def whole(self) -> Tensor:
        """Return the gradient as a dense tensor that may be overwritten."""
        if self._dense is not None:
            return self._dense.contiguous()
        if self._entries is not None:
            return as_dense(self._entries, self.weight.shape, self.weight.dtype)
        return torch.zeros(self.weight.shape, dtype=self.weight.dtype, device=self.weight.device)

    def inherit(self, average: Tensor) -> Tensor:
        """Have ``average`` keep the rows that this rank's gradient had pinned, and return it."""
        if self._table() is not None:
            set_origin_(average, self._origin or Origin.now())
        return average

    def built(self, kind: int, parts: list[Entries]) -> Tensor:
        """Return the sum of ``parts``, as a gradient of that kind."""
        weight = self.weight
        if kind == Kind.UNBUILT:
            contents = Contents(None, 0, None, self._table).holding(parts)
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
    channel: Channel, shares: Sequence[Share], outlines: Sequence[Sequence[Outline]], divisor: int
) -> list[Tensor | None]:
    """Return each table's average, or None if no rank has a gradient. ``outlines`` is by table, then rank."""
    results: list[Tensor | None] = [None] * len(shares)
    by_rows = []
    for number, (share, own) in enumerate(zip(shares, outlines, strict=True)):
        kind = max(outline.kind for outline in own)
        if kind == Kind.DENSE and sum(outline.num_entries for outline in own) > len(share.weight):
            # The rows would be more than the table, as when it is tied to an output layer.
            results[number] = whole = share.whole().div_(divisor)
            dist.all_reduce(whole, group=channel.group)
        elif kind != Kind.NONE:
            by_rows.append((number, kind))
    forms = [
        [form for number, _ in by_rows for form in _forms(outlines[number][rank], shares[number].weight)]
        for rank in range(channel.size)
    ]
    sent = [tensor for number, _ in by_rows for tensor in shares[number].tensors()]
    received = list(map(iter, channel.tensors(sent, forms)))
    for number, kind in by_rows:
        parts, device = [], shares[number].weight.device
        for (_, num_entries, num_bags, has_scales), tensors in zip(outlines[number], received, strict=True):
            if num_entries:
                rows, values = next(tensors).to(device), next(tensors).to(device).div_(divisor)
                rest = [next(tensors).to(device) if is_sent else None for is_sent in (num_bags, has_scales)]
                parts.append(Entries(rows, values, *rest))
        results[number] = shares[number].built(kind, parts)
    return [
        result if result is None else share.inherit(result)
        for share, result in zip(shares, results, strict=True)
    ]


def _forms(outline: Outline, weight: Tensor) -> list[Form]:
    _, count, num_bags, has_scales = outline
    real, indices = torch.promote_types(weight.dtype, torch.float32), (torch.int64, (count,))
    forms: list[Form] = [indices, (real, (num_bags or count, weight.shape[1]))]
    return forms + [indices] * bool(num_bags) + [(torch.float32, (count,))] * has_scales if count else []
