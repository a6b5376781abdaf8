"""What a write to the whole of a ZCH table's weight means, since most of its rows have no id yet.

A fill sets how ids start. A write that would be lost, or would give ids the vectors of others, raises.
"""

import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from lowprec.tables.optimizer_state import plain
from lowprec.tables.starting_values import Start
from lowprec.tables.store import zch_table_behind

_SAMPLE = 256  # rows that are compared
_IS_DRAWN = "_stands_for_draws"
_USE_IMPORT = (
    "a ZCH table's rows are not in id order, so a matrix that is copied into its weight would not reach its "
    "ids; use table.import_rows(ids, vectors). To write rows in the table's own order, index the weight "
    "with a tensor of row numbers."
)
_USE_A_FILL = (
    "this write to the weight of a ZCH table would be lost, since its rows have no ids yet; give the whole "
    "weight a uniform, normal or constant fill, or use table.import_rows(ids, vectors)"
)

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable


def check_copy(target: Tensor, source: object) -> None:
    """Raise if ``target`` is a ZCH table's rows, and ``source`` is no version of them, as an update is."""
    table = _written_table(target)
    if table is None or table.original is not None or not isinstance(source, Tensor) or source.dim() != 2:
        return
    is_own = getattr(source, "is_copy_of_rows", False) or zch_table_behind(source) is not None
    if is_own or _key(source) == (_key(target) or -1) or source.is_meta or target.is_meta:
        return
    if type(plain(source)) in (Tensor, nn.Parameter) and not _are_alike(target, source):
        raise ValueError(_USE_IMPORT)


def _key(tensor: Tensor) -> int | None:
    return None if plain(tensor) is tensor else int(vars(tensor)["_stream"][0]) | 1


@torch.no_grad()
def _are_alike(target: Tensor, source: Tensor) -> bool:
    """Return whether their first rows are close or correlated. Unrelated matrices are neither."""
    rows = torch.arange(min(_SAMPLE, len(target), len(source)), device="cpu")
    if target.shape[1] != source.shape[1] or source.layout != torch.strided:
        return True  # torch has its own rules for those
    old, new = (each[rows.to(each.device)].cpu().double().flatten() for each in (target, source))
    if not (old - new).norm() > old.norm() / 4:
        return True
    return bool(torch.cosine_similarity(old - old.mean(), new - new.mean(), 0) > 0.5)


def _written_table(tensor: Tensor) -> Any:
    """Return the ZCH table that ``tensor`` is some rows of, unless its optimizer is at work."""
    table = zch_table_behind(tensor)
    return None if table is None or tensor.dim() != 2 or table.guard.is_stepping_here() else table


def _is_whole(tensor: Tensor, table: "MappedTable") -> bool:
    return tensor.shape == table.store.weight.shape


def _is_lost(tensor: Tensor, table: "MappedTable") -> bool:
    """A single row is let through, since models zero that of their padding."""
    is_average = table.original is not None
    if is_average or not table.options.has_every_id or len(tensor) < 2:
        return False
    return tensor.is_meta or not table.num_ids


