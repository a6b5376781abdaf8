"""What a write to the whole of a ZCH table's weight means, since most of its rows have no id yet.

A fill sets how ids start. A write that would be lost, or would give ids the vectors of others, raises.
"""

import math
import re
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from lowprec.kernels.streams import SEED
from lowprec.tables.checks import is_whole_number, names_padding
from lowprec.tables.hand_averages import check_not_outdated, check_same_ids, is_clone, mark_as_clone
from lowprec.tables.optimizer_state import plain
from lowprec.tables.start_distribution import Start
from lowprec.tables.store import zch_table_behind

_SAMPLE = 256  # rows that are compared
_ENDS = "_asked_for_scalars"
_USE_IMPORT = (
    "a ZCH table's rows are not in id order, so a matrix that is copied into its weight would not reach its "
    "ids; use table.import_rows(ids, vectors). To write rows in the table's own order, index the weight "
    "with a tensor of row numbers."
)
_USE_A_FILL = (
    "this write to the weight of a ZCH table would be lost for the ids that are yet to come; give the whole "
    "weight a uniform, normal or constant fill, or use table.import_rows(ids, vectors)"
)

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable


def check_copy(target: Tensor, source: object) -> None:
    """Raise if ``target`` is a ZCH table's rows, and ``source`` is no version of them, as an update is."""
    table = _written_table(target)
    if table is None or table.original is not None or not isinstance(source, Tensor):
        return
    if source.is_meta or target.is_meta or source.layout != torch.strided:
        return
    if target.dim() != 2 or source.dim() != 2:
        if _is_empty(table) and source.any() and not torch.equal(target.detach() + 0, source):
            raise ValueError(_USE_IMPORT)
        return
    check_not_outdated(table, source)
    is_plain = type(plain(source)) in (Tensor, nn.Parameter)
    if is_plain and not _is_from_a_table(target, source) and not _are_alike(target, source, table):
        raise ValueError(_USE_IMPORT)


def _is_from_a_table(target: Tensor, source: Tensor) -> bool:
    if zch_table_behind(source) is not None or is_clone(source):
        return True
    streams = [vars(each).get("_stream") for each in (target, source)]  # a copy has its original's key
    return streams[0] is not None and streams[1] is not None and bool(streams[0][SEED] == streams[1][SEED])


@torch.no_grad()
def _are_alike(target: Tensor, source: Tensor, table: "MappedTable") -> bool:
    """Return whether some rows show a sign of kinship. A matrix from elsewhere shows none."""
    count = min(len(target), len(source))
    if target.shape[1] != source.shape[1]:
        return True  # torch says what is wrong
    first = torch.arange(min(_SAMPLE, count), device="cpu")
    rows = torch.cat([first, count - 1 - first]).unique()
    old, new = (each[rows.to(each.device)].cpu().double() for each in (target, source))
    is_kept = ~((old - new).norm(dim=1) > old.norm(dim=1) / 16)
    if is_kept.all() or _is_empty(table) or table.is_just_filled:
        return bool(is_kept.all())
    is_zero = ~old.any(1)  # any matrix may have a few such rows
    if is_kept[~is_zero].sum() > 1 or is_kept[is_zero].double().mean() > 0.9 or _correlation(old, new) > 0.5:
        return True
    grad = table.store.weight.grad if target.shape == table.store.weight.shape else None
    # A step that leaves no trace of the old values leaves the gradient's.
    return grad is not None and abs(_correlation(new, grad.to_dense()[rows.to(grad.device)].cpu())) > 0.4


def _correlation(a: Tensor, b: Tensor) -> float:
    return float(
        torch.cosine_similarity((a - a.mean()).flatten(), (b - b.mean()).flatten().to(a), 0, eps=1e-30)
    )


def _written_table(tensor: Tensor) -> "MappedTable | None":
    """Return the ZCH table that ``tensor`` is a view of, unless its optimizer is at work."""
    table = zch_table_behind(tensor)
    return None if table is None or table.guard.is_stepping_here() else table


def _is_whole(tensor: Tensor, table: "MappedTable") -> bool:
    return tensor.numel() == table.store.weight.numel()


