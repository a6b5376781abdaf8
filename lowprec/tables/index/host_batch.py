"""A lookup in many indexes on the CPU, with one kernel call for each phase. See ``IdBatch``."""

import math
from collections.abc import Sequence
from functools import partial
from operator import attrgetter, sub
from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.cpu import admission, idmap, launch, ranking
from lowprec.kernels.cpu.idmap import CHANGE_COST, FIND_COST
from lowprec.kernels.cpu.ranking import COUNT, HEAP_COST, RAN_OUT, SCORE_COST, TAKEN
from lowprec.kernels.index_layout import heap_share
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables.index.interface import Change, Request, no_room_for
from lowprec.tables.index.victims import Victims, fill
from lowprec.tables.policies.adaptive import LADDER
from lowprec.tables.policies.admission import MinCount
from lowprec.tables.signals import uninterrupted

_memory = attrgetter("memory")
_LADDER, _ = LADDER.buffer_info()


class _Plan:
    """What is to happen to one table. ``rows`` has ``num_free`` free rows, and then ``evictions`` victims."""

    wanted = num_free = inserts = evictions = extent = 0
    most = heap_size = 0  # the most victims that it may take, and the least size of its next heap
    heap: Any = None
    pinned: Tensor | None = None
    claims: Tensor | None = None  # for each new id, the score that its victim must be below
    new_ids: Tensor
    rows: Tensor
    new_rows: Tensor

    def __init__(self, request: Request, index: Any) -> None:
        self.request, self.index, self.number = request, index, request.number
        self.limit = math.inf if request.tick is None or request.tick.expiry is None else request.tick.expiry


_NO_CHANGE = _Plan.__new__(_Plan)


