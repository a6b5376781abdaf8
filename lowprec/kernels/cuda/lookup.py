"""Reading rows, alone or in bags."""

import torch
import torch.nn.functional as F
import triton.language as tl
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cuda.checks import assert_rows, check_indices, check_lengths
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.scaled import has_kernel, read_rows, table_tiles
from lowprec.kernels.cuda.tiles import packed, row_tile
from lowprec.kernels.reference.rows import width_of

_ENTRIES = 256  # for each program of `_bag_entries`


def gather(table: Tensor, rows: Tensor, width: int = 0) -> Tensor:
    """See ``reference.gather``."""
    width = width_of(table, width)
    if not has_kernel(table, width):
        return reference.gather(table, rows, width)
    check_indices(rows)
    assert_rows(rows, len(table))
    out = table.new_empty((len(rows), width), dtype=torch.float32)
    grid, tile = table_tiles(table, *out.shape)
    launch(_gather, grid, out, table, packed(rows), len(rows), len(table), **tile)
    return out


def pool(
    table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None, mean: bool, width: int = 0
) -> Tensor:
    """See ``reference.pool``. A bag's rows are added in their order."""
    width = width_of(table, width)
    if not has_kernel(table, width):
        return reference.pool(table, rows, offsets, weights, mean, width)
    check_indices(rows, offsets)
    check_lengths(rows, weights)
    assert_rows(rows, len(table))
    out = table.new_empty((len(offsets) - 1, width), dtype=torch.float32)
    inputs = (table, packed(rows), packed(offsets), None if weights is None else packed(weights.float()))
    grid, tile = table_tiles(table, *out.shape)
    launch(_pool, grid, out, *inputs, len(out), len(rows), len(table), MEAN=mean, **tile)
    return out


def bag_entries(rows: Tensor, offsets: Tensor, mean: bool) -> tuple[Tensor, Tensor]:
    """See ``reference.bag_entries``."""
    check_indices(rows, offsets)
    count, num_bags = len(rows), len(offsets) - 1
    if count and num_bags < 1:
        raise ValueError(f"{count:,} rows need a bag, but offsets has {len(offsets)} elements")
    bags, shares = rows.new_empty(count), rows.new_empty(count if mean else 0, dtype=torch.float32)
    for_mean = (shares, F.pad((rows >= 0).cumsum(0), (1, 0))) if mean else (None, None)
    arguments = (bags, *for_mean, packed(offsets), count, num_bags, num_bags.bit_length())
    launch(_bag_entries, -(-count // _ENTRIES), *arguments, ENTRIES=_ENTRIES)
    return bags, shares


@kernel
def _gather(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    count: tl.int64,
    num_rows: tl.int64,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    items, columns = row_tile(ROWS, COLUMNS)
    row = tl.load(rows + items, items < count, -1)
    x = read_rows(table, row, columns, (row >= 0) & (row < num_rows), WIDTH, BITS)
    tl.store(out + items * WIDTH + columns, x, (items < count) & (columns < WIDTH))


@kernel
def _pool(
    out: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    offsets: tl.tensor,
    weights: tl.tensor,
    num_bags: tl.int64,
    count: tl.int64,
    num_rows: tl.int64,
    MEAN: tl.constexpr,
    WIDTH: tl.constexpr,
    BITS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bags, columns = row_tile(ROWS, COLUMNS)
    entry = tl.maximum(tl.load(offsets + bags, bags < num_bags, 0), 0)
    end = tl.minimum(tl.load(offsets + bags + 1, bags < num_bags, 0), count)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    size = tl.zeros((ROWS, 1), tl.int64)
    left = tl.max(tl.where(entry < end, end - entry, 0))
    while left > 0:
        row = tl.load(rows + entry, entry < end, -1)
        present = (row >= 0) & (row < num_rows)
        x = read_rows(table, row, columns, present, WIDTH, BITS)
        if weights is not None:
            x *= tl.load(weights + entry, present, 0.0)
        total += x
        size += present.to(tl.int64)
        entry += 1
        left -= 1
    if MEAN:
        total *= tl.div_rn(1.0, tl.maximum(size, 1).to(tl.float32))
    tl.store(out + bags * WIDTH + columns, total, (bags < num_bags) & (columns < WIDTH))


@kernel
def _bag_entries(
    bags: tl.tensor,
    shares: tl.tensor,
    present_before: tl.tensor,
    offsets: tl.tensor,
    count: tl.int64,
    num_bags: tl.int64,
    depth: tl.int64,
    ENTRIES: tl.constexpr,
) -> None:
    entries = tl.program_id(0).to(tl.int64) * ENTRIES + tl.arange(0, ENTRIES)
    # A binary search for the last bag that starts at or before each entry.
    bag = tl.zeros((ENTRIES,), tl.int64)
    stride = tl.full((), 1, tl.int64) << depth >> 1
    while stride > 0:
        later = bag + stride
        bag = tl.where(
            (later < num_bags) & (tl.load(offsets + later, later < num_bags, 0) <= entries), later, bag
        )
        stride = stride >> 1
    tl.store(bags + entries, bag, entries < count)
    if shares is not None:
        begin = tl.minimum(tl.maximum(tl.load(offsets + bag), 0), count)
        end = tl.minimum(tl.maximum(tl.load(offsets + bag + 1), 0), count)
        size = tl.load(present_before + end) - tl.load(present_before + begin)
        tl.store(shares + entries, tl.div_rn(1.0, tl.maximum(size, 1).to(tl.float32)), entries < count)
