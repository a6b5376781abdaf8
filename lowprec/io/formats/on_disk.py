"""Tensors that stay in their files until some of their rows are asked for."""

import contextlib
import math
import os
import weakref
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch
from torch import Tensor

from lowprec.tables.memory.lazy import LazyRows, fetched
from lowprec.tables.memory.paging import MAX_ROWS

MOST_OPEN = 128  # of a folder's files

_SMALL_BYTES = 2**12
_BYTES_AT_ONCE = 2**18


class Block(NamedTuple):
    """A box cut from a tensor, and where in the whole it starts."""

    offsets: tuple[int, ...]
    tensor: Tensor


class SavedFile:
    """A file that is being read. If it ``stays_open``, it may be deleted or replaced meanwhile."""

    def __init__(self, path: Path, stays_open: bool = True) -> None:
        self.path, self._stream = path, path.open("rb", buffering=0) if stays_open else None
        if self._stream is not None:
            weakref.finalize(self, self._stream.close)
        with self.opened() as stream:
            self.status = os.fstat(stream.fileno())

    def opened(self) -> contextlib.AbstractContextManager[BinaryIO]:
        """Return the file, for a ``with``."""
        return self.path.open("rb") if self._stream is None else contextlib.nullcontext(self._stream)

    def read(self, offset: int, size: int) -> bytes:
        """Return ``size`` bytes, or as many as there are."""
        buffer = bytearray(max(0, min(size, self.status.st_size - offset)))
        self._read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def runs(self, first: int, end: int) -> Iterator[memoryview]:
        """Yield a range of bytes, each run in the memory of the last."""
        buffer = memoryview(bytearray(min(_BYTES_AT_ONCE, max(0, end - first))))
        for offset in range(first, end, _BYTES_AT_ONCE):
            self._read_into(offset, run := buffer[: end - offset])
            yield run

    def crc32(self, spans: Iterable[tuple[int, int]]) -> int:
        """Return the CRC-32 of some ranges of bytes, one after another."""
        checksum = 0
        for span in spans:
            for run in self.runs(*span):
                checksum = zlib.crc32(run, checksum)
        return checksum

    def tensor(self, offset: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return the contiguous tensor that starts at ``offset``. A small one is read at once."""
        nbytes = math.prod(shape) * dtype.itemsize
        if not nbytes and math.prod(max(side, 1) for side in shape) > MAX_ROWS:
            raise ValueError(f"{self.path} is damaged: it claims an empty tensor of shape {tuple(shape)}")
        if offset + nbytes > self.status.st_size:
            raise ValueError(f"{self.path} is truncated or damaged: a tensor runs past its end")

        def read_into(first: int, rows: Tensor) -> Tensor:
            if rows.numel():
                self._read_into(offset + first * (nbytes // shape[0] if first else 0), bytes_of(rows))
            return rows

        if nbytes <= _SMALL_BYTES:
            return read_into(0, torch.empty(shape, dtype=dtype, device="cpu"))
        return LazyRows.reading_into(
            shape[0], torch.empty(0, *shape[1:], dtype=dtype, device="cpu"), read_into
        )

    def _read_into(self, offset: int, buffer: memoryview) -> None:
        with self.opened() as stream:
            stream.seek(offset)
            while len(buffer):
                if not (count := stream.readinto(buffer)):  # type: ignore[attr-defined]
                    raise ValueError(f"{self.path} is truncated")
                buffer = buffer[count:]


def bytes_of(tensor: Tensor) -> memoryview:
    """Return the memory of a contiguous CPU tensor."""
    flat = tensor.as_strided([tensor.numel()], [1])  # a lone element may have had any stride
    return flat.view(torch.uint8).numpy().data


def assembled(name: str, blocks: Sequence[Block], shape: Sequence[int]) -> Tensor:
    """Return the tensor that ``blocks`` were cut from, or raise if they leave a part of it out."""
    if sum(block.tensor.numel() for block in blocks) != math.prod(shape):
        raise ValueError(f"the checkpoint is damaged: a part of {name} is missing")
    filled = [block for block in blocks if block.tensor.numel()]
    if len(filled) == 1:
        return filled[0].tensor
    like = torch.empty(0, *shape[1:], dtype=blocks[0].tensor.dtype, device="cpu")

    def read_into(first: int, rows: Tensor) -> Tensor:
        for (start, *corner), tensor in filled:
            skip = first - start
            if -len(rows) < skip < len(tensor):
                part = tensor[max(0, skip) : skip + len(rows)]
                rows[box((max(0, -skip), *corner), part.shape)] = part
        return rows

    whole = LazyRows.reading_into(shape[0], like, read_into)
    return whole if filled else fetched(whole)


def box(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Return the index of a block within its tensor."""
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))
