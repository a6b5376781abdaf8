"""What optimizers keep for each row: finding it, resetting it, and resizing it."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.integrations.autograd import version_of
from lowprec.integrations.tensors import sparse_indices, sparse_values
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.groups import fill_rows_
from lowprec.kernels.memory import empty_table
from lowprec.tables.gradients.row_gradient import RowGradient, drop_rows_, with_moved_rows
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP, pieces

# State that does not start at zero, and the option that it starts at: Adagrad's and Rprop's.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}
_AVERAGE = "ax"  # ASGD's, which starts as the weight
_DEEPEST = 4  # levels of nesting that are searched for state

PART_OF_ROWS = (
    "this parameter is a view into a table of 8 or 4 bits that is not a run of its whole rows, so it "
    "cannot be encoded alone; make the parameter from a clone of the view"
)


class Trainer:
    """An optimizer of a table. Ours declare the ``names`` of their state; others' is told by shape.

    Attributes:
        is_behind: Whether its state may be older than the rows that have changed hands since the last step.
        former_ids: If the table has been loaded since its last step: the ids that its state is for, and which
            rows had one.
    """

    def __init__(
        self,
        optimizer: Callable[[], Optimizer | None],
        group: dict[str, Any],
        weight: Tensor,
        names: Sequence[str] | None = None,
    ) -> None:
        self.optimizer, self.group, self.weight, self.names = optimizer, group, weight, names
        self.is_behind = True
        self.former_ids: tuple[Tensor, Tensor] | None = None
        self._noted: list[tuple[int, int]] | None = None
        self._noted_step = 0

    def fills(self) -> tuple[list[tuple[Tensor, float]], bool]:
        """Return the state that a kernel can fill, each with its start, and whether there is any other."""
        fills, has_others = [], False
        for name, value in self.by_row():
            if self._is_filled(name, value):
                fills.append((plain(value), self._start(name)))
            else:
                has_others = True
        return fills, has_others

    def everything(self) -> list[tuple[Tensor, float]]:
        """Return all that ``fills`` chooses from."""
        return [(plain(value), self._start(name)) for name, value in self._tensors()]

    def by_row(self) -> list[tuple[str, Tensor]]:
        """Return each tensor of its state that has an entry for each row, with its name."""
        shape, found = self.weight.shape, []
        for name, value in self._tensors():
            if is_per_row(value, shape):
                found.append((name, value))
            elif value.shape == (shape.numel(),) and value.layout == torch.strided and value.is_contiguous():
                found.append((name, value.view(shape)))
        return found

    def reset(self, rows: Tensor) -> None:
        """Give ``rows`` their starting state. A row of -1 is none."""
        was_its_own = self.has_own_state()
        for name, value in self.by_row():
            if value.is_sparse or isinstance(value, RowGradient):
                drop_rows_(value, rows.to(value.device))
            elif name == _AVERAGE:
                own = rows[rows >= 0].to(value.device)
                value[own] = self.weight.detach()[own].to(value.dtype)
            else:
                fill_rows_(plain(value).data, rows, self._start(name))
        if was_its_own:
            self.note_state()

    def start_unused(self, rows: slice) -> None:
        """Start the state of rows that were never used, and so hold zeros. What was loaded there stays."""
        for state, start in self.fills()[0]:
            for _, piece in pieces(state.data[rows]) if start else ():
                piece.masked_fill_(piece == 0, start)

    def note_state(self) -> None:
        """Note that the state is as a step, or lowprec, has left it."""
        self._noted, self._noted_step = self._versions(), self._step()

    def has_own_state(self) -> bool:
        """Return whether nobody has loaded the state, or written to it, since it was noted or stepped.

        ``lowprec.optim`` does not note each step, so its count of them tells.
        """
        has_stepped = self._noted is not None and self._step() > self._noted_step
        return has_stepped or self._noted == self._versions()

    def check_can_reset(self) -> None:
        """Raise if there is state that follows the rows, in a form in which one row's cannot be found."""
        (rows, width), optimizer = self.weight.shape, self.optimizer()
        cause = "a history of whole steps" if isinstance(optimizer, torch.optim.LBFGS) else ""
        for name, value in self._tensors():
            is_by_row = is_per_row(value, (rows, width)) or value.shape == (rows * width,)
            is_coded = is_by_row and value.dtype in (torch.uint8, torch.int8)
            if is_coded or not (is_by_row or value.numel() < rows or {*value.shape} <= {1, width}):
                cause = f"{name!r} as {value.dtype} of shape {tuple(value.shape)}"
        if cause:
            raise RuntimeError(
                f"{type(optimizer).__name__} keeps {cause}, in which a row of a ZCH table cannot be reset, "
                "so a new id would train with an evicted id's state; give tables that evict another optimizer"
            )

    def _tensors(self) -> list[tuple[str, Tensor]]:
        optimizer = self.optimizer()
        state = {} if optimizer is None else optimizer.state.get(self.weight, {})
        if self.names is not None:
            return [(name, value) for name in self.names if (value := state.get(name)) is not None]
        return [
            (name, tensor)
            for name, value in list(state.items())
            for tensor in _tensors_in(value, self.weight)
        ]

    def _step(self) -> int:
        optimizer = None if self.names is None else self.optimizer()
        step = None if optimizer is None else optimizer.state.get(self.weight, {}).get("step")
        return step if type(step) is int else 0

    def _versions(self) -> list[tuple[int, int]]:
        return [(id(value), version_of(value)) for _, value in self._tensors() if value.dim()]

    def _is_filled(self, name: str, value: Tensor) -> bool:
        is_plain = type(plain(value)) in PLAIN_TYPES and not value.is_sparse
        return is_plain and name != _AVERAGE and value.device == self.weight.device

    def _start(self, name: str) -> float:
        if (option := _STARTS.get(name)) is None:
            return 0.0
        if option in self.group:
            return float(self.group[option])
        return float(getattr(self.optimizer(), "defaults", {}).get(option, 0))