def _is_empty(table: "MappedTable") -> bool:
    """An average and a shard may well have no ids, so that says nothing of a write to them."""
    if table.original is not None or not table.options.has_every_id:
        return False
    return table.store.values.is_meta or not table.num_ids


def _fill(start_of: Callable[..., Start], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    ends = vars(tensor).pop(_ENDS, ())
    if (table := _written_table(tensor)) is None or (tensor.requires_grad and torch.is_grad_enabled()):
        return NotImplemented
    kwargs.pop("generator", None)  # an id's start depends on the table's seed alone
    start = start_of(*args, **kwargs)
    if not _is_whole(tensor, table):
        is_padding = start == Start(0, 0) and tensor.numel() <= table.store.weight.shape[1]
        return NotImplemented if is_padding else _refuse_if_empty(tensor)
    table.restart(start)
    if len(ends) < 2 or not start.std:
        return tensor
    vars(draws := table.alias(tensor.data))[_ENDS] = ends
    return draws


def _uniform(low: float = 0.0, to: float = 1.0, **named: float) -> Start:
    return Start(float(named.get("from", low)), float(to))


def _normal(mean: float = 0.0, std: float = 1.0) -> Start:
    return Start(-math.inf, math.inf, float(mean), float(std)) if std else _constant(mean)


def _constant(value: float = 0.0) -> Start:
    return Start(float(value), float(value))


def _note_scalar(tensor: Tensor, data: object, **options: Any) -> Any:
    """``trunc_normal_`` makes a scalar of each end, then calls ``normal_``, then compares that with each."""
    if not isinstance(data, Real) or zch_table_behind(tensor) is None or options != {"device": "cpu"}:
        return NotImplemented
    scalar = tensor.new_tensor(data, **options)
    vars(tensor)[_ENDS] = (*vars(tensor).get(_ENDS, ())[-1:], scalar.item())
    return scalar


def _truncate(end: str, tensor: Tensor, bound: object) -> Any:
    """The draws are yet to be made, so they are kept within that end, and none is reported beyond it."""
    if not isinstance(bound, float) or bound not in vars(tensor).get(_ENDS, ()):
        return NotImplemented
    if (table := _written_table(tensor)) is None or not (table.is_just_filled and table.start.std):
        return NotImplemented
    table.restart(table.start._replace(**{end: bound}))
    return torch.zeros(1, 1, dtype=torch.bool, device=tensor.device)


def _rescale(
    line: Callable[[float], tuple[float, float]], tensor: Tensor, other: Any, alpha: float = 1
) -> Any:
    """Follow ``normal_().mul_(0.02)`` and the like. ``line`` gives the factor and the shift."""
    if (table := _written_table(tensor)) is None or not (_is_number(other) and _is_whole(tensor, table)):
        return _other_write(tensor, other)
    if not (table.is_just_filled or _is_empty(table)) or table.original is not None:
        return NotImplemented
    table.restart(table.start.scaled(*line(alpha * float(other))))
    return tensor


def _shift(sign: int, tensor: Tensor, other: Any, alpha: float = 1) -> Any:
    """An update of an empty table adds zeros, so anything else was meant for the ids to come."""
    is_plain = type(other) in (Tensor, nn.Parameter) and other.dim() and not other.is_meta
    if is_plain and (table := _written_table(tensor)) is not None and _is_empty(table) and other.any():
        raise ValueError(_USE_A_FILL)
    return _rescale(lambda x: (1, sign * x), tensor, other, alpha)


def _refuse_if_empty(tensor: Tensor, *_: object, **__: object) -> Any:
    if (table := _written_table(tensor)) is not None and _is_empty(table):
        raise ValueError(_USE_A_FILL)
    return NotImplemented


def _other_write(tensor: Tensor, *args: object, **kwargs: object) -> Any:
    """Any other op is a part of the initialiser if it comes straight after a fill, unless it brings rows."""
    if (table := _written_table(tensor)) is None or table.original is not None:
        return NotImplemented
    operands = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor) and each.dim()]
    for operand in operands:
        check_same_ids(table, zch_table_behind(operand))
    if table.is_just_filled and (_is_empty(table) or (_is_whole(tensor, table) and not operands)):
        raise ValueError(_USE_A_FILL)
    return NotImplemented


