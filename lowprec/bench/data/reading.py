"""From a file to events."""

import contextlib
import math
import os
import re
import tempfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from lowprec.bench.data.columns import Column, spool
from lowprec.bench.data.events import DataError, Events, listed, spilled, taken
from lowprec.bench.data.grouped import Lists
from lowprec.bench.data.ids import Ids, read_ids
from lowprec.bench.data.labels import labels
from lowprec.bench.data.numbers import Marks, numbers
from lowprec.bench.data.roles import Wanted, has_names, key
from lowprec.bench.data.sources import Options, open_source
from lowprec.bench.data.times import time_order

_T = TypeVar("_T")


def read(
    path: str | os.PathLike[str],
    *,
    test: str | os.PathLike[str] | None = None,
    ids: Sequence[str] = (),
    label: str | None = None,
    time: str | None = None,
    dense: Sequence[str] = (),
    positive: float | str | Sequence[str] | None = None,
    keep_ids: bool = False,
    file_order: bool = False,
    separator: str | None = None,
    header: bool | None = None,
    grouped: bool = False,
    decimal: str | None = None,
    date_format: str | None = None,
    limit: int | None = None,
) -> Events:
    """Read a CSV, TSV, JSON Lines or Parquet file, gzipped or not. Known formats need no arguments.

    A column is given by its name, in any letter case, or by its number from 1, as text. Errors spell
    an argument as the command does: ``--date-format`` for ``date_format``.

    Args:
        path: The file.
        test: A second file, whose events are scored and never trained on. All arguments but ``limit``
            apply to it too.
        ids: The id columns: the user first and the item second, where there are such.
        label: The column of labels or ratings. If none is named or found, every row is a positive.
        time: The column to sort by.
        dense: Columns of numbers for the model.
        positive: The least value of ``label`` that is a positive, or the words that are: ``["buy", "cart"]``
            or ``"buy,cart"``.
        keep_ids: Use ids as they are, without spreading them over 2**50.
        file_order: Take rows in the file's order, even if it has a column of times.
        separator: What divides fields.
        header: Whether the first row names the columns. By default the rows below it settle that.
        grouped: Each line is a user and then that user's items, even if all have one length.
        decimal: The decimal mark, ``"."`` or ``","``.
        date_format: The form of the times, as for ``datetime.strptime``.
        limit: Read only this many events.

    Raises:
        DataError: If the file is missing, broken or ambiguous.
    """
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
    if separator is not None and (not separator or set(separator) & set('"\r\n')):
        raise ValueError(f"separator must not be empty, a quote or a line end; got {separator!r}")
    positive = _checked_positive(positive)
    if limit is not None and limit < 1:
        raise ValueError(f"limit must be 1 or more, got {limit!r}")
    if file_order and time is not None:
        raise ValueError("time and file_order contradict each other; give one")
    if grouped and (header or ids or label or time or dense):
        raise ValueError("grouped lines hold only ids, so header, ids, label, time and dense do not apply")
    ids, dense = ([names] if isinstance(names, str) else names for names in (ids, dense))
    wanted = Wanted(ids, label, time, dense, file_order, positive)
    options = Options(separator, decimal, header, grouped, limit)
    with contextlib.ExitStack() as stack:
        files = [_load(Path(path), wanted, options, stack)]
        if test is not None:
            options = options._replace(limit=None, is_like_lists=files[0].format == Lists.format)
            files.append(_load(Path(test), wanted, options, stack))
            _check_alike(*files)
        columns = map(Column.joined, zip(*(file.ids for file in files), strict=True))
        with _prefetched(read_ids(own, keep_ids, place) for place, own in enumerate(columns)) as coded:
            return _events(files, coded, wanted, date_format)


class _File(NamedTuple):
    """A file's columns, by role."""

    path: Path
    format: str
    names: list[str]  # of all its columns
    ids: list[Column]
    labels: list[Column]  # one or none
    times: list[Column]  # one or none
    dense: list[Column]
    has_ratings: bool
    marks: Marks
    notes: list[str]


def _load(path: Path, wanted: Wanted, options: Options, stack: contextlib.ExitStack) -> _File:
    """Copy the columns that have roles to a temporary file."""
    try:
        source = open_source(path, wanted, options, stack)
        scratch = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        unit = "row" if source.form == "Parquet" else "line"
        with _prefetched(source.blocks) as blocks:
            parts = spool(blocks, scratch, unit, str(path))
    except (DataError, OSError, EOFError, zlib.error, pa.ArrowException) as error:
        problem = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise DataError(f"{path}: {problem}") from None
    roles = source.roles
    names = [roles.names[place] for place in roles.used]
    # Features are known by name, so no two may share one.
    columns = {
        place: Column(name if name and names.count(name) == 1 else f"column {place + 1}", own)
        for name, place, own in zip(names, roles.used, parts, strict=True)
    }
    ids, label, time, dense = (
        [columns[place] for place in places if place is not None]
        for places in (roles.ids, [roles.label], [roles.time], roles.dense)
    )
    marks, notes = Marks(options.decimal, source.expects_points), source.notes(ids[0].size)
    return _File(path, source.format, roles.names, ids, label, time, dense, roles.has_ratings, marks, notes)


