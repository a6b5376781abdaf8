"""Which id has which row: the id map under its admission and eviction policies."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.tasks import Task, finish
from lowprec.zch import eviction as policies
from lowprec.zch.admission import Admission, MinCount, Sketch, lucky
from lowprec.zch.eviction import Eviction, Tick
from lowprec.zch.idmap import IdMap, distinct
from lowprec.zch.pending import Pending
from lowprec.zch.rowset import RowSet
from lowprec.zch.victims import Ranking

COUNTERS = ("lookups", "hits", "inserts", "misses", "evictions")

_NONE = torch.empty(0, dtype=torch.int64, device="cpu")


class Assignment(NamedTuple):
    """The outcome of a training lookup. A device gives no count, and may have -1 among its new rows."""

    rows: Tensor  # for each id, or -1
    new_rows: Tensor
    new_ids: Tensor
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

    def assign(
        self,
        ids: Tensor,
        feature: str | None,
        pending: Pending,
        must_fit: bool,
        start: Callable[[Tensor, Tensor], Task[None]] | None = None,
    ) -> Task[Assignment]:
        """Look ids up for training. With ``must_fit``, a miss raises and nothing changes.

        ``start(rows, ids)`` makes rows ready for their new ids. Unless it ends, those ids do not stay.
        """
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, feature)
        rows = yield from self.map.finding(ids)
        (places,) = (rows.numpy() < 0).nonzero()
        missed = new_ids = new_rows = _NONE
        if misses := len(places):
            missed = torch.from_numpy(ids.numpy()[places])
            new_ids = self._admit(*(yield from distinct(missed)))

        wanted, free = new_ids.numel(), self.map.capacity - self.map.size
        try:
            victims = yield from self._victims(tick, wanted - free, rows, pending)
            evicted = victims.numel()
            inserts = min(wanted, free + evicted)
            if inserts < wanted:
                if must_fit:
                    raise no_room_for(int(new_ids[inserts]), self.map.capacity)
                new_ids = new_ids[:inserts]

            self.last_delta = (0, 0)
            if inserts or evicted:
                new_rows = yield from self.map.exchange(new_ids, victims)
            if inserts:
                rows.numpy()[places] = given = (yield from self.map.finding(missed)).numpy()
                misses = int((given < 0).sum())
            if tick is not None and self.ranking is not None:
                self.times = tick.times
                yield from self.ranking.update(tick, rows, new_rows, victims)
            if inserts and start is not None:
                yield from start(new_rows, new_ids)
        except BaseException:
            self._abandon(new_ids)
            raise
        counts = 1, ids.numel() - inserts - misses, inserts, misses, evicted
        for name, more in zip(COUNTERS, counts, strict=True):
            self.counters[name] += more
        return Assignment(rows, new_rows, new_ids, wanted - inserts)

    def place(self, ids: Tensor, removed: Tensor) -> Tensor:
        """Drop the ``removed`` ids, then return a row for each of ``ids``, whatever the policies say."""
        unique, groups = finish(distinct(both := torch.cat([ids, removed])))
        if len(unique) < len(both):
            raise ValueError(f"id {unique[groups.bincount().argmax()]} appears more than once")
        rows, freed = self.map.find(ids), self.map.find(removed)
        freed, is_new = freed[freed >= 0], rows < 0
        needed = self.map.size - len(freed) + int(is_new.sum())
        if needed > self.map.capacity:
            raise too_many(needed, self.map.capacity)
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, None, steps=0)
        finish(self.map.exchange(ids[:0], freed))
        rows[is_new] = added = finish(self.map.exchange(ids[is_new], freed[:0]))
        if tick is not None and self.ranking is not None:
            self.ranking.forget_order()
            finish(self.ranking.update(tick, rows, added, freed))
        self.last_delta = (0, 0)
        return rows

    def _abandon(self, new_ids: Tensor) -> None:
        """Mend what a lookup left, wherever it stopped. Its new ids go: their rows may hold old vectors."""
        self.map.recount()
        rows = self.map.find(new_ids)
        finish(self.map.exchange(_NONE, rows[rows >= 0]))
        if self.ranking is not None:
            self.ranking.forget_order()
            self.ranking.scores.masked_fill_(~self.map.occupied.mask(), math.inf)

    def _admit(self, unknown: Tensor, groups: Tensor) -> Tensor:
        """Return those of ``unknown`` that may have a row."""
        if self.admission is None:
            return unknown
        if isinstance(self.admission, MinCount):
            assert self.sketch is not None
            is_admitted = self.sketch.count(unknown, groups.bincount(), self.seed) >= self.admission.n
        else:
            is_admitted = lucky(
                self.admission, unknown, groups.bincount(), self.seed, self.counters["lookups"]
            )
        return unknown[is_admitted]

    def _victims(self, tick: Tick | None, shortfall: int, rows: Tensor, pending: Pending) -> Task[Tensor]:
        if tick is None or self.ranking is None or (tick.expiry is None and shortfall <= 0):
            return _NONE
        wanted, limit = (shortfall, math.inf) if tick.expiry is None else (self.map.capacity, tick.expiry)
        with pending.protecting(rows) as (held, in_use):
            assert isinstance(held, RowSet) and isinstance(in_use, RowSet)
            return (yield from self.ranking.take(wanted, limit, held, in_use))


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
