"""What optimizers keep for each row: finding it, resetting it, and resizing it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.compat.tensors import sparse_indices, sparse_values
from lowprec.kernels.groups import fill_rows_
from lowprec.kernels.memory import empty_table
from lowprec.tables.gradient import RowGradient, without_rows
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP, pieces

# State that does not start at zero, and the option that it starts at: Adagrad's and Rprop's.
_STARTS = {"sum": "initial_accumulator_value", "step_size": "lr"}
_AVERAGE = "ax"  # ASGD's, which starts as the weight

PART_OF_ROWS = (
    "this parameter is a view into a table of 8 or 4 bits that is not a run of its whole rows, so it "
    "cannot be encoded alone; make the parameter from a clone of the view"
)


@dataclass
class Trainer:
    """An optimizer of a table. Ours declare the ``names`` of their state; others' is told by shape."""

    optimizer: Callable[[], Optimizer | None]
    group: dict[str, Any]
    names: Sequence[str] | None = None
    is_behind: bool = True  # whether its state may be older than the rows given out since the last step
    # If a state dict has been loaded since its last step: the ids that its state is for, which rows had
    # one, and how many of those rows have other ids now.
    former_ids: tuple[Tensor, Tensor] | None = None
    num_moved: int = 0


def trainer_of(optimizer: Optimizer, weight: Tensor) -> Trainer:
    """Return ``optimizer`` as a trainer of ``weight``, or raise if it is none."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, got {type(optimizer).__name__}")
    for group in optimizer.param_groups:
        if any(weight is parameter for parameter in group["params"]):
            return Trainer(lambda: optimizer, group)
    raise ValueError(
        f"this {type(optimizer).__name__} does not train the table; pass the optimizer that does"
    )


def is_per_row(value: Any, shape: Sequence[int]) -> bool:
    """Return whether a piece of optimizer state has an entry for each row of a table of ``shape``."""
    return isinstance(value, Tensor) and value.shape in (shape, (shape[0],), (shape[0], 1))


def split(trainer: Trainer, weight: Tensor, values: Tensor) -> tuple[list[tuple[Tensor, float]], list[str]]:
    """Return the state that a kernel can fill, each with its start, and the names of the rest."""
    optimizer, fills, others = trainer.optimizer(), [], []
    if optimizer is None or not (state := optimizer.state.get(weight)):
        return [], []
    shapes = weight.shape, weight.shape[:1], (weight.shape[0], 1)
    for name in list(state) if trainer.names is None else trainer.names:
        if not isinstance(value := state.get(name), Tensor) or value.shape not in shapes:
            continue
        if value.is_sparse or name == _AVERAGE or value.device != values.device:
            others += [name]
        else:
            start = trainer.group.get(_STARTS[name]) if name in _STARTS else 0.0
            fills += [
                (getattr(value, "stored", value), _start(trainer, name) if start is None else float(start))
            ]
    return fills, others


def reset(trainer: Trainer, weight: Tensor, rows: Tensor, names: Sequence[str] | None = None) -> None:
    """Give ``rows`` their starting state: all of it, or that under ``names``. A row of -1 is none."""
    optimizer = trainer.optimizer()
    state = {} if optimizer is None else optimizer.state.get(weight, {})
    for name in names or list(state):
        if not is_per_row(value := state[name], weight.shape):
            continue
        if value.is_sparse:
            state[name] = without_rows(value, rows.to(value.device))
        elif name == _AVERAGE:
            own = rows[rows >= 0].to(value.device)
            value[own] = weight.detach()[own].to(value.dtype)
        else:
            fill_rows_(plain(value).detach(), rows, _start(trainer, name))


def start_unused(trainer: Trainer, weight: Tensor, rows: slice) -> None:
    """Start the state of rows that were never used, and so hold zeros. State that was loaded there stays."""
    for state, start in split(trainer, weight, plain(weight))[0]:
        for _, piece in pieces(state.detach()[rows]) if start else ():
            piece.masked_fill_(piece == 0, start)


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
        rows = sparse_indices(tensor)[0]
        if len(sources):
            places = torch.arange(len(tensor), device=tensor.device).index_fill_(0, targets, capacity)
            rows = places.index_copy_(0, sources, targets)[rows]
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
    return holding(tensor, new)


def plain(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds the values of ``tensor``, which may be an ``SRTensor``."""
    return getattr(tensor, "stored", tensor)


def is_part_of_rows(tensor: Tensor) -> bool:
    """Return whether ``tensor`` is a view of packed rows that ``plain`` would give more or less than."""
    packing = getattr(vars(tensor).get("_settings"), "packing", None)
    return packing is not None and packing.view is not None


def holding(like: Any, values: Tensor) -> Tensor:
    """Return a tensor of the kind of ``like``, with its noise, that holds ``values``."""
    if plain(like) is like:
        return values
    names, settings = like.__tensor_flatten__()
    return like.__tensor_unflatten__(
        {name: getattr(like, name) for name in names} | {"stored": values}, settings
    )


def _start(trainer: Trainer, name: str) -> float:
    if (option := _STARTS.get(name)) is None:
        return 0.0
    if option in trainer.group:
        return float(trainer.group[option])
    return float(getattr(trainer.optimizer(), "defaults", {}).get(option, 0))
