"""The table group: a lookup in many tables as one autograd node, with one kernel call each way."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.parallel import DistributedDataParallel

from lowprec._checks import warn
from lowprec.integrations.autograd import (
    active_ddp,
    after_backward,
    are_transforms_active,
    backward_pass_id,
    goes_to_grad,
    is_batched_gradient,
    is_in_dual_level,
    keeps_graph,
    may_set_gradient,
    version_of,
    will_accumulate,
)
from lowprec.integrations.dtensor import replicated_parameters
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels import groups
from lowprec.kernels.descriptors import Batch, Layout, lone_layout
from lowprec.kernels.devices import backend_of
from lowprec.tables.gradients.entries import as_dense, as_sparse
from lowprec.tables.gradients.origin import Origin, of_sum, origin_of
from lowprec.tables.gradients.pins import Lookup
from lowprec.tables.gradients.row_gradient import GradientParts, RowGradient, mend_, row_gradient, set_origin_
from lowprec.tables.lookups.bags import lone_batch
from lowprec.tables.memory.paging import USE_SPARSE_STEP
from lowprec.tables.store import RowStore


class TableGroup:
    """Tables on one device that are read together. A store may come twice.

    Tensor subclasses' ``__torch_function__`` must be off while it is used.

    Args:
        sparse: Whether each table's gradient is a sparse tensor, where it is built at all.
        is_max: Whether a lone table's bags take the greatest of their vectors.
    """

    def __init__(
        self, stores: Sequence[RowStore], layout: Layout, sparse: Sequence[bool], is_max: bool = False
    ) -> None:
        self.stores, self.layout, self.sparse, self.is_max = stores, layout, sparse, is_max
        self.weights = [store.weight for store in stores]

    @staticmethod
    def alone(weight: Tensor, mode: str | None, sparse: bool) -> "TableGroup":
        """Return a group of one table. With no ``mode``, it gives a vector for each id."""
        return TableGroup([RowStore.of(weight)], lone_layout(mode == "mean"), [sparse], mode == "max")

    def read(
        self,
        batch: Batch,
        trained: Tensor | None = None,
        lookup: Lookup | None = None,
        substitutes: dict[int, Tensor] | None = None,
    ) -> list[Tensor]:
        """Return each feature's vectors in its table's reported dtype, or one tensor if the layout is joined.

        Args:
            batch: It has the rows to read in place of ids. A negative row is none.
            trained: The rows that get the gradient, if they differ. Nobody may change either afterwards.
            lookup: What pins the rows, if the tables are ZCH ones.
            substitutes: For some of the tables, by number, stored rows that are read in place of their own.
        """
        call = _Call(self, batch, False, batch.ids if trained is None else trained, lookup, substitutes)
        return [self._greatest(call)] if self.is_max else call.run()

    def read_ids(self, batch: Batch) -> list[Tensor]:
        """As ``read``, for a user's ids that are the rows themselves. They are checked and copied."""
        if self.is_max:
            return self.read(batch._replace(ids=groups.checked_rows(batch.ids, len(self.weights[0]))))
        return _Call(self, batch, True, batch.ids).run()

    def _greatest(self, call: "_Call") -> Tensor:
        rows, offsets, present = call.batch.ids, call.batch.offsets, call.batch.ids >= 0
        if backend_of(rows.device) == "triton":
            # Dropping absent rows would wait for the device. They point at a row of padding instead.
            call.batch, padding = lone_batch(rows), len(rows)
            places = torch.where(present, torch.arange(padding, device=rows.device), padding)
            vectors = F.pad(call.run()[0], (0, 0, 0, 1))
            return F.embedding_bag(
                places, vectors, offsets, mode="max", include_last_offset=True, padding_idx=padding
            )
        call.batch, call.trained = lone_batch(rows[present]), call.trained[present]
        places, offsets = (
            torch.arange(len(call.trained), device=rows.device),
            F.pad(present.cumsum(0), (1, 0))[offsets],
        )
        return F.embedding_bag(places, call.run()[0], offsets, mode="max", include_last_offset=True)


