"""Times, as numbers or dates. Only their order matters."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column
from lowprec.bench.data.dates import dates
from lowprec.bench.data.events import shown
from lowprec.bench.data.kinds import UNIX_SECONDS, UNIX_UNITS, is_date
from lowprec.bench.data.numbers import Marks, numbers

_NO_TIME = "is no time; fill it in, or pass --file-order"
_CHUNK = 1 << 20


def time_order(column: Column, date_format: str | None, marks: Marks, notes: list[str]) -> NDArray[Any]:
    """Return the rows in time order, and note the first and last time, by which a misreading shows."""
    values = _times(column, date_format, marks, notes)
    if values.dtype.kind != "M":
        _check_one_unit(column, values)
    span = _span(np.array([values.min(), values.max()]))
    notes.append(f"Sorted by {shown(column.name)}, {span}; ties keep the file's order.")
    return _stable_order(values).astype(np.min_scalar_type(column.size))


def _times(column: Column, date_format: str | None, marks: Marks, notes: list[str]) -> NDArray[Any]:
    """Return a column's numbers, or its dates as ``datetime64``."""
    first = next(iter(column))[1][:1]
    if column.is_typed and (dtype := first.to_numpy().dtype).kind == "M":
        return column.array(dtype)
    if not column.is_typed and (row := column.find("^$")) is not None:
        column.fail(row, _NO_TIME)
    text = column.text(0)
    may_be_number = re.fullmatch(r"[\d\s.,'\u2019eE+-]+", text) and not re.match(r"\d+[-.]\d\d?[-.]\d", text)
    if date_format is not None or is_date(text) or not may_be_number:
        return dates(column, date_format, notes)
    if _may_have_year_last(column):
        column.fail(0, "may be a date with the year last; give its form with --date-format")
    if column.is_integer:
        return column.array(np.int64)  # exact, since nanoseconds do not fit a float
    if not column.is_typed and (row := column.find(r"^\d([.,]\d{1,5})?E\+\d+$")) is not None:
        column.fail(row, "is a time that a spreadsheet has rounded; export it with all its digits")
    values = numbers(column, marks)
    if np.isnan(values).any():
        column.fail(int(np.isnan(values).argmax()), _NO_TIME)
    return values


def _may_have_year_last(column: Column) -> bool:
    """Dates such as 310118 pass for ones that start with the year, until a day is too late for that."""
    if column.find(r"^[0-3]?\d[0-3]\d(19|20)\d\d$", matching=False) is None:
        return True
    are_days = column.find(r"^[0-3]?\d(0[1-9]|1[0-2])\d\d$", matching=False) is None
    return are_days and column.find(r"^3[01]\d{4}$") is not None


def _check_one_unit(column: Column, values: NDArray[Any]) -> None:
    least, most = UNIX_SECONDS
    first, last = (
        [unit for unit, scale in UNIX_UNITS.items() if least < end / scale < most]
        for end in (values.min(), values.max())
    )
    if first and last and first != last:
        column.fail(
            int(values.argmax()), f"is a Unix time in {last[0]}, but others are in {first[0]}; use one unit"
        )


def _stable_order(values: NDArray[Any]) -> NDArray[np.int64]:
    """Return a stable argsort, overwriting ``values``.

    Where a time and its row's number fit in one integer, sorting those is several times as fast.
    """
    if values.dtype.kind == "f":
        if np.abs(values).max() >= 2**62 or (values != np.rint(values)).any():
            return np.argsort(values, kind="stable")
        values = values.astype(np.int64)
    keys, bits = values.view(np.int64), len(values).bit_length()
    least, span = keys.min(), int(keys.max()) - int(keys.min())
    for _ in range(3):  # whole seconds may be written in finer units
        if span >> (63 - bits) and not (keys % 1000).any():
            keys //= 1000
            least, span = least // 1000, span // 1000
    if span >> (63 - bits):
        return np.argsort(keys, kind="stable")
    for start in range(0, len(keys), _CHUNK):
        own = keys[start : start + _CHUNK]
        own -= least
        own <<= bits
        own |= np.arange(start, start + len(own))
    keys.sort()
    keys &= (1 << bits) - 1
    return keys


def _span(ends: NDArray[Any]) -> str:
    if ends.dtype.kind == "M":
        first, last = (text.replace("T", " ") for text in np.datetime_as_string(ends, "s"))
        return f"from {first} to {last}"
    span = "from {} to {}".format(*ends.tolist())
    least, most = UNIX_SECONDS
    for unit, per_second in UNIX_UNITS.items():
        seconds = ends // per_second
        if least < seconds[0] and seconds[1] < most:
            first, last = np.datetime_as_string(seconds.astype(np.int64).astype("datetime64[s]"), "D")
            return f"{span} ({first} to {last}, if Unix time in {unit})"
    return span