def _is_number(value: object) -> bool:
    return isinstance(value, Real) or (type(value) is Tensor and value.dim() == 0)


def _clone(tensor: Tensor, **options: Any) -> Any:
    table = zch_table_behind(tensor)
    return NotImplemented if table is None else mark_as_clone(tensor.clone(**options), table)


def _refuse_out(*_: object, out: Tensor | None = None, **__: object) -> Any:
    return NotImplemented if out is None else _refuse_if_empty(out)


def _copy(target: Tensor, source: object = None, *_: object, **named: object) -> Any:
    source = named.get("other", source)
    if isinstance(source, Real) or (isinstance(source, Tensor) and source.numel() == 1):
        return _fill(_constant, target, source)
    check_copy(target, source)
    if isinstance(source, Tensor) and is_clone(target) and (table := zch_table_behind(source)) is not None:
        mark_as_clone(target, table)  # it is up to date again
    return NotImplemented


def _set_item(target: Tensor, index: Any, value: object) -> Any:
    if (table := _written_table(target)) is None:
        return NotImplemented
    if not _gives_view(index):
        return _refuse_if_empty(target) if torch.as_tensor(value).any() else NotImplemented
    if _is_padding(target, index, table):
        return None
    return NotImplemented if _copy(table.alias(target[index]), value) is NotImplemented else None


def _get_item(tensor: Tensor, index: Any) -> Any:
    if not _gives_view(index) or (table := zch_table_behind(tensor)) is None:
        return NotImplemented
    if _is_padding(tensor, index, table):
        return torch.zeros(tensor.shape[1], dtype=tensor.dtype, device=tensor.device)
    return table.alias(tensor[index])


def _select(tensor: Tensor, dim: object = None, index: object = None) -> Any:
    return _get_item(tensor, index) if dim == 0 and tensor.dim() == 2 else NotImplemented


def _gives_view(index: object) -> bool:
    parts = index if type(index) is tuple else [index]
    return all(part is Ellipsis or type(part) is slice or is_whole_number(part) for part in parts)


def _is_padding(tensor: Tensor, index: Any, table: "MappedTable") -> bool:
    return tensor.shape == table.store.weight.shape and names_padding(index, table.options.padding_idx)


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


_IN_PLACE = [name for name in dir(Tensor) if re.fullmatch(r"[a-z]\w*_", name)]
_IN_PLACE = sorted(set(_IN_PLACE) - {"detach_", "requires_grad_", "share_memory_"})

# By torch function. A handler takes its arguments, and `NotImplemented` leaves the call to torch.
WRITES: dict[Any, Callable[..., Any]] = {
    **_methods(" ".join(_IN_PLACE), _other_write),
    **_methods("uniform_", partial(_fill, _uniform)),
    **_methods("normal_", partial(_fill, _normal)),
    **_methods("fill_ zero_", partial(_fill, _constant)),
    **_methods("lt __lt__", partial(_truncate, "low")),
    **_methods("gt __gt__", partial(_truncate, "high")),
    **_methods("mul_ __imul__", partial(_rescale, lambda x: (x, 0))),
    **_methods("div_ __itruediv__", partial(_rescale, lambda x: (1 / x, 0))),
    **_methods("add_ __iadd__", partial(_shift, 1)),
    **_methods("sub_ __isub__", partial(_shift, -1)),
    **_methods("bernoulli_ cauchy_ exponential_ geometric_ log_normal_ random_", _refuse_if_empty),
    **_methods("copy_", _copy),
    **_methods("__setitem__", _set_item),
    **_methods("__getitem__", _get_item),
    **_methods("select", _select),
    **dict.fromkeys([Tensor.clone, torch.clone], _clone),
    **_methods("new_tensor", _note_scalar),
    **dict.fromkeys([torch.zero_, torch.fill_], partial(_fill, _constant)),
    **dict.fromkeys([torch.normal, torch.rand, torch.randn, torch.eye], _refuse_out),
    **{
        function: partial(_initialise, function)
        for function in (nn.init.uniform_, nn.init.normal_, nn.init.constant_, nn.init.kaiming_uniform_)
    },
}
