"""Leaving a large table's free rows out of what is saved, and putting them back.

Those after the last id are simply cut off. If many lie among the ids, the saved rows are listed by
number, since a resume is exact only if each id returns to its row.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.tables.memory import lazy, space
from lowprec.tables.memory.disk import Folder
from lowprec.tables.memory.paging import MAX_ROWS, piece_length, pieces
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.packing import saved_shape
from lowprec.zch import checkpoint, files
from lowprec.zch.checkpoint import ROW_NUMBERS

LEAST_ROWS = 2  # with one, state by column would look like state by row

_FULL_ENOUGH = 0.75  # rows are listed if ids have less than this share of them


class Need(NamedTuple):
    """How many rows a table must save: if they are its ``first``, and if they are ``listed``."""

    first: int
    listed: int | None = None  # None if some free row holds more than a load would put there
    has_thin_sketch: bool = False  # whether listing its counters in use would save more than a list costs


class Part(NamedTuple):
    """What is saved of a table: its first ``length`` rows, or so many that have these ``numbers``."""

    length: int
    numbers: Tensor | None = None
    lists_sketch: bool = False
    may_be_lazy: bool = False
    is_outline: bool = False  # whether only the names are wanted

    def of(self, table: MappedTable, by_row: Tensor) -> Tensor:
        """Return the saved rows of a plain tensor."""
        if self.numbers is None:
            return by_row[: self.length]
        rows = lazy.picked(by_row.detach(), self.numbers)
        if self.may_be_lazy:
            return rows
        if table.folder is None or not space.is_paged(rows.shape, rows.dtype, rows.device):
            return lazy.fetched(rows)
        scratch = Folder(table.folder.path)  # they may not fit in memory
        scratch.reserve(len(rows))
        return lazy.copy_rows_(scratch.new(rows.shape, rows.dtype), rows)


_PARTS: ContextVar[Mapping[MappedTable, Part] | None] = ContextVar("saved_parts", default=None)


@contextmanager
def shortened(parts: Mapping[MappedTable, Part]) -> Iterator[None]:
    """Have these tables' saved forms hold only these parts."""
    token = _PARTS.set(parts)
    try:
        yield
    finally:
        _PARTS.reset(token)


def saved_part(table: MappedTable) -> Part:
    """Return what a table's saved form holds for now."""
    return (_PARTS.get() or {}).get(table) or Part(table.capacity)


def needed_length(table: MappedTable) -> int:
    """Return a number of rows after which all hold what a load would put there."""
    if table.extent == table.capacity or table.store.values.is_meta:
        return table.capacity
    return _at_least(table, end_of(table.index.occupied()))


def need_of(table: MappedTable) -> Need:
    """Return the fewest rows that a table can save. A small table saves them all."""
    length = needed_length(table)
    if not table.is_paged or table.store.values.is_meta:
        return Need(length)
    count = _at_least(table, table.index.size)
    if table.extent == table.capacity and count >= _FULL_ENOUGH * length:
        return Need(length, length)
    if not _are_free_rows_fresh(table):
        return Need(max(length, table.extent))
    index = table.index
    has_thin_sketch = index.sketch is not None and 20 * (index.sketch_in_use + count) < len(index.sketch)
    return Need(_at_least(table, end_of(index.occupied())), count, has_thin_sketch)


def part_for(table: MappedTable, needs: Sequence[Need]) -> Part:
    """Return what ``table`` saves, given the needs of all its shards, which save as many rows each."""
    first, listed = max(need.first for need in needs), [need.listed for need in needs]
    count, lists_sketch = max(each or 0 for each in listed), any(need.has_thin_sketch for need in needs)
    if None in listed or (count >= _FULL_ENOUGH * first and not lists_sketch):
        return Part(first)
    occupied = table.index.occupied()
    is_saved = occupied.new_zeros(max(len(occupied), min(count, table.capacity)))
    is_saved[: len(occupied)] = occupied
    is_saved[(~is_saved[:count]).nonzero()[: count - table.index.size]] = True
    return Part(count, is_saved.nonzero().view(-1).cpu(), lists_sketch)


def end_of(occupied: Tensor) -> int:
    """Return one more than the last row that has an id."""
    last_first = occupied.cpu().numpy()[::-1]
    return len(last_first) - int(last_first.argmax()) if last_first.any() else 0


def put_back(state: Mapping[str, Tensor], capacity: int) -> dict[str, Tensor]:
    """Return a checkpoint with listed rows as one with gaps. Rows past ``capacity`` fill the lowest."""
    files.check_version(state, "format_version", checkpoint.LISTED_VERSION)
    numbers = files.field(state, ROW_NUMBERS, torch.int64, None).cpu().clone()
    occupied = files.field(state, "occupied", torch.bool, len(numbers)).cpu()
    shape = saved_shape(checkpoint.saved_vectors(state, "weight", len(numbers)))
    files.field(state, "ids", torch.int64, len(numbers))
    if not ((numbers[1:] > numbers[:-1]).all() and ((numbers >= 0) & (numbers < MAX_ROWS)).all()):
        raise ValueError(f"the checkpoint is damaged: its {ROW_NUMBERS} are not rows in ascending order")
    if any(key.endswith(".sparse") for key in state):
        raise ValueError(f"the checkpoint is damaged: it has both {ROW_NUMBERS} and sparse state")
    state, order = unlisted(state), None
    if occupied.count_nonzero() > capacity:  # the load says so
        return state
    if len(numbers) and numbers[-1] >= capacity:
        order = occupied.nonzero().view(-1)
        numbers = numbers[order]
        is_free = numbers.new_ones(len(numbers), dtype=torch.bool)
        is_free[numbers[numbers < len(numbers)]] = False
        numbers[numbers >= capacity] = is_free.nonzero().view(-1)[: int((numbers >= capacity).sum())]
        numbers, places = numbers.sort()
        order = order[places]
    for name, value in state.items():
        if checkpoint.is_by_row(name, value, shape) and value.shape[:1] == shape[:1]:
            rows = value.cpu() if order is None else lazy.picked(value.cpu(), order)
            state[name] = lazy.spread(rows, numbers, math.inf if name == "eviction_scores" else 0)
    return state


def unlisted(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint whose rows were listed as one in which they have closed up."""
    files.check_version(state, "format_version", checkpoint.LISTED_VERSION)
    rest = {name: value for name, value in state.items() if name != ROW_NUMBERS}
    return rest | {"format_version": torch.tensor(checkpoint.FORMAT_VERSION, device="cpu")}


def free_rows(occupied: Tensor) -> Iterator[Tensor]:
    """Yield the rows that have no id, some at a time."""
    for place, piece in pieces(occupied):
        yield (~piece).nonzero().view(-1) + place.start


def _at_least(table: MappedTable, rows: int) -> int:
    return min(max(rows, LEAST_ROWS), table.capacity)


def _are_free_rows_fresh(table: MappedTable) -> bool:
    """Return whether they hold their starting values and state, which only a dense step changes."""
    start, has_other_state = table.row_start()
    if has_other_state:
        return False
    values, fills = table.store.values, start.states
    was_filled = table.extent == table.capacity  # or else a dense step came before a load or growth, if ever
    if not (was_filled or table.on_miss == "fallback"):
        return True
    for free in free_rows(table.index.occupied()):
        for rows in free.split(piece_length(values)) if len(free) else ():
            if not torch.equal(values[rows], table.starting_rows(rows)):
                return False
            if was_filled and any((state[rows] != start).any() for state, start in fills):
                return False
    return True
