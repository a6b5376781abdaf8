"""The map from ids to rows. The index is apart from the rows, so every row can be used."""

import torch
from torch import Tensor

from lowprec.kernels import host
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table
from lowprec.kernels.tasks import Task, finish
from lowprec.zch.rowset import RowSet

MAX_CAPACITY = 2**31 - 1  # a slot has 32 bits for a row, and 32 with which to find its home

_FIND_COST = 16  # finding an id takes about as long as rounding this many elements
_CHANGE_COST = 64  # and inserting or removing one, this many


class IdMap:
    """Ids and rows are flat, contiguous int64 CPU tensors. Every int64 is a valid id."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self.ids = empty_table([capacity], torch.int64, "cpu").zero_()
        self.occupied = RowSet(capacity)  # the kernel writes its words, so it is only read from here
        self._slots = empty_table([capacity + capacity // 2 + 1], torch.int64, "cpu").zero_()
        self._first_free = 0  # no free row is lower

    @property
    def nbytes(self) -> int:
        return self.ids.nbytes + self.occupied.nbytes + self._slots.nbytes

    def find(self, ids: Tensor) -> Tensor:
        """Return the row of each id, or -1."""
        return finish(self.finding(ids))

    def finding(self, ids: Tensor) -> Task[Tensor]:
        """``find``, as a task."""
        rows, slots = torch.empty_like(ids), self._slots
        yield host.idmap.find.job(ids.numel(), rows, ids, slots, slots.numel(), self.ids, cost=_FIND_COST)
        return rows

    def exchange(self, ids: Tensor, victims: Tensor, rows: Tensor | None = None) -> Task[Tensor]:
        """Free the distinct, occupied rows ``victims``, insert absent ids, and return their rows.

        Unless ``rows`` names free ones, ids get the lowest free rows and then the victims', in order. That
        needs no record, so a restored map agrees on it. A repeated id leaves the map unusable.
        """
        count, dropped, result = ids.numel(), victims.numel(), self.ids.new_zeros(2)
        num_free = min(count, self.capacity - self.size)
        assert count <= num_free + dropped and not (dropped and rows is not None)
        given, first_free = (torch.empty_like(ids), self._first_free) if rows is None else (rows, -1)
        index = self._slots, self._slots.numel(), self.ids, self.occupied.words
        change = ids, given, count, num_free, first_free, victims, dropped
        yield host.idmap.exchange.job(1, result, *index, *change, work=_CHANGE_COST * (count + dropped))
        place, self._first_free = result.tolist()
        if place:
            raise ValueError(f"id {ids[place - 1]} appears more than once")
        self.size += count - dropped
        return given

    def recount(self) -> None:
        """Catch up with an ``exchange`` that was interrupted, before or after its kernel."""
        self.size = int.from_bytes(self.occupied.words.numpy().tobytes()).bit_count()
        self._first_free = 0


def distinct(ids: Tensor) -> Task[tuple[Tensor, Tensor]]:
    """Return the distinct ids in order of first appearance, and each id's place among them."""
    count = ids.numel()
    groups, firsts, size = torch.empty_like(ids), torch.empty_like(ids), ids.new_zeros(1)
    seen = ids.new_zeros(2 * count)
    yield host.idmap.distinct.job(count, groups, firsts, size, ids, seen, 2 * count, work=_FIND_COST * count)
    return firsts[: int(size.item())], groups


def hashed(ids: Tensor, key: int) -> Tensor:
    """Return 63 well-mixed bits for each id, the same on any device."""
    if backend_of(ids.device) != "cpu":
        return host.idmap_for(ids.device).hash_ids(ids, key).bitwise_and_(2**63 - 1)
    hashes = torch.empty_like(ids)
    host.idmap.hash_ids(ids.numel(), hashes, ids, key, cost=1)
    return hashes.bitwise_and_(2**63 - 1)
