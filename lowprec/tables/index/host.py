"""The id index on the CPU."""

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu import idmap, victims
from lowprec.kernels.memory import empty_table, release_pages
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.index.host_group import HostGroup
from lowprec.tables.index.host_growth import Successor
from lowprec.tables.index.interface import FollowsDeltas, IndexContents, Policies
from lowprec.tables.policies.admission import MinCount, sketch_size
from lowprec.tables.policies.eviction import Tick, clocks_of

_LEAST_ROOM, _SLOW_ROOM, _PIECE = 2**12, 2**18, 2**16


class HostIndex(FollowsDeltas):
    """See ``IdIndex``. ``kernels.index_layout`` shows ``memory``, which is laid out for ``room`` rows."""

    group: Any = HostGroup
    has_unused_rows = True  # those past its extent, which take no memory

    def __init__(self, capacity: int, policies: Policies, device: torch.device, extent: int) -> None:
        self.capacity, self.policies = capacity, policies
        self._successor: Successor | None = None
        self._lay_out(room := max(extent, 1), self._new_memory(room))
        self.extent, self.times = extent, clocks_of(policies.eviction)
        self.sketch = None
        if isinstance(policies.admission, MinCount):
            self.sketch = self.memory.new_zeros(sketch_size(policies.admission, capacity), dtype=torch.uint8)

    def places(self) -> tuple[int, int]:
        """Return the addresses of the memory and of the sketch, or 0 for none."""
        return self.memory.data_ptr(), 0 if self.sketch is None else self.sketch.data_ptr()

    @property
    def extent(self) -> int:
        return int(self.memory[at.EXTENT])

    @extent.setter
    def extent(self, rows: int) -> None:
        self.memory[at.EXTENT] = rows

    @property
    def times(self) -> list[float]:
        return self._clocks().tolist()

    @times.setter
    def times(self, times: list[float]) -> None:
        self._clocks().copy_(torch.tensor(times, dtype=torch.float64, device="cpu"))

    @property
    def device(self) -> torch.device:
        return self.memory.device  # only a map_location puts it off the CPU, until its table moves it

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.memory, self.sketch, self._successor) if part is not None)

    @property
    def size(self) -> int:
        return int(self.memory[at.SIZE])

    @property
    def counters(self) -> list[int]:
        return self.memory[at.LOOKUPS : at.EVICTIONS + 1].tolist()

    @property
    def sketch_in_use(self) -> int:
        return int(self.memory[at.SKETCH_IN_USE])

    @property
    def has_turned_away(self) -> bool:
        return False

    @property
    def is_untouched(self) -> bool:
        words = self.memory.numpy()
        return not (words[at.SIZE] or words[at.LOOKUPS] or any(self.last_delta))

    @property
    def scores(self) -> Tensor:
        """Each row's score, in place. Without eviction there are none."""
        return self.part(at.SCORES).view(torch.float64)

    def tallies(self) -> list[Tensor]:
        words = self.memory.numpy()[[at.SIZE, *range(at.LOOKUPS, at.EVICTIONS + 1), at.SKETCH_IN_USE]]
        return [torch.from_numpy(words), self._clocks().view(torch.int64)]

    def clear_counters(self, places: Tensor) -> None:
        assert self.sketch is not None
        self.memory[at.SKETCH_IN_USE] = self.sketch.index_fill_(0, places, 0).count_nonzero()

    def occupied(self) -> Tensor:
        bits = self.part(at.OCCUPIED).cpu().numpy().view(np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.extent, bitorder="little").view(np.bool_))

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        return self.part(at.IDS)[: self.extent][rows]

    def occupied_bits(self) -> Tensor:
        return self.part(at.OCCUPIED)

    def nth_ids(self, places: Tensor) -> Tensor:
        rows = places.cpu()
        if self.memory[at.FIRST_FREE] < self.size:  # some of the first rows may be free
            places, order = rows.sort()
            rows = torch.empty_like(rows).index_copy_(
                0, order, idmap.nth_rows(self.memory.data_ptr(), places)
            )
        return self.ids_of(rows)

    def contents(self) -> IndexContents:
        ids = self.ids_of(slice(None)).to("cpu", copy=True)
        scores = self.scores[: self.extent].to("cpu", copy=True) if len(self.scores) else None
        sketch = None if self.sketch is None else self.sketch.to("cpu", copy=True)
        rest = list(self.times), sketch, self.sketch_in_use, self.counters, self.last_delta
        return IndexContents(ids, self.occupied(), scores, *rest)

    def load(self, contents: IndexContents) -> None:
        self._insert(contents.ids, contents.occupied, contents.scores)
        if contents.sketch is not None and self.sketch is not None:
            self.sketch.copy_(contents.sketch)
        totals = [contents.sketch_in_use, *contents.counters]
        self.memory[at.SKETCH_IN_USE : at.EVICTIONS + 1] = self.memory.new_tensor(totals)
        self.times, self.last_delta = list(contents.times), contents.last_delta

    @torch.inference_mode(False)
    def successor(self, new: "HostIndex", contents: IndexContents, extent: int) -> Callable[[], "HostIndex"]:
        """Return what gives up this index's memory, and then loads the empty ``new`` with ``contents``.

        So a load never holds two indexes. Until it ends, this one keeps its totals, and finds no id.
        """
        self._successor, memory = None, new._new_memory(room := max(extent, 1))  # it is not touched yet

        @torch.inference_mode(False)
        def load() -> HostIndex:
            if not self.memory.is_shared():
                release_pages(self.memory[self.layout[at.BUCKETS] :])
            new._lay_out(room, memory)
            new.extent = extent
            new.load(contents)
            return new

        return load

    @torch.inference_mode(False)
    def reserve(self, rows: int) -> None:
        """Have room for ``rows`` rows."""

        def move() -> None:
            if self._successor is None or self._successor.index.room < rows:
                self._successor = None  # which frees its memory first
                self._successor = self._new_successor(rows)
            larger = self._successor.finish(self)
            vars(self).update(room=larger.room, layout=larger.layout, memory=larger.memory, _successor=None)

        if rows > self.room:
            uninterrupted(move)

    @property
    def grows_slowly(self) -> bool:
        """Whether it would take long to make more room at once."""
        return _SLOW_ROOM <= self.room < self.capacity

    def prepare_to_grow(self) -> None:
        """Do a share of the next ``reserve``, which keeps pace with the last quarter of the room."""

        @torch.inference_mode(False)
        def advance() -> None:
            self._successor = self._successor or self._new_successor(0)
            self._successor.advance(self, share)

        if (share := 4 * self.size / self.room - 3) > 0:
            uninterrupted(advance)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_successor": None}

    def enlarged(self, capacity: int) -> Self:
        """Return the index of the table once it has grown. It takes ``memory``, unless workers have it."""
        larger = type(self)(capacity, self.policies, self.device, 0)
        memory, sketch = self.memory.clone() if self.memory.is_shared() else self.memory, larger.sketch
        if sketch is not None and self.sketch is not None and len(sketch) == len(self.sketch):
            sketch.copy_(self.sketch)
        elif sketch is not None:  # one of another size starts empty
            memory = memory.clone()
            memory[at.SKETCH_IN_USE] = 0
        vars(larger).update(vars(self), capacity=capacity, memory=memory, sketch=sketch)
        return larger

    def take_over(self, other: Self) -> None:
        memory = self.memory.copy_(other.memory) if self.memory.is_shared() else other.memory
        vars(self).update(vars(other), memory=memory)

    def exchange(self, freed: Tensor, ids: Tensor, rows: Tensor, tick: Tick | None) -> Tensor:
        is_new, self.memory[at.HEAP_STATE] = rows < 0, victims.EMPTY
        new_ids = ids[is_new]
        self.reserve(self.size - len(freed) + len(new_ids))
        idmap.erase(self.memory.data_ptr(), freed)
        added = idmap.lowest_free(self.memory.data_ptr(), len(new_ids))
        idmap.insert(self.memory.data_ptr(), new_ids, added, 0.0 if tick is None or tick.adds else tick.value)
        rows = rows.masked_scatter(is_new, added)
        if tick is not None:
            self.scores[rows] = (
                self.scores[rows] + tick.value if tick.adds else self.scores[rows].clamp(min=tick.value)
            )
        return rows

    def share_memory_(self) -> None:
        for part in (self.memory, self.sketch):
            if part is not None:
                part.share_memory_()

    def _new_memory(self, room: int) -> Tensor:
        return empty_table([self._header(room)[at.END]], torch.int64, "cpu")

    def _header(self, room: int) -> list[int]:
        return at.header(room, len(clocks_of(self.policies.eviction)))

    def _new_successor(self, rows: int) -> Successor:
        room = min(max(rows, self.room * 3 // 2, _LEAST_ROOM), self.capacity)
        return Successor(copy.copy(self), room, self._new_memory(room))

    def _lay_out(self, room: int, memory: Tensor) -> None:
        self.take_memory(room, memory)
        self.clear(0, self.layout[at.HEAP_KEYS])

    def take_memory(self, room: int, memory: Tensor) -> None:
        """Use ``memory`` from now on. It must yet be cleared."""
        self.room, self.layout, self.memory = room, self._header(room), memory

    def clear(self, first: int, end: int) -> None:
        """Give some words of the memory what they hold in an empty index."""
        self.memory[first:end] = 0
        self.memory[first : min(end, len(self.layout))] = self.memory.new_tensor(self.layout[first:end])
        start = self.layout[at.SCORES]
        self.scores[max(first - start, 0) : max(end - start, 0)] = math.inf

    def _clocks(self) -> Tensor:
        return self.part(at.CLOCKS)[: self.layout[at.NUM_CLOCKS]].view(torch.float64)

    def _insert(self, ids: Tensor, occupied: Tensor, scores: Tensor | None) -> None:
        for rows in _rows_in(occupied):
            idmap.insert(self.memory.data_ptr(), ids[rows], rows, 0.0)
            if scores is not None:
                self.scores[rows] = scores[rows]

    def part(self, start: int) -> Tensor:
        """Return the part of the memory that the header's word ``start`` points at."""
        return self.memory[self.layout[start] : self.layout[start + 1]]


def _rows_in(occupied: Tensor) -> Iterator[Tensor]:
    for first in range(0, len(occupied), _PIECE):
        yield occupied[first : first + _PIECE].nonzero().view(-1) + first
