"""A lookup in many id indexes on a GPU. It takes ``DeviceBatch``'s decisions in a few launches."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.cuda import idmap
from lowprec.kernels.cuda.assignment import Assignment
from lowprec.kernels.cuda.idmap_record import Part
from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.rules import SKETCH_HASHES
from lowprec.kernels.streams import Purpose, derive
from lowprec.rows.signals import uninterrupted
from lowprec.zch.admission import MinCount, sketch_keys
from lowprec.zch.eviction import Tick
from lowprec.zch.index.interface import Change, Request, no_room_for

_LEAST_LISTED = 4096
_LISTED_PER_ID = 4  # for each id of a lookup and each pinned row. It is made anew below 2 or above 64.


class Shortlist:
    """A table's buffer of free rows and victims, which ``kernels.cuda.ranking`` describes."""

    def __init__(self, length: int, end: int, index: Any) -> None:
        like, has_scores = index.totals, index.policies.eviction is not None
        self.rows, self.bound = like.new_full((length,), -1, dtype=torch.int32), like.new_zeros(2)
        self.kept = like.new_zeros(index.capacity, dtype=torch.uint8) if has_scores else None
        self.end, self.is_stale = end, True


class GpuBatch:
    """See ``IdBatch``. Only a request that must fit waits for the device."""

    def __init__(self, indexes: Sequence[Any], ids: Tensor, starts: Sequence[int]) -> None:
        self._indexes, self._ids, self._starts = indexes, ids, starts
        self.rows = idmap.find_all([index.map.tensors for index in indexes], ids, starts)
        self.misses = [1] * len(indexes)
        self.refusal: KeyError | None = None
        self._accepted: list[Request] = []

    def assign(self, requests: Sequence[Request]) -> list[Change]:
        ids, starts = self._ids, self._starts
        check_not_captured(ids.device, "a ZCH table's training lookup", "leave its clocks standing still")
        work = self._work = uninterrupted(lambda: self._choose(requests))
        must_fit = any(request.must_fit for request in requests)
        left_out = work.left_out() if must_fit else [None] * len(requests)
        changes = []
        for request, rows, freed, place in zip(requests, work.new_rows, work.freed, left_out, strict=True):
            number = request.number
            if request.must_fit and place is not None:
                self.refusal = self.refusal or no_room_for(int(ids[place]), self._indexes[number].capacity)
            else:
                self._accepted.append(request)
                changes.append(Change(number, rows, ids[starts[number] : starts[number + 1]], freed, False))
        return changes

    def evict(self) -> None:
        uninterrupted(self._work.evict)

    def insert(self) -> None:
        uninterrupted(self._insert)

    def _choose(self, requests: Sequence[Request]) -> Assignment:
        counts = [self._starts[request.number + 1] - self._starts[request.number] for request in requests]
        pinned = [
            request.tick and request.pins.rows(request.weight, self._ids.device) for request in requests
        ]
        indexes = [self._indexes[request.number] for request in requests]
        shortlists = list(map(_shortlist, indexes, requests, counts, pinned))
        parts = list(map(self._part, indexes, requests, shortlists))
        for index in indexes:  # if this fails halfway, rows may be left marked as kept
            index.shortlist = None
        work = Assignment(parts, counts, pinned, self._ids, self.rows)
        work.choose()
        for index, shortlist in zip(indexes, shortlists, strict=True):
            index.shortlist, shortlist.is_stale = shortlist, False
        return work

    def _part(self, index: Any, request: Request, shortlist: Shortlist) -> Part:
        (seed, _, admission), tick = index.policies, request.tick or Tick([], 0.0)
        needed, decline, keys = 0, 0.0, (0,) * SKETCH_HASHES
        if isinstance(admission, MinCount):
            needed, keys = admission.n, sketch_keys(seed)
        elif admission is not None:
            decline, keys = 1.0 - admission.p, (derive(seed, Purpose.ADMISSION, index.lookups), *keys[1:])
        heads, links, ids, flags = index.map.tensors
        return Part(
            offset=self._starts[request.number],
            heads=heads,
            links=links,
            ids=ids,
            flags=flags,
            num_buckets=len(heads),
            size=index.map.count,
            end=shortlist.end,
            totals=index.totals,
            must_fit=request.must_fit,
            kept=shortlist.kept,
            shortlist=shortlist.rows,
            bound=shortlist.bound,
            is_stale=shortlist.is_stale or tick.expiry is not None,  # rows expire without being listed
            scores=None if request.tick is None else index.scores,
            limit=math.inf if tick.expiry is None else float(tick.expiry),
            value=float(tick.value),
            adds=tick.adds,
            ladder=None if tick.ladder is None else index.ladder,
            clock=float(tick.ladder or 0),
            set_back=float(tick.set_back),
            sketch=index.sketch,
            sketch_size=0 if index.sketch is None else len(index.sketch),
            in_use=index.counters_in_use,
            needed=needed,
            decline=decline,
            keys=keys,
        )

    def _insert(self) -> None:
        for number, tick, *_ in self._accepted:
            index = self._indexes[number]
            index.lookups, index.last_delta = index.lookups + 1, (0, 0)
            if tick is not None:
                index.rebase(tick)
                index.times = tick.times
        self._work.insert()


def _shortlist(index: Any, request: Request, count: int, pinned: Tensor | None) -> Shortlist:
    """Return the table's shortlist, or a new one if that does not suit the lookup."""
    own, end = index.shortlist, index.capacity - request.withheld
    needed = count + (0 if pinned is None else len(pinned))  # no more can be wanted or kept
    length = min(max(_LISTED_PER_ID * needed, _LEAST_LISTED), end)
    if own is not None and own.end == end and min(2 * needed, end) <= len(own.rows) <= 16 * length:
        return own
    return Shortlist(length, end, index)