class HostBatch:
    """Each index is one word to the kernels: the address of its memory."""

    def __init__(self, indexes: Sequence[Any], ids: Tensor, starts: Sequence[int]) -> None:
        self._indexes, self._memories = indexes, list(map(_memory, indexes))
        self._headers, self._counts = (
            list(launch.addresses(self._memories)),
            list(map(sub, starts[1:], starts)),
        )
        self._ids, self.rows = ids, ids.new_empty(ids.shape)
        ids_at, rows_at = launch.address(ids), self.rows.data_ptr()
        self._places = [(ids_at + 8 * start, rows_at + 8 * start) for start in starts[:-1]]
        self.misses, at = launch.results(len(indexes))
        self.refusal: KeyError | None = None
        self._requests: Sequence[Request] = ()
        self._plans: dict[int, _Plan] = {}
        idmap.find(
            [
                (count, FIND_COST, header, *place, at + 8 * number)
                for number, (count, header, place) in enumerate(
                    zip(self._counts, self._headers, self._places, strict=True)
                )
            ]
        )

    def assign(self, requests: Sequence[Request]) -> list[Change]:
        self._requests = requests
        plans = [
            _Plan(request, self._indexes[request.number])
            for request in requests
            if self.misses[request.number] or (request.tick is not None and request.tick.expiry is not None)
        ]
        if missed := [plan for plan in plans if self.misses[plan.number]]:
            self._admit(missed)
        pending = plans = [plan for plan in plans if plan.wanted or plan.limit < math.inf]
        while pending:
            pending = self._choose_rows(pending)
        changes = []
        for plan in plans:
            end = plan.num_free + plan.evictions
            plan.inserts = inserts = plan.wanted if plan.wanted < end else end
            if inserts < plan.wanted and plan.request.must_fit:
                self.refusal = self.refusal or no_room_for(int(plan.new_ids[inserts]), plan.index.capacity)
                self._requests = [request for request in self._requests if request is not plan.request]
                continue
            self._plans[plan.number] = plan
            plan.new_rows, plan.new_ids = (
                plan.rows[:inserts],
                (plan.new_ids if inserts else plan.rows)[:inserts],
            )
            if end or plan.wanted:
                freed = plan.rows[inserts:end] if inserts < end else None
                is_full = inserts < plan.wanted and plan.claims is None
                changes += [Change(plan.number, plan.new_rows, plan.new_ids, freed, is_full)]
        return changes

    def evict(self) -> None:
        losses = [
            (
                self._headers[plan.number],
                plan.rows[plan.num_free : plan.num_free + plan.evictions],
                plan.inserts - plan.num_free,
            )
            for plan in self._plans.values()
            if plan.evictions
        ]
        if losses:
            launch.run(*remove_parts(losses))

    def insert(self) -> None:
        gains, uses, offers, plans = (
            [],
            [],
            [],
            dict.fromkeys(range(len(self._indexes)), _NO_CHANGE) | self._plans,
        )
        for number, tick, *_ in self._requests:
            index, header, count = self._indexes[number], self._headers[number], self._counts[number]
            plan, index.last_delta = plans[number], (0, 0)
            value, adds = (0.0, False) if tick is None else (tick.value, tick.adds)
            if tick is not None and (tick.rescale != 1 or tick.set_back):
                plan.heap = None
                uninterrupted(partial(index.rescale, tick))
            elif tick is not None:
                index.times = tick.times
            uses += [
                (
                    count or 1,
                    SCORE_COST,
                    header,
                    *self._places[number],
                    count,
                    value,
                    adds,
                    0 if tick is None or tick.ladder is None else _LADDER,
                    plan.inserts,
                    plan.evictions,
                )
            ]
            if plan.inserts:
                index.extent = plan.extent if plan.extent > index.extent else index.extent
                gains += [(header, plan.new_ids, plan.new_rows, 0.0 if adds else value)]
                if plan.heap is not None:
                    offers += [
                        (
                            1,
                            8 * plan.inserts,
                            header,
                            *plan.heap.words,
                            plan.new_rows.data_ptr(),
                            plan.inserts,
                        )
                    ]
        if gains:
            launch.run(*insert_parts(gains))
        ranking.record(uses)
        if offers:
            ranking.offer(offers)
        for plan in self._plans.values():
            if (heap := plan.heap) is not None and heap.is_kept and heap.state[COUNT] <= heap.room:
                plan.index.victims = heap

    def _admit(self, plans: list[_Plan]) -> None:
        """Find each table's new ids, and how many of them free rows can take."""
        misses = [self.misses[plan.number] for plan in plans]
        slots, new_ids = (
            self._ids.new_zeros(4 * sum(misses)),
            self._ids.new_empty(sum(misses)).split_with_sizes(misses),
        )
        (report, report_at), slots_at = launch.results(admission.REPORT_WORDS * len(plans)), slots.data_ptr()
        counting, judging, remembering, collecting = [], [], [], []
        for plan, missed, own_ids, new_at in zip(
            plans, misses, new_ids, launch.addresses(new_ids), strict=True
        ):
            number, sketch, (seed, _, policy) = plan.number, plan.index.sketch, plan.index.policies
            own, count = (
                (self._headers[number], *self._places[number], slots_at, 2 * missed),
                self._counts[number],
            )
            rule: tuple[Any, ...] = 0, 0.0, 0, 0, 0
            if policy is not None:
                by_count = (
                    (policy.n, sketch.data_ptr(), len(sketch)) if isinstance(policy, MinCount) else None
                )
                rule = (
                    derive(seed, Purpose.ADMISSION),
                    *((0.0, *by_count) if by_count else (1.0 - policy.p, 0, 0, 0)),
                )
            tick, claims = plan.request.tick, (0, 0, 0.0)
            if tick is not None and tick.ladder is not None:
                plan.claims = own_ids.new_empty(missed, dtype=torch.float64)
                clock = math.inf if plan.request.must_fit else tick.ladder + tick.set_back
                claims = plan.claims.data_ptr(), _LADDER, clock
            counting += [
                (count, 1 + 32 * missed // count, *own, policy is not None or plan.claims is not None)
            ]
            judging += [(2 * missed, 2 if policy is None else 64, *own, *rule)]
            remembering += [] if sketch is None else judging[-1:]
            collecting += [(1, 2 * count, *own, count, rule[-1], new_at, report_at, *claims)]
            plan.new_ids, slots_at, report_at = (
                own_ids,
                slots_at + 32 * missed,
                report_at + 8 * admission.REPORT_WORDS,
            )
        admission.count(counting)
        admission.judge(judging)
        launch.run(admission.remember.parts(remembering), admission.collect.parts(collecting))
        for plan, wanted, free, is_crowded in zip(
            plans, report[::3], report[1::3], report[2::3], strict=True
        ):
            index = plan.index
            size = index.room - free
            free = index.capacity - size - plan.request.withheld
            plan.wanted, plan.num_free = wanted, wanted if wanted < free else free
            plan.extent = size + plan.num_free  # if it takes a row never used, there is no gap below
            if plan.extent > index.room:
                index.reserve(plan.extent)
                self._memories[plan.number], self._headers[plan.number] = (
                    index.memory,
                    index.memory.data_ptr(),
                )
            if is_crowded:
                uninterrupted(plan.index.fade)

    def _choose_rows(self, plans: list[_Plan]) -> list[_Plan]:
        """Fill each plan's ``rows``, and return the plans whose heaps ran out first."""
        takers: list[_Plan] = []
        new = []
        for plan in plans:
            # The index has no heap until the lookup ends, so one that stops cannot leave it a wrong one.
            plan.heap, plan.index.victims = plan.heap or plan.index.victims, None
            if plan.request.tick is not None and (plan.limit < math.inf or plan.wanted > plan.num_free):
                plan.pinned, takers = (
                    plan.request.pins.rows(plan.request.weight, self._ids.device),
                    [*takers, plan],
                )
                if plan.heap is None:
                    size = max(plan.heap_size, heap_share(plan.index.room), 2 * (plan.wanted - plan.num_free))
                    plan.heap = Victims(self._headers[plan.number], plan.index.scores, size)
                    new += [plan.heap]
        if new:
            fill(new)
        for plan in takers:
            plan.most = plan.heap.state[COUNT] + 1 if plan.limit < math.inf else plan.wanted - plan.num_free
        sizes = [plan.num_free + plan.most for plan in plans]
        buffers, listing, taking = self._ids.new_empty(sum(sizes)).split_with_sizes(sizes), [], []
        for plan, size, rows, rows_at in zip(plans, sizes, buffers, launch.addresses(buffers), strict=True):
            header, free, plan.rows = self._headers[plan.number], plan.num_free, rows
            listing += [(1, 2 * free, header, rows_at, free)]
            if plan.most:
                used = self._places[plan.number][1], self._counts[plan.number]
                pinned = (0, 0) if plan.pinned is None else (plan.pinned.data_ptr(), plan.pinned.shape[0])
                cost = HEAP_COST * plan.wanted + 8 * used[1]
                taking += [
                    (
                        1,
                        cost,
                        header,
                        *plan.heap.words,
                        rows_at + 8 * free,
                        size - free,
                        plan.limit,
                        *used,
                        *pinned,
                        0 if plan.claims is None else plan.claims.data_ptr() + 8 * free,
                    )
                ]
        launch.run(idmap.lowest_free.parts(listing), ranking.take.parts(taking))
        short = []
        for plan in takers:
            plan.evictions = plan.heap.state[TAKEN]
            if plan.heap.state[RAN_OUT] and plan.heap.ceiling < plan.limit:
                # A heap that was new and still too small is followed by a larger one.
                plan.heap, plan.heap_size = None, 0 if plan.heap.is_used else 4 * plan.heap.size
                short += [plan]
            else:
                plan.heap.is_used = True
        return short


def remove_parts(losses: Sequence[tuple[int, Tensor, int]]) -> list[launch.Parts]:
    """Return what frees rows, given each index's address, its rows, and how many will be reused."""
    own = [(header, rows.data_ptr(), rows.shape[0], reused) for header, rows, reused in losses]
    return [
        idmap.unlink.parts([(count, CHANGE_COST, header, rows) for header, rows, count, _ in own]),
        idmap.vacate.parts([(1, 4 * each[2], *each) for each in own]),
    ]


def insert_parts(gains: Sequence[tuple[int, Tensor, Tensor, float]]) -> list[launch.Parts]:
    """Return what inserts ids, given each index's address, the ids, their rows and their first score."""
    own = [
        (header, ids.data_ptr(), rows.data_ptr(), score, ids.shape[0]) for header, ids, rows, score in gains
    ]
    return [
        idmap.link.parts([(each[4], CHANGE_COST, *each[:4]) for each in own]),
        idmap.occupy.parts([(1, 4 * count, header, rows, count) for header, _, rows, _, count in own]),
    ]
