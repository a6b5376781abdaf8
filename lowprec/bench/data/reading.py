"""From a file to events."""

import contextlib
import math
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowprec.bench.data import jsonl, parquet
from lowprec.bench.data.columns import Column, spooled
from lowprec.bench.data.events import DataError, Events, spilled
from lowprec.bench.data.foreign import refuse_foreign
from lowprec.bench.data.ids import feature
from lowprec.bench.data.labels import labels
from lowprec.bench.data.layout import Layout, Wanted, assign, find_start
from lowprec.bench.data.numbers import numbers
from lowprec.bench.data.text import CUT, Block, Row, TextFile, first_lines, listed, open_bytes, shown
from lowprec.bench.data.times import time_order


def read(
    path: str | os.PathLike[str],
    *,
    ids: Sequence[str] = (),
    label: str | None = None,
    time: str | None = None,
    dense: Sequence[str] = (),
    positive: float | str | Sequence[str] | None = None,
    keep_ids: bool = False,
    file_order: bool = False,
    separator: str | None = None,
    decimal: str | None = None,
    date_format: str | None = None,
    limit: int | None = None,
) -> Events:
    """Read a CSV, TSV, JSON Lines or Parquet file, gzipped or not. Known formats need no arguments.

    A column is given by its name, in any letter case, or by its number from 1, as text. Errors spell
    an argument as the command does: ``--date-format`` for ``date_format``.

    Args:
        path: The file.
        ids: The id columns: the user first and the item second, where there are such.
        label: The column of labels or ratings. If none is named or found, every row is a positive.
        time: The column to sort by.
        dense: Columns of numbers for the model.
        positive: The least value of ``label`` that is a positive, or the words that are: ``["buy", "cart"]``
            or ``"buy,cart"``.
        keep_ids: Use ids as they are, without spreading them over 2**50.
        file_order: Take rows in the file's order, even if it has a column of times.
        separator: What divides fields.
        decimal: The decimal mark, ``"."`` or ``","``.
        date_format: The form of the times, as for ``datetime.strptime``.
        limit: Read only this many rows.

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
    ids, dense = ([names] if isinstance(names, str) else names for names in (ids, dense))
    wanted, source, notes = Wanted(ids, label, time, dense, file_order, positive), Path(path), list[str]()
    try:
        with _columns(source, wanted, separator, limit, notes) as (layout, columns):
            if layout.label is not None:
                targets = labels(columns[layout.label], layout.has_ratings, positive, decimal, notes)
            elif positive is not None:
                raise DataError(f"--positive needs labels; name one of {listed(layout.names)} with --label")
            else:
                targets = np.ones(columns[layout.ids[0]].size, np.uint8)
                notes.append("No column of labels was named or found, so every row is a positive.")
            order: Any = slice(None)
            has_time = layout.time is not None or file_order or layout.format == "Criteo"
            if layout.time is not None:
                order = time_order(columns[layout.time], date_format, decimal, notes)
            elif has_time:
                notes.append("The file's order is taken as time order.")
            else:
                notes.append("The file's order is kept, since no column of times was named or found.")
            features = {columns[at].name: feature(columns[at], order, keep_ids, notes) for at in layout.ids}
            values = {
                columns[at].name: spilled(numbers(columns[at], decimal).astype(np.float32)[order])
                for at in layout.dense
            }
            if empty := sum(int(np.isnan(column).sum()) for column in values.values()):
                notes.append(f"Empty fields in number columns, which count as 0: {empty:,}.")
    except (DataError, OSError, EOFError, zlib.error, pa.ArrowException) as error:
        problem = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0]
        raise DataError(f"{source}: {problem}") from None
    return Events(
        source.name, targets[order], features, values, tuple(notes), layout.label is not None, has_time
    )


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


class _Source(NamedTuple):
    layout: Layout
    blocks: Iterator[Block]  # of the columns that the layout uses
    form: str
    tally: Mapping[str, int]  # complete once the blocks have been read
    titles: Sequence[Row] = ()


def _source(
    path: Path, wanted: Wanted, separator: str | None, limit: int | None, stack: contextlib.ExitStack
) -> _Source:
    if path.is_dir():
        raise DataError("this is a folder; name the file of ratings or events in it")
    if path.exists() and not path.is_file():
        raise DataError("this is not a regular file, and cannot be read twice; save it to one")
    with open_bytes(path) as file:
        is_parquet = file.read(4) == b"PAR1"
    if is_parquet:
        table = stack.enter_context(parquet.opened(path))
        layout = assign(table.schema_arrow.names, wanted)
        tally = {CUT: limit} if limit and limit < table.metadata.num_rows else {}
        return _Source(layout, parquet.blocks(table, layout, limit), "Parquet", tally)
    lines, encoding = first_lines(path)
    if jsonl.is_json(lines):
        records = jsonl.JsonLines(path, limit)
        layout = assign(records.names, wanted)
        return _Source(layout, records.blocks(layout.used), f"{encoding} JSON Lines", records.tally)
    refuse_foreign(lines)
    text = TextFile(path, lines, separator, limit)
    start = find_start(text.head, wanted)
    layout = assign(start.names, wanted)
    header = start.names if start.has_header else None
    blocks = (
        Block([block.columns[place] for place in layout.used], block.lines)
        for block in text.blocks(start.skipped_lines, len(start.names), header, start.may_be_short)
    )
    form = f"{encoding} text split at {text.separator!r}, "
    form += f"header on line {start.skipped_lines}" if header else "no header"
    return _Source(layout, blocks, form, text.tally, start.titles)


@contextlib.contextmanager
def _columns(
    path: Path, wanted: Wanted, separator: str | None, limit: int | None, notes: list[str]
) -> Iterator[tuple[Layout, dict[int, Column]]]:
    with contextlib.ExitStack() as stack:
        layout, blocks, form, tally, titles = _source(path, wanted, separator, limit, stack)
        names = [layout.names[place] for place in layout.used]
        # Features are known by name, so no two may share one.
        names = [
            name if name and names.count(name) == 1 else f"column {place + 1}"
            for name, place in zip(names, layout.used, strict=True)
        ]
        notes.append(f"Read as {layout.format} ({form}).")
        if layout.dense:
            notes.append(f"Number columns: {', '.join(shown(layout.names[at]) for at in layout.dense)}.")
        if unused := [name for place, name in enumerate(layout.names) if place not in layout.used]:
            notes.append(f"Columns not used: {listed(unused)}.")
        notes += [
            f"Line {row.line} was skipped as a title: {shown(' '.join(row.fields).strip())}."
            for row in titles
        ]
        columns = stack.enter_context(spooled(blocks, names, "row" if form == "Parquet" else "line"))
        notes += [
            f"Only the first {count:,} rows were read." if what == CUT else f"{what.capitalize()}: {count:,}."
            for what, count in tally.items()
            if count
        ]
        yield layout, dict(zip(layout.used, columns, strict=True))
