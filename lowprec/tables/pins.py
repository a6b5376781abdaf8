"""The rows that a gradient may still reach, which must not go to another id.

A row is pinned from its lookup until the graph is freed or its backward pass has run, and from then
until the gradient is applied or dropped. Whoever calls these methods holds the table's lock.

Only the training thread looks at ``.grad``: torch crashes if one thread reads it as another clears it.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.engine import version_of
from lowprec.kernels.devices import backend_of
from lowprec.tables.gradient import is_clear, without_rows
from lowprec.tables.loose import Claim, settle
from lowprec.tables.rowset import RowSet, is_among

_ANY_GRADIENT: Any = object()


class Lookup:
    """One table's share of a lookup that awaits its backward pass. It pins its rows while its graph lives."""

    __slots__ = ("__weakref__", "_rows", "borrowed", "ids", "is_stale", "span", "thread")

    def __init__(self, pins: "Pins", ids: Tensor, span: slice, rows: Tensor, borrowed: Tensor | None) -> None:
        self.ids, self._rows, self.span = ids, rows, span  # the whole group's, and where this table's are
        self.thread = threading.get_ident()
        self.borrowed = borrowed  # the rows that its misses fell back to, and -1 for the rest
        self.is_stale: Any = False  # whether one of those has since gone to a new id
        pins.lookups = [*filter(weakref.ref.__call__, pins.lookups), weakref.ref(self)]

    @property
    def rows(self) -> Tensor:
        return self._rows[self.span]


