"""Which rows of a checkpoint's folder are this rank's. Each reads its own, so none is sent or held twice."""

from collections.abc import Iterator, Mapping
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from lowprec.compat.saved_folder import SavedFolder
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import pieces
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.ownership import Layout
from lowprec.torchrec.zch_shard import ZCHShard
from lowprec.zch import files, gaps
from lowprec.zch.checkpoint import ROW_NUMBERS


def saved_run(folder: SavedFolder, key: str, first: int = 0, end: int | None = None) -> Tensor:
    """Return a run of a saved tensor's rows, which are read when they are asked for."""
    count = (len(folder.forms[key]) if end is None else end) - first
    return lazy.LazyRows(count, folder.forms[key], folder.reader(key, first, count))


def rows_in_layout(folder: SavedFolder, key: str, layout: Layout, rank: int) -> Tensor:
    """Return the rows that ``rank`` has of a saved tensor, if that is laid out as ``layout`` is."""
    spans = type(layout)(len(folder.forms[key]), layout.holders).spans_of(rank)
    return lazy.joined([saved_run(folder, key, s.start, s.start + s.size) for s in spans], folder.forms[key])


def rows_of_shard(
    folder: SavedFolder, keys: Mapping[str, str], shard: ZCHShard, name: str
) -> dict[str, Tensor]:
    """Return this shard's rows of each tensor that ``keys`` names, or raise if the ids do not fit.

    If the table was sharded as it is now, each id keeps its row. Otherwise a shard's ids close up, in
    the order of their old rows. Every rank calls this.
    """
    ranks, holders = shard._ranks, list(shard._layout.holders)
    with ranks.together():
        whole = {own: saved_run(folder, key, 0, 0) for own, key in keys.items()}
        files.field(whole, "ids", torch.int64, None)
        files.field(whole, "occupied", torch.bool, None)
        length = len(folder.forms[keys["ids"]])
        if uneven := [own for own, key in keys.items() if len(folder.forms[key]) != length]:
            raise ValueError(f"cannot load {name}: its {uneven[0]!r} does not have a row for each id")
        runs = list(pairwise([*folder.starts(keys["ids"]), length]))  # one for each shard that saved
        tallies = np.zeros((len(runs), ranks.size + 1), np.int64)
        for number in range(ranks.own, len(runs), ranks.size):
            tallies[number] = _tally(folder, keys, runs[number], shard)
    found = ranks.gather(tallies[ranks.own :: ranks.size])
    for rank, rows in enumerate(found):
        tallies[rank :: ranks.size] = rows
    counts, ends = tallies[:, :-1], tallies[:, -1]
    shard._check_room(counts.sum(0)[holders], name)

    has_ids = counts > 0
    is_alike = has_ids.sum(0).max() <= 1 and has_ids.sum(1).max(initial=0) <= 1
    is_alike = is_alike and shard._quotas.fit((ends @ has_ids)[holders])
    own = has_ids[:, ranks.own].nonzero()[0].tolist()
    if is_alike and not own and shard._is_holder and len(runs) == len(holders):
        own = [shard._number] * (not has_ids[shard._number].any())  # a fallback reads its free rows
    with ranks.together():
        if is_alike and own:
            first, end = runs[own[0]]
            end = min(end, first + table_of(shard).capacity)
            return {own: saved_run(folder, key, first, end) for own, key in keys.items()}
        chosen = {runs[n]: _rows_owned(folder, keys, runs[n], shard, counts[n, ranks.own]) for n in own}
        return {
            own: lazy.joined(
                [lazy.picked(saved_run(folder, key, *run), chosen[run]) for run in chosen], whole[own]
            )
            for own, key in keys.items()
            if own != ROW_NUMBERS
        }


def _tally(folder: SavedFolder, keys: Mapping[str, str], run: tuple[int, int], shard: ZCHShard) -> np.ndarray:
    """Return how many ids of a saved shard each rank owns, and then how far they reached in it."""
    counts = np.zeros(shard._ranks.size, np.int64)
    for _, owners in _owners(folder, keys, run, shard):
        counts += np.bincount(owners, minlength=len(counts))
    end = gaps.end_of(saved_run(folder, keys["occupied"], *run).clone())
    if end and ROW_NUMBERS in keys:
        end = int(folder.rows(keys[ROW_NUMBERS], run[0] + end - 1, 1)) + 1
    return np.append(counts, end)


def _rows_owned(
    folder: SavedFolder, keys: Mapping[str, str], run: tuple[int, int], shard: ZCHShard, count: int
) -> Tensor:
    """Return the ``count`` rows of a saved shard whose ids this rank owns."""
    found, done = torch.empty(count, dtype=torch.int32, device="cpu"), 0
    for rows, owners in _owners(folder, keys, run, shard):
        own = rows[torch.from_numpy(owners == shard._ranks.own)]
        found[done : done + len(own)] = own
        done += len(own)
    return found


def _owners(
    folder: SavedFolder, keys: Mapping[str, str], run: tuple[int, int], shard: ZCHShard
) -> Iterator[tuple[Tensor, np.ndarray]]:
    """Yield the rows of a saved shard that have ids, some at a time, with the rank that owns each."""
    ids = saved_run(folder, keys["ids"], *run)
    for place, occupied in pieces(saved_run(folder, keys["occupied"], *run)):
        rows = occupied.nonzero().view(-1)
        yield rows + place.start, shard._layout.owners(ids[place][rows])
