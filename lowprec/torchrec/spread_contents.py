"""Reading a table that is spread over ranks, or over the files of a checkpoint."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from lowprec.compat.saved_folder import SavedFolder
from lowprec.serving.contents import SCAN_ROWS, is_zch, piece_rows, starting_rows, stored_rows
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_packing, saved_shape
from lowprec.tensor.subclass import storage_dtype_of
from lowprec.torchrec.ownership import Layout
from lowprec.torchrec.saved_parameter import key_of
from lowprec.zch import checkpoint, files


class Run(NamedTuple):
    """Rows of one shard, and where they start in the frozen table."""

    shard: int
    first: int
    size: int
    target: int
    is_free: bool = (
        False  # they are past the shard's quota or were never used, so only a fallback can read them
    )


class SpreadContents:
    """``read(name, run)`` gives a run of the table's ``weight``, ``ids`` or ``occupied``."""

    def __init__(
        self, read: Callable[[str, Run], Tensor], runs: Sequence[Run], dtype: torch.dtype, weight: Tensor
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

    def _in_use(self) -> Iterator[tuple[Run, Tensor, Tensor]]:
        for run in self._cut(SCAN_ROWS):
            if not run.is_free and len(places := self._read("occupied", run).nonzero().view(-1).cpu()):
                yield run, places, self._read("ids", run).cpu()[places]

    def _cut(self, most: int) -> Iterator[Run]:
        for shard, first, size, target, is_free in self._runs:
            for done in range(0, size, most):
                yield Run(shard, first + done, min(most, size - done), target + done, is_free)


def sharded_contents(shard: Any) -> SpreadContents:
    """Return the whole of the table that ``shard`` is a part of. All ranks must read it alike."""
    ranks, layout, dtype = shard._ranks, shard._layout, storage_dtype_of(shard.weight)
    own = {"weight": stored_rows(shard.weight)}

    def read(name: str, run: Run) -> Tensor:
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
        runs.append(Run(layout.holders.index(rank), taken[rank], size, start))
        taken[rank] += size
    return SpreadContents(read, runs, dtype, shard.weight)


def folder_contents(folder: SavedFolder, root: str, prefix: str, table: Any) -> SpreadContents:
    """Return what ``folder`` holds for ``table``, whose keys there start with ``root + prefix``."""
    key, name, weight = root + prefix, prefix.rstrip(".") or "the model", table.weight
    needed = checkpoint.REQUIRED if is_zch(table) else ["weight"]
    if absent := [own for own in needed if key + own not in folder.forms]:
        raise ValueError(f"the checkpoint has no {type(table).__name__} for {name}: it lacks {absent}")
    saved, rows = folder.forms[key + "weight"], getattr(getattr(table, "_layout", None), "rows", len(weight))
    if is_zch(table):
        version = {"format_version": folder.read(key + "format_version")}
        is_listed = key + checkpoint.ROW_NUMBERS in folder.forms
        newest = checkpoint.LISTED_VERSION if is_listed else checkpoint.PACKED_VERSION
        files.check_version(version, "format_version", newest)
        rows = folder.forms[key + "ids"].shape[0]
    if saved_shape(saved) != (rows, weight.shape[1]):
        raise ValueError(
            f"the checkpoint's {name} has shape {saved_shape(saved)}, "
            f"but the model's has {rows, weight.shape[1]}"
        )
    dtype, starts = (saved_packing(saved) or saved).dtype, [*folder.starts(key + "weight"), rows]
    sizes = [end - start for start, end in pairwise(starts)]

    numbers = []  # of each shard's saved rows, if those are listed
    if key + checkpoint.ROW_NUMBERS in folder.forms:
        numbers = list(folder.read(key + checkpoint.ROW_NUMBERS).split(sizes))
        sizes = [int(own[-1]) + 1 for own in numbers]

    def read_saved(own: str, shard: int, first: int, count: int) -> Tensor:
        rows = folder.rows(key + own, starts[shard] + first, count)
        return rows.flatten(1) if own == "weight" else rows

    def read(own: str, run: Run) -> Tensor:
        if not (run.is_free or numbers):
            return read_saved(own, run.shard, run.first, run.size)
        if own == "weight":  # free rows are not saved
            rows = starting_rows(table, int(folder.read(key + "seed")), dtype, run.first, run.size)
        else:
            rows = torch.zeros(run.size, dtype=folder.forms[key + own].dtype, device="cpu")
        if not run.is_free:
            first, end = numbers[run.shard].numpy().searchsorted([run.first, run.first + run.size]).tolist()
            rows[numbers[run.shard][first:end] - run.first] = read_saved(own, run.shard, first, end - first)
        return rows

    if is_zch(table):
        whole = f"{key_of(prefix + 'weight')}/capacity"  # given where only the rows in use were saved
        return _zch_contents(
            read, sizes, int(folder.read(whole)) if whole in folder.forms else rows, dtype, weight
        )
    return SpreadContents(read, [Run(n, 0, size, starts[n]) for n, size in enumerate(sizes)], dtype, weight)


def _zch_contents(
    read: Callable[[str, Run], Tensor],
    quotas: Sequence[int],
    capacity: int,
    dtype: torch.dtype,
    weight: Tensor,
) -> SpreadContents:
    """A fallback reads within a shard's even share of the rows, so those come first, and any others last."""
    shares = [span.size for span in Layout(capacity, range(len(quotas))).spans]
    starts, runs = list(accumulate(shares, initial=0)), []
    end = starts[-1]
    for shard, (quota, share) in enumerate(zip(quotas, shares, strict=True)):
        runs.append(Run(shard, 0, min(quota, share), starts[shard]))
        if quota < share:
            runs.append(Run(shard, quota, share - quota, starts[shard] + quota, is_free=True))
        elif quota > share:
            runs.append(Run(shard, share, quota - share, end))
            end += quota - share
    contents = SpreadContents(read, runs, dtype, weight)
    contents.shard_starts = starts
    return contents
