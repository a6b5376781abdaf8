"""ZCH tables that are looked up together: ids become rows, and a table group reads those."""

from collections.abc import Callable, Collection, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.integrations.autograd import active_ddp, are_transforms_active, backward_pass_id, version_of
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch, Layout
from lowprec.kernels.idmaps import hashed
from lowprec.tables.checks import REPLICATED
from lowprec.tables.concurrency.workers import read_in_worker
from lowprec.tables.gradients.pins import Lookup
from lowprec.tables.index.interface import IdBatch
from lowprec.tables.lookups import recomputation
from lowprec.tables.lookups.group import TableGroup, is_replicated
from lowprec.tables.lookups.row_assignment import Admitter
from lowprec.tables.zch_table import MappedTable, Use

_MOST_GROUPS = 64

# Set while DDP runs a forward pass. It takes in the ids of all the ranks, and returns the tables that did.
AGREEMENT: ContextVar[Callable[[Sequence[Use], list[Tensor]], Collection[MappedTable]]] = ContextVar(
    "agreement"
)


class Result(NamedTuple):
    """The outputs of ``TableGroup.read``, and the row that each id read, or -1."""

    outputs: list[Tensor]
    rows: Tensor


class ZCHGroups:
    """The groups that one module has lately used, such as one for training and one for eval."""

    def __init__(self) -> None:
        self._groups: list[ZCHGroup] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return ZCHGroups, ()

    def look_up(self, uses: list[Use], layout: Layout, batch: Batch, is_max: bool = False) -> Result:
        """Look up a checked batch. No table may come twice. In training, new ids get their rows first."""
        if are_transforms_active():
            raise NotImplementedError(
                "torch.func's transforms (vmap, grad, jvp, per-sample gradients) do not work through a "
                "lookup in a ZCH table; look the ids up first, and transform the function of their vectors"
            )
        key = uses, layout, is_max, batch.ids.device
        for group in self._groups:
            if group.key == key:
                return group.look_up(batch)
        group = ZCHGroup(uses, layout, is_max, batch.ids.device)
        self._groups = [group, *[each for each in self._groups if each.is_current()]][:_MOST_GROUPS]
        return group.look_up(batch)


