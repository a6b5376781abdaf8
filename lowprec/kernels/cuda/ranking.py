"""Choosing rows for new ids on a GPU, exactly and with no count on the host.

Each row has an int64 key: the least if it is free, its score's place in the order of floats if
it may be evicted, and otherwise the greatest. A radix selection finds the key of the last row
wanted, a byte at each pass. Two more passes count and collect the rows up to it. Programs share
only integer sums, which are read in a later launch, so their order does not matter.

Where free rows suffice, the selection exits at once. Where no row is wanted, all passes do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.idmap_scan import (
    FREE,
    LEAVING,
    MOST_PROGRAMS,
    TAKEN,
    TILE,
    lanes,
    per_id,
    per_span,
    span,
)
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.reference.idmap import Candidates, Index

_LEAST, _GREATEST = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)
_BYTES, _BINS = tl.constexpr(8), tl.constexpr(256)

# A stage of the selection: the keys still in question start at `low`, and `rank` of them are wanted.
#     | how many of them have each next byte | low | rank |
_LOW, _RANK, _STAGE = tl.constexpr(256), tl.constexpr(257), tl.constexpr(258)


def lowest(index: Index, size: Tensor, wanted: Tensor, most: int, candidates: Candidates | None) -> Tensor:
    """See ``reference.idmap.lowest``."""
    capacity, programs = len(index.ids), per_span(len(index.ids))
    free = capacity - size
    wanted = wanted.minimum(free) if candidates is None else wanted.clamp(max=capacity)
    need = torch.stack([wanted, wanted - free])
    stages = need.new_zeros((_BYTES.value + 1, _STAGE.value))
    if candidates is None:  # with no shortfall, no row's score is read
        nothing = need.new_zeros(1, dtype=torch.float64)
        table = need, capacity, index.flags, nothing, nothing, index.flags, index.flags
    else:
        table = need, capacity, index.flags, *candidates
        for byte in range(_BYTES.value):
            launch(_select, programs, stages, byte, *table)
    tallies = need.new_zeros((2, MOST_PROGRAMS.value))
    rows, keys = need.new_full((most,), -1), need.new_full((most,), _GREATEST.value)
    launch(_count, programs, stages, tallies, *table)
    launch(_collect, programs, rows, keys, stages, tallies, *table)
    return rows if candidates is None else rows[keys.argsort(stable=True)]


def expire_(index: Index, candidates: Candidates) -> Tensor:
    """See ``reference.idmap.expire_``."""
    count = index.ids.new_zeros(())
    launch(_expire, per_span(len(index.ids)), count, len(index.ids), index.flags, *candidates)
    return count


def add_(scores: Tensor, rows: Tensor, value: float) -> None:
    """See ``reference.idmap.add_``."""
    launch(_add, per_id(len(rows)), scores, rows, len(rows), scores.new_full((), value))


@kernel
def _select(
    stages: tl.tensor,
    byte: tl.int64,
    need: tl.tensor,
    capacity: tl.int64,
    flags: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> None:
    """Fill in the stage for ``byte``, counted from the top."""
    is_short = tl.load(need + 1) > 0
    if is_short:
        done = tl.cast(byte, tl.int64)
        low, _ = _enter_stage(stages, done, need, done > 0)
        counts = tl.full([_BINS], 0, tl.int32)
        start, end = span(capacity)
        while start < end:
            key = _keys(start + tl.arange(0, TILE), end, is_short, flags, scores, limit, held, in_use)
            digit = (key - low).to(tl.uint64, bitcast=True) >> (56 - 8 * done).to(tl.uint64)
            counts += tl.histogram((digit & 255).to(tl.int32), _BINS, mask=digit < _BINS)
            start += TILE
        bins = stages + done * _STAGE + tl.arange(0, _BINS)
        tl.atomic_add(bins, counts.to(tl.int64), counts > 0, sem="relaxed")


@kernel
def _count(
    stages: tl.tensor,
    tallies: tl.tensor,
    need: tl.tensor,
    capacity: tl.int64,
    flags: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> None:
    """Count each span's keys that are below the last one wanted, and those that tie with it."""
    if tl.load(need) > 0:
        is_short = tl.load(need + 1) > 0
        last, _ = _enter_stage(stages, tl.full([], _BYTES, tl.int64), need, is_short)
        below, tied = tl.full([TILE], 0, tl.int32), tl.full([TILE], 0, tl.int32)
        start, end = span(capacity)
        while start < end:
            key = _keys(start + tl.arange(0, TILE), end, is_short, flags, scores, limit, held, in_use)
            below += (key < last).to(tl.int32)
            tied += ((key == last) & (key != _GREATEST)).to(tl.int32)
            start += TILE
        tl.store(tallies + tl.program_id(0), tl.sum(below).to(tl.int64))
        tl.store(tallies + MOST_PROGRAMS + tl.program_id(0), tl.sum(tied).to(tl.int64))


