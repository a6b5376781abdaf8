"""The table group: a lookup in many tables as one autograd node, with one kernel call each way."""

from collections.abc import Sequence
from functools import partial
from itertools import compress, pairwise, repeat
from operator import attrgetter, is_not, itemgetter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec._checks import warn
from lowprec.compat.distributed import replicated_parameters
from lowprec.compat.engine import (
    active_ddp,
    after_backward,
    are_transforms_active,
    backward_pass_id,
    is_batched_gradient,
    is_in_dual_level,
    keeps_graph,
    will_accumulate,
)
from lowprec.compat.tensors import no_subclass_functions
from lowprec.kernels import groups
from lowprec.kernels.descriptors import Batch, Entries, Layout, lone_layout
from lowprec.kernels.devices import backend_of
from lowprec.tables import loose
from lowprec.tables.bags import lone_batch
from lowprec.tables.entries import as_dense, as_sparse
from lowprec.tables.gradient import Contents, row_gradient
from lowprec.tables.lock import Guard
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.pins import Lookup, Pins
from lowprec.tables.store import RowStore

# What a ZCH table's share of a lookup answers to in the backward pass. Without a Lookup, no row is pinned.
Pin = tuple[Guard, Pins, Lookup | None]

_weight, _shape, _dtype = attrgetter("weight"), attrgetter("shape"), attrgetter("dtype")
_requires_grad, _is_given, _second = attrgetter("requires_grad"), partial(is_not, None), itemgetter(1)


class TableGroup(NamedTuple):
    """Tables on one device that are read together. A store may come twice.

    Tensor subclasses' ``__torch_function__`` must be off while it is used.

    Attributes:
        sparse: Whether each table's gradient is a sparse tensor, where it is built at all.
        is_max: Whether a lone table's bags take the greatest of their vectors.
        stand_ins: For some of the tables, by number, stored rows that are read in place of their own.
    """

    stores: Sequence[RowStore]
    layout: Layout
    sparse: Sequence[bool]
    is_max: bool = False
    stand_ins: Sequence[tuple[int, Tensor]] = ()

    @staticmethod
    def alone(weight: Tensor, mode: str | None, sparse: bool) -> "TableGroup":
        """Return a group of one table. With no ``mode``, it gives a vector for each id."""
        return TableGroup([RowStore.of(weight)], lone_layout(mode == "mean"), [sparse], mode == "max")

    def read(self, batch: Batch, trained: Tensor | None = None, pins: Sequence[Pin] = ()) -> list[Tensor]:
        """Return each feature's vectors in its table's reported dtype, or one tensor if the layout is joined.

        ``batch`` has the rows to read in place of ids, and ``trained`` those that get the gradient, if
        they differ. A negative row is none. The backward pass keeps both, so nobody may change them.
        """
        trained = batch.ids if trained is None else trained
        if self.is_max:
            return [self._greatest(batch, trained, pins)]
        weights = list(map(_weight, self.stores))
        if not torch.is_grad_enabled() and not is_in_dual_level():
            return self._outputs(batch, weights, list(map(_second, map(_shape, weights))))
        # A table that comes twice gets its gradients last first, as it would from separate lookups.
        return list(_Read.apply((self, batch, trained, pins), batch.weights, *weights[::-1]))

    def _outputs(self, batch: Batch, weights: Sequence[Tensor], widths: list[int]) -> list[Tensor]:
        tables = list(map(getattr, weights, repeat("stored"), weights))
        for number, rows in self.stand_ins:
            tables[number] = rows
        outputs = groups.read(tables, widths, self.layout, batch)
        if set(map(_dtype, weights)) == {torch.float32}:
            return outputs
        return [
            output.to(weights[table].dtype)
            for output, table in zip(outputs, self.layout.tables, strict=False)
        ]

    def _greatest(self, batch: Batch, trained: Tensor, pins: Sequence[Pin]) -> Tensor:
        rows, offsets, present, group = batch.ids, batch.offsets, batch.ids >= 0, self._replace(is_max=False)
        if backend_of(rows.device) == "triton":
            # Dropping absent rows would wait for the device. They point at a row of padding instead.
            padding = len(rows)
            places = torch.where(present, torch.arange(padding, device=rows.device), padding)
            vectors = F.pad(group.read(lone_batch(rows), trained, pins)[0], (0, 0, 0, 1))
            return F.embedding_bag(
                places, vectors, offsets, mode="max", include_last_offset=True, padding_idx=padding
            )
        (vectors,) = group.read(lone_batch(rows[present]), trained[present], pins)
        places, offsets = (
            torch.arange(len(vectors), device=rows.device),
            F.pad(present.cumsum(0), (1, 0))[offsets],
        )
        return F.embedding_bag(places, vectors, offsets, mode="max", include_last_offset=True)


