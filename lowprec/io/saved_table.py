"""The one shape of a saved ZCH table, whether from a state dict, a file, a folder or a live table."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lowprec.io import optimizer_state
from lowprec.io.fields import check_version, field, integers, vectors_field
from lowprec.io.position import POSITION_KEYS
from lowprec.tables.index.interface import COUNTERS
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import MAX_ROWS
from lowprec.tables.start_distribution import Start
from lowprec.tensor.packing import saved_shape

FORMAT_VERSION = 4
OLD_VECTORS = "weight"  # the key of formats 1 to 3, which a stock table would take
ROW_NUMBERS, SKETCH, SKETCH_IN_USE = "row_numbers", "admission_counts", "admission_in_use"
LISTED_SKETCH = ("admission_size", "admission_places", "admission_values")
SKETCH_KEYS = (SKETCH, SKETCH_IN_USE, *LISTED_SKETCH)
BY_ROW = ("vectors", "ids", "occupied", "eviction_scores", "unsent")
REQUIRED = ("vectors", "format_version", "seed", "ids", "occupied", "counters", "last_delta")
KEYS = frozenset(
    {*REQUIRED, *BY_ROW, *POSITION_KEYS, *SKETCH_KEYS, ROW_NUMBERS}
    | {"eviction_policy", "eviction_times", "rng_state", "capacity", "start"}
)


@dataclass(frozen=True)
class SavedTable:
    """A table, or one shard of it. Its tensors may be lazy: see ``tables.memory.lazy``.

    Attributes:
        header: All that is not kept by row.
        rows: Tensors with an entry for each saved row. Any other row is free, and as it was at the start.
        numbers: The ascending int32 numbers of those rows in their table, or None if they are its first.
    """

    header: Mapping[str, Tensor]
    rows: Mapping[str, Tensor]
    numbers: Tensor | None = None

    @staticmethod
    def from_tensors(state: Mapping[str, Tensor]) -> "SavedTable":
        """Return what ``tensors`` gave in this release or an earlier one, or raise if it is malformed."""
        check_version(state, "format_version", FORMAT_VERSION)
        header = {"vectors" if name == OLD_VECTORS else name: value for name, value in state.items()}
        count = len(field(header, "ids", torch.int64, None))
        field(header, "occupied", torch.bool, count)
        field(header, "counters", torch.int64, len(COUNTERS))
        header["vectors"] = vectors_field(header, "vectors", count)
        if "start" in header:
            field(header, "start", torch.float64, len(Start._fields) + 1)
        if "eviction_scores" in header:
            field(header, "eviction_scores", torch.float64, count)
        shape, numbers = saved_shape(header["vectors"]), _checked_numbers(header, count)
        names = [
            n for n, value in header.items() if n in BY_ROW or optimizer_state.is_by_row(n, value, shape)
        ]
        rows = {name: header.pop(name).detach() for name in names}
        header.pop(ROW_NUMBERS, None)
        return SavedTable(header, rows | {"occupied": lazy.fetched(rows["occupied"]).cpu()}, numbers)

    @staticmethod
    def joined(parts: Sequence["SavedTable"]) -> "SavedTable":
        """Return the rows of some shards, closed up, under the sum of their counters.

        A sketch cannot be merged, so the result has none.
        """
        parts = [part.with_dense_state() for part in parts]
        fullest = max(parts, key=lambda part: len(part.rows))  # a shard that never stepped has no state
        rows = {
            name: lazy.joined([p.rows[name] if name in p.rows else _zeros(like, len(p)) for p in parts], like)
            for name, like in fullest.rows.items()
        }
        counters = torch.stack([part.header["counters"].cpu() for part in parts])
        totals = torch.cat([counters[:, :1].amax(0), counters[:, 1:].sum(0)])  # all count every lookup
        header = {**fullest.header, **parts[0].header, "counters": totals}
        header = {name: value for name, value in header.items() if name not in SKETCH_KEYS}
        return SavedTable(header, rows | {"occupied": lazy.fetched(rows["occupied"])})

    def tensors(self) -> dict[str, Tensor]:
        """Return it as it is saved."""
        listed = {} if self.numbers is None else {ROW_NUMBERS: self.numbers}
        return {**self.rows, **listed, **self.header, "format_version": integers(FORMAT_VERSION)}

    def __len__(self) -> int:
        return len(self.rows["ids"])

    @property
    def start(self) -> Start | None:
        """How its ids start, if an initialiser has set that."""
        is_set, *numbers = lazy.fetched(self.header["start"]).tolist() if "start" in self.header else [0]
        return Start(*numbers) if is_set else None

    @property
    def num_ids(self) -> int:
        return int(self.rows["occupied"].count_nonzero())

    @property
    def extent(self) -> int:
        """One more than the number of its last row."""
        return len(self) if self.numbers is None or not len(self) else int(self.numbers[-1]) + 1

    @property
    def end_of_ids(self) -> int:
        """One more than the number of the last row that has an id."""
        end = end_of(self.rows["occupied"])
        return int(self.numbers[end - 1]) + 1 if end and self.numbers is not None else end

    def by_row(self, name: str) -> Tensor:
        """Return one of ``rows`` with each entry in its own row, and blanks in those that were not saved."""
        blank = math.inf if name == "eviction_scores" else 0
        return self.rows[name] if self.numbers is None else lazy.spread(self.rows[name], self.numbers, blank)

    def picked(self, places: Tensor) -> "SavedTable":
        """Return the saved rows at some ``places``, as a table's first rows."""
        own = self.with_dense_state()
        rows = {name: lazy.picked(value, places) for name, value in own.rows.items()}
        return SavedTable(own.header, rows | {"occupied": self.rows["occupied"][places]})

    def fitted(self, capacity: int) -> "SavedTable":
        """Return it within ``capacity`` rows. An id whose row is past that takes the lowest free one."""
        if (count := self.num_ids) > capacity:
            raise ValueError(
                f"the checkpoint holds {count:,} ids but capacity is {capacity:,}; "
                f"build the table with capacity >= {count:,}"
            )
        if self.extent <= capacity:
            return self
        if self.end_of_ids <= capacity:
            end = capacity if self.numbers is None else int(torch.searchsorted(self.numbers, capacity))
            rows = {name: lazy.run_of(value, 0, end) for name, value in self.rows.items()}
            return SavedTable(self.header, rows, None if self.numbers is None else self.numbers[:end])
        places = self.rows["occupied"].nonzero().view(-1).int()
        numbers = places.clone() if self.numbers is None else self.numbers[places]
        is_free, is_past = torch.ones(count, dtype=torch.bool, device="cpu"), numbers >= capacity
        is_free[numbers[numbers < count]] = False
        numbers[is_past] = is_free.nonzero().view(-1)[: int(is_past.count_nonzero())].int()
        numbers, order = numbers.sort()
        return replace(self.picked(places[order]), numbers=numbers)

    def with_dense_state(self) -> "SavedTable":
        """Return it with any sparse optimizer state among ``rows``, so that it moves with its ids."""
        header, dense = optimizer_state.densified(self.header, self.numbers, len(self))
        return SavedTable(header, {**self.rows, **dense}, self.numbers)


def end_of(occupied: Tensor) -> int:
    """Return one more than the last row that has an id."""
    last_first = occupied.cpu().numpy()[::-1]
    return len(last_first) - int(last_first.argmax()) if last_first.any() else 0


def _checked_numbers(state: Mapping[str, Tensor], count: int) -> Tensor | None:
    if ROW_NUMBERS not in state:
        return None
    is_narrow = getattr(state[ROW_NUMBERS], "dtype", None) == torch.int32  # format 3 has int64
    numbers = lazy.fetched(field(state, ROW_NUMBERS, torch.int32 if is_narrow else torch.int64, count)).cpu()
    if count and not ((numbers[1:] > numbers[:-1]).all() and 0 <= numbers[0] <= numbers[-1] < MAX_ROWS):
        raise ValueError(f"the checkpoint is damaged: its {ROW_NUMBERS} are not rows in ascending order")
    return numbers.int()


def _zeros(like: Tensor, count: int) -> Tensor:
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(count, *like.shape[1:])
