"""The map from ids to rows. The index is apart from the rows, so every row can be used."""

import torch
from torch import Tensor

from lowprec.kernels import host
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table
from lowprec.zch.rowset import RowSet

MAX_CAPACITY = 2**31 - 1  # a slot has 32 bits for a row, and 32 with which to find its home

_FIND_COST = 16  # finding an id takes about as long as rounding this many elements


class IdMap:
    """Ids and rows are flat, contiguous int64 CPU tensors. Every int64 is a valid id."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.ids = empty_table([capacity], torch.int64, "cpu").zero_()
        self.occupied = RowSet(capacity)
        self._slots = empty_table([capacity + capacity // 2 + 1], torch.int64, "cpu").zero_()
        self._first_free = 0  # no free row is lower

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.occupied.words.nbytes + self._slots.nbytes

    def find(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or -1."""
        rows = torch.empty_like(ids)
        host.idmap.find(ids.numel(), rows, ids, self._slots, self._slots.numel(), self.ids, cost=_FIND_COST)
        return rows

    def free_rows(self, most: int) -> Tensor:
        """Return the lowest free rows. That order needs no record, so a restored map agrees on it."""
        count = min(most, self.capacity - self.size)
        rows = self.ids.new_empty(count)
        if count:
            host.bitmap.first_absent(1, rows, count, self.occupied.words, self._first_free)
            self._first_free = int(rows[0])
        return rows

    def insert(self, ids: Tensor, rows: Tensor) -> None:
        """Put ids that are absent into rows that are free. A repeated id leaves the map unusable."""
        repeated = self.ids.new_zeros(1)
        host.idmap.insert(ids.numel(), ids, rows, self._slots, self._slots.numel(), self.ids, repeated)
        if place := repeated.item():
            raise ValueError(f"id {ids[int(place) - 1]} appears more than once")
        self.occupied.add(rows)
        self.size += ids.numel()

    def remove(self, rows: Tensor) -> None:
        """Free rows that are occupied and distinct."""
        if rows.numel():
            host.idmap.remove(rows.numel(), rows, self._slots, self._slots.numel(), self.ids)
            self.occupied.discard(rows)
            self.size -= rows.numel()
            self._first_free = min(self._first_free, int(rows.min()))


def distinct(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct ids in order of first appearance, and each id's place among them."""
    count = ids.numel()
    groups, firsts, size = torch.empty_like(ids), torch.empty_like(ids), ids.new_zeros(1)
    host.idmap.distinct(count, groups, firsts, size, ids, ids.new_zeros(2 * count), 2 * count)
    return firsts[: int(size)], groups


def hashed(ids: Tensor, key: int) -> Tensor:
    """Return 63 well-mixed bits for each id, the same on any device."""
    if backend_of(ids.device) != "cpu":
        return host.idmap_for(ids.device).hash_ids(ids, key).bitwise_and_(2**63 - 1)
    hashes = torch.empty_like(ids)
    host.idmap.hash_ids(ids.numel(), hashes, ids, key, cost=1)
    return hashes.bitwise_and_(2**63 - 1)