def is_replicated(weight: Tensor, ddp: DistributedDataParallel | None) -> bool:
    """Return whether ``ddp``, which may be None, averages the gradient of ``weight``."""
    return ddp is not None and any(weight is each for each in replicated_parameters(ddp))


@dataclass(slots=True)
class _Call:
    """One lookup in a group, from its forward pass to its backward pass."""

    group: TableGroup
    batch: Batch
    are_ids: bool
    trained: Tensor
    lookup: Lookup | None = None
    substitutes: dict[int, Tensor] | None = None
    shapes: Sequence[torch.Size] = ()
    widths: tuple[int, ...] = ()
    ddp: DistributedDataParallel | None = None
    has_vectors: bool = False  # whether the vectors that were read are saved, or else the weights
    spent: frozenset[int] = frozenset()  # the tables whose last backward pass has run

    def run(self) -> list[Tensor]:
        if not torch.is_grad_enabled() and not is_in_dual_level():
            return self.outputs()
        # A table that comes twice gets its gradients last first, as it would from separate lookups.
        outputs = list(_Read.apply(self, self.batch.weights, *reversed(self.group.weights)))
        if self.lookup is not None and len(outputs) > 1:
            tables = self.group.layout.tables
            self.lookup.outputs = [(weakref.ref(out), n) for out, n in zip(outputs, tables, strict=True)]
        return outputs

    def outputs(self) -> list[Tensor]:
        weights, layout = self.group.weights, self.group.layout
        self.shapes = [weight.shape for weight in weights]
        self.widths = tuple([shape[1] for shape in self.shapes])
        tables = [getattr(weight, "stored", weight) for weight in weights]
        for number, rows in (self.substitutes or {}).items():
            tables[number] = rows
        outputs, rows = groups.read(tables, self.widths, layout, self.batch, self.are_ids)
        if self.are_ids:
            self.batch, self.trained = Batch(rows, *self.batch[1:]), rows
        if layout.is_joined:
            return outputs
        return [
            output if weights[table].dtype is output.dtype else output.to(weights[table].dtype)
            for output, table in zip(outputs, layout.tables, strict=True)
        ]

    def vectors(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return each table's vector for each of its ids, as read from ``weights``."""
        own, count = self.group.layout, len(weights)
        starts = [self.batch.id_starts[at] for at in own.starts]
        layout = Layout(tuple(range(count + 1)), tuple(range(count)), own.means, False)
        each = TableGroup([RowStore.of(weight) for weight in weights], layout, self.group.sparse)
        return each.read(Batch(self.batch.ids, None, None, starts, starts), substitutes=self.substitutes)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, scales: Tensor | None, *_: Tensor) -> tuple[Tensor, ...]:
        if scales is not None:
            call.batch = call.batch._replace(weights=scales.detach())
        outputs = call.outputs()
        if any(ctx.needs_input_grad):
            ctx.set_materialize_grads(False)
            ctx.call, call.ddp, saved = call, active_ddp(), []
            if ctx.needs_input_grad[1]:
                # A row that is read but not trained is not pinned either, so its vector is copied.
                call.has_vectors, saved = call.batch.ids is not call.trained, call.group.weights
                if call.has_vectors:
                    saved = call.vectors([weight.detach() for weight in saved])
            ctx.save_for_backward(scales, *saved)
            ctx.scales_version = None if scales is None else version_of(scales)
            if call.lookup is not None:
                call.lookup.await_backward(weakref.ref(ctx))
        return tuple(outputs)

    @staticmethod
    def jvp(ctx: Any, *_: object) -> Any:
        raise NotImplementedError(
            "forward-mode AD does not work through a lookup in a ZCH table; "
            "make the looked-up vectors dual instead"
        )

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        given = [grad for grad in grads if grad is not None]
        if are_transforms_active() or any(is_batched_gradient(grad) for grad in given):
            raise NotImplementedError(
                "batched gradients (is_grads_batched, vectorize=True, vmap over autograd.grad) do not work "
                "through a lowprec lookup; take them one at a time, or for a converted table use torch.func"
            )
        call: _Call = ctx.call
        # Each table's outputs may have a backward pass of their own, as if each table had its own node.
        reached = _reached(call.group.layout, grads, len(given))
        scales, *saved = _saved(ctx, reached)
        lookup, is_differentiable = call.lookup, torch.is_grad_enabled()
        origin = None if lookup is None else _pin_to_gradient(call, lookup, reached)
        if not keeps_graph():
            call.spent |= reached
            call.lookup = None if len(call.spent) == len(call.widths) else lookup
        with no_subclass_functions():
            if len(given) < len(grads):
                grads = _with_zeros(grads, call)
            batch = call.batch._replace(weights=scales) if is_differentiable else call.batch
            if not is_differentiable:
                grads = tuple([grad.detach() if grad.requires_grad else grad for grad in grads])
            # Unbuilt gradients outlive the backward pass, so they copy what the caller may reuse.
            is_lazy = [False] * len(call.widths) if is_differentiable else _laziness(call, ctx.next_functions)
            sizes = tuple([shape[0] for shape in call.shapes]), call.widths
            spread = groups.spread(*sizes, call.group.layout, batch, call.trained, grads, any(is_lazy))
            scales_grad = (
                _scales_gradient(call, spread, saved).to(scales.dtype) if ctx.needs_input_grad[1] else None
            )
            return None, scales_grad, *_gradients(ctx, spread, reached, is_lazy, origin)


