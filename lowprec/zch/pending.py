"""The rows that autograd still refers to, which eviction must leave alone."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lowprec.tensor.gradient import RowGradient
from lowprec.zch.rowset import RowSet


@dataclass(eq=False)
class _Lookup:
    """A lookup that awaits its backward pass. Its graph keeps it alive."""

    owner: "Pending"
    number: int
    ids: Tensor
    rows: Tensor
    region: Any  # the same for all lookups under one non-reentrant activation checkpoint
    was_replayed: bool = False

    def on_backward(self) -> None:
        self.owner.hold(self.rows)
        self.was_replayed = False
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.owner.lookups.pop(self.number, None)


class Pending:
    """Tracks lookups until their backward pass, and their gradients until a step or ``zero_grad``."""

    def __init__(self, capacity: int) -> None:
        self.lookups: weakref.WeakValueDictionary[int, _Lookup] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._held, self._in_use = RowSet(capacity), RowSet(capacity)
        self._graphless: list[_Lookup] = []
        self._weight: Tensor | None = None
        self._backward_pass = -1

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

    def record(self, weight: Tensor, ids: Tensor, rows: Tensor) -> Callable[[], None] | None:
        """Note a lookup, and return what its backward pass must call."""
        # A reentrant checkpoint runs its first pass inside a Function, where both kinds of AD are off.
        has_no_graph = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        if not (torch.is_grad_enabled() or (has_no_graph and weight.requires_grad)):
            return None
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
        lookup = _Lookup(self, next(self._numbers), ids, rows, hooks and id(hooks[0]))
        self.lookups[lookup.number], self._weight = lookup, weight
        if has_no_graph:
            self._graphless.append(lookup)
        return lookup.on_backward

    def replay(self, ids: Tensor) -> Tensor | None:
        """Return the rows that these ids had in the forward pass that a checkpoint is redoing.

        An id that missed then may have been inserted since, and must miss again.
        """
        same = [x for x in list(self.lookups.values()) if not x.was_replayed and torch.equal(x.ids, ids)]
        if not same:
            return None
        # Regions are redone last to first, and each one from its start.
        region = [lookup for lookup in same if lookup.region == same[-1].region]
        if region[0].region is None and not all(torch.equal(x.rows, region[0].rows) for x in region):
            raise RuntimeError(
                "the same ids were looked up twice with different outcomes, and a reentrant checkpoint "
                "does not say which lookup it is redoing; pass use_reentrant=False"
            )
        region[0].was_replayed = True
        return region[0].rows

    def hold(self, rows: Tensor) -> None:
        """Keep ``rows`` until the gradient that they are about to join is applied or cleared."""
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass != self._backward_pass:  # later in one pass, `.grad` is not yet up to date
            self._release_if_cleared()
        self._backward_pass = backward_pass
        self._held.add(rows)

    def stepped(self) -> None:
        """Note that an optimizer has applied the gradient."""
        self._held.clear()
        self._graphless.clear()

    @contextlib.contextmanager
    def protecting(self, rows: Tensor) -> Iterator[tuple[RowSet, RowSet]]:
        """Yield two sets that cover ``rows`` and all that autograd refers to."""
        self._release_if_cleared()
        batches = [rows, *(lookup.rows for lookup in list(self.lookups.values()))]
        for batch in batches:
            self._in_use.add(batch)
        try:
            yield self._held, self._in_use
        finally:
            self._in_use.clear()

    def _release_if_cleared(self) -> None:
        if self._held.maybe_any and self._weight is not None and _is_clear(self._weight.grad):
            self._held.clear()


def _is_clear(grad: Tensor | None) -> bool:
    if grad is None:
        return True
    if isinstance(grad, RowGradient) and not grad.is_built:
        return grad.is_empty
    return not grad._nnz() if grad.is_sparse else not grad.any()
