"""Keeping serving copies of a table up to date with only what has changed."""

import os
import secrets
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from lowprec.kernels.idmaps import hashed
from lowprec.kernels.streams import derive
from lowprec.tables.index.interface import find
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import piece_length, pieces
from lowprec.tables.signals import uninterrupted
from lowprec.tables.zch_table import MappedTable, table_of
from lowprec.tensor.packing import saved_form, saved_packing
from lowprec.zch import checkpoint, files, records
from lowprec.zch.owners import shards_of

# A delta has the lowest format that can hold it, so that older servers can still follow most tables.
DELTA_VERSION, SHARD_VERSION, PACKED_VERSION = 1, 2, 3


class DeltaLog:
    """Follows a ZCH table. The first :meth:`next` gives all of it; each later one, what changed.

    Changes are found by comparing a 63-bit digest of each row, so none is missed, whether it came
    from a gradient, momentum, weight decay or a write by hand. That takes 17 bytes a row, and one
    pass over the table for each delta. After a restart, begin a new log.

    For a sharded table, make a log on every rank. One table can take the deltas of them all.

    >>> from lowprec import ZCHEmbedding
    >>> live, serving = ZCHEmbedding(100, 4), ZCHEmbedding(100, 4).eval()
    >>> log = DeltaLog(live)
    >>> _ = live(torch.tensor([7, 8]))
    >>> serving.apply_delta(log.next())
    >>> _ = live(torch.tensor([8, 9]))
    >>> delta = log.next()
    >>> delta["ids"]
    tensor([9])
    >>> serving.apply_delta(delta)
    >>> serving.num_ids
    3
    """

    def __init__(self, table: nn.Module) -> None:
        if not isinstance(getattr(table, "_held", None), MappedTable):
            raise TypeError(f"table must be a ZCHEmbedding or ZCHEmbeddingBag, got {type(table).__name__}")
        self._table = table
        self._name = secrets.randbits(62) + 1  # not from a seed: two runs of one script are two logs
        self._number = 0
        self._ids = self._digests = torch.empty(0, dtype=torch.int64, device="cpu")
        self._occupied = self._ids.bool()

    def next(self, path: str | os.PathLike[str] | None = None) -> dict[str, Tensor]:
        """Return the next delta as plain tensors, and write it to ``path`` if one is given.

        Call it between training steps. If the write fails, the log stays where it was.
        """
        table = table_of(self._table)
        # With signals held, a handler that asks for a delta of its own cannot get the same number.
        return table.guard.holding(lambda: uninterrupted(lambda: self._next(table, path)))

    def _next(self, table: MappedTable, path: str | os.PathLike[str] | None) -> dict[str, Tensor]:
        delta, *seen = table.reading(lambda: self._changes(table))
        if path is not None:
            files.write(path, delta)
        self._ids, self._occupied, self._digests = seen
        self._number += 1
        return delta

    def _changes(self, table: MappedTable) -> tuple[dict[str, Tensor], Tensor, Tensor, Tensor]:
        """Return the next delta, and each row's id, whether it has one, and its digest."""
        index, before = table.index, len(self._ids)
        ids, occupied = index.ids_of(slice(None)).to("cpu", copy=True), index.occupied().cpu()
        digests = _digests(table.store.values, occupied)
        is_kept = self._occupied & occupied[:before] & (self._ids == ids[:before])
        is_changed = occupied.clone()
        is_changed[:before] &= ~(is_kept & (self._digests == digests[:before]))
        gone = self._ids[self._occupied & ~is_kept]
        rows = saved_form(table.store.weight)[: len(ids)]
        check_fits(int(is_changed.count_nonzero()) * rows[:1].nbytes, "the delta", "serve a table.save(path)")
        delta = {
            "delta_version": ids.new_tensor(PACKED_VERSION if saved_packing(rows) else DELTA_VERSION),
            "position": ids.new_tensor([self._name, self._number]),
            "ids": _where(is_changed, ids),
            "vectors": _where(is_changed, rows),
            "evicted": gone[find(index, gone).cpu() < 0],  # an id may have come back to another row
        }
        if (shard := table.options.shard) != (0, 1):
            delta["delta_version"].clamp_(min=SHARD_VERSION)
            delta["shard"] = ids.new_tensor(shard)
        return delta, ids, occupied, digests