def _fill(start_of: Callable[..., Start], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if (table := _written_table(tensor)) is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    if not _is_whole(tensor, table):
        return _refuse_if_lost(tensor)
    kwargs.pop("generator", None)  # an id's start depends on the table's seed alone
    table.restart(start := start_of(*args, **kwargs))
    if not start.std:
        return tensor
    draws = table.alias(tensor.data)
    setattr(draws, _IS_DRAWN, True)
    return draws


def _uniform(low: float = 0.0, to: float = 1.0, **named: float) -> Start:
    return Start(float(named.get("from", low)), float(to))


def _normal(mean: float = 0.0, std: float = 1.0) -> Start:
    return Start(-math.inf, math.inf, float(mean), float(std)) if std else _constant(mean)


def _constant(value: float = 0.0) -> Start:
    return Start(float(value), float(value))


def _truncate(end: str, tensor: Tensor, bound: object) -> Any:
    """``trunc_normal_`` compares what ``normal_`` returns with each end, to draw again what lies beyond.

    The draws are yet to be made, so they are kept within that end, and none is reported.
    """
    if not hasattr(tensor, _IS_DRAWN) or not isinstance(bound, Real):
        return NotImplemented
    table = zch_table_behind(tensor)
    table.restart(table.start._replace(**{end: float(bound)}))
    return torch.zeros(1, 1, dtype=torch.bool, device=tensor.device)


def _rescale(
    line: Callable[[float], tuple[float, float]], tensor: Tensor, other: Any, alpha: float = 1
) -> Any:
    """Follow ``normal_().mul_(0.02)`` and the like. ``line`` gives the factor and the shift."""
    if (table := _written_table(tensor)) is None:
        return NotImplemented
    if not (isinstance(other, Real) and _is_whole(tensor, table)):
        return _refuse_if_lost(tensor)
    if not (hasattr(tensor, _IS_DRAWN) or _is_lost(tensor, table)):
        return NotImplemented
    table.restart(table.start.scaled(*line(alpha * float(other))))
    return tensor


def _refuse_if_lost(tensor: Tensor, *_: object, **__: object) -> Any:
    if (table := _written_table(tensor)) is not None and _is_lost(tensor, table):
        raise ValueError(_USE_A_FILL)
    return NotImplemented


def _copy(target: Tensor, source: object = None, *_: object, **named: object) -> Any:
    source = named.get("other", source)
    if isinstance(source, Real) or (isinstance(source, Tensor) and source.numel() == 1):
        return _fill(_constant, target, source)
    check_copy(target, source)
    return NotImplemented


def _set_item(target: Tensor, index: object, value: object) -> Any:
    if _written_table(target) is None or not all(map(is_run, index if type(index) is tuple else [index])):
        return NotImplemented
    rows = zch_table_behind(target).alias(cast(Any, target)[index])
    return NotImplemented if _copy(rows, value) is NotImplemented else None


def is_run(index: object) -> bool:
    """Return whether indexing with ``index`` gives a view with as many dimensions."""
    return index is Ellipsis or isinstance(index, slice)


class _Shown:
    """Shows a weight to one of ``nn.init``'s functions, which would otherwise hide its fill from us."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def __getattr__(self, name: str) -> Any:
        own, handler = getattr(self._tensor, name), WRITES.get(getattr(Tensor, name, None))
        return own if handler is None else partial(self._write, handler, own)

    def _write(self, handler: Callable[..., Any], own: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if handler(self._tensor, *args, **kwargs) is NotImplemented:
            own(*args, **kwargs)


def _initialise(function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _written_table(tensor) is None:
        return NotImplemented
    function(_Shown(tensor), *args, **kwargs)
    return tensor


def _methods(names: str, handler: Callable[..., Any]) -> dict[Any, Callable[..., Any]]:
    return {getattr(Tensor, name): handler for name in names.split()}


# By torch function. A handler takes its arguments, and `NotImplemented` leaves the call to torch.
WRITES: dict[Any, Callable[..., Any]] = {
    **_methods("uniform_", partial(_fill, _uniform)),
    **_methods("normal_", partial(_fill, _normal)),
    **_methods("fill_ zero_", partial(_fill, _constant)),
    **_methods("lt __lt__", partial(_truncate, "low")),
    **_methods("gt __gt__", partial(_truncate, "high")),
    **_methods("mul_ __imul__", partial(_rescale, lambda x: (x, 0))),
    **_methods("div_ __itruediv__", partial(_rescale, lambda x: (1 / x, 0))),
    **_methods("add_ __iadd__", partial(_rescale, lambda x: (1, x))),
    **_methods("sub_ __isub__", partial(_rescale, lambda x: (1, -x))),
    **_methods(
        "erfinv_ fmod_ bernoulli_ cauchy_ exponential_ geometric_ log_normal_ random_", _refuse_if_lost
    ),
    **_methods("copy_", _copy),
    **_methods("__setitem__", _set_item),
    **{
        function: partial(_initialise, function)
        for function in (nn.init.uniform_, nn.init.normal_, nn.init.constant_, nn.init.kaiming_uniform_)
    },
}
