"""Which format a file is in, and so which column plays which part."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.bench.data.events import DataError
from lowprec.bench.data.text import Row, shown, trimmed

_USERS = ("userid", "user")
_ITEMS = ("itemid", "movieid", "videoid", "item", "movie")
_LABELS = ("rating", "label", "isclick", "click", "clicked")
_TIMES = (("timestamp",), ("timems",), ("ratingtimestamp",), ("datetime",), ("time", "date"))  # finest first
_RATINGS = ["user", "item", "rating", "timestamp"]
_CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
_CRITEO_IDS = [f"C{number}" for number in range(1, 27)]
_CRITEO = ["label", *_CRITEO_DENSE, *_CRITEO_IDS]
_VALUE = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?|true|false|yes|no", re.IGNORECASE)
_HOW = "name them with --ids, and --label and --time if there are such"


class Wanted(NamedTuple):
    """The columns that the user named, by name or by number from 1."""

    ids: Sequence[str]
    label: str | None
    time: str | None
    dense: Sequence[str]
    file_order: bool

    @property
    def named(self) -> list[str]:
        return [name for name in (*self.ids, self.label, self.time, *self.dense) if name is not None]


class Layout(NamedTuple):
    """The columns to read, by their places in ``names``."""

    format: str
    names: list[str]
    ids: list[int]
    label: int | None
    time: int | None
    dense: list[int]

    @property
    def used(self) -> list[int]:
        return [place for place in (*self.ids, self.label, self.time, *self.dense) if place is not None]

    @property
    def has_ratings(self) -> bool:
        return self.label is not None and "rating" in _key(self.names[self.label])


class Start(NamedTuple):
    """Where the rows of a text file begin."""

    names: list[str]
    has_header: bool
    skipped_lines: int
    titles: list[Row]
    may_be_short: bool = False


def find_start(head: list[Row], wanted: Wanted) -> Start:
    """Find the header, or the first row of a format that has none."""
    if not head:
        raise DataError("the file has no rows")
    width = max(Counter(len(row.fields) for row in head).items(), key=lambda pair: pair[::-1])[0]
    filled = max(len(trimmed(row.fields)) for row in head if len(row.fields) == width)
    known = {*_USERS, *_ITEMS, *_LABELS, *(_key(name) for name in wanted.named if not name.isdecimal())}
    for place, row in enumerate(head):
        unknown = [field for field in row.fields if _key(field) not in known]
        if len(row.fields) - len(unknown) >= 2 and (place == 0 or not any(map(_VALUE.fullmatch, unknown))):
            for title in head[:place]:
                if len(trimmed(title.fields)) >= filled and any(map(_VALUE.fullmatch, title.fields)):
                    raise DataError(
                        f"line {title.line} looks like a row, but the header is on line {row.line}"
                    )
            return Start(trimmed(row.fields), True, row.last_line, head[:place])

    # A title has few fields and no numbers. Any other line is the header or a row, and is never skipped.
    titles = 0
    while titles < len(head) - 1 and len(trimmed(head[titles].fields)) <= filled // 2:
        if _VALUE.fullmatch(head[titles].fields[0]):
            break
        titles += 1
    first, rows = head[titles], head[titles:]
    names_a_column = known.intersection(map(_key, first.fields))
    if names_a_column or not any(_VALUE.fullmatch(field) for field in first.fields):
        return Start(trimmed(first.fields), True, first.last_line, head[:titles])
    if filled > 2 and trimmed(first.fields) == [str(number) for number in range(filled)]:
        raise DataError(
            f"line {first.line} numbers the columns from 0, as pandas does, and could be a header or a row; "
            "remove it or name the columns"
        )
    widest = max(len(row.fields) for row in rows)
    is_hex = all(re.fullmatch("([0-9a-fA-F]{8})?", field) for field in first.fields[14:])
    if widest > 20 and is_hex and not wanted.ids:
        if len(first.fields) > 13 and sum(
            bool(re.search("[a-f]", "".join(row.fields[13:14]))) for row in rows
        ):
            raise DataError("this looks like Criteo's test.txt, which has no labels; use train.txt")
        if max(len(trimmed(row.fields)) for row in rows) <= len(_CRITEO):
            return Start(_CRITEO, False, first.line - 1, head[:titles], may_be_short=True)
    if width == len(_CRITEO) and is_hex:
        return Start(_CRITEO, False, first.line - 1, head[:titles], may_be_short=True)
    is_named = wanted.ids and wanted.label and all(name.isdecimal() for name in wanted.named)
    if filled == len(_RATINGS) and not is_named:
        if len(rows) > 2 and {field.strip() for row in rows for field in row.fields[3:4]} == {"0", "1"}:
            raise DataError(f"column 4 holds only 0 and 1, so it is no timestamp; {_HOW}, by number from 1")
        return Start(_RATINGS, False, first.line - 1, head[:titles])
    if not wanted.ids:
        raise DataError(f"line {first.line} starts {filled} columns with no header; {_HOW}, by number from 1")
    return Start([f"column {number + 1}" for number in range(width)], False, first.line - 1, head[:titles])


def assign(names: list[str], wanted: Wanted) -> Layout:
    """Give columns their parts: as the user says, and otherwise by their usual names."""
    keys = [_key(name) for name in names]

    def named(name: str) -> int:
        places = [place for place, own in enumerate(names) if own == name]
        places = places or [place for place, key in enumerate(keys) if key == _key(name)]
        if not places and name.isdecimal() and 1 <= int(name) <= len(names):
            return int(name) - 1
        if not places:
            raise DataError(f"there is no column {shown(name)}; the columns are {listed(names)}")
        return only(places, "pick one by its number")

    def only(places: list[int], remedy: str) -> int:
        if len(places) > 1:
            both = " and ".join(f"{place + 1} ({shown(names[place])})" for place in places[:2])
            raise DataError(f"columns {both} could play the same part; {remedy}")
        return places[0]

    def usual(options: Sequence[str], flag: str) -> int | None:
        places = [place for place, key in enumerate(keys) if key in options]
        return only(places, f"choose with {flag}") if places else None

    is_criteo = {_key(name) for name in _CRITEO} <= set(keys)
    if wanted.ids or is_criteo:
        ids = [named(name) for name in wanted.ids or _CRITEO_IDS]
    else:
        ids = [place for each in (_USERS, _ITEMS) if (place := usual(each, "--ids")) is not None]
    label = usual(_LABELS, "--label") if wanted.label is None else named(wanted.label)
    if len(ids) < 2 and not wanted.ids:
        raise DataError(f"cannot tell the user and item columns among {listed(names)}; {_HOW}")
    dense = [named(name) for name in wanted.dense or (_CRITEO_DENSE if is_criteo and not wanted.ids else ())]
    time = None if wanted.time is None else named(wanted.time)
    if time is None and not wanted.file_order:
        found = (usual(options, "--time") for options in _TIMES)
        time = next((place for place in found if place not in (None, *ids, *dense)), None)

    if is_criteo:
        kind = "Criteo"
    elif {"userid", "videoid", "isclick"} <= set(keys):
        kind = "KuaiRand"
    elif names is _RATINGS or {"userid", "movieid", "rating"} <= set(keys):
        kind = "MovieLens or MovieTweetings ratings"
    else:
        kind = "a table"
    layout = Layout(kind, names, ids, label, time, dense)
    for place, count in Counter(layout.used).items():
        if count > 1:
            raise DataError(f"column {shown(names[place])} is given two parts; name it once")
    return layout


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name


def listed(names: list[str]) -> str:
    """Quote the first few names."""
    return ", ".join(map(shown, names[:20])) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
