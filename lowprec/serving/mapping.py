"""Turning ids into a bank's rows. Ids are 1-D and int64. All of it can be scripted."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.serving import perfect_hash
from lowprec.serving.capture import guarded, is_captured


class Form(NamedTuple):
    """All that tables must share, besides a bank, to be read together.

    Attributes:
        bits: Those of a code, or 0 where the rows are floats.
        mode: How bags are pooled, or "" for a vector for each id.
        padding: An id that has no row, and is no miss.
        must_hit: Whether a miss is an error.
        signature: That of the bank.
    """

    width: int
    bits: int
    mode: str
    padding: int | None
    must_hit: bool
    signature: int


def lines_of(
    arrays: list[Tensor], form: Form, tables: Tensor, ids: Tensor, faults: Tensor | None = None
) -> list[Tensor]:
    """Return the layout's words for ``tables``, which has a table's number for each id, or one for all.

    A captured graph fails here if there are ``faults``, or if it has been given other tables or shapes.
    """
    layout = arrays[0]
    if is_captured():
        # By way of the ids, so that no optimizer takes the layout for a constant.
        lengths = layout.index_select(0, ids.sum().view(1) * 0 + (layout.size(0) - 1))[0]
        misfits = ((lengths[0] != arrays[1].size(0)) | (lengths[6] != form.signature)).long()
        if len(arrays) > 2:
            misfits = misfits + ((lengths[1] != arrays[2].size(0)) | (lengths[2] != arrays[3].size(0))).long()
        if len(arrays) > 4:
            misfits = misfits + (lengths[3] != arrays[5].size(0)).long()
        tables = guarded(tables, misfits if faults is None else misfits + faults)
    return layout.index_select(0, tables).unbind(1)  # type: ignore[return-value]


def rows_of(arrays: list[Tensor], form: Form, line: list[Tensor], ids: Tensor) -> Tensor:
    """Return the row that each id reads in a lookup. Raise for one that must have a row and has none."""
    absent, padding = arrays[1].size(0) - 1, form.padding
    rows = find(arrays, line, ids)
    if form.must_hit:
        is_missed = rows == absent if padding is None else (rows == absent) & (ids != padding)
        if is_captured():
            rows = guarded(rows, is_missed.sum())
        elif bool(is_missed.any()):
            missed, size = int(ids[is_missed][0]), int(line[3].expand_as(ids)[is_missed][0])
            if len(arrays) == 2:
                raise IndexError(f"index {missed} is out of range for a table of {size} rows")
            raise KeyError(f"id {missed} is not in the table (on_miss='error')")
    return rows if padding is None else rows.masked_fill(ids == padding, absent)


def find(arrays: list[Tensor], line: list[Tensor], ids: Tensor) -> Tensor:
    """Return each id's own row, or else its fallback, or else the bank's last. It never raises."""
    rows = own_rows(arrays, line, ids)
    if len(arrays) < 6:
        return rows
    return torch.where(rows != arrays[1].size(0) - 1, rows, _borrowed(arrays[5], line, ids))


def own_rows(arrays: list[Tensor], line: list[Tensor], ids: Tensor) -> Tensor:
    """Return each id's row, or the bank's last if it has none. ``arrays[2]`` tells strangers apart."""
    absent = arrays[1].size(0) - 1
    if len(arrays) == 2:
        return torch.where((ids >= 0) & (ids < line[3]), ids + line[5], absent)
    slots = perfect_hash.slots_in_bank(ids, line, arrays[3])
    is_held = perfect_hash.taken(arrays[2], slots) == ids
    if len(arrays) == 4:
        return torch.where(is_held, slots, absent)
    rows = arrays[4].gather(0, slots).long()
    return torch.where(is_held & (rows >= 0), rows + line[5], absent)


def held(arrays: list[Tensor], line: list[Tensor], places: Tensor) -> tuple[Tensor, Tensor]:
    """Return the ids that have these places among a table's, and their rows."""
    if len(arrays) == 2:
        return places, places + line[5]
    slots = places + ((line[4] - line[3] * 0x80000000) >> 32)
    return arrays[2].gather(0, slots), slots if len(arrays) == 4 else arrays[4].gather(0, slots) + line[5]


def _borrowed(starts: Tensor, line: list[Tensor], ids: Tensor) -> Tensor:
    """Return the row that each id hashes to, in the shard that owns it."""
    mixed = _mix(ids)  # the key below is `owners.OWNER_KEY`
    owners = (((_mix(mixed ^ 0x1EECF14D86BB37BE) >> 31) & 0xFFFFFFFF) * line[7] >> 32) + line[6]
    firsts = starts.gather(0, owners)
    sizes = (starts.gather(0, owners + 1) - firsts).clamp(min=1)  # Inductor divides in its idle lanes too
    return line[5] + firsts + (_mix(mixed) & 0x7FFFFFFFFFFFFFFF) % sizes


def _mix(values: Tensor) -> Tensor:
    """SplitMix64, as the live tables have it, with the signed literals that TorchScript needs."""
    x = values - 0x61C8864680B583EB
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & 0x1FFFFFFFF)
