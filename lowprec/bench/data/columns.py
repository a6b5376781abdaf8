"""Columns that wait on disk, so that each can be examined whole without the others in memory."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.events import DataError, shown, taken

_LEAST_BYTES = 1 << 25  # of values that are numbered at once


class Block(NamedTuple):
    """Rows, as Arrow arrays of text or of numbers, and the line that each row is on."""

    columns: list[Any]
    lines: NDArray[np.int64]

    def first(self, count: int) -> "Block":
        """Return at most ``count`` rows."""
        return Block([column[:count] for column in self.columns], self.lines[:count])


class _Stored(NamedTuple):
    file: IO[bytes]
    offset: int
    nbytes: int
    schema: Any

    @classmethod
    def write(cls, file: IO[bytes], values: Any) -> "_Stored":
        batch = pa.record_batch([values], ["values"])
        stored = cls(file, file.tell(), file.write(batch.serialize()), batch.schema)
        file.flush()
        return stored

    def read(self) -> Any:
        if not hasattr(os, "pread"):
            raise NotImplementedError("lowprec bench needs Linux or macOS to read a data file")
        data = os.pread(self.file.fileno(), self.nbytes, self.offset)
        return pa.ipc.read_record_batch(pa.py_buffer(data), self.schema).column(0)


class Part(NamedTuple):
    """A block's share of a column."""

    values: _Stored
    lines: _Stored | range
    size: int
    unit: str  # what the lines' numbers count
    path: str


class Column:
    """Iterating gives ``(first row, values)`` for each block. Values are text, unless ``is_typed``."""

    def __init__(self, name: str, parts: Sequence[Part]) -> None:
        self.name, self.parts = name, parts
        self.size = sum(part.size for part in parts)
        self._kinds = {part.values.schema.field(0).type for part in parts}
        self.is_integer = all(map(pa.types.is_signed_integer, self._kinds))
        self.is_typed = self.is_integer or (len(self._kinds) == 1 and pa.string() not in self._kinds)

    @classmethod
    def joined(cls, columns: Sequence["Column"]) -> "Column":
        """Return the rows of several columns in turn, under the first one's name."""
        return cls(columns[0].name, [part for column in columns for part in column.parts])

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        start = 0
        for part in self.parts:
            values = part.values.read()
            yield start, values if self.is_typed else as_text(values)
            start += part.size

    def array(self, dtype: Any) -> NDArray[Any]:
        """Return a typed column's values."""
        array = np.empty(self.size, dtype)
        for start, values in self:
            array[start : start + len(values)] = values.to_numpy(zero_copy_only=False)
        return array

    def encoded(self) -> tuple[NDArray[np.int32], Any]:
        """Return each row's place among the distinct values, and those: as int64, or else as text."""
        if self._kinds == {pa.int32()}:
            numbers = self.array(np.int32)
            if numbers.min() >= 0 and numbers.max() < 2 * self.size:  # so a table can stand for a hash
                is_used = np.zeros(numbers.max() + 1, bool)
                is_used[numbers] = True
                return taken(is_used.cumsum(dtype=np.int32) - 1, numbers), pa.array(np.flatnonzero(is_used))
        kind = pa.int64() if self.is_integer else pa.large_string()
        codes, distinct = np.empty(self.size, np.int32), pa.array([], kind)
        waiting, nbytes, done = [], 0, 0
        for start, values in self:
            waiting.append((values if self.is_integer else as_text(values)).cast(kind))
            nbytes += waiting[-1].nbytes
            end = start + len(values)
            if end == self.size or nbytes >= max(_LEAST_BYTES, distinct.nbytes):
                # Arrow numbers values as it meets them, so those that lead keep their numbers.
                encoded = pc.dictionary_encode(pa.chunked_array([distinct, *waiting])).chunks[-len(waiting) :]
                np.concatenate([chunk.indices.to_numpy() for chunk in encoded], out=codes[done:end])
                distinct, waiting, nbytes, done = encoded[-1].dictionary, [], 0, end
                pa.default_memory_pool().release_unused()
        return codes, distinct

    def find(self, pattern: str, matching: bool = True) -> int | None:
        """Return the first row that matches ``pattern``, or that does not."""
        for start, values in self:
            if (row := pc.index(pc.match_substring_regex(as_text(values), pattern), matching).as_py()) >= 0:
                return start + row
        return None

    def text(self, row: int) -> str:
        """Return one field."""
        part, place = self._locate(row)
        return as_text(part.values.read())[place].as_py()

    def fail(self, row: int, problem: str) -> NoReturn:
        """Raise, saying where ``row`` is and what it holds."""
        (part, place), text = self._locate(int(row)), self.text(int(row))
        lines = part.lines if isinstance(part.lines, range) else part.lines.read().to_numpy()
        where = f"{part.path}: {part.unit} {lines[place]}, column {shown(self.name)}"
        raise DataError(f"{where}: {shown(text) if text else 'an empty field'} {problem}")

    def refuse(self, problem: str) -> NoReturn:
        """Raise, for a fault of the whole column."""
        raise DataError(f"{self.parts[0].path}: column {shown(self.name)} {problem}")

    def _locate(self, row: int) -> tuple[Part, int]:
        for part in self.parts:
            if row < part.size:
                return part, row
            row -= part.size
        raise IndexError(row)


def spool(blocks: Iterable[Block], file: IO[bytes], unit: str, path: str) -> list[tuple[Part, ...]]:
    """Write ``blocks`` to a temporary ``file``, and return each column's parts."""
    rows = []
    for block in blocks:
        if size := len(block.lines):
            lines: _Stored | range = range(block.lines[0], block.lines[-1] + 1)
            if (np.diff(block.lines) != 1).any():
                lines = _Stored.write(file, pa.array(block.lines))
            columns = [_Stored.write(file, _compact(values)) for values in block.columns]
            rows.append([Part(values, lines, size, unit, path) for values in columns])
    if not rows:
        raise DataError("the file has column names but no rows")
    return list(zip(*rows, strict=True))


def as_text(values: Any) -> Any:
    """Return values as a CSV would hold them."""
    return values.cast(pa.string()).fill_null("")


def _compact(values: Any) -> Any:
    """Hold text as integers, which are much faster to work with, if that loses nothing of its spelling."""
    if values.type != pa.string():
        is_small = values.type == pa.int64() and all(
            abs(end) < 2**31 for end in pc.min_max(values).as_py().values()
        )
        return values.cast(pa.int32()) if is_small else values
    if not pc.all(pc.ascii_is_decimal(values)).as_py():
        return pc.utf8_trim_whitespace(values)
    lengths = pc.binary_length(values).to_numpy()
    if lengths.max() < 20 and lengths[np.asarray(pc.starts_with(values, "0"))].max(initial=1) == 1:
        with contextlib.suppress(pa.ArrowInvalid):  # 2^63 or more
            return values.cast(pa.int32() if lengths.max() < 10 else pa.int64())
    return values
