"""Refusing an average of a ZCH table that was made by hand, once its rows have come to mix two ids.

Such an average is a copy whose weight is written row by row. That is right only while both tables have
the same id in each row. So as the original's rows change hands, a few of the copy's are noted, and the copy
is refused if they change after that. A clone of the weight alone notes its time, and cannot be copied back
once a row has gone to another id.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowprec.tables.gradients.pins import Reference
from lowprec.tables.optimizer_state import plain
from lowprec.tables.stamps import now
from lowprec.tables.store import zch_table_behind

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

_SAMPLE = 16
_CLONED = "cloned_from"  # on a clone's storage, which its views share: its table, and the time
_USE_AVERAGED_MODEL = "average with torch.optim.swa_utils.AveragedModel, which copies the ids too"


class Original:
    """A deep copy's link to the table that it was made from."""

    def __init__(self, copy: "MappedTable", original: "MappedTable") -> None:
        self._copy: Reference = copy.reference
        self._original: Reference = original.reference
        self._noted: tuple[Tensor, Tensor] | None = None
        self.follow()

    def follow(self) -> None:
        """Take the copy as it is now, with the original's ids."""
        self._noted = None
        if (original := self._original()) is not None and self not in original.copies:
            original.copies.add(self)
            original.revise()

    def part(self, rows: Tensor) -> None:
        """Note some of the copy's rows, since ``rows`` of the original are about to change hands."""
        self._original().copies.discard(self)
        if (copy := self._copy()) is not None and not copy.store.values.is_meta:
            first = torch.arange(min(_SAMPLE, copy.capacity), device="cpu")
            rows = torch.cat([first, rows[rows < copy.capacity][:_SAMPLE].cpu()]) if len(rows) else first
            self._noted = rows, self._bytes_of(rows)

    def moving(self, move: Callable[[], object]) -> None:
        """Call ``move``, which casts the copy or changes its device."""
        self.check()
        move()
        if self._noted is not None:
            self._noted = self._noted[0], self._bytes_of(self._noted[0])

    def check(self) -> None:
        """Raise if the copy's weight has been written since it ceased to have the original's ids."""
        if self._noted is None or torch.equal(self._noted[1], self._bytes_of(self._noted[0])):
            return
        if (original := self._original()) is not None and have_same_ids(self._copy(), original):
            self.follow()
            return
        raise RuntimeError(
            "this is a copy of a ZCH table whose weight has been written to, as an average is, after the "
            f"original gave rows to other ids; {_USE_AVERAGED_MODEL}"
        )

    def _bytes_of(self, rows: Tensor) -> Tensor:
        return self._copy().store.read(rows).cpu().view(torch.uint8)


def mark_as_clone(clone: Tensor, table: "MappedTable | None") -> Tensor:
    """Note that ``clone`` has the present rows of ``table``, if there is one, and return it."""
    if table is not None:
        setattr(plain(clone).untyped_storage(), _CLONED, (table.reference, now()))
    return clone


def is_clone(tensor: Tensor) -> bool:
    """Return whether ``tensor`` was cloned from a table's weight, however it has changed since."""
    return tensor.layout == torch.strided and hasattr(plain(tensor).untyped_storage(), _CLONED)


def check_not_outdated(table: "MappedTable", source: Tensor) -> None:
    """Raise if ``source`` was cloned from ``table`` before some of its rows went to other ids."""
    if is_clone(source) and zch_table_behind(source) is None:
        reference, time = getattr(plain(source).untyped_storage(), _CLONED)
        if reference() is table and table.may_have_changed_hands(time):
            raise RuntimeError(
                "this was cloned from a ZCH table's weight before some of its rows went to other ids, which "
                "would now get the former ids' vectors; keep a snapshot as a state dict, or "
                f"{_USE_AVERAGED_MODEL}"
            )


def check_same_ids(table: "MappedTable", other: "MappedTable | None") -> None:
    """Raise unless the weights of two tables can be combined row by row."""
    if (
        other is not None
        and other is not table
        and other.original is None
        and not have_same_ids(table, other)
    ):
        raise RuntimeError(
            f"this would mix two ZCH tables whose rows have different ids; {_USE_AVERAGED_MODEL}"
        )


def have_same_ids(*tables: "MappedTable") -> bool:
    """Return whether two tables have the same id in each row."""
    rows = [table.index.occupied().nonzero().view(-1) for table in tables]
    ids = [table.index.ids_of(own).cpu() for table, own in zip(tables, rows, strict=True)]
    return torch.equal(*(own.cpu() for own in rows)) and torch.equal(*ids)
