"""Finding the rows with the lowest scores, exactly, without a scan of the table at every step.

One scan puts about a sixteenth of the rows, all those under some ceiling, in a heap. Scores only
rise, so the heap holds the true lowest rows until it runs out. The scan's cost is thus shared by
a number of evictions that grows with the table. Victims do not depend on the ceiling, so the
heap is only a cache and is never saved.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels.cpu import launch, ranking
from lowprec.kernels.index_layout import heap_share

_SAMPLE = 4096


class Victims:
    """A heap for about ``size`` rows, with room for some more. Ties go to the lower row."""

    def __init__(self, header: int, scores: Tensor, size: int) -> None:
        self.header, self.scores, self.size, self.is_used = header, scores, size, False
        stride = len(scores) // _SAMPLE | 1
        sample, rank = scores.numpy()[::stride], size // stride
        self._row = int(np.argsort(sample, kind="stable")[rank]) * stride if rank < len(sample) else 0
        self.ceiling = float(sample[self._row // stride]) if rank < len(sample) else math.inf
        self.make_room(min(size, len(scores)))

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._parts)

    def make_room(self, count: int) -> None:
        """Empty the heap, and have it take ``count`` rows and a share more."""
        share = heap_share(len(self.scores))
        self.room, (self.state, state_at) = count + share, launch.results(ranking.STATE_WORDS)
        self.is_kept = count <= share  # only a huge batch needs a larger one, and pays for its own scan
        self._parts = self.scores.new_empty(self.room), self.scores.new_empty(self.room, dtype=torch.int32)
        self.words = state_at, *launch.addresses(self._parts), self.room, self.ceiling, self._row


def fill(heaps: Sequence[Victims]) -> None:
    """Scan the tables of new heaps."""
    empty = heaps
    while empty:
        ranking.scan([(len(heap.scores), 2, heap.header, *heap.words) for heap in empty])
        empty = [heap for heap in empty if heap.state[ranking.COUNT] > heap.room]  # the sample misled
        for heap in empty:
            heap.make_room(heap.state[ranking.COUNT])
    ranking.arrange([(1, 8 * heap.room, *heap.words) for heap in heaps])
