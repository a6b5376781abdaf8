"""A set of a table's rows: a bit for each on the CPU, and a byte on a device."""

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

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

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
        words = self.words.cpu().numpy()  # unpickling with a map_location may have moved them
        bits = np.unpackbits(words.view(np.uint8), count=self.capacity, bitorder="little")
        return torch.from_numpy(bits.view(np.bool_))

    def rows(self) -> Tensor:
        """Return the members in ascending order."""
        return self.mask().nonzero().view(-1)


class RowMask:
    """A ``RowSet`` on a device. A row of -1 lands on a spare byte at the end."""

    @torch.inference_mode(False)  # it may be trained with later
    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.flags = torch.zeros(capacity + 1, dtype=torch.uint8, device=device)
        self.maybe_any = False

    @property
    def nbytes(self) -> int:
        return self.flags.nbytes

    def add(self, rows: Tensor) -> None:
        self.flags.index_fill_(0, rows, 1)
        self.maybe_any = True

    def clear(self) -> None:
        if self.maybe_any:
            self.flags.zero_()
        self.maybe_any = False

    def mask(self) -> Tensor:
        """Return a bool for each row of the table."""
        return self.flags[:-1].bool()

    def rows(self) -> Tensor:
        """Return the members in ascending order. This waits for the device."""
        return self.flags[:-1].nonzero().view(-1)


def is_among(rows: Tensor, others: Tensor) -> Tensor:
    """Return which of ``rows`` are rows of ``others``. Unlike ``torch.isin``, this never waits."""
    ordered = others.sort().values
    return (torch.searchsorted(ordered, rows) < torch.searchsorted(ordered, rows, right=True)) & (rows >= 0)


def row_set(
    capacity: int, home: torch.device | None, like: RowSet | RowMask | None = None
) -> RowSet | RowMask:
    """Return the kind of set for a directory at ``home``, empty or with the members of ``like``."""
    rows = RowSet(capacity) if home is None else RowMask(capacity, home)
    if like is not None and like.maybe_any:
        rows.add(like.rows().to(home or "cpu"))
    return rows
