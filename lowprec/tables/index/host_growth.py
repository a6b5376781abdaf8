"""Building a CPU index's larger successor a little at each step, so that no step stops for all of it."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu import idmap

if TYPE_CHECKING:
    from lowprec.tables.index.host import HostIndex

_PIECE = 2**18  # rows, a multiple of the 64 in a word of bits


class Successor:
    """Its memory is first cleared, and then given the old index's rows in order.

    It is not told of changes to the rows that it has. ``finish`` finds those by comparing, which is quick.
    """

    def __init__(self, larger: "HostIndex", room: int, memory: Tensor) -> None:
        """``larger`` is a shallow copy of the old index."""
        self.index, self._num_cleared, self._num_copied = larger, 0, 0
        larger.take_memory(room, memory)

    @property
    def nbytes(self) -> int:
        """The memory that it has touched."""
        return 8 * self._num_cleared

    def advance(self, old: "HostIndex", share: float) -> None:
        """Have done that share of the work."""
        layout = self.index.layout
        end = int(min(2 * share, 1) * layout[at.HEAP_KEYS])
        if end > self._num_cleared:
            self.index.clear(self._num_cleared, end)
            self._num_cleared = end
        while self._num_copied + _PIECE <= (2 * share - 1) * old.room:
            self._catch_up(old, self._num_copied)
            self._num_copied += _PIECE

    def finish(self, old: "HostIndex") -> "HostIndex":
        """Return the larger index, with all that ``old`` now holds."""
        self.advance(old, 0.5)
        for first in range(0, old.room, _PIECE):
            self._catch_up(old, first)
        new, totals = self.index, slice(at.EXTENT, at.EVICTIONS + 1)
        new.scores[: len(old.scores)] = old.scores
        new.memory[totals], new.times = old.memory[totals], old.times
        return new

    def _catch_up(self, old: "HostIndex", first: int) -> None:
        end, address = min(first + _PIECE, old.room), self.index.memory.data_ptr()
        words = slice(first // 64, math.ceil(end / 64))
        ids, own_ids = (each.part(at.IDS).numpy()[first:end] for each in (old, self.index))
        bits, own_bits = (each.part(at.OCCUPIED).numpy()[words] for each in (old, self.index))
        if np.array_equal(bits, own_bits) and np.array_equal(ids, own_ids):
            return
        has, had = (
            np.unpackbits(x.view(np.uint8), count=end - first, bitorder="little") > 0
            for x in (bits, own_bits)
        )
        differs = (ids != own_ids) | (has != had)
        gone, come = np.flatnonzero(differs & had), np.flatnonzero(differs & has)
        idmap.erase(address, torch.from_numpy(gone + first))
        idmap.insert(address, torch.from_numpy(ids[come]), torch.from_numpy(come + first), 0.0)
