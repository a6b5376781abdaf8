"""Averaging a table's weight. An average is a deep copy, and its rows mean nothing without the ids."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from lowprec.integrations.patching import once, wrap_method
from lowprec.io import restore_table
from lowprec.io.snapshot import full_snapshot
from lowprec.tables.hand_averages import Original, have_same_ids
from lowprec.tables.memory.paging import pieces
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_form


class Averaged(nn.Module):
    """The part of a table's module that keeps an average from mixing up ids."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        watch_averages()
        new = memo[id(self)] = type(self).__new__(type(self))
        new.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        table_of(new).original = Original(table_of(new), table_of(self))
        return new


class AveragedMap(nn.Module):
    """A module that maps ids to the rows of another's table, and so has no weight of its own to average."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        watch_averages()
        super().__setstate__(state)

    def _prepare_to_follow(self, name: str, own: Self) -> Callable[[], None]:
        """Return what gives this copy the ids of ``own``, or raise if its rows would then mix two ids."""
        raise NotImplementedError


def watch_averages() -> None:
    """Have ``AveragedModel`` keep ids in step with the weights."""
    once(wrap_method, AveragedModel, "update_parameters", _with_ids, "averaging a ZCH table")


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
        maps = zip(
            _tables(self.module, AveragedMap).items(), _tables(model, AveragedMap).values(), strict=False
        )
        for follow in [average._prepare_to_follow(name, own) for (name, average), own in maps]:
            follow()
        used: dict[int, int] = {}
        for (_, average), own in pairs:
            extent = min(max(table_of(average).extent, table_of(own).extent), average.capacity)
            if table_of(average).extent < extent or any(average is each for _, each, _ in stale):
                _follow(average, own, extent)
            used |= dict.fromkeys([id(average.weight), id(own.weight)], table_of(own).extent)
        update_parameters(_UsedRows(self, used), _UsedRows(model, used))

    return update


class _UsedRows:
    """Shows a module to ``update_parameters`` without its tables' unused rows, which must stay untouched."""

    _shown: nn.Module
    _used: Mapping[int, int]

    def __init__(self, module: nn.Module, used: Mapping[int, int]) -> None:
        vars(self).update(_shown=module, _used=used)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._shown, name, value)

    @property
    def module(self) -> "_UsedRows":
        return _UsedRows(self._shown.get_submodule("module"), self._used)

    def parameters(self) -> Iterator[Tensor]:
        for weight in self._shown.parameters():
            is_part = id(weight) in self._used and self._used[id(weight)] < len(weight)
            yield weight.detach()[: self._used[id(weight)]] if is_part else weight


def check_keeps_rows(name: str, eviction: object) -> None:
    """Raise if a table evicts. Frameworks swap an average into the model by row, at any later time."""
    if eviction is not None:
        raise RuntimeError(
            f"cannot average {name}: its eviction policy gives rows to other ids between updates; "
            "average only the other modules, or put the table in eval mode before the average is made"
        )


def _check_can_follow(name: str, average: Any, own: Any) -> None:
    check_keeps_rows(name, table_of(own).policies.eviction)
    if average.capacity != own.capacity:
        raise RuntimeError(
            f"cannot average {name}: it has capacity {own.capacity:,} but its average has "
            f"{average.capacity:,}; grow both alike"
        )


def _follow(average: Any, own: Any, extent: int) -> None:
    """Give ``average`` the ids of ``own``. An id that is new to it starts from its present vector."""
    table, new = table_of(average), full_snapshot(table_of(own), extent)
    held, vectors = table.index.occupied().cpu(), new.rows["vectors"]
    is_kept = held & new.rows["occupied"][: len(held)]
    is_kept &= table.index.ids_of(slice(None)).cpu() == new.rows["ids"][: len(held)]
    for place, piece in pieces(saved_form(average.weight), len(held)):
        rows = is_kept[place].nonzero().view(-1)
        vectors[rows + place.start] = piece[rows].to(vectors.device)
    restore_table.prepare(table, new)()


def _tables(model: nn.Module, kind: type[nn.Module] = Averaged) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}
