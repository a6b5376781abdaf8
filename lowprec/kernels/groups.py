"""The phases of a step, each for many tables at once.

On the CPU a phase is one kernel call over the tables' descriptors. On a GPU it is a few launches for
all the tables of one width and format. Other devices, and tables that those kernels cannot read in
place, go through ``ops`` one table after another.
"""

from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter, sub
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.engine import num_dispatch_modes
from lowprec.kernels import ops
from lowprec.kernels.descriptors import (
    FORMATS,
    PLAIN_TYPES,
    Batch,
    Descriptors,
    Entries,
    Layout,
    NewRows,
    Step,
    describe,
)
from lowprec.kernels.device_steps import DeviceStep
from lowprec.kernels.devices import backend_of
from lowprec.kernels.idmaps import idmap_for

_dtype, _width = attrgetter("dtype"), attrgetter("width")


def read(tables: Sequence[Tensor], widths: Sequence[int], layout: Layout, batch: Batch) -> list[Tensor]:
    """Return the vectors of each feature's bags, or one tensor of them all if the layout is joined.

    The batch holds rows in place of ids, in contiguous int64 tensors. See ``reference.pool``.
    """
    if _are_native(batch.ids, [batch.weights]) and (described := describe(tables, widths)):
        return ops.load("cpu").read(described, layout, batch)
    if (gpu := _triton_for([batch.ids, *tables], [batch.weights])) and all(
        map(gpu.has_kernel, tables, widths)
    ):
        return gpu.read(tables, widths, layout, batch)
    outputs: list[Tensor] = []
    for table, width, mean, (first, end) in zip(
        tables, widths, layout.means, pairwise(layout.starts), strict=True
    ):
        rows, offsets, weights = share(batch, first, end)
        vectors = (
            ops.gather(table, rows, width)
            if offsets is None
            else ops.pool(table, rows, offsets, weights, mean, width)
        )
        sizes = list(map(sub, batch.bag_starts[first + 1 : end + 1], batch.bag_starts[first:end]))
        outputs += [vectors] if len(sizes) == 1 else map(Tensor.clone, vectors.split(sizes))
    return [torch.cat(outputs, dim=1)] if layout.is_joined and outputs[1:] else outputs


def spread(
    widths: Sequence[int], layout: Layout, batch: Batch, trained: Tensor, grads: Sequence[Tensor], copy: bool
) -> list[Entries]:
    """Return each table's gradient, given those of the outputs of :func:`read` and the rows that train.

    With ``copy`` the entries have memory of their own. Without it they can be differentiated.
    """
    if copy and _are_native(trained, [batch.weights, *grads]):
        return ops.load("cpu").spread(widths, layout, batch, trained, grads)
    if copy and (gpu := _triton_for([trained], [batch.weights, *grads])):
        return gpu.spread(widths, layout, batch, trained, grads)
    if layout.is_joined:
        grads = grads[0].split([widths[table] for table in layout.tables], dim=1)
    gradients = []
    for mean, (first, end) in zip(layout.means, pairwise(layout.starts), strict=True):
        (rows, offsets, scales), bags = share(batch, first, end), None
        if offsets is not None:
            bags, shares = ops.bag_entries(rows, offsets, mean)
            scales = shares if mean else scales.clone() if copy and scales is not None else scales
        values = torch.cat(list(grads[first:end])) if copy or end - first > 1 else grads[first]
        own = trained[batch.id_starts[first] : batch.id_starts[end]]
        gradients.append(Entries(own, values.contiguous(), bags, scales))
    return gradients


def start_rows_(changes: Sequence[NewRows]) -> None:
    """Give rows their starting values and state. The rows must be in range, or on a device -1."""
    states = [state for change in changes for state, _ in change.states]
    if _are_native(changes[0].rows, ()):
        tables, described = (
            describe([change.table for change in changes], map(_width, changes)),
            describe(states),
        )
        if tables is not None and described is not None:
            ops.load("cpu").start_rows_(tables, described, changes)
            return
    if gpu := _triton_for([x for change in changes for x in change[:3]] + states):
        gpu.start_rows_(changes)
        return
    for table, rows, ids, key, bounds, own_states, width, spill in changes:
        if spill is not None:
            rows = ids = torch.cat([rows, spill.listed()])
        if backend_of(rows.device) != "triton":  # only Triton's kernels pass over a -1
            rows, ids = rows[rows >= 0], ids[rows >= 0]
        ops.init_rows_(table, rows.to(table.device), ids.to(table.device), key, bounds, width)
        for state, value in own_states:
            fill_rows_(state, rows, value)


