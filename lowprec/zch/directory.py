"""Which id has which row: the id map under its admission and eviction policies."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowprec.zch import eviction as policies
from lowprec.zch.admission import Admission, MinCount, Sketch, lucky
from lowprec.zch.eviction import Eviction, Tick
from lowprec.zch.idmap import IdMap, distinct
from lowprec.zch.pending import Pending
from lowprec.zch.rowset import RowSet
from lowprec.zch.victims import Ranking

COUNTERS = ("lookups", "hits", "inserts", "misses", "evictions")


class Assignment(NamedTuple):
    """The outcome of a training lookup. A device gives no counts, and may have -1 among its new rows."""

    rows: Tensor  # for each id, or -1
    new_rows: Tensor
    new_ids: Tensor
    evicted: int = 0
    turned_away: int = 0  # ids that were admitted but found no room


class Directory:
    """Everything about a ZCH table but its vectors, on the CPU."""

    device = torch.device("cpu")

    def __init__(
        self, capacity: int, seed: int, eviction: Eviction | None, admission: Admission | None
    ) -> None:
        self.seed, self.eviction, self.admission = seed, eviction, admission
        self.map = IdMap(capacity)
        self.counters = dict.fromkeys(COUNTERS, 0)
        self.ranking = None if eviction is None else Ranking(capacity)
        self.times = [] if eviction is None else policies.start_times(eviction)
        self.sketch = Sketch.empty(admission, capacity) if isinstance(admission, MinCount) else None
        self.last_delta = (0, 0)  # the log and number of the delta that this table is a copy at

    @property
    def nbytes(self) -> int:
        ranking = 0 if self.ranking is None else self.ranking.nbytes
        return self.map.nbytes + ranking + (0 if self.sketch is None else self.sketch.counts.nbytes)

    @property
    def is_untouched(self) -> bool:
        """Whether it has had no id, no training lookup and no delta."""
        return not (self.map.size or self.counters["lookups"] or any(self.last_delta))

    def assign(self, ids: Tensor, feature: str | None, pending: Pending, must_fit: bool) -> Assignment:
        """Look ids up for training. With ``must_fit``, a miss raises and nothing changes."""
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, feature)
        rows = self.map.find(ids)
        places = torch.from_numpy(np.flatnonzero(rows.numpy() < 0))
        new_ids = new_rows = groups = admitted = places
        if places.numel():
            unknown, groups = distinct(ids[places])
            admitted = self._admit(unknown, groups)
            new_ids = unknown[admitted]
            new_rows = self.map.free_rows(len(new_ids))

        victims = self._victims(tick, len(new_ids) - len(new_rows), rows, pending)
        if victims.numel():
            new_rows = torch.cat([new_rows, victims])[: len(new_ids)]
        turned_away = len(new_ids) - len(new_rows)
        if turned_away and must_fit:
            if self.ranking is not None:
                self.ranking.forget_order()
            raise no_room_for(int(new_ids[len(new_rows)]), self.map.capacity)

        self.map.remove(victims)
        misses = 0
        if places.numel():
            new_ids = new_ids[: len(new_rows)]
            self.map.insert(new_ids, new_rows)
            given = torch.full_like(unknown, -1).index_copy_(0, admitted[: len(new_rows)], new_rows)[groups]
            rows.index_copy_(0, places, given)
            misses = int((given < 0).sum())
        if tick is not None and self.ranking is not None:
            self.ranking.update(tick, rows, new_rows, victims)
            self.times = tick.times
        inserts, evicted = len(new_rows), len(victims)
        for name, more in zip(
            COUNTERS, (1, len(ids) - inserts - misses, inserts, misses, evicted), strict=True
        ):
            self.counters[name] += more
        self.last_delta = (0, 0)
        return Assignment(rows, new_rows, new_ids, evicted, turned_away)

    def place(self, ids: Tensor, removed: Tensor) -> Tensor:
        """Drop the ``removed`` ids, then return a row for each of ``ids``, whatever the policies say."""
        unique, groups = distinct(both := torch.cat([ids, removed]))
        if len(unique) < len(both):
            raise ValueError(f"id {unique[groups.bincount().argmax()]} appears more than once")
        rows, freed = self.map.find(ids), self.map.find(removed)
        freed, is_new = freed[freed >= 0], rows < 0
        needed = self.map.size - len(freed) + int(is_new.sum())
        if needed > self.map.capacity:
            raise too_many(needed, self.map.capacity)
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, None, steps=0)
        self.map.remove(freed)
        rows[is_new] = added = self.map.free_rows(needed - self.map.size)
        self.map.insert(ids[is_new], added)
        if tick is not None and self.ranking is not None:
            self.ranking.forget_order()
            self.ranking.update(tick, rows, added, freed)
        self.last_delta = (0, 0)
        return rows

    def _admit(self, unknown: Tensor, groups: Tensor) -> Tensor:
        """Return the places in ``unknown`` of the ids that may have a row."""
        if self.admission is None:
            return torch.arange(len(unknown), device="cpu")
        if isinstance(self.admission, MinCount):
            assert self.sketch is not None
            is_admitted = self.sketch.count(unknown, groups.bincount(), self.seed) >= self.admission.n
        else:
            is_admitted = lucky(
                self.admission, unknown, groups.bincount(), self.seed, self.counters["lookups"]
            )
        return is_admitted.nonzero().view(-1)

    def _victims(self, tick: Tick | None, shortfall: int, rows: Tensor, pending: Pending) -> Tensor:
        if tick is None or self.ranking is None or (tick.expiry is None and not shortfall):
            return rows[:0]
        wanted, limit = (shortfall, math.inf) if tick.expiry is None else (self.map.capacity, tick.expiry)
        with pending.protecting(rows) as (held, in_use):
            assert isinstance(held, RowSet) and isinstance(in_use, RowSet)
            return self.ranking.take(wanted, limit, held, in_use)


def no_room_for(new_id: int, capacity: int) -> KeyError:
    """Return the error of a lookup that must fit."""
    return KeyError(
        f"id {new_id} is new, and the table has no room for it among its {capacity:,} rows (on_miss='error')"
    )


def too_many(needed: int, capacity: int) -> ValueError:
    """Return the error of an import that does not fit."""
    return ValueError(
        f"the table would hold {needed:,} ids but its capacity is {capacity:,}; grow it to {needed:,} or more"
    )
