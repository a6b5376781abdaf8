"""Copying a lookup's input as it is checked. On a small batch, each op of torch or NumPy costs as much."""

from array import array
from collections.abc import Sequence

import torch
from numba import int64
from torch import Tensor

from lowprec.kernels.cpu.compiler import Constant, Ints, Ints32
from lowprec.kernels.cpu.launch import Kernel, results

_IS_BAD, _IS_UNEVEN = range(2)


def copied_offsets(offsets: Tensor, count: int, include_last_offset: bool) -> tuple[Tensor | None, bool]:
    """Return a copy of contiguous int64 ``offsets`` that ends with ``count``, if it rises to that from 0.

    Also return whether each bag has one id.
    """
    given, (report, report_at) = offsets.shape[0], results(2)
    size = given + (not include_last_offset)
    bounds = torch.empty_like(offsets) if include_last_offset else offsets.new_empty(size)
    _close(size, 1, bounds.data_ptr(), size, offsets.data_ptr(), given, count, report_at)
    return None if report[_IS_BAD] or not size else bounds, not report[_IS_UNEVEN]


def offsets_of(lengths: Tensor, firsts: Sequence[int]) -> tuple[Tensor, list[int], int, int]:
    """Return where bags start, given their contiguous int32 or int64 ``lengths``, and where the last ends.

    Also return the entries at ``firsts``, and the least and the greatest of the lengths and 1.
    """
    count, offsets = lengths.shape[0], lengths.new_empty(lengths.shape[0] + 1, dtype=torch.int64)
    report, at = array("q", [1, 1, *firsts]), lengths.data_ptr()
    given = at, at, lengths.dtype is torch.int64, count
    _accumulate(1, count, offsets.data_ptr(), *given, report.buffer_info()[0], len(report))
    return offsets, report[2:].tolist(), report[0], report[1]


@Kernel
def _accumulate(
    _first: int,
    _last: int,
    offsets: Ints,
    short: Ints32,
    long: Ints,
    is_long: Constant,
    count: int,
    report: Ints,
    size: int,
) -> None:
    offsets[0], total, least, most = 0, 0, report[0], report[1]
    for i in range(count):
        length = long[i] if is_long else int64(short[i])
        total, least, most = total + length, min(least, length), max(most, length)
        offsets[i + 1] = total
    report[0], report[1] = least, most
    for i in range(2, size):
        report[i] = offsets[report[i]]


@Kernel
def _close(
    first: int, last: int, bounds: Ints, size: int, offsets: Ints, given: int, count: int, report: Ints
) -> None:
    for i in range(first, last):
        own, after = offsets[i] if i < given else count, offsets[i + 1] if i + 1 < given else count
        bounds[i] = own
        if own > after or (i == 0 and own != 0) or (i == size - 1 and own != count):
            report[_IS_BAD] = 1
        if own != i:
            report[_IS_UNEVEN] = 1
