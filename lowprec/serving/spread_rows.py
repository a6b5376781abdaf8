"""Reading a table that is spread over ranks, or over the files of a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.io.saved_table import SavedTable
from lowprec.serving.live_rows import SCAN_ROWS, is_zch, piece_rows, starting_rows, stored_rows
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_packing
from lowprec.tensor.subclass import storage_dtype_of


class ShardRun(NamedTuple):
    """Rows of one shard, and where they start in the frozen table."""

    shard: int
    first: int
    size: int
    target: int
    is_free: bool = (
        False  # they are past the shard's quota or were never used, so only a fallback can read them
    )


class SpreadRows:
    """``read(name, run)`` gives a run of the table's ``weight``, ``ids`` or ``occupied``."""

    def __init__(
        self,
        read: Callable[[str, ShardRun], Tensor],
        runs: Sequence[ShardRun],
        dtype: torch.dtype,
        weight: Tensor,
    ) -> None:
        self._read, self._runs, self.dtype, self.width = read, runs, dtype, weight.shape[1]
        self.device = torch.device("cpu") if weight.is_meta else weight.device
        self.num_rows = sum(run.size for run in runs)
        self.shard_starts: Sequence[int] = [0, self.num_rows]

    def ids(self) -> Iterator[tuple[Tensor, Tensor]]:
        return ((places + run.target, ids) for run, places, ids in self._in_use())

    def pieces(self, by_id: bool) -> Iterator[tuple[Tensor, Tensor]]:
        step = piece_rows(self.width)
        if not by_id:
            for run in self._cut(step):
                yield torch.arange(run.target, run.target + run.size, device="cpu"), self._read("weight", run)
            return
        for run, places, ids in self._in_use():
            sizes = (places // step).unique_consecutive(return_counts=True)[1].tolist()
            for some, their_ids in zip(places.split(sizes), ids.split(sizes), strict=True):
                part = run._replace(first=run.first + int(some[0]), size=int(some[-1] - some[0]) + 1)
                yield their_ids, self._read("weight", part)[some - some[0]]

    def _in_use(self) -> Iterator[tuple[ShardRun, Tensor, Tensor]]:
        for run in self._cut(SCAN_ROWS):
            if not run.is_free and len(places := self._read("occupied", run).nonzero().view(-1).cpu()):
                yield run, places, self._read("ids", run).cpu()[places]

    def _cut(self, most: int) -> Iterator[ShardRun]:
        for shard, first, size, target, is_free in self._runs:
            for done in range(0, size, most):
                yield ShardRun(shard, first + done, min(most, size - done), target + done, is_free)


def sharded_contents(shard: Any) -> SpreadRows:
    """Return the whole of the table that ``shard`` is a part of. All ranks must read it alike."""
    ranks, layout, dtype = shard._ranks, shard._layout, storage_dtype_of(shard.weight)
    own = {"weight": stored_rows(shard.weight)}

    def read(name: str, run: ShardRun) -> Tensor:
        rank, like = layout.holders[run.shard], own[name]
        rows = like.new_zeros(run.size, *like.shape[1:], device=ranks.device)
        if rank == ranks.own and run.is_free:
            rows.copy_(table_of(shard).read(torch.arange(run.first, run.first + run.size, device="cpu")))
        elif rank == ranks.own:
            rows.copy_(like[run.first :][: run.size])
        if ranks.size > 1:  # as bytes, since back ends differ in the dtypes that they carry
            dist.broadcast(rows.view(torch.uint8), group=ranks.group, group_src=rank)
        return rows

    if is_zch(shard):
        table = table_of(shard)
        own |= {"occupied": table.index.occupied(), "ids": table.index.ids_of(slice(None))}
        used = ranks.gather(min(table.extent, layout.rows_of(ranks.own)))
        return _zch_contents(read, [used[rank] for rank in layout.holders], layout.rows, dtype, shard.weight)
    runs, taken = [], dict.fromkeys(layout.holders, 0)
    for start, size, rank in layout.spans:
        runs.append(ShardRun(layout.holders.index(rank), taken[rank], size, start))
        taken[rank] += size
    return SpreadRows(read, runs, dtype, shard.weight)


def saved_contents(parts: Sequence[SavedTable], table: Any) -> SpreadRows:
    """Return the ZCH table whose shards were saved as ``parts``, for a module like ``table``."""
    saved = parts[0].rows["vectors"]
    dtype, seed = (saved_packing(saved) or saved).dtype, int(parts[0].header["seed"])

    def read(name: str, run: ShardRun) -> Tensor:
        part, end = parts[run.shard], run.first + run.size
        if name != "weight":
            return part.by_row(name)[run.first : end]
        if not run.is_free and part.numbers is None:
            return part.rows["vectors"][run.first : end].flatten(1)
        rows = starting_rows(table, seed, part.start, dtype, run.first, run.size)  # they are not saved
        if not run.is_free and part.numbers is not None:
            first, stop = torch.searchsorted(part.numbers, part.numbers.new_tensor([run.first, end])).tolist()
            rows[part.numbers[first:stop] - run.first] = part.rows["vectors"][first:stop].flatten(1)
        return rows

    return _zch_contents(
        read, [part.extent for part in parts], int(parts[0].header["capacity"]), dtype, table.weight
    )


def saved_rows_contents(saved: Tensor, weight: Tensor) -> SpreadRows:
    """Return a saved table whose ids are its rows, for a module with this ``weight``."""

    def read(_: str, run: ShardRun) -> Tensor:
        return saved[run.first : run.first + run.size].flatten(1)

    return SpreadRows(read, [ShardRun(0, 0, len(saved), 0)], (saved_packing(saved) or saved).dtype, weight)


def _zch_contents(
    read: Callable[[str, ShardRun], Tensor],
    quotas: Sequence[int],
    capacity: int,
    dtype: torch.dtype,
    weight: Tensor,
) -> SpreadRows:
    """A fallback reads within a shard's even share of the rows, so those come first, and any others last."""
    shares = [capacity // len(quotas) + (shard < capacity % len(quotas)) for shard in range(len(quotas))]
    starts, runs = list(accumulate(shares, initial=0)), []
    end = starts[-1]
    for shard, (quota, share) in enumerate(zip(quotas, shares, strict=True)):
        runs.append(ShardRun(shard, 0, min(quota, share), starts[shard]))
        if quota < share:
            runs.append(ShardRun(shard, quota, share - quota, starts[shard] + quota, is_free=True))
        elif quota > share:
            runs.append(ShardRun(shard, share, quota - share, end))
            end += quota - share
    contents = SpreadRows(read, runs, dtype, weight)
    contents.shard_starts = starts
    return contents
