"""What every id index does. It decides which id has which row, and starts the rows that change hands."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.descriptors import RowStart, Spill
from lowprec.kernels.memory import release_pages
from lowprec.tables.gradients.pins import RowLists
from lowprec.tables.memory.paging import MAX_ROWS, pieces
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction, Tick
from lowprec.tables.stamps import Stamps

MAX_CAPACITY = MAX_ROWS  # a row and a part of its id's hash share 32 bits
COUNTERS = ("lookups", "hits", "inserts", "misses", "evictions")


class Policies(NamedTuple):
    """All that an index's decisions depend on, besides the ids that it is shown."""

    seed: int
    eviction: Eviction | None
    admission: Admission | None


class IndexContents(NamedTuple):
    """All that an index holds, on the CPU. A free row has id 0, and scores infinity."""

    ids: Tensor
    occupied: Tensor
    scores: Tensor | None
    times: list[float]
    sketch: Tensor | None
    sketch_in_use: int
    counters: list[int]
    last_delta: tuple[int, ...]

    def check(self) -> None:
        """Raise ``ValueError`` if an id is repeated."""
        held, done = self.occupied.new_empty(int(self.occupied.count_nonzero()), dtype=torch.int64), 0
        for place, ids in pieces(self.ids):
            own = ids[self.occupied[place]]
            held[done : done + len(own)] = own
            done += len(own)
        check_distinct(held)
        release_pages(held)  # or the allocator might keep them, beside the index

    def padded(self, rows: int) -> "IndexContents":
        """Return the same with this many rows."""
        if not (more := rows - len(self.ids)):
            return self
        if self.occupied[rows:].any():
            raise RuntimeError("a ZCH table took in new ids while it was being saved; save between steps")
        scores = None if self.scores is None else F.pad(self.scores, (0, more), value=math.inf)
        return self._replace(
            ids=F.pad(self.ids, (0, more)), occupied=F.pad(self.occupied, (0, more)), scores=scores
        )


class IndexMember(NamedTuple):
    """A table that trains in the lookups of a group."""

    number: int  # its place in the group
    feature: str | None = None  # which selects a TTL
    must_fit: bool = False  # which also keeps ``Adaptive`` from declining an id
    withheld: int = 0  # how many rows at the end are free, and must stay so
    spare: int = 0  # how many of its rows do not count toward a turnover


class Target(NamedTuple):
    """What must be written when rows of a table change hands."""

    start: RowStart
    stamps: Stamps


class Targets(NamedTuple):
    """``make`` returns each table's ``Target``, if it has one. They are the same while a ``key`` is."""

    make: Callable[[], Sequence[Target | None]]
    key: object | None = None


class IndexGroup(Protocol):
    """Makes lookups in several indexes of one kind, and keeps what lasts from one to the next."""

    def find(self, indexes: Sequence[Any], ids: Tensor, starts: Sequence[int]) -> "IdBatch":
        """Find ids. Those of index ``i`` run from ``starts[i]`` to ``starts[i + 1]``."""


class IdBatch(Protocol):
    """The ids of one lookup. ``rows`` has their rows, or -1. Training calls ``choose``, then ``apply``."""

    rows: Tensor
    may_miss: bool

    def misses(self, number: int) -> int:
        """Return the most ids of a table that may have had no row."""

    def choose(self, pinned: Callable[[], Sequence[RowLists]], readings: Sequence[float] | None) -> bool:
        """Prepare to give new ids rows, and return whether any row may change hands. None does yet.

        ``readings`` has the time on each table's clock, if any has one.
        """

    def new_rows(self, number: int) -> Tensor:
        """Return the rows that a table's new ids are to get, if the host knows them."""

    def apply(self, targets: Targets | None, time: int) -> list[int]:
        """Evict, insert, start the rows, score and count, so that no signal handler sees a part of it.

        It needs ``targets`` if ``choose`` returned True. Return the tables that are known to
        have had no room for an id. If that id had to fit, its table is left as it was, and this raises.
        """


class IndexRequest(NamedTuple):
    """One table's training lookup on a device."""

    number: int
    tick: Tick | None
    pinned: Tensor | None
    must_fit: bool
    withheld: int = 0


class Change(NamedTuple):
    """What a request does to its table's rows. A list may have -1 among its rows."""

    number: int
    new_rows: Tensor
    new_ids: Tensor
    freed: Tensor | None  # rows that lose their ids, and may get no new one
    spill: Spill | None = None  # on a GPU, the freed rows for which that list had no room


