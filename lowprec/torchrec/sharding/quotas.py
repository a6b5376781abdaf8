"""Dividing a ZCH table's capacity among its shards, so that sharding holds as many ids as the whole would.

A hash gives some ranks more than an even share of the ids. So each shard has spare rows, and a quota says how
many of its rows it may use. Quotas add up to the capacity, and stay even until a shard needs more. They
change only in a collective, which a lookup makes when the ids sent since the last one might fill a shard.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowprec.distributed.owners import spare_rows
from lowprec.distributed.ranks import Ranks
from lowprec.io.saved_table import end_of
from lowprec.kernels.memory import sent_to
from lowprec.tables.index.interface import flat_ids
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.sharding.ownership import ShardLayout


class Quotas:
    """One table's quotas, in the order of its holders. Every rank has the same.

    Attributes:
        most: How many rows each shard has, spare ones included.
        layout: Where the rows within each quota lie in the whole table.
        allowance: How many more ids any one shard may be sent before quotas are looked at again.
    """

    def __init__(self, even: ShardLayout, *, evicts: bool, expires: bool = False) -> None:
        self.layout, self.expires, count = even, expires, len(even.holders)
        shares = np.array([span.size for span in even.spans])
        spare = spare_rows(even.rows, count)
        self.most = np.minimum(shares + spare, even.rows)
        # A shard that evicts must be left some rows, or its ids could never come in.
        self._least = np.clip(shares - spare, 1, (shares + 1) // 2) * (evicts and not expires)
        self._quotas = shares
        self._ends = np.zeros_like(shares)  # how far the rows reached when they were last looked at
        self.allowance: float = math.inf

    def fit(self, ends: np.ndarray) -> bool:
        """Return whether there are quotas under which the shards may use this many rows."""
        return bool((ends <= self.most).all() and ends.sum() <= self.layout.rows)

    def restart(self, sizes: np.ndarray, ends: np.ndarray) -> None:
        """Take new contents: how many ids each shard has, and how far their rows reach."""
        self._ends = ends
        self.divide(sizes, np.zeros_like(sizes))

    def forget(self) -> None:
        """Have the next training lookup divide the capacity again, since the shards have been emptied."""
        if self.layout.holders[1:]:
            self._ends, self.allowance = np.zeros_like(self._ends), 0

    def divide(self, sizes: np.ndarray, arrivals: np.ndarray, must_fit: bool = False) -> None:
        """Make the quotas as even as they can be, given how many ids each shard has and is about to get."""
        capacity, floors = self.layout.rows, np.maximum(sizes, self._ends)
        if not must_fit and self.fit(kept := np.maximum(floors, self._least)):
            floors = kept
        needs = np.clip(sizes + arrivals, floors, self.most)
        quotas = _level(needs, self.most, capacity) if self.fit(needs) else _level(floors, needs, capacity)
        self.layout = ShardLayout(capacity, self.layout.holders, quotas.tolist())
        self._quotas = quotas
        self._allow(sizes, arrivals)

    def revise(self, sizes: np.ndarray, arrivals: np.ndarray, find_ends: Callable[[], np.ndarray]) -> None:
        """As ``divide``, before a lookup.

        Ids that expire leave gaps, and a shard can give up only the rows after its last id. Finding
        those costs a collective, so it is done only when a shard is short.
        """
        if self.expires:
            if (sizes + arrivals <= self._quotas).all() or sizes.sum() == self.layout.rows:
                self._allow(sizes, arrivals)
                return
            self._ends = find_ends()
        self.divide(sizes, arrivals)

    def _allow(self, sizes: np.ndarray, arrivals: np.ndarray) -> None:
        is_settled = len(sizes) == 1 or (sizes.sum() == self.layout.rows and not self.expires)
        self.allowance = math.inf if is_settled else max(0, (self._quotas - sizes - arrivals).min())

    def reach(self, sizes: np.ndarray) -> np.ndarray:
        """Return how many rows the shards would span with this many ids, since each takes the lowest free."""
        return np.maximum(sizes, self._ends)


def make_room(lookups: Sequence[tuple[Any, Tensor, int]], ranks: Ranks) -> None:
    """Revise quotas if a shard may fill. Each lookup is a shard, its ids, and the most that any rank has."""
    for shard, _, most in lookups:
        shard._quotas.allowance -= most
    if all(shard._quotas.allowance >= 0 for shard, _, _ in lookups):
        return
    unsettled: dict[Any, list[Tensor]] = {}
    for shard, ids, _ in lookups:
        if shard._quotas.allowance < math.inf:
            unsettled.setdefault(shard, []).append(ids if shard.training else ids[:0])
    counts = census(list(unsettled), [torch.cat(ids) if ids[1:] else ids[0] for ids in unsettled.values()])
    everyones = ranks.gather_tensors(counts.to(ranks.device)).transpose(0, 1).cpu().numpy()
    for shard, found in zip(unsettled, everyones, strict=True):
        sizes, arrivals = found[list(shard._layout.holders)].T
        shard._quotas.revise(sizes, arrivals, partial(_ends_of, shard, ranks))
        shard._follow_quotas()


def census(shards: Sequence[Any], ids: Sequence[Tensor]) -> Tensor:
    """Return a row for each shard: how many ids it has, and how many of its ``ids`` would be new to it."""
    indexes, starts = [table_of(shard).index for shard in shards], [0, *accumulate(map(len, ids))]
    joined = flat_ids(torch.cat(list(ids)), indexes[0].device)
    is_new = indexes[0].group(()).find(indexes, joined, starts).rows < 0
    sizes = torch.cat([index.tallies()[0][:1] for index in indexes])
    return torch.stack([sizes, _count_distinct(joined, is_new, starts)], 1)


def _ends_of(shard: Any, ranks: Ranks) -> np.ndarray:
    return np.array(ranks.gather(end_of(table_of(shard).index.occupied())))[list(shard._layout.holders)]


def _count_distinct(ids: Tensor, is_counted: Tensor, starts: Sequence[int]) -> Tensor:
    """Return how many distinct ids are counted between each start and the next."""
    if ids.is_cpu:  # NumPy's sort is several times as fast as torch's
        parts = (np.sort(ids.numpy()[a:b][is_counted.numpy()[a:b]]) for a, b in pairwise(starts))
        return torch.tensor([len(own) - np.count_nonzero(own[1:] == own[:-1]) for own in parts], device="cpu")
    ordered, places = ids.sort(stable=True)
    spans = torch.searchsorted(sent_to(starts[1:], ids.device), places, right=True)
    is_repeat = (ordered[1:] == ordered[:-1]) & (spans[1:] == spans[:-1])
    is_first = is_counted[places] & ~torch.cat([is_repeat.new_zeros(len(ids[:1])), is_repeat])
    return ids.new_zeros(len(starts) - 1).index_add_(0, spans, is_first.long())


def _level(floors: np.ndarray, ceilings: np.ndarray, total: int) -> np.ndarray:
    """Return numbers between the bounds that add up to ``total``, raising the lowest and then the first."""
    low, high, bounds = 0, total, list(zip(floors.tolist(), ceilings.tolist(), strict=True))
    while low < high:
        middle = (low + high + 1) // 2
        fits = sum(min(max(middle, floor), ceiling) for floor, ceiling in bounds) <= total
        low, high = (middle, high) if fits else (low, middle - 1)
    levels = np.clip(low, floors, ceilings)
    may_rise = np.flatnonzero(np.clip(low + 1, floors, ceilings) > levels)
    levels[may_rise[: total - levels.sum()]] += 1
    return levels
