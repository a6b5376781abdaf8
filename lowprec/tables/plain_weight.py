"""The weight of an fp32 ZCH table, and its views: plain tensors, but the table hears of their fills."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lowprec.integrations.optimizer_hooks import allow_foreach
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.tables import paged_state, weight_initialisers
from lowprec.tables.store import RowStore, zch_table_behind

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]
_OWN_MARKS = "_store", "_is_param"


class PlainWeight(Tensor):
    """The parameter, or a view of it. A copy of either is an ordinary tensor."""

    _store: Callable[[], RowStore | None]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(kind in (PlainWeight, Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        with no_subclass_functions():
            handler = None if torch.compiler.is_compiling() else _HANDLERS.get(func)
            if handler is not None and (result := handler(*args, **kwargs or {})) is not NotImplemented:
                return result
            return func(*args, **kwargs or {})

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self._ordinary().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return weight_initialisers.mark_as_copy(copy.deepcopy(self._ordinary(), memo))

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._ordinary())

    def _ordinary(self) -> Tensor:
        with no_subclass_functions():
            twin = (
                nn.Parameter(self.data, self.requires_grad) if isinstance(self, nn.Parameter) else self.data
            )
        vars(twin).update({name: value for name, value in vars(self).items() if name not in _OWN_MARKS})
        return twin


def as_rows(view: Tensor, store: RowStore) -> Tensor:
    """Return a view of an fp32 table's weight as a ``PlainWeight``."""
    rows = view.as_subclass(PlainWeight)
    rows._store = store.reference
    return rows


def watch_weight(store: RowStore) -> None:
    """Have a ZCH table hear of writes to its weight, and to that weight's views."""
    store.watch_views()
    if type(weight := store.weight) is nn.Parameter:
        once(allow_foreach, PlainWeight)
        weight.__class__ = PlainWeight  # type: ignore[assignment]
        vars(weight)["_is_param"] = True  # as `nn.Parameter` marks any subclass


def _view(func: Callable[..., Tensor], tensor: Tensor, *args: object, **kwargs: object) -> Any:
    if not isinstance(tensor, PlainWeight):
        return NotImplemented
    view = func(tensor, *args, **kwargs)
    if view.grad_fn is not None:  # it cannot be written to, and its node must stay the one that torch made
        return view
    if (table := zch_table_behind(tensor)) is not None:
        return as_rows(view, table.store)
    return view.as_subclass(PlainWeight) if func is Tensor.detach else view  # `nn.Parameter` needs the class


def _clone(tensor: Tensor, **options: Any) -> Tensor:
    return weight_initialisers.mark_as_copy(tensor.clone(**options))


def _set_data(target: Tensor, source: Tensor) -> Any:
    weight_initialisers.check_copy(target, source)
    return NotImplemented


_VIEWS = [_GET_DATA, Tensor.T.__get__, Tensor.detach, Tensor.view, Tensor.view_as, Tensor.narrow]  # type: ignore[attr-defined]
_VIEWS += [Tensor.t, Tensor.transpose, Tensor.permute]
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **weight_initialisers.WRITES,
    **{func: partial(_view, func) for func in _VIEWS},
    **dict.fromkeys([Tensor.clone, torch.clone], _clone),
    _SET_DATA: _set_data,
    torch.full_like: paged_state.full_like,
}
PLAIN_TYPES.add(PlainWeight)
