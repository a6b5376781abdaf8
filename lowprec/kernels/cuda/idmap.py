"""The map from ids to rows on a GPU. ``reference.idmap`` says what each function computes.

None of them reads from the device. They trust ``tables.index``, which keeps rows in range.
"""

from collections.abc import Sequence
from itertools import zip_longest
from operator import sub

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.idmap_fill import fill_rows_
from lowprec.kernels.cuda.idmap_scan import LANES, TAKEN, mix, own_items
from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.records import START, Records, fields, pointer
from lowprec.kernels.reference.idmap import Index

__all__ = ["fill_rows_", "find", "find_all", "hash_ids", "insert_"]

_HEADS, _LINKS, _IDS, _NUM_BUCKETS, _IS_GONE = fields(5)


def hash_ids(ids: Tensor, key: int) -> Tensor:
    """See ``reference.idmap.hash_ids``."""
    hashes = torch.empty_like(ids)
    launch(_hash, -(-len(ids) // LANES.value), hashes, ids, len(ids), key)
    return hashes


def find(index: Index, wanted: Tensor) -> Tensor:
    """See ``reference.idmap.find``."""
    return find_all([index], wanted, (0, len(wanted)))


def find_all(
    indexes: Sequence[Index], wanted: Tensor, starts: Sequence[int], are_gone: Sequence[Tensor] = ()
) -> Tensor:
    """Return the row of each id, or -1. Index ``i`` has those from ``starts[i]`` to ``starts[i + 1]``.

    ``are_gone`` has a word for each index, which the kernel asserts to be zero.
    """
    rows = torch.empty_like(wanted)
    described = [(*own[:3], len(own.heads), is_gone) for own, is_gone in zip_longest(indexes, are_gone)]
    Records(list(map(sub, starts[1:], starts)), described, wanted.device).launch(
        _find, LANES.value, rows, wanted
    )
    return rows


def insert_(index: Index, ids: Tensor, rows: Tensor) -> None:
    """See ``reference.idmap.insert_``."""
    launch(_insert, -(-len(ids) // LANES.value), rows, ids, len(ids), *index, len(index.heads))


@kernel
def _hash(hashes: tl.tensor, ids: tl.tensor, count: tl.int64, key: tl.int64) -> None:
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    tl.store(hashes + at, mix(mix(tl.load(ids + at, at < count, 0)) ^ tl.cast(key, tl.int64)), at < count)


@kernel
def _find(records: tl.tensor, num_records: tl.int64, rows: tl.tensor, wanted: tl.tensor) -> None:
    record, item, exists, start = own_items(records, num_records, START)
    is_gone = tl.load(pointer(record + _IS_GONE, tl.int64), tl.load(record + _IS_GONE) != 0, 0)
    tl.device_assert(
        is_gone == 0, "a ZCH table was loaded, reset, resized or moved since this graph was captured"
    )
    links, ids = pointer(record + _LINKS, tl.int32), pointer(record + _IDS, tl.int64)
    own = tl.load(wanted + start + item, exists, 0)
    row = tl.load(
        pointer(record + _HEADS, tl.int32) + bucket_of(own, tl.load(record + _NUM_BUCKETS)), exists, -1
    )
    found = tl.full(row.shape, -1, tl.int32)
    while tl.max(row) >= 0:
        is_hit = (row >= 0) & (tl.load(ids + row, row >= 0, other=0) == own)
        found = tl.where(is_hit, row, found)
        row = tl.load(links + row, (row >= 0) & ~is_hit, other=-1)
    tl.store(rows + start + item, found.to(tl.int64), exists)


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
    at = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    push(
        tl.load(new + at, at < count, 0),
        tl.load(rows + at, at < count, -1),
        heads,
        links,
        ids,
        flags,
        num_buckets,
    )


@triton.jit
def push(
    own: tl.tensor,
    row: tl.tensor,
    heads: tl.tensor,
    links: tl.tensor,
    ids: tl.tensor,
    flags: tl.tensor,
    num_buckets: tl.tensor,
) -> None:
    """Give each id its row, at the head of its chain. Nothing walks one meanwhile, so an exchange will do."""
    tl.store(ids + row, own, row >= 0)
    tl.store(flags + row, TAKEN, row >= 0)
    after = tl.atomic_xchg(heads + bucket_of(own, num_buckets), row.to(tl.int32), row >= 0, sem="relaxed")
    tl.store(links + row, after, row >= 0)


@triton.jit
def mend(head: tl.tensor, links: tl.tensor, flags: tl.tensor, is_walking: tl.tensor) -> None:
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
def bucket_of(ids: tl.tensor, num_buckets: tl.tensor) -> tl.tensor:
    """Return the bucket of each id."""
    top = mix(ids).to(tl.uint64, bitcast=True) >> 32
    return (top * tl.cast(num_buckets, tl.uint64) >> 32).to(tl.int64)
