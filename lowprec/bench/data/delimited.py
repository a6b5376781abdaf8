"""From text to columns: DuckDB finds the separator, and Arrow splits the lines."""

import contextlib
import csv
import functools
import io
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lowprec.bench.data.columns import Block
from lowprec.bench.data.events import DataError, shown
from lowprec.bench.data.text import BLANK, TextFile, Unfinished, line_count

# The field's own separators: MovieLens's and LightGCN's, which DuckDB does not know, and the tab of a log
# whose lists or titles have more commas than it has columns.
_OWN_SEPARATORS = {"::": r"[^\t,;|]*::[^\t,;|]*(::.*)?", " ": r"[^\t,;|]+ [^\t,;|]+", "\t": r"[^\t,;|]+\t.*"}
_SNIFF = """
    SELECT Delimiter
    FROM sniff_csv(?, all_varchar = true, comment = '', ignore_errors = true, null_padding = true)
"""
_STAND_IN = "\x1f"  # for a separator of several bytes


class Row(NamedTuple):
    """A row near the top of the file."""

    line: int
    last_line: int
    fields: list[str]

    @property
    def filled(self) -> list[str]:
        """The fields up to the last that is not empty."""
        return self.fields[: max((place + 1 for place, field in enumerate(self.fields) if field), default=0)]


class Shape(NamedTuple):
    """What a table's rows should be like."""

    width: int
    header: Sequence[str]  # empty if there is none
    may_be_short: bool  # they may have lost the empty fields at their ends


