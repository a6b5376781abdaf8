"""Where a table's rows begin, and what its columns are called."""

import re
from collections import Counter
from typing import NamedTuple

from lowprec.bench.data import kinds
from lowprec.bench.data.delimited import Row
from lowprec.bench.data.events import DataError
from lowprec.bench.data.headerless import columns_of, is_criteo, named_by_values
from lowprec.bench.data.roles import CRITEO, Wanted, is_name, key


class Start(NamedTuple):
    """The top of a table."""

    names: list[str]
    header: Row | None
    titles: list[Row]
    rows: list[Row]  # the first of them

    @property
    def skipped_lines(self) -> int:
        return self.header.last_line if self.header else self.rows[0].line - 1

    @property
    def width(self) -> int:
        """The number of fields in a row, which may end in empty ones that have no name."""
        counts = Counter(len(row.fields) for row in self.rows if len(row.filled) <= len(self.names))
        return max([len(self.names), *(count for count, _ in counts.most_common(1))])


def find_start(head: list[Row], wanted: Wanted, has_header: bool | None) -> Start:
    """Find the header, or name the columns of a table that has none."""
    start = _start_of(head, wanted, has_header)
    if start.names[0] == "#" and start.header and all(len(r.filled) < len(start.names) for r in start.rows):
        names = start.names[1:]  # NumPy writes its header as a comment
        start = start._replace(names=names, header=start.header._replace(fields=names))
    if start.header and start.rows and all(re.fullmatch("-[-+]+", field) for field in start.rows[0].filled):
        underlined = start.header._replace(last_line=start.rows[0].last_line)  # as databases print it
        return start._replace(header=underlined, rows=start.rows[1:])
    return start


def _start_of(head: list[Row], wanted: Wanted, has_header: bool | None) -> Start:
    width = max(Counter(len(row.fields) for row in head).items(), key=lambda pair: pair[::-1])[0]
    filled = max(len(row.filled) for row in head if len(row.fields) == width)
    named = {key(name) for name in wanted.named if not name.isdecimal()}

    def names_in(row: Row) -> list[str]:
        return [field for field in row.fields if key(field) in named or is_name(field)]

    for place, row in enumerate(head if has_header is not False else ()):
        if len(names := names_in(row)) >= 2 and not (place and _has_values(row, names)):
            for title in head[:place]:
                if len(title.filled) >= filled and _has_values(title):
                    raise DataError(
                        f"line {title.line} looks like a row, but the header is on line {row.line}"
                    )
            return Start(row.filled, row, head[:place], head[place + 1 :])

    # A title has few fields and no numbers. Any other line is the header or a row, and is never skipped.
    count = 0
    while count < len(head) - 1 and len(head[count].filled) <= filled // 2:
        if kinds.is_value(head[count].fields[0]):
            break
        count += 1
    titles, (first, *rest) = head[:count], head[count:]
    index = int(not first.fields[0])  # pandas leaves its index unnamed, and numbers other columns from 0
    if has_header is not False and first.filled[index:] == list(map(str, range(max(filled - index, 2)))):
        if has_header or index or _is_pandas_header(first, rest):
            return Start(named_by_values(rest or [first], filled, wanted, index), first, titles, rest)
    elif has_header is None:
        # A word such as "click" may be a label's name or its value, so it does not settle this.
        has_name = bool(set(map(key, names_in(first))) - {"click", "clicked"})
        has_header = has_name or not (_has_values(first) or _is_like_the_rest(first, rest))
    if has_header:
        return Start(first.filled, first, titles, rest)
    rows = [first, *rest]
    names = CRITEO if is_criteo(rows, width, wanted) else named_by_values(rows, filled, wanted, 0, width)
    return Start(names, None, titles, rows)


def _has_values(row: Row, names: list[str] | None = None) -> bool:
    return any(kinds.is_value(field) for field in row.fields if field not in (names or ()))


def _is_pandas_header(first: Row, rest: list[Row]) -> bool:
    """Say whether a line such as ``0,1,2`` is a header. Raise if the rows below do not settle it."""
    columns = columns_of(rest, len(first.filled))
    if any(
        kinds.mostly(own, lambda text: not kinds.is_number(text) or kinds.is_time(text)) for own in columns
    ):
        return True
    if len(columns) == 2 and columns[0][:1] in (["0"], ["1"]):  # pairs in the order of their users
        return False
    raise DataError(
        f"line {first.line} numbers the columns from 0, as pandas does, and could be a header or a row; "
        "pass --header or --no-header"
    )


def _is_like_the_rest(first: Row, rest: list[Row]) -> bool:
    """Say whether a line of words is a row: one of them comes again below it, or differs only in digits."""
    rest = [row for row in rest if row.fields != first.fields]  # a header may be repeated
    for field, below in zip(first.fields, columns_of(rest, len(first.fields)), strict=True):
        shapes = [re.sub(r"\d+", "0", text) for text in below]
        if field and (field in below or kinds.mostly(shapes, re.sub(r"\d+", "0", field).__eq__)):
            return True
    return False
