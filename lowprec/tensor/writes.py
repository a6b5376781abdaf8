"""Ops that write to an ``SRTensor``: widen it, run the op, and round the result back.

Rounding never moves a value that the storage can hold, so what an op leaves alone keeps its bits.
"""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import FUSED_STEPS, Op, foreach_method, tensors_in, written_tensors
from lowprec.integrations.tensors import shares_memory, sparse_indices, sparse_values
from lowprec.kernels import ops
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.memory import chunk_size, chunks
from lowprec.kernels.rules import Pointwise, Rule, Scalars, working_dtype
from lowprec.tables.gradients.row_gradient import RowGradient
from lowprec.tables.start_distribution import open_bounds
from lowprec.tensor.fallback import run_wide, widen
from lowprec.tensor.handlers import implements
from lowprec.tensor.noise import STRIDE, copy_back_, steps_taken
from lowprec.tensor.reads import read
from lowprec.tensor.subclass import SRTensor, decoded, storage_of, store_

aten = torch.ops.aten

_FILLS = {aten.fill_, aten.copy_, aten.masked_fill_, aten.normal_, aten.bernoulli_}
_FOREACH_METHODS = {"maximum_": "clamp_min_", "minimum_": "clamp_max_"}


@implements("write")
def _write(func: Op, *args: Any, **kwargs: Any) -> Any:
    """The general rule. Elementwise ops go in chunks, so that a table is never wide all at once."""
    if (name := foreach_method(func)) and name.endswith("_"):
        return _one_by_one(func, name, *args, **kwargs)
    written = written_tensors(func, args, kwargs)
    if not any(isinstance(tensor, SRTensor) for tensor in written):
        return read(func, *args, **kwargs)
    return run_wide(func, args, kwargs, written, is_elementwise(func))


def is_elementwise(func: Op) -> bool:
    """Return whether a write can be done a piece at a time."""
    return torch.Tag.pointwise in func.tags or func.overloadpacket in _FILLS


@implements("reshape in place")
def _refuse(func: Op, *args: Any, **kwargs: Any) -> Any:
    if func is aten.detach_.default:
        return args[0]
    raise NotImplementedError(f"{func} would reshape an SRTensor in place; use the op that returns a view")


@implements(*FUSED_STEPS)
def _fused_step(func: Op, *args: Any, **kwargs: Any) -> None:
    for i in run_plain_items(func, args, kwargs):
        lists = tuple(tensors[i : i + 1] for tensors in args)
        # These kernels walk memory, not indices, so only contiguous tensors can be cut up.
        is_contiguous = all(tensor.is_contiguous() for tensor in tensors_in(lists))
        run_wide(func, lists, kwargs, written_tensors(func, lists, kwargs), is_contiguous)


def run_plain_items(func: Op, args: Any, kwargs: Any) -> list[int]:
    """Run an op on lists once for all the items that have no ``SRTensor``. Return the places of the rest."""

    def pick(places: list[int]) -> list[Any]:
        return [[arg[i] for i in places] if isinstance(arg, list) and arg else arg for arg in args]

    places = range(len(args[0]))
    plain = [i for i in places if not any(isinstance(x, SRTensor) for x in tensors_in((pick([i]), kwargs)))]
    if plain:
        func(*pick(plain), **kwargs)
    return sorted(set(places).difference(plain))


@implements(aten.zero_.default)
def _zero(func: Op, target: SRTensor) -> SRTensor:
    target.stored.zero_()
    return target


@implements(aten.fill_.Scalar)
def _fill(func: Op, target: SRTensor, value: Any) -> Any:
    return target.zero_() if value == 0 and math.copysign(1, value) > 0 else NotImplemented


@implements(aten.uniform_.default)
def _uniform(func: Op, target: SRTensor, low: float = 0.0, high: float = 1.0, **kwargs: Any) -> SRTensor:
    """Round no value to an end of the range, where a following ``erfinv_`` or ``log_`` would be infinite."""
    floor, ceiling = open_bounds(low, high, target.storage_dtype)
    is_traced = type(target.stored) not in PLAIN_TYPES or target.is_meta
    for index, _ in [((), 0)] if is_traced else chunks(target.shape, 0, chunk_size(target)):
        piece = target[index] if index else target
        draws = target.stored.new_empty(piece.shape, dtype=working_dtype(target))
        piece.copy_(func(draws, low, high, **kwargs).clamp_(floor, ceiling))
    return target


@implements(aten.copy_.default)
def _copy(func: Op, target: Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, Tensor):
        return NotImplemented
    if isinstance(target, SRTensor) and isinstance(source, SRTensor):
        copy_back_(target._stream, source._stream)
    source = storage_of(source)
    if not isinstance(target, SRTensor) or source.dtype == target.stored.dtype:
        func(storage_of(target), source, non_blocking)
        return target
    if not (source.is_floating_point() and _matches(target, source)):
        return NotImplemented
    store_(target, target.stored, source.detach())
    ops.advance_(target._stream, STRIDE)
    return target


@implements(aten.add_.Tensor, aten.sub_.Tensor)
def _add(func: Op, target: Tensor, x: Any, *, alpha: Any = 1) -> Any:
    alpha = alpha if func is aten.add_.Tensor else -alpha
    if isinstance(target, SRTensor) and isinstance(x, Tensor) and x.is_sparse:
        return _add_sparse(target, x, alpha)
    return _fused(Pointwise.ADD, target, [x], alpha, steps_taken(aten.add_.Tensor, alpha))


