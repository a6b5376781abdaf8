"""A lookup in many id indexes on a GPU. It takes ``DeviceBatch``'s decisions in a few launches."""

import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowprec.kernels.cuda import idmap
from lowprec.kernels.cuda.assignment import Assignment
from lowprec.kernels.cuda.idmap_record import Part
from lowprec.kernels.devices import is_captured
from lowprec.kernels.rules import SKETCH_HASHES
from lowprec.kernels.scoring import Advance
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables.index import device_graphs
from lowprec.tables.index.interface import Change, IndexRequest, no_room_for
from lowprec.tables.policies.admission import MinCount, sketch_keys

if TYPE_CHECKING:
    from lowprec.tables.index.device import DeviceIndex

_LEAST_LISTED = 4096
_LISTED_PER_ID = 4  # for each id of a lookup and each pinned row. It is made anew below half of that.
_OVERSIZE, _PATIENCE = 16, 256  # a list is also made anew once it is this much too long, this often in a row


class Shortlist:
    """A table's buffer of free rows and victims, which ``kernels.cuda.ranking`` describes."""

    def __init__(self, length: int, end: int, like: Tensor) -> None:
        self.rows, self.end = like.new_empty(length, dtype=torch.int32), end
        self.serial = secrets.randbits(62) + 1  # a count could repeat in a process that unpickles the table
        self.times_too_long = 0


class GpuBatch:
    """See ``DeviceBatch``. Only a request that must fit waits for the device."""

    def __init__(self, indexes: Sequence["DeviceIndex"], ids: Tensor, starts: Sequence[int]) -> None:
        self._indexes, self._ids, self._starts = indexes, ids, starts
        self._is_captured = is_captured(ids.device)
        are_gone = [device_graphs.watch(index.map) for index in indexes] if self._is_captured else []
        self.rows = idmap.find_all([index.map.tensors for index in indexes], ids, starts, are_gone)
        self.refusal: KeyError | None = None
        self._accepted: list[IndexRequest] = []

    def assign(self, requests: Sequence[IndexRequest]) -> list[Change]:
        ids, starts = self._ids, self._starts
        for request in requests if self._is_captured else ():
            device_graphs.check(self._indexes[request.number], request)
        work = self._work = self._choose(requests)
        must_fit = any(request.must_fit for request in requests)
        left_out = work.left_out() if must_fit else [None] * len(requests)
        changes = []
        outcomes = zip(requests, work.new_rows, work.freed, work.spills, left_out, strict=True)
        for request, rows, freed, spill, place in outcomes:
            number = request.number
            if request.must_fit and place is not None:
                self.refusal = self.refusal or no_room_for(int(ids[place]), self._indexes[number].capacity)
            else:
                self._accepted.append(request)
                own = ids[starts[number] : starts[number + 1]]
                changes.append(Change(number, rows, own, freed, spill))
        return changes

    def evict(self) -> None:
        self._work.evict()

    def insert(self) -> None:
        for request in self._accepted:
            self._indexes[request.number].is_used = True
        self._work.insert()

    def _choose(self, requests: Sequence[IndexRequest]) -> Assignment:
        counts = [self._starts[request.number + 1] - self._starts[request.number] for request in requests]
        pinned = [request.pinned for request in requests]
        indexes = [self._indexes[request.number] for request in requests]
        shortlists = list(map(_shortlist, indexes, requests, counts, pinned))
        parts = list(map(self._part, indexes, requests, shortlists))
        work = Assignment(parts, counts, pinned, self._ids, self.rows)
        try:
            work.choose()
        except BaseException:
            for kept in (index.kept for index in indexes if index.kept is not None):
                kept.zero_()
            raise
        for index, shortlist in zip(indexes, shortlists, strict=True):
            index.shortlist = shortlist
            if self._is_captured:
                device_graphs.keep(index.map, shortlist)
        return work

    def _part(self, index: "DeviceIndex", request: IndexRequest, shortlist: Shortlist) -> Part:
        (seed, _, admission), advance = index.policies, request.tick.advance if request.tick else Advance(0)
        assert advance is not None
        needed, decline, keys = 0, 0.0, (0,) * SKETCH_HASHES
        if isinstance(admission, MinCount):
            needed, keys = admission.n, sketch_keys(seed)
        elif admission is not None:
            decline, keys = 1.0 - admission.p, (derive(seed, Purpose.ADMISSION), *keys[1:])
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
            kept=index.kept,
            shortlist=shortlist.rows,
            serial=shortlist.serial,
            bounds=index.bounds,
            spill=index.spill,
            scores=None if request.tick is None else index.scores,
            constants=index.constants,
            times=index.clocks,
            num_times=len(index.clocks),
            **advance._asdict(),
            sketch=index.sketch,
            sketch_size=0 if index.sketch is None else len(index.sketch),
            in_use=index.counters_in_use,
            needed=needed,
            decline=decline,
            keys=keys,
        )


def _shortlist(index: "DeviceIndex", request: IndexRequest, count: int, pinned: Tensor | None) -> Shortlist:
    """Return the table's shortlist, or a new one if that does not suit the lookup."""
    own, end = index.shortlist, index.capacity - request.withheld
    needed = count + (0 if pinned is None else len(pinned))  # no more can be wanted or kept
    wanted = _LISTED_PER_ID * needed * (1 if index.spill is None else 2)  # under TTL it has two halves
    length = min(max(wanted, _LEAST_LISTED), end)
    if own is not None and own.end == end and len(own.rows) >= min(wanted // 2, end):
        own.times_too_long = own.times_too_long + 1 if len(own.rows) > _OVERSIZE * length else 0
        if own.times_too_long < _PATIENCE or is_captured(index.device):
            return own
    if is_captured(index.device):  # a replay's scratch tensors could share the memory of one made now
        raise RuntimeError(
            "a ZCH table's first training lookup of this size cannot be captured in a CUDA graph; "
            "take one such step before the capture"
        )
    return Shortlist(length, end, index.totals)
