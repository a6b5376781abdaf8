"""Whether the values of a file with no header fit a known layout."""

import itertools
import re
from collections.abc import Callable

from lowprec.bench.data.text import Row, shown

RATINGS = ["user", "item", "rating", "timestamp"]
TAOBAO = ["user", "item", "category", "behaviour", "timestamp"]

_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE = re.compile(
    rf"(\d{{4}}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){{1,2}}|(\w+, )?\d\d?[- ]{_MONTH}[- ]\d+"
    rf"|{_MONTH} \d\d?,? \d{{4}}|\d\d?:\d\d(:\d\d)?|\d{{8}}(?=[T ]\d))([T ,].*)?",
    re.IGNORECASE,
)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")
_FRACTION = re.compile(r"[+-]?\d*[.,](?!\d{3}$)\d*[1-9]\d*")  # 1,234 may be whole
_LEAST_TIME = 1e7  # below Unix times and dates such as 20240101, and above most counts and prices
_MOST = 0.8  # the odd broken row is left for the full read, which names its line


def ratings_misfit(rows: list[Row], has_threshold: bool) -> str | None:
    """Return why four columns are not a user, an item, a rating and a time, or None if they may be."""
    users, items, ratings, times = (_column(rows, place) for place in range(4))
    for number, ids in enumerate((users, items), 1):
        if ids and _mostly(ids, lambda text: DATE.fullmatch(text) or _COMPACT_DATE.fullmatch(text)):
            return f"column {number} holds dates, such as {shown(ids[0])}"
        if not _mostly(ids, lambda text: not _FRACTION.fullmatch(text)):
            return f"column {number} holds fractions, which are no ids"
    highest, words = 100 if has_threshold else 10, ("true", "false", "yes", "no", "t", "f", "y", "n")
    if not _mostly(ratings, lambda text: -1 <= _number(text) <= highest or text.lower() in words):
        return f"column 3, which starts with {shown(ratings[0])}, holds no ratings"
    steps = [_number(text) for text in times]
    is_counter = all(a <= b for a, b in itertools.pairwise(steps)) and 2 * len(set(steps)) > len(steps)
    if not is_counter and not _mostly(times, _is_time):
        return f"column 4, which starts with {shown(times[0])}, is no timestamp"
    return None


def fits_taobao(rows: list[Row]) -> bool:
    """Say whether five columns are those of Taobao's UserBehavior."""
    behaviours = _column(rows, 3)
    is_known = bool(behaviours) and _mostly(behaviours, lambda text: text in ("pv", "cart", "fav", "buy"))
    return is_known and _mostly(_column(rows, 4), _is_time)


def is_like_the_rest(first: Row, rest: list[Row]) -> bool:
    """Say whether a line of words is a row: one of them comes again below it, or differs only in digits."""
    rest = [row for row in rest if row.fields != first.fields]  # a header may be repeated
    for place, field in enumerate(first.fields):
        below = _column(rest, place)
        shapes = [re.sub(r"\d+", "0", text) for text in (field, *below)]
        if field in below or shapes[1:].count(shapes[0]) > _MOST * len(below):
            return True
    return False


def _column(rows: list[Row], place: int) -> list[str]:
    return [row.fields[place] for row in rows if place < len(row.fields) and row.fields[place]]


def _mostly(texts: list[str], fits: Callable[[str], object]) -> bool:
    return sum(bool(fits(text)) for text in texts) >= _MOST * len(texts)


def _is_time(text: str) -> bool:
    whole = re.sub(r"[\s.,'\u2019](?=\d{3}(\D|$))", "", text)  # without thousands marks
    return DATE.fullmatch(text) is not None or _number(text) >= _LEAST_TIME or _number(whole) >= _LEAST_TIME


def _number(text: str) -> float:
    try:
        return float(text.replace(",", ".").replace("\u2212", "-"))
    except ValueError:
        return float("nan")
