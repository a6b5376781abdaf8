"""Lookups in several indexes on a device. See ``IndexGroup``."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lowprec.kernels import groups
from lowprec.kernels.devices import backend_of
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.gradients.pins import RowLists, rows_in
from lowprec.tables.index.interface import IndexMember, IndexRequest, Targets
from lowprec.tables.index.torch_batch import DeviceBatch
from lowprec.tables.policies import eviction
from lowprec.tables.stamps import as_stamp

if TYPE_CHECKING:
    from lowprec.tables.index.device import DeviceIndex


class DeviceGroup:
    """``members`` are the tables that train."""

    def __init__(self, members: Sequence[IndexMember]) -> None:
        self.members = members

    def find(self, indexes: Sequence["DeviceIndex"], ids: Tensor, starts: Sequence[int]) -> "DeviceLookup":
        return DeviceLookup(self.members, indexes, ids, starts)


class DeviceLookup:
    """See ``IdBatch``. The host never learns whether an id was new, so any lookup may change rows."""

    may_miss = True

    def __init__(
        self,
        members: Sequence[IndexMember],
        indexes: Sequence["DeviceIndex"],
        ids: Tensor,
        starts: Sequence[int],
    ) -> None:
        self._members, self._indexes, self._starts = members, indexes, starts
        self._has_kernels, kind = backend_of(ids.device) == "triton", DeviceBatch
        if self._has_kernels:
            from lowprec.tables.index.triton_batch import GpuBatch  # Triton is slow to import

            kind = GpuBatch  # type: ignore[assignment]
        self._batch = kind(indexes, ids, starts)
        self.rows = self._batch.rows

    def misses(self, number: int) -> int:
        return self._starts[number + 1] - self._starts[number]

    def choose(self, pinned: Callable[[], Sequence[RowLists]], readings: Sequence[float] | None) -> bool:
        lists, self._requests = pinned(), []
        for member in self._members:
            number, index = member.number, self._indexes[member.number]
            tick = self._tick(member, readings[number] if readings else -math.inf)
            rows = None if tick is None else rows_in(lists, number, index.device)
            self._requests.append(IndexRequest(number, tick, rows, member.must_fit, member.withheld))
        return True

    def new_rows(self, number: int) -> Tensor:
        return self.rows[:0]

    def apply(self, targets: Targets | None, time: int) -> list[int]:
        uninterrupted(lambda: self._change(targets.make() if targets else (), time))
        if self._batch.refusal is not None:
            raise self._batch.refusal
        return []

    def _change(self, targets: Sequence[Any], time: int) -> None:
        changes, wiped, started = self._batch.assign(self._requests), [], []
        self._batch.evict()
        for number, rows, ids, freed, spill in changes:
            start, stamps = targets[number]
            stamps.latest[0] = time
            start = start._replace(states=[*start.states, (stamps.values, as_stamp(time))])
            started.append(start.of(rows, ids))
            if freed is not None:
                wiped.append(start.of(freed, None, spill))
        for some in filter(None, (wiped, started)):
            groups.start_rows_(some)
        self._batch.insert()

    def _tick(self, member: IndexMember, reading: float) -> eviction.Tick | None:
        index = self._indexes[member.number]
        if (policy := index.policies.eviction) is None:
            return None
        turnovers = self.misses(member.number) / (index.capacity - member.spare)
        if self._has_kernels:
            return eviction.Tick(
                [], math.nan, advance=eviction.advance(policy, member.feature, turnovers, reading)
            )
        return eviction.tick(policy, index.times, member.feature, 1, turnovers, reading)
