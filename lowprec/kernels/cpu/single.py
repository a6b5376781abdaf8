"""The ops on one table, each as a group of one. What has no kernel goes to its ``reference`` twin."""

import torch
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu import grouping, init, lookup, step
from lowprec.kernels.cpu.gradients import Spread, record_of
from lowprec.kernels.cpu.launch import address, packed
from lowprec.kernels.cpu.scatter import scatter
from lowprec.kernels.descriptors import Batch, Entries, NewRows, describe, forms_of, lone_layout
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import key_and_step


def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """See ``reference.gather``."""
    if (read := lookup.reader(forms_of([table]), (width,), lone_layout(False))) is None:
        return reference.gather(table, rows, width)
    span = 0, rows.numel()
    return read(Batch(rows.contiguous(), None, None, span, span), False)[0][0]


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """See ``reference.pool``."""
    if (read := lookup.reader(forms_of([table]), (width,), lone_layout(mean))) is None:
        return reference.pool(table, rows, offsets, weights, mean, width)
    weights = None if weights is None else packed(weights.float()).view(rows.numel())
    batch = Batch(
        rows.contiguous(), offsets.contiguous(), weights, (0, rows.numel()), (0, offsets.numel() - 1)
    )
    return read(batch, False)[0][0]


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """See ``reference.bag_entries``."""
    rows, num_bags = _indices(rows).view(-1), max(offsets.numel() - 1, 0)
    batch = Batch(rows, _indices(offsets), None, (0, len(rows)), (0, num_bags))
    nothing = rows.new_empty((num_bags, 0), dtype=torch.float32)
    _, _, bags, shares = Spread((0,), (0,), lone_layout(mean), batch, rows, [nothing])[0]
    assert bags is not None
    return bags, nothing.new_empty(0) if shares is None else shares


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """See ``reference.init_rows_``."""
    if count := rows.numel():
        _check_rows(rows, table)
        if not init.start_rows_(
            NewRows(table, _indices(rows), _indices(ids).view(count), key, bounds, (), width)
        ):
            reference.init_rows_(table, rows, ids, key, bounds, width)


def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """See ``reference.scatter_``."""
    values = packed(values.detach())
    target, source = describe(table, values.shape[1]), describe(values)
    if target is None or source is None:
        reference.scatter_(table, rows, values, stream, start, nearest)
    elif count := rows.numel():
        _check_rows(rows := _indices(rows), table)
        inputs = *target, rows.data_ptr(), *source[:2], *key_and_step(stream), start, nearest
        scatter(count, 2 * values.shape[1], *inputs)


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``."""
    entries = checked(Entries(rows, values, sources, scales))
    if (described := describe(entries.values)) is None:
        return reference.sum_rows(rows, values, sources, scales, num_rows)
    return grouping.sum_rows(entries, described, num_rows)


def dense_step_(
    weight: Tensor,
    states: list[Tensor],
    grad: Tensor,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """See ``reference.dense_step_``."""
    grad = packed(grad)
    if Rule(rule).num_rowwise or is_scaled(weight):
        rows = torch.arange(len(weight), device="cpu")
        sparse_step_(weight, states, rows, grad, None, None, rule, scalars, stream, nearest)
    elif None in [describe(tensor) for tensor in (weight, grad, *states)]:
        reference.dense_step_(weight, states, grad, rule, scalars, stream, nearest)
    else:
        step.step_all_(weight, states, grad, rule, Scalars(*scalars), stream, nearest)


def sparse_step_(
    weight: Tensor,
    states: list[Tensor],
    rows: Tensor,
    values: Tensor,
    sources: Tensor | None,
    scales: Tensor | None,
    rule: int,
    scalars: list[float],
    stream: Tensor,
    nearest: bool,
) -> None:
    """See ``reference.sparse_step_``."""
    entries = checked(Entries(rows, values, sources, scales))
    own = stream.clone()  # the kernel moves it on, which here is for the caller to do
    table = forms_of([weight, *states]), ((own.data_ptr(), nearest, values.shape[1]),)
    if (take := step.table_steps(*table, Rule(rule), Scalars(*scalars), False, values.dtype)) is None:
        reference.sparse_step_(weight, states, rows, values, sources, scales, rule, scalars, stream, nearest)
    else:
        record = record_of(entries)
        take([record.address], Scalars(*scalars))


def _check_rows(rows: Tensor, table: Tensor) -> None:
    least, most = map(int, rows.aminmax())
    if least < 0 or most >= len(table):
        raise IndexError(f"rows {least} to {most} are out of range for a table of {len(table):,} rows")


def _indices(tensor: Tensor) -> Tensor:
    address(tensor := packed(tensor), torch.int64)
    return tensor


def checked(entries: Entries) -> Entries:
    """Return entries as a kernel must have them."""
    rows, values, sources, scales = entries
    if any(each is not None and each.numel() != rows.numel() for each in (sources, scales)):
        raise ValueError(f"a gradient with {rows.numel():,} entries needs as many sources and scales")
    return Entries(
        _indices(rows),
        packed(values.detach()),
        None if sources is None else _indices(sources),
        None if scales is None else packed(scales.float()),
    )
