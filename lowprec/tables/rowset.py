"""A set of a table's rows, on any device."""

import torch
from torch import Tensor

from lowprec.kernels.devices import backend_of

_MOST_PARTS = 16
_LISTED_SHARE = 8  # a longer list than this share of the table takes more memory than a byte for each row


class RowSet:
    """Most sets are cleared before anyone reads them, so rows wait in the tensors that they came in.

    A row may be listed twice, and -1 is no row. Nothing here waits for a device.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.parts: list[Tensor] = []  # set this to [] to clear the set

    def add(self, rows: Tensor) -> None:
        """Add int64 rows. The tensor must never change."""
        self.parts = parts = [*self.parts, rows]
        if len(parts) > _MOST_PARTS:
            self._merge()

    def rows(self, device: torch.device) -> Tensor:
        """Return the members of a set that has some parts."""
        parts = [part.to(device) for part in self.parts]
        if parts[0].dtype == torch.bool:
            parts[0] = torch.arange(self.capacity, device=device).where(parts[0][:-1], -1)
        return torch.cat(parts)

    @torch.inference_mode(False)
    def _merge(self) -> None:
        device = self.parts[-1].device
        first, *others = (part.to(device) for part in self.parts)
        if first.dtype == torch.bool:  # a mask, with a spare entry at which -1 lands
            self.parts = [first.index_fill_(0, torch.cat(others), True)]
            return
        listed = torch.cat([first, *others])
        if len(listed) > self.capacity // _LISTED_SHARE:
            listed = _as_mask(listed, self.capacity)
        elif backend_of(device) == "cpu" and len(listed) and len(listed) > (end := int(listed.max()) + 1):
            # Drop repeats, or a huge table that never steps, such as a serving copy, would list ever more.
            listed = _as_mask(listed, end)[:-1].nonzero().view(-1)
        self.parts = [listed]


def is_among(rows: Tensor, others: Tensor) -> Tensor:
    """Return which of ``rows`` are rows of ``others``. Unlike ``torch.isin``, this never waits."""
    ordered, rows = others.sort().values, rows.contiguous()
    return (torch.searchsorted(ordered, rows) < torch.searchsorted(ordered, rows, right=True)) & (rows >= 0)


def _as_mask(rows: Tensor, end: int) -> Tensor:
    return rows.new_zeros(end + 1, dtype=torch.bool).index_fill_(0, rows, True)
