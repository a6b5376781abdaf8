"""A ZCH table's index on a GPU. ``reference.idmap`` says what each function computes.

None of them reads from the device. They trust ``zch.device_idmap``, which keeps rows in range.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.idmap_fill import fade_, fill_rows_
from lowprec.kernels.cuda.idmap_scan import FREE, LEAVING, TAKEN, TILE, lanes, per_id, per_span, span
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.ranking import add_, expire_, lowest
from lowprec.kernels.reference.idmap import Index

__all__ = ["add_", "expire_", "fade_", "fill_rows_", "find", "hash_ids", "insert_", "lowest", "release_"]


def hash_ids(ids: Tensor, key: int) -> Tensor:
    """See ``reference.idmap.hash_ids``."""
    hashes = torch.empty_like(ids)
    launch(_hash, per_id(len(ids)), hashes, ids, len(ids), key)
    return hashes


def find(index: Index, wanted: Tensor) -> Tensor:
    """See ``reference.idmap.find``."""
    rows, count = torch.empty_like(wanted), len(wanted)
    launch(_find, per_id(count), rows, wanted, count, index.heads, index.links, index.ids, len(index.heads))
    return rows


def insert_(index: Index, ids: Tensor, rows: Tensor) -> None:
    """See ``reference.idmap.insert_``."""
    launch(_insert, per_id(len(ids)), rows, ids, len(ids), *index, len(index.heads))


def release_(index: Index, count: Tensor) -> None:
    """See ``reference.idmap.release_``."""
    launch(_release, per_span(len(index.ids)), count, len(index.ids), *index, len(index.heads))


@kernel
def _hash(hashes: tl.tensor, ids: tl.tensor, count: tl.int64, key: tl.int64) -> None:
    at = lanes()
    mixed = _mix(_mix(tl.load(ids + at, at < count, other=0)) ^ tl.cast(key, tl.int64))
    tl.store(hashes + at, mixed, at < count)


@kernel
def _find(
    rows: tl.tensor,
    wanted: tl.tensor,
    count: tl.int64,
    heads: tl.tensor,
    links: tl.tensor,
    ids: tl.tensor,
    num_buckets: tl.int64,
) -> None:
    at = lanes()
    own = tl.load(wanted + at, at < count, other=0)
    row = tl.load(heads + _bucket(own, num_buckets), at < count, other=-1)
    found = tl.full(row.shape, -1, tl.int32)
    while tl.max(row) >= 0:
        is_hit = (row >= 0) & (tl.load(ids + row, row >= 0, other=0) == own)
        found = tl.where(is_hit, row, found)
        row = tl.load(links + row, (row >= 0) & ~is_hit, other=-1)
    tl.store(rows + at, found.to(tl.int64), at < count)


@kernel
def _insert(
    rows: tl.tensor,
    new: tl.tensor,
    count: tl.int64,
    heads: tl.tensor,
    links: tl.tensor,
    ids: tl.tensor,
    flags: tl.tensor,
    num_buckets: tl.int64,
) -> None:
    """Push each row onto its chain. Nothing walks a chain meanwhile, so one exchange is enough."""
    at = lanes()
    row = tl.load(rows + at, at < count, other=-1)
    own = tl.load(new + at, row >= 0, other=0)
    tl.store(ids + row, own, row >= 0)
    tl.store(flags + row, TAKEN, row >= 0)
    after = tl.atomic_xchg(heads + _bucket(own, num_buckets), row.to(tl.int32), row >= 0, sem="relaxed")
    tl.store(links + row, after, row >= 0)


@kernel
def _release(
    count: tl.tensor,
    capacity: tl.int64,
    heads: tl.tensor,
    links: tl.tensor,
    ids: tl.tensor,
    flags: tl.tensor,
    num_buckets: tl.int64,
) -> None:
    if tl.load(count) > 0:
        start, end = span(capacity)
        while start < end:
            row = start + tl.arange(0, TILE)
            is_leaving = tl.load(flags + row, row < end, other=FREE) == LEAVING
            if tl.max(is_leaving.to(tl.int32)) > 0:
                bucket = _bucket(tl.load(ids + row, is_leaving, other=0), num_buckets)
                _mend(heads + bucket, links, flags, is_leaving)
                tl.debug_barrier()  # every thread has read this tile's flags
                tl.store(flags + row, FREE, is_leaving)
            start += TILE


@triton.jit
def _mend(head: tl.tensor, links: tl.tensor, flags: tl.tensor, is_walking: tl.tensor) -> None:
    """Point the head of each chain, and each row that stays in it, at the next row that stays.

    Several lanes may mend one chain at once. They all store the same values, and the link of a
    row that goes is never written, so an old link and a new one lead to the same next row.
    """
    row = tl.load(head, is_walking, other=-1)
    last = tl.full(row.shape, -1, tl.int32)
    while tl.max(is_walking.to(tl.int32)) > 0:
        stays = is_walking & (tl.load(flags + row, row >= 0, other=TAKEN) == TAKEN)  # as does the end
        tl.store(head, row, stays & (last < 0))
        tl.store(links + last, row, stays & (last >= 0))
        last = tl.where(stays, row, last)
        is_walking = row >= 0
        row = tl.load(links + row, is_walking, other=-1)


@triton.jit
def _bucket(ids: tl.tensor, num_buckets: tl.tensor) -> tl.tensor:
    top = _mix(ids).to(tl.uint64, bitcast=True) >> 32
    return (top * tl.cast(num_buckets, tl.uint64) >> 32).to(tl.int64)


@triton.jit
def _mix(values: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    x = values.to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).to(tl.int64, bitcast=True)
