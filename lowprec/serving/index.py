"""Turning a frozen table's ids into rows. Ids are 1-D and int64, and the row after the last is no row."""

from typing import Final

import torch
from torch import Tensor, nn

from lowprec.distributed.owners import OWNER_KEY
from lowprec.serving import perfect_hash
from lowprec.serving.capture import guarded, is_captured


class RowNumbers(nn.Module):
    """For a table whose ids are its rows. ``padding`` is an id that bags leave out, or -1."""

    size: Final[int]
    padding: Final[int]

    def __init__(self, size: int, padding: int = -1) -> None:
        super().__init__()
        self.size, self.padding = size, padding

    def forward(self, ids: Tensor) -> Tensor:
        is_stray = ~self.contains(ids)
        if is_captured():
            ids = guarded(ids, is_stray.sum())
        elif bool(is_stray.any()):
            raise IndexError(f"index {int(ids[is_stray][0])} is out of range for a table of {self.size} rows")
        return ids if self.padding < 0 else ids.masked_fill(ids == self.padding, self.size)

    def find(self, ids: Tensor) -> Tensor:
        """Return the row that each id reads. Unlike ``forward``, this never raises and knows no padding."""
        return torch.where(self.contains(ids), ids, self.size)

    def contains(self, ids: Tensor) -> Tensor:
        return (ids >= 0) & (ids < self.size)

    def held(self) -> Tensor:
        """Return every id."""
        return torch.arange(self.size)


class HashIndex(nn.Module):
    """For a ZCH table. A minimal perfect hash gives each id its row, and ``ids`` tells strangers apart."""

    ids: Tensor  # one for each row, and a spare
    pilots: Tensor
    multiplier: Tensor
    must_hit: Final[bool]

    def __init__(self, ids: Tensor, must_hit: bool = False) -> None:
        super().__init__()
        self.must_hit = must_hit
        for name, tensor in perfect_hash.build(ids)._asdict().items():
            self.register_buffer(name, tensor)

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.find(ids)
        if self.must_hit:
            is_missed = rows == self.ids.size(0) - 1
            if is_captured():
                rows = guarded(rows, is_missed.sum())
            elif bool(is_missed.any()):
                raise KeyError(f"id {int(ids[is_missed][0])} is not in the table (on_miss='error')")
        return rows

    def find(self, ids: Tensor) -> Tensor:
        """Return the row that each id reads. Unlike ``forward``, this never raises."""
        slots = self.slots(ids)
        return torch.where(self.ids.index_select(0, slots) == ids, slots, self.ids.size(0) - 1)

    def slots(self, ids: Tensor) -> Tensor:
        """Return the one place in ``self.ids`` where each id can be."""
        return perfect_hash.slots(ids, self.multiplier, self.pilots, self.ids.size(0) - 1)

    def contains(self, ids: Tensor) -> Tensor:
        slots = self.slots(ids)
        return (self.ids.index_select(0, slots) == ids) & (slots != self.ids.size(0) - 1)

    def held(self) -> Tensor:
        """Return every id."""
        return self.ids[:-1].clone()


class FallbackIndex(HashIndex):
    """For ``on_miss="fallback"``. A miss may read any row, so all are kept, where the live table had them."""

    rows: Tensor  # of each slot
    shard_starts: Tensor  # the bounds of the rows that each shard's misses read
    owner_key: Tensor

    def __init__(self, ids: Tensor, rows: Tensor, shard_starts: list[int]) -> None:
        super().__init__(ids)
        self.register_buffer("rows", torch.full((len(ids) + 1,), -1, dtype=torch.int32, device="cpu"))
        for some_ids, their_rows in zip(
            *(each.split(perfect_hash.CHUNK) for each in (ids, rows)), strict=True
        ):
            self.rows[self.slots(some_ids)] = their_rows
        self.register_buffer("shard_starts", torch.tensor(shard_starts, device="cpu"))
        self.register_buffer("owner_key", torch.tensor([OWNER_KEY], device="cpu"))

    def find(self, ids: Tensor) -> Tensor:
        slots = self.slots(ids)
        rows = self.rows.index_select(0, slots).long()
        return torch.where((self.ids.index_select(0, slots) == ids) & (rows >= 0), rows, self._borrowed(ids))

    def _borrowed(self, ids: Tensor) -> Tensor:
        """Return the row that each id hashes to, in the shard that owns it."""
        starts, mixed = self.shard_starts, _mix(ids)
        hashes = _mix(mixed) & 0x7FFFFFFFFFFFFFFF
        if not torch.jit.is_tracing() and starts.size(0) == 2:
            return hashes % starts[1:]
        owners = ((_mix(mixed ^ self.owner_key) >> 31) & 0xFFFFFFFF) * (starts.size(0) - 1) >> 32
        firsts = starts.index_select(0, owners)
        return firsts + hashes % (starts.index_select(0, owners + 1) - firsts)


def _mix(values: Tensor) -> Tensor:
    """SplitMix64, as the live tables have it, with the signed literals that TorchScript needs."""
    x = values - 0x61C8864680B583EB
    x = (x ^ ((x >> 30) & 0x3FFFFFFFF)) * -0x40A7B892E31B1A47
    x = (x ^ ((x >> 27) & 0x1FFFFFFFFF)) * -0x6B2FB644ECCEEE15
    return x ^ ((x >> 31) & 0x1FFFFFFFF)
