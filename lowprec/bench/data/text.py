"""Delimited text as people save it, in blocks of rows that know their line numbers."""

import codecs
import csv
import gzip
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from lowprec.bench.data.events import DataError

CUT = "cut"  # in a tally: the number of rows read, if more follow them

_SEPARATORS = ("\t", "::", ";", ",", "|")
_STAND_IN = "\x1f"  # for a separator of several characters
_HEAD_BYTES = 1 << 18
_HEAD_LINES = 200
_BLOCK_CHARACTERS = 1 << 21
_BLOCK_LINES = 1 << 14
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class Row(NamedTuple):
    """A row near the top of the file."""

    line: int
    last_line: int
    fields: list[str]


class Block(NamedTuple):
    """Rows, as columns of text."""

    columns: list[Any]
    lines: NDArray[np.int64]


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file, through gzip if it is gzipped, whatever its name."""
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_gzipped else path.open("rb")  # type: ignore[return-value]


def open_text(path: Path) -> io.TextIOWrapper:
    """Open a file in its own encoding."""
    with open_bytes(path) as file:
        encoding = _encoding(file.read(_HEAD_BYTES))
    # A byte that does not decode becomes an escape, so ids that differ stay different.
    return io.TextIOWrapper(open_bytes(path), encoding, "backslashreplace")


def first_lines(path: Path) -> tuple[list[str], str]:
    """Return the lines by which a text file's format is told, and its encoding."""
    with open_text(path) as file:
        lines = [line for _ in range(_HEAD_LINES) if (line := file.readline(_HEAD_BYTES))]
    if any("\0" in line for line in lines):
        raise DataError("this is not text or Parquet; unpack it, or save it as CSV")
    if not any(line.strip() for line in lines):
        raise DataError("the file is empty")
    return lines, file.encoding


