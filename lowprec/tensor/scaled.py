"""An ``SRTensor`` of packed 8-bit or 4-bit rows, and its table of ops.

Its ``stored`` always holds whole rows. A view of anything else, such as some columns or the transpose,
keeps the rows that it reaches into, and says where it lies among their values. Reading it decodes those
rows, and writing to it encodes again each one that has changed.
"""

from typing import Any, TypeGuard

import torch
from torch import Tensor

from lowprec.integrations.aten import (
    EMBEDDING_BAG_WEIGHTS_BACKWARD,
    EMBEDDING_BAGS,
    FUSED_STEPS,
    PIN_MEMORY,
    TANGENT_LAYOUTS,
    TO_COPY,
    UNSAFE_VIEW,
    Op,
    foreach_method,
    map_tensors,
    tensors_in,
    written_tensors,
)
from lowprec.integrations.compiler import never_compile_alone
from lowprec.integrations.optimizer_hooks import allow_foreach
from lowprec.integrations.patching import once
from lowprec.integrations.tensors import no_subclass_functions, shares_memory
from lowprec.kernels import ops
from lowprec.kernels.descriptors import PLAIN_TYPES
from lowprec.kernels.memory import CHUNK_ELEMENTS, chunk_size
from lowprec.kernels.rules import working_dtype
from lowprec.tensor.fallback import run_wide, substitute
from lowprec.tensor.handlers import CALL, handler_of, kind_of, overrides
from lowprec.tensor.noise import copy_back_, steps_taken
from lowprec.tensor.packing import Packing, new_rows, within
from lowprec.tensor.shards import refuse_sharding, watch_dtensors
from lowprec.tensor.subclass import (
    Settings,
    SRTensor,
    decoded,
    for_packed_rows,
    on_first_use,
    storage_of,
    store_,
    values_of,
    wrap,
)
from lowprec.tensor.writes import is_elementwise, run_plain_items

aten = torch.ops.aten


