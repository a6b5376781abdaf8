"""Finding the ids of several ZCH tables, and in training, giving the new ones rows."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from lowprec.kernels.descriptors import forms_of
from lowprec.kernels.devices import is_captured
from lowprec.tables.concurrency.lock import Guard
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.gradients.pins import Reference, RowLists, pinned_lists
from lowprec.tables.index.interface import IdBatch, IndexMember, Target, Targets
from lowprec.tables.lookups.padding import Unpadded
from lowprec.tables.optimizer_state import plain
from lowprec.tables.policies.eviction import advance, has_clock, read_clock
from lowprec.tables.stamps import now
from lowprec.tables.zch_table import MappedTable, Use


class Admitter:
    """Raises unless the tables that are training may do so. From then on all the tables share one guard."""

    def __init__(self, uses: Sequence[Use]) -> None:
        self.tables = tables = [use.table for use in uses]
        for use in uses:
            use.table.follow_weight()  # it may have been moved by hand
            if use.training:
                use.table.check_may_train()
                advance(use.table.policies.eviction, use.feature)  # it checks the feature
        self.uses = [use._replace(revision=use.table.revision) for use in uses]
        self.numbers: dict[Reference, int] = {table.reference: number for number, table in enumerate(tables)}
        if len(self.numbers) < len(tables):
            raise RuntimeError("two modules are shallow copies of one ZCH table; share the module instead")
        self.guard = Guard.joined(table.guard for table in tables)
        self.device = tables[0].index.device
        self.members = [
            IndexMember(number, use.feature, use.on_miss == "error", use.withheld, use.table.spare)
            for number, use in enumerate(uses)
            if use.training
        ]
        self._indexes = tables[0].index.group(self.members)
        self._training = {member.number: tables[member.number] for member in self.members}
        self._has_clock = any(has_clock(table.policies.eviction) for table in self._training.values())
        self._watched = {n: table for n, table in self._training.items() if table.folder or table.shared}
        self._linked = [table for table in self._training.values() if table.original or table.copies]
        pads = {number: table.options.padding_idx for number, table in self._training.items()}
        self._pads = {number: pad for number, pad in pads.items() if pad is not None}
        self._last_key: object | None = None
        self._unfilled: list[MappedTable] = []  # those with state that no kernel can start

    def find(self, ids: Tensor, starts: Sequence[int]) -> IdBatch:
        """Find the ids of table ``t``, which run from ``starts[t]`` to ``starts[t + 1]``. Nothing changes."""
        return self._indexes.find([table.index for table in self.tables], ids, starts)

    def admit(
        self,
        ids: Tensor,
        starts: Sequence[int],
        pinned: Callable[[], Sequence[RowLists]] | None = None,
        readings: Sequence[float] | None = None,
    ) -> IdBatch:
        """Make a training lookup. The caller has the tables exclusively.

        Replicas pass the ``pinned`` rows and the clocks' ``readings`` that their ranks have agreed on.
        """
        if readings is None and self._has_clock:
            readings = [
                read_clock(use.table.policies.eviction if use.training else None) for use in self.uses
            ]
        if not ids.is_cpu:
            self._check_capture(is_captured(ids.device))
        real = Unpadded(ids, starts, self._pads) if self._pads else None
        found = self.find(ids, starts) if real is None else self.find(real.ids, real.starts)
        may_change = found.choose(pinned or partial(pinned_lists, self.guard.current, self.numbers), readings)
        for table in self._linked:
            table.original = None  # one that trains for itself is no average
        for number in self._change(found) if may_change else found.apply(None, 0):
            self.tables[number].warn_full()
        if real is not None:
            found.rows = real.padded(found.rows)
        return found

    def _change(self, found: IdBatch) -> list[int]:
        for number, table in self._watched.items():
            if table.folder is not None and len(rows := found.new_rows(number)):
                table.reserve(int(rows.max()) + 1)
                table.folder.fetch(rows, is_lookup=False)
        for table in self._linked:
            table.part_from_copies(found.new_rows(self.numbers[table.reference]))
        targets = Targets(self._targets, self._key())
        if targets.key is None or targets.key != self._last_key:
            for table in self._training.values():
                table.check_height()
            self._unfilled = [table for table in self._training.values() if table.row_start()[1]]
            self._last_key = targets.key
        shared = [table for table in self._watched.values() if table.shared is not None]
        if not (self._unfilled or shared):
            return found.apply(targets, now())
        return uninterrupted(partial(_apply_in_parts, found, targets, self._unfilled, shared))

    def _targets(self) -> list[Target | None]:
        return [
            Target(use.table.row_start()[0], use.table.stamps) if use.training else None for use in self.uses
        ]

    def _key(self) -> object | None:
        """Return what shows whether the rows, or any optimizer's state, have moved, if anything does."""
        stores = [table.store for table in self._training.values()]
        states = [
            (number, *state)
            for number, store in enumerate(stores)
            for trainer in list(store.trainers.values())
            for state in trainer.everything()
        ]
        forms = forms_of([*[plain(store.weight) for store in stores], *[tensor for _, tensor, _ in states]])
        return None if None in forms else (forms, [(number, start) for number, _, start in states])

    def _check_capture(self, is_capturing: bool) -> None:
        """Raise unless a CUDA graph begins where a step ended, since the host never hears of a replay."""
        for table in self._training.values():
            if is_capturing and not table.was_last_captured:  # what came since is then part of the capture
                if table.policies.eviction and pinned_lists(table.guard, {table.reference: 0}):
                    _refuse_capture(
                        "an earlier lookup still awaits its backward pass or its optimizer's step"
                    )
                if table.store.weight.requires_grad and table.awaits_optimizer():
                    _refuse_capture(
                        "its optimizer has yet to take a step, so a replay would not reset the state of a "
                        "reused row"
                    )
        for table in self._training.values():
            table.was_last_captured = is_capturing


def _apply_in_parts(
    found: IdBatch, targets: Targets, unfilled: list[MappedTable], shared: list[Any]
) -> list[int]:
    """Make a change that workers must be told of, or that leaves state which no kernel can start."""
    time = now()
    try:
        for table in shared:
            table.shared.begin_change()
        return found.apply(targets, time)
    finally:
        for table in unfilled:
            table.store.reset_state(table.stamps.rows_after(time - 1, table.extent))
        for table in shared:
            table.shared.end_change(table.stamps.latest[0])


def _refuse_capture(cause: str) -> None:
    raise RuntimeError(
        f"a training lookup in a ZCH table cannot be captured in a CUDA graph while {cause}; "
        "take a whole step just before the capture"
    )
