"""A set of a table's rows: a bit for each on the CPU, and a byte on a device."""

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels import host
from lowprec.kernels.tasks import Task, finish

_MOST_WAITING = 8


class RowSet:
    """Rows are contiguous int64 CPU tensors below the capacity. Negative ones are passed over.

    Most sets are cleared before anyone reads them, so added rows wait outside ``words`` until then.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.words = torch.zeros(-(-capacity // 64), dtype=torch.int64, device="cpu")
        self._waiting: list[Tensor] = []
        self._has_bits = False

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    @property
    def maybe_any(self) -> bool:
        return self._has_bits or bool(self._waiting)

    def add(self, rows: Tensor) -> None:
        """Add rows. The tensor must not change until the set is next read or cleared."""
        self._waiting.append(rows)
        if len(self._waiting) > _MOST_WAITING:
            finish(self.settle())

    def settle(self) -> Task[None]:
        """Bring ``words`` up to date."""
        waiting = self._waiting
        while waiting:
            self._has_bits, count = True, waiting[0].numel()
            yield host.bitmap.add.job(count, self.words, waiting[0], work=count)
            del waiting[0]  # only now, so that an interrupt loses none

    def clear(self) -> None:
        if self._has_bits:
            self.words.numpy().fill(0)
        self._has_bits, self._waiting = False, []

    def contains(self, rows: Tensor) -> Tensor:
        finish(self.settle())
        return (self.words[rows >> 6] >> (rows & 63) & 1).bool() & (rows >= 0)

    def mask(self) -> Tensor:
        """Return a bool for each row of the table."""
        finish(self.settle())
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
