"""Averaging a table's weight. An average is a deep copy, and its rows mean nothing without the ids."""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lowprec.compat.hooks import once, wrap_method
from lowprec.tables.zch_table import table_of
from lowprec.zch import transfer

# For each deep copy of an empty table: the original, and the copy's first row as it was made.
_EMPTY_COPIES: "weakref.WeakKeyDictionary[nn.Module, tuple[weakref.ref[Any], Tensor]]" = (
    weakref.WeakKeyDictionary()
)


class Averaged(nn.Module):
    """The part of a table's module that keeps an average from being saved without ids."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        once(wrap_method, AveragedModel, "update_parameters", _with_ids, "averaging a ZCH table")
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        if _is_empty(new):
            _EMPTY_COPIES[new] = weakref.ref(self), _first_row(new)
        return new

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self in _EMPTY_COPIES and _is_empty(self):
            reference, first_row = _EMPTY_COPIES[self]
            original = reference()
            has_ids = original is not None and not original.weight.is_meta and original.num_ids
            if has_ids and not torch.equal(first_row, _first_row(self)):
                raise RuntimeError(
                    f"{prefix.rstrip('.') or 'this table'} is a copy of a ZCH table whose weight has been "
                    "written to, as an average is, but it has none of the ids; average with "
                    "torch.optim.swa_utils.AveragedModel, which copies them too"
                )
        super()._save_to_state_dict(destination, prefix, keep_vars)


def _with_ids(update_parameters: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update_parameters)
    def update(self: AveragedModel, model: nn.Module) -> None:
        # The model may be in a wrapper, such as DDP, so tables are paired by their order.
        pairs = list(zip(_tables(self.module).items(), _tables(model).values(), strict=False))
        stale = [(name, average, own) for (name, average), own in pairs if not _have_same_ids(average, own)]
        for name, average, own in stale:
            _check_can_follow(name or "the model", average, own)
        for _, average, own in stale:
            _follow(average, own)
        update_parameters(self, model)

    return update


def _check_can_follow(name: str, average: Any, own: Any) -> None:
    # Frameworks swap the average into the model by row, at any time after its last update.
    if table_of(own).policies.eviction is not None:
        raise RuntimeError(
            f"cannot average {name}: its eviction policy gives rows to other ids between updates; "
            "average only the other modules, or put the table in eval mode before the average is made"
        )
    if average.capacity != own.capacity:
        raise RuntimeError(
            f"cannot average {name}: it has capacity {own.capacity:,} but its average has "
            f"{average.capacity:,}; grow both alike"
        )


def _follow(average: Any, own: Any) -> None:
    """Give ``average`` the ids of ``own``. An id that is new to it starts from its present vector."""
    old, new = transfer.state_of(table_of(average), copy=False), transfer.state_of(table_of(own))
    rows = (old["occupied"] & new["occupied"] & (old["ids"] == new["ids"])).nonzero().view(-1)
    new["weight"] = new["weight"].to(old["weight"].device)
    new["weight"][rows] = old["weight"][rows]
    transfer.install(table_of(average), transfer.check(table_of(average), new))


def _have_same_ids(*modules: Any) -> bool:
    a, b = (transfer.state_of(table_of(module), copy=False) for module in modules)
    return torch.equal(a["occupied"], b["occupied"]) and torch.equal(
        *(s["ids"][a["occupied"]] for s in (a, b))
    )


def _tables(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Averaged)}


def _is_empty(module: Any) -> bool:
    return not module.weight.is_meta and module.num_ids == 0


def _first_row(module: Any) -> Tensor:
    return table_of(module).store.values[:1].to("cpu", copy=True)