def fill_rows_(tensor: Tensor, rows: Tensor, value: float) -> None:
    """Set all of each row to ``value``. A row of -1 is none."""
    if rows.device == tensor.device and backend_of(rows.device) == "triton":
        idmap_for(rows.device).fill_rows_(tensor, rows, value)
    else:
        tensor.index_fill_(0, rows[rows >= 0].to(tensor.device), value)


def step_rows_(steps: Sequence[Step]) -> None:
    """Take sparse steps, whose shapes have been checked. Tables that share memory step one after another."""
    if described := _described(steps):
        ops.load("cpu").step_rows_(*described, steps)
        return
    on_device = []
    for table, own_states, gradient, rule, scalars, stream, nearest in steps:
        as_tables = [state.view(len(state), -1) for state in own_states]
        if can_step(step := DeviceStep(table, as_tables, gradient, rule, scalars, stream, nearest)):
            on_device.append(step)
        else:
            words = torch.tensor(stream, dtype=torch.int64, device="cpu")
            ops.sparse_step_(table, as_tables, *gradient, rule, list(scalars), words, nearest)
    step_on_device_(on_device)


def can_step(step: DeviceStep) -> bool:
    """Return whether ``step_on_device_`` can take a step."""
    values = step.gradient.values if isinstance(step.gradient, Entries) else step.gradient
    gpu = _triton_for([step.table, values, *step.states])
    return gpu is not None and gpu.can_step(step)


def step_on_device_(steps: Sequence[DeviceStep]) -> None:
    """Take steps on a GPU, whose shapes have been checked."""
    if steps:
        ops.load("triton").step_(steps)


def _triton_for(tensors: Sequence[Tensor], reals: Sequence[Tensor | None] = ()) -> Any:
    """Return the Triton back end if it can be given the addresses of these tensors, and otherwise None."""
    device, own = tensors[0].device, [each for each in reals if each is not None]
    is_plain = (
        backend_of(device) == "triton"
        and not num_dispatch_modes()
        and all(type(x) in PLAIN_TYPES and x.device == device for x in (*tensors, *own))
        and set(map(_dtype, own)) <= {torch.float32}
    )
    return ops.load("triton") if is_plain else None


def _are_native(rows: Tensor, reals: Sequence[Tensor | None]) -> bool:
    """Return whether the CPU's kernels can be given the addresses of these tensors."""
    for each in reals:
        if each is not None and (type(each) not in PLAIN_TYPES or each.dtype is not torch.float32):
            return False
    is_plain = type(rows) in PLAIN_TYPES and rows.dtype is torch.int64
    return is_plain and backend_of(rows.device) == "cpu" and not num_dispatch_modes()


def _described(steps: Sequence[Step]) -> tuple[Descriptors, Descriptors] | None:
    """Return the descriptors of the tables and of their state, if the CPU can take all the steps at once."""
    tables, states, widths = [], [], []
    given: list[Tensor] = []
    for table, own, (rows, values, sources, scales), _, _, _, _ in steps:
        tables += [table]
        states += own
        widths += [values.shape[1]]
        given += (rows, values) if sources is None else (rows, values, sources)
        given += () if scales is None else (scales,)
        if (
            rows.dtype is not torch.int64
            or values.dtype not in FORMATS
            or (sources is not None and sources.dtype is not torch.int64)
            or (scales is not None and scales.dtype is not torch.float32)
        ):
            return None
    if not _are_native(given[0], ()) or set(map(type, given)) != {Tensor}:
        return None
    if any(map(Tensor.is_neg, given)) or not all(map(Tensor.is_contiguous, given)):
        return None
    described, of_states = describe(tables, widths), describe(states)
    if described is None or of_states is None or not described.are_apart:
        return None
    return (described, of_states) if 0 < min(widths) <= max(widths) <= ops.load("cpu").MAX_WIDTH else None


def share(batch: Batch, first: int, end: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the rows, offsets and weights of the features from ``first`` to ``end``."""
    rows, offsets, weights, id_starts, bag_starts = batch
    if end - first == len(id_starts) - 1:
        return rows, offsets, weights
    own = slice(id_starts[first], id_starts[end])
    if offsets is not None:
        offsets = offsets[bag_starts[first] : bag_starts[end] + 1] - own.start
    return rows[own], offsets, None if weights is None else weights[own]
