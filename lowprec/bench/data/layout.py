"""Which format a file is in, and so which column plays which part."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from lowprec.bench.data.events import DataError
from lowprec.bench.data.headerless import DATE, RATINGS, TAOBAO, fits_taobao, is_like_the_rest, ratings_misfit
from lowprec.bench.data.text import Row, listed, shown, trimmed

# The usual names of each part. A later group is tried only if the file has none of an earlier one.
_USERS = (("userid", "user"), ("reviewerid",), ("sessionid", "session"))
_ITEMS = (("itemid", "movieid", "videoid", "item", "movie"), ("asin",))
_LABELS = (("rating", "label", "isclick", "click", "clicked"), ("overall", "stars"))
_ACTIONS = ("behaviour", "behavior", "behaviourtype", "behaviortype", "event", "eventtype", "action")
_TIMES = (
    ("timestamp",),
    ("timems",),
    ("ratingtimestamp",),
    ("unixreviewtime",),
    ("datetime",),
    ("time", "date"),
)
_TYPE = re.compile(
    r"(?<=\S)\s*:\s*(token|float|double|u?int|integer|long|number|str|string|text|bool|boolean|category|"
    r"date|datetime|timestamp)\d*(_seq)?\s*$",
    re.IGNORECASE,
)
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
    positive: float | Sequence[str] | None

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
        key = "" if self.label is None else _key(self.names[self.label])
        return "rating" in key or key in _LABELS[1]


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
    known = {name for group in (*_USERS, *_ITEMS, *_LABELS) for name in group}
    known |= {_key(name) for name in wanted.named if not name.isdecimal()}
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
    has_values = any(_VALUE.fullmatch(field) or DATE.fullmatch(field) for field in first.fields)
    # A word such as "click" may be a label's name or its value, so it does not settle this.
    names_a_column = known.intersection(map(_key, first.fields)) - {"click", "clicked"}
    if names_a_column or not (has_values or is_like_the_rest(first, rows[1:])):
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
    misfit = ratings_misfit(rows, wanted.positive is not None) if filled == len(RATINGS) else None
    if not (wanted.ids and wanted.label and all(name.isdecimal() for name in wanted.named)):
        if filled == len(RATINGS) and misfit is None:
            return Start(RATINGS, False, first.line - 1, head[:titles])
        if filled == len(TAOBAO) and fits_taobao(rows):
            return Start(TAOBAO, False, first.line - 1, head[:titles])
    if not wanted.ids:
        why = f", and they are not user, item, rating and time, since {misfit}" if misfit else ""
        raise DataError(
            f"line {first.line} starts {filled} columns with no header{why}; {_HOW}, by number from 1"
        )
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

    def usual(groups: Sequence[Sequence[str]], flag: str, taken: Sequence[int | None] = ()) -> int | None:
        for group in groups:
            if places := [place for place, key in enumerate(keys) if key in group and place not in taken]:
                return only(places, f"choose with {flag}")
        return None

    is_criteo = {_key(name) for name in _CRITEO} <= set(keys)
    if wanted.ids or is_criteo:
        ids = [named(name) for name in wanted.ids or _CRITEO_IDS]
    else:
        ids = [place for each in (_USERS, _ITEMS) if (place := usual(each, "--ids")) is not None]
    if len(ids) < 2 and not wanted.ids:
        raise DataError(f"cannot tell the user and item columns among {listed(names)}; {_HOW}")
    for place in ids:
        if (typed := _TYPE.search(names[place])) and typed[2]:
            raise DataError(f"column {shown(names[place])} holds lists; each row must have one id there")
    dense = [named(name) for name in wanted.dense or (_CRITEO_DENSE if is_criteo and not wanted.ids else ())]
    time = None if wanted.time is None else named(wanted.time)
    groups = (_ACTIONS, *_LABELS) if names is TAOBAO or isinstance(wanted.positive, Sequence) else _LABELS
    label = usual(groups, "--label", [*ids, *dense, time]) if wanted.label is None else named(wanted.label)
    if time is None and not wanted.file_order:
        time = usual(_TIMES, "--time", [*ids, *dense])

    if is_criteo:
        kind = "Criteo"
    elif {"userid", "videoid", "isclick"} <= set(keys):
        kind = "KuaiRand"
    elif names is TAOBAO:
        kind = "Taobao's UserBehavior"
    elif {"reviewerid", "asin"} <= set(keys):
        kind = "Amazon reviews"
    elif names is RATINGS or {"userid", "movieid", "rating"} <= set(keys):
        kind = "MovieLens or MovieTweetings ratings"
    else:
        kind = "a table"
    layout = Layout(kind, names, ids, label, time, dense)
    for place, count in Counter(layout.used).items():
        if count > 1:
            raise DataError(f"column {shown(names[place])} is given two parts; name it once")
    return layout


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", _TYPE.sub("", name).casefold()) or name
