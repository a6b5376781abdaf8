"""Numbers with either decimal mark."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column, as_text
from lowprec.bench.data.ids import ABSENT

_PLAIN = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_WORDS = {"(?i)^(true|yes|t|y)$": "1", "(?i)^(false|no|f|n)$": "0"}


class Marks(NamedTuple):
    """What is known of a file's decimal mark."""

    given: str | None
    expects_points: bool  # it is JSON, Parquet or split at commas, so 1.250 is not a thousand and more


def numbers(column: Column, marks: Marks, words: bool = False) -> NDArray[np.float64]:
    """Read a column of numbers, with NaN where a field is empty. With ``words``, "true" is 1."""
    if column.is_typed and next(iter(column))[1].to_numpy().dtype.kind != "M":
        values = column.array(np.float64)
    else:
        values = _settled(column, marks, words)
    most = np.finfo(np.float32).max
    if (is_huge := (values > most) | (values < -most)).any():
        column.fail(int(is_huge.argmax()), "is too large")
    return values


def _settled(column: Column, marks: Marks, words: bool) -> NDArray[np.float64]:
    """Read the column with each decimal mark, and take the reading that fits all of it."""
    readings = {mark: _read(column, mark, words) for mark in marks.given or ".,"}
    whole = [values for values in readings.values() if len(values) == column.size]
    if not whole:
        mark = max(readings, key=lambda mark: len(readings[mark]))
        column.fail(len(readings[mark]), "is not a number" + " with a decimal comma" * (mark == ","))
    if len(whole) == 2 and (differs := (whole[0] != whole[1]) & ~np.isnan(whole[0])).any():
        name = "point" if column.find(",") is None else "comma"
        # Counts with thousands points, such as 87, 1.204, 950, would have some small ones among them.
        if name == "comma" or not (marks.expects_points or column.find(r"^[+-]?\d+$") is None):
            column.fail(
                int(differs.argmax()),
                f"may have a decimal {name} or a thousands {name}; give the decimal mark with --decimal",
            )
    return whole[0]


def _read(column: Column, mark: str, words: bool) -> NDArray[np.float64]:
    """Return the values above the first field that is no number."""
    values = np.empty(column.size)
    for start, texts in column:
        encoded = pc.dictionary_encode(as_text(texts))
        distinct, codes = encoded.dictionary, encoded.indices.to_numpy()
        is_number = pc.match_substring_regex(distinct, _PLAIN)
        if mark == "," or not pc.all(is_number).as_py():
            distinct = _plain(distinct, mark, words)
            is_number = pc.match_substring_regex(distinct, _PLAIN)
            is_read = np.asarray(pc.or_(is_number, pc.match_substring_regex(distinct, ABSENT)))
            if not is_read.all():
                return values[: start + is_read[codes].argmin()]
        parsed = pc.if_else(is_number, distinct, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
        values[start : start + len(codes)] = parsed[codes]
    return values


def _plain(texts: Any, mark: str, words: bool) -> Any:
    texts = pc.utf8_normalize(texts, "NFKC")  # full-width digits, and no-break spaces
    for pattern, digit in _WORDS.items() if words else ():
        texts = pc.replace_substring_regex(texts, pattern, digit)
    texts = pc.replace_substring(texts, "\u2212", "-")
    gap = f"[ '\u2019{',' if mark == '.' else '.'}]"
    is_grouped = pc.match_substring_regex(texts, rf"^[+-]?[1-9]\d{{0,2}}({gap}\d{{3}})+([{mark}]\d*)?$")
    texts = pc.if_else(is_grouped, pc.replace_substring_regex(texts, gap, ""), texts)
    # A point that is left beside decimal commas must not be read as one of them.
    return texts if mark == "." else pc.replace_substring(pc.replace_substring(texts, ".", "?"), ",", ".")
