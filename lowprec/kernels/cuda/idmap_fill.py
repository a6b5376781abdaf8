"""Writes to a ZCH table's optimizer state and admission sketch, whose extent only the GPU knows."""

import torch
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.idmap_scan import TILE, per_span, span
from lowprec.kernels.cuda.launch import kernel, launch

_ROWS, _COLUMNS = tl.constexpr(32), tl.constexpr(32)
_BINS = tl.constexpr(256)
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fill_rows_(tensor: Tensor, rows: Tensor, value: float) -> None:
    """See ``reference.idmap.fill_rows_``."""
    table, word = tensor.detach().view(len(tensor), -1), _WORDS[tensor.element_size()]
    (height, width), (down, across) = table.shape, table.stride()
    memory = table.as_strided([(height - 1) * down + (width - 1) * across + 1], [1]).view(word)
    bits = table.new_full((1,), value).view(word)
    launch(_fill_rows, -(-len(rows) // _ROWS.value), memory, width, down, across, rows, len(rows), bits)


def fade_(counts: Tensor, in_use: Tensor, is_crowded: Tensor) -> None:
    """See ``reference.idmap.fade_``."""
    census, gate = in_use.new_zeros(_BINS.value), is_crowded.long()
    launch(_take_census, per_span(len(counts)), gate, census, counts, len(counts))
    launch(_halve, per_span(len(counts)), gate, census, counts, len(counts), in_use)


@kernel
def _fill_rows(
    table: tl.tensor,
    width: tl.int64,
    down: tl.int64,
    across: tl.int64,
    rows: tl.tensor,
    count: tl.int64,
    bits: tl.tensor,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    row = tl.load(rows + at, at < count, other=-1)[:, None]
    first = tl.full([], 0, tl.int64)
    while first < width:
        column = (first + tl.arange(0, _COLUMNS))[None, :]
        tl.store(table + row * down + column * across, tl.load(bits), (row >= 0) & (column < width))
        first += _COLUMNS


@kernel
def _take_census(gate: tl.tensor, census: tl.tensor, counts: tl.tensor, size: tl.int64) -> None:
    """Count the counters that have each value above zero."""
    if tl.load(gate) != 0:
        found = tl.full([_BINS], 0, tl.int32)
        start, end = span(size)
        while start < end:
            at = start + tl.arange(0, TILE)
            found += tl.histogram(tl.load(counts + at, at < end, other=0).to(tl.int32), _BINS)
            start += TILE
        value = tl.arange(0, _BINS)
        tl.atomic_add(census + value, found.to(tl.int64), (found > 0) & (value > 0), sem="relaxed")


@kernel
def _halve(gate: tl.tensor, census: tl.tensor, counts: tl.tensor, size: tl.int64, in_use: tl.tensor) -> None:
    """Do all the halvings at once: the census says how many counters would outlast each."""
    if tl.load(gate) != 0:
        value = tl.arange(0, _BINS)
        found = tl.load(census + value)
        halvings = tl.full([], 1, tl.int32)
        left = tl.sum(tl.where(value >= 2, found, 0))
        while 4 * left > size:
            halvings += 1
            left = tl.sum(tl.where((value >> halvings) > 0, found, 0))
        if tl.program_id(0) == 0:
            tl.store(in_use, left)
        start, end = span(size)
        while start < end:
            at = start + tl.arange(0, TILE)
            count = tl.load(counts + at, at < end, other=0).to(tl.int32)
            tl.store(counts + at, (count >> halvings).to(tl.uint8), at < end)
            start += TILE