class IdIndex(Protocol):
    """Ids and rows are flat, contiguous int64 tensors on ``device``. Every int64 is a valid id."""

    capacity: int
    extent: int  # no row from here on has ever been used. What is kept by row stops there.
    policies: Policies
    times: list[float]  # the eviction policy's clocks
    last_delta: tuple[int, ...]  # the log and number of the last delta taken, for each shard that it follows

    group: Callable[[Sequence[IndexMember]], IndexGroup]  # for several indexes of this kind

    @property
    def device(self) -> torch.device: ...

    @property
    def nbytes(self) -> int: ...

    @property
    def size(self) -> int:
        """How many ids have a row. Like the next three, this waits for a device."""

    @property
    def counters(self) -> list[int]:
        """The totals that ``COUNTERS`` names."""

    @property
    def sketch_in_use(self) -> int: ...

    @property
    def has_turned_away(self) -> bool:
        """Whether an id found no room without its lookup saying so."""

    @property
    def is_untouched(self) -> bool:
        """Whether it has had no id, no training lookup and no delta."""

    @property
    def scores(self) -> Tensor:
        """The eviction score of each occupied row, in place."""

    @property
    def sketch(self) -> Tensor | None:
        """The counters of ``MinCount``, in place."""

    def tallies(self) -> list[Tensor]:
        """Return int64 vectors that together hold its size, counters, sketch use and clocks, with no wait."""

    def clear_counters(self, places: Tensor) -> None:
        """Set some of the sketch's counters to zero."""

    def occupied(self) -> Tensor:
        """Return whether each row has an id."""

    def occupied_bits(self) -> Tensor:
        """Return the same as int64 words, with the first row in the lowest bit."""

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        """Return the id of each occupied row."""

    def nth_ids(self, places: Tensor) -> Tensor:
        """Return the ids that have these places, on any device, among those held, in order of row."""

    def contents(self) -> IndexContents:
        """Return a copy of all that it holds."""

    def load(self, contents: IndexContents) -> None:
        """Fill an empty index. The ids must be distinct."""

    def reserve(self, rows: int) -> None:
        """Take the memory for ``rows`` rows, as must be done before ``extent`` is raised by hand."""

    def take_over(self, other: Self) -> None:
        """Take over all that an index of the same size holds, in the memory that workers see."""

    def exchange(self, freed: Tensor, ids: Tensor, rows: Tensor, tick: Tick | None) -> Tensor:
        """Free rows, then return ``rows`` with the lowest free row for each id that has -1. They must fit.

        Every one of the distinct ``ids`` is then scored as used. The policies have no other say.
        """

    def share_memory_(self) -> None:
        """Move to shared memory, if it is the CPU's."""


class FollowsDeltas:
    """An index's ``last_delta``. A training lookup ends a run of deltas, and only its count shows that."""

    counters: Any
    _last_delta: tuple[tuple[int, ...], int] = (0, 0), 0  # and the number of lookups before it

    @property
    def last_delta(self) -> tuple[int, ...]:
        position, lookups = self._last_delta
        return position if self.counters[0] == lookups else (0, 0)

    @last_delta.setter
    def last_delta(self, position: tuple[int, ...]) -> None:
        self._last_delta = position, self.counters[0]


def find(index: IdIndex, ids: Tensor) -> Tensor:
    """Return the row of each id, or -1, on the index's device. The ids may have any shape and device."""
    ids = flat_ids(ids, index.device)
    return index.group(()).find([index], ids, (0, len(ids))).rows


def flat_ids(ids: Tensor, device: torch.device | str = "cpu") -> Tensor:
    """Return ids in the form that an index on ``device`` takes."""
    return ids.to(device, torch.int64).contiguous().view(-1)


def check_distinct(ids: Tensor) -> None:
    """Raise if an id is repeated. On the CPU this sorts ``ids``, where torch would take thrice the memory."""
    ordered = ids.cpu().numpy()
    ordered.sort()
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"id {repeats[0]} appears more than once")


def no_room_for(new_id: int, capacity: int) -> KeyError:
    """Return the error of a lookup that must fit."""
    return KeyError(
        f"id {new_id} is new, and the table has no room for it among its {capacity:,} rows (on_miss='error')"
    )
