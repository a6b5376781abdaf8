"""Optimizer state of a large ZCH table, made, saved and loaded without touching the rows that are unused.

It always has the table's whole shape. Only its first rows hold anything, and the rest are untouched zeros.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, SupportsIndex

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.integrations.autograd import version_of
from lowprec.integrations.module_hooks import has_state_dict_hook
from lowprec.integrations.tensors import disabled_torch_function
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP, Mapping, mapping_of, piece_length, untouched
from lowprec.tables.optimizer_state import is_per_row, plain
from lowprec.tables.store import zch_table_of

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

# How many rows of some state were loaded. The table may be given their ids later.
_LOADED_ROWS: "weakref.WeakKeyDictionary[Mapping, int]" = weakref.WeakKeyDictionary()


class PagedState(Tensor):
    """A plain tensor in every way, but that a pickle, a deep copy or a cast of it skips its unused rows."""

    __torch_function__ = disabled_torch_function

    _num_used: Callable[[], int]  # which holds until something writes to it

    @staticmethod
    def of(values: Tensor, num_used: Callable[[], int]) -> "PagedState":
        """Return an alias of ``values``."""
        with torch.inference_mode(False):
            state = values.data.as_subclass(PagedState)
        state._num_used = num_used
        return state

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """As ``Tensor.to``, with which torch casts the state that it loads."""
        used = used_rows(self)
        return self if (moved := used.to(*args, **kwargs)) is used else _rebuild(moved, len(self))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        used, mapping = used_rows(self), mapping_of(self)
        # torch saves all the memory that a view is part of.
        alone = used.clone() if mapping is None else mapping.tensor(used.shape, used.dtype)
        return _rebuild, (alone, len(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return _rebuild(used_rows(self), len(self))


def used_rows(state: Tensor) -> Tensor:
    """Return the first rows of ``state``, after which there are only zeros."""
    if type(state) is PagedState and not version_of(state):
        return state[: state._num_used()]
    end, size = len(state), piece_length(state)
    while end > 0 and not state[max(end - size, 0) : end].any():
        end -= size
    return state[: max(end, 0)]


def copied(table: "MappedTable", saved: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a copy of the ``saved`` state of a ZCH table, in the kind of memory that the table has."""
    if saved.is_sparse:
        saved = saved.coalesce()
        end = int(saved.indices()[0].max()) + 1 if saved.indices().numel() else 0
        used = saved.narrow_copy(0, 0, end).to_dense()
    else:
        used = used_rows(saved) if table.is_paged else saved
    state = table.new_state(saved.shape, dtype, len(used))
    state[: len(used)] = used
    if (mapping := mapping_of(state)) is not None:
        _LOADED_ROWS[mapping] = len(used)
    return state


def save_used_rows(optimizer: Optimizer) -> None:
    """Have the optimizer's state dicts give the state of large ZCH tables as ``PagedState``."""
    if not has_state_dict_hook(optimizer, _leave_out_unused_rows):
        optimizer.register_state_dict_post_hook(_leave_out_unused_rows, prepend=True)


def _leave_out_unused_rows(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for weight, number in zip(group["params"], saved_group["params"], strict=True):
            table = zch_table_of(weight)
            if table is not None and table.extent < table.capacity and number in saved["state"]:
                state = saved["state"][number]
                saved["state"][number] = {name: _as_saved(value, table) for name, value in state.items()}


def _as_saved(value: Any, table: "MappedTable") -> Any:
    # torch casts what it loads to the weight's dtype, so state that only reports fp16 must keep its class.
    if not is_per_row(value, table.store.weight.shape) or value.is_sparse or value.dtype == torch.float16:
        return value
    if (mapping := mapping_of(values := plain(value))) is None:
        return value
    least, reference = max(table.extent, _LOADED_ROWS.get(mapping, 0)), table.reference
    return PagedState.of(values, lambda: max(least, getattr(reference(), "extent", 0)))  # training may go on


def full_like(input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    """``torch.full_like`` of a large ZCH table's weight. Adagrad makes its state so, before any step."""
    if (table := zch_table_of(input)) is None or not (input.is_cpu and table.is_paged):
        return NotImplemented
    if fill_value == 0 and options.keys() <= {"memory_format"} and input.dtype == torch.float32:
        return PagedState.of(untouched(input.shape, input.dtype), lambda: 0)
    if plain(input) is input:  # an `SRTensor` checks all that is made in its shape
        check_fits(
            input.nbytes, "a tensor of the table's shape, such as an optimizer's state,", USE_SPARSE_STEP
        )
    return NotImplemented


def _rebuild(used: Tensor, num_rows: int) -> Tensor:
    """Return state of ``num_rows`` rows that starts with ``used``.

    Saved files call ``lowprec.tables.paged_state._rebuild``, so it must never move or change its arguments.
    """
    shape, count = (num_rows, *used.shape[1:]), len(used)
    state = untouched(shape, used.dtype) if used.is_cpu else used.new_zeros(shape)
    state[:count] = used
    return PagedState.of(state, lambda: count)


torch.serialization.add_safe_globals([_rebuild])
