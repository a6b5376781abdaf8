"""Checking a lookup's input on the device, a launch for each tensor, so that the host need not wait."""

from array import array
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.launch import kernel, launch
from lowprec.kernels.cuda.records import sent
from lowprec.kernels.cuda.tiles import packed

_TILE = tl.constexpr(1024)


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


def offsets_of(lengths: Tensor, bag_starts: Sequence[int], id_starts: Sequence[int]) -> Tensor:
    """Return where each bag starts and the last ends. Assert that features start where they should."""
    offsets = lengths.new_empty(len(lengths) + 1, dtype=torch.int64)
    torch.cumsum(lengths, 0, dtype=torch.int64, out=offsets[1:])
    starts = sent(torch.frombuffer(array("q", [*bag_starts, *id_starts]), dtype=torch.int64), lengths.device)
    programs = -(-max(len(offsets), len(id_starts)) // _TILE.value)
    launch(_check_lengths, programs, offsets, packed(lengths), len(lengths), starts, len(id_starts))
    return offsets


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
def _check_lengths(
    offsets: tl.tensor, lengths: tl.tensor, count: tl.int64, starts: tl.tensor, num_starts: tl.int64
) -> None:
    at = tl.program_id(0).to(tl.int64) * _TILE + tl.arange(0, _TILE)
    bag = tl.load(starts + at, at < num_starts, 0)
    agrees = tl.load(offsets + bag, bag > 0, 0) == tl.load(starts + num_starts + at, at < num_starts, 0)
    tl.device_assert(
        agrees & (tl.load(lengths + at, at < count, 0) >= 0),
        "lengths must not be negative, and must add up to length_per_key",
    )
    tl.store(offsets + at, 0, at == 0)