def _check_alike(training: _File, test: _File) -> None:
    """Raise unless the test file has a column for each of the model's inputs, and for the label."""

    def is_mixed_up(ours: str, theirs: str) -> bool:
        """Names may differ, but not if one file has the other's column in another role."""
        is_in_both = has_names(training.names, [theirs]) or has_names(test.names, [ours])
        return is_in_both and key(ours) != key(theirs)

    for what, *both in (
        ("ids", training.ids, test.ids),
        ("labels", training.labels, test.labels),
        ("numbers", training.dense, test.dense),
    ):
        ours, theirs = ([column.name for column in columns] for columns in both)
        if len(ours) != len(theirs) or any(map(is_mixed_up, ours, theirs)):
            raise DataError(
                f"{test.path}: its {what} are {listed(theirs) or 'missing'}, but those of "
                f"{training.path.name} are {listed(ours) or 'missing'}; give both files the same columns"
            )


def _events(files: list[_File], coded: Iterator[Ids], wanted: Wanted, date_format: str | None) -> Events:
    """Convert the columns, one at a time. A test file's rows follow the others."""
    main, marks, sizes = files[0], [file.marks for file in files], [file.ids[0].size for file in files]
    notes = main.notes
    if main.labels:
        targets = labels([file.labels[0] for file in files], marks, main.has_ratings, wanted.positive, notes)
    elif wanted.positive is not None:
        raise DataError(
            f"{main.path}: --positive needs labels; name one of {listed(main.names)} with --label"
        )
    else:
        targets = np.ones(sum(sizes), np.uint8)
        notes.append("No column of labels was named or found, so every row is a positive.")
    order = _order(main, wanted, date_format)
    for test in files[1:]:
        later = np.arange(sizes[0], sum(sizes))[_order(test, wanted, date_format)]
        order = np.append(np.arange(sizes[0])[order], later)
        notes += [f"{test.path.name}: {note}" for note in test.notes]
    features, dense = {}, {}
    for ids in coded:
        features[ids.name] = ids.feature(order)
        notes += ids.notes
    for columns in zip(*(file.dense for file in files), strict=True):
        values = np.concatenate(list(map(numbers, columns, marks)), dtype=np.float32)
        dense[columns[0].name] = spilled(taken(values, order))
    if empty := sum(int(np.isnan(column).sum()) for column in dense.values()):
        notes.append(f"Empty fields in number columns, which count as 0: {empty:,}.")
    has_time = bool(main.times) or wanted.file_order or main.format == "Criteo"
    return Events(
        main.path.name,
        taken(targets, order),
        features,
        dense,
        tuple(notes),
        bool(main.labels),
        has_time,
        sum(sizes[1:]),
    )


def _order(file: _File, wanted: Wanted, date_format: str | None) -> Any:
    if file.times:
        return time_order(file.times[0], date_format, file.marks, file.notes)
    if wanted.file_order or file.format == "Criteo":
        file.notes.append("The file's order is taken as time order.")
    else:
        file.notes.append("The file's order is kept, since no column of times was named or found.")
    return slice(None)


@contextlib.contextmanager
def _prefetched(items: Iterator[_T]) -> Iterator[Iterator[_T]]:
    """Make the next item in a second thread while the last is in use. Arrow and NumPy release the GIL."""

    def results(future: Future[Any]) -> Iterator[_T]:
        while (item := future.result()) is not None:
            future = pool.submit(next, items, None)
            yield item

    with ThreadPoolExecutor(1) as pool:
        yield results(pool.submit(next, items, None))


def _checked_positive(positive: float | str | Sequence[str] | None) -> float | list[str] | None:
    if isinstance(positive, str):
        if re.fullmatch(r"[\d\s]+,[\d\s,]+", positive):
            raise ValueError(f"positive must be words, or one number with a decimal point; got {positive!r}")
        try:
            positive = float(positive)
        except ValueError:
            positive = str(positive).split(",")
    if isinstance(positive, Iterable):
        words = list(positive)
        if not words or not all(isinstance(word, str) and word.strip() for word in words):
            raise ValueError(f"positive must be a number, or words of which none is empty; got {words!r}")
        return [word.strip() for word in words]
    if positive is not None and not math.isfinite(positive):
        raise ValueError(f"positive must be a finite number, got {positive!r}")
    return positive