class TextFile:
    """Finds the separator from the first ``lines``. ``head`` holds those that are not blank, as rows."""

    def __init__(self, path: Path, lines: list[str], separator: str | None, limit: int | None) -> None:
        self._path, self._limit = path, limit
        self.tally: Counter[str] = Counter()  # of the rows that were skipped or mended
        declared = re.fullmatch(r'"?sep=(.)"?\n', lines[0], re.IGNORECASE)
        self.separator = separator or (declared[1] if declared else _separator(lines))
        self.head = _rows(lines, self.separator)

    def blocks(self, skipped: int, width: int, header: list[str] | None, pad: bool) -> Iterator[Block]:
        """Yield the rows after the first ``skipped`` lines. With ``pad``, short rows end in empty fields."""
        with open_text(self._path) as file:
            for _ in range(skipped):
                file.readline()
            line, rows = skipped + 1, 0
            while text := self._next_lines(file, rows):
                text = _single(text.removesuffix("\n"), self.separator)
                if pad and '"' not in text:
                    text = "\n".join(self._padded(each, width) for each in text.split("\n"))
                block = self._plain(text, line, width)
                if block is None:
                    block, line = self._irregular(text, file, line, width, pad)
                else:
                    line += len(block.lines)
                block = self._without_filler(block, header)
                rows += len(block.lines)
                yield block
            if any(rest.replace(self.separator, "").strip() for rest in file):
                self.tally[CUT] = rows

    def _next_lines(self, file: IO[str], rows: int) -> str:
        """Read no line past the limit, so that none is counted or found at fault."""
        if self._limit is None:
            return file.read(_BLOCK_CHARACTERS) + file.readline()
        return "".join(itertools.islice(file, min(self._limit - rows, _BLOCK_LINES)))

    def _padded(self, line: str, width: int) -> str:
        delimiter = _delimiter(self.separator)
        lacking = width - 1 - line.count(delimiter)
        self.tally["short rows filled out with empty fields"] += lacking > 0 and bool(line.strip())
        return line + delimiter * lacking

    def _plain(self, text: str, line: int, width: int) -> Block | None:
        """Parse with Arrow, if each line is one row of the right width."""
        if '"' in text or self.separator == " ":
            return None
        names = [str(number) for number in range(width)]
        data = (text + "\n").encode()
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                pyarrow.csv.ParseOptions(delimiter=_delimiter(self.separator), ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except (pa.ArrowInvalid, ValueError):
            return None
        return Block([column.combine_chunks() for column in table.columns], np.arange(len(table)) + line)

    def _irregular(self, text: str, rest: IO[str], first: int, width: int, pad: bool) -> tuple[Block, int]:
        """Parse row by row. Arrow would let an unclosed quote swallow rows, and does not count lines."""
        own = [line + "\n" for line in text.split("\n")]
        lines = itertools.chain(own, (_single(line, self.separator) for line in iter(rest.readline, "")))
        reader = csv.reader(lines, delimiter=_delimiter(self.separator), skipinitialspace=True, strict=True)
        rows, numbers = [], []
        while reader.line_num < len(own):
            line = first + reader.line_num
            try:
                fields = next(reader)
            except csv.Error as error:
                raise DataError(f"line {line}: a quoted field is not closed properly ({error})") from None
            if first + reader.line_num > line + 1:
                self.tally["rows with a quoted field that runs over several lines"] += 1
            if len(fields) != width:
                filled = len(trimmed(fields))
                if filled > width or (filled and len(fields) < width and not pad):
                    raise DataError(
                        f"line {line} has {len(fields)} fields where {width} are expected: "
                        f"{shown(self.separator.join(fields))}"
                    )
                fields = (fields + [""] * width)[:width]
            rows.append(fields)
            numbers.append(line)
        columns = [pa.array(column, pa.string()) for column in zip(*rows, strict=True)]
        return Block(columns, np.array(numbers)), first + reader.line_num

    def _without_filler(self, block: Block, header: list[str] | None) -> Block:
        columns = [pc.utf8_trim_whitespace(column) for column in block.columns]
        is_kept = np.ones(len(block.lines), bool)
        fillers = {"blank rows skipped": [""] * len(columns), "repeats of the header skipped": header}
        for what, fields in fillers.items():
            if fields is None:
                continue
            matches = is_kept.copy()
            for column, field in zip(columns, fields, strict=False):
                if matches.any():
                    matches &= pc.equal(column, field).to_numpy(zero_copy_only=False)
            self.tally[what] += int(matches.sum())
            is_kept &= ~matches
        if is_kept.all():
            return Block(columns, block.lines)
        return Block([column.filter(is_kept) for column in columns], block.lines[is_kept])


def trimmed(fields: list[str]) -> list[str]:
    """Return the fields up to the last that is not blank."""
    end = len(fields)
    while end and not fields[end - 1].strip():
        end -= 1
    return fields[:end]


def shown(text: str) -> str:
    """Quote text from a file, short and on one line."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: list[str]) -> str:
    """Quote the first few of many texts."""
    return ", ".join(map(shown, texts[:20])) + (f" and {len(texts) - 20:,} more" if len(texts) > 20 else "")


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    for half, encoding in ((head[1::2], "utf-16-le"), (head[::2], "utf-16-be")):
        if half and half.count(0) > 0.9 * len(half):
            return encoding
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _separator(lines: list[str]) -> str:
    """Of the separators that split most lines alike, take the one that gives most fields."""
    for candidates in (_SEPARATORS, (" ",)):
        found = {}
        for separator in candidates:
            widths = Counter(len(row.fields) for row in _rows(lines, separator) if len(row.fields) > 1)
            if widths:
                width, count = max(widths.items(), key=lambda pair: pair[::-1])
                # Rows of a tab-separated file may have lost their trailing tabs.
                found[separator] = width, widths.total() if separator == "\t" else count
        most = max((count for _, count in found.values()), default=0)
        if found and 4 * most >= sum(bool(line.strip()) for line in lines):
            steady = [separator for separator, (_, count) in found.items() if count >= 0.6 * most]
            return max(steady, key=lambda separator: found[separator][0])
    raise DataError("found no separator that splits the first lines into columns; name it with --separator")


def _rows(lines: list[str], separator: str) -> list[Row]:
    reader = csv.reader(
        (_single(line, separator) for line in lines), delimiter=_delimiter(separator), skipinitialspace=True
    )
    rows, line = [], 1
    try:
        for fields in reader:
            if trimmed(fields):
                rows.append(Row(line, reader.line_num, [field.strip() for field in fields]))
            line = reader.line_num + 1
    except csv.Error:
        pass  # if this is the true separator, the full read reports the line
    return rows


def _delimiter(separator: str) -> str:
    return separator if len(separator) == 1 else _STAND_IN


def _single(text: str, separator: str) -> str:
    return text if len(separator) == 1 else text.replace(separator, _STAND_IN)
