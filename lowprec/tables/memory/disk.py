"""A table's rows and state in files, with the system's page cache as their cache.

A tensor starts as untouched memory, and its file is mapped over the front of it as blocks are allocated.
So no write can land on a part of a file that has no block, which on a full disk would be a bus error.
"""

import ctypes
import errno
import math
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowprec.integrations.patching import once
from lowprec.kernels.memory import HUGE_PAGE
from lowprec.tables.memory import writeback
from lowprec.tables.memory.paging import NO_RESERVE, Mapping, mapping_of

_FIXED = 0x10  # MAP_FIXED, on Linux, macOS and the BSDs
_LEAST_GROWTH = 2**20
_SAMPLE = 8  # rows of a batch that are asked for, to tell whether it is cached

_FILES: "weakref.WeakSet[_File]" = weakref.WeakSet()


class Folder:
    """One table's files. Each has blocks for ``rows`` rows, and is deleted with its last tensor."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"storage must be the path of a folder, got {path!r}")
        if os.name != "posix":
            raise NotImplementedError("storage= needs Linux or macOS")
        self.path, self.rows = Path(path).absolute(), 0
        self._files: weakref.WeakSet[_File] = weakref.WeakSet()
        self._faults, self._was_cold = 0, False
        self._has_huge_pages, self._rewrites = True, writeback.Rewrites()

    def __reduce__(self) -> tuple[Any, ...]:
        return Folder, (self.path,)

    def new(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a tensor of zeros in a new file."""
        file = _File.for_table(shape, dtype)
        file.attach(_Handle(self.path), math.prod(shape[1:]) * dtype.itemsize)
        return self._tensor_in(file, shape, dtype)

    def holds(self, table: Tensor) -> bool:
        """Return whether a plain tensor is in one of the files."""
        return mapping_of(table) in self._files

    def widened(self, table: Tensor, rows: int) -> Tensor:
        """Return a tensor of ``rows`` rows on the file of ``table``."""
        file: Any = mapping_of(table)
        old, shape = file, (rows, *table.shape[1:])
        if rows * old.row_bytes > len(old):
            file = _File.for_table(shape, table.dtype)
            file.attach(old.file, old.row_bytes)
        return self._tensor_in(file, shape, table.dtype)

    def _tensor_in(self, file: "_File", shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        file.most = max(file.most, shape[0] * file.row_bytes)
        self._files.add(file)
        self._extend([file], self.rows)
        return file.tensor(shape, dtype)

    def reserve(self, rows: int) -> None:
        """Have blocks for this many rows in every file, or raise ``OSError``."""
        if rows > self.rows:
            self._extend(list(self._files), rows)
            self.rows = rows

    def _extend(self, files: list["_File"], rows: int) -> None:
        if not (grown := [file for file in files if file.reserve(rows)]) or not self._has_huge_pages:
            return
        self._rewrites.restart()
        if sum(file.mapped for file in list(_FILES)) >= writeback.changed_bytes_allowed():
            self._give_up_huge_pages()
            return
        for file in grown:
            file.use_huge_pages()

    def _give_up_huge_pages(self) -> None:
        self._has_huge_pages = False
        for file in list(self._files):
            file.use_small_pages()

    def fetch(self, rows: Tensor, only: Tensor | None = None, is_lookup: bool = True) -> None:
        """Have the system read the pages of ``rows`` together: in every file, or ``only`` in that tensor's.

        Asking costs more than a cached step, so it is done only on a sign that pages are missing: a
        sample of the rows, a wait for a page since the last lookup, or reads that the last one caused.
        """
        files = [file for file in self._files if only is None or file is mapping_of(only)]
        if not files or (self._has_huge_pages and not is_lookup):  # asking would bring in small pages
            return
        own, (faults, reads, written) = rows.numpy(), _disk_use()
        if self._has_huge_pages and only is None and self._rewrites.are_constant(written):
            self._give_up_huge_pages()
        widest, sample = max(files, key=attrgetter("row_bytes")), own[:: len(own) // _SAMPLE + 1].tolist()
        if self._was_cold or faults != self._faults or not widest.has_cached(sample):
            for file in files:
                file.fetch(own)
            if is_lookup:
                self._faults, self._was_cold = faults, _disk_use()[1] != reads


class _Handle:
    """An open file with no name, which the system frees however its process ends."""

    def __init__(self, folder: Path) -> None:
        self.path = str(folder)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        except OSError as error:
            if error.errno != errno.EMFILE:
                raise
            reason = (
                f"{error.strerror}: storage= keeps one open for each table's rows, and one for each tensor "
                "of its optimizer state. Raise the limit with `ulimit -n`, or keep small tables in memory"
            )
            raise OSError(error.errno, reason, self.path) from None
        self.descriptor = file.fileno()
        weakref.finalize(self, file.close)

    def allocate(self, size: int) -> None:
        before = os.fstat(self.descriptor).st_size
        try:
            disk = os.fstatvfs(self.descriptor)
            if disk.f_blocks and size - before > disk.f_bfree * disk.f_frsize:  # trying would fill the disk
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if size > before and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self.descriptor, before, size - before)
            while (end := os.fstat(self.descriptor).st_size) < size:
                os.pwrite(self.descriptor, bytes(min(size - end, _LEAST_GROWTH)), end)
        except OSError as error:
            os.ftruncate(self.descriptor, before)
            reason = f"{error.strerror}: a table's storage needs {size - before:,} more bytes"
            raise OSError(error.errno, reason, self.path) from None


class _File(Mapping):
    """Addresses whose first ``mapped`` bytes are a file's. Its tensors reach no further than ``most``."""

    file: _Handle
    row_bytes = mapped = most = 0
    is_huge = False

    def attach(self, file: _Handle, row_bytes: int) -> None:
        self.file, self.row_bytes = file, row_bytes
        once(_watch_forks)
        _FILES.add(self)

    def reserve(self, rows: int) -> bool:
        """Return whether the file had to grow."""
        if (needed := self._in_pages(rows * self.row_bytes)) <= self.mapped:
            return False
        size = max(needed, self.mapped + max(self.mapped // 8, _LEAST_GROWTH))
        size = self._in_pages(size + -size % HUGE_PAGE * (size > HUGE_PAGE))
        try:
            self.file.allocate(size)
        except OSError:
            self.file.allocate(size := needed)
        self.map(self.mapped, size, mmap.MAP_SHARED)
        self.mapped = size
        return True

    def use_huge_pages(self) -> None:
        if self.mapped >= HUGE_PAGE:
            with suppress(OSError):  # the kernel may have none
                self.madvise(mmap.MADV_HUGEPAGE, 0, self.mapped)
                self.is_huge = True

    def use_small_pages(self) -> None:
        """Write the file out, and empty its cache, since that is the only way to break up a huge page."""
        if self.is_huge:
            self.is_huge = False
            self.map(0, self.mapped, mmap.MAP_SHARED)  # anew, without the advice
            os.fdatasync(self.file.descriptor)
            os.posix_fadvise(self.file.descriptor, 0, 0, os.POSIX_FADV_DONTNEED)

    def map(self, start: int, end: int, sharing: int) -> None:
        at, access = self.address + start, mmap.PROT_READ | mmap.PROT_WRITE
        if (
            start < end
            and _libc().mmap(at, end - start, access, sharing | _FIXED, self.file.descriptor, start) != at
        ):
            number = ctypes.get_errno() or errno.ENOMEM
            raise OSError(number, os.strerror(number), self.file.path)

    def has_cached(self, rows: list[int]) -> bool:
        flag, ask = ctypes.c_ubyte(1), _libc().mincore
        for row in rows:
            if 0 <= (at := row * self.row_bytes) < self.mapped:
                ask(self.address + at - at % mmap.PAGESIZE, 1, ctypes.byref(flag))
                if not flag.value & 1:
                    return False
        return True

    def fetch(self, rows: np.ndarray) -> None:
        starts = np.sort(rows[(rows >= 0) & (rows * self.row_bytes < self.mapped)]) * self.row_bytes
        firsts, ends = starts // mmap.PAGESIZE, -(-(starts + self.row_bytes) // mmap.PAGESIZE)
        gaps = np.flatnonzero(firsts[1:] > ends[:-1])
        runs = np.concatenate([firsts[:1], firsts[gaps + 1]]), np.concatenate([ends[gaps], ends[-1:]])
        for first, end in zip(*((pages * mmap.PAGESIZE).tolist() for pages in runs), strict=True):
            self.madvise(mmap.MADV_WILLNEED, first, end - first)

    def _in_pages(self, size: int) -> int:
        size = min(size, self.most)
        return size + -size % mmap.PAGESIZE


def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_make_private)


def _make_private() -> None:
    """Keep a child's writes out of the files. It still sees its parent's."""
    for file in list(_FILES):
        file.map(0, file.mapped, mmap.MAP_PRIVATE | NO_RESERVE)
        file.is_huge = False  # so that it is never mapped as shared again
    _FILES.clear()


def _disk_use() -> tuple[int, int, int]:
    """Return how often the process has waited for a page, and how many bytes it has read and written."""
    import resource

    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_majflt, 512 * usage.ru_inblock, 512 * usage.ru_oublock


@cache
def _libc() -> Any:
    libc, pointer, size, word = (
        ctypes.CDLL(None, use_errno=True),
        ctypes.c_void_p,
        ctypes.c_size_t,
        ctypes.c_int,
    )
    libc.mmap.restype, libc.mmap.argtypes = pointer, (pointer, size, word, word, word, ctypes.c_int64)
    libc.mincore.argtypes = pointer, size, pointer
    return libc
