"""Counts what happens to each lookup, from outside the method, so that all are judged alike."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from lowprec.bench.methods import Table, checked_rows

# The first four add up to the lookups.
OUTCOMES = ("hit", "insert", "miss", "collision", "eviction")


class Ledger:
    """A row belongs to the first id that reads it, for as long as the table still sends that id there.

    Taking a row is an insert, and an eviction too if it had an owner before. Reading one's own row
    is a hit, reading another's is a collision, and reading none is a miss.
    """

    def __init__(self, table: Table) -> None:
        self._table = table
        self._owners = np.zeros(table.num_rows, np.int64)
        self.is_owned = np.zeros(table.num_rows, bool)

    def record(self, ids: Tensor, before: Tensor) -> Counter[str]:
        """Count a lookup that has just been made. ``before`` is what ``find`` gave ahead of it."""
        rows = checked_rows(self._table, ids).numpy()
        found = rows >= 0
        rows, readers, earlier = rows[found], ids.numpy()[found], before.numpy()[found]
        touched, firsts = np.unique(rows, return_index=True)
        owners, was_owned = self._owners[touched], self.is_owned[touched]
        stays = was_owned & (self._table.find(torch.from_numpy(owners)).numpy() == touched)
        stays &= (owners != readers[firsts]) | (earlier[firsts] == touched)  # or it left and came back
        self._owners[touched[~stays]] = readers[firsts[~stays]]
        self.is_owned[touched] = True
        inserts, collisions = int((~stays).sum()), int((self._owners[rows] != readers).sum())
        return Counter(
            lookup=len(found),
            hit=len(rows) - inserts - collisions,
            insert=inserts,
            miss=len(found) - len(rows),
            collision=collisions,
            eviction=int((was_owned & ~stays).sum()),
        )


def rates(counts: Counter[str]) -> dict[str, float]:
    """Return each outcome as a share of the lookups."""
    return {f"{outcome}_rate": counts[outcome] / max(counts["lookup"], 1) for outcome in OUTCOMES}
