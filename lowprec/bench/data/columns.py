"""Columns that wait on disk, so that each can be examined whole without the others in memory."""

import contextlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowprec.bench.data.events import DataError
from lowprec.bench.data.text import Block, shown

_SCHEMA = pa.schema([("text", pa.string())])


class Column:
    """Iterating gives ``(first row, texts)`` for each block, as often as needed."""

    def __init__(self, name: str, path: Path, size: int, place_of: Callable[[int], str]) -> None:
        self.name, self.size = name, size
        self._path, self._place_of = path, place_of

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        start = 0
        with pa.OSFile(str(self._path)) as file:
            for batch in pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False)):
                yield start, batch.column(0)
                start += len(batch)

    def find(self, pattern: str, matching: bool = True) -> int | None:
        """Return the first row that is not empty and matches ``pattern``, or that does not."""
        for start, texts in self:
            found = pc.equal(pc.match_substring_regex(texts, pattern), matching)
            if (row := pc.index(pc.and_(found, pc.not_equal(texts, "")), True).as_py()) >= 0:
                return start + row
        return None

    def refuse_empty(self, problem: str) -> None:
        """Raise if a field is empty."""
        for start, texts in self:
            if (row := pc.index(texts, "").as_py()) >= 0:
                self.fail(start + row, problem)

    def text(self, row: int) -> str:
        """Return one field."""
        return next(texts[row - start].as_py() for start, texts in self if row < start + len(texts))

    def fail(self, row: int, problem: str) -> NoReturn:
        """Raise, saying where ``row`` is and what it holds."""
        text = self.text(int(row))
        value = shown(text) if text else "an empty field"
        raise DataError(f"{self._place_of(int(row))}, column {shown(self.name)}: {value} {problem}")


@contextlib.contextmanager
def spooled(blocks: Iterable[Block], names: list[str], unit: str) -> Iterator[list[Column]]:
    """Write out ``blocks``, which have the columns ``names``. ``unit`` is what their numbers count."""
    with tempfile.TemporaryDirectory(prefix="lowprec-") as name:
        folder, size = Path(name), 0
        paths = [folder / str(number) for number in range(len(names))]
        options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
        with contextlib.ExitStack() as stack:
            lines = stack.enter_context((folder / "lines").open("wb"))
            files = [stack.enter_context(pa.OSFile(str(path), "wb")) for path in paths]
            writers = [stack.enter_context(pa.ipc.new_stream(f, _SCHEMA, options=options)) for f in files]
            for block in blocks:
                if len(block.lines):
                    size += len(block.lines)
                    lines.write(block.lines.astype(np.int64).tobytes())
                    for writer, texts in zip(writers, block.columns, strict=True):
                        writer.write_batch(pa.record_batch([texts], schema=_SCHEMA))
        if not size:
            raise DataError("the file has column names but no rows")

        def place_of(row: int) -> str:
            return f"{unit} {np.fromfile(folder / 'lines', np.int64, 1, offset=8 * row)[0]}"

        yield [Column(own, path, size, place_of) for own, path in zip(names, paths, strict=True)]
