"""Differentiable lookups by row, for converted and ZCH tables alike. A negative row is no row."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lowprec._checks import warn
from lowprec.kernels import ops
from lowprec.kernels.devices import backend_of
from lowprec.kernels.tasks import Task
from lowprec.tensor.entries import Entries
from lowprec.tensor.gradient import SPARSE_STEPPERS, RowGradient
from lowprec.tensor.subclass import storage_of


class Rows(NamedTuple):
    """What a lookup reads and trains. The backward pass keeps both, so nobody may change them."""

    read: Tensor
    trained: Tensor
    sparse: bool
    on_backward: Callable[[], None] | None = None


def gather(weight: Tensor, rows: Rows) -> Tensor:
    """Return a vector for each row."""
    return _Lookup.apply(weight, None, rows, None, False, None)


def pool(weight: Tensor, rows: Rows, offsets: Tensor, weights: Tensor | None, mode: str) -> Tensor:
    """Return a vector for each bag. A bag with no rows gives zeros."""
    if mode != "max":
        return _Lookup.apply(weight, weights, rows, offsets, mode == "mean", None)
    present = rows.read >= 0
    if backend_of(offsets.device) == "triton":
        # Dropping absent rows would wait for the device. They point at a row of padding instead.
        padding = len(present)
        places = torch.where(present, torch.arange(padding, device=offsets.device), padding)
        vectors = F.pad(gather(weight, rows), (0, 0, 0, 1))
        return F.embedding_bag(
            places, vectors, offsets, mode="max", include_last_offset=True, padding_idx=padding
        )
    vectors = gather(weight, rows._replace(read=rows.read[present], trained=rows.trained[present]))
    places = torch.arange(len(vectors), device=offsets.device)
    offsets = F.pad(present.cumsum(0), (1, 0))[offsets]
    return F.embedding_bag(places, vectors, offsets, mode="max", include_last_offset=True)


def reading(
    weight: Tensor, rows: Rows, offsets: Tensor, weights: Tensor | None, mode: str | None
) -> Task[Callable[[], Tensor]]:
    """Run the kernels of ``pool``, or without a mode of ``gather``, and of its backward pass.

    The function returned gives the result its place in autograd. Call those of several tasks in a
    fixed order: an activation checkpoint tells saved tensors apart by nothing else.
    """
    stored, mean = storage_of(weight).detach(), mode == "mean"
    if mode is None:
        vectors = yield from ops.as_task(ops.gather, stored, rows.read)
        return partial(_Lookup.apply, weight, None, rows, None, False, _Done(vectors))
    if mode == "max":  # only a table that is looked up alone has this mode
        return partial(pool, weight, rows, offsets, weights, mode)
    plain_weights, entries, borrowed = None if weights is None else weights.detach(), None, None
    vectors = yield from ops.as_task(ops.pool, stored, rows.read, offsets, plain_weights, mean)
    if torch.is_grad_enabled():
        if weight.requires_grad:
            entries = yield from ops.as_task(ops.bag_entries, rows.read, offsets, mean)
        borrowed = _borrowed(stored, rows, weights)
    return partial(_Lookup.apply, weight, weights, rows, offsets, mean, _Done(vectors, entries, borrowed))


def replicator_of(weight: Tensor) -> DistributedDataParallel | None:
    """Return the DDP module that is running now, if it averages the gradient of ``weight``."""
    ddp = DistributedDataParallel._active_ddp_module
    is_replicated = ddp is not None and any(weight is parameter for parameter in ddp._module_parameters)
    return ddp if is_replicated else None


class _Table(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class _Done(NamedTuple):
    """What a task has worked out before autograd sees the lookup."""

    vectors: Tensor
    entries: tuple[Tensor, Tensor] | None = None
    borrowed: Tensor | None = None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weight: Tensor,
        weights: Tensor | None,
        rows: Rows,
        offsets: Tensor | None,
        mean: bool,
        done: _Done | None,
    ) -> Tensor:
        table, stored = _Table(weight.shape, weight.dtype, weight.device), storage_of(weight)
        if any(ctx.needs_input_grad):
            ctx.table, ctx.rows, ctx.offsets, ctx.mean = table, rows, offsets, mean
            ctx.is_lazy, ctx.entries = _may_be_lazy(weight, rows.sparse), done and done.entries
            vectors = _borrowed(stored, rows, weights) if done is None else done.borrowed
            ctx.save_for_backward(weight if ctx.needs_input_grad[1] else None, weights, vectors)
        if done is not None:
            return done.vectors.to(table.dtype)
        if offsets is None:
            return ops.gather(stored, rows.read).to(table.dtype)
        return ops.pool(stored, rows.read, offsets, weights, mean).to(table.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, weights, vectors = ctx.saved_tensors
        rows, table = ctx.rows, ctx.table
        bags, scales = None, weights
        if ctx.offsets is not None:
            bags, shares = ctx.entries or ops.bag_entries(rows.read, ctx.offsets, ctx.mean)
            scales = shares if ctx.mean else weights

        weight_grad: Tensor | None = None
        weights_grad = None
        if ctx.needs_input_grad[1]:
            vectors = gather(weight, rows._replace(on_backward=None)) if vectors is None else vectors
            weights_grad = torch.where(rows.read >= 0, (vectors * grad[bags]).sum(1), 0).to(weights.dtype)
        if ctx.needs_input_grad[0] and ctx.is_lazy and not torch.is_grad_enabled():
            # These outlive the backward pass, and the caller may reuse their memory.
            scales = None if weights is None and not ctx.mean else scales.clone()
            values = grad.clone(memory_format=torch.contiguous_format)
            weight_grad = RowGradient.of(table, Entries(rows.trained, values, bags, scales))
        elif ctx.needs_input_grad[0]:
            if not torch.is_grad_enabled():
                grad, scales = grad.detach(), None if scales is None else scales.detach()
            entries = Entries(rows.trained, grad, bags, scales)
            weight_grad = (entries.to_sparse if rows.sparse else entries.to_dense)(table.shape, table.dtype)
        if rows.on_backward is not None:
            rows.on_backward()
        return weight_grad, weights_grad, None, None, None, None


def _borrowed(stored: Tensor, rows: Rows, weights: Tensor | None) -> Tensor | None:
    """Copy the vectors for the gradient of ``weights``, if a row that is only read may go to a new id."""
    is_needed = weights is not None and weights.requires_grad and rows.read is not rows.trained
    return ops.gather(stored, rows.read) if is_needed else None


def _may_be_lazy(weight: Tensor, sparse: bool) -> bool:
    optimizer: Any = SPARSE_STEPPERS.get(id(weight))
    if optimizer is None:
        return False
    optimizer._explained.add(id(weight))
    if replicator_of(weight) is None:
        return True
    if not sparse:
        warn(
            "DistributedDataParallel averages the whole gradient of a table built with sparse=False, so "
            "sparse_step=True takes dense steps on it. Build it with sparse=True to step by rows."
        )
    return False
