"""Numbers with either decimal mark."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column
from lowprec.bench.data.ids import ABSENT

PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SPACES = "[ '\u2019\u00a0\u202f]"
_WORDS = {"(?i)^(true|yes|t|y)$": "1", "(?i)^(false|no|f|n)$": "0"}


def numbers(column: Column, decimal: str | None, words: bool = False) -> NDArray[np.float64]:
    """Read a column of numbers, with NaN where a field is empty. With ``words``, "true" is 1."""
    values = np.empty(column.size)
    is_plain = decimal != "," and column.find(PLAIN, matching=False) is None
    if decimal is None and (is_plain or column.find(",") is None):
        _check_points(column)
    mark = "." if is_plain else decimal or _decimal_mark(column)
    for start, texts in column:
        is_absent = pc.equal(texts, "") if is_plain else pc.match_substring_regex(texts, ABSENT)
        if not is_plain:
            texts = _plain(texts, mark, words)
            is_read = pc.or_(is_absent, pc.match_substring_regex(texts, PLAIN))
            if (row := pc.index(is_read, False).as_py()) >= 0:
                column.fail(start + row, "is not a number" + " with a decimal comma" * (mark == ","))
        parsed = pc.if_else(is_absent, None, texts).cast(pa.float64())
        values[start : start + len(texts)] = parsed.to_numpy(zero_copy_only=False)
    if (is_huge := np.abs(values) > np.finfo(np.float32).max).any():
        column.fail(int(is_huge.argmax()), "is too large")
    return values


def _check_points(column: Column) -> None:
    """Raise if a column such as 87, 1.204, 950 may hold whole numbers with thousands points."""
    small, grouped = r"^[+-]?\d{1,3}$", r"^[+-]?[1-9]\d{0,2}\.\d{3}$"
    if column.find(f"{small}|{grouped}|{ABSENT}", matching=False) is None:
        row = column.find(grouped)
        if row is not None and column.find(small) is not None:
            column.fail(
                row, "may have a decimal point or a thousands point; give the decimal mark with --decimal"
            )


def _decimal_mark(column: Column) -> str:
    """Let the column's own values settle whether 1,234 is about one or about a thousand."""
    grouped = r"^[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?$"
    for _, texts in column:
        has_comma = pc.match_substring_regex(
            texts, r"^[+-]?[\d. '\x{2019}\x{a0}\x{202f}]*,\d+([eE][+-]?\d+)?$"
        )
        if pc.any(pc.and_not(has_comma, pc.match_substring_regex(texts, grouped))).as_py():
            return ","
    if column.find(r"^[+-]?[1-9]\d{0,2}(\.\d{3}){2,}$") is not None:
        return ","
    has_point = column.find(r",\d{3}[,.]|\.(\d{1,2}|\d{4,})$|^[+-]?0?\.\d") is not None
    if not has_point and (row := column.find(grouped)) is not None:
        column.fail(
            row, "may have a decimal comma or a thousands comma; give the decimal mark with --decimal"
        )
    return "."


def _plain(texts: Any, mark: str, words: bool) -> Any:
    for pattern, digit in _WORDS.items() if words else ():
        texts = pc.replace_substring_regex(texts, pattern, digit)
    texts = pc.replace_substring(texts, "\u2212", "-")
    gap = f"(?:{_SPACES}|[{',' if mark == '.' else '.'}])"
    is_grouped = pc.match_substring_regex(texts, rf"^[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?$")
    texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, gap, ""), texts)
    # A point that is left beside decimal commas must not be read as one of them.
    return texts if mark == "." else pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
