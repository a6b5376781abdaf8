"""A ZCH table's index on a device, in plain torch. This says what the Triton kernels compute.

Ids that hash to one bucket form a chain through their rows. Unlike the CPU's probing, that lets
many ids come and go at once and leaves no tombstones. No result depends on a chain's order.

In a list of rows, -1 is no row. Each tensor that torch indexes by such a list has a spare entry at
its end, which is where -1 lands. These functions read from the device freely; Triton's never do.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.streams import signed

FREE, TAKEN, LEAVING = range(3)


class Index(NamedTuple):
    """The map from ids to rows."""

    heads: Tensor  # int32: the first row of each bucket's chain, or -1
    links: Tensor  # int32: the row after each row in its chain, or -1
    ids: Tensor  # int64: the id of each row that is taken
    flags: Tensor  # uint8: the state of each row, and a spare that stays FREE


class Candidates(NamedTuple):
    """The rows that may be evicted: those that score below ``limit`` and are in neither mask."""

    scores: Tensor  # float64
    limit: Tensor  # float64, on the device because Triton would pass a number in 32 bits
    held: Tensor  # uint8
    in_use: Tensor  # uint8


def hash_ids(ids: Tensor, key: int) -> Tensor:
    """Return 64 well-mixed bits for each id."""
    return _mix(_mix(ids) ^ key)


def find(index: Index, wanted: Tensor) -> Tensor:
    """Return the row of each wanted id, or -1."""
    found, rows = torch.full_like(wanted, -1), index.heads[_buckets(index, wanted)].long()
    while (is_live := rows >= 0).any():
        is_hit = is_live & (index.ids[rows] == wanted)
        found = rows.where(is_hit, found)
        rows = index.links[rows].long().where(is_live & ~is_hit, -1)
    return found


def insert_(index: Index, ids: Tensor, rows: Tensor) -> None:
    """Put distinct ids that are absent into distinct rows that are free."""
    ids, rows = ids[rows >= 0], rows[rows >= 0]
    index.ids[rows], index.flags[rows] = ids, TAKEN
    buckets, order = _buckets(index, ids).sort()
    rows = rows[order].int()
    is_first = torch.ones_like(rows, dtype=torch.bool)
    is_first[1:] = buckets[1:] != buckets[:-1]
    index.links[rows] = index.heads[buckets].where(is_first, rows.roll(1))
    is_last = is_first.roll(-1)
    index.heads[buckets[is_last]] = rows[is_last]


def release_(index: Index, count: Tensor) -> None:
    """Free the ``count`` rows that are flagged as leaving."""
    if not count:
        return
    leaving = (index.flags == LEAVING).nonzero().view(-1)
    index.flags[leaving] = FREE
    buckets = _buckets(index, index.ids[leaving]).unique()
    rows, chains = index.heads[buckets], []
    while len(rows := rows[rows >= 0]):
        chains.append(rows[index.flags[rows] == TAKEN].long())
        rows = index.links[rows]
    index.heads[buckets] = -1
    staying = torch.cat(chains)
    insert_(index, index.ids[staying], staying)


def lowest(index: Index, size: Tensor, wanted: Tensor, most: int, candidates: Candidates | None) -> Tensor:
    """Return ``wanted`` rows, or all there are, padded to ``most``. ``size`` rows are taken.

    Free rows come first, in ascending order. Candidates follow, by score and then by row.
    """
    rows = index.ids.new_full((most,), -1)
    if count := int(wanted):
        chosen = (index.flags[:-1] == FREE).nonzero().view(-1)[:count]
        if candidates is not None and len(chosen) < count:
            victims = _may_go(index, candidates).nonzero().view(-1)
            victims = victims[candidates.scores[victims].argsort(stable=True)]
            chosen = torch.cat([chosen, victims[: count - len(chosen)]])
        rows[: len(chosen)] = chosen
    return rows


def expire_(index: Index, candidates: Candidates) -> Tensor:
    """Flag every candidate as leaving, and return how many there are."""
    goes = _may_go(index, candidates)
    index.flags.masked_fill_(goes, LEAVING)
    return goes.sum()


def add_(scores: Tensor, rows: Tensor, value: float) -> None:
    """Add ``value`` to the score of each row, rounding after each of a row's repeats."""
    rows, uses = rows[rows >= 0].unique(return_counts=True)
    while len(rows):
        scores[rows] += value
        rows, uses = rows[uses > 1], uses[uses > 1] - 1


def fade_(counts: Tensor, in_use: Tensor, is_crowded: Tensor) -> None:
    """If ``is_crowded``, halve a sketch's counts until no more than a quarter are in use."""
    while is_crowded:
        counts >>= 1
        in_use.copy_(counts.count_nonzero())
        is_crowded = 4 * in_use > len(counts)


def fill_rows_(tensor: Tensor, rows: Tensor, value: float) -> None:
    """Set all of each row of a 1-D or 2-D tensor to ``value``."""
    tensor.index_fill_(0, rows[rows >= 0], value)


def _may_go(index: Index, candidates: Candidates) -> Tensor:
    scores, limit, held, in_use = candidates
    return (index.flags == TAKEN) & (scores < limit) & ((held | in_use) == 0)


def _buckets(index: Index, ids: Tensor) -> Tensor:
    return _shifted(_shifted(_mix(ids), 32) * len(index.heads), 32)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64's output function."""
    x = values + signed(0x9E3779B97F4A7C15)
    x = (x ^ _shifted(x, 30)) * signed(0xBF58476D1CE4E5B9)
    x = (x ^ _shifted(x, 27)) * signed(0x94D049BB133111EB)
    return x ^ _shifted(x, 31)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Shift right as if unsigned."""
    return values >> bits & 2 ** (64 - bits) - 1
