"""Finding the rows with the lowest scores, exactly, without a scan of the table at every step.

One scan puts about a sixteenth of the rows, all those under some ceiling, in a heap. Scores only
rise, so the heap holds the true lowest rows until it runs out. The scan's cost is thus shared by
a number of evictions that grows with the table. Victims do not depend on the ceiling, so the
heap is only a cache and is never saved.
"""

import math

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import host
from lowprec.kernels.memory import empty_table
from lowprec.kernels.tasks import Task
from lowprec.zch.eviction import Tick
from lowprec.zch.rowset import RowSet

_SHARE = 16
_LARGEST_KEPT = 5  # a heap of more than a fifth of the rows would take a row past 40 bytes
_SAMPLE = 4096
_SCORE_COST, _HEAP_COST = 8, 128  # for a row, in the time that rounding an element takes


class Ranking:
    """The score of every row. A free row scores infinity; ties go to the lower row."""

    def __init__(self, capacity: int) -> None:
        self.scores = empty_table([capacity], torch.float64, "cpu").fill_(math.inf)
        self._heap: tuple[Tensor, Tensor, Tensor] | None = None
        self._ceiling = (math.inf, 0)

    @property
    def nbytes(self) -> int:
        return self.scores.nbytes + sum(part.nbytes for part in self._heap or ())

    def take(self, wanted: int, limit: float, held: RowSet, in_use: RowSet) -> Task[Tensor]:
        """Return the lowest ``wanted`` rows that score below ``limit`` and are in neither set.

        The caller must then pass them to ``update``, or call ``forget_order``.
        """
        yield from held.settle()
        yield from in_use.settle()
        capacity = self.scores.numel()
        size = capacity // _SHARE + 1
        while True:
            if self._heap is None:
                self._heap = yield from self._scan(size)
                size *= 4
            members, counts = self._heap[1:]
            most = min(wanted, int(counts[0]) + 1)
            victims = members.new_empty(most)
            inputs = *self._ceiling, victims, most, limit, held.words, in_use.words
            yield host.ranking.take.job(1, *self._heap, self.scores, *inputs, work=_HEAP_COST * most)
            _, taken, ran_out = counts.tolist()
            if not ran_out or self._ceiling[0] >= limit:
                if members.numel() > capacity // _LARGEST_KEPT:
                    self._heap = None  # only a huge batch needs one this large, and pays for its own scan
                return victims[:taken]
            self._heap = None

    def update(self, tick: Tick, used: Tensor, added: Tensor, freed: Tensor) -> Task[None]:
        """Score the rows that a lookup used, some of which it added, some in place of those it freed."""
        if tick.rescale != 1:
            self.scores *= tick.rescale
            self._heap = None
        count, num_used = added.numel(), used.numel()
        rows = freed, freed.numel(), added, count, used, num_used
        yield host.ranking.score.job(
            1, self.scores, *rows, tick.value, tick.adds, work=_SCORE_COST * num_used
        )
        if self._heap is not None and count:
            if int(self._heap[2][0]) + count > self._heap[0].numel():
                self._heap = None
            else:
                yield host.ranking.offer.job(count, *self._heap, self.scores, added, *self._ceiling)

    def forget_order(self) -> None:
        """Drop the heap, after a change that it was not told of."""
        self._heap = None

    def _scan(self, size: int) -> Task[tuple[Tensor, Tensor, Tensor]]:
        scores = self.scores.numpy()
        stride = len(scores) // _SAMPLE | 1
        sample = scores[::stride]
        rank = size // stride
        row = int(np.argsort(sample, kind="stable")[rank]) * stride if rank < len(sample) else 0
        score = float(scores[row]) if rank < len(sample) else math.inf
        chosen = scores < score
        if score < math.inf:
            chosen[: row + 1] |= scores[: row + 1] == score
        self._ceiling = (score, row)
        rows = torch.from_numpy(np.flatnonzero(chosen))
        room = len(rows) + len(scores) // _SHARE + 1
        heap = self.scores.new_empty(room), rows.new_empty(room), rows.new_zeros(3)
        count = len(rows)
        yield host.ranking.offer.job(
            count, *heap, self.scores, rows, *self._ceiling, work=_SCORE_COST * count
        )
        return heap
