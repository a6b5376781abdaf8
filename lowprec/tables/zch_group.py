"""A lookup in several ZCH tables at once: ids become rows, and the table group reads those."""

import threading
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.compat.engine import (
    active_ddp,
    are_transforms_active,
    backward_pass_id,
    enclosing_node,
    is_forward_ad_enabled,
    version_of,
)
from lowprec.compat.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch, Layout
from lowprec.kernels.idmaps import hashed
from lowprec.tables.checks import REPLICATED
from lowprec.tables.group import TableGroup, is_replicated
from lowprec.tables.index.interface import Change, IdBatch, Request
from lowprec.tables.lock import exclusively, is_running, reading, when_settled
from lowprec.tables.pins import Lookup
from lowprec.tables.policies import eviction
from lowprec.tables.store import start_rows
from lowprec.tables.zch_table import MappedTable

_guard, _store, _index = attrgetter("guard"), attrgetter("store"), attrgetter("index")


class Use(NamedTuple):
    """A table, and what its module says of this lookup. ``feature`` selects a TTL."""

    table: MappedTable
    training: bool
    sparse: bool
    feature: str | None


# Set while DDP runs a forward pass. It takes in the ids of all the ranks, and returns the tables that did.
AGREEMENT: ContextVar[Callable[[Sequence[Use], list[Tensor]], Container[MappedTable]]] = ContextVar(
    "agreement"
)


def look_up(
    uses: Sequence[Use], layout: Layout, batch: Batch, is_max: bool = False
) -> tuple[list[Tensor], Tensor]:
    """Return the outputs of ``TableGroup.read`` for a checked batch, and the row that each id read, or -1.

    No table may come twice. In training, new ids get their rows first.
    """
    if are_transforms_active():
        raise NotImplementedError(
            "torch.func's transforms (vmap, grad, jvp, per-sample gradients) do not work through a lookup in "
            "a ZCH table; look the ids up first, and transform the function of their vectors"
        )
    tables, training, sparse, _ = zip(*uses, strict=True)
    group, guards = TableGroup(list(map(_store, tables)), layout, sparse, is_max), list(map(_guard, tables))
    work = partial(_look_up, uses, group, batch)
    with no_subclass_functions():
        if any(training):
            if (agree := AGREEMENT.get(None)) and backward_pass_id() == -1:
                spans = pairwise(batch.id_starts[at] for at in layout.starts)
                work = partial(work, agree(uses, [batch.ids[first:end] for first, end in spans]))
            return exclusively(guards, partial(when_settled, guards, work))
        return reading(guards, work, locked=torch.is_grad_enabled())


def _look_up(
    uses: Sequence[Use], group: TableGroup, batch: Batch, agreed: Container[MappedTable] = ()
) -> tuple[list[Tensor], Tensor]:
    tables, device = [use.table for use in uses], batch.ids.device
    indexes = list(map(_index, tables))
    if (place := indexes[0].device) != device or len(set(map(type, indexes))) > 1:
        for table in tables:  # a weight may have been moved by hand
            table.follow_weight()
        indexes = list(map(_index, tables))
        place = indexes[0].device
    ids, starts = batch.ids.to(place), [batch.id_starts[at] for at in group.layout.starts]
    found = indexes[0].batch(indexes, ids, starts)
    is_redoing = backward_pass_id() != -1  # for an activation checkpoint
    if not is_redoing and (requests := _requests(uses, starts, agreed)):
        assign(tables, found, requests)

    read, pins, stand_ins, keeper = found.rows, [], [], _keeper()
    for number, (table, training, _, _) in enumerate(uses):
        (_, evicts, admits), record, borrowed = table.policies, None, None
        span = slice(starts[number], starts[number + 1])
        is_tracked = evicts is not None or admits is not None or table.on_miss == "fallback"
        if is_redoing and is_tracked and (record := _replay(table, training, ids[span])):
            found.rows[span] = record.rows
        if table.folder is not None:
            table.folder.fetch(found.rows[span], None if training else table.store.values)
        may_miss = found.misses[number] or record
        if table.on_miss == "fallback" and may_miss:
            own = found.rows[span]
            borrowed = (hashed(ids[span], 0) % (table.capacity - table.spare)).masked_fill_(own >= 0, -1)
            read = read.clone() if read is found.rows else read
            read[span] = own.maximum(borrowed)
            if indexes[number].extent < indexes[number].capacity:
                stand_ins += [(number, table.read(own.maximum(borrowed)))]
        elif table.on_miss == "error" and may_miss and (is_redoing or not training):
            _check_all_found(ids[span], found.rows[span])
        if may_miss and not training:
            _warn_if_ids_were_lost(table)
        if (
            is_tracked
            and record is None
            and (keeper is True or (keeper and training and table.store.weight.requires_grad))
        ):
            record = Lookup(table.reuse.pins, ids, span, found.rows, borrowed)
            if keeper is not True:
                keeper(table, record)
        pins += [(table.guard, table.reuse.pins, record)]
    trained = found.rows.to(device)
    read = trained if read is found.rows else read.to(device)
    places = read
    if stand_ins:  # a fallback must not touch a row that was never used, so those tables' rows were copied
        places, group = read.clone(), group._replace(stand_ins=stand_ins)
        for number, rows in stand_ins:
            torch.arange(len(rows), out=places[starts[number] : starts[number + 1]])
    return group.read(Batch(places, *batch[1:]), trained, pins), read


