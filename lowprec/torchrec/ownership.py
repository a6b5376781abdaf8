"""Which rank owns an id, and where its rows lie in a checkpoint's view of the whole table."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.compat.torchrec_shards import (
    LocalShard,
    ShardedTensorMetadata,
    ShardMetadata,
    TensorProperties,
    from_local_shards,
)
from lowprec.kernels.idmaps import hashed
from lowprec.torchrec.ranks import Ranks
from lowprec.zch.index.interface import flat_ids
from lowprec.zch.owners import OWNER_KEY

_STRIPE_SHARE = 4


class Span(NamedTuple):
    """A run of the whole table's rows, and the rank that has it."""

    start: int
    size: int
    rank: int


class Layout:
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
        if len(self.holders) == 1:
            return np.full(ids.numel(), self.holders[0], np.uint16)
        return self._owners_by(hashed(flat_ids(ids), OWNER_KEY))

    def _owners_by(self, hashes: Tensor) -> np.ndarray:
        places = hashes.numpy()
        places >>= 31  # in place: on a large batch, a new array costs more than the arithmetic
        places *= len(self.holders)
        places >>= 32
        return np.array(self.holders, np.uint16).take(places)

    def part(self, whole: Tensor, rank: int) -> Tensor:
        """Return a copy of the rows of ``whole`` that ``rank`` has."""
        return torch.cat([whole[:0], *(whole[s.start : s.start + s.size] for s in self.spans_of(rank))])

    def whole(self, local: Tensor, ranks: Ranks) -> Tensor:
        """Return the tensor of which ``local`` is this rank's part, sharing its memory. Nothing is sent."""
        rest, places, shards, used = list(local.shape[1:]), [], [], 0
        for start, size, rank in self.spans:
            place = f"rank:{dist.get_global_rank(ranks.group, rank)}/{local.device}"
            places.append(ShardMetadata([start] + [0] * len(rest), [size, *rest], place))
            if rank == ranks.own:
                shards.append(LocalShard(local[used : used + size], places[-1]))
                used += size
        metadata = ShardedTensorMetadata(
            places, torch.Size([self.rows, *rest]), TensorProperties(local.dtype)
        )
        return from_local_shards(shards, metadata, ranks.group)


class Stripes(Layout):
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

    def owners(self, ids: Tensor) -> np.ndarray:
        ids = flat_ids(ids)
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < self.rows:
            stray = ids[(ids < 0) | (ids >= self.rows)][0]
            raise IndexError(f"id {stray} is outside a table of {self.rows:,} rows; a ZCH table takes any id")
        return self._arrays[1][self._spans_at(ids)]

    def local_rows(self, ids: Tensor) -> Tensor:
        """Return the row of each id on its owner."""
        return ids + torch.from_numpy(self._arrays[2][self._spans_at(flat_ids(ids))]).to(ids.device)

    def _spans_at(self, ids: Tensor) -> np.ndarray:
        return np.searchsorted(self._arrays[0], ids.numpy(), side="right") - 1

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        used, shifts = dict.fromkeys(self.holders, 0), []
        for start, size, rank in self.spans:
            shifts.append(used[rank] - start)
            used[rank] += size
        starts, _, ranks = zip(*self.spans, strict=True)
        return np.array(starts, np.int64), np.array(ranks, np.uint16), np.array(shifts, np.int64)


def owners_of_all(layouts: Sequence[Layout], ids: Sequence[Tensor]) -> list[np.ndarray]:
    """Return what each layout's ``owners`` would for its ids, with one kernel call for all the hashes."""
    pairs = list(enumerate(zip(layouts, ids, strict=True)))
    spread = {n: flat_ids(own) for n, (layout, own) in pairs if type(layout) is Layout and layout.holders[1:]}
    if spread:
        hashes = hashed(torch.cat(list(spread.values())), OWNER_KEY)
        spread = dict(zip(spread, hashes.split([own.numel() for own in spread.values()]), strict=True))
    return [layout._owners_by(spread[n]) if n in spread else layout.owners(own) for n, (layout, own) in pairs]


def _even_spans(start: int, rows: int, holders: Sequence[int]) -> list[Span]:
    size, extra = divmod(rows, len(holders))
    return [
        Span(start + i * size + min(i, extra), size + (i < extra), rank) for i, rank in enumerate(holders)
    ]
