"""Dates in any spelling. Arrow reads ISO's, and dateutil the others."""

import contextlib
import functools
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import dateutil.parser
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column, as_text

_ORDERS = ("year, month, day", "day, month, year", "month, day, year")
_NUMERIC = re.compile(r"(?<![\d:])(\d+)[-/.](\d\d?)[-/.](\d+)")
_CLOCK = (
    r"(?P<gap>^|[ T])(?P<hours>[01]?\d|2[0-3]):(?P<minutes>[0-5]\d)"
    r"(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?(?:[\s\x{a0}\x{202f}]*(?P<half>[aApP])\.?[mM]\.?)?"
)
_CLOCK_WITHOUT_COLONS = re.compile(r"\d[-/.]\d\d?[-/.]\d+[ T_-]+\d\d?[-._]\d")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Parser = Callable[[str], datetime | None]


class _Unreadable(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def dates(column: Column, date_format: str | None, notes: list[str]) -> NDArray[np.datetime64]:
    """Read a column of dates. Those with a zone become UTC."""
    if date_format is not None:
        try:
            return _read(column, functools.partial(_formatted, date_format), whole=True)
        except _Unreadable as error:
            column.fail(error.row, f"does not fit --date-format {date_format!r}")
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            kind = pa.timestamp("ns", zone)
            as_text(next(iter(column))[1][:1]).cast(kind)  # a whole block is slow to fail
            return np.concatenate([texts.cast(kind).to_numpy() for _, texts in column])
    readings, furthest = {}, 0
    numeric = _NUMERIC.search(column.text(0))
    has_dots = numeric is not None and numeric[0][2:3] == "."  # 31.01.18 never has its year first
    for order in _ORDERS[has_dots:] if numeric else (None,):
        try:
            readings[order] = _read(column, functools.partial(parsed, order=order), whole=False)
        except _Unreadable as error:
            furthest = max(furthest, error.row)
    if not readings and not furthest:
        column.fail(0, "is not a number or a known form of date; give its form with --date-format")
    if not readings:
        column.fail(furthest, "is not a date like those above it; correct it, or pass --date-format")
    (order, reading), *others = readings.items()
    for _, other in others:
        if (np.argsort(other, kind="stable") != np.argsort(reading, kind="stable")).any():
            column.fail(
                int((other != reading).argmax()),
                "may have its day, month and year in another order; "
                "give theirs with --date-format, such as '%d/%m/%Y %H:%M'",
            )
    if numeric:
        notes.append(f"Dates are read as {order}.")
    return reading


def parsed(text: str, order: str | None = None) -> datetime | None:
    """Return a date that has a year, or None. With ``order``, it must be three numbers in that order."""
    if _CLOCK_WITHOUT_COLONS.search(text):  # dateutil would take its minutes for a zone, or drop them
        return None
    first = (order or "").partition(",")[0]
    try:
        moment = dateutil.parser.parse(
            text, default=datetime.min, dayfirst=first == "day", yearfirst=first == "year", tzinfos=_offset
        )
    except (ValueError, ArithmeticError):
        return None
    # dateutil takes an order only as a hint, and would read 1/31 and 31/1 as the same day.
    if numbers := _NUMERIC.search(text):
        for part, number in zip(order.split(", ") if order else (), numbers.groups(), strict=False):
            if getattr(moment, part) % 10 ** max(len(number), 2) != int(number):
                return None
    return moment if moment.year > 1000 else None


def _offset(name: str | None, seconds: int | None) -> int | None:
    if name is not None and seconds is None:
        raise ValueError(f"{name} is the name of several zones")
    return seconds


def _formatted(form: str, text: str) -> datetime | None:
    for spelling in (re.sub("(?<= )(UTC|GMT)$", "+0000", text), text):
        with contextlib.suppress(ValueError):
            return datetime.strptime(spelling, form)
    return None


def _read(column: Column, parse: Parser, whole: bool) -> NDArray[np.datetime64]:
    """Parse each distinct text once. Unless it is needed ``whole``, that is each day, less its clock."""
    values, has_zone = np.zeros(column.size, np.int64), None
    parse = functools.lru_cache(1 << 16)(parse)
    for start, texts in column:
        texts, own = as_text(texts), values[start : start + len(texts)]
        if not whole:
            own += _clocks(texts)
            texts = pc.replace_substring_regex(texts, _CLOCK, r"\100:00", max_replacements=1)
        encoded, moments = pc.dictionary_encode(texts), []
        for text in encoded.dictionary.to_pylist():
            moment = parse(text)
            if moment is None or has_zone == (moment.tzinfo is None):
                raise _Unreadable(start + pc.index(texts, text).as_py())
            has_zone = moment.tzinfo is not None
            moments.append((moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta.resolution)
        own += np.array(moments)[encoded.indices.to_numpy()]
    return values.view("datetime64[us]")


def _clocks(texts: Any) -> NDArray[np.int64]:
    """Return each text's time of day, in microseconds."""
    _, *parts, half = (part.fill_null("") for part in pc.extract_regex(texts, _CLOCK).flatten())
    hours, minutes, seconds = (
        pc.utf8_lpad(pc.replace_substring(part, ",", "."), 1, "0").cast(pa.float64()).to_numpy()
        for part in parts
    )
    is_after_noon = np.asarray(pc.equal(pc.ascii_lower(half), "p"))
    hours = np.where(np.asarray(pc.equal(half, "")), hours, hours % 12 + 12 * is_after_noon)
    return np.rint(((hours * 60 + minutes) * 60 + seconds) * 1e6).astype(np.int64)