def apply(table: MappedTable, delta: Mapping[str, Tensor]) -> None:
    """Take a delta, or raise unless it is a base or follows the last one that the table took."""
    files.check_version(delta, "delta_version", PACKED_VERSION)
    log, number = files.field(delta, "position", torch.int64, 2).tolist()
    ids = files.field(delta, "ids", torch.int64, None).cpu()
    vectors = checkpoint.saved_vectors(delta, "vectors", len(ids))
    evicted = files.field(delta, "evicted", torch.int64, None).cpu()
    shard, shards = _shard_of(delta)
    if shard < 0:  # it is from a rank that has none of the table
        return
    name, own = f"delta {number}" + f" of shard {shard}" * (shards > 1), slice(2 * shard, 2 * shard + 2)

    def write() -> None:
        index, gone = table.index, evicted
        # The logs of another number of shards divide the ids in another way, so they cannot go on.
        positions = list(index.last_delta) if len(index.last_delta) == 2 * shards else [0] * (2 * shards)
        own_log, own_number = positions[own]
        if log == own_log and number != own_number + 1:
            problem = "has been applied already" if number <= own_number else "skips some"
            raise ValueError(f"{name} {problem}: the table needs delta {own_number + 1} next")
        if log != own_log and number != 0:
            raise ValueError(
                f"{name} needs the base (delta 0) of its log and the deltas since; "
                "this table has not had them, or has been changed in another way"
            )
        if number == 0:  # a base replaces whatever is there of its shard
            is_stale = index.occupied().clone()
            for _, some in pieces(ids):
                rows = find(index, some)
                is_stale[rows[rows >= 0]] = False
            stale = index.ids_of(is_stale).cpu()
            gone = stale[shards_of(stale, shards) == shard]
        positions[own] = log, number
        records.write_rows(table, ids, vectors, gone, tuple(positions))

    table.guard.exclusively(write)


def _shard_of(delta: Mapping[str, Tensor]) -> tuple[int, int]:
    if "shard" not in delta:
        return 0, 1
    shard, shards = files.field(delta, "shard", torch.int64, 2).tolist()
    if not (-1 <= shard < shards and 1 <= shards <= 2**16):
        raise ValueError(f"the delta is damaged: it is from shard {shard} of {shards}")
    return shard, shards


def _where(is_chosen: Tensor, by_row: Tensor) -> Tensor:
    """Return ``by_row[is_chosen]`` on the CPU, without listing all of those rows at once."""
    chosen, done = by_row.new_empty(int(is_chosen.count_nonzero()), *by_row.shape[1:], device="cpu"), 0
    for rows, found in _chosen_rows(is_chosen, by_row):
        chosen[done : done + len(rows)] = found
        done += len(rows)
    return chosen


def _chosen_rows(is_chosen: Tensor, by_row: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the numbers of some chosen rows at a time, and a copy of them on the CPU."""
    for place, piece in pieces(is_chosen):
        numbers = piece.nonzero().view(-1) + place.start
        for rows in numbers.split(piece_length(by_row)) if len(numbers) else ():
            yield rows, by_row.index_select(0, rows.to(by_row.device)).cpu()


def _digests(stored: Tensor, occupied: Tensor) -> Tensor:
    """Return the sum of the hashes of each occupied row's 64-bit words, each keyed by its column."""
    digests = torch.zeros(len(occupied), dtype=torch.int64, device="cpu")
    for rows, found in _chosen_rows(occupied, stored):
        digests[rows] = _digests_of(found)
    return digests


def _digests_of(rows: Tensor) -> Tensor:
    data = rows.view(torch.uint8)
    words = torch.nn.functional.pad(data, (0, -data.shape[1] % 8)).view(torch.int64)
    columns = hashed(torch.arange(words.shape[1], device="cpu"), derive(DELTA_VERSION))
    return hashed((words ^ columns).view(-1), 0).view(words.shape).sum(1)