def _requests(uses: Sequence[Use], starts: Sequence[int], agreed: Container[MappedTable]) -> list[Request]:
    """Check the tables that are training, and work out the time of their lookups. Nothing changes."""
    requests, ddp = [], active_ddp()
    ticks: dict[Any, eviction.Tick | None] = {}  # tables in step share one, unless it may read a clock
    for number, (table, training, _, feature) in enumerate(uses):
        if not training or table in agreed:
            continue
        weight, policy = table.store.weight, table.policies.eviction
        if (
            table.guard.is_guest
            or table.refuses_training
            or table.unfinished
            or table.store.reuse() is not table.reuse
        ):
            prepare(table)
        if ddp is not None and is_replicated(weight, ddp) and ddp.process_group.size() > 1:
            raise RuntimeError(REPLICATED)
        turnovers = (starts[number + 1] - starts[number]) / (table.index.capacity - table.spare)
        times = table.index.host_times
        if (kind := (id(policy), turnovers, *(times or ()))) not in ticks or type(policy) is eviction.TTL:
            ticks[kind] = None if policy is None else eviction.tick(policy, times, feature, 1, turnovers)
        requests += [
            Request(number, ticks[kind], table.reuse.pins, weight, table.on_miss == "error", table.withheld)
        ]
    return requests


def prepare(table: MappedTable) -> None:
    """Raise unless a table may train, and finish a lookup that was stopped. The caller holds its lock."""
    table.check_owned()
    if table.refuses_training:
        raise RuntimeError(table.refuses_training)
    table.claim_store()
    if table.unfinished:
        check_not_reentered(table)
        table.finish_change()
        table.unfinished = None


def check_not_reentered(table: MappedTable) -> None:
    """Raise if a signal handler is about to change a table whose lookup it has interrupted."""
    if table.unfinished and is_running(threading.get_ident(), assign.__code__):
        raise RuntimeError(
            "a signal handler may read or save a ZCH table, but cannot change it in mid-lookup"
        )


def assign(tables: Sequence[MappedTable], found: IdBatch, requests: Sequence[Request]) -> None:
    """Give the new ids among ``found`` their rows. The caller has the tables exclusively."""
    for request in requests:
        if (table := tables[request.number]).folder is not None and found.misses[request.number]:
            table.reserve(table.index.size + found.misses[request.number])
    changes = found.assign(requests)
    try:
        if changes:
            _start_rows(tables, found, changes)
        found.insert()
    except BaseException:
        for change in changes:
            tables[change.number].finish_change()
        raise
    for change in changes:
        tables[change.number].unfinished = None
    for change in changes:
        if change.is_full:
            tables[change.number].warn_full()
    if found.refusal is not None:
        raise found.refusal


def _start_rows(tables: Sequence[MappedTable], found: IdBatch, changes: Sequence[Change]) -> None:
    """Evict, and leave no trace of the old ids in the rows that they had."""
    for change in changes:
        tables[change.number].unfinished = change
    found.evict()
    wiped, started = [], []
    for number, rows, ids, freed, _, spill in changes:
        tables[number].guard.count_change()
        started += [tables[number].restart(rows, ids)]
        wiped += [] if freed is None else [tables[number].restart(freed, None, spill)]
    if wiped:
        start_rows(wiped)
    start_rows(started)


def _keeper() -> Any:
    """Return True if a graph will keep a lookup's pins, None if it needs none, or else what keeps them."""
    if torch.is_grad_enabled():
        return True
    # A reentrant checkpoint runs its first pass inside a Function, where both kinds of AD are off.
    if is_forward_ad_enabled() or torch.is_inference_mode_enabled():
        return None
    node = enclosing_node()

    def keep(table: MappedTable, record: Lookup) -> None:
        (table.reuse.pins.kept if node is None else vars(node).setdefault("lowprec_pins", [])).append(record)

    return keep


def _replay(table: MappedTable, training: bool, ids: Tensor) -> Lookup | None:
    if training and not table.store.weight.requires_grad:
        raise RuntimeError(
            "an activation checkpoint cannot redo the lookup of a frozen ZCH table that is still taking "
            "in ids; put the table in eval mode"
        )
    return table.reuse.pins.replay(ids)


def _check_all_found(ids: Tensor, rows: Tensor) -> None:
    if (rows < 0).any():
        raise KeyError(f"id {ids[rows < 0][0]} is not in the table (on_miss='error')")


def _warn_if_ids_were_lost(table: MappedTable) -> None:
    if table.options.has_every_id and table.index.is_untouched and version_of(table.store.weight):
        table.warn_once(
            f"this {table.options.noun} has had its weight written but holds no ids, so every lookup "
            "misses. Ids are not parameters or buffers: copy them with load_state_dict or import_rows."
        )
