"""The phases of a step, each for many tables at once.

On the CPU a phase is one call of a program that lasts as long as the tables stay where they are. On a GPU it
is a few launches for all the tables of one width and format. Other devices, and tables that those kernels
cannot read in place, go through ``ops`` one table after another.
"""

from collections.abc import Sequence
from itertools import pairwise
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from lowprec.integrations.autograd import num_dispatch_modes
from lowprec.kernels import ops
from lowprec.kernels.descriptors import PLAIN_TYPES, Batch, Entries, Layout, NewRows, forms_of
from lowprec.kernels.device_steps import DeviceStep
from lowprec.kernels.devices import backend_of
from lowprec.kernels.idmaps import idmap_for


class Gradients(Protocol):
    """The gradient of each table of a lookup."""

    def __getitem__(self, number: int, /) -> Entries: ...


def read(
    tables: Sequence[Tensor], widths: tuple[int, ...], layout: Layout, batch: Batch, are_ids: bool = False
) -> tuple[list[Tensor], Tensor]:
    """Return the vectors of each feature's bags, or one tensor of them all if the layout is joined.

    The batch holds rows in contiguous int64 tensors, which are returned too. A negative row is none. If they
    ``are_ids`` of the user's, it is out of range instead, and a copy is returned. See ``reference.pool``.
    """
    is_native = are_native(batch.ids, [batch.weights])
    if is_native and (reader := ops.load("cpu").reader(forms_of(tables), widths, layout)):
        return reader(batch, are_ids)
    if are_ids:
        batch = batch._replace(ids=_checked_ids(tables, layout, batch))
    return _read_rows(tables, widths, layout, batch), batch.ids


def checked_rows(ids: Tensor, num_rows: int) -> Tensor:
    """Return a copy of int64 ``ids`` that are rows of a table, or raise if one is out of range."""
    if backend_of(ids.device) == "triton":  # asserted on the device, so that the host need not wait
        return ops.load("triton").checked_rows(ids, num_rows)
    if ids.numel():
        least, most = map(int, ids.aminmax())
        if least < 0 or most >= num_rows:
            raise IndexError(
                f"index {least if least < 0 else most} is out of range for a table of {num_rows:,} rows"
            )
    return ids.clone()


def _checked_ids(tables: Sequence[Tensor], layout: Layout, batch: Batch) -> Tensor:
    if (
        len(layout.tables) == 1 or backend_of(batch.ids.device) == "triton"
    ):  # its read checks each table's end
        return checked_rows(batch.ids, max(len(table) for table in tables))
    spans = zip(layout.tables, pairwise(batch.id_starts), strict=True)
    return torch.cat(
        [checked_rows(batch.ids[first:end], len(tables[table])) for table, (first, end) in spans]
    )


def _read_rows(tables: Sequence[Tensor], widths: Sequence[int], layout: Layout, batch: Batch) -> list[Tensor]:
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
        sizes = [stop - start for start, stop in pairwise(batch.bag_starts[first : end + 1])]
        outputs += [vectors] if len(sizes) == 1 else map(Tensor.clone, vectors.split(sizes))
    return [torch.cat(outputs, dim=1)] if layout.is_joined and outputs[1:] else outputs


def spread(
    heights: tuple[int, ...],
    widths: tuple[int, ...],
    layout: Layout,
    batch: Batch,
    trained: Tensor,
    grads: Sequence[Tensor],
    copy: bool,
) -> Gradients:
    """Return each table's gradient, given those of the outputs of :func:`read` and the rows that train.

    With ``copy`` the entries have memory of their own. Without it they can be differentiated.
    """
    if copy and are_native(trained, [batch.weights, *grads]):
        return ops.load("cpu").Spread(heights, widths, layout, batch, trained, grads)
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


