"""What optimizers and gradients keep for each row, and how it follows the row's id."""

import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowprec.kernels.devices import backend_of
from lowprec.kernels.host import idmap_for
from lowprec.kernels.memory import empty_table, mark_changed
from lowprec.tensor.gradient import RowGradient
from lowprec.tensor.subclass import SRTensor, storage_of, wrap
from lowprec.zch.rowset import RowSet, is_among, row_set

# By the id of the weight, which each tracker holds.
_TRACKERS: "weakref.WeakValueDictionary[int, StateTracker]" = weakref.WeakValueDictionary()


class StateTracker:
    """Resets the optimizer state of a row when it goes to a new id, with no call from the user.

    A global hook introduces each optimizer at its first step. Until then, rows wait in a set.
    """

    def __init__(self, capacity: int, home: torch.device | None = None) -> None:
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unstepped = row_set(capacity, home)
        self._weight: Tensor | None = None
        self._on_step: Callable[[], None] = lambda: None

    def __reduce__(self) -> tuple[Any, ...]:
        return StateTracker, (self._unstepped.capacity,)

    @property
    def nbytes(self) -> int:
        return self._unstepped.nbytes

    def watch(self, weight: Tensor, on_step: Callable[[], None]) -> None:
        """Call ``on_step`` after any optimizer updates ``weight``."""
        if weight is not self._weight:
            if _TRACKERS.get(id(weight), self) is not self:
                raise RuntimeError(
                    "two ZCH tables share one weight, and each would give its rows to different ids; "
                    "use the same module in both places instead"
                )
            _install_hooks()
            _TRACKERS.pop(id(self._weight), None)
            _TRACKERS[id(weight)], self._weight = self, weight
            self.optimizers.clear()
        self._on_step = on_step

    def reset(self, weight: Tensor, rows: Tensor) -> None:
        """Return ``rows`` to the state that they would have in a new optimizer."""
        self._unstepped.add(rows)
        for optimizer in self.optimizers:
            reset_state(optimizer, weight, rows)

    def meet(self, optimizer: Optimizer, weight: Tensor) -> None:
        """Bring an optimizer up to date with the rows given out since the last step."""
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            if self._unstepped.maybe_any and optimizer.state.get(weight):
                reset_state(optimizer, weight, self._unstepped.rows())

    def move(self, home: torch.device | None) -> None:
        """Follow the directory to ``home``."""
        self._unstepped = row_set(self._unstepped.capacity, home, self._unstepped)

    def restart(self, capacity: int, home: torch.device | None) -> None:
        """Forget the waiting rows, since the table's contents have been replaced."""
        self._unstepped = row_set(capacity, home)

    def _stepped(self) -> None:
        self._unstepped.clear()
        self._on_step()


def group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    """Return the parameter group of ``weight``, or raise if the optimizer does not train it."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        if any(weight is parameter for parameter in group["params"]):
            return group
    raise ValueError(
        f"this {type(optimizer).__name__} does not train the table; pass the optimizer that does"
    )


def is_per_row(value: Any, shape: Sequence[int]) -> bool:
    """Return whether a piece of optimizer state has an entry for each row of a table of ``shape``."""
    return isinstance(value, Tensor) and tuple(value.shape) in (tuple(shape), (shape[0],), (shape[0], 1))


def reset_state(optimizer: Optimizer, weight: Tensor, rows: Tensor) -> None:
    """Give ``rows`` their starting state in ``optimizer``. On a device, -1 is no row."""
    state, shape = optimizer.state.get(weight, {}), weight.shape
    for name, value in state.items():
        if not is_per_row(value, shape):
            continue
        own = _moved(rows, value.device)
        if value.is_sparse:
            state[name] = without_rows(value, rows)
        elif name == "ax":  # ASGD's average of the weights
            own = own[own >= 0]
            value[own] = weight.detach()[own].to(value.dtype)
        elif name in _STARTS:
            group = group_of(optimizer, weight)
            start = group.get(_STARTS[name], optimizer.defaults.get(_STARTS[name], 0))
            _fill_rows(storage_of(value), own, float(start))
        else:
            _fill_rows(storage_of(value), own, 0)


# State that does not start at zero, and the option that it starts at: Adagrad's and Rprop's.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}


def without_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return a gradient or a sparse buffer with ``rows`` zeroed. A dense one is changed in place."""
    rows = _moved(rows, tensor.device)
    if not (tensor.is_sparse or (isinstance(tensor, RowGradient) and not tensor.is_built)):
        _fill_rows(tensor.to_dense(), rows, 0)
        return tensor
    if backend_of(tensor.device) != "cpu":
        return _masked(tensor, rows)
    dropped = RowSet(len(tensor))
    dropped.add(rows)
    if isinstance(tensor, RowGradient):
        entries = tensor.entries()
        is_dropped = dropped.contains(entries.rows)
        return RowGradient.of(tensor, entries._replace(rows=entries.rows.masked_fill(is_dropped, -1)))
    kept = ~dropped.contains(tensor._indices()[0])
    return torch.sparse_coo_tensor(
        tensor._indices()[:, kept], tensor._values()[kept], tensor.shape, check_invariants=False
    )


