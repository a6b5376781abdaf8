"""A directory that lives with a table's vectors, and takes the CPU's decisions without the host.

A lookup does the same work whatever its ids are: lists have an entry for each id, with -1 where
there is no row, and counts stay in tensors. The policies' clocks follow from the number of
lookups, so they alone are on the host.
"""

import math

import torch
from torch import Tensor

from lowprec.kernels.devices import backend_of, check_not_captured
from lowprec.kernels.host import idmap_for
from lowprec.kernels.reference.idmap import Candidates
from lowprec.zch import eviction as policies
from lowprec.zch.admission import Admission, DeviceSketch, MinCount, Sketch, lucky
from lowprec.zch.device_idmap import DeviceIdMap, repeats
from lowprec.zch.directory import COUNTERS, Assignment, Directory, no_room_for, too_many
from lowprec.zch.eviction import Eviction, Tick
from lowprec.zch.pending import Pending
from lowprec.zch.rowset import RowMask, RowSet


class DeviceDirectory:
    """What ``Directory`` is on the CPU. Reading ``counters`` or ``has_turned_away`` waits for the device."""

    def __init__(
        self,
        capacity: int,
        seed: int,
        eviction: Eviction | None,
        admission: Admission | None,
        device: torch.device,
    ) -> None:
        self.seed, self.eviction, self.admission = seed, eviction, admission
        self.map = DeviceIdMap(capacity, device)
        self.ranking = None if eviction is None else DeviceRanking(self.map.occupied)
        self.times = [] if eviction is None else policies.start_times(eviction)
        self.sketch = None
        if isinstance(admission, MinCount):
            counts = torch.zeros(Sketch.size(admission, capacity), dtype=torch.uint8, device=device)
            self.sketch = DeviceSketch(counts)
        self.last_delta = (0, 0)
        self._lookups, self._has_had_ids = 0, False
        # The counters after `lookups`, and then the ids that found no room.
        self._totals = torch.zeros(len(COUNTERS), dtype=torch.int64, device=device)

    @classmethod
    def copy_of(cls, source: Directory, device: torch.device) -> "DeviceDirectory":
        """Return the same directory on ``device``."""
        own = cls(source.map.capacity, source.seed, source.eviction, source.admission, device)
        own.map.copy_from(source.map)
        if own.ranking is not None and source.ranking is not None:
            own.ranking.values[:-1] = source.ranking.scores
        if source.sketch is not None:
            own.sketch = DeviceSketch(source.sketch.counts.to(device, copy=True), source.sketch.in_use)
        own.times, own.last_delta = list(source.times), source.last_delta
        own._lookups, *totals = source.counters.values()
        own._totals, own._has_had_ids = own._totals.new_tensor([*totals, 0]), bool(source.map.size)
        return own

    @property
    def device(self) -> torch.device:
        return self.map.device

    @property
    def nbytes(self) -> int:
        ranking = 0 if self.ranking is None else self.ranking.values.nbytes
        return self.map.nbytes + ranking + (0 if self.sketch is None else self.sketch.counts.nbytes)

    @property
    def counters(self) -> dict[str, int]:
        return dict(zip(COUNTERS, [self._lookups, *self._totals[:-1].tolist()], strict=True))

    @property
    def has_turned_away(self) -> bool:
        """Whether an id has been admitted but found no room."""
        return bool(self._totals[-1])

    @property
    def is_untouched(self) -> bool:
        return not (self._has_had_ids or self._lookups or any(self.last_delta))

    def assign(self, ids: Tensor, feature: str | None, pending: Pending, must_fit: bool) -> Assignment:
        """Look ids up for training. With ``must_fit``, this waits to see whether there is room."""
        check_not_captured(self.device, "a ZCH table's training lookup", "leave its clocks standing still")
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, feature)
        rows = self.map.find(ids)
        firsts, sightings = repeats(ids)
        is_unknown = (rows < 0) & (firsts == torch.arange(len(ids), device=self.device))
        is_new = self._admit(ids, sightings, is_unknown)

        if tick is None or self.ranking is None:
            new_rows = self._rows_for(ids, is_new, None, must_fit)
            evicted = self._totals.new_zeros(())
        else:
            with pending.protecting(rows) as protected:
                candidates = self.ranking.candidates(tick, *protected)
                new_rows = self._rows_for(ids, is_new, candidates, must_fit)
                is_by_need = tick.expiry is None
                evicted = self.map.remove(new_rows) if is_by_need else self.map.remove_all(candidates)
        inserts = self.map.insert(ids, new_rows)
        rows = rows.maximum(new_rows[firsts])
        if tick is not None and self.ranking is not None:
            self.ranking.update(tick, rows, new_rows)
            self.times = tick.times
        misses = (rows < 0).sum()
        hits = len(ids) - inserts - misses
        self._totals += torch.stack([hits, inserts, misses, evicted, is_new.sum() - inserts])
        self._lookups += 1
        self.last_delta = (0, 0)
        if backend_of(self.device) == "triton":
            return Assignment(rows, new_rows, ids)
        return Assignment(rows, new_rows[new_rows >= 0], ids[new_rows >= 0])  # only Triton fills past a -1

    def place(self, ids: Tensor, removed: Tensor) -> Tensor:
        """Drop the ``removed`` ids, then return a row for each of ``ids``, whatever the policies say."""
        ids, removed = ids.to(self.device), removed.to(self.device)
        _, sightings = repeats(both := torch.cat([ids, removed]))
        if (sightings > 1).any():
            raise ValueError(f"id {int(both[sightings.argmax()])} appears more than once")
        rows, freed = self.map.find(ids), self.map.find(removed)
        needed = int(self.map.count - (freed >= 0).sum() + (rows < 0).sum())
        if needed > self.map.capacity:
            raise too_many(needed, self.map.capacity)
        tick = None if self.eviction is None else policies.tick(self.eviction, self.times, None, steps=0)
        self.map.remove(freed)
        added = self.map.rows_for(rows < 0)
        self.map.insert(ids, added)
        rows = rows.maximum(added)
        if tick is not None and self.ranking is not None:
            self.ranking.update(tick, rows, added)
        self.last_delta, self._has_had_ids = (0, 0), needed > 0
        return rows

    def _admit(self, ids: Tensor, sightings: Tensor, is_unknown: Tensor) -> Tensor:
        if self.admission is None:
            return is_unknown
        if isinstance(self.admission, MinCount):
            assert self.sketch is not None
            return self.sketch.count(ids, sightings, is_unknown, self.seed) >= self.admission.n
        return is_unknown & lucky(self.admission, ids, sightings, self.seed, self._lookups)

    def _rows_for(self, ids: Tensor, is_new: Tensor, candidates: Candidates | None, must_fit: bool) -> Tensor:
        rows = self.map.rows_for(is_new, candidates)
        if must_fit and (is_left_out := is_new & (rows < 0)).any():
            raise no_room_for(int(ids[is_left_out][0]), self.map.capacity)
        return rows


