"""Which of a table's saved rows a rank takes. Each reads its own, so none is sent or held twice."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from lowprec.distributed.shards import IdShard
from lowprec.io.fields import field, integers
from lowprec.io.position import POSITION_KEYS, Position
from lowprec.io.saved_table import SKETCH_IN_USE, SavedTable
from lowprec.tables.memory.paging import pieces


def share_of(module: object, parts: Sequence[SavedTable], name: str) -> SavedTable:
    """Return what a table or shard takes of the ``parts`` that were saved. Every rank calls this.

    If the table was sharded as it is now, each id keeps its row. Otherwise a shard's ids close up, in
    the order of their old rows.
    """
    if not isinstance(module, IdShard):
        return parts[0] if len(parts) == 1 else SavedTable.joined([_held(part) for part in parts])
    ranks, holders = module._ranks, list(module._layout.holders)
    with ranks.together():
        own = [count_by_owner(part, module) for part in parts[ranks.own :: ranks.size]]
    counts = np.zeros((len(parts), ranks.size), np.int64)
    for rank, found in enumerate(ranks.gather(own)):
        counts[rank :: ranks.size] = np.reshape(found, (-1, ranks.size))
    module._check_room(counts.sum(0)[holders], name)
    with ranks.together():
        is_alike = len(parts) == len(holders) and counts[:, holders].trace() == counts.sum()
        if is_alike and module._is_holder and module._fits(np.array([part.end_of_ids for part in parts])):
            return without_position(parts[module._number])
        owned = [
            part.picked(rows_of(part, module, ranks.own, counts[n, ranks.own]))
            for n, part in enumerate(parts)
        ]
        return as_share(SavedTable.joined(owned), module)


def as_share(saved: SavedTable, shard: IdShard) -> SavedTable:
    """Return a shard's own rows under its own header, given them under that of the whole table."""
    header = {name: value for name, value in saved.header.items() if name != SKETCH_IN_USE}
    if (
        shard._number or not shard._is_holder
    ):  # every shard sees each lookup, and the first has the other totals
        header["counters"] = header["counters"].cpu() * integers([1, 0, 0, 0, 0])
    for key in [key for key in header if key.endswith("rng_state")]:
        header[key] = shard._own_stream(field(header, key, torch.int64, 4))
    return without_position(replace(saved, header=header))


def without_position(saved: SavedTable) -> SavedTable:
    """Return a table that follows no deltas, as a shard cannot."""
    header = {name: value for name, value in saved.header.items() if name not in POSITION_KEYS}
    return replace(saved, header=header | Position().saved())


def count_by_owner(saved: SavedTable, shard: IdShard) -> np.ndarray:
    """Return how many of the saved ids each rank owns."""
    counts = np.zeros(shard._ranks.size, np.int64)
    for _, owners in _owners(saved, shard):
        counts += np.bincount(owners, minlength=len(counts))
    return counts


def rows_of(saved: SavedTable, shard: IdShard, rank: int, count: int) -> Tensor:
    """Return the places of the ``count`` saved rows whose ids ``rank`` owns."""
    found, done = torch.empty(count, dtype=torch.int32, device="cpu"), 0
    for rows, owners in _owners(saved, shard) if count else ():
        own = rows[torch.from_numpy(owners == rank)]
        found[done : done + len(own)] = own
        done += len(own)
    return found


def _owners(saved: SavedTable, shard: IdShard) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yield the places of the rows that have ids, some at a time, with the rank that owns each."""
    for place, ids in pieces(saved.rows["ids"]):
        rows = saved.rows["occupied"][place].nonzero().view(-1)
        yield rows + place.start, shard._layout.owners(ids.cpu()[rows])


def _held(saved: SavedTable) -> SavedTable:
    occupied = saved.rows["occupied"]
    return saved if occupied.all() else saved.picked(occupied.nonzero().view(-1).int())