def _masked(tensor: Tensor, rows: Tensor) -> Tensor:
    """Blank the entries of ``rows``, since to leave them out the host would have to count them."""
    if isinstance(tensor, RowGradient):
        if tensor.is_empty:
            return tensor
        entries = tensor.entries()
        kept = entries.rows.masked_fill(is_among(entries.rows.contiguous(), rows), -1)
        return RowGradient.of(tensor, entries._replace(rows=kept))
    indices, values = tensor._indices(), tensor._values()
    is_dropped = is_among(indices[0].contiguous(), rows).view(-1, *[1] * (values.dim() - 1))
    return torch.sparse_coo_tensor(
        indices, values.masked_fill(is_dropped, 0), tensor.shape, device=tensor.device, check_invariants=False
    )


def _fill_rows(tensor: Tensor, rows: Tensor, value: float) -> None:
    if backend_of(tensor.device) == "cpu":
        tensor.index_fill_(0, rows, value)
    else:
        idmap_for(tensor.device).fill_rows_(tensor, rows, value)
        mark_changed(tensor)


def _moved(rows: Tensor, device: torch.device) -> Tensor:
    """Return ``rows`` on ``device``. Any -1 stays behind, since the CPU would take it for the last row."""
    return rows if rows.device == device else rows[rows >= 0].to(device)


def resized(tensor: Tensor, capacity: int, moves: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """Return a per-row tensor with ``capacity`` rows, zero where they are new.

    ``moves`` gives rows past the new end, ascending, and the rows that take their contents.
    """
    shape = (capacity, *tensor.shape[1:])
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    sources, targets = (rows.to(tensor.device) for rows in moves or (none, none))
    if isinstance(tensor, RowGradient):
        tensor = tensor.to_dense() if tensor.is_built else tensor.to_sparse()
    if tensor.is_sparse:
        places = torch.arange(len(tensor), device=tensor.device).index_fill_(0, targets, capacity)
        places.index_copy_(0, sources, targets)
        rows = places[tensor._indices()[0]]
        kept = rows < capacity
        return torch.sparse_coo_tensor(
            rows[kept][None], tensor._values()[kept], shape, check_invariants=False
        )
    old = storage_of(tensor).detach()
    new = empty_table(shape, old.dtype, old.device)
    new[: len(old)], new[len(old) :] = old[:capacity], 0
    new[targets] = old[sources]
    return wrap(new, tensor._stream, tensor._settings) if isinstance(tensor, SRTensor) else new


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _tracked(optimizer: Optimizer) -> Iterable[tuple[StateTracker, Tensor]]:
    for group in optimizer.param_groups if _TRACKERS else ():
        for parameter in group["params"]:
            if tracker := _TRACKERS.get(id(parameter)):
                yield tracker, parameter


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, *_: Any) -> None:
    for tracker, weight in _tracked(optimizer):
        tracker.meet(optimizer, weight)


@torch._disable_dynamo
def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for tracker, _weight in _tracked(optimizer):
        tracker._stepped()
