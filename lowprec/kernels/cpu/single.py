"""The ops on one table, each as a group of one. What has no kernel goes to its ``reference`` twin."""

import torch
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu import grouping, init, lookup, step
from lowprec.kernels.cpu.launch import address, packed
from lowprec.kernels.descriptors import Batch, Entries, NewRows, Step, describe, lone_layout
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import key_and_step


def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """See ``reference.gather``."""
    if (tables := describe([table.detach()], [width])) is None:
        return reference.gather(table, rows, width)
    span = 0, rows.numel()
    return lookup.read(tables, lone_layout(False), Batch(rows.contiguous(), None, None, span, span))[0]


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """See ``reference.pool``."""
    if (tables := describe([table.detach()], [width])) is None:
        return reference.pool(table, rows, offsets, weights, mean, width)
    weights = None if weights is None else packed(weights.float()).view(rows.numel())
    batch = Batch(
        rows.contiguous(), offsets.contiguous(), weights, (0, rows.numel()), (0, offsets.numel() - 1)
    )
    return lookup.read(tables, lone_layout(mean), batch)[0]


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """See ``reference.bag_entries``."""
    bags, shares = lookup.bag_entries(_indices(rows).view(-1), _indices(offsets), mean)
    return bags, rows.new_empty(0, dtype=torch.float32) if shares is None else shares


def init_rows_(
    table: Tensor, rows: Tensor, ids: Tensor, key: int, bounds: list[float], width: int = 0
) -> None:
    """See ``reference.init_rows_``."""
    if (tables := describe([table.detach()], [width])) is None:
        reference.init_rows_(table, rows, ids, key, bounds, width)
    elif count := rows.numel():
        _check_rows(rows, table)
        change = NewRows(table, _indices(rows), _indices(ids).view(count), key, bounds)
        init.start_rows_(tables, (), [change])


def scatter_(table: Tensor, rows: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """See ``reference.scatter_``."""
    values = packed(values.detach())
    if (described := describe([table.detach(), values], values.shape[1:])) is None:
        reference.scatter_(table, rows, values, stream, start, nearest)
    elif count := rows.numel():
        _check_rows(rows := _indices(rows), table)
        inputs = *described[0], rows.data_ptr(), *described[1][:2], *key_and_step(stream), start, nearest
        step.scatter([(count, 2 * values.shape[1], *inputs)])


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``."""
    entries = _checked(Entries(rows, values, sources, scales))
    if (described := describe([entries.values])) is None:
        return reference.sum_rows(rows, values, sources, scales, num_rows)
    return grouping.sum_rows(entries, described[0], num_rows)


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
    if rule == Rule.ROWWISE_ADAGRAD or is_scaled(weight):
        rows = torch.arange(len(weight), device="cpu")
        sparse_step_(weight, states, rows, grad, None, None, rule, scalars, stream, nearest)
    elif describe([tensor.detach() for tensor in (weight, grad, *states)]) is None:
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
    entries = _checked(Entries(rows, values, sources, scales))
    described = describe([tensor.detach() for tensor in (weight, entries.values, *states)], values.shape[1:])
    if described is None or not 0 < described[0].width <= step.MAX_WIDTH:
        reference.sparse_step_(weight, states, rows, values, sources, scales, rule, scalars, stream, nearest)
        return
    own = Step(weight, states, entries, Rule(rule), Scalars(*scalars), stream.tolist(), nearest)
    step.step_rows_(described[:1], described[2:], [own])


def _check_rows(rows: Tensor, table: Tensor) -> None:
    least, most = map(int, rows.aminmax())
    if least < 0 or most >= len(table):
        raise IndexError(f"rows {least} to {most} are out of range for a table of {len(table):,} rows")


def _indices(tensor: Tensor) -> Tensor:
    address(tensor := packed(tensor), torch.int64)
    return tensor


def _checked(entries: Entries) -> Entries:
    rows, values, sources, scales = entries
    if any(each is not None and each.numel() != rows.numel() for each in (sources, scales)):
        raise ValueError(f"a gradient with {rows.numel():,} entries needs as many sources and scales")
    return Entries(
        _indices(rows),
        packed(values.detach()),
        None if sources is None else _indices(sources),
        None if scales is None else packed(scales.float()),
    )
