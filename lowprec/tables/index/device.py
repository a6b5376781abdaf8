"""The id index on a device. It takes the CPU's decisions, and takes them without the host.

A lookup does the same work whatever its ids are: lists have an entry for each id, with -1 where
there is no row, and counts and clocks stay in tensors.

``device_batch`` spells a lookup out in plain torch, and ``gpu_batch`` does the same with Triton.
"""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.devices import check_not_captured, is_captured
from lowprec.kernels.idmaps import hashed
from lowprec.kernels.memory import CHUNK_ELEMENTS
from lowprec.kernels.reference import idmap as reference
from lowprec.kernels.reference.idmap import Candidates
from lowprec.kernels.rules import MOST_COUNTED, SKETCH_HASHES
from lowprec.kernels.scoring import powers
from lowprec.kernels.streams import Purpose, derive
from lowprec.tables.index.device_group import DeviceGroup
from lowprec.tables.index.device_map import IdMap
from lowprec.tables.index.interface import FollowsDeltas, IndexContents, Policies
from lowprec.tables.policies.adaptive import LADDER, set_back_
from lowprec.tables.policies.admission import MinCount, counters_of, sketch_size
from lowprec.tables.policies.eviction import LFU, TTL, Adaptive, Tick, clocks_of


class DeviceIndex(FollowsDeltas):
    """See ``IdIndex``."""

    group: Any = DeviceGroup
    has_unused_rows = False

    def __init__(self, capacity: int, policies: Policies, device: torch.device, _: int = 0) -> None:
        check_not_captured(device, "the first use of a ZCH table", "empty it")
        self.extent = capacity  # a device's memory is all taken at once
        self.capacity, self.policies = capacity, policies
        self.map, self.is_used, self._has_ids = IdMap(capacity, device), False, False
        new_zeros, (_, evicts, counts) = self.map.count.new_zeros, policies
        self.totals = new_zeros(6)  # the counters, and then the ids that found no room
        # A spare score at the end is where a row of -1 lands. That of a free row means nothing.
        self._scores = new_zeros(0 if evicts is None else capacity + 1, dtype=torch.float64)
        size = sketch_size(counts, capacity) if isinstance(counts, MinCount) else 0
        self._sketch = new_zeros(size + -size % 4, dtype=torch.uint8)[:size]  # a GPU raises it by words
        self.counters_in_use = new_zeros(())
        self.clocks = self._scores.new_tensor(clocks_of(evicts))
        constants = LADDER if isinstance(evicts, Adaptive) else powers() if isinstance(evicts, LFU) else []
        self.constants = self._scores.new_tensor(constants)

        # The rest is for a GPU's kernels, and `kernels.cuda.ranking` describes it.
        self.shortlist: Any = None
        self.bounds = new_zeros(4)  # whatever frees a row or lowers a score outside a lookup zeroes them
        self.kept = None if evicts is None else new_zeros(capacity, dtype=torch.uint8)
        self.spill = new_zeros(capacity, dtype=torch.int32) if isinstance(evicts, TTL) else None

    @property
    def device(self) -> torch.device:
        return self.map.device

    @property
    def nbytes(self) -> int:
        parts = self.map, self._scores, self._sketch, self.kept, self.spill  # the shortlist is scratch space
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def times(self) -> list[float]:
        return self.clocks.tolist()

    @times.setter
    def times(self, times: list[float]) -> None:
        self.clocks.copy_(torch.tensor(times, dtype=torch.float64, device="cpu"))

    @property
    def size(self) -> int:
        return int(self.map.count)

    @property
    def counters(self) -> list[int]:
        return self.totals[:-1].tolist()

    @property
    def sketch_in_use(self) -> int:
        return int(self.counters_in_use)

    @property
    def has_turned_away(self) -> bool:
        return not is_captured(self.device) and bool(self.totals[-1])  # it will be asked again

    @property
    def is_untouched(self) -> bool:
        return not (self._has_ids or self.is_used or any(self._last_delta[0]))

    @property
    def scores(self) -> Tensor:
        return self._scores[:-1]

    @property
    def sketch(self) -> Tensor | None:
        return self._sketch if len(self._sketch) else None

    def tallies(self) -> list[Tensor]:
        """Return views that join into the size, the counters, ``sketch_in_use`` and the times' bits."""
        return [
            self.map.count[None],
            self.totals[:-1],
            self.counters_in_use[None],
            self.clocks.view(torch.int64),
        ]

    def clear_counters(self, places: Tensor) -> None:
        self.counters_in_use.copy_(self._sketch.index_fill_(0, places, 0).count_nonzero())

    def occupied(self) -> Tensor:
        return self.map.occupied()

    def ids_of(self, rows: Tensor | slice) -> Tensor:
        return self.map.ids[rows]

    def occupied_bits(self) -> Tensor:
        flags = F.pad(self.occupied().byte(), (0, -self.capacity % 64)).view(-1, 8)
        places = torch.arange(8, dtype=torch.uint8, device=self.device)
        return (flags << places).sum(1, dtype=torch.uint8).view(torch.int64)

    def nth_ids(self, places: Tensor) -> Tensor:
        counts = self.occupied().cumsum(0, dtype=torch.int32)
        return self.ids_of(torch.searchsorted(counts, places.to(counts), right=True))

    def contents(self) -> IndexContents:
        occupied = self.occupied()
        scores = self._scores[:-1].masked_fill(~occupied, math.inf).cpu() if len(self._scores) else None
        sketch = self._sketch.to("cpu", copy=True) if len(self._sketch) else None
        rest = self.times, sketch, self.sketch_in_use, self.counters, self.last_delta
        return IndexContents((self.map.ids * occupied).cpu(), occupied.cpu(), scores, *rest)

    def load(self, contents: IndexContents) -> None:
        self.bounds.zero_()
        for rows in contents.occupied.nonzero().view(-1).split(CHUNK_ELEMENTS):
            self.map.insert(contents.ids[rows].to(self.device), rows.to(self.device))
        if contents.scores is not None:
            self._scores[:-1] = contents.scores
        if contents.sketch is not None:
            self._sketch.copy_(contents.sketch)
        self.counters_in_use.fill_(contents.sketch_in_use)
        self.totals = self.totals.new_tensor([*contents.counters, 0])
        self.is_used, self._has_ids = contents.counters[0] > 0, bool(contents.occupied.any())
        self.times, self.last_delta = list(contents.times), contents.last_delta

    def reserve(self, rows: int) -> None:
        """It has room for every row already."""

    def take_over(self, other: Self) -> None:
        vars(self).update(vars(other))

    def exchange(self, freed: Tensor, ids: Tensor, rows: Tensor, tick: Tick | None) -> Tensor:
        self.bounds.zero_()
        self.map.remove(freed)
        added = self.map.rows_for(rows < 0)
        self.map.insert(ids, added)
        rows, self._has_ids = rows.maximum(added), self.size > 0
        if tick is not None:
            self.score(tick, rows, added)
        return rows

    def share_memory_(self) -> None:
        """Nothing to do: other processes reach a device's memory where it is."""

    def admit(self, ids: Tensor, sightings: Tensor, is_unknown: Tensor) -> Tensor:
        """Return which of the ids that ``is_unknown`` marks may have a row. It marks no id twice."""
        seed, _, policy = self.policies
        if policy is None:
            return is_unknown
        if not isinstance(policy, MinCount):
            draws = (hashed(ids, derive(seed, Purpose.ADMISSION, self.counters[0])) >> 10).double() * 2.0**-53
            return is_unknown & (draws >= torch.pow(1.0 - policy.p, sightings.double()))
        places = counters_of(ids, seed, len(self._sketch))
        before = self._sketch[places]
        totals = (before.amin(0) + sightings).clamp(max=MOST_COUNTED) * is_unknown
        # Raising each counter only as far as the new total keeps shared counters low.
        self._sketch.scatter_reduce_(0, places.view(-1), totals.byte().repeat(SKETCH_HASHES), "amax")
        self.counters_in_use += ((before == 0) & is_unknown).sum()
        is_crowded = (4 * self.counters_in_use > len(self._sketch)) & is_unknown.any()
        reference.fade_(self._sketch, self.counters_in_use, is_crowded)
        return totals >= policy.n

    def candidates(self, tick: Tick, used: Tensor, pinned: Tensor | None) -> Candidates:
        """Return the rows that a lookup may evict."""
        is_kept = torch.zeros_like(self._scores, dtype=torch.uint8).index_fill_(0, used, 1)
        if pinned is not None:
            is_kept.index_fill_(0, pinned, 1)
        limit = self._scores.new_full((), math.inf if tick.expiry is None else tick.expiry)
        return Candidates(self._scores, limit, is_kept, is_kept)

    def rows_won(
        self, sightings: Tensor, clock: float, candidates: Candidates | None, withheld: int
    ) -> Tensor:
        """Return a row for each id that has sightings and outscores its victim. Those with most go first."""
        sightings, order = sightings.clamp(max=MOST_COUNTED).sort(descending=True, stable=True)
        rows = self.map.rows_for(sightings > 0, candidates, withheld)
        is_declined = self.map.is_taken(rows) & (self._scores[rows] >= self.constants[sightings] + clock)
        return torch.empty_like(rows).index_copy_(0, order, rows.masked_fill_(is_declined, -1))

    def rebase(self, tick: Tick) -> None:
        """Bring all the scores down, in the rare lookup after which they would grow too large."""
        if tick.rescale != 1:
            self._scores.mul_(tick.rescale)
        if tick.set_back:
            set_back_(self._scores, tick.set_back)
        self.bounds.zero_()

    def score(self, tick: Tick, used: Tensor, added: Tensor) -> None:
        """Score the rows that a lookup used, some of which it added."""
        self.rebase(tick)
        self._scores.index_fill_(0, added, 0.0 if tick.adds else tick.value)
        if tick.ladder is not None:
            before = self._scores[used]
            uses = before.long() & MOST_COUNTED
            uses += (before != self.constants[uses] + tick.ladder) & (uses < MOST_COUNTED)
            self._scores[used] = self.constants[uses] + tick.ladder
        elif tick.adds:
            reference.add_(self._scores, used, tick.value)
        else:
            self._scores[used] = self._scores[used].clamp_(min=tick.value)