class ZCHGroup:
    """All that follows from ``uses`` is worked out here, once. It lasts for as long as they stay equal."""

    def __init__(self, uses: list[Use], layout: Layout, is_max: bool, device: torch.device) -> None:
        self._admitter = admitter = Admitter(uses)
        self._uses = uses = admitter.uses
        self.key, self._tables = (uses, layout, is_max, device), admitter.tables
        stores, sparse = [table.store for table in self._tables], [use.sparse for use in uses]
        self._group = TableGroup(stores, layout, sparse, is_max)
        self._workers = [table.shared for table in self._tables if table.shared and table.shared.is_in_worker]
        self._is_training = any(use.training or use.only_reads for use in uses)
        self._others: dict[frozenset[MappedTable], Admitter] = {}  # for the tables that DDP leaves to us
        self._unusual = [n for n, use in enumerate(uses) if use.table.folder or use.on_miss != "zeros"]
        self._may_be_empty = [
            use.table for use in uses if not use.training and use.table.options.has_every_id
        ]
        self._copies = [table for table in self._tables if table.original is not None]
        self._may_differ_later = [number for number, use in enumerate(uses) if _may_differ_later(use)]

    def is_current(self) -> bool:
        """Return whether none of the tables has been loaded, grown or moved since."""
        return all(use.revision == use.table.revision for use in self._uses)

    def look_up(self, batch: Batch) -> Result:
        """See ``ZCHGroups.look_up``."""
        layout, guard = self._group.layout, self._admitter.guard.current
        starts = batch.id_starts
        if len(layout.tables) > len(self._tables):
            starts = [starts[at] for at in layout.starts]
        with no_subclass_functions():
            is_redoing = backward_pass_id() != -1  # for an activation checkpoint
            admitter = self._admitter_for(batch.ids, starts) if self._is_training and not is_redoing else None
            work = partial(self._look_up, batch, starts, admitter, is_redoing)
            locked = partial(guard.training if self._is_training else guard.reading, work)
            return read_in_worker(self._workers, locked) if self._workers else locked()

    def _admitter_for(self, ids: Tensor, starts: Sequence[int]) -> Admitter | None:
        """Let DDP take in the ids of its tables, and return what takes in those of the rest, if any."""
        admitter = self._admitter
        if (agree := AGREEMENT.get(None)) is not None:
            agreed = frozenset(agree(self._uses, [ids[first:end] for first, end in pairwise(starts)]))
            if agreed not in self._others:
                rest = [use._replace(training=use.training and use.table not in agreed) for use in self._uses]
                self._others[agreed] = Admitter(rest)
            admitter = self._others[agreed]
        ddp, trained = active_ddp(), (use.table.store.weight for use in admitter.uses if use.training)
        if ddp is not None and ddp.process_group.size() > 1 and any(is_replicated(w, ddp) for w in trained):
            raise RuntimeError(REPLICATED)
        return admitter if admitter.members else None

    def _look_up(
        self, batch: Batch, starts: Sequence[int], admitter: Admitter | None, is_redoing: bool
    ) -> Result:
        for table in self._copies:
            table.check_not_mixed()
        device, ids = batch.ids.device, batch.ids.to(self._admitter.device)
        found = self._admitter.find(ids, starts) if admitter is None else admitter.admit(ids, starts)
        for number in self._may_differ_later if is_redoing else ():
            span, use = slice(*starts[number : number + 2]), self._uses[number]
            if (rows := recomputation.first_rows(use.table, use.training, ids[span])) is not None:
                found.rows[span] = rows
        read, substitutes = self._serve_unusual(found, ids, starts, is_redoing)
        if self._may_be_empty and found.may_miss:
            self._warn_if_ids_were_lost()

        lookup = None
        is_held = self._is_training and bool(self._may_differ_later) and recomputation.may_be_redone()
        if is_held or torch.is_grad_enabled():
            lookup = Lookup(self._admitter.guard.current, self._admitter.numbers, ids, found.rows, starts)
            lookup.borrowed = None if read is found.rows else read
            if is_held and not is_redoing:
                recomputation.hold(lookup)
            elif is_redoing and not is_held:
                recomputation.let_go(lookup)
        trained = found.rows.to(device)
        places = read = trained if read is found.rows else read.to(device)
        if substitutes:
            places = read.clone()
            for number, rows in substitutes.items():
                own = places[starts[number] : starts[number + 1]]
                own.copy_(torch.arange(len(rows), device=device).where(own >= 0, -1))
        return Result(self._group.read(Batch(places, *batch[1:]), trained, lookup, substitutes), read)

    def _serve_unusual(
        self, found: IdBatch, ids: Tensor, starts: Sequence[int], is_redoing: bool
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Serve the tables that are in files, or whose misses do not read zeros.

        Return the rows to read. A fallback must not touch a row that was never used, so also return copies
        of the rows of each table where it might.
        """
        read, substitutes = found.rows, {}
        for number in self._unusual:
            use, span = self._uses[number], slice(*starts[number : number + 2])
            table, own = use.table, found.rows[span]
            if table.folder is not None:
                table.folder.fetch(own, None if use.training else table.store.values)
            if not (found.misses(number) or is_redoing):
                continue
            pad = table.options.padding_idx
            is_missed = own < 0 if pad is None else (own < 0) & (ids[span] != pad)
            if use.on_miss == "fallback":
                read = read.clone() if read is found.rows else read
                read[span] = torch.where(
                    is_missed, hashed(ids[span], 0) % (table.capacity - table.spare), own
                )
                if table.extent < table.capacity:
                    substitutes[number] = table.read(read[span].clamp(min=0))
            elif use.on_miss == "error" and (is_redoing or not use.training) and is_missed.any():
                raise KeyError(f"id {ids[span][is_missed][0]} is not in the table (on_miss='error')")
        return read, substitutes

    def _warn_if_ids_were_lost(self) -> None:
        self._may_be_empty = [table for table in self._may_be_empty if table.index.is_untouched]
        for table in self._may_be_empty:
            if version_of(table.store.weight):
                table.warn_once(
                    f"this {table.options.noun} has had its weight written but holds no ids, so every lookup "
                    "misses. Ids are not parameters or buffers: copy them with load_state_dict or "
                    "import_rows."
                )


def _may_differ_later(use: Use) -> bool:
    """Return whether a later lookup in the same step may change what the same ids would read."""
    _, eviction, admission = use.table.policies
    return bool(eviction or admission) or use.on_miss == "fallback" or use.only_reads