@for_packed_rows
class ScaledTensor(SRTensor):
    """What an ``SRTensor`` is when it stores ``torch.int8`` or ``torch.int4``."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        with no_subclass_functions():
            result = NotImplemented
            if handler := _OPS.get(func) or _OPS.get(func.overloadpacket):
                result = handler(func, *args, **kwargs or {})
            if result is NotImplemented:
                result = _OPS[kind_of(func)](func, *args, **kwargs or {})
            return result


@on_first_use
def _install(_: Settings) -> None:
    once(allow_foreach, ScaledTensor)


def _packing(tensor: SRTensor) -> Packing:
    assert tensor._settings.packing is not None
    return tensor._settings.packing


def _is_table(tensor: Any) -> TypeGuard[ScaledTensor]:
    """Return whether ``tensor`` is packed, and is its stored rows in their order."""
    return isinstance(tensor, ScaledTensor) and _packing(tensor).view is None


def _read(func: Op, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = map_tensors(ScaledTensor, values_of, (args, kwargs))
    return func(*args, **kwargs)


def _as_16_bit(func: Op, *args: Any, **kwargs: Any) -> Any:
    """Use the handler of 16-bit tensors, for an op in which it treats ``stored`` only as whole rows."""
    return handler_of(func)(func, *args, **kwargs)


def _on_table(func: Op, table: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_table(table):
        return NotImplemented
    args, kwargs = map_tensors(ScaledTensor, values_of, (args, kwargs))
    return _as_16_bit(func, table, *args, **kwargs)


def _clone(func: Op, tensor: SRTensor, *args: Any, memory_format: Any = None, **kwargs: Any) -> Any:
    """A copy of whole rows is packed. A copy of any other view is plain."""
    if memory_format not in (None, torch.preserve_format, torch.contiguous_format):
        return NotImplemented
    if kwargs.get("dtype") not in (None, tensor.dtype):
        return NotImplemented
    return _on_table(func, tensor, *args, **kwargs)


def _like(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Any:
    """Make what a 16-bit tensor of this shape would make, without reading the values."""
    shaped = _shaped(tensor, torch.bfloat16)
    return _as_16_bit(
        func, wrap(shaped, tensor._stream, tensor._settings._replace(packing=None)), *args, **kwargs
    )


def _new_storage(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Tensor:
    """Only the next home of a weight is packed. Scratch space or state of so few bits would be of no use."""
    if func is aten.empty_like.default and CALL.is_move and _is_table(tensor):
        stored = new_rows(tensor.shape, tensor.storage_dtype, kwargs.get("device") or tensor.device)
        return wrap(stored, tensor._stream, tensor._settings)
    return func(_shaped(tensor, tensor.dtype), *args, **kwargs)


def _shaped(tensor: SRTensor, dtype: torch.dtype) -> Tensor:
    return tensor.stored.new_empty((), dtype=dtype).expand(tensor.shape)


def _view(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Any:
    watch_dtensors()
    if func in (aten.detach.default, aten.alias.default):
        return wrap(func(tensor.stored), tensor._stream, tensor._settings)
    width = _packing(tensor).width
    first_row = tensor.storage_offset() // width
    values = torch.empty((first_row + tensor.stored.shape[0]) * width, dtype=tensor.dtype, device="meta")
    places = func(values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()), *args, **kwargs)

    def view_of(place: Tensor) -> SRTensor:
        row, skip = divmod(int(place.storage_offset()), width)
        last = skip + sum((size - 1) * step for size, step in zip(place.shape, place.stride(), strict=True))
        count = last // width + 1 if place.numel() else 0
        if place.dtype != tensor.dtype or place.is_neg() or place.is_conj():
            raise TypeError(
                f"{func} would reinterpret bits that packed rows do not hold; view .stored instead"
            )
        if count and not first_row <= row <= first_row + tensor.stored.shape[0] - count:
            raise RuntimeError(f"{func} would reach outside the packed rows that this tensor holds")
        is_whole = place.shape == (count, width) and place.is_contiguous() and skip == 0
        view = None if is_whole else (tuple(place.shape), place.stride(), skip)
        settings = tensor._settings._replace(packing=_packing(tensor)._replace(view=view))
        return wrap(tensor.stored[row - first_row : row - first_row + count], tensor._stream, settings)

    return map_tensors(Tensor, view_of, places)


@overrides(torch.chunk)
def _chunk(input: Tensor, *_: object, **__: object) -> Any:
    """FSDP and DTensor cut a weight with this function, and would go on to widen the pieces unseen."""
    if isinstance(input, ScaledTensor) and torch.distributed.is_initialized():
        refuse_sharding(input, " (to cut it up yourself, call weight.chunk and not torch.chunk)")
    return NotImplemented


def _select_rows(func: Op, table: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Decode only the rows that are picked."""
    is_by_row = func is aten.embedding.default or (
        args[0] == 0 if func is aten.index_select.default else True
    )
    if func is aten.index.Tensor:
        is_by_row = len(args[0]) == 1 and (args[0][0].dim() == 1 or args[0][0].dtype not in _MASKS)
    if not (_is_table(table) and is_by_row):
        return NotImplemented
    return decoded(table, func(table.stored, *args, **kwargs)).to(table.dtype)


def _copy(func: Op, target: Tensor, source: Any, *args: Any) -> Any:
    """Between tables of one format, the bits are copied."""
    is_alike = _is_table(target) and _is_table(source) and _packing(target) == _packing(source)
    if is_alike:
        return _as_16_bit(func, target, source, *args)
    if isinstance(target, SRTensor) and isinstance(source, SRTensor):
        copy_back_(target._stream, source._stream)
    return NotImplemented


def _add(func: Op, target: Tensor, x: Any, **kwargs: Any) -> Any:
    return _on_table(func, target, x, **kwargs) if isinstance(x, Tensor) and x.is_sparse else NotImplemented


def _fused_step(func: Op, *args: Any, **kwargs: Any) -> None:
    for i in run_plain_items(func, args, kwargs):
        lists = tuple(tensors[i : i + 1] for tensors in args)
        if all(tensor.is_contiguous() for tensor in tensors_in(lists)):
            _write_in_pieces(func, lists, kwargs)
        else:  # these kernels walk memory, not indices
            _write_at_once(func, lists, kwargs)


def _write(func: Op, *args: Any, **kwargs: Any) -> Any:
    if (name := foreach_method(func)) and name.endswith("_"):
        return _as_16_bit(func, *args, **kwargs)
    if is_elementwise(func):
        return _write_in_pieces(func, args, kwargs)
    return _write_at_once(func, args, kwargs)


