"""What a field from the top of a file looks like. The full read checks every one."""

import re
from collections.abc import Callable, Sequence

from lowprec.bench.data.dates import parsed

_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?")
_TRUTH = re.compile("true|false|yes|no", re.IGNORECASE)
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d")
_FRACTION = re.compile(r"[+-]?\d*[.,](?!\d{3}$)\d*[1-9]\d*")  # 1,234 may be whole
_MOST = 0.8  # the odd broken row is left for the full read, which names its line
_LOOKED_AT = 50

UNIX_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
UNIX_SECONDS = 6e8, 4e9  # 1989 to 2096, which is narrow enough to tell the units apart


def mostly(texts: Sequence[str], fits: Callable[[str], object]) -> bool:
    """Say whether some fields are filled, and most of those fit."""
    filled = [text for text in texts if text][:_LOOKED_AT]
    return bool(filled) and sum(bool(fits(text)) for text in filled) >= _MOST * len(filled)


def number(text: str) -> float:
    """Return a field's value, or NaN. A lone comma is taken for a decimal mark."""
    if re.fullmatch(r"\d{1,3}([\s.,'\u2019])\d{3}(\1\d{3})+", text):
        text = re.sub(r"\D", "", text)
    text = text.replace(",", ".").replace("\u2212", "-")
    return float(text) if _NUMBER.fullmatch(text) and text.count(".") < 2 else float("nan")


def is_number(text: str) -> bool:
    return _NUMBER.fullmatch(text) is not None


def is_value(text: str) -> bool:
    """Say whether a field is a number, a truth value or a time, and so no column's name."""
    return is_number(text) or bool(_TRUTH.fullmatch(text) or re.match(r"\d\d?:\d\d", text)) or is_date(text)


def is_fraction(text: str) -> bool:
    return _FRACTION.fullmatch(text) is not None


def is_id(text: str) -> bool:
    return not (is_fraction(text) or _TRUTH.fullmatch(text) or is_date(text))


def is_binary(text: str) -> bool:
    return bool(_TRUTH.fullmatch(text)) or number(text) in (-1, 0, 1)


def is_rating(text: str) -> bool:
    """Say whether a field is a rating of up to 10, in whole or half points."""
    return 0 <= number(text) <= 10 and number(text) % 0.5 == 0


def is_date(text: str) -> bool:
    """Say whether a field is a date that is written with marks or words."""
    return (
        bool(re.search(r"\d[-/.]\d\d?[-/.]\d|[a-zA-Z]{3}.*\d|^\d{8}[T ]\d", text))
        and parsed(text) is not None
    )


def is_day(text: str) -> bool:
    """Say whether a field is a date, even one such as 20240131."""
    return is_date(text) or _COMPACT_DATE.fullmatch(text) is not None


def is_time(text: str) -> bool:
    """Say whether a field is a date or a Unix time."""
    least, most = UNIX_SECONDS
    return any(least < number(text) / scale < most for scale in UNIX_UNITS.values()) or is_day(text)


def is_serial_day(text: str) -> bool:
    """Say whether a field is a date as a spreadsheet counts them, in days from 1900."""
    return 30_000 < number(text) < 70_000
