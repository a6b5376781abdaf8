"""The map from ids to rows, on a device. It has the CPU's rows for the same ids."""

import torch
from torch import Tensor

from lowprec.kernels.idmaps import idmap_for
from lowprec.kernels.reference.idmap import LEAVING, Candidates, Index


class IdMap:
    """Ids and rows are flat, contiguous int64 tensors, in which a row of -1 is none.

    Counts are tensors on the device, and nothing here brings one to the host.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self._index = Index(
            heads=self.count.new_full((capacity + capacity // 2 + 1,), -1, dtype=torch.int32),
            links=self.count.new_full((capacity,), -1, dtype=torch.int32),
            ids=self.count.new_zeros(capacity),
            flags=self.count.new_zeros(capacity + 1, dtype=torch.uint8),
        )

    @property
    def device(self) -> torch.device:
        return self.count.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._index)

    @property
    def ids(self) -> Tensor:
        """Each row's id, in place. That of a free row means nothing."""
        return self._index.ids

    def occupied(self) -> Tensor:
        """Return whether each row has an id."""
        return self._index.flags[:-1].bool()

    def is_taken(self, rows: Tensor) -> Tensor:
        """Return whether each of ``rows`` has an id."""
        return self._index.flags[rows].bool()

    def find(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or -1."""
        return idmap_for(self.device).find(self._index, ids)

    def rows_for(self, is_new: Tensor, candidates: Candidates | None = None, withheld: int = 0) -> Tensor:
        """Return a row where ``is_new``, while they last: the lowest free ones, then the lowest scoring."""
        kernels, index, end = idmap_for(self.device), self._index, len(self._index.ids) - withheld
        if not end:
            return torch.full_like(is_new, -1, dtype=torch.int64)
        if withheld:  # the kernels see a table without its last rows
            index = index._replace(ids=index.ids[:end], flags=index.flags[: end + 1])
            candidates = candidates and Candidates(*(v[: end + 1] if v.dim() else v for v in candidates))
        rows = kernels.lowest(index, self.count, is_new.sum(), len(is_new), candidates)
        return rows[is_new.cumsum(0) - 1].masked_fill_(~is_new, -1)

    def insert(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Put distinct ids that are absent into rows that are free, and return how many."""
        idmap_for(self.device).insert_(self._index, ids, rows)
        inserted = (rows >= 0).sum()
        self.count += inserted
        return inserted

    def remove(self, rows: Tensor) -> Tensor:
        """Free those of the distinct ``rows`` that are occupied, and return how many."""
        is_occupied = self._index.flags[rows]
        self._index.flags[rows] = is_occupied * LEAVING
        count = is_occupied.sum()
        idmap_for(self.device).release_(self._index, count)
        self.count -= count
        return count

    def all_of(self, candidates: Candidates) -> Tensor:
        """Return a list with an entry for each row: the row if it is a candidate, and otherwise -1."""
        marked = self._index._replace(flags=self._index.flags.clone())
        idmap_for(self.device).expire_(marked, candidates)
        return torch.arange(self.capacity, device=self.device).where(marked.flags[:-1] == LEAVING, -1)


def repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the place at which each id first appears, and how often it appears."""
    ordered, places = ids.sort(stable=True)
    starts = torch.searchsorted(ordered, ids)
    return places[starts], torch.searchsorted(ordered, ids, right=True) - starts
