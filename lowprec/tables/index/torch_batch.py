"""A lookup in many id indexes, in plain torch. It serves a device with no Triton, and often waits."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.devices import check_not_captured
from lowprec.tables.index.device_map import repeats
from lowprec.tables.index.interface import Change, IndexRequest, no_room_for

if TYPE_CHECKING:
    from lowprec.tables.index.device import DeviceIndex


class _Plan(NamedTuple):
    request: IndexRequest
    change: Change
    rows: Tensor  # the lookup's rows, in place
    firsts: Tensor  # where each of its ids first appears
    is_new: Tensor


class DeviceBatch:
    """``assign`` chooses victims and rows, ``evict`` frees the former, and ``insert`` fills the latter."""

    def __init__(self, indexes: Sequence["DeviceIndex"], ids: Tensor, starts: Sequence[int]) -> None:
        self._indexes, self._spans = indexes, [slice(*span) for span in pairwise(starts)]
        found = [index.map.find(ids[span]) for index, span in zip(indexes, self._spans, strict=True)]
        self._ids, self.rows = ids, torch.cat(found) if found[1:] else found[0]
        self.refusal: KeyError | None = None
        self._plans: list[_Plan] = []
        self._evictions: list[Tensor] = []

    def assign(self, requests: Sequence[IndexRequest]) -> list[Change]:
        for request in requests:
            index, span, tick = self._indexes[request.number], self._spans[request.number], request.tick
            check_not_captured(
                index.device,
                "a ZCH training lookup without Triton",
                "leave its clocks standing still",
            )
            ids, rows, candidates, freed = self._ids[span], self.rows[span], None, None
            firsts, sightings = repeats(ids)
            is_new = index.admit(
                ids, sightings, (rows < 0) & (firsts == torch.arange(len(ids), device=ids.device))
            )
            if tick is not None:
                candidates = index.candidates(tick, rows, request.pinned)
                freed = None if tick.expiry is None else index.map.all_of(candidates)
            if tick is None or tick.ladder is None:
                new_rows = index.map.rows_for(is_new, candidates, request.withheld)
            else:
                clock = math.inf if request.must_fit else tick.ladder + tick.set_back
                new_rows = index.rows_won(sightings * is_new, clock, candidates, request.withheld)
                is_new = is_new if request.must_fit else new_rows >= 0  # to be declined is not to lack room
            if request.must_fit and (is_left_out := is_new & (new_rows < 0)).any():
                self.refusal = self.refusal or no_room_for(int(ids[is_left_out][0]), index.capacity)
            else:
                self._plans.append(
                    _Plan(request, Change(request.number, new_rows, ids, freed), rows, firsts, is_new)
                )
        return [plan.change for plan in self._plans]

    def evict(self) -> None:
        for request, (number, new_rows, _, freed, *_), *_ in self._plans:
            own = self._indexes[number].map
            victims = new_rows if freed is None else freed
            self._evictions.append(own.count.new_zeros(()) if request.tick is None else own.remove(victims))

    def insert(self) -> None:
        for (request, change, rows, firsts, is_new), evictions in zip(
            self._plans, self._evictions, strict=True
        ):
            index = self._indexes[change.number]
            inserts = index.map.insert(change.new_ids, change.new_rows)
            torch.maximum(rows, change.new_rows[firsts], out=rows)
            if request.tick is not None:
                index.score(request.tick, rows, change.new_rows)
                index.times = request.tick.times
            misses = (rows < 0).sum()
            hits = len(rows) - inserts - misses
            index.totals += torch.stack(
                [torch.ones_like(hits), hits, inserts, misses, evictions, is_new.sum() - inserts]
            )
            index.is_used = True
