"""Times, as numbers or dates. Only their order matters."""

import contextlib
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column
from lowprec.bench.data.numbers import numbers
from lowprec.bench.data.text import shown

_DAYS = [
    *(mark.join(("%Y", "%m", "%d")) for mark in "-/."),
    *(
        mark.join((*pair, year))
        for year in ("%Y", "%y")
        for mark in "/-."
        for pair in (("%d", "%m"), ("%m", "%d"))
    ),
    *(
        form.replace("%b", month)
        for form in ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y", "%a, %d %b %Y")
        for month in ("%b", "%B")
    ),
    "%Y%m%d",
    "%y/%m/%d",
    "%y-%m-%d",
]
_CLOCKS = [
    "",
    *(
        gap + clock + zone
        for gap in (" ", "T", ", ")
        for clock in ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p", "%H%M%S")
        for zone in ("", "%z", " %z")
    ),
]
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_UNIX_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_LIKELY_SECONDS = 6e8, 4e9  # 1989 to 2096, which is narrow enough to tell the units apart


class _Unreadable(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def time_order(
    column: Column, date_format: str | None, decimal: str | None, notes: list[str]
) -> NDArray[Any]:
    """Return the rows in time order, and note the first and last time, by which a misreading shows."""
    values = _times(column, date_format, decimal, notes)
    order = np.argsort(values, kind="stable")
    notes.append(
        f"Sorted by {shown(column.name)}, {_span(values[order[[0, -1]]])}; ties keep the file's order."
    )
    return order.astype(np.min_scalar_type(len(order)))


def _span(ends: NDArray[Any]) -> str:
    if ends.dtype.kind == "M":
        first, last = (text.replace("T", " ") for text in np.datetime_as_string(ends, "s"))
        return f"from {first} to {last}"
    span = "from {} to {}".format(*ends.tolist())
    least, most = _LIKELY_SECONDS
    for unit, per_second in _UNIX_UNITS.items():
        seconds = ends // per_second
        if least < seconds[0] and seconds[1] < most:
            first, last = np.datetime_as_string(seconds.astype(np.int64).astype("datetime64[s]"), "D")
            return f"{span} ({first} to {last}, if Unix time in {unit})"
    return span


def _times(column: Column, date_format: str | None, decimal: str | None, notes: list[str]) -> NDArray[Any]:
    """Return a column's numbers, or its dates as ``datetime64``."""
    column.refuse_empty("is no time; fill it in, or pass --file-order")
    if date_format is not None:
        try:
            return _dates(column, [date_format])
        except _Unreadable as error:
            column.fail(error.row, f"does not fit --date-format {date_format!r}")
    if (row := column.find(r"^\d([.,]\d{1,5})?E\+\d+$")) is not None:
        column.fail(row, "is a time that a spreadsheet has rounded; export it with all its digits")
    if column.find(r"^[0-3]?\d[0-3]\d(19|20)\d\d$", matching=False) is None:
        column.fail(0, "may be a date with the year last; give its form with --date-format")
    if column.find(r"^-?\d{1,19}$", matching=False) is None:
        with contextlib.suppress(pa.ArrowInvalid):  # exact, since nanoseconds do not fit a float
            return _cast(column, pa.int64())
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast(column, pa.timestamp("ns", zone)).view("datetime64[ns]")

    first = column.text(0)
    days = [day for day in _DAYS if _parsed(first, [day + clock for clock in _CLOCKS]) is not None]
    if not days or first.isdecimal():
        if column.find(r"^[+-]?[\d.,'\s\x{a0}\x{202f}]+([eE][+-]?\d+)?$") != 0:
            column.fail(0, "is not a number or a known form of date; give its form with --date-format")
        values = numbers(column, decimal)
        if np.isnan(values).any():
            column.fail(int(np.isnan(values).argmax()), "is no time; fill it in, or pass --file-order")
        return values
    readings, furthest = {}, 0
    for day in days:
        try:
            readings[day] = _dates(column, [day + clock for clock in _CLOCKS])
        except _Unreadable as error:
            furthest = max(furthest, error.row)
    if not readings:
        column.fail(furthest, "is not a date like those above it; correct it, or pass --date-format")
    day, reading = next(iter(readings.items()))
    for other in list(readings.values())[1:]:
        if (np.argsort(other, kind="stable") != np.argsort(reading, kind="stable")).any():
            column.fail(
                int((other != reading).argmax()),
                "may have its day, month and year in another order; "
                "give theirs with --date-format, such as '%d/%m/%Y %H:%M'",
            )
    notes.append(f"Dates are read as {day}.")
    return reading


def _cast(column: Column, kind: Any) -> NDArray[np.int64]:
    values = np.empty(column.size, np.int64)
    for start, texts in column:
        values[start : start + len(texts)] = texts.cast(kind).cast(pa.int64()).to_numpy()
    return values


def _dates(column: Column, forms: list[str]) -> NDArray[np.datetime64]:
    values, has_zone = np.empty(column.size, np.int64), None
    for start, texts in column:
        encoded, moments = pc.dictionary_encode(texts), []
        for text in encoded.dictionary.to_pylist():
            moment = _parsed(text, forms)
            if moment is None or has_zone == (moment.tzinfo is None):
                raise _Unreadable(start + pc.index(texts, text).as_py())
            has_zone = moment.tzinfo is not None
            moments.append(
                ((moment if has_zone else moment.replace(tzinfo=UTC)) - _EPOCH) // timedelta.resolution
            )
        values[start : start + len(texts)] = np.array(moments)[encoded.indices.to_numpy()]
    return values.view("datetime64[us]")


def _parsed(text: str, forms: list[str]) -> datetime | None:
    """Try each form, and move the one that fits to the front for the next call."""
    spellings = [text[:-3] + "+0000", text] if text.endswith((" UTC", " GMT")) else [text]
    for place, form in enumerate(forms):
        for spelling in spellings:
            try:
                moment = datetime.strptime(spelling, form)
            except ValueError:
                continue
            forms.insert(0, forms.pop(place))
            return moment
    return None
