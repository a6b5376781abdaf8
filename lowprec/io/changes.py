"""What a log knows of one table or tensor: the digest of each row, and which rows it has yet to send."""

import torch
from torch import Tensor

from lowprec.io.blocks import Blocks
from lowprec.io.fields import integers
from lowprec.io.formats.on_disk import Block
from lowprec.io.row_digests import digests_of, rows_where
from lowprec.tables.index.interface import find
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.packing import saved_form


class TableChanges:
    """The changes to a ZCH table.

    Attributes:
        unsent: Whether each row has changed since the last delta.
        gone: The ids that it has lost since, which a serving copy may hold.
        is_new: Whether no delta has had it yet, so that the next must replace all that a copy holds.
    """

    def __init__(self) -> None:
        self._ids = self._digests = self.gone = integers([])
        self._occupied = self.unsent = self._ids.bool()
        self.is_new = True

    def look(self, table: MappedTable) -> None:
        """Note what has changed since the last look. The caller keeps the table from changing."""
        index = table.index
        ids, occupied = index.ids_of(slice(None)).to("cpu", copy=True), index.occupied().cpu()
        digests, both = digests_of(table.store.values, occupied), slice(min(len(ids), len(self._ids)))
        is_kept, unsent = torch.zeros_like(self._occupied), occupied.clone()
        is_kept[both] = self._occupied[both] & occupied[both] & (self._ids[both] == ids[both])
        unsent[both] &= ~is_kept[both] | self.unsent[both] | (self._digests[both] != digests[both])
        gone = torch.cat([self.gone, self._ids[self._occupied & ~is_kept]])
        gone = gone[find(index, gone).cpu() < 0].unique()  # an id may have come back to another row
        self._ids, self._occupied, self._digests = ids, occupied, digests
        self.unsent, self.gone = unsent, gone[:0] if self.is_new else gone

    def delta(self, table: MappedTable) -> dict[str, Tensor]:
        """Return the table's part of the next delta."""
        self.look(table)
        vectors = rows_where(self.unsent, saved_form(table.store.weight))
        part = {"ids": rows_where(self.unsent, self._ids), "vectors": vectors, "evicted": self.gone}
        return part | ({"replaces": integers(table.options.shard)} if self.is_new else {})

    def mark_sent(self) -> None:
        self.unsent, self.gone, self.is_new = torch.zeros_like(self.unsent), self.gone[:0], False

    def resume(self, table: MappedTable, unsent: Tensor | None, gone: Tensor) -> None:
        """Go on from a table that has just been loaded. With no ``unsent``, every row is."""
        self.look(table)
        self.gone, self.is_new = gone, False
        if unsent is not None:
            self.unsent[: len(unsent)] &= unsent


class TensorChanges:
    """The changes to this rank's blocks of any other tensor. One with no columns counts as a single row."""

    def __init__(self) -> None:
        self._digests = integers([])
        self.unsent = self._digests.bool()
        self._form: object = None

    def look(self, blocks: Blocks) -> None:
        """Note what has changed since the last look."""
        digests = torch.cat([integers([]), *(digests_of(rows) for _, rows in _as_rows(blocks))])
        form = blocks.shape, [(offsets, tensor.shape, tensor.dtype) for offsets, tensor in blocks.own]
        is_alike = form == self._form
        self.unsent = (
            self.unsent | (digests != self._digests) if is_alike else torch.ones_like(digests).bool()
        )
        self._digests, self._form = digests, form

    def delta(self, blocks: Blocks) -> dict[str, Tensor]:
        """Return the tensor's part of the next delta."""
        self.look(blocks)
        part, flags = {"shape": integers(blocks.shape)}, self.flags(blocks)
        if self.unsent.any():
            values = [
                rows_where(own, rows) for (_, own), (_, rows) in zip(flags, _as_rows(blocks), strict=True)
            ]
            part["values"] = torch.cat(values) if values[1:] else values[0]
            if blocks.is_split or not self.unsent.all():
                part["rows"] = torch.cat([own.nonzero().view(-1) + first for (first,), own in flags])
        return part | ({"replaces": integers([])} if self.unsent.all() else {})

    def flags(self, blocks: Blocks) -> list[Block]:
        """Return ``unsent``, cut as the tensor is."""
        runs = _as_rows(blocks)
        parts = self.unsent.split([len(rows) for _, rows in runs])
        return [Block((first,), part) for (first, _), part in zip(runs, parts, strict=True)]

    def mark_sent(self) -> None:
        self.unsent = torch.zeros_like(self.unsent)

    def resume(self, blocks: Blocks, unsent: Tensor | None) -> None:
        """Go on from a tensor that has just been loaded, given the flags of the whole, or None for all."""
        self.look(blocks)
        if unsent is not None:
            Blocks(tuple(unsent.shape), self.flags(blocks)).fill(unsent)


def as_rows(tensor: Tensor) -> Tensor:
    """Return a view of ``tensor`` with the rows that a delta has."""
    return tensor if tensor.dim() > 1 else tensor[None]


def _as_rows(blocks: Blocks) -> list[tuple[int, Tensor]]:
    """Return the first row of each block that has any values, and its rows."""
    is_by_row = len(blocks.shape) > 1 or blocks.is_split
    own = [block for block in blocks.own if block.tensor.numel()]
    return [(offsets[0], tensor) if is_by_row else (0, tensor[None]) for offsets, tensor in own]
