"""Averaging a table's weight. An average is a deep copy, and its rows mean nothing without the ids."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

from torch import nn
from torch.optim.swa_utils import AveragedModel

from lowprec.compat.hooks import once, wrap_method
from lowprec.tables.copies import Original, have_same_ids
from lowprec.tables.zch_table import table_of
from lowprec.zch import transfer


class Averaged(nn.Module):
    """The part of a table's module that keeps an average from mixing up ids."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        once(wrap_method, AveragedModel, "update_parameters", _with_ids, "averaging a ZCH table")
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        table_of(new).original = Original(table_of(new), table_of(self))
        return new


def _with_ids(update_parameters: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(update_parameters)
    def update(self: AveragedModel, model: nn.Module) -> None:
        # The model may be in a wrapper, such as DDP, so tables are paired by their order.
        pairs = list(zip(_tables(self.module).items(), _tables(model).values(), strict=False))
        stale = [
            (name, average, own)
            for (name, average), own in pairs
            if not have_same_ids(table_of(average), table_of(own))
        ]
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


def _tables(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Averaged)}