def _saved(ctx: Any, reached: frozenset[int]) -> Sequence[Any]:
    """Return the per-sample weights, and then what their gradient needs. torch raises at a second pass."""
    spent, scales = ctx.call.spent, ctx.call.batch.weights
    is_intact = scales is None or (not ctx.needs_input_grad[1] and version_of(scales) == ctx.scales_version)
    return [scales] if is_intact and reached.isdisjoint(spent) else ctx.saved_tensors


def _reached(layout: Layout, grads: Sequence[Tensor | None], num_given: int) -> frozenset[int]:
    """Return the tables that have an output with a gradient."""
    if num_given == len(grads):
        return frozenset(layout.tables)
    return frozenset(table for table, grad in zip(layout.tables, grads, strict=False) if grad is not None)


def _pin_to_gradient(call: _Call, lookup: Lookup, reached: frozenset[int]) -> Origin:
    """Pass the pins on from the graph, and return the origin of the gradients that are to hold them."""
    if lookup.is_late:
        call.trained = lookup.rows_still_held().to(call.trained.device)
    lookup.await_step(None if len(reached) == len(call.widths) else reached, keeps_graph())
    return Origin.now(lookup.guard, [lookup])


def _laziness(call: _Call, edges: Sequence[tuple[Node | None, int]]) -> list[bool]:
    """Return which tables' gradients stay unbuilt.

    Under ``sparse_step=True`` all do. Otherwise those do that would be dense, and that go to a ``.grad``.
    """
    group = call.group
    is_lazy = [
        store.stepper() is not None or (not sparse and goes_to_grad(store.weight, node))
        for store, sparse, (node, _) in zip(group.stores, group.sparse, reversed(edges), strict=False)
    ]
    for number, weight in enumerate(group.weights if call.ddp is not None else ()):
        if is_lazy[number] and is_replicated(weight, call.ddp):
            is_lazy[number] = False
            if not group.sparse[number] and group.stores[number].stepper() is not None:
                warn(
                    "DistributedDataParallel averages the whole gradient of this table, so sparse_step=True "
                    "takes dense steps on it. To step by rows, keep the weight in an nn.Embedding or "
                    "nn.EmbeddingBag, and leave out DDP options such as mixed_precision."
                )
    return is_lazy


