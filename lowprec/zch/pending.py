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
from lowprec.zch.rowset import RowSet


@dataclass(eq=False)
class Lookup:
    """A lookup that awaits its backward pass. Its graph keeps it alive."""

    owner: "Pending"
    number: int
    ids: Tensor
    rows: Tensor
    borrowed: Tensor | None  # the rows that its misses fell back to
    is_stale: bool = False  # one of those has since gone to a new id

    def on_backward(self) -> None:
        self.owner._finish(self)


class Pending:
    """Tracks lookups until their backward pass, and their gradients until a step or ``zero_grad``."""

    def __init__(self, capacity: int) -> None:
        self.is_replaced = False
        self._lookups: weakref.WeakValueDictionary[int, Lookup] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._held, self._in_use = RowSet(capacity), RowSet(capacity)
        self._graphless: set[Lookup] = set()
        self._weight: Tensor | None = None
        self._is_mid_backward = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Pending, (self._held.capacity,)  # a copy of a module has no graphs and no gradient

    @property
    def nbytes(self) -> int:
        return 2 * self._held.words.nbytes

    def grown(self, capacity: int) -> "Pending":
        """Return the same for a larger table, whose weight no graph refers to any more."""
        larger = Pending(capacity)
        larger._weight = self._weight
        larger._held.add(self._held.rows())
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
            if lookup.borrowed is not None and torch.isin(lookup.borrowed, rows).any():
                lookup.is_stale = True

    def stepped(self) -> None:
        """Note that an optimizer has applied the gradient."""
        self._held.clear()
        self._graphless.clear()

    @contextlib.contextmanager
    def protecting(self, rows: Tensor) -> Iterator[tuple[RowSet, RowSet]]:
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
        if self._held.maybe_any and self._weight is not None and _is_clear(self._weight.grad):
            self._held.clear()


def _is_clear(grad: Tensor | None) -> bool:
    if grad is None:
        return True
    if isinstance(grad, RowGradient) and not grad.is_built:
        return grad.is_empty
    return not grad._nnz() if grad.is_sparse else not grad.any()
