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
from lowprec.tables.hand_averages import mark_as_clone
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
        return mark_as_clone(copy.deepcopy(self._ordinary(), memo), zch_table_behind(self))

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
    if view.grad_fn is None:
        view = view.as_subclass(PlainWeight)
    else:  # its node must stay the one that torch made
        view.__class__ = PlainWeight
    vars(view)["_store"] = store.reference
    return view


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
    if (table := zch_table_behind(tensor)) is not None:
        return as_rows(view, table.store)
    return view.as_subclass(PlainWeight) if func is Tensor.detach else view  # `nn.Parameter` needs the class


def _set_data(target: Tensor, source: Tensor) -> Any:
    weight_initialisers.check_copy(target, source)
    return NotImplemented


_VIEWS = [_GET_DATA, Tensor.T.__get__, Tensor.detach, Tensor.view, Tensor.view_as, Tensor.narrow]  # type: ignore[attr-defined]
_VIEWS += [Tensor.t, Tensor.transpose, Tensor.permute]
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **weight_initialisers.WRITES,
    **{func: partial(_view, func) for func in _VIEWS},
    _SET_DATA: _set_data,
    torch.full_like: paged_state.full_like,
}
PLAIN_TYPES.add(PlainWeight)