def is_replicated(weight: Tensor, ddp: Any) -> bool:
    """Return whether ``ddp``, which may be None, averages the gradient of ``weight``."""
    return ddp is not None and id(weight) in map(id, replicated_parameters(ddp))


_Call = tuple[TableGroup, Batch, Tensor, Sequence[Pin]]  # the arguments of `read`


class _Pass(list[bool]):
    """A backward pass. The engine holds it, so it is dropped if the pass fails, and empties it at the end."""


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, scales: Tensor | None, *last_first: Tensor) -> tuple[Tensor, ...]:
        (group, batch, trained, pins), weights = call, last_first[::-1]
        widths = list(map(_second, shapes := list(map(_shape, weights))))
        batch = batch if scales is None else batch._replace(weights=scales.detach())
        if any(ctx.needs_input_grad):
            ctx.set_materialize_grads(False)
            ctx.call, ctx.widths, ctx.is_lazy = (group, batch, trained, pins), widths, _laziness(group)
            ctx.shapes = shapes
            saved: Sequence[Any] = ()
            if ctx.needs_input_grad[1]:
                # A row that is read but not trained is not pinned either, so its vector is copied.
                ctx.has_vectors = batch.ids is not trained
                saved = (
                    _vectors(group, batch, [each.detach() for each in weights])
                    if ctx.has_vectors
                    else weights
                )
            ctx.save_for_backward(scales, *saved)
            ctx.spent = set()
        return tuple(group._outputs(batch, weights, widths))

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError(
            "forward-mode AD does not work through a lookup in a ZCH table; "
            "make the looked-up vectors dual instead"
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if are_transforms_active() or any(map(is_batched_gradient, filter(_is_given, grads))):
            raise NotImplementedError(
                "batched gradients (is_grads_batched, vectorize=True, vmap over autograd.grad) do not work "
                "through a lowprec lookup; take them one at a time, or for a converted table use torch.func"
            )
        (group, batch, trained, pins), layout, widths = ctx.call, ctx.call[0].layout, ctx.widths
        # Each table's outputs may have a backward pass of their own, as if each table had its own node.
        reached = set(layout.tables if layout.is_joined else compress(layout.tables, map(_is_given, grads)))
        is_needed = batch.weights is not None or not reached.isdisjoint(ctx.spent)
        kept: Any = ctx.saved_tensors if is_needed else [None]  # it raises at a second pass
        scales, *saved = kept
        if not keeps_graph():
            ctx.spent |= reached
        is_wanted = list(ctx.needs_input_grad[:1:-1])
        with no_subclass_functions():
            if type(None) in map(type, grads):
                grads = _with_zeros(grads, ctx.call, widths, is_wanted)
            # Unbuilt gradients outlive the backward pass, so they copy what the caller may reuse.
            is_lazy = [False] * len(widths) if torch.is_grad_enabled() else ctx.is_lazy
            if torch.is_grad_enabled():
                batch = batch._replace(weights=scales)
            elif any(map(_requires_grad, grads)):
                grads = tuple(map(Tensor.detach, grads))  # type: ignore[arg-type]
            entries = groups.spread(widths, layout, batch, trained, grads, any(is_lazy))  # type: ignore[arg-type]
            if pins:
                _pin(ctx, entries, is_wanted, reached)
            scales_grad = None
            if ctx.needs_input_grad[1]:
                vectors = saved if ctx.has_vectors else _vectors(group, batch, saved)
                terms = [
                    (own * each.values[each.sources]).sum(1)
                    for own, each in zip(vectors, entries, strict=True)
                ]
                scales_grad = torch.where(batch.ids >= 0, torch.cat(terms), 0).to(scales.dtype)
            return None, scales_grad, *_gradients(ctx, entries, is_wanted, is_lazy)


def _gradients(ctx: Any, entries: list[Entries], is_wanted: list[bool], is_lazy: list[bool]) -> list[Any]:
    """Return the gradient of each weight, last first."""
    group = ctx.call[0]
    lazy: dict[RowStore, Contents] = {}
    gradients: list[Any] = [None] * len(entries)
    for place, number in enumerate(reversed(range(len(entries)))):
        store, own = group.stores[number], entries[number]
        if not is_wanted[number]:
            continue
        if not is_lazy[number]:
            build = as_sparse if group.sparse[number] else as_dense
            gradients[place] = build(own, ctx.shapes[number], store.weight.dtype)
            if build is as_dense and (table := store.table) is not None:
                table.fill_all("a dense step", USE_SPARSE_STEP)
        elif store in lazy:
            lazy[store].parts += [own]
        else:
            lazy[store] = Contents([own])
            gradients[place] = row_gradient(store.weight, lazy[store])
    return gradients


def _laziness(group: TableGroup) -> list[bool]:
    """Return which tables' gradients stay unbuilt."""
    is_lazy, ddp = [store.stepper() is not None for store in group.stores], active_ddp()
    for number, store in enumerate(group.stores):
        store.was_looked_up = True
        if ddp is not None and is_lazy[number] and is_replicated(store.weight, ddp):
            is_lazy[number] = False
            if not group.sparse[number]:
                warn(
                    "DistributedDataParallel averages the whole gradient of this table, so sparse_step=True "
                    "takes dense steps on it. To step by rows, keep the weight in an nn.Embedding or "
                    "nn.EmbeddingBag, and leave out DDP options such as mixed_precision."
                )
    return is_lazy


def _pin(ctx: Any, entries: list[Entries], is_wanted: list[bool], reached: set[int]) -> None:
    """Move each table's pins from its graph to the gradient that it is about to get."""
    is_last, this_pass = not keeps_graph(), _Pass([True])
    after_backward(this_pass.clear)
    nodes = ctx.next_functions[::-1]
    for number, ((guard, pins, lookup), store) in enumerate(
        zip(ctx.call[3], ctx.call[0].stores, strict=True)
    ):
        if number not in reached:
            continue
        if pins.is_replaced:
            raise RuntimeError(
                "a ZCH table was loaded, grown or reset between a lookup and its backward pass, or had "
                "ids removed; do that between steps"
            )
        if lookup is None:
            if pins.awaits_backward:
                with guard.lock:
                    pins.on_unpinned_backward(store.weight)
            continue
        with guard.lock:
            pins.on_backward(lookup, store.weight, this_pass, is_last)
            try:
                is_wanted[number] = is_wanted[number] and will_accumulate(nodes[number][0])
            except RuntimeError as error:
                if "autograd.grad" not in str(error):
                    raise
                pins.claims += [_claim(store, entries[number].rows)]
            else:
                if is_wanted[number]:
                    pins.held.add(entries[number].rows)


def _claim(store: RowStore, rows: Tensor) -> loose.Claim:
    """Pin ``rows`` to the gradient that ``torch.autograd.grad`` returns, once all its terms are summed."""
    token, this_pass = loose.Token(), backward_pass_id()

    def follow(gradient: Tensor) -> None:
        if backward_pass_id() == this_pass:
            loose.follow(gradient, frozenset([token]))
        else:  # that pass failed
            handle.remove()

    handle = store.weight.register_hook(follow)
    after_backward(handle.remove)
    return loose.Claim(store.weight, store.values, rows, token)


def _with_zeros(
    grads: Sequence[Any], call: _Call, widths: list[int], is_wanted: list[bool]
) -> tuple[Any, ...]:
    """Fill in the gradients of unused outputs. A table with none but those gets no gradient."""
    group, batch, trained, _ = call
    layout, starts = group.layout, batch.bag_starts
    if layout.is_joined:
        is_wanted[:] = [False] * len(widths)
        return (trained.new_zeros((starts[1], sum(widths[t] for t in layout.tables)), dtype=torch.float32),)
    for number, (first, end) in enumerate(pairwise(layout.starts)):
        is_wanted[number] &= any(grad is not None for grad in grads[first:end])
    return tuple(
        trained.new_zeros((end - first, widths[table]), dtype=torch.float32) if grad is None else grad
        for grad, table, (first, end) in zip(grads, layout.tables, pairwise(starts), strict=True)
    )


def _vectors(group: TableGroup, batch: Batch, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return each table's vector for each of its ids."""
    starts, numbers = [batch.id_starts[at] for at in group.layout.starts], range(len(weights))
    layout = Layout(range(len(weights) + 1), numbers, group.layout.means, False)
    each = TableGroup(list(map(RowStore.of, weights)), layout, group.sparse, False, group.stand_ins)
    return each.read(Batch(batch.ids, None, None, starts, starts))
