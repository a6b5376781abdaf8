"""Memory that costs nothing until it is touched.

New ids take the lowest free rows, so the pages past a table's last used row need never be touched.
"""

import math
import mmap
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from lowprec.kernels.memory import HUGE_PAGE
from lowprec.tables.memory.limits import TooLargeError, gib

PAGED_BYTES = 2**25  # a smaller table is filled when it is built
MAX_ROWS = 2**31 - 1
USE_SPARSE_STEP = "make a lowprec.optim optimizer with sparse_step=True, before the first lookup"

# Without this flag, Linux refuses a mapping that is larger than the machine. Python names it from 3.13.
NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)

_PIECE_ELEMENTS = 2**18
_MAPPINGS: "weakref.WeakValueDictionary[int, Mapping]" = weakref.WeakValueDictionary()


class Mapping(mmap.mmap):
    """A range of addresses, which its tensors keep alive. It reads as zeros until it is written."""

    address: int

    @classmethod
    def for_table(cls, shape: Sequence[int], dtype: torch.dtype, is_shared: bool = False) -> Self:
        """Return one for a table of ``shape``, with room to grow while addresses are plentiful.

        If it ``is_shared``, a forked child sees this process's later writes.
        """
        row = math.prod(shape[1:]) * dtype.itemsize
        sizes = [shape[0]]
        if _are_addresses_free():
            share = (_address_space() // 4 - sum(len(mapping) for mapping in _mappings())) // 16
            sizes.insert(0, max(shape[0], min(share // row, MAX_ROWS)))
        for rows in sizes:
            with suppress(OSError, OverflowError):
                return cls.of_zeros(rows * row + -rows * row % HUGE_PAGE, is_shared)
        raise TooLargeError(
            f"the system will not set aside {gib(shape[0] * row)} of addresses for {shape[0]:,} rows; "
            "lower the capacity, or lift `ulimit -v` and strict overcommit"
        )

    @classmethod
    def of_zeros(cls, length: int, is_shared: bool = False) -> Self:
        """Return one of ``length`` bytes."""
        how: Any = {"access": mmap.ACCESS_COPY}
        if os.name == "posix":
            how = {"flags": (mmap.MAP_SHARED if is_shared else mmap.MAP_PRIVATE) | NO_RESERVE}
        mapping = cls(-1, length, **how)
        mapping.address = torch.frombuffer(mapping, dtype=torch.uint8).data_ptr()
        _MAPPINGS[mapping.address] = mapping
        return mapping

    def tensor(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the tensor at its start."""
        if not (count := math.prod(shape)):
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self, dtype=dtype, count=count).view(shape).data


def untouched(shape: Sequence[int], dtype: torch.dtype, is_shared: bool = False) -> Tensor:
    """Return a CPU tensor of zeros that takes memory only where it is written.

    It has huge pages only after its first, so that a table of a few ids does not pay for a whole one.
    """
    mapping = Mapping.for_table(shape, dtype, is_shared)
    with suppress(AttributeError, OSError, ValueError):  # the system may have none, or the mapping be short
        first = int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
        mapping.madvise(mmap.MADV_NOHUGEPAGE, 0, first)
        mapping.madvise(mmap.MADV_HUGEPAGE, first)
    return mapping.tensor(shape, dtype)


def mapping_of(table: Tensor) -> Mapping | None:
    """Return the mapping that a plain tensor starts at, if any."""
    return _MAPPINGS.get(table.data_ptr()) if table.is_cpu and table.is_contiguous() else None


def piece_length(tensor: Tensor) -> int:
    """Return how many rows to handle at once. Each may need some 64-bit numbers of its own."""
    return max(1, _PIECE_ELEMENTS // max(8, math.prod(tensor.shape[1:])))


def pieces(tensor: Tensor, end: int | None = None) -> Iterator[tuple[slice, Tensor]]:
    """Yield runs of rows up to ``end``, with their places."""
    size, end = piece_length(tensor), len(tensor) if end is None else min(end, len(tensor))
    for first in range(0, end, size):
        yield (place := slice(first, min(first + size, end))), tensor[place]


def digest_of(*tensors: Tensor) -> int:
    """Return a hash of the bytes of some plain tensors, which are read a piece at a time."""
    digest = xxhash.xxh3_64()
    for tensor in tensors:
        for _, piece in pieces(torch.atleast_1d(tensor)) if tensor.numel() else ():
            digest.update(piece.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.intdigest()


def _mappings() -> list[Mapping]:
    return [mapping for reference in _MAPPINGS.valuerefs() if (mapping := reference()) is not None]


@cache
def _address_space() -> int:
    """Return about how many addresses a process has, given that mappings start near their top."""
    return Mapping.of_zeros(mmap.PAGESIZE).address


def _are_addresses_free() -> bool:
    try:
        import resource

        is_strict = Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except (ImportError, OSError):
        return False
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    return not is_strict and limits == {resource.RLIM_INFINITY}
