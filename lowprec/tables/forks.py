"""Keeping a forked child right about a table in files.

The child sees the parent's rows as they change, but has the index as it was at the fork. So the parent marks
the rows that it gives to other ids, and the child drops their old ids before it reads.
"""

import mmap
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Handovers:
    """The parent's side. A log has, for each row, the number of the last handover that it was in."""

    def __init__(self) -> None:
        self.logs: list[
            np.ndarray
        ] = []  # each ends with the latest number; earlier children have shorter ones
        self.count = self.watched = 0  # no child knows of a row from `watched` on

    def before_fork(self, extent: int) -> None:
        self.watched = max(self.watched, extent)
        if not self.logs or len(self.logs[-1]) <= extent:
            self.logs.append(np.frombuffer(mmap.mmap(-1, 8 * (2 * extent + 1)), np.int64))

    def note(self, rows: Tensor | None) -> None:
        """Say that ``rows``, or all, are about to change hands. The table's version must move after this."""
        own = None if rows is None else rows.numpy()[rows.numpy() < self.watched]
        if own is None or len(own):
            self.count += 1
            for log in self.logs:
                log[slice(self.watched) if own is None else own[own < len(log) - 1]] = self.count
                log[-1] = self.count


class ChildsWords:
    """Stands for a guard's shared words in a child. Whoever reads one has the index brought up to date."""

    def __init__(self, table: Any, handovers: Handovers) -> None:
        self._table, self._words = weakref.ref(table), table.guard.words
        self._log, self._seen = handovers.logs[-1], handovers.count

    def __getitem__(self, place: int) -> int:
        word = self._words[place]
        if self._log[-1] > self._seen and (table := self._table()) is not None:
            with table.guard.lock:
                latest, index = int(self._log[-1]), table.index
                is_lost = torch.from_numpy(self._log[: index.extent] > self._seen) & index.occupied()
                rows = is_lost.nonzero().view(-1)
                index.exchange(rows, rows[:0], rows[:0], None)
                self._seen = latest
        return word

    def __setitem__(self, place: int, word: int) -> None:
        self._words[place] = word