class Delimited:
    """A text file of fields. ``head`` holds its first rows that are not blank."""

    def __init__(self, file: TextFile, separator: str | None) -> None:
        self.file, self.separator = file, separator or _separator(file.head)
        self.delimiter = self.separator if len(self.separator.encode()) == 1 else _STAND_IN
        self._is_quoted = self.separator in (",", ";") or not self._has_plain_quotes()
        reader = csv.reader(
            map(self.tidy, file.head), delimiter=self.delimiter, quotechar='"' if self._is_quoted else None
        )
        self.head: list[Row] = []
        line = 1
        with contextlib.suppress(csv.Error):  # the full read names the line
            for fields in reader:
                if (row := Row(line, reader.line_num, [field.strip() for field in fields])).filled:
                    self.head.append(row)
                line = reader.line_num + 1
        if not self.head:
            raise DataError("the file has no rows")

    def tidy(self, text: str) -> str:
        """Return lines with one ``delimiter`` between fields, and no spaces before an opening quote."""
        if self.delimiter != self.separator:
            text = text.replace(self.separator, self.delimiter)
        if self.delimiter == " ":
            while "  " in text:
                text = text.replace("  ", " ")
            return text.replace("\n ", "\n").replace(" \n", "\n").removeprefix(" ")
        if '"' in text and ' "' in text:
            return re.sub(rf'(?m)(^|{re.escape(self.delimiter)}) +"', r'\1"', text)
        return text

    def blocks(self, places: Sequence[int], skipped: int, shape: Shape) -> Iterator[Block]:
        """Yield the columns at ``places`` of the rows below the first ``skipped`` lines."""

        def parse(text: str, line: int) -> Block:
            columns, lines = self._rows(self.tidy(text), line, shape)
            is_kept = ~self._is_filler(columns, shape.header)
            if is_kept.all():
                return Block([columns[place] for place in places], lines)
            return Block([columns[place].filter(is_kept) for place in places], lines[is_kept])

        return self.file.blocks(skipped, parse)

    def _has_plain_quotes(self) -> bool:
        """Say whether quote marks are only characters: they hide no separator or line end, and one is odd."""
        usual = Counter(self.tidy(line).count(self.delimiter) for line in self.file.head).most_common(1)[0][0]
        mark, is_plain = re.escape(self.delimiter), False
        unpaired = re.compile(rf'(?m)(?:^|{mark})"(?!(?:[^"\n]|"")*+" *(?:{mark}|$))')
        for text in self.file.texts():
            if '"' in text:
                text = self.tidy(text)
                if any(line.count(self.delimiter) != usual for line in text.split("\n") if '"' in line):
                    return False
                is_plain = is_plain or unpaired.search(text) is not None
        return is_plain

    def _rows(self, text: str, first: int, shape: Shape) -> Block:
        """Return all the rows of some lines, with those that lack or add only empty fields mended."""
        width, has_quotes = shape.width, self._is_quoted and '"' in text
        # An empty row is added, which comes out as one only if no quote is left open.
        columns, misfits = self._split(text + self.delimiter * (width - 1) + "\n", width, has_quotes)
        fits = np.ones(len(columns[0]) + len(misfits), bool)
        fits[[row.number - 1 for row in misfits]] = False
        lines = np.arange(first, first + len(fits))
        if has_quotes and len(fits) != line_count(text) + 1:
            lines = self._starts(text, first)
        mended = [self._mended(row, lines[row.number - 1], shape) for row in misfits]
        if mended:
            order = np.argsort(~fits, kind="stable").argsort()
            more, _ = self._split("".join(mended), width, has_quotes)
            columns = [pa.concat_arrays(pair).take(order) for pair in zip(columns, more, strict=True)]
        return Block(columns, lines).first(len(fits) - 1)

    def _split(self, text: str, width: int, has_quotes: bool) -> tuple[list[Any], list[Any]]:
        """Return the columns of the rows that have ``width`` fields, and the other rows."""
        names, data, misfits = [str(number) for number in range(width)], text.encode(), []

        def set_aside(row: Any) -> str:
            misfits.append(row)
            return "skip"

        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self.delimiter,
                quote_char=has_quotes and '"',
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
        return [
            column.chunk(0) if column.num_chunks else column.combine_chunks() for column in table.columns
        ], misfits

    def _starts(self, text: str, first: int) -> Any:
        """Return the line on which each row starts, and the next. Raise if a quote has swallowed rows."""
        lines = io.StringIO(text)
        reader, starts = csv.reader(lines, delimiter=self.delimiter, strict=True), [first]
        try:
            for _ in reader:  # Arrow counts no lines, and lets any quote close another
                starts.append(first + reader.line_num)
        except csv.Error as error:
            kind = DataError if lines.read(1) else Unfinished
            raise kind(f"line {starts[-1]}: a quoted field is not closed properly ({error})") from None
        spanning, each = np.flatnonzero(np.diff(starts) > 1), text.split("\n")
        for row in spanning:
            self._check_hides_no_row(each[starts[row] - first : starts[row + 1] - first], starts[row])
        self.file.tally["rows with a quoted field that runs over several lines"] += len(spanning)
        return np.array(starts)

    def _check_hides_no_row(self, lines: list[str], first: int) -> None:
        """Raise if the ``lines`` of one row begin alike and have its fields, as rows of their own would."""
        beginnings = {re.sub(r"\d+", "0", line.partition(self.delimiter)[0]) for line in lines}
        least = lines[0].partition('"')[0].count(self.delimiter)
        if len(beginnings) == 1 and least and all(line.count(self.delimiter) >= least for line in lines):
            raise DataError(
                f"line {first}: a quote mark opens a field that takes in the lines up to "
                f"{first + len(lines) - 1}, which look like rows; if it is a plain character, remove it"
            )

    def _mended(self, row: Any, line: int, shape: Shape) -> str:
        width, text = shape.width, row.text.rstrip(self.delimiter + " \t\u00a0")
        filled = row.actual_columns - row.text.count(self.delimiter, len(text))
        is_short = bool(text) and row.actual_columns < width
        if filled > width or (is_short and not shape.may_be_short):
            remedy = "" if shape.header else "; if each line is a user and that user's items, pass --grouped"
            raise DataError(
                f"line {line} has {row.actual_columns} fields where {width} are expected, split at "
                f"{self.separator!r}: {shown(row.text.replace(self.delimiter, self.separator))}{remedy}"
            )
        self.file.tally["short rows filled out with empty fields"] += is_short
        return text + self.delimiter * (width - filled) + "\n"

    def _is_filler(self, columns: list[Any], header: Sequence[str]) -> Any:
        """Return which rows are blank or repeat the header, and count them."""
        is_filler = np.zeros(len(columns[0]), bool)
        if pc.all(pc.ascii_is_decimal(columns[0])).as_py() and not "".join(header[:1]).isdecimal():
            return is_filler
        folded = functools.cache(lambda place: pc.utf8_lower(pc.utf8_trim_whitespace(columns[place])))
        names = [name.lower() for name in header]

        def rows_where(count: int, test: Callable[[Any, int], Any]) -> Any:
            matches = np.full(len(is_filler), count > 0)
            for place in range(count):
                if matches.any():
                    matches &= np.asarray(test(folded(place), place))
            return matches

        kinds = {
            BLANK: rows_where(len(columns), lambda own, _: pc.equal(own, "")),
            "repeats of the header skipped": rows_where(len(names), lambda own, at: pc.equal(own, names[at])),
        }
        if (is_repeat := kinds["repeats of the header skipped"]).any():
            is_dashes = rows_where(len(names), lambda own, _: pc.match_substring_regex(own, "^-{2,}$"))
            kinds["lines under those"] = is_dashes & np.roll(is_repeat, 1)
        for what, matches in kinds.items():
            self.file.tally[what] += int(matches.sum())
            is_filler |= matches
        words = [] if any(map(str.isdecimal, names)) else names
        if (rows_where(len(words), lambda own, _: pc.is_in(own, pa.array(words))) & ~is_filler).any():
            raise DataError(
                "the header comes again with its columns in another order; give all rows one order"
            )
        return is_filler


def _separator(head: list[str]) -> str:
    lines = [line.strip("\n ") for line in head if line.strip()]
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # as Excel reads it
        return declared[1]
    for separator, pattern in _OWN_SEPARATORS.items():
        if 2 * sum(re.fullmatch(pattern, line) is not None for line in lines) > len(lines):
            return separator
    with tempfile.TemporaryDirectory(prefix="lowprec-") as folder, duckdb.connect() as connection:
        (sample := Path(folder, "head.csv")).write_text("\n".join(lines), "utf-8")
        try:
            return connection.execute(_SNIFF, [str(sample)]).fetchall()[0][0]
        except duckdb.Error:
            raise DataError("cannot tell what divides the fields; name it with --separator") from None
