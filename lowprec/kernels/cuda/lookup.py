"""Reading rows, alone or in bags, and the backward pass of that. Each feature has a record."""

from collections.abc import Sequence
from itertools import pairwise
from operator import sub

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import check_indices, check_lengths
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import (
    COUNT,
    Records,
    by_launch,
    fields,
    own_form,
    own_rows,
    own_tile,
    pointer,
)
from lowprec.kernels.cuda.scaled import has_kernel, read_rows, table_form
from lowprec.kernels.cuda.tiles import packed
from lowprec.kernels.descriptors import Batch, Entries, Layout, lone_layout
from lowprec.kernels.reference.rows import width_of

_BAGS, _LANES = tl.constexpr(16), tl.constexpr(64)  # the tile of `_spread`

_FIRST_BAG, _IS_MEAN, _TABLE, _NUM_ROWS, _OUT, _OUT_STRIDE = fields(6)
_GRAD, _DOWN, _ACROSS, _WIDTH, _VALUES, _FIRST_SOURCE = fields(6, _TABLE)


def read(tables: Sequence[Tensor], widths: Sequence[int], layout: Layout, batch: Batch) -> list[Tensor]:
    """See ``groups.read``. The tables share a launch. A bag is added in its order."""
    rows, offsets, weights, _, starts = batch
    check_indices(rows, offsets)
    check_lengths(rows, weights)
    counts, sizes = list(map(sub, starts[1:], starts)), [widths[table] for table in layout.tables]
    if layout.is_joined:
        if len(set(counts)) > 1:
            raise ValueError(f"features that are joined need one batch size, got {counts}")
        outputs = [rows.new_empty((counts[0], sum(sizes)), dtype=torch.float32)]
    else:
        outputs = [rows.new_empty(shape, dtype=torch.float32) for shape in zip(counts, sizes, strict=True)]
    parts = outputs[0].split_with_sizes(sizes, 1) if layout.is_joined else outputs
    inputs = packed(rows), *(None if x is None else packed(x) for x in (offsets, weights))

    tiles = [table_form(tables[t], count, widths[t]) for t, count in zip(layout.tables, counts, strict=True)]
    for own in by_launch((None, tiles[f][0], (f, t)) for f, t in enumerate(layout.tables) if sizes[f]):
        places = [(parts[f].data_ptr(), parts[f].stride(0)) for f, _ in own]
        described = [
            (starts[f], layout.means[t], tables[t], len(tables[t]), *place)
            for (f, t), place in zip(own, places, strict=True)
        ]
        records = Records([counts[f] for f, _ in own], described, rows.device, [tiles[f] for f, _ in own])
        is_aligned = records.is_aligned and not any(at % 16 or stride % 4 for at, stride in places)
        records.launch_tiles(_read, 0, *inputs, len(rows), ALIGNED=is_aligned)
    return outputs


def spread(
    widths: Sequence[int], layout: Layout, batch: Batch, trained: Tensor, grads: Sequence[Tensor]
) -> list[Entries]:
    """See ``groups.spread``. One launch copies all the gradients, and says where each id went."""
    rows, offsets, weights, id_starts, starts = batch
    # Some derivatives, such as that of sgn, are zeros with no memory.
    grads = [grad if grad.data_ptr() else rows.new_zeros(grad.shape, dtype=grad.dtype) for grad in grads]
    if layout.is_joined:
        grads = grads[0].split_with_sizes([widths[table] for table in layout.tables], 1)
    grads = list(map(Tensor.resolve_neg, grads))
    sources = None if offsets is None else torch.empty_like(rows)
    has_scales = offsets is not None and (weights is not None or any(layout.means))
    scales = rows.new_empty(len(rows), dtype=torch.float32) if has_scales else None
    gradients, described = [], []
    for width, mean, (first, end) in zip(widths, layout.means, pairwise(layout.starts), strict=True):
        values = rows.new_empty((starts[end] - starts[first], width), dtype=torch.float32)
        for grad, start in zip(grads[first:end], starts[first:end], strict=False):
            described += [
                (start, mean, grad.data_ptr(), *grad.stride(), width, values, start - starts[first])
            ]
        own = slice(id_starts[first], id_starts[end])
        own_scales = scales[own] if scales is not None and (mean or weights is not None) else None
        gradients += [Entries(trained[own], values, None if sources is None else sources[own], own_scales)]
    records = Records(list(map(sub, starts[1:], starts)), described, rows.device)
    records.launch(_spread, _BAGS.value, rows, offsets, weights, len(rows), sources, scales)
    return gradients


def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """See ``reference.gather``."""
    width = width_of(table, width)
    if not has_kernel(table, width):
        return reference.gather(table, rows, width)
    return read([table], [width], *_alone(rows, None, None, False))[0]


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """See ``reference.pool``."""
    width = width_of(table, width)
    if not has_kernel(table, width):
        return reference.pool(table, rows, offsets, weights, mean, width)
    return read([table], [width], *_alone(rows, offsets, None if weights is None else weights.float(), mean))[
        0
    ]


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """See ``reference.bag_entries``."""
    check_indices(rows, offsets)
    if len(rows) and len(offsets) < 2:
        raise ValueError(f"{len(rows):,} rows need a bag, but offsets has {len(offsets)} elements")
    nothing = rows.new_empty((max(len(offsets) - 1, 0), 0), dtype=torch.float32)
    ((_, _, bags, shares),) = spread([0], *_alone(packed(rows), packed(offsets), None, mean), rows, [nothing])
    assert bags is not None
    return bags, nothing.new_empty(0) if shares is None else shares


