"""Reading the rows of a batch, and sending its gradient back. ``kernels.groups`` says what each returns."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import sub
from typing import Any, NamedTuple

import torch
from numba import float32, uint64
from torch import Tensor

from lowprec.kernels.cpu import codec
from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, Width, inlined
from lowprec.kernels.cpu.launch import Kernel, address, addresses, packed, results, run
from lowprec.kernels.cpu.simd import LANES, fill, load, prefetch, store
from lowprec.kernels.descriptors import Batch, Descriptor, Entries, Layout
from lowprec.kernels.memory import LEAST_KEPT, scratch, use_huge_pages

_ROWS_AHEAD = 24
_GROUP = 4 * LANES  # columns that are summed in registers at once


class Terms(NamedTuple):
    """Rows to add up, each times its scale if there are scales."""

    rows: Ints
    size: int
    scales: Reals
    is_scaled: Constant


class _Vectors(NamedTuple):
    """Float32 vectors, which may be some columns of a wider tensor."""

    address: int
    stride: int


def read(tables: Sequence[Descriptor], layout: Layout, batch: Batch) -> list[Tensor]:
    """See ``groups.read``."""
    rows, offsets, weights, id_starts, bag_starts = batch
    widths = [tables[table].width for table in layout.tables]
    sizes = list(map(sub, bag_starts[1:], bag_starts))
    shapes = [(sizes[0], sum(widths))] if layout.is_joined else zip(sizes, widths, strict=True)
    outputs = [rows.new_empty(shape, dtype=torch.float32) for shape in shapes]
    if outputs[0].nbytes >> 22:  # it is fresh from the system, and would fault in page by page
        use_huge_pages(outputs[0])
    places = _places(outputs, widths, layout.is_joined)
    (faults, fault_at), rows_at = results(len(tables)), address(rows, torch.int64)
    features = zip(layout.tables, sizes, widths, places, id_starts, id_starts[1:], bag_starts, strict=False)
    if offsets is None:
        _gather(
            [
                (size, width, *tables[table], *out, rows_at + 8 * first, fault_at + 8 * table)
                for table, size, width, out, first, _, _ in features
            ]
        )
    else:
        offsets_at, scales = (
            address(offsets, torch.int64),
            (address(weights, torch.float32), weights is not None),
        )
        _pool(
            [
                (
                    *(size, width * (1 + (end - first) // (size or 1)), *tables[table], *out),
                    *(rows_at, end, *scales, offsets_at + 8 * bag, layout.means[table], fault_at + 8 * table),
                )
                for table, size, width, out, first, end, bag in features
            ]
        )
    if any(faults):
        fault, table = next(pair for pair in zip(faults, tables, strict=True) if pair[0])
        raise IndexError(f"row {~fault} is out of range for a table of {table.num_rows:,} rows")
    return outputs


def spread(
    widths: Sequence[int], layout: Layout, batch: Batch, trained: Tensor, grads: Sequence[Tensor]
) -> list[Entries]:
    """See ``groups.spread``."""
    rows, offsets, weights, id_starts, bag_starts = batch
    if not layout.tables[1:] and grads[0].nbytes < LEAST_KEPT:  # one small block needs no plan
        values = grads[0].clone(memory_format=torch.contiguous_format)
        if offsets is None:
            return [Entries(trained, values)]
        sources, shares = bag_entries(rows, offsets, layout.means[0])
        return [Entries(trained, values, sources, shares if weights is None else weights.clone())]
    grads = [
        grad if grad.stride(1) == 1 and not grad.is_neg() and grad.data_ptr() else _in_rows(grad)
        for grad in grads
    ]
    own_widths, sizes = [widths[table] for table in layout.tables], list(map(sub, bag_starts[1:], bag_starts))
    starts = [0, *accumulate(map(int.__mul__, sizes, own_widths))]
    values = scratch(starts[-1], torch.float32)
    values_at, places = values.data_ptr(), _places(grads, own_widths, layout.is_joined)
    copies = _copy.parts(
        [
            (size, width // 2 + 1, values_at + 4 * start, width, *place)
            for size, width, start, place in zip(sizes, own_widths, starts, places, strict=False)
        ]
    )
    ids, bags, elements = ([each[at] for at in layout.starts] for each in (id_starts, bag_starts, starts))
    counts, num_bags = list(map(sub, ids[1:], ids)), list(map(sub, bags[1:], bags))
    blocks: Iterable[Tensor]
    if len(set(widths)) == 1 and widths[0]:
        blocks = _split(values.view(-1, widths[0]), num_bags)
    else:
        blocks = map(Tensor.view, _split(values, list(map(sub, elements[1:], elements))), num_bags, widths)
    if offsets is None:
        run(copies)
        return list(map(Entries, _split(trained, counts), blocks))

    sources = torch.empty_like(rows)
    scales = (
        values.new_empty(len(rows)) if any(layout.means) else None if weights is None else weights.clone()
    )
    shared, offsets_at = (sources.data_ptr(), address(scales), rows.data_ptr()), offsets.data_ptr()
    numbering = [
        (size, 1 + count // (size or 1), *shared, end, offsets_at + 8 * bag, mean)
        for size, count, end, bag, mean in zip(num_bags, counts, ids[1:], bags, layout.means, strict=False)
    ]
    run(copies, _number_bags.parts(numbering))
    own_scales: Any = [None] * len(counts) if scales is None else _split(scales, counts)
    if weights is None:
        own_scales = [own if mean else None for own, mean in zip(own_scales, layout.means, strict=True)]
    return list(map(Entries, _split(trained, counts), blocks, _split(sources, counts), own_scales))


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor | None]:
    """Return each entry's bag and, for a mean, its share of that bag."""
    count, size, bags = rows.shape[0], offsets.shape[0] - 1, torch.empty_like(rows)
    shares = torch.empty_like(rows, dtype=torch.float32) if mean else None
    inputs = rows.data_ptr(), count, offsets.data_ptr(), mean
    _number_bags([(size, 1 + count // (size or 1), bags.data_ptr(), address(shares), *inputs)])
    return bags, shares


def _split(tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    return tensor.split_with_sizes(sizes) if sizes[1:] else [tensor]


def _in_rows(grad: Tensor) -> Tensor:
    """Return ``grad`` with each row in order in memory. That of a sum has only one row to copy."""
    if not grad.data_ptr():  # some derivatives, such as that of sgn, are zeros with no memory
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    return packed(grad) if grad.stride(0) else packed(grad[:1]).expand(grad.shape)


def _places(tensors: Sequence[Tensor], widths: Sequence[int], is_joined: bool) -> list[tuple[int, int]]:
    """Return each feature's ``_Vectors``."""
    if not is_joined:
        return list(zip(addresses(tensors), [tensor.stride(0) for tensor in tensors], strict=True))
    start, stride = tensors[0].data_ptr(), tensors[0].stride(0)
    return [(start + 4 * column, stride) for column in accumulate(widths[:-1], initial=0)]


@Kernel
def _gather(first: int, last: int, table: Table, out: _Vectors, rows: Ints, fault: Ints) -> None:
    _fetch_first(table, rows, first, last)
    for i in range(first, last):
        codec.fetch(table, rows[min(i + _ROWS_AHEAD, last - 1)], 0, table.width)
        row = rows[i]
        present = _is_present(row, table.num_rows, fault)
        for column in range(0, table.width, LANES):
            x = codec.decode(table, row, column) if present else fill(0, float32)
            store(out.address + 4 * (i * out.stride + column), x, table.width - column)


@Kernel
def _pool(
    first: int,
    last: int,
    table: Table,
    out: _Vectors,
    terms: Terms,
    offsets: Ints,
    mean: Constant,
    fault: Ints,
) -> None:
    _fetch_first(table, terms.rows, max(offsets[first], 0), terms.size)
    for bag in range(first, last):
        start, stop = _span(offsets, bag, terms.size)
        size = 0
        for i in range(start, stop):
            size += _is_present(terms.rows[i], table.num_rows, fault)
        divisor = max(size, 1) if mean else 1
        sum_span(out.address + 4 * bag * out.stride, table, terms, (start, stop, _ROWS_AHEAD), divisor)


@Kernel
def _copy(first: int, last: int, target: int, width: Width, source: _Vectors) -> None:
    for i in range(first, last):
        for column in range(0, width, LANES):
            at = source.address + 4 * (i * source.stride + column)
            prefetch(at + 4 * 8 * source.stride)
            store(target + 4 * (i * width + column), load(at, float32, width - column), width - column)


@Kernel
def _number_bags(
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
def sum_span(out: int, table: Table, terms: Terms, span: tuple[int, int, int], divisor: int) -> None:
    """Write the sum of some rows, over ``divisor``, to ``out``. Rows out of range are passed over.

    ``span`` is the first term, the end of these terms, and how many terms to prefetch ahead.
    """
    (start, stop, ahead), rows = span, terms.rows
    for column in range(0, table.width, _GROUP):
        left = table.width - column
        a = b = c = d = fill(0, float32)
        for i in range(start, stop):
            codec.fetch(table, rows[min(i + ahead, terms.size - 1)], column, min(left, _GROUP))
            if uint64(rows[i]) < uint64(table.num_rows):
                row, scale = rows[i], terms.scales[i] if terms.is_scaled else float32(1)
                a = a + scale * codec.decode(table, row, column)
                b = b + scale * codec.decode(table, row, column + LANES)
                c = c + scale * codec.decode(table, row, column + 2 * LANES)
                d = d + scale * codec.decode(table, row, column + 3 * LANES)
        store(out + 4 * column, a / divisor, left)
        store(out + 4 * (column + LANES), b / divisor, left - LANES)
        store(out + 4 * (column + 2 * LANES), c / divisor, left - 2 * LANES)
        store(out + 4 * (column + 3 * LANES), d / divisor, left - 3 * LANES)


@inlined
def _fetch_first(table: Table, rows: Ints, start: int, stop: int) -> None:
    for i in range(start, min(start + _ROWS_AHEAD, stop)):
        codec.fetch(table, rows[i], 0, min(table.width, _GROUP))


@inlined
def _span(offsets: Ints, bag: int, count: int) -> tuple[int, int]:
    """Return a bag's entries. Callers check offsets; this only keeps bad ones within memory."""
    return max(offsets[bag], 0), min(offsets[bag + 1], count)


@inlined
def _is_present(row: int, num_rows: int, fault: Ints) -> bool:
    if row >= num_rows:
        fault[0] = ~row
    return 0 <= row < num_rows
