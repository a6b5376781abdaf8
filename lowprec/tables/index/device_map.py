"""The map from ids to rows, on a device. It has the CPU's rows for the same ids."""

import torch
from torch import Tensor

from lowprec.kernels.idmaps import idmap_for
from lowprec.kernels.reference import idmap as reference
from lowprec.kernels.reference.idmap import LEAVING, Candidates, Index


class IdMap:
    """Ids and rows are flat, contiguous int64 tensors, in which a row of -1 is none.

    Counts are tensors on the device. Choosing and freeing rows waits for it, so a lookup on a GPU has
    kernels of its own for that.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self.is_gone = torch.zeros_like(self.count)  # see `device_graphs`
        self.tensors = Index(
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
        return sum(part.nbytes for part in self.tensors)

    @property
    def ids(self) -> Tensor:
        """Each row's id, in place. That of a free row means nothing."""
        return self.tensors.ids

    def occupied(self) -> Tensor:
        """Return whether each row has an id."""
        return self.tensors.flags[:-1].bool()

    def is_taken(self, rows: Tensor) -> Tensor:
        """Return whether each of ``rows`` has an id."""
        return self.tensors.flags[rows].bool()

    def find(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or -1."""
        return idmap_for(self.device).find(self.tensors, ids)

    def rows_for(self, is_new: Tensor, candidates: Candidates | None = None, withheld: int = 0) -> Tensor:
        """Return a row where ``is_new``, while they last: the lowest free ones, then the lowest scoring."""
        index, end = self.tensors, len(self.tensors.ids) - withheld
        if not end:
            return torch.full_like(is_new, -1, dtype=torch.int64)
        if withheld:  # the kernels see a table without its last rows
            index = index._replace(ids=index.ids[:end], flags=index.flags[: end + 1])
            candidates = candidates and Candidates(*(v[: end + 1] if v.dim() else v for v in candidates))
        rows = reference.lowest(index, self.count, is_new.sum(), len(is_new), candidates)
        return rows[is_new.cumsum(0) - 1].masked_fill_(~is_new, -1)

    def insert(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Put distinct ids that are absent into rows that are free, and return how many."""
        idmap_for(self.device).insert_(self.tensors, ids, rows)
        inserted = (rows >= 0).sum()
        self.count += inserted
        return inserted

    def remove(self, rows: Tensor) -> Tensor:
        """Free those of the distinct ``rows`` that are occupied, and return how many."""
        is_occupied = self.tensors.flags[rows]
        self.tensors.flags[rows] = is_occupied * LEAVING
        count = is_occupied.sum()
        reference.release_(self.tensors, count)
        self.count -= count
        return count

    def all_of(self, candidates: Candidates) -> Tensor:
        """Return a list with an entry for each row: the row if it is a candidate, and otherwise -1."""
        marked = self.tensors._replace(flags=self.tensors.flags.clone())
        reference.expire_(marked, candidates)
        return torch.arange(self.capacity, device=self.device).where(marked.flags[:-1] == LEAVING, -1)


def repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the place at which each id first appears, and how often it appears."""
    ordered, places = ids.sort(stable=True)
    starts = torch.searchsorted(ordered, ids)
    return places[starts], torch.searchsorted(ordered, ids, right=True) - starts