def _alone(rows: Tensor, offsets: Tensor | None, weights: Tensor | None, mean: bool) -> tuple[Layout, Batch]:
    num_bags = len(rows) if offsets is None else max(len(offsets) - 1, 0)
    return lone_layout(mean), Batch(rows, offsets, weights, (0, len(rows)), (0, num_bags))


@kernel
def _read(
    records: tl.tensor,
    num_records: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    count: tl.int64,
    ALIGNED: tl.constexpr,
    TILING: tl.constexpr,
    FORMS: tl.constexpr,
) -> None:
    record, tile, form = own_form(records, num_records, TILING)
    for number in tl.static_range(len(FORMS)):
        if form == number:
            _read_tile(record, tile, rows, offsets, weights, count, ALIGNED, *FORMS[number])


@triton.jit
def _read_tile(
    record: tl.tensor,
    tile: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    ALIGNED: tl.constexpr,
    DTYPE: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, exists, columns = own_rows(record, tile, WIDTH, ROWS, COLUMNS)
    table, num_rows = pointer(record + _TABLE, DTYPE, ALIGNED), tl.load(record + _NUM_ROWS)
    bags = tl.load(record + _FIRST_BAG) + items
    if offsets is None:
        highest = tl.load(rows + bags, exists, -1)
        total = read_rows(table, highest, columns, (highest >= 0) & (highest < num_rows), WIDTH, BITS)
    else:
        entry, end, left = _bounds(offsets, bags, exists, count)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        size, highest = tl.zeros((ROWS, 1), tl.int64), tl.full((ROWS, 1), -1, tl.int64)
        while left > 0:
            row = tl.load(rows + entry, entry < end, -1)
            present = (row >= 0) & (row < num_rows)
            x = read_rows(table, row, columns, present, WIDTH, BITS)
            if weights is not None:
                x *= tl.load(weights + entry, present, 0.0)
            total += x
            size, highest = size + present.to(tl.int64), tl.maximum(highest, row)
            entry, left = entry + 1, left - 1
        if tl.load(record + _IS_MEAN) != 0:
            total *= tl.div_rn(1.0, tl.maximum(size, 1).to(tl.float32))
    tl.device_assert(highest < num_rows, "a row is out of range for its table")
    stride = tl.load(record + _OUT_STRIDE)
    if ALIGNED:
        stride = tl.multiple_of(stride, 4)
    out = pointer(record + _OUT, tl.float32, ALIGNED)
    tl.store(out + items * stride + columns, total, exists & (columns < WIDTH))


@kernel
def _spread(
    records: tl.tensor,
    num_records: tl.int64,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    count: tl.int64,
    sources: tl.tensor,
    scales: tl.tensor,
) -> None:
    record, first = own_tile(records, num_records, _BAGS)
    items, lanes = first + tl.arange(0, _BAGS)[:, None], tl.arange(0, _LANES)[None, :]
    exists, source = items < tl.load(record + COUNT), tl.load(record + _FIRST_SOURCE) + items
    width, across = tl.load(record + _WIDTH), tl.load(record + _ACROSS)
    grad = pointer(record + _GRAD, tl.float32) + items * tl.load(record + _DOWN)
    values, done = pointer(record + _VALUES, tl.float32) + source * width, tl.full((), 0, tl.int64)
    while done < width:
        mask = exists & (done + lanes < width)
        tl.store(values + done + lanes, tl.load(grad + (done + lanes) * across, mask), mask)
        done += _LANES

    if offsets is not None:
        begin, end, longest = _bounds(offsets, tl.load(record + _FIRST_BAG) + items, exists, count)
        is_mean, size = tl.load(record + _IS_MEAN) != 0, tl.zeros((_BAGS, 1), tl.int32)
        done = tl.full((), 0, tl.int64)
        while is_mean & (done < longest):
            at = begin + done + lanes
            size += tl.sum((tl.load(rows + at, at < end, -1) >= 0).to(tl.int32), 1, keep_dims=True)
            done += _LANES
        share, done = tl.div_rn(1.0, tl.maximum(size, 1).to(tl.float32)), tl.full((), 0, tl.int64)
        while done < longest:
            at = begin + done + lanes
            tl.store(sources + at, source, at < end)
            if weights is not None:
                tl.store(scales + at, tl.where(is_mean, share, tl.load(weights + at, at < end)), at < end)
            elif scales is not None:
                tl.store(scales + at, share, at < end)
            done += _LANES


@triton.jit
def _bounds(
    offsets: tl.tensor, bags: tl.tensor, exists: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return where the bags start and end within the ``count`` entries, and the size of the longest."""
    begin = tl.maximum(tl.load(offsets + bags, exists, 0), 0)
    end = tl.minimum(tl.load(offsets + bags + 1, exists, 0), count)
    return begin, end, tl.max(tl.where(begin < end, end - begin, 0))
