"""Making and checking the tensors that an update keeps for a parameter."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowprec.integrations.dtensor import local_of, with_local
from lowprec.kernels.memory import empty_table
from lowprec.kernels.rules import Rule, Update, working_dtype
from lowprec.optim import capturable
from lowprec.tables import paged_state
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.optimizer_state import plain
from lowprec.tables.store import zch_table_of
from lowprec.tensor.subclass import SRTensor

_MAY_START_LATE = (Rule.MOMENTUM, Rule.NESTEROV, Rule.ROWWISE_ADAM)  # their momentum may have been turned on


def new_state(
    weight: Tensor, dtype: torch.dtype | None, update: Update, name: str, saved: Tensor | None = None
) -> Tensor:
    """Return the state ``name`` of ``weight``, with its starting value or a copy of ``saved``.

    Its ``dtype`` is by default the weight's ``state_dtype``. A large ZCH table's unused rows are not touched.
    """
    if saved is None:
        capturable.check_started(weight.device)
    own, dtype = local_of(weight), dtype_of_state(weight, dtype, update, name)
    shape = own.shape[:1] if update.is_rowwise(name) else own.shape
    if (table := zch_table_of(weight)) is None:
        if own.is_cpu:
            check_fits(shape.numel() * dtype.itemsize, "the optimizer's state", "use a row-wise optimizer")
        state = with_local(weight, empty_table(shape, dtype, weight.device))
        return state.fill_(update.start) if saved is None else state.copy_(plain(saved).to_dense())
    if saved is not None:
        return paged_state.copied(table, plain(saved), dtype)
    state = table.new_state(shape, dtype, table.extent)
    state[: table.extent] = update.start
    return state


def dtype_of_state(weight: Tensor, dtype: torch.dtype | None, update: Update, name: str) -> torch.dtype:
    """Return the dtype of the state ``name``, given the one that was asked for, if any."""
    own = local_of(weight)
    dtype = dtype or (own._settings.state_dtype if isinstance(own, SRTensor) else torch.float32)
    # bf16 could not count a row's steps, and would save row-wise Adam's second moment only two bytes.
    if dtype == torch.float32 or (update.is_rowwise(name) and update.rule != Rule.ROWWISE_ADAGRAD):
        return working_dtype(plain(own))
    return dtype


def check_state(update: Update, weight: Tensor, state: Mapping[str, Tensor]) -> None:
    """Raise unless ``state`` is new, or is what ``update`` keeps for ``weight``."""
    for name in update.states:
        value, shape = state.get(name), weight.shape[:1] if update.is_rowwise(name) else weight.shape
        may_be_missing = update.rule in _MAY_START_LATE and not update.is_rowwise(name)
        if value is None and not may_be_missing and state.get("step"):
            raise ValueError(f"the optimizer's state has no {name!r}; was it saved by another optimizer?")
        if value is not None and value.shape != shape:
            raise ValueError(
                f"the optimizer's {name!r} has shape {tuple(value.shape)}, but a parameter of shape "
                f"{tuple(weight.shape)} needs {tuple(shape)}; to resize a ZCH table, pass the "
                "optimizer to its grow() or load()"
            )