def trainer_of(optimizer: Optimizer, weight: Tensor) -> Trainer:
    """Return ``optimizer`` as a trainer of ``weight``, or raise if it is none."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        if any(weight is parameter for parameter in group["params"]):
            return Trainer(lambda: optimizer, group, weight)
    raise ValueError(
        f"this {type(optimizer).__name__} does not train the table; pass the optimizer that does"
    )


def is_per_row(value: object, shape: Sequence[int]) -> bool:
    """Return whether a piece of optimizer state has an entry for each row of a table of ``shape``."""
    return isinstance(value, Tensor) and value.shape in (shape, (shape[0],), (shape[0], 1))


def resized(tensor: Tensor, capacity: int, moves: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """Return a per-row tensor with ``capacity`` rows, zero where they are new.

    ``moves`` gives rows past the new end, ascending, and the rows that take their contents.
    """
    shape = (capacity, *tensor.shape[1:])
    none = torch.empty(0, dtype=torch.int64, device="cpu")
    sources, targets = (rows.to(tensor.device) for rows in moves or (none, none))

    def moved(rows: Tensor) -> Tensor:
        if not len(sources):
            return rows
        places = torch.arange(len(tensor), device=tensor.device).index_fill_(0, targets, capacity)
        return places.index_copy_(0, sources, targets)[rows]

    if isinstance(tensor, RowGradient):
        if not tensor.is_built:
            return with_moved_rows(tensor, capacity, moved)
        tensor = tensor.built()
    if tensor.is_sparse:
        rows = moved(sparse_indices(tensor)[0])
        kept = rows < capacity
        return torch.sparse_coo_tensor(
            rows[kept][None], sparse_values(tensor)[kept], shape, check_invariants=False
        )
    old = plain(tensor).detach()
    if old.is_cpu:
        nbytes = capacity * old.shape[1:].numel() * old.element_size()
        check_fits(nbytes, "a dense gradient, or a torch.optim optimizer's state,", USE_SPARSE_STEP)
    new = empty_table((capacity, *old.shape[1:]), old.dtype, old.device)
    new[: len(old)], new[len(old) :] = old[:capacity], 0
    new[targets] = old[sources]
    return wrapped_like(tensor, new)


def plain(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds the values of ``tensor``, which may be an ``SRTensor``."""
    return getattr(tensor, "stored", tensor)


def is_part_of_rows(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a view of packed rows that ``plain`` would give more or less than."""
    packing = getattr(vars(tensor).get("_settings"), "packing", None)
    return packing is not None and packing.view is not None


def wrapped_like(like: Any, values: Tensor) -> Tensor:
    """Return a tensor of the kind of ``like``, with its noise, that holds ``values``."""
    if plain(like) is like:
        return values
    names, settings = like.__tensor_flatten__()
    return like.__tensor_unflatten__(
        {name: getattr(like, name) for name in names} | {"stored": values}, settings
    )


def _tensors_in(value: object, weight: Tensor, depth: int = _DEEPEST) -> list[Tensor]:
    """Return the tensors in a piece of state, which may be nested in containers or objects."""
    if isinstance(value, Tensor):
        return [] if value is weight else [value]
    if not depth or isinstance(value, (Optimizer, str, bytes)) or callable(value):
        return []
    if isinstance(value, Mapping):
        value = value.values()
    elif not isinstance(value, (list, tuple, deque)):
        value = getattr(value, "__dict__", {}).values()
    return [tensor for each in list(value) for tensor in _tensors_in(each, weight, depth - 1)]
