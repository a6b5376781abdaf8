"""The rows that autograd still refers to, which eviction must leave alone."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowprec.tensor.gradient import RowGradient
from lowprec.zch.rowset import RowMask, RowSet, is_among, row_set


@dataclass(eq=False)
class Lookup:
    """A lookup that awaits its backward pass. Its graph keeps it alive."""

    owner: "Pending"
    number: int
    ids: Tensor
    rows: Tensor
    borrowed: Tensor | None  # the rows that its misses fell back to, and on a device -1 for the rest
    is_stale: bool | Tensor = False  # one of those has since gone to a new id

    def on_backward(self) -> None:
        self.owner._finish(self)


class Pending:
    """Tracks lookups until their backward pass, and their gradients until a step or ``zero_grad``.

    ``home`` is the device of a ``DeviceDirectory``. There, only ``replay`` waits for it.
    """

    def __init__(self, capacity: int, home: torch.device | None = None) -> None:
        self.is_replaced = False
        self._lookups: weakref.WeakValueDictionary[int, Lookup] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._held, self._in_use = row_set(capacity, home), row_set(capacity, home)
        self._graphless: set[Lookup] = set()
        self._weight: Tensor | None = None
        self._is_mid_backward = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pending, (self._held.capacity,)  # a copy of a module has no graphs and no gradient

    @property
    def nbytes(self) -> int:
        return 2 * self._held.nbytes

    def move(self, home: torch.device | None) -> None:
        """Follow the directory to ``home``."""
        capacity, device = self._held.capacity, home or "cpu"
        self._held, self._in_use = row_set(capacity, home, self._held), row_set(capacity, home)
        for lookup in list(self._lookups.values()):
            lookup.ids, lookup.rows = lookup.ids.to(device), lookup.rows.to(device)
            lookup.borrowed = None if lookup.borrowed is None else lookup.borrowed.to(device)
            lookup.is_stale = bool(lookup.is_stale)

    def grown(self, capacity: int, home: torch.device | None) -> "Pending":
        """Return the same for a larger table, whose weight no graph refers to any more."""
        larger = Pending(capacity, home)
        larger._weight, larger._held = self._weight, row_set(capacity, home, self._held)
        return larger

    def check_current(self) -> None:
        """Raise if the rows of the lookups made under this object may now belong to other ids."""
        if self.is_replaced:
            raise RuntimeError(
                "a ZCH table was loaded, grown or reset between a lookup and its backward pass; "
                "do that between steps"
            )

    def record(
        self, weight: Tensor, ids: Tensor, rows: Tensor, borrowed: Tensor | None, training: bool
    ) -> Lookup | None:
        """Note a lookup, if a backward pass may follow."""
        self._is_mid_backward = False
        # A reentrant checkpoint runs its first pass inside a Function, where both kinds of AD are off.
        has_no_graph = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if not (torch.is_grad_enabled() or (has_no_graph and training and weight.requires_grad)):
            return None
        lookup = Lookup(self, next(self._numbers), ids, rows, borrowed)
        self._lookups[lookup.number], self._weight = lookup, weight
        if has_no_graph:
            self._graphless.add(lookup)
        return lookup

    def replay(self, ids: Tensor) -> Lookup | None:
        """Return the lookup that an activation checkpoint is redoing.

        An id that missed then may have been inserted since, and must miss again.
        """
        same = [lookup for lookup in list(self._lookups.values()) if torch.equal(lookup.ids, ids)]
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

    def refilled(self, rows: Tensor) -> None:
        """Note that ``rows`` have new values."""
        for lookup in list(self._lookups.values()):
            if lookup.borrowed is None:
                continue
            if isinstance(self._held, RowMask):
                lookup.is_stale = is_among(lookup.borrowed, rows).any() | lookup.is_stale
            elif torch.isin(lookup.borrowed, rows).any():
                lookup.is_stale = True

    def stepped(self) -> None:
        """Note that an optimizer has applied the gradient."""
        self._held.clear()
        self._graphless.clear()

    @contextlib.contextmanager
    def protecting(self, rows: Tensor) -> Iterator[tuple[RowSet | RowMask, RowSet | RowMask]]:
        """Yield two sets that cover ``rows`` and all that autograd refers to."""
        self._release_if_cleared()
        for batch in (rows, *(lookup.rows for lookup in list(self._lookups.values()))):
            self._in_use.add(batch)
        try:
            yield self._held, self._in_use
        finally:
            self._in_use.clear()

    def _finish(self, lookup: Lookup) -> None:
        """Keep a lookup's rows until the gradient that they are about to join is applied or cleared."""
        self.check_current()
        if not self._is_mid_backward:  # once a backward pass is under way, `.grad` lags behind it
            self._release_if_cleared()
        self._is_mid_backward = True
        self._held.add(lookup.rows)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self._lookups.pop(lookup.number, None)
            self._graphless.discard(lookup)

    def _release_if_cleared(self) -> None:
        if not self._held.maybe_any or self._weight is None:
            return
        is_clear = _is_clear(self._weight.grad)
        if isinstance(is_clear, Tensor) and isinstance(self._held, RowMask):
            self._held.flags.mul_(~is_clear)
        elif is_clear:
            self._held.clear()


def _is_clear(grad: Tensor | None) -> bool | Tensor:
    if grad is None:
        return True
    if isinstance(grad, RowGradient) and not grad.is_built:
        return grad.is_empty
    return not grad._nnz() if grad.is_sparse else ~grad.any()