def cpu_record_of(entries: Entries | Tensor) -> Any:
    """Return the record that the CPU's steps read, if the gradient is float32 and on the CPU."""
    if isinstance(entries, Tensor):
        is_plain = type(entries) is Tensor and entries.dtype is torch.float32 and entries.is_cpu
        is_native = is_plain and backend_of(entries.device) == "cpu" and not num_dispatch_modes()
        is_packed = (
            is_native
            and not entries.is_sparse
            and entries.is_contiguous()
            and not entries.is_neg()
            and entries.data_ptr()
        )
        return ops.load("cpu").record_of(entries) if is_packed else None
    if not (are_native(entries.rows, [entries.values, entries.scales]) and entries.rows.is_cpu):
        return None
    return ops.load("cpu").record_of(ops.load("cpu").checked(entries))


def start_rows_(changes: Sequence[NewRows]) -> None:
    """Give rows their starting values and state. The rows must be in range, or on a device -1."""
    states = [state for change in changes for state, _ in change.states]
    if are_native(changes[0].rows, ()):
        changes = [change for change in changes if not ops.load("cpu").start_rows_(change)]
    if not changes:
        return
    if gpu := _triton_for([x for change in changes for x in change[:3]] + states):
        gpu.start_rows_(changes)
        return
    for table, rows, ids, key, bounds, own_states, width, spill in changes:
        if spill is not None:
            rows = ids = torch.cat([rows, spill.listed()])
        if backend_of(rows.device) != "triton":  # only Triton's kernels pass over a -1
            rows, ids = rows[rows >= 0], ids[rows >= 0]
        ops.init_rows_(table.data, rows.to(table.device), ids.to(table.device), key, bounds, width)
        for state, value in own_states:
            fill_rows_(state, rows, value)


def fill_rows_(tensor: Tensor, rows: Tensor, value: float) -> None:
    """Set all of each row to ``value``. A row of -1 is none."""
    if rows.device == tensor.device and backend_of(rows.device) == "triton":
        idmap_for(rows.device).fill_rows_(tensor, rows, value)
    else:
        tensor.index_fill_(0, rows[rows >= 0].to(tensor.device), value)


def can_step(step: DeviceStep) -> bool:
    """Return whether ``step_on_device_`` can take a step."""
    values = step.gradient.values if isinstance(step.gradient, Entries) else step.gradient
    gpu = _triton_for([step.table, values, *step.states])
    return gpu is not None and gpu.can_step(step)


def step_on_device_(steps: Sequence[DeviceStep]) -> None:
    """Take steps on a GPU, whose shapes have been checked."""
    if steps:
        ops.load("triton").step_(steps)


def _triton_for(tensors: Sequence[Tensor], reals: Sequence[Tensor | None] = ()) -> ModuleType | None:
    """Return the Triton back end if it can be given the addresses of these tensors, and otherwise None."""
    device, own = tensors[0].device, [each for each in reals if each is not None]
    is_plain = (
        backend_of(device) == "triton"
        and not num_dispatch_modes()
        and all(type(x) in PLAIN_TYPES and x.device == device for x in (*tensors, *own))
        and all(x.dtype is torch.float32 for x in own)
    )
    return ops.load("triton") if is_plain else None


def are_native(rows: Tensor, reals: Sequence[Tensor | None]) -> bool:
    """Return whether the CPU's kernels can be given the addresses of these tensors."""
    for each in reals:
        if each is not None and (type(each) not in PLAIN_TYPES or each.dtype is not torch.float32):
            return False
    is_plain = type(rows) in PLAIN_TYPES and rows.dtype is torch.int64
    return is_plain and backend_of(rows.device) == "cpu" and not num_dispatch_modes()


def share(batch: Batch, first: int, end: int) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return the rows, offsets and weights of the features from ``first`` to ``end``."""
    rows, offsets, weights, id_starts, bag_starts = batch
    if end - first == len(id_starts) - 1:
        return rows, offsets, weights
    own = slice(id_starts[first], id_starts[end])
    if offsets is not None:
        offsets = offsets[bag_starts[first] : bag_starts[end] + 1] - own.start
    return rows[own], offsets, None if weights is None else weights[own]
