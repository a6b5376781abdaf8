"""A set of a table's rows, at one bit a row."""

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import host


class RowSet:
    """Rows are contiguous int64 CPU tensors below the capacity. Negative ones are passed over."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.words = torch.zeros(-(-capacity // 64), dtype=torch.int64, device="cpu")
        self.maybe_any = False

    def add(self, rows: Tensor) -> None:
        host.bitmap.assign(rows.numel(), self.words, rows, 1)
        self.maybe_any = True

    def discard(self, rows: Tensor) -> None:
        host.bitmap.assign(rows.numel(), self.words, rows, 0)

    def clear(self) -> None:
        if self.maybe_any:
            self.words.numpy().fill(0)
        self.maybe_any = False

    def contains(self, rows: Tensor) -> Tensor:
        return (self.words[rows >> 6] >> (rows & 63) & 1).bool() & (rows >= 0)

    def mask(self) -> Tensor:
        """Return a bool for each row of the table."""
        bits = np.unpackbits(self.words.numpy().view(np.uint8), count=self.capacity, bitorder="little")
        return torch.from_numpy(bits.view(np.bool_))

    def rows(self) -> Tensor:
        """Return the members in ascending order."""
        return self.mask().nonzero().view(-1)