class DeviceRanking:
    """The score of every row. That of a free row means nothing."""

    def __init__(self, occupied: RowMask) -> None:
        self.values = torch.zeros_like(occupied.flags, dtype=torch.float64)
        self._occupied = occupied

    @property
    def scores(self) -> Tensor:
        """A copy of the scores, with infinity for a free row."""
        return self.values[:-1].masked_fill(~self._occupied.mask(), math.inf)

    def candidates(self, tick: Tick, held: RowSet | RowMask, in_use: RowSet | RowMask) -> Candidates:
        """Return the rows that a lookup may evict."""
        assert isinstance(held, RowMask) and isinstance(in_use, RowMask)
        limit = self.values.new_full((), math.inf if tick.expiry is None else tick.expiry)
        return Candidates(self.values, limit, held.flags, in_use.flags)

    def update(self, tick: Tick, used: Tensor, added: Tensor) -> None:
        """Score the rows that a lookup used, some of which it added."""
        if tick.rescale != 1:
            self.values *= tick.rescale
        self.values.index_fill_(0, added, 0.0 if tick.adds else -math.inf)
        if tick.adds:
            idmap_for(self.values.device).add_(self.values, used, tick.value)
        else:
            self.values[used] = self.values[used].clamp_(min=tick.value)


AnyDirectory = Directory | DeviceDirectory


def home_of(device: torch.device) -> torch.device | None:
    """Return where the directory of a table on ``device`` belongs, or None for the CPU's own kind."""
    has_no_float64 = device.type == "mps"
    return None if device.type == "meta" or has_no_float64 or backend_of(device) == "cpu" else device