@implements(aten.mul_.Tensor, aten.mul_.Scalar)
def _scale(func: Op, target: Tensor, factor: Any) -> Any:
    return _fused(Pointwise.SCALE, target, [], factor, STRIDE)


@implements(aten.lerp_.Scalar)
def _lerp(func: Op, target: Tensor, end: Tensor, weight: Any) -> Any:
    return _fused(Pointwise.LERP, target, [end], weight, STRIDE)


@implements(aten.addcmul_.default, aten.addcdiv_.default)
def _add_product(func: Op, target: Tensor, x: Tensor, y: Tensor, *, value: Any = 1) -> Any:
    return _fused(
        Pointwise.ADDCMUL if func is aten.addcmul_.default else Pointwise.ADDCDIV, target, [x, y], value, 1
    )


@implements(aten.embedding_renorm_.default)
def _renorm(func: Op, target: SRTensor, indices: Tensor, *args: Any) -> SRTensor:
    return _write_rows(target, indices, lambda rows, places: func(rows, places, *args))


@implements(aten.index_add_.default, aten.index_copy_.default, aten.index_fill_.int_Scalar)
def _index_write(func: Op, target: Tensor, dim: int, index: Tensor, source: Any, **kwargs: Any) -> Any:
    if dim != 0 or not _are_rows(target, index):
        return NotImplemented
    return _write_rows(target, index, lambda rows, places: func(rows, 0, places, widen(source), **kwargs))


@implements(aten.index_put_.default)
def _index_put(func: Op, target: Tensor, indices: list[Tensor | None], values: Tensor, *args: Any) -> Any:
    first, *rest = indices
    if first is None or not _are_rows(target, first):
        return NotImplemented
    return _write_rows(target, first, lambda rows, places: func(rows, [places, *rest], widen(values), *args))


def _fused(op: Pointwise, target: Tensor, operands: list[Any], alpha: Any, steps: int) -> Any:
    if not (isinstance(target, SRTensor) and isinstance(alpha, Real)) or target._settings.nearest:
        return NotImplemented
    if not all(isinstance(x, Tensor) and x.is_floating_point() and _matches(target, x) for x in operands):
        return NotImplemented
    operands = [storage_of(x).detach() for x in operands]
    ops.pointwise_(target.stored, operands, op, float(alpha), target._stream, target._settings.origin)
    ops.advance_(target._stream, steps)
    return target


def _matches(target: SRTensor, x: Tensor) -> bool:
    """Return whether a kernel can read ``x`` alongside ``target``, element for element."""
    x = storage_of(x)
    is_alike = x.shape == target.shape and x.device == target.device and x.layout == torch.strided
    return is_alike and not shares_memory(x, target.stored) and not isinstance(x, RowGradient)


def _add_sparse(target: SRTensor, x: Tensor, alpha: float) -> SRTensor:
    if x.shape != target.shape:
        raise RuntimeError(
            f"cannot add a sparse tensor of shape {tuple(x.shape)} to one of {tuple(target.shape)}"
        )
    if x.sparse_dim() != 1 or x.dim() != 2 or target._settings.origin or not target.is_contiguous():
        x = x.coalesce()
        target.index_put_(tuple(x.indices()), widen(x.values()) * alpha, accumulate=True)
        return target
    entries = (sparse_indices(x)[0], sparse_values(x), None, None)
    step = (Rule.SGD, list(Scalars(lr=-alpha)), target._stream, target._settings.nearest)
    ops.sparse_step_(target.stored, [], *entries, *step)
    ops.advance_(target._stream)
    return target


def _are_rows(target: Tensor, index: Tensor) -> bool:
    """Return whether ``index`` counts rows from the front, and its values can be looked at."""
    is_eager = isinstance(target, SRTensor) and type(index) is Tensor and not target.is_meta
    return (
        is_eager
        and target.dim() > 0
        and index.dtype in (torch.int64, torch.int32)
        and bool((index >= 0).all())
    )


def _write_rows(target: Any, index: Tensor, op: Callable[[Tensor, Tensor], Any]) -> SRTensor:
    """Run ``op(rows, places)`` on a wide copy of only the rows in ``index``."""
    index = index.to(target.device).long()
    if type(index) is Tensor and not index.is_meta:
        distinct, places = index.unique(return_inverse=True)
    else:  # only a renorm is traced this way, and for that a repeated row does no harm
        distinct, places = index.reshape(-1), torch.arange(index.numel(), device=index.device)
    rounded = target.stored.index_select(0, distinct)
    rows = decoded(target, rounded)
    op(rows, places)
    store_(target, rounded, rows)
    target.stored.index_copy_(0, distinct, rounded)
    ops.advance_(target._stream, STRIDE)
    return target


def _one_by_one(func: Op, name: str, targets: list[Tensor], *args: Any, **kwargs: Any) -> None:
    """Run a foreach op as the tensor method of the same name, which may have a fused kernel."""
    takes_value = name in ("addcmul_", "addcdiv_") and len(args) == 3
    if takes_value and isinstance(args[2], Tensor):
        args = (*args[:2], args[2].tolist())
    if any(isinstance(arg, list) and len(arg) != len(targets) for arg in args):
        raise RuntimeError(f"the lists given to {func} must all have {len(targets)} items")
    for i in run_plain_items(func.overloadpacket, (targets, *args), kwargs):
        target, own = targets[i], [arg[i] if isinstance(arg, list) else arg for arg in args]
        value = {"value": own.pop()} if takes_value else {}
        getattr(target, _FOREACH_METHODS.get(name, name))(*own, **value, **kwargs)
