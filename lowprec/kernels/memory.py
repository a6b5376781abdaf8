"""Allocating tables, and walking over them without a second copy."""

import ctypes
import math
import mmap
import platform
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHUNK_ELEMENTS = 2**20
DEVICE_CHUNK_ELEMENTS = 2**26

HUGE_PAGE = 2**21  # Linux aligns a mapping to this, if its length is a multiple
LEAST_KEPT, _MOST_KEPT = 2**20, 2**28  # bytes in a block of scratch memory

_CPU = torch.device("cpu")
_NUMPY_DTYPES = {torch.float32: np.float32, torch.int64: np.int64, torch.uint8: np.uint8}
_blocks: deque[tuple[np.ndarray, Any]] = deque(maxlen=8)  # each with a weak reference to what last used it


def empty_table(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """Return an uninitialised tensor that is cheap to read at random."""
    return use_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def in_place_of_freed(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """As ``empty_table``, just after one like it was freed, whose memory glibc keeps but cannot reuse."""
    is_large = math.prod(shape) * dtype.itemsize >= 2 * HUGE_PAGE
    if is_large and device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        _libc().malloc_trim(0)
    return empty_table(shape, dtype, device)


def use_huge_pages(table: Tensor) -> Tensor:
    """Ask Linux for huge pages under a fresh tensor, and return it. The kernel is free to refuse.

    With 4 KiB pages, nearly every row read from a large table misses the TLB.
    """
    is_real = not torch.compiler.is_compiling() and type(table) is Tensor and table.is_cpu
    if is_real and table.nbytes >= 2 * HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _advise(table, mmap.MADV_HUGEPAGE)
    return table


def release_pages(spent: Tensor) -> None:
    """Give back the memory of a contiguous CPU tensor that others still refer to. Parts of it become zero."""
    if hasattr(mmap, "MADV_DONTNEED"):
        _advise(spent, mmap.MADV_DONTNEED)


def scratch(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return an uninitialised CPU tensor for one step's work.

    The allocator gives large blocks back to the system, and faulting them in again costs more than
    filling them. So the last few are kept, and one is used again once no tensor refers to it.
    """
    size = math.prod(shape) * dtype.itemsize
    if not LEAST_KEPT <= size <= _MOST_KEPT:
        fresh = torch.empty(shape, dtype=dtype, device=_CPU)
        return fresh if size < LEAST_KEPT else use_huge_pages(fresh)
    for _ in range(len(_blocks)):
        try:
            block, user = entry = _blocks.popleft()
        except IndexError:  # another thread has the last
            continue
        if user() is None and size <= block.nbytes <= 2 * size:
            break
        _blocks.append(entry)
    else:
        block = empty_table((size + size // 8,), torch.uint8, "cpu").numpy()
    lent = np.ndarray(shape, _NUMPY_DTYPES[dtype], block)
    _blocks.append((block, weakref.ref(lent)))
    return torch.from_numpy(lent)


def sent_to(numbers: Sequence[int], device: torch.device) -> Tensor:
    """Return a few integers as a tensor on ``device``, without waiting for it."""
    return torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)


def chunk_size(tensor: Tensor) -> int:
    """Return how many elements to widen at once. The CPU has its cache to mind, and a device its launches."""
    return CHUNK_ELEMENTS if tensor.is_cpu else DEVICE_CHUNK_ELEMENTS


def chunks(
    shape: Sequence[int], start: int = 0, size: int | None = None
) -> Iterator[tuple[tuple[slice, ...], int]]:
    """Cover ``shape`` with pieces of bounded size, in row-major order.

    Yields the index of each piece, which keeps every dimension, and its first element's position.
    """
    size = size or CHUNK_ELEMENTS
    if math.prod(shape) <= size:
        yield (), start
        return
    row = math.prod(shape[1:])
    rows = max(1, size // row)
    for first in range(0, shape[0], rows):
        for rest, position in chunks(shape[1:], start + first * row, size):
            yield (slice(first, first + rows), *rest), position


def mark_changed(tensor: Tensor) -> None:
    """Tell autograd of a write that a kernel made behind its back."""
    if not torch.compiler.is_compiling() and not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def _advise(tensor: Tensor, advice: int) -> None:
    """Tell the system of the pages that lie wholly within ``tensor``."""
    skip = -tensor.data_ptr() % mmap.PAGESIZE
    if (length := (tensor.nbytes - skip) // mmap.PAGESIZE * mmap.PAGESIZE) > 0:
        _libc().madvise(ctypes.c_void_p(tensor.data_ptr() + skip), ctypes.c_size_t(length), advice)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
