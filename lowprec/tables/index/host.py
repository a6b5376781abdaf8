"""The id index on the CPU. Each change to it is one kernel call, so no signal sees a part of one."""

import copy
import math
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu import idmap, launch
from lowprec.kernels.memory import empty_table, release_pages
from lowprec.tables.index.host_batch import HostBatch, insert_parts, remove_parts
from lowprec.tables.index.interface import Contents, Policies
from lowprec.tables.index.victims import Victims
from lowprec.tables.policies.adaptive import set_back_
from lowprec.tables.policies.admission import MinCount, sketch_size
from lowprec.tables.policies.eviction import Tick, start_times
from lowprec.tables.signals import uninterrupted

_LEAST_ROOM, _PIECE = 2**12, 2**16


class Index:
    """See ``IdIndex``. ``kernels.index_layout`` shows ``memory``, which is laid out for ``room`` rows."""

    batch: Any = HostBatch
    host_times: Any = property(attrgetter("times"))

    def __init__(self, capacity: int, policies: Policies, device: torch.device, extent: int) -> None:
        self.capacity, self.policies = capacity, policies
        self.last_delta: tuple[int, ...] = (0, 0)
        self.times = [] if policies.eviction is None else start_times(policies.eviction)
        self.extent = extent
        self._lay_out(room := max(extent, 1), self._new_memory(room))
        self.victims: Victims | None = None
        self.sketch = None
        if isinstance(policies.admission, MinCount):
            self.sketch = self.memory.new_zeros(sketch_size(policies.admission, capacity), dtype=torch.uint8)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"victims": None}

    @property
    def device(self) -> torch.device:
        return self.memory.device  # only a map_location puts it off the CPU, until its table moves it

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.memory, self.sketch, self.victims) if part is not None)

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
        return [torch.from_numpy(np.concatenate([words, np.array(self.times, np.float64).view(np.int64)]))]

    def clear_counters(self, places: Tensor) -> None:
        assert self.sketch is not None
        self.memory[at.SKETCH_IN_USE] = self.sketch.index_fill_(0, places, 0).count_nonzero()

    def occupied(self) -> Tensor:
        bits = self._part(at.OCCUPIED).cpu().numpy().view(np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.extent, bitorder="little").view(np.bool_))

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        return self._part(at.IDS)[: self.extent][rows]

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
            new.extent = extent
            new._lay_out(room, memory)
            new.load(contents)
            return new

        return load

    @torch.inference_mode(False)
    def reserve(self, rows: int) -> None:
        """Have room for ``rows`` rows. A search that is under way keeps the memory that it began with."""

        def move() -> None:
            larger = copy.copy(self)
            room = min(max(rows, self.room * 3 // 2, _LEAST_ROOM), self.capacity)
            larger._lay_out(room, self._new_memory(room))
            larger._insert(self._part(at.IDS), self.occupied(), self.scores if len(self.scores) else None)
            totals = slice(at.SKETCH_IN_USE, at.EVICTIONS + 1)
            larger.memory[totals] = self.memory[totals]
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
        vars(larger).update(vars(self), capacity=capacity, memory=memory, sketch=sketch, victims=None)
        return larger

    def become(self, other: Self) -> None:
        memory = self.memory.copy_(other.memory) if self.memory.is_shared() else other.memory
        vars(self).update(vars(other), memory=memory)

    def exchange(self, freed: Tensor, ids: Tensor, rows: Tensor, tick: Tick | None) -> Tensor:
        is_new, self.victims = rows < 0, None
        new_ids = ids[is_new]
        self.reserve(end := self.size - len(freed) + len(new_ids))
        header, self.extent = self.memory.data_ptr(), max(self.extent, end)
        added = torch.empty_like(new_ids)
        launch.run(*remove_parts([(header, freed, 0)]))
        idmap.lowest_free([(1, 0, header, added.data_ptr(), len(added))])
        launch.run(
            *insert_parts([(header, new_ids, added, 0.0 if tick is None or tick.adds else tick.value)])
        )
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

    def rescale(self, tick: Tick) -> None:
        """Scale or set all scores back, at the time of ``tick``."""
        if tick.set_back:
            set_back_(self.scores, tick.set_back)
        else:
            self.scores.mul_(tick.rescale)
        self.times, self.victims = tick.times, None

    def fade(self) -> None:
        """Halve the sketch's counts until no more than a quarter are in use."""
        while self.sketch is not None and 4 * self.sketch_in_use > len(self.sketch):
            self.sketch >>= 1
            self.memory[at.SKETCH_IN_USE] = self.sketch.count_nonzero()

    def _new_memory(self, room: int) -> Tensor:
        return empty_table([at.header(room, self.policies.eviction is not None)[at.END]], torch.int64, "cpu")

    def _lay_out(self, room: int, memory: Tensor) -> None:
        self.room, self._layout = room, at.header(room, self.policies.eviction is not None)
        self.memory = memory.zero_()
        self.memory[: len(self._layout)] = self.memory.new_tensor(self._layout)
        self.scores.fill_(math.inf)

    def _insert(self, ids: Tensor, occupied: Tensor, scores: Tensor | None) -> None:
        for rows in _rows_in(occupied):
            own = ids[rows]
            launch.run(*insert_parts([(self.memory.data_ptr(), own, rows, 0.0)]))
            if scores is not None:
                self.scores[rows] = scores[rows]

    def _part(self, start: int) -> Tensor:
        return self.memory[self._layout[start] : self._layout[start + 1]]


def _rows_in(occupied: Tensor) -> Iterator[Tensor]:
    for first in range(0, len(occupied), _PIECE):
        yield occupied[first : first + _PIECE].nonzero().view(-1) + first
