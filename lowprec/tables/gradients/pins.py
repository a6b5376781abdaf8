"""The rows that a gradient may still reach, which must not go to another id.

A lookup pins its rows while its graph lives and has a backward pass to come, and then while its gradient
lives and has not been stepped. The graph and the gradient are what hold it, so dropping them frees the rows.
"""

import weakref
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from lowprec.integrations.autograd import version_of
from lowprec.tables.concurrency.lock import Guard
from lowprec.tables.stamps import now

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

# A table is known here by a weak reference, since its weight's gradient holds its lookups.
Reference = Callable[[], Any]

_NONE: frozenset[Reference] = frozenset()


class RowLists(NamedTuple):
    """Some rows of each table of a group: those within its span. A negative row is none."""

    rows: Tensor
    spans: Sequence[tuple[int, int]]


class Lookup:
    """A lookup in the tables that ``numbers`` gives places to.

    Attributes:
        borrowed: The rows that were read, if some misses fell back to rows of others.
        awaits_backward: The tables that a backward pass may yet reach, if the graph lives.
        awaits_step: The tables whose gradient has been made, and not yet applied.
        is_late: Whether a step has freed the rows of tables that its last backward pass left out.
        outputs: Each output, by weak reference, if there are several, and the number of its table.
        sizes: The most rows that it pins in each table, if it has no graph.
    """

    def __init__(
        self, guard: Guard, numbers: dict[Reference, int], ids: Tensor, rows: Tensor, starts: Sequence[int]
    ) -> None:
        self.guard, self.numbers, self.time = guard, numbers, now()
        self.ids, self.rows, self.starts = ids, rows, starts
        self.borrowed: Tensor | None = None
        self.awaits_backward = self.awaits_step = _NONE
        self.outputs: Sequence[tuple[Reference, int]] = ()
        self.sizes: dict[Reference, int] = {}
        self.is_late = self.has_spent = False
        self._graph: Reference | None = None
        self._versions: dict[Reference, int] = {}
        guard.lookups.add(weakref.ref(self, guard.lookups.discard))

    def await_backward(self, graph: Reference) -> None:
        """Pin the rows for as long as ``graph`` lives."""
        self._graph, self.awaits_backward = graph, frozenset(self.numbers)

    def await_step(self, numbers: Collection[int] | None, keeps_graph: bool) -> None:
        """Note a backward pass that has reached these tables, or all. Raise if it has come too late."""
        tables = frozenset(
            self.numbers if numbers is None else (t for t, n in self.numbers.items() if n in numbers)
        )
        if self.guard.current.rewritten_at > self.time and any(
            (table := reference()) is not None and table.replaced_at > self.time for reference in tables
        ):
            raise RuntimeError(
                "a ZCH table was loaded, grown or reset between a lookup and its backward pass, or had "
                "ids removed; do that between steps"
            )
        self.awaits_step |= tables
        if not keeps_graph:
            self.awaits_backward, self.has_spent = self.awaits_backward - tables, True

    def unused_tables(self) -> frozenset[Reference]:
        """Return the tables whose outputs are all gone, though another table's may keep the graph alive."""
        kept = {number for output, number in self.outputs if output() is not None}
        return frozenset(table for table, number in self.numbers.items() if number not in kept)

    def rows_still_held(self) -> Tensor:
        """Return its rows, with -1 for each that has since gone to another id."""
        rows = self.rows.clone()
        for reference in self.numbers:
            if (table := reference()) is not None:
                own = rows[self.span_of(reference)]
                own.masked_fill_(table.stamps.are_after(own, self.time), -1)
        return rows

    def note_version(self, table: "MappedTable") -> None:
        """Have a later write to a table's weight count as a step, as when a gradient is applied by hand."""
        self._versions = self._versions | {table.reference: version_of(table.store.weight)}

    def span_of(self, table: Reference) -> slice:
        """Return where a table's ids and rows are."""
        number = self.numbers[table]
        return slice(self.starts[number], self.starts[number + 1])

    def is_pending(self, table: Reference) -> bool:
        """Return whether a backward pass may yet reach a table."""
        return table in self.awaits_backward and self._graph is not None and self._graph() is not None

    def pinned_tables(self) -> frozenset[Reference]:
        """Return the tables in which it pins rows."""
        for reference, version in self._versions.items():
            if (table := reference()) is None or version_of(table.store.weight) != version:
                self.awaits_step -= {reference}
        has_graph = self._graph is not None and self._graph() is not None
        return self.awaits_backward | self.awaits_step if has_graph else self.awaits_step


def lookups_in(guard: Guard) -> list[Lookup]:
    """Return the lookups in a guard's tables that something still holds."""
    return [lookup for reference in list(guard.lookups) if (lookup := reference()) is not None]


def pinned_lists(guard: Guard, numbers: dict[Reference, int]) -> list[RowLists]:
    """Return the pinned rows of the tables of a group."""
    lists = []
    for lookup in lookups_in(guard):
        if len(pinned := lookup.pinned_tables()) == len(numbers) and lookup.numbers is numbers:
            lists.append(RowLists(lookup.rows, list(pairwise(lookup.starts))))
        elif not pinned.isdisjoint(numbers):
            spans = [lookup.span_of(table) if table in pinned else slice(0, 0) for table in numbers]
            lists.append(RowLists(lookup.rows, [(span.start, span.stop) for span in spans]))
    return lists


def rows_in(lists: Sequence[RowLists], number: int, device: torch.device) -> Tensor | None:
    """Return all the rows that ``lists`` have for one table, or None if there are none."""
    parts = [rows[slice(*spans[number])].to(device) for rows, spans in lists if spans[number][1]]
    return torch.cat(parts) if parts else None


def release(guard: Guard, stepped: frozenset[Reference]) -> None:
    """Free the rows whose gradient an optimizer has applied."""
    for lookup in lookups_in(guard):
        lookup.awaits_step -= stepped
        if lookup.has_spent and lookup.awaits_backward:
            lookup.awaits_backward -= stepped & lookup.unused_tables()
            lookup.is_late = True
        if not (lookup.awaits_step or lookup.awaits_backward or lookup.is_late):
            guard.lookups.discard(weakref.ref(lookup))
    if guard.unclaimed:
        guard.unclaimed[:] = [lookup for lookup in guard.unclaimed if stepped.isdisjoint(lookup.numbers)]
