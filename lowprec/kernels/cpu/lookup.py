"""Reading rows. See ``reference.lookup`` for what each function returns."""

from typing import Any

import torch
from numba import float32, uint64
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.floats import fetch, read, write
from lowprec.kernels.cpu.launch import FORMATS, Constant, Floats, Ints, Kernel, Reals, Width, inlined, packed
from lowprec.kernels.cpu.simd import LANES, fill
from lowprec.kernels.tasks import Task

_ROWS_AHEAD = 24
_GROUP = 4 * LANES  # columns that are summed in registers at once


def gather(table: Tensor, rows: Tensor) -> Task[Tensor]:
    """See ``reference.gather``."""
    if not _is_supported(table):
        return reference.gather(table, rows)
    (num_rows, width), count = table.shape, rows.numel()
    out, fault = table.new_empty((count, width), dtype=torch.float32), rows.new_zeros(1)
    yield _gather.job(count, out, table, num_rows, width, rows.contiguous(), fault, cost=width)
    _check(fault, num_rows)
    return out


def pool(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool) -> Task[Tensor]:
    """See ``reference.pool``."""
    if not _is_supported(table):
        return reference.pool(table, rows, offsets, weights, mean)
    (num_rows, width), count, bags = table.shape, rows.numel(), offsets.numel() - 1
    if weights is not None:
        weights = packed(weights.float()).view(count)
    out, fault = table.new_empty((bags, width), dtype=torch.float32), rows.new_zeros(1)
    inputs = (rows.contiguous(), count, offsets.contiguous(), weights, weights is not None, mean)
    cost = width * (1 + count // max(1, bags))
    yield _pool.job(bags, out, table, num_rows, width, *inputs, fault, cost=cost)
    _check(fault, num_rows)
    return out


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> Task[tuple[Tensor, Tensor]]:
    """See ``reference.bag_entries``."""
    count, num_bags = rows.numel(), offsets.numel() - 1
    bags, shares = rows.new_empty(count), rows.new_empty(count if mean else 0, dtype=torch.float32)
    inputs = (rows.contiguous(), count, offsets.contiguous(), mean)
    yield _bag_entries.job(num_bags, bags, shares, *inputs, cost=1 + count // max(1, num_bags))
    return bags, shares


def _is_supported(table: Tensor) -> bool:
    return table.dtype in FORMATS and table.is_contiguous()


def _check(fault: Tensor, num_rows: int) -> None:
    if complement := int(fault.item()):
        raise IndexError(f"row {~complement} is out of range for a table of {num_rows:,} rows")


@Kernel
def _gather(
    first: int, last: int, out: Floats, table: Floats, num_rows: int, width: Width, rows: Ints, fault: Ints
) -> None:
    for i in range(first, last):
        fetch(table, rows[min(i + _ROWS_AHEAD, last - 1)] * width, width)
        row = rows[i]
        present = _is_present(row, num_rows, fault)
        for column in range(0, width, LANES):
            x = read(table, row * width + column, width - column) if present else fill(0, float32)
            write(out, i * width + column, width - column, x)


@Kernel
def _pool(
    first: int,
    last: int,
    out: Floats,
    table: Floats,
    num_rows: int,
    width: Width,
    rows: Ints,
    count: int,
    offsets: Ints,
    weights: Reals,
    weighted: Constant,
    mean: Constant,
    fault: Ints,
) -> None:
    for bag in range(first, last):
        start, stop = _span(offsets, bag, count)
        size = 0
        for i in range(start, stop):
            size += _is_present(rows[i], num_rows, fault)
        divisor = max(size, 1) if mean else 1
        terms = rows, weights, weighted, _ROWS_AHEAD
        sum_span(out, bag * width, table, num_rows, width, terms, (start, stop, count), divisor)


@Kernel
def _bag_entries(
    first: int, last: int, bags: Ints, shares: Reals, rows: Ints, count: int, offsets: Ints, mean: Constant
) -> None:
    for bag in range(first, last):
        start, stop = _span(offsets, bag, count)
        size = 0
        for i in range(start, stop):
            bags[i] = bag
            size += rows[i] >= 0
        if mean:
            for i in range(start, stop):
                shares[i] = float32(1) / float32(max(size, 1))


@inlined
def sum_span(
    out: Floats, at: int, table: Floats, num_rows: int, width: int, terms: Any, span: Any, divisor: int
) -> None:
    """Write the sum of some rows, over ``divisor``. Rows out of range are passed over.

    ``terms`` is (rows, their scales, whether there are scales, how far to prefetch ahead), and
    ``span`` is (the first term, the end of these terms, the end of all).
    """
    (rows, scales, scaled, ahead), (start, stop, end) = terms, span
    for column in range(0, width, _GROUP):
        left = width - column
        a = b = c = d = fill(0, float32)
        for i in range(start, stop):
            fetch(table, rows[min(i + ahead, end - 1)] * width + column, min(left, _GROUP))
            if uint64(rows[i]) < uint64(num_rows):
                row, scale = rows[i] * width + column, scales[i] if scaled else float32(1)
                a = a + scale * read(table, row, left)
                b = b + scale * read(table, row + LANES, left - LANES)
                c = c + scale * read(table, row + 2 * LANES, left - 2 * LANES)
                d = d + scale * read(table, row + 3 * LANES, left - 3 * LANES)
        write(out, at + column, left, a / divisor)
        write(out, at + column + LANES, left - LANES, b / divisor)
        write(out, at + column + 2 * LANES, left - 2 * LANES, c / divisor)
        write(out, at + column + 3 * LANES, left - 3 * LANES, d / divisor)


@inlined
def _span(offsets: Ints, bag: int, count: int) -> tuple[int, int]:
    """Return a bag's entries. Callers check offsets; this only keeps bad ones within memory."""
    return max(offsets[bag], 0), min(offsets[bag + 1], count)


@inlined
def _is_present(row: int, num_rows: int, fault: Ints) -> bool:
    if row >= num_rows:
        fault[0] = ~row
    return 0 <= row < num_rows
