"""From bytes to text, in blocks of whole lines."""

import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

import chardet
import numpy as np

from lowprec.bench.data.columns import Block
from lowprec.bench.data.events import DataError

BLANK = "blank rows skipped"

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_HEAD_BYTES = 1 << 17
_HEAD_LINES = 200
_BLOCK_CHARACTERS = 1 << 20
_BLOCK_LINES = 1 << 14
_LONGEST_ROW = 1 << 24


class Unfinished(DataError):
    """A block ends inside a quoted field, which later lines may close."""


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, through gzip if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")  # type: ignore[return-value]


class TextFile:
    """A text file, of which at most ``limit`` rows are wanted.

    Attributes:
        head: Its first lines, by which its layout is told.
        tally: Counts of the rows that were skipped or mended, complete once the blocks have been read.
        is_cut: Whether the limit left rows out.
    """

    def __init__(self, path: Path, limit: int | None) -> None:
        self._path, self._limit = path, limit
        self.tally: Counter[str] = Counter()
        self.is_cut = False
        with open_bytes(path) as file:
            start = file.read(_HEAD_BYTES)
        found = chardet.detect(start, include_encodings=_ENCODINGS)["encoding"]
        if found is None and b"\0" in start:
            raise DataError("this is not text or Parquet; unpack it, or save it as CSV")
        self.encoding = "utf-8" if found in (None, "ascii") else str(found).lower()
        with self.open() as text:
            self.head = [line for _ in range(_HEAD_LINES) if (line := text.readline(_LONGEST_ROW))]
        if not any(line.strip() for line in self.head):
            raise DataError("the file is empty")

    def open(self) -> IO[str]:
        """Open the file. A byte that does not decode becomes an escape, so ids that differ stay different."""
        return io.TextIOWrapper(open_bytes(self._path), self.encoding, "backslashreplace")

    def texts(self) -> Iterator[str]:
        """Yield the lines that the limit may reach, many at a time."""
        with self.open() as file:
            left = self._limit and self._limit + _HEAD_LINES
            while text := _next_lines(file, left):
                yield text
                left = left and max(left - _BLOCK_LINES, 0)

    def blocks(self, skipped: int, parse: Callable[[str, int], Block]) -> Iterator[Block]:
        """Yield the rows below the first ``skipped`` lines. ``parse`` takes lines and the first's number."""
        with self.open() as file:
            for _ in range(skipped):
                file.readline()
            # No line past the limit is read, so that none is counted or found at fault.
            line, left = skipped + 1, self._limit
            while text := _next_lines(file, left):
                while True:
                    try:
                        block = parse(text, line)
                        break
                    except Unfinished:
                        if not (more := _rest_of_quote(file)):
                            raise
                        text += more
                line += line_count(text)
                if left is not None:
                    self.is_cut = len(block.lines) > left
                    block = block.first(left)
                    left -= len(block.lines)
                yield block
            self.is_cut = self.is_cut or any(re.search(r"\w", rest) for rest in file)


def line_count(text: str) -> int:
    """Return the number of line ends, several times as fast as ``str.count``."""
    return int(np.count_nonzero(np.frombuffer(text.encode(), np.uint8) == ord("\n")))


def _next_lines(file: IO[str], most: int | None) -> str:
    if most is None:
        text = file.read(_BLOCK_CHARACTERS) + file.readline()
    else:
        text = "".join(itertools.islice(file, min(most, _BLOCK_LINES)))
    text = text.replace("\ufeff", "")  # files that were joined keep their byte order marks
    return text + "\n" if text and not text.endswith("\n") else text


def _rest_of_quote(file: IO[str]) -> str:
    """Read through the line that closes a quoted field. Return nothing if none does."""
    lines, size = [], 0
    while size < _LONGEST_ROW and (line := _next_lines(file, 1)):
        lines.append(line)
        size += len(line)
        if line.count('"') % 2:
            return "".join(lines)
    return ""
