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
from lowprec.zch.eviction import Tick
from lowprec.zch.rowset import RowSet

_SHARE = 16
_LARGEST_KEPT = 5  # a heap of more than a fifth of the rows would take a row past 40 bytes
_SAMPLE = 4096


class Ranking:
    """The score of every row. A free row scores infinity; ties go to the lower row."""

    def __init__(self, capacity: int) -> None:
        self.scores = empty_table([capacity], torch.float64, "cpu").fill_(math.inf)
        self._heap: tuple[Tensor, Tensor, Tensor] | None = None
        self._ceiling = (math.inf, 0)

    @property
    def nbytes(self) -> int:
        return self.scores.nbytes + sum(part.nbytes for part in self._heap or ())

    def take(self, wanted: int, limit: float, held: RowSet, in_use: RowSet) -> Tensor:
        """Return the lowest ``wanted`` rows that score below ``limit`` and are in neither set.

        The caller must then pass them to ``update``, or call ``forget_order``.
        """
        size = len(self.scores) // _SHARE + 1
        while True:
            if self._heap is None:
                self._heap = self._scan(size)
                size *= 4
            members, counts = self._heap[1:]
            most = min(wanted, int(counts[0]) + 1)
            victims = members.new_empty(most)
            host.ranking.take(
                1, *self._heap, self.scores, *self._ceiling, victims, most, limit, held.words, in_use.words
            )
            _, taken, ran_out = counts.tolist()
            if not ran_out or self._ceiling[0] >= limit:
                if len(members) > len(self.scores) // _LARGEST_KEPT:
                    self._heap = None  # only a huge batch needs one this large, and pays for its own scan
                return victims[:taken]
            self._heap = None

    def update(self, tick: Tick, used: Tensor, added: Tensor, freed: Tensor) -> None:
        """Score the rows that a lookup used, some of which it added, some in place of those it freed."""
        if tick.rescale != 1:
            self.scores *= tick.rescale
            self._heap = None
        if freed.numel():
            self.scores.index_fill_(0, freed, math.inf)
        if added.numel():
            self.scores.index_fill_(0, added, 0.0 if tick.adds else -math.inf)
        host.ranking.touch(used.numel(), self.scores, used, tick.value, tick.adds)
        if self._heap is not None and added.numel():
            if int(self._heap[2][0]) + added.numel() > len(self._heap[0]):
                self._heap = None
            else:
                host.ranking.offer(added.numel(), *self._heap, self.scores, added, *self._ceiling)

    def forget_order(self) -> None:
        """Drop the heap, after a change that it was not told of."""
        self._heap = None

    def _scan(self, size: int) -> tuple[Tensor, Tensor, Tensor]:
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
        host.ranking.offer(len(rows), *heap, self.scores, rows, *self._ceiling)
        return heap
