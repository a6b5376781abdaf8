"""Which rank owns an id, and where its rows lie in a checkpoint's view of the whole table."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.distributed.owners import shards_of
from lowprec.distributed.ranks import Ranks
from lowprec.integrations.torchrec_shards import (
    LocalShard,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    from_local_shards,
)
from lowprec.kernels.groups import checked_rows
from lowprec.kernels.memory import sent_to
from lowprec.tables.index.interface import flat_ids

_STRIPE_SHARE = 4


class Span(NamedTuple):
    """A run of the whole table's rows, and the rank that has it."""

    start: int
    size: int
    rank: int


class ShardLayout:
    """``rows`` rows in runs of ``sizes``, or as even as can be. An id's hash picks its owner."""

    def __init__(self, rows: int, holders: Sequence[int], sizes: Sequence[int] | None = None) -> None:
        self.rows, self.holders, self._sizes = rows, tuple(holders)[:rows], sizes

    @cached_property
    def spans(self) -> list[Span]:
        if self._sizes is None:
            return _even_spans(0, self.rows, self.holders)
        spans = map(Span, accumulate(self._sizes, initial=0), self._sizes, self.holders)
        return [span for span in spans if span.size]

    def spans_of(self, rank: int) -> list[Span]:
        return [span for span in self.spans if span.rank == rank]

    def rows_of(self, rank: int) -> int:
        return sum(span.size for span in self.spans_of(rank))

    def owners(self, ids: Tensor) -> np.ndarray:
        """Return the rank that owns each id, as 16-bit integers, which NumPy sorts by radix."""
        return self.ranks_of(flat_ids(ids)).numpy().astype(np.uint16)

    def ranks_of(self, ids: Tensor) -> Tensor:
        """Return the rank that owns each of some flat ids, on their device."""
        if len(self.holders) == 1:
            return torch.full_like(ids, self.holders[0])
        numbers = shards_of(ids, len(self.holders))
        is_in_order = self.holders == tuple(range(len(self.holders)))
        return numbers if is_in_order else sent_to(self.holders, ids.device)[numbers]

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return a copy of the rows of ``whole`` that ``rank`` has."""
        return torch.cat([whole[:0], *(whole[s.start : s.start + s.size] for s in self.spans_of(rank))])

    def whole(self, local: Tensor, ranks: Ranks) -> Tensor:
        """Return the tensor of which ``local`` is this rank's part, sharing its memory. Nothing is sent."""
        rest, places, shards, used = list(local.shape[1:]), [], [], 0
        global_ranks = dist.get_process_group_ranks(ranks.group)
        for start, size, rank in self.spans:
            place = f"rank:{global_ranks[rank]}/{local.device}"
            places.append(ShardMetadata([start] + [0] * len(rest), [size, *rest], place))
            if rank == ranks.own:
                shards.append(LocalShard(local[used : used + size], places[-1]))
                used += size
        metadata = ShardedTensorMetadata(
            places, torch.Size([self.rows, *rest]), TensorProperties(local.dtype)
        )
        return from_local_shards(shards, metadata, ranks.group)


class Stripes(ShardLayout):
    """For a table whose ids are its rows: ranks take turns at runs, which grow with the row number.

    One run each would put all small ids on one rank, and single rows all even ones. Runs that grow
    spread both, and are few enough for a checkpoint to list, so it holds the table in id order.
    """

    @cached_property
    def spans(self) -> list[Span]:
        count, spans, start, size = len(self.holders), [], 0, 0
        while start < self.rows:
            size = max(size + 1, start // (_STRIPE_SHARE * count)) if count > 1 else self.rows
            length = min(size * count, self.rows - start)
            spans += _even_spans(start, length, self.holders[:length])
            start += length
        return spans

    def ranks_of(self, ids: Tensor) -> Tensor:
        return self._at(self.checked(ids), 1)

    def local_rows(self, ids: Tensor) -> Tensor:
        """Return the row of each id on its owner."""
        return ids + self._at(ids, 2)

    def checked(self, ids: Tensor) -> Tensor:
        """Return ``ids``, or raise if one is not a row."""
        try:
            return checked_rows(ids, self.rows)
        except IndexError:
            stray = ids[(ids < 0) | (ids >= self.rows)][0]
            raise IndexError(
                f"id {stray} is outside a table of {self.rows:,} rows; a ZCH table takes any id"
            ) from None

    def _at(self, ids: Tensor, column: int) -> Tensor:
        columns = self._columns.to(ids.device, non_blocking=True)
        return columns[column][torch.searchsorted(columns[0], ids, right=True)]

    @cached_property
    def _columns(self) -> Tensor:
        """Each span's end, its rank, and what turns its ids into that rank's rows."""
        used, rows = dict.fromkeys(self.holders, 0), []
        for start, size, rank in self.spans:
            rows.append((start + size, rank, used[rank] - start))
            used[rank] += size
        return torch.tensor(rows, device="cpu").t().contiguous()


def owners_of_all(layouts: Sequence[ShardLayout], ids: Tensor, starts: Sequence[int]) -> Tensor:
    """Return the rank that owns each id. Layout ``i`` has those from ``starts[i]`` to ``starts[i + 1]``."""
    owners, first = [], 0
    for _, alike in groupby(layouts, lambda own: own.holders if type(own) is ShardLayout else id(own)):
        end = first + len(list(alike))
        owners.append(layouts[first].ranks_of(ids[starts[first] : starts[end]]))
        first = end
    return torch.cat(owners) if owners[1:] else owners[0]


def check_all(layouts: Sequence[ShardLayout], ids: Tensor, starts: Sequence[int]) -> None:
    """Raise where ``owners_of_all`` would."""
    for layout, (first, end) in zip(layouts, pairwise(starts), strict=True):
        if isinstance(layout, Stripes):
            layout.checked(ids[first:end])


def _even_spans(start: int, rows: int, holders: Sequence[int]) -> list[Span]:
    size, extra = divmod(rows, len(holders))
    return [
        Span(start + i * size + min(i, extra), size + (i < extra), rank) for i, rank in enumerate(holders)
    ]
