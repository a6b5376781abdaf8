"""The weight of an fp32 ZCH table, and its views. They are plain tensors but for ``initialisers.WRITES``."""

import copy
from collections.abc import Callable
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lowprec.integrations.optimizer_hooks import allow_foreach
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.tables import initialisers, paged_state
from lowprec.tables.store import RowStore, zch_table_behind

_GET_DATA, _SET_DATA = Tensor.data.__get__, Tensor.data.__set__  # type: ignore[attr-defined]


def _call(_: type, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if not all(
        issubclass(kind, (PlainWeight, PlainRows)) or kind in (Tensor, nn.Parameter) for kind in types
    ):
        return NotImplemented
    with no_subclass_functions():
        handler = None if torch.compiler.is_compiling() else _HANDLERS.get(func)
        if handler is not None and (result := handler(*args, **kwargs or {})) is not NotImplemented:
            return result
        return func(*args, **kwargs or {})


class PlainWeight(nn.Parameter):
    """The parameter itself."""

    __torch_function__: Any = classmethod(_call)

    def __repr__(self) -> str:  # type: ignore[override]
        with no_subclass_functions():
            return repr(nn.Parameter(self.data, self.requires_grad))


class PlainRows(Tensor):
    """Its ``data``, or a run of its rows. A copy of one is a plain tensor."""

    __torch_function__: Any = classmethod(_call)
    _store: Callable[[], RowStore | None]

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(self.as_subclass(Tensor), memo)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.as_subclass(Tensor))


def as_rows(view: Tensor, store: RowStore) -> Tensor:
    """Return a view of an fp32 table's weight as ``PlainRows``."""
    rows = view.as_subclass(PlainRows)
    rows._store = store.reference
    return rows


def watch_weight(store: RowStore) -> None:
    """Have a ZCH table hear of writes to its weight, and to that weight's views."""
    store.watch_views()
    if type(store.weight) is nn.Parameter:
        once(allow_foreach, PlainWeight)
        store.weight.__class__ = PlainWeight


def _view(func: Callable[..., Tensor]) -> Callable[..., Any]:
    def view(tensor: Tensor, *index: object) -> Any:
        is_alike = all(map(initialisers.is_run, index))
        if not is_alike or (table := zch_table_behind(tensor)) is None:
            return NotImplemented
        return as_rows(func(tensor, *index), table.store)

    return view


def _clone(tensor: Tensor, **options: Any) -> Tensor:
    clone = tensor.clone(**options)
    vars(clone)["is_copy_of_rows"] = True  # so it may be copied back, however far training has gone
    return clone


def _set_data(target: Tensor, source: Tensor) -> Any:
    initialisers.check_copy(target, source)
    return NotImplemented


_HANDLERS: dict[Any, Callable[..., Any]] = {
    **initialisers.WRITES,
    **{func: _view(func) for func in (_GET_DATA, Tensor.detach, Tensor.__getitem__)},
    _SET_DATA: _set_data,
    Tensor.clone: _clone,
    torch.full_like: paged_state.full_like,
}
PLAIN_TYPES.update((PlainWeight, PlainRows))
