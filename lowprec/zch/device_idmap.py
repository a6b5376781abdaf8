"""The map from ids to rows, on a device. It has the CPU's rows for the same ids."""

import torch
from torch import Tensor

from lowprec.kernels.host import idmap_for
from lowprec.kernels.memory import CHUNK_ELEMENTS
from lowprec.kernels.reference.idmap import LEAVING, Candidates, Index
from lowprec.zch.idmap import IdMap
from lowprec.zch.rowset import RowMask


class DeviceIdMap:
    """Ids and rows are flat, contiguous int64 tensors, in which a row of -1 is none.

    Counts are tensors on the device, and only ``size`` brings one to the host.
    """

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.occupied = RowMask(capacity, device)
        self.count = torch.zeros((), dtype=torch.int64, device=device)
        self._index = Index(
            heads=self.count.new_full((capacity + capacity // 2 + 1,), -1, dtype=torch.int32),
            links=self.count.new_full((capacity,), -1, dtype=torch.int32),
            ids=self.count.new_zeros(capacity),
            flags=self.occupied.flags,
        )

    @property
    def device(self) -> torch.device:
        return self.count.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self._index)

    @property
    def size(self) -> int:
        return int(self.count)

    @property
    def ids(self) -> Tensor:
        """A copy of each row's id, with zero for a free row."""
        return self._index.ids * self.occupied.mask()

    def copy_from(self, source: IdMap) -> None:
        """Give an empty map the contents of one on the CPU."""
        for rows in source.occupied.rows().split(CHUNK_ELEMENTS):
            self.insert(source.ids[rows].to(self.device), rows.to(self.device))

    def find(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or -1, on the device of ``ids``."""
        return idmap_for(self.device).find(self._index, ids.to(self.device)).to(ids.device)

    def rows_for(self, is_new: Tensor, candidates: Candidates | None = None) -> Tensor:
        """Return a row where ``is_new``, while they last: the lowest free ones, then the lowest scoring."""
        kernels = idmap_for(self.device)
        rows = kernels.lowest(self._index, self.count, is_new.sum(), len(is_new), candidates)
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
        return self._release(is_occupied.sum())

    def remove_all(self, candidates: Candidates) -> Tensor:
        """Free every candidate, and return how many."""
        return self._release(idmap_for(self.device).expire_(self._index, candidates))

    def _release(self, count: Tensor) -> Tensor:
        idmap_for(self.device).release_(self._index, count)
        self.count -= count
        return count


def repeats(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the place at which each id first appears, and how often it appears."""
    ordered, places = ids.sort(stable=True)
    starts = torch.searchsorted(ordered, ids)
    return places[starts], torch.searchsorted(ordered, ids, right=True) - starts