@kernel
def _collect(
    rows: tl.tensor,
    keys: tl.tensor,
    stages: tl.tensor,
    tallies: tl.tensor,
    need: tl.tensor,
    capacity: tl.int64,
    flags: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> None:
    """Write the rows below the last key, then as many of the ties as are wanted, each in ascending order."""
    wanted, program = tl.load(need), tl.program_id(0)
    if wanted > 0:
        is_short = tl.load(need + 1) > 0
        last, rank = tl.load(stages + _BYTES * _STAGE + _LOW), tl.load(stages + _BYTES * _STAGE + _RANK)
        other = tl.arange(0, MOST_PROGRAMS)
        next_below = tl.sum(tl.load(tallies + other, other < program, other=0))
        next_tied = wanted - rank + tl.sum(tl.load(tallies + MOST_PROGRAMS + other, other < program, other=0))
        end_below = next_below + tl.load(tallies + program)
        end_tied = tl.minimum(next_tied + tl.load(tallies + MOST_PROGRAMS + program), wanted)
        start, end = span(capacity)
        while (start < end) & ((next_below < end_below) | (next_tied < end_tied)):
            row = start + tl.arange(0, TILE)
            key = _keys(row, end, is_short, flags, scores, limit, held, in_use)
            is_below, is_tied = key < last, (key == last) & (key != _GREATEST)
            below, tied = is_below.to(tl.int32), is_tied.to(tl.int32)
            place = tl.where(is_below, next_below + tl.cumsum(below, 0), next_tied + tl.cumsum(tied, 0)) - 1
            is_chosen = (is_below | is_tied) & (place < wanted)
            tl.store(rows + place, row, is_chosen)
            tl.store(keys + place, key, is_chosen)
            next_below += tl.sum(below)
            next_tied += tl.sum(tied)
            start += TILE


@kernel
def _expire(
    count: tl.tensor,
    capacity: tl.int64,
    flags: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> None:
    gone = tl.full([TILE], 0, tl.int32)
    start, end = span(capacity)
    while start < end:
        row = start + tl.arange(0, TILE)
        is_taken = tl.load(flags + row, row < end, other=FREE) == TAKEN
        goes, _ = _may_go(row, is_taken, scores, limit, held, in_use)
        gone += goes.to(tl.int32)
        tl.debug_barrier()  # every thread has read this tile's flags
        tl.store(flags + row, LEAVING, goes)
        start += TILE
    tl.atomic_add(count, tl.sum(gone).to(tl.int64), sem="relaxed")


@kernel
def _add(scores: tl.tensor, rows: tl.tensor, count: tl.int64, value: tl.tensor) -> None:
    """Every term is the same, so the order of a row's additions cannot change their rounding."""
    at = lanes()
    row = tl.load(rows + at, at < count, other=-1)
    tl.atomic_add(scores + row, tl.broadcast_to(tl.load(value), row.shape), row >= 0, sem="relaxed")


@triton.jit
def _enter_stage(
    stages: tl.tensor, done: tl.tensor, need: tl.tensor, narrows: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return, and record, the ``low`` and ``rank`` that follow from the stage before, if it ``narrows``."""
    low, rank = tl.full([], _LEAST, tl.int64), tl.load(need)
    own = stages + done * _STAGE
    if narrows:
        counts = tl.load(own - _STAGE + tl.arange(0, _BINS))
        rank = tl.load(own - _STAGE + _RANK)
        is_all_wanted = tl.cumsum(counts, 0) < rank
        low = tl.load(own - _STAGE + _LOW) + (tl.sum(is_all_wanted.to(tl.int64)) << (64 - 8 * done))
        rank -= tl.sum(tl.where(is_all_wanted, counts, 0))
    if tl.program_id(0) == 0:
        tl.store(own + _LOW, low)
        tl.store(own + _RANK, rank)
    return low, rank


@triton.jit
def _keys(
    row: tl.tensor,
    end: tl.tensor,
    is_short: tl.tensor,
    flags: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> tl.tensor:
    flag = tl.load(flags + row, row < end, other=LEAVING)
    may_go, score = _may_go(row, (flag == TAKEN) & is_short, scores, limit, held, in_use)
    bits = score.to(tl.int64, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & _GREATEST), bits)
    return tl.where(flag == FREE, _LEAST, tl.where(may_go, ordered, _GREATEST))


@triton.jit
def _may_go(
    row: tl.tensor,
    is_taken: tl.tensor,
    scores: tl.tensor,
    limit: tl.tensor,
    held: tl.tensor,
    in_use: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return which rows are candidates, and the scores of those."""
    score = tl.load(scores + row, is_taken, other=0)
    is_low = is_taken & (score < tl.load(limit))
    is_kept = tl.load(held + row, is_low, other=0) | tl.load(in_use + row, is_low, other=0)
    return is_low & (is_kept == 0), score
