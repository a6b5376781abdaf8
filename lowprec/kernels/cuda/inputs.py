"""Checking a lookup's input on the device, a launch for each tensor, so that the host need not wait."""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub

import torch
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.records import Records, fields, own_tile
from lowprec.kernels.cuda.tiles import packed
from lowprec.kernels.descriptors import Batch

_TILE = tl.constexpr(1024)

_FROM_BAG, _TO_BAG, _NUM_BAGS, _FROM_ID, _TO_ID, _NUM_IDS = fields(6)


def checked_rows(ids: Tensor, num_rows: int) -> Tensor:
    """Return a copy of ``ids``, and assert that each is at least 0 and below ``num_rows``."""
    rows = ids.new_empty(ids.shape)
    launch(_copy_rows, -(-ids.numel() // _TILE.value), rows, packed(ids), ids.numel(), num_rows)
    return rows


def closed_offsets(offsets: Tensor, count: int, include_last_offset: bool) -> Tensor:
    """Return a copy of ``offsets`` that ends with ``count``, and assert that it rises to that from 0."""
    size = len(offsets) + (not include_last_offset)
    bounds = offsets.new_empty(size, dtype=torch.int64)
    launch(_close, -(-size // _TILE.value), bounds, size, packed(offsets), len(offsets), count)
    return bounds


def arranged(whole: Batch, lengths: Tensor, features: Sequence[int], is_pooled: bool) -> Batch:
    """Return ``rows.bags.selected`` of a batch that has ``lengths`` in place of offsets.

    Assert that they add up to the number of ids that the batch gives for each feature.
    """
    ids, _, weights, id_starts, bag_starts = whole
    num_ids, num_bags = ([starts[f + 1] - starts[f] for f in features] for starts in (id_starts, bag_starts))
    to_ids, to_bags = [0, *accumulate(num_ids)], [0, *accumulate(num_bags)]
    new_ids, offsets = ids.new_empty(to_ids[-1]), ids.new_empty(to_bags[-1] + 1)
    described = [
        (bag_starts[f], to_bags[n], num_bags[n], id_starts[f], to_ids[n], num_ids[n])
        for n, f in enumerate(features)
    ]
    counts = [max(bags + 1, own) for bags, own in zip(num_bags, num_ids, strict=True)]
    ends = lengths.cumsum(0, dtype=torch.int64)
    Records(counts, described, ids.device).launch(_arrange, _TILE.value, new_ids, offsets, packed(ids), ends)
    if weights is not None and list(features) != list(range(len(id_starts) - 1)):  # they may need a gradient
        parts = weights.split_with_sizes(list(map(sub, id_starts[1:], id_starts)))
        weights = torch.cat([parts[f] for f in features])
    return Batch(new_ids, offsets if is_pooled else None, weights, to_ids, to_bags if is_pooled else to_ids)


@kernel
def _copy_rows(rows: tl.tensor, ids: tl.tensor, count: tl.int64, num_rows: tl.int64) -> None:
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    row = tl.load(ids + at, at < count, 0)
    tl.device_assert(
        (at >= count) | ((row >= 0) & (row < num_rows)), "an index is out of range for its table"
    )
    tl.store(rows + at, row, at < count)


@kernel
def _close(bounds: tl.tensor, size: tl.int64, offsets: tl.tensor, given: tl.int64, count: tl.int64) -> None:
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    own = tl.where(at < given, tl.load(offsets + at, at < given, 0).to(tl.int64), count)
    after = tl.where(at + 1 < given, tl.load(offsets + at + 1, at + 1 < given, 0).to(tl.int64), count)
    tl.device_assert(
        (own <= after) & ((at > 0) | (own == 0)) & ((at < size - 1) | (own == count)),
        "offsets must start with 0, never decrease and not pass len(input); "
        "with include_last_offset=True they must end with it",
    )
    tl.store(bounds + at, own, at < size)


@kernel
def _arrange(
    records: tl.tensor,
    num_records: tl.int64,
    new_ids: tl.tensor,
    offsets: tl.tensor,
    ids: tl.tensor,
    ends: tl.tensor,
) -> None:
    """An item is an id, and also the start of a bag or the end of the feature's last."""
    record, first = own_tile(records, num_records, _TILE)
    at, num_bags, num_ids = (
        first + tl.arange(0, _TILE),
        tl.load(record + _NUM_BAGS),
        tl.load(record + _NUM_IDS),
    )
    bag, from_id, to_id = (
        tl.load(record + _FROM_BAG) + at,
        tl.load(record + _FROM_ID),
        tl.load(record + _TO_ID),
    )
    tl.store(new_ids + to_id + at, tl.load(ids + from_id + at, at < num_ids), at < num_ids)
    start = tl.load(ends + bag - 1, (at <= num_bags) & (bag > 0), 0) - from_id
    end = tl.load(ends + bag, at < num_bags, 0) - from_id
    is_right = tl.where(at < num_bags, start <= end, start == num_ids) & ((at > 0) | (start == 0))
    tl.device_assert(
        is_right | (at > num_bags), "lengths must not be negative, and must add up to length_per_key"
    )
    tl.store(offsets + tl.load(record + _TO_BAG) + at, to_id + start, at <= num_bags)