class Pins:
    """``is_replaced`` is set when the table's rows change hands wholesale, and a new ``Pins`` takes over."""

    def __init__(self, capacity: int) -> None:
        self.is_replaced = False
        self.lookups: list[weakref.ref[Lookup]] = []
        self.kept: list[Lookup] = []  # those that no graph is known to hold
        self.held = RowSet(capacity)  # rows whose gradient is in `.grad`, or on its way there
        self.claims: list[Claim] = []  # rows whose gradient `torch.autograd.grad` has returned
        self.backward: Callable[[], Any] = type(None)  # returns the backward pass that is under way
        self.awaits_backward = True  # whether it must hear even of a backward pass that pins nothing
        self._thread: int | None = None  # the last to have trained
        self._stale = RowSet(capacity)  # rows that went to new ids while `.grad` was this gradient:
        self._stale_in: Tensor | None = None

    @property
    def may_hold_rows(self) -> bool:
        """If this is false, ``rows`` would return None."""
        return bool(self.lookups or self.held.parts or self.claims)

    def rows(self, weight: Tensor, device: torch.device) -> Tensor | None:
        """Return the pinned rows, with repeats and -1 among them, or None if there are none."""
        if not (self.lookups or self.held.parts or self.claims):
            return None
        if self._thread == threading.get_ident():
            self._release_if_cleared(weight)
        if self.claims:
            version = version_of(weight)  # if it has moved, the gradient has been applied by hand
            self.claims = [claim for claim in self.claims if claim.is_live and claim.version == version]
        holders: list[Any] = [*self._live(), *self.claims]
        parts = [each.rows.to(device) for each in holders]
        parts += [self.held.rows(device)] if self.held.parts else []
        return torch.cat(parts) if parts else None

    def on_backward(self, lookup: Lookup, weight: Tensor, backward: Any, is_last: bool) -> None:
        """Prepare for the gradient of ``lookup``, in a pass that lasts while ``backward`` is true."""
        self._thread = lookup.thread  # it waits, if a device's thread is running the pass
        if not self.backward():
            if self.held.parts:
                self._release_if_cleared(weight)
            self.backward = weakref.ref(backward)
        if self._stale.parts:
            self._purge(weight)
        if is_last:
            self.lookups = list(filter(weakref.ref(lookup).__ne__, self.lookups))
            self.kept = [each for each in self.kept if each is not lookup] if self.kept else []

    def on_unpinned_backward(self, weight: Tensor) -> None:
        """Prepare for a gradient in a table whose rows change hands only between steps."""
        self._thread, self.awaits_backward = self._thread or threading.get_ident(), False
        if self._stale.parts:
            self._purge(weight)

    def before_averaging(self, weight: Tensor) -> None:
        """Make ``weight.grad`` fit for other ranks, and for being replaced with their average."""
        self._thread = self._thread or threading.get_ident()  # a rank may get a gradient with no lookup
        if self._stale.parts:
            self._purge(weight)
        for claim in self.claims:
            if claim.is_live:
                claim.keep()

    def before_step(self, weight: Tensor) -> None:
        """Make ``weight.grad`` fit for an optimizer."""
        self._thread = threading.get_ident()
        if self._stale.parts:
            self._purge(weight)
        if self.claims:
            settle(weight.grad)

    def after_step(self) -> None:
        """Release the rows whose gradient an optimizer has applied."""
        for claim in self.claims:
            claim.release()
        self.held.parts, self.kept, self.claims = [], [], []

    def on_reuse(self, weight: Tensor, rows: Tensor, may_have_gradient: bool) -> None:
        """Note that ``rows`` have new values, and that what ``.grad`` has for them is not their new ids'.

        This may be any thread, so ``.grad`` is left for the training thread to mend.
        """
        for lookup in self._live() if self.lookups else ():
            if lookup.borrowed is not None:
                lookup.is_stale = is_among(lookup.borrowed.to(rows.device), rows).any() | lookup.is_stale
        if not may_have_gradient or self._thread is None:
            return
        can_look = self._thread == threading.get_ident() and not self.backward()
        if (gradient := weight.grad if can_look else _ANY_GRADIENT) is not None:
            if self._stale_in is not gradient and self._stale_in is not _ANY_GRADIENT:
                self._stale.parts = self._stale.parts if gradient is _ANY_GRADIENT else []
                self._stale_in = gradient
            self._stale.add(rows)
            self.awaits_backward = True

    def on_spill(self, count: Tensor) -> None:
        """Note that ``count`` free rows have new values. A miss may have fallen back to any of them."""
        for lookup in self._live():
            if lookup.borrowed is not None:
                lookup.is_stale = (count > 0) | lookup.is_stale

    def replay(self, ids: Tensor) -> Lookup | None:
        """Return the lookup that an activation checkpoint is redoing.

        An id that missed then may have been inserted since, and must miss again.
        """
        same = [lookup for lookup in self._live() if torch.equal(lookup.ids[lookup.span], ids)]
        if not all(torch.equal(lookup.rows, same[0].rows) for lookup in same):
            raise RuntimeError(
                "the same ids were looked up twice with different outcomes, and an activation checkpoint "
                "does not say which lookup it is redoing; do the lookups outside the checkpoint"
            )
        if any(lookup.is_stale for lookup in same):
            raise RuntimeError(
                "a row that a missed id fell back to has since gone to a new id, so an activation "
                "checkpoint cannot redo the lookup; do it outside the checkpoint, or use on_miss='zeros'"
            )
        return same[-1] if same else None

    def successor(self, capacity: int) -> "Pins":
        """Return the pins of a table in which each id that stays keeps its row, but no graph goes on."""
        pins = Pins(capacity)
        pins.claims, pins._thread, pins._stale_in = self.claims, self._thread, self._stale_in
        for old, new in ((self.held, pins.held), (self._stale, pins._stale)):
            if old.parts:
                new.add(old.rows(old.parts[-1].device))
        return pins

    def _live(self) -> list[Lookup]:
        return list(filter(None, map(weakref.ref.__call__, self.lookups)))

    def _release_if_cleared(self, weight: Tensor) -> None:
        if not self.held.parts or self.backward():  # during a backward pass, `.grad` lags behind
            return
        cleared = is_clear(weight.grad)
        if isinstance(cleared, Tensor) and backend_of(cleared.device) != "cpu":
            self.held.parts = [self.held.rows(cleared.device).masked_fill_(cleared, -1)]
        elif cleared:
            self.held.parts = []

    def _purge(self, weight: Tensor) -> None:
        gradient = weight.grad
        if gradient is not None and (self._stale_in is gradient or self._stale_in is _ANY_GRADIENT):
            weight.grad = without_rows(gradient, self._stale.rows(gradient.device))
        self._stale.parts, self._stale_in = [], None
