"""Names for the columns of a table with no header, from their values."""

import itertools
import re

from lowprec.bench.data import kinds
from lowprec.bench.data.delimited import Row
from lowprec.bench.data.events import DataError, shown
from lowprec.bench.data.roles import CRITEO, HOW, Wanted

RATINGS = ["user", "item", "rating", "timestamp"]
AMAZON = ["item", "user", "rating", "timestamp"]  # the ratings of 2018
TAOBAO = ["user", "item", "category", "behaviour", "timestamp"]

_LEAST_TIME = 1e7  # below Unix times and dates such as 20240101, and above most counts and prices


def columns_of(rows: list[Row], width: int) -> list[list[str]]:
    """Return the rows' fields, column by column."""
    return [[row.fields[place] if place < len(row.fields) else "" for row in rows] for place in range(width)]


def named_by_values(rows: list[Row], filled: int, wanted: Wanted, index: int, width: int = 0) -> list[str]:
    """Name the columns after a known layout, or else by number. The first ``index`` only count the rows."""
    names = [f"column {number + 1}" for number in range(max(filled, width))]
    columns = columns_of(rows, filled)[index:]
    misfit = _ratings_misfit(columns, wanted.positive is not None, index) if len(columns) == 4 else None
    known = None
    if not (wanted.ids and wanted.label and all(name.isdecimal() for name in wanted.named)):
        if len(columns) == len(RATINGS) and misfit is None:
            known = AMAZON if _is_amazons_item_first(columns) else RATINGS
        elif len(columns) == len(TAOBAO) and _is_taobao(columns):
            known = TAOBAO
    if known is None and not wanted.ids:
        known = _pairs(columns, names[index:])
        if known is None:
            why = f", and they are not user, item, rating and time, since {misfit}" if misfit else ""
            raise DataError(
                f"line {rows[0].line} starts {filled} columns with no header{why}; {HOW}, by number from 1; "
                "or pass --grouped if each line is a user and that user's items, as in LightGCN's files"
            )
    return names if known is None else [*names[:index], *known]


def is_criteo(rows: list[Row], width: int, wanted: Wanted) -> bool:
    """Say whether rows are those of Criteo's train.txt, which may have lost their trailing tabs."""
    first = rows[0].fields
    if not all(re.fullmatch("([0-9a-fA-F]{8})?", field) for field in first[14:]):
        return False
    if max(len(row.fields) for row in rows) > 20 and not wanted.ids:
        if len(first) > 13 and any(re.search("[a-f]", "".join(row.fields[13:14])) for row in rows):
            raise DataError("this looks like Criteo's test.txt, which has no labels; use train.txt")
        return max(len(row.filled) for row in rows) <= len(CRITEO)
    return width == len(CRITEO)


def _ratings_misfit(columns: list[list[str]], has_threshold: bool, index: int) -> str | None:
    """Return why four columns are not a user, an item, a rating and a time, or None if they may be."""
    *both, ratings, times = columns
    for number, ids in enumerate(both, index + 1):
        if kinds.mostly(ids, kinds.is_day):
            return f"column {number} holds dates, such as {shown(ids[0])}"
        if any(ids) and not kinds.mostly(ids, lambda text: not kinds.is_fraction(text)):
            return f"column {number} holds fractions, which are no ids"
    highest, words = 100 if has_threshold else 10, ("true", "false", "yes", "no", "t", "f", "y", "n")
    if not kinds.mostly(ratings, lambda text: -1 <= kinds.number(text) <= highest or text.lower() in words):
        return f"column {index + 3}, which starts with {shown(ratings[0])}, holds no ratings"
    steps = [kinds.number(text) for text in times if text]
    is_counter = all(a <= b for a, b in itertools.pairwise(steps)) and 2 * len(set(steps)) > len(steps)
    if not is_counter and not kinds.mostly(times, _may_be_time):
        return f"column {index + 4}, which starts with {shown(times[0])}, is no timestamp"
    return None


def _is_amazons_item_first(columns: list[list[str]]) -> bool:
    forms = r"B[0-9A-Z]{9}|\d{9}[\dX]", "A[0-9A-Z]{9,}"  # a product's number, and a reviewer's
    return all(
        kinds.mostly(own, re.compile(form).fullmatch) for own, form in zip(columns, forms, strict=False)
    )


def _is_taobao(columns: list[list[str]]) -> bool:
    is_known = kinds.mostly(columns[3], lambda text: text.lower() in ("pv", "cart", "fav", "buy"))
    return is_known and kinds.mostly(columns[4], _may_be_time)


def _pairs(columns: list[list[str]], names: list[str]) -> list[str] | None:
    """Name a user and an item, if all else is a time, or fractions that cannot be ratings."""
    names, ids, times = names[: len(columns)], [], []
    for place, values in enumerate(columns):
        if kinds.mostly(values, kinds.is_time if place > 1 else kinds.is_day):
            times.append(place)
        elif any(re.search(r"\d[ \t,;|]\d", text) and not kinds.is_fraction(text) for text in values):
            return None  # lists of ids
        elif kinds.mostly(values, kinds.is_id) and not any(map(kinds.is_fraction, values)):
            ids.append(place)
        elif kinds.mostly(values, lambda text: kinds.is_binary(text) or 0 <= kinds.number(text) <= 10):
            return None
    if len(ids) != 2 or len(times) > 1:
        return None
    for place, name in zip([*ids, *times], ("user", "item", "timestamp"), strict=False):
        names[place] = name
    return names


def _may_be_time(text: str) -> bool:
    return kinds.number(text) >= _LEAST_TIME or kinds.is_date(text)