def _write_in_pieces(func: Op, args: Any, kwargs: Any) -> Any:
    """Run an elementwise op on some rows at a time, so that a table is never wide all at once."""
    written = written_tensors(func, args, kwargs)
    tensors = [t for t in tensors_in((args, kwargs)) if t.dim()]
    target, kept = written[0], {id(t) for t in written}
    # Traced tensors are left whole.
    can_cut = all(type(storage_of(t)) in PLAIN_TYPES and t.layout == torch.strided for t in tensors)
    if not (can_cut and _is_table(target) and target.numel() > CHUNK_ELEMENTS and not target.is_meta):
        return _write_at_once(func, args, kwargs)

    def whole(tensor: Tensor) -> Tensor:
        # A piece must not read what an earlier piece wrote.
        overlaps = id(tensor) not in kept and shares_memory(storage_of(tensor), storage_of(target))
        return (tensor.clone() if overlaps else tensor).expand(target.shape)

    sources, size = {id(t): whole(t) for t in tensors}, max(1, chunk_size(target) // target.shape[1])
    for first in range(0, len(target), size):
        pieces = {key: source[first : first + size] for key, source in sources.items()}
        own_args, own_kwargs = substitute((args, kwargs), pieces)
        _write_at_once(func, own_args, own_kwargs, first * target.shape[1], False)
    for tensor in written:
        if isinstance(tensor, ScaledTensor):
            ops.advance_(tensor._stream, steps_taken(func, kwargs.get("alpha")))
    return None if func.overloadpacket in FUSED_STEPS else target


def _write_at_once(func: Op, args: Any, kwargs: Any, start: int = 0, advance: bool = True) -> Any:
    written = written_tensors(func, args, kwargs)
    targets = {id(t): t for t in written if isinstance(t, ScaledTensor)}
    if not targets:
        return _read(func, *args, **kwargs)
    rows = {key: decoded(t, t.stored) for key, t in targets.items()}
    wide = {key: within(_packing(t), rows[key]) for key, t in targets.items()}
    wide_args, wide_kwargs = map_tensors(
        ScaledTensor,
        lambda t: wide[id(t)] if id(t) in wide else values_of(t, working_dtype(t)),
        (args, kwargs),
    )
    result = run_wide(func, wide_args, wide_kwargs, written_tensors(func, wide_args, wide_kwargs), False)
    if any(wide[key].shape != target.shape for key, target in targets.items()):
        raise RuntimeError(f"{func} would resize an SRTensor; give it an output of the right shape")
    for key, target in targets.items():
        if len(targets) > 1 and _packing(target).view is not None:  # another may have written to its rows
            rows[key] = decoded(target, target.stored)
            within(_packing(target), rows[key]).copy_(wide[key])
        store_(target, target.stored, rows[key], start)
        if advance:
            ops.advance_(target._stream, steps_taken(func, kwargs.get("alpha")))
    return substitute(result, {id(wide[key]): target for key, target in targets.items()})


_MASKS = (torch.bool, torch.uint8)

# Keys are as in the table of 16-bit tensors.
_HANDLERS: dict[Any, tuple[Any, ...]] = {
    _read: ("read",),
    _write: ("write",),
    _view: ("view", UNSAFE_VIEW, aten.unsafe_split, aten.unsafe_split_with_sizes),
    _as_16_bit: (
        *("composite", "collective", "reshape in place", aten.is_pinned.default, aten.record_stream.default),
        *(*EMBEDDING_BAGS, EMBEDDING_BAG_WEIGHTS_BACKWARD, *TANGENT_LAYOUTS, aten.uniform_.default),
    ),
    _on_table: (
        *(aten.zero_.default, aten.embedding_renorm_.default, aten.index_put_.default),
        *(aten.index_add_.default, aten.index_copy_.default, aten.index_fill_.int_Scalar),
    ),
    _clone: (aten.clone.default, PIN_MEMORY, TO_COPY),
    _like: (
        *(aten.zeros_like.default, aten.ones_like.default, aten.full_like.default),
        *(aten.rand_like.default, aten.randn_like.default, aten.new_ones.default, aten.new_full.default),
    ),
    _new_storage: (
        aten.empty_like.default,
        aten.new_empty.default,
        aten.new_zeros.default,
        aten.new_empty_strided.default,
    ),
    _select_rows: (aten.index_select.default, aten.index.Tensor, aten.embedding.default),
    _copy: (aten.copy_.default,),
    _add: (aten.add_.Tensor, aten.sub_.Tensor),
    _fused_step: FUSED_STEPS,
}
_OPS = {key: handler for handler, keys in _HANDLERS.items() for key in keys}

never_compile_alone(vars(ScaledTensor)["__torch_dispatch__"].__func__)