def _gradients(
    ctx: Any, spread: groups.Gradients, reached: frozenset[int], is_lazy: list[bool], origin: Origin | None
) -> list[Tensor | None]:
    """Return the gradient of each weight, last first, or None for one that is already in its ``.grad``."""
    call: _Call = ctx.call
    stores, device, edges = call.group.stores, call.trained.device, ctx.next_functions
    gradients: list[Tensor | None] = [None] * len(stores)
    for place, (node, _) in enumerate(edges[-len(stores) :]):
        number = len(stores) - 1 - place
        if node is None or number not in reached:
            continue
        store, weight = stores[number], stores[number].weight
        store.was_looked_up = True
        if (on_gradient := store.on_gradient()) is not None:
            on_gradient()
        if is_lazy[number]:
            contents = GradientParts(spread, number, origin, store.reference)
            gradient = row_gradient(call.shapes[number], weight.dtype, device, contents)
            # The engine would detach it, which for a subclass costs as much as the rest of a table's step.
            # But with a dense term, the engine's sum is a plain tensor, which is quicker to clip.
            is_alone = call.ddp is None and not store.has_dense_terms
            if is_alone and may_set_gradient(weight, node) and weight.grad is None:
                weight.grad = gradient
                continue
            gradients[place] = gradient
        else:
            build = as_sparse if call.group.sparse[number] else as_dense
            gradients[place] = build(spread[number], call.shapes[number], weight.dtype)
            if build is as_dense and (table := store.table()) is not None:
                table.fill_all("a dense step", USE_SPARSE_STEP)
        if origin is not None and not (is_lazy[number] and isinstance(weight.grad, RowGradient | None)):
            _follow(store, origin, node)
    return gradients


def _follow(store: RowStore, origin: Origin, node: Node) -> None:
    """Give ``origin`` to the plain tensor in which a gradient ends, since the engine's sums would drop it."""
    weight, this_pass = store.weight, backward_pass_id()
    try:
        is_accumulated = will_accumulate(node)
    except RuntimeError as error:
        if "autograd.grad" not in str(error):
            raise

        def on_returned(gradient: Tensor) -> None:
            if backward_pass_id() == this_pass:
                _add_origins(gradient, [origin])
            else:  # that pass failed
                handle.remove()

        handle = weight.register_hook(on_returned)
        after_backward(handle.remove)
    else:
        if is_accumulated:
            earlier = None if weight.grad is None else mend_(weight.grad, store.table())
            after_backward(lambda: _add_origins(weight.grad, [origin, earlier]))
    if (table := store.table()) is not None:
        for lookup in origin.lookups:
            lookup.note_version(table)


def _add_origins(gradient: Tensor | None, origins: list[Origin | None]) -> None:
    if gradient is not None and (
        origin := of_sum([each for each in (*origins, origin_of(gradient)) if each])
    ):
        set_origin_(gradient, origin)


def _scales_gradient(call: _Call, spread: groups.Gradients, saved: list[Tensor]) -> Tensor:
    terms = []
    for number, vectors in enumerate(saved if call.has_vectors else call.vectors(saved)):
        entries = spread[number]
        terms.append((vectors * entries.values[entries.sources]).sum(1))
    return torch.where(call.batch.ids >= 0, torch.cat(terms), 0)


def _with_zeros(grads: Sequence[Tensor | None], call: _Call) -> tuple[Tensor, ...]:
    """Fill in the gradients of unused outputs."""
    layout, starts = call.group.layout, call.batch.bag_starts
    widths = [call.widths[table] for table in layout.tables]
    shapes = [(end - first, width) for (first, end), width in zip(pairwise(starts), widths, strict=True)]
    return tuple(
        call.trained.new_zeros(shape, dtype=torch.float32) if grad is None else grad
        for grad, shape in zip(grads, [(starts[1], sum(widths))] if layout.is_joined else shapes, strict=True)
    )
