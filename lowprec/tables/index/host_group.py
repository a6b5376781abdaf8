"""Lookups in several indexes on the CPU. See ``IndexGroup``.

The programs of ``kernels.cpu.assignment`` last until an index's memory moves, so a lookup does no Python for
each table unless rows change hands.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from lowprec.kernels import groups
from lowprec.kernels.cpu import assignment as kernels
from lowprec.kernels.cpu import init
from lowprec.kernels.cpu.admission import NEW_IDS, NEW_ROWS, WORDS_PER_MISS
from lowprec.kernels.cpu.assignment import REPORT_WORDS, START_WORDS
from lowprec.kernels.cpu.idmap import FIND_COST
from lowprec.kernels.cpu.launch import Program, address, results, words
from lowprec.kernels.memory import scratch
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.gradients.pins import RowLists
from lowprec.tables.index.interface import IndexMember, Targets, no_room_for
from lowprec.tables.policies import eviction
from lowprec.tables.policies.adaptive import LADDER
from lowprec.tables.policies.admission import MinCount, Probability

if TYPE_CHECKING:
    from lowprec.tables.index.host import HostIndex

_MISS_COST = 512


class HostGroup:
    """``members`` are the tables that train."""

    def __init__(self, members: Sequence[IndexMember]) -> None:
        self.members = members
        self._programs: _Programs | None = None
        self._starts: _Starts | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return HostGroup, (self.members,)

    def find(self, indexes: Sequence["HostIndex"], ids: Tensor, starts: Sequence[int]) -> "HostBatch":
        return HostBatch(self, indexes, ids, starts)

    def programs(self, indexes: Sequence["HostIndex"]) -> "_Programs":
        """Return the programs for the indexes as they lie now."""
        places = [index.places() for index in indexes]
        if (programs := self._programs) is None or programs.places != places:
            self._programs = programs = _Programs(indexes, places, self.members)
        return programs

    def starts(self, targets: Targets) -> "_Starts":
        """Return how the rows start, for the tables and their state as they lie now."""
        if self._starts is None or targets.key is None or self._starts.key != targets.key:
            self._starts = _Starts(targets)
        return self._starts


class HostBatch:
    """See ``IdBatch``."""

    def __init__(
        self, group: HostGroup, indexes: Sequence["HostIndex"], ids: Tensor, starts: Sequence[int]
    ) -> None:
        self._group, self._indexes, self._programs = group, indexes, group.programs(indexes)
        self._ids, self.rows = ids, torch.empty_like(ids)
        self._starts, starts_at = words(starts)
        self._report, report_at = results(REPORT_WORDS * len(starts))
        self._search = address(ids, torch.int64), self.rows.data_ptr(), starts_at, report_at
        self._programs.find.run(FIND_COST * starts[-1], *self._search)
        self._num_misses = self._report[kernels.ALL_MISSES]
        self.may_miss = self._num_misses > 0
        self._choices: tuple[int, int, int, int] = 0, 0, 0, 0

    def misses(self, number: int) -> int:
        return self._of(number, kernels.MISSES)

    def choose(self, pinned: Callable[[], Sequence[RowLists]], readings: Sequence[float] | None) -> bool:
        if not (self.may_miss or self._programs.may_expire):
            return False
        lists = [RowLists(rows.cpu(), spans) for rows, spans in pinned()] if self._programs.may_evict else []
        pins, pins_at = words(
            word
            for number in range(len(self._indexes) if lists else 0)
            for rows, spans in lists
            for word in (rows.data_ptr() + 8 * spans[number][0], spans[number][1] - spans[number][0])
        )
        self._memory, clocks = (
            scratch((WORDS_PER_MISS * self._num_misses,), torch.int64),
            array("d", readings or ()),
        )
        self._kept = lists, pins, clocks  # the kernels have only their addresses
        self._choices = (
            self._memory.data_ptr(),
            pins_at,
            len(lists),
            clocks.buffer_info()[0] if readings else 0,
        )
        self._programs.choose.run(_MISS_COST * self._num_misses, *self._search, *self._choices, 0, 0)
        return bool(self._report[kernels.MAY_CHANGE])

    def new_rows(self, number: int) -> Tensor:
        return self._listed(number, NEW_ROWS)[: self._of(number, kernels.INSERTS)]

    def apply(self, targets: Targets | None, time: int) -> list[int]:
        if self._report[kernels.LACKS_ROOM]:
            for number, index in enumerate(self._indexes):
                index.reserve(index.size + self._of(number, kernels.NUM_FREE))
            self._programs = self._group.programs(self._indexes)
        starts = self._group.starts(targets) if targets else None
        work = kernels.SCORE_COST * self._starts[-1] + _MISS_COST * self._num_misses
        shared = *self._search, *self._choices, 0 if starts is None else starts.address, time
        run = partial(self._programs.apply.run, work, *shared)
        if targets is None or starts is None or not starts.without_kernel:
            run()
        else:
            uninterrupted(partial(self._run_and_start, run, starts, targets.make(), time))
        for number in self._programs.growing if self.may_miss else ():
            self._indexes[number].prepare_to_grow()
        return self._left_out() if self._report[kernels.LEAVES_OUT] else []

    def _run_and_start(
        self, run: Callable[[], None], starts: "_Starts", targets: Sequence[Any], time: int
    ) -> None:
        """Make the change, and then start the rows of the tables that no kernel could write."""
        run()
        for number in starts.without_kernel:
            (start, stamps), index = targets[number], self._indexes[number]
            rows = stamps.rows_after(time - 1, index.extent)
            has_id = index.occupied()[rows]
            groups.start_rows_(
                [start.of(rows[has_id], index.ids_of(rows[has_id])), start.of(rows[~has_id], None)]
            )

    def _left_out(self) -> list[int]:
        """Return the tables that had no room for a new id, or raise if one must have had."""
        full = []
        for member in self._group.members:
            index, inserts = self._indexes[member.number], self._of(member.number, kernels.INSERTS)
            if self._of(member.number, kernels.IS_REFUSED):
                raise no_room_for(int(self._listed(member.number, NEW_IDS)[inserts]), index.capacity)
            is_adaptive = isinstance(index.policies.eviction, eviction.Adaptive)
            if inserts < self._of(member.number, kernels.WANTED) and not is_adaptive:
                full.append(member.number)
        return full

    def _of(self, number: int, word: int) -> int:
        return self._report[REPORT_WORDS * (number + 1) + word]

    def _listed(self, number: int, place: int) -> Tensor:
        if not self.misses(number):
            return self.rows[:0]
        return self._memory[self._of(number, kernels.MEMORY) + place * self.misses(number) :]


class _Programs:
    def __init__(
        self, indexes: Sequence["HostIndex"], places: list[tuple[int, int]], members: Sequence[IndexMember]
    ) -> None:
        self.places = places
        self.growing = [member.number for member in members if indexes[member.number].grows_slowly]
        self.find = Program(
            [kernels.find.over([(number, header) for number, (header, _) in enumerate(places)])]
        )
        policies = [indexes[member.number].policies.eviction for member in members]
        self.may_evict, self.may_expire = (
            any(policies),
            any(isinstance(each, eviction.TTL) for each in policies),
        )
        if members:
            own = [_member_words(member, indexes[member.number]) for member in members]
            numbers = [(member.number,) for member in members]
            self.choose = Program([kernels.choose.over(own)])
            self.apply = Program(
                [kernels.apply.over(own), kernels.start.over(numbers), kernels.score.over(own)]
            )


def _member_words(member: IndexMember, index: "HostIndex") -> tuple[Any, ...]:
    (seed, evicts, admits), (header, sketch) = index.policies, index.places()
    scoring, clock, step, _, span = eviction.advance(evicts, member.feature)
    return (
        *(member.number, header, index.capacity - member.withheld, member.must_fit),
        *(scoring, clock, step, span, index.capacity - member.spare, LADDER.buffer_info()[0]),
        derive(seed, Purpose.ADMISSION),
        1.0 - admits.p if isinstance(admits, Probability) else 0.0,
        *(
            admits.n if isinstance(admits, MinCount) else 0,
            sketch,
            0 if index.sketch is None else len(index.sketch),
        ),
    )


class _Starts:
    """The ``row_starts`` of a program. It holds no tensor, so it keeps no optimizer's state alive."""

    def __init__(self, targets: Targets) -> None:
        self.key, self.without_kernel = targets.key, []
        native, own = {}, []
        for number, target in enumerate(targets.make()):
            if target is None:
                own += [0] * START_WORDS
                continue
            (table, width, key, free_key, bounds, states), stamps = target
            own += [0, key, free_key, stamps.values.data_ptr(), stamps.latest.buffer_info()[0]]
            if init.has_kernel(start := init.start_of(table, width, bounds, states)):
                native[number] = start
            else:
                self.without_kernel.append(number)
        self._stage, self._fills = init.starts(list(native.values()))
        for place, number in enumerate(native):
            own[START_WORDS * number + kernels.PART] = self._stage.address_of(place)
        self._words, self.address = words(own)
