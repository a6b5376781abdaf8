"""The tensors of a *bank*: frozen tables of one width and precision, laid end to end.

Where each table lies is itself in a tensor, the layout. So an exported graph has no table's size among its
constants, and works on any other bank whose tensors have the same shapes. The layout has a line for each
table, and a last line about the whole::

    | multiplier | pilots | pilot bias | ids | slot bias | first row | first start | shards |
    | the lengths of: rows, ids, pilots, starts          | width     | bits | signature | serial |

A *bias* is ``length * 2**31 + first * 2**32``, with which ``perfect_hash.within`` picks from that run.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.memory import empty_table

# A bank is a list of the first two of these if ids are row numbers, of four for ZCH tables, and of all six
# under ``on_miss="fallback"``. The last row of `stored` holds zeros, and stands for no row.
NAMES = ("layout", "stored", "ids", "pilots", "slot_rows", "shard_starts")
MAX_ROWS = 2**31 - 1

_LEAST_LENGTH = 16  # AOTInductor would build a shorter tensor into its code


class Hashed(NamedTuple):
    """A ZCH table's ``PerfectHash`` of ``size`` ids. Its tensors may have room to spare."""

    size: int
    ids: Tensor
    pilots: Tensor
    multiplier: Tensor


class TablePart(NamedTuple):
    """One table. Its ``stored`` rows, like its ids, end with a spare one."""

    stored: Tensor
    hashed: Hashed | None = None
    slot_rows: Tensor | None = None  # with a fallback, rows stay where the live table had them
    shard_starts: Tensor | None = None  # the bounds of the rows that each shard's misses read

    @property
    def tensors(self) -> list[Tensor]:
        """Its share of each of a bank's tensors but the layout."""
        ids, pilots = (None, None) if self.hashed is None else self.hashed[1:3]
        return [x for x in (self.stored, ids, pilots, self.slot_rows, self.shard_starts) if x is not None]


def joined(parts: list[TablePart], facts: Sequence[int]) -> list[Tensor]:
    """Return a bank's tensors. ``facts`` end the layout. ``parts`` is emptied to save memory."""
    lengths = torch.tensor([[len(x) for x in part.tensors] for part in parts], device="cpu")
    totals = lengths.sum(0).clamp(min=_LEAST_LENGTH).tolist()
    if max(totals) > MAX_ROWS:
        raise ValueError(
            f"frozen tables that run together hold at most {MAX_ROWS:,} rows, not {max(totals):,}"
        )
    firsts = (lengths.cumsum(0) - lengths).tolist()
    lines = [_line(part, own, totals) for part, own in zip(parts, firsts, strict=True)]
    rows, ids, pilots, _, starts = (*totals, 0, 0, 0, 0)[:5]
    layout = torch.tensor([*lines, [rows, ids, pilots, starts, *facts]], device="cpu")
    if lengths.tolist() == [totals]:
        return [layout, *parts.pop().tensors]
    likes = zip(totals, parts[0].tensors, strict=True)
    wholes = [empty_table((total, *like.shape[1:]), like.dtype, like.device) for total, like in likes]
    for own in firsts:
        for whole, first, tensor in zip(wholes, own, parts.pop(0).tensors, strict=True):
            whole[first : first + len(tensor)] = tensor
    for name, whole, end in zip(NAMES[1:], wholes, lengths.sum(0).tolist(), strict=False):
        whole[end:] = -1 if name == "slot_rows" else 0
    return [layout, *wholes]


def _line(part: TablePart, firsts: Sequence[int], totals: Sequence[int]) -> list[int]:
    if part.hashed is None:
        return [0, 0, 0, len(part.stored) - 1, bias(len(part.stored) - 1, firsts[0]), firsts[0], 0, 0]
    size, multiplier = part.hashed.size, int(part.hashed.multiplier)
    pilots, slots = bias(size // 2 + 1, firsts[2]), bias(size, firsts[1] if size else totals[1] - 1)
    shards = [0, 0] if part.shard_starts is None else [firsts[4], len(part.shard_starts) - 1]
    return [multiplier, size // 2 + 1, pilots, size, slots, firsts[0], *shards]


def bias(length: int, first: int) -> int:
    """Return the bias of a run."""
    return (length << 31) + (first << 32)
