"""Lookups that an activation checkpoint does again in the backward pass, which must come out as they did.

An id that missed then may have been inserted since, and must miss again. So the first lookup is found, by
its ids. A reentrant checkpoint builds no graph that could hold it, so the tables' guard holds it instead.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from lowprec.integrations.autograd import is_forward_ad_enabled
from lowprec.kernels.devices import backend_of
from lowprec.tables.gradients.pins import Lookup, lookups_in

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

_MOST_UNCLAIMED = 1024
_WAY_OUT = "so an activation checkpoint cannot redo the lookup; do it outside the checkpoint"


def may_be_redone() -> bool:
    """Return whether this is inside an ``autograd.Function``, as a reentrant checkpoint's first pass is."""
    return not (torch.is_grad_enabled() or is_forward_ad_enabled() or torch.is_inference_mode_enabled())


def hold(lookup: Lookup) -> None:
    """Hold a lookup that has no graph until its tables step, or it is redone.

    Nothing shows whether a backward pass will ever come. So only the newest such lookups pin their rows, in
    at most half of a table, and redoing an older one raises if one of its rows has gone.
    """
    unclaimed = lookup.guard.unclaimed
    unclaimed[:] = [*unclaimed[1 - _MOST_UNCLAIMED :], lookup]
    lookup.awaits_step = frozenset(lookup.numbers)
    for reference in lookup.numbers:
        room, rows = reference().capacity // 2, lookup.rows[lookup.span_of(reference)]
        is_counted = backend_of(rows.device) == "cpu" and len(rows) > room // _MOST_UNCLAIMED
        lookup.sizes[reference] = len(rows[rows >= 0].unique()) if is_counted else len(rows)
        for each in reversed(unclaimed):
            if reference in each.awaits_step and (room := room - each.sizes[reference]) < 0:
                each.awaits_step -= {reference}


def first_rows(table: "MappedTable", is_training: bool, ids: Tensor) -> Tensor | None:
    """Return the rows that ``ids`` had in the lookup that is being redone, if that is known."""
    if is_training and not table.store.weight.requires_grad:
        raise RuntimeError(
            "an activation checkpoint cannot redo the lookup of a frozen ZCH table that is still taking "
            "in ids; put the table in eval mode"
        )
    own, unclaimed = table.reference, table.guard.unclaimed
    pending = [each for each in lookups_in(table.guard) if each.is_pending(own)]
    pending += [each for each in unclaimed if own in each.numbers]
    same = [each for each in pending if torch.equal(each.ids[each.span_of(own)], ids)]
    if not same and is_training and len(unclaimed) == _MOST_UNCLAIMED:
        raise RuntimeError(f"over {_MOST_UNCLAIMED:,} lookups have awaited one step, {_WAY_OUT}")
    rows = [each.rows[each.span_of(own)] for each in same]
    if not all(torch.equal(each, rows[0]) for each in rows):
        raise RuntimeError(
            "the same ids were looked up twice with different outcomes, and an activation checkpoint "
            "does not say which lookup it is redoing; do the lookups outside the checkpoint"
        )
    for each in same:
        if table.stamps.are_after(rows[0], each.time).any():
            raise RuntimeError(f"a row that was read has since gone to another id, {_WAY_OUT}")
        if (
            each.borrowed is not None
            and table.stamps.are_after(each.borrowed[each.span_of(own)], each.time).any()
        ):
            raise RuntimeError(
                f"a row that a missed id fell back to has since gone to a new id, {_WAY_OUT}, or use "
                "on_miss='zeros'"
            )
    return rows[0] if rows else None


def let_go(redone: Lookup) -> None:
    """Stop holding one lookup of which ``redone``, which has a graph, is a repeat."""
    unclaimed = redone.guard.unclaimed
    for each in reversed(unclaimed):
        if each.numbers == redone.numbers and torch.equal(each.ids, redone.ids):
            unclaimed.remove(each)
            return
