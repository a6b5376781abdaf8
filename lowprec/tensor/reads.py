"""Ops that leave an ``SRTensor`` as it is. Lookups widen only the rows that they read."""

from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import (
    EMBEDDING_BAG_WEIGHTS_BACKWARD,
    EMBEDDING_BAGS,
    FOREACH_SQRT,
    TANGENT_LAYOUTS,
    UNSAFE_VIEW,
    Op,
    map_tensors,
)
from lowprec.integrations.tensors import sparse_indices
from lowprec.kernels.rules import working_dtype
from lowprec.tensor.handlers import implements
from lowprec.tensor.shards import watch_dtensors
from lowprec.tensor.subclass import SRTensor, storage_of, values_of, wrap

aten = torch.ops.aten


@implements("read")
def read(func: Op, *args: Any, **kwargs: Any) -> Any:
    """The general rule: run the op on the values, in the dtype that they report."""
    args, kwargs = map_tensors(SRTensor, values_of, (args, kwargs))
    return func(*args, **kwargs)


@implements(aten.is_pinned.default, aten.record_stream.default)
def _ask_storage(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Any:
    return func(tensor.stored, *args, **kwargs)


@implements(*TANGENT_LAYOUTS)
def _lay_out_tangent(func: Op, *args: Any, **kwargs: Any) -> Any:
    """Forward-mode AD lays a tangent out as its primal is, so it must see a view's place in the whole."""

    def shell(tensor: SRTensor) -> Tensor:
        size = tensor.stored.untyped_storage().nbytes() // tensor.stored.itemsize
        size *= 1 if tensor._settings.packing is None else 2  # a byte holds at most two values
        memory = tensor.stored.new_empty(size, dtype=tensor.dtype)  # never touched
        return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return func(*map_tensors(SRTensor, shell, args), **kwargs)


@implements(aten.sqrt.default, aten.rsqrt.default)
def _root(func: Op, tensor: SRTensor) -> Tensor:
    # For an fp16 model, the root of a second moment fits in fp16 where the moment does not.
    return func(tensor.stored.to(working_dtype(tensor))).to(tensor.dtype)


@implements(FOREACH_SQRT)
def _roots(func: Op, tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.sqrt() for tensor in tensors]


@implements("composite")
def _decompose(func: Op, *args: Any, **kwargs: Any) -> Any:
    # Autograd normally takes these apart before they get here, but not under inference_mode.
    return func.decompose(*args, **kwargs)


@implements("view", UNSAFE_VIEW, aten.unsafe_split, aten.unsafe_split_with_sizes)
def _view(func: Op, tensor: SRTensor, *args: Any, **kwargs: Any) -> Any:
    watch_dtensors()
    views = func(tensor.stored, *args, **kwargs)
    if isinstance(views, Tensor):
        return wrap(views, tensor._stream, tensor._settings)
    return [wrap(view, tensor._stream, tensor._settings) for view in views]


@implements(aten.view.dtype, aten.view_as_complex)
def _reinterpret(func: Op, tensor: SRTensor, *args: Any) -> Any:
    if args == (tensor.dtype,):
        return _view(aten.alias.default, tensor)
    raise TypeError(
        f"an SRTensor does not hold the bits of {tensor.dtype} to reinterpret; view its .stored instead"
    )


@implements(
    aten.index_select.default,
    aten.index.Tensor,
    aten.gather.default,
    aten.take.default,
    aten.embedding.default,
)
def _select(func: Op, table: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(storage_of(table), *args, **kwargs).to(table.dtype)


@implements(aten.sparse_mask.default)
def _sparse_mask(func: Op, tensor: SRTensor, mask: Tensor) -> Any:
    if mask.layout != torch.sparse_coo or mask.shape != tensor.shape:
        return NotImplemented
    values = tensor.stored[tuple(sparse_indices(mask))].to(tensor.dtype)
    return torch.sparse_coo_tensor(
        sparse_indices(mask), values, mask.shape, is_coalesced=mask.is_coalesced(), check_invariants=False
    )


@implements(*EMBEDDING_BAGS)
def _embedding_bag(
    func: Op,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[Tensor, ...]:
    vectors, places, padding, rows = _compact(table, indices, padding_idx)
    weights = values_of(weights) if isinstance(weights, SRTensor) else weights
    options = (scale_grad_by_freq, mode, sparse, weights, include_last_offset, padding)
    *outputs, maxima = func(vectors, places, offsets, *options)
    if mode == 2:  # for a max, the backward pass wants the rows that won; an empty bag has none
        maxima = torch.where(maxima < 0, maxima, rows[maxima.clamp(0, len(rows) - 1)])
    return (*outputs, maxima)


@implements(EMBEDDING_BAG_WEIGHTS_BACKWARD)
def _weights_backward(
    func: Op,
    grad: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    vectors, places, padding, _ = _compact(table, indices, padding_idx)
    return func(grad, vectors, places, offsets, bags, mode, padding)


def _compact(table: Tensor, indices: Tensor, padding_idx: int) -> tuple[Tensor, Tensor, int, Tensor]:
    """Return a table with a row for each index and one for padding, and how to look it up."""
    count = indices.shape[0]
    rows = torch.cat([indices, indices.new_zeros(1)])
    places = torch.arange(count, dtype=indices.dtype, device=indices.device)
    vectors = table.index_select(0, rows)
    if padding_idx < 0:
        return vectors, places, -1, rows
    return vectors, places.masked_fill(indices == padding_idx, count), count, rows
