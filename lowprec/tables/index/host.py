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
from lowprec.tables.index.host_group import HostGroup
from lowprec.tables.index.interface import Contents, FollowsDeltas, Policies
from lowprec.tables.policies.admission import MinCount, sketch_size
from lowprec.tables.policies.eviction import Tick, clocks_of
from lowprec.tables.signals import uninterrupted

_LEAST_ROOM, _PIECE = 2**12, 2**16


class Index(FollowsDeltas):
    """See ``IdIndex``. ``kernels.index_layout`` shows ``memory``, which is laid out for ``room`` rows."""

    group: Any = HostGroup

    def __init__(self, capacity: int, policies: Policies, device: torch.device, extent: int) -> None:
        self.capacity, self.policies = capacity, policies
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
        return sum(part.nbytes for part in (self.memory, self.sketch) if part is not None)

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
        return self._part(at.SCORES).view(torch.float64)

    def tallies(self) -> list[Tensor]:
        words = self.memory.numpy()[[at.SIZE, *range(at.LOOKUPS, at.EVICTIONS + 1), at.SKETCH_IN_USE]]
        return [torch.from_numpy(words), self._clocks().view(torch.int64)]

    def clear_counters(self, places: Tensor) -> None:
        assert self.sketch is not None
        self.memory[at.SKETCH_IN_USE] = self.sketch.index_fill_(0, places, 0).count_nonzero()

    def occupied(self) -> Tensor:
        bits = self._part(at.OCCUPIED).cpu().numpy().view(np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.extent, bitorder="little").view(np.bool_))

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        return self._part(at.IDS)[: self.extent][rows]

    def occupied_bits(self) -> Tensor:
        return self._part(at.OCCUPIED)

    def nth_ids(self, places: Tensor) -> Tensor:
        rows = places.cpu()
        if self.memory[at.FIRST_FREE] < self.size:  # some of the first rows may be free
            places, order = rows.sort()
            rows = torch.empty_like(rows).index_copy_(
                0, order, idmap.nth_rows(self.memory.data_ptr(), places)
            )
        return self.ids_of(rows)

    def contents(self) -> Contents:
        ids = self.ids_of(slice(None)).to("cpu", copy=True)
        scores = self.scores[: self.extent].to("cpu", copy=True) if len(self.scores) else None
        sketch = None if self.sketch is None else self.sketch.to("cpu", copy=True)
        rest = list(self.times), sketch, self.sketch_in_use, self.counters, self.last_delta
        return Contents(ids, self.occupied(), scores, *rest)

    def load(self, contents: Contents) -> None:
        self._insert(contents.ids, contents.occupied, contents.scores)
        if contents.sketch is not None and self.sketch is not None:
            self.sketch.copy_(contents.sketch)
        totals = [contents.sketch_in_use, *contents.counters]
        self.memory[at.SKETCH_IN_USE : at.EVICTIONS + 1] = self.memory.new_tensor(totals)
        self.times, self.last_delta = list(contents.times), contents.last_delta

    @torch.inference_mode(False)
    def successor(self, new: "Index", contents: Contents, extent: int) -> Callable[[], "Index"]:
        """Return what gives up this index's memory, and then loads the empty ``new`` with ``contents``.

        So a load never holds two indexes. Until it ends, this one keeps its totals, and finds no id.
        """
        memory = new._new_memory(room := max(extent, 1))  # it is not touched yet

        @torch.inference_mode(False)
        def load() -> Index:
            if not self.memory.is_shared():
                release_pages(self.memory[self._layout[at.BUCKETS] :])
            new._lay_out(room, memory)
            new.extent = extent
            new.load(contents)
            return new

        return load

    @torch.inference_mode(False)
    def reserve(self, rows: int) -> None:
        """Have room for ``rows`` rows."""

        def move() -> None:
            larger = copy.copy(self)
            room = min(max(rows, self.room * 3 // 2, _LEAST_ROOM), self.capacity)
            larger._lay_out(room, self._new_memory(room))
            larger._insert(self._part(at.IDS), self.occupied(), self.scores if len(self.scores) else None)
            totals = slice(at.EXTENT, at.EVICTIONS + 1)
            larger.memory[totals], larger.times = self.memory[totals], self.times
            vars(self).update(vars(larger))

        if rows > self.room:
            uninterrupted(move)

    def enlarged(self, capacity: int) -> Self:
        """Return the index of the table once it has grown. It takes ``memory``, unless guests have it."""
        larger = type(self)(capacity, self.policies, self.device, 0)
        memory, sketch = self.memory.clone() if self.memory.is_shared() else self.memory, larger.sketch
        if sketch is not None and self.sketch is not None and len(sketch) == len(self.sketch):
            sketch.copy_(self.sketch)
        elif sketch is not None:  # one of another size starts empty
            memory = memory.clone()
            memory[at.SKETCH_IN_USE] = 0
        vars(larger).update(vars(self), capacity=capacity, memory=memory, sketch=sketch)
        return larger

    def become(self, other: Self) -> None:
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

    def _lay_out(self, room: int, memory: Tensor) -> None:
        self.room, self._layout, self.memory = room, self._header(room), memory
        memory[: self._layout[at.HEAP_KEYS]] = 0
        memory[: len(self._layout)] = memory.new_tensor(self._layout)
        self.scores.fill_(math.inf)

    def _clocks(self) -> Tensor:
        return self._part(at.CLOCKS)[: self._layout[at.NUM_CLOCKS]].view(torch.float64)

    def _insert(self, ids: Tensor, occupied: Tensor, scores: Tensor | None) -> None:
        for rows in _rows_in(occupied):
            idmap.insert(self.memory.data_ptr(), ids[rows], rows, 0.0)
            if scores is not None:
                self.scores[rows] = scores[rows]

    def _part(self, start: int) -> Tensor:
        return self.memory[self._layout[start] : self._layout[start + 1]]


def _rows_in(occupied: Tensor) -> Iterator[Tensor]:
    for first in range(0, len(occupied), _PIECE):
        yield occupied[first : first + _PIECE].nonzero().view(-1) + first
