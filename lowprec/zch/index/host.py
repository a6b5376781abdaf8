"""The id index on the CPU. Each change to it is one kernel call, so no signal sees a part of one."""

import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu import idmap, launch
from lowprec.kernels.memory import CHUNK_ELEMENTS, empty_table
from lowprec.zch.adaptive import set_back_
from lowprec.zch.admission import MinCount, sketch_size
from lowprec.zch.eviction import Tick, start_times
from lowprec.zch.index.host_batch import HostBatch, insert_parts, remove_parts
from lowprec.zch.index.interface import Contents, Policies, check_found
from lowprec.zch.index.victims import Victims


class Index:
    """See ``IdIndex``. ``kernels.index_layout`` shows what is in ``memory``."""

    batch: Any = HostBatch

    def __init__(self, capacity: int, policies: Policies, device: torch.device) -> None:
        self.capacity, self.policies = capacity, policies
        self.last_delta: tuple[int, ...] = (0, 0)
        self.times = [] if policies.eviction is None else start_times(policies.eviction)
        self._layout = at.header(capacity, policies.eviction is not None)
        self.memory = empty_table([self._layout[at.END]], torch.int64, device).zero_()
        self.memory[: len(self._layout)] = self.memory.new_tensor(self._layout)
        self.scores.fill_(math.inf)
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

    def clear_counters(self, places: Tensor) -> None:
        assert self.sketch is not None
        self.memory[at.SKETCH_IN_USE] = self.sketch.index_fill_(0, places, 0).count_nonzero()

    def occupied(self) -> Tensor:
        bits = self._part(at.OCCUPIED).cpu().numpy().view(np.uint8)
        return torch.from_numpy(np.unpackbits(bits, count=self.capacity, bitorder="little").view(np.bool_))

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        return self._part(at.IDS)[rows]

    def contents(self) -> Contents:
        ids, scores, sketch = (
            None if part is None or not len(part) else part.to("cpu", copy=True)
            for part in (self._part(at.IDS), self.scores, self.sketch)
        )
        assert ids is not None
        rest = list(self.times), sketch, self.sketch_in_use, self.counters, self.last_delta
        return Contents(ids, self.occupied(), scores, *rest)

    def load(self, contents: Contents) -> None:
        for rows in contents.occupied.nonzero().view(-1).split(CHUNK_ELEMENTS):
            ids = contents.ids[rows]
            # Repeats have distinct rows, so both find a slot. A later search sees only one of them.
            launch.run(*insert_parts([(self.memory.data_ptr(), ids, rows, 0.0)]))
        for rows in contents.occupied.nonzero().view(-1).split(CHUNK_ELEMENTS):
            check_found(self, contents.ids[rows], rows)
        if contents.scores is not None:
            self.scores.copy_(contents.scores)
        if contents.sketch is not None and self.sketch is not None:
            self.sketch.copy_(contents.sketch)
        totals = [contents.sketch_in_use, *contents.counters]
        self.memory[at.SKETCH_IN_USE : at.EVICTIONS + 1] = self.memory.new_tensor(totals)
        self.times, self.last_delta = list(contents.times), contents.last_delta

    def become(self, other: Self) -> None:
        memory = self.memory.copy_(other.memory) if self.memory.is_shared() else other.memory
        vars(self).update(vars(other), memory=memory)

    def exchange(self, freed: Tensor, ids: Tensor, rows: Tensor, tick: Tick | None) -> Tensor:
        header, is_new, self.victims = self.memory.data_ptr(), rows < 0, None
        new_ids = ids[is_new]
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

    def _part(self, start: int) -> Tensor:
        return self.memory[self._layout[start] : self._layout[start + 1]]
