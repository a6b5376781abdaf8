"""Tells a file's format, and opens it as blocks of the columns that have roles."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from lowprec.bench.data.columns import Block
from lowprec.bench.data.delimited import Delimited, Row, Shape
from lowprec.bench.data.events import DataError, listed, shown
from lowprec.bench.data.foreign import refuse_foreign
from lowprec.bench.data.grouped import Films, Lists
from lowprec.bench.data.header import find_start
from lowprec.bench.data.headerless import RATINGS, TAOBAO, columns_of
from lowprec.bench.data.jsonl import JsonLines, is_json
from lowprec.bench.data.parquet import Parquet
from lowprec.bench.data.roles import CRITEO, Roles, Wanted, assign, has_names
from lowprec.bench.data.text import TextFile, open_bytes

_KNOWN = {
    "Criteo": CRITEO,
    "KuaiRand": ["user_id", "video_id", "is_click"],
    "Amazon reviews": ["reviewerID", "asin"],
    "MovieLens or MovieTweetings ratings": ["userId", "movieId", "rating"],
}


class Options(NamedTuple):
    """What the user said of a file's form."""

    separator: str | None
    decimal: str | None
    header: bool | None
    grouped: bool
    limit: int | None
    is_like_lists: bool = False  # it goes with a file of LightGCN's lists, which settles any doubt


class Source(NamedTuple):
    """An open file."""

    roles: Roles
    blocks: Iterator[Block]
    format: str
    form: str
    file: TextFile | Parquet
    expects_points: bool = True
    titles: Sequence[Row] = ()
    records: JsonLines | None = None

    def notes(self, size: int) -> list[str]:
        """Say how the file was read, once all ``size`` rows of its blocks have been."""
        roles, notes = self.roles, [f"Read as {self.format} ({self.form})."]
        names = self.records.names if self.records else roles.names
        if roles.dense:
            notes.append(f"Number columns: {', '.join(shown(names[place]) for place in roles.dense)}.")
        if unused := [name for place, name in enumerate(names) if place not in roles.used]:
            notes.append(f"Columns not used: {listed(unused)}.")
        notes += roles.notes
        notes += [
            f"Line {row.line} was skipped as a title: {shown(' '.join(row.filled))}." for row in self.titles
        ]
        tally = self.file.tally if isinstance(self.file, TextFile) else Counter()
        notes += [f"{what.capitalize()}: {count:,}." for what, count in tally.items() if count]
        return notes + [f"Only the first {size:,} rows were read."] * self.file.is_cut


def open_source(path: Path, wanted: Wanted, options: Options, stack: contextlib.ExitStack) -> Source:
    """Open a file of any format. ``stack`` closes it."""
    if path.is_dir():
        raise DataError("this is a folder; name the file of ratings or events in it")
    if path.exists() and not path.is_file():
        raise DataError("this is not a regular file, and cannot be read twice; save it to one")
    with open_bytes(path) as start:
        is_parquet = start.read(4) == b"PAR1"
    if is_parquet:
        table = Parquet(path, options.limit, stack)
        roles = assign(table.names, table.sample, wanted)
        return Source(roles, table.blocks(roles), _format(roles, table.nested), "Parquet", table)
    file = TextFile(path, options.limit)
    if is_json(file.head):
        records = JsonLines(file, wanted.named)
        roles, form = assign(records.names, records.sample, wanted), f"{file.encoding} JSON Lines"
        return Source(
            roles, records.blocks(roles.used), _format(roles, records.nested), form, file, records=records
        )
    refuse_foreign(file.head)
    return _delimited(Delimited(file, options.separator), wanted, options)


def _delimited(table: Delimited, wanted: Wanted, options: Options) -> Source:
    file, form = table.file, f"{table.file.encoding} text split at {table.separator!r}"
    expects_points = table.separator == ","
    if groups := _grouped(table, wanted, options):
        roles = assign(groups.names, [[] for _ in groups.names], wanted)
        return Source(
            roles, groups.blocks(roles.used), groups.format, form, file, expects_points, groups.titles
        )
    if all(len(row.fields) == 1 for row in table.head[len(table.head) // 2 :]) and not options.separator:
        raise DataError(
            "found no separator that splits the first lines into columns; name it with --separator"
        )
    start = find_start(table.head, wanted, options.header)
    if start.names[-len(TAOBAO) :] == TAOBAO and wanted.label is None:
        wanted = wanted._replace(label="behaviour")
    roles = assign(start.names, columns_of(start.rows, len(start.names)), wanted)
    header = start.header.filled if start.header else ()
    blocks = table.blocks(roles.used, start.skipped_lines, Shape(start.width, header, start.names is CRITEO))
    form += f", header on line {start.skipped_lines}" if header else ", no header"
    name = {tuple(TAOBAO): "Taobao's UserBehavior", tuple(RATINGS): "MovieLens or MovieTweetings ratings"}
    known = None if header else name.get(tuple(start.names))
    return Source(roles, blocks, known or _format(roles), form, file, expects_points, start.titles)


def _grouped(table: Delimited, wanted: Wanted, options: Options) -> Lists | Films | None:
    lists, films = Lists(table), Films(table)
    if options.grouped:
        return lists
    if films.fits():
        return films
    if options.header or wanted.ids or not lists.may_fit():
        return None
    if lists.lengths() == 2 and not options.is_like_lists:
        raise DataError(
            "the first lines have two lengths; if each is a user and that user's items, as in LightGCN's "
            "files, pass --grouped, and otherwise give every row the same columns"
        )
    return lists if lists.lengths() > 2 or options.is_like_lists else None


def _format(roles: Roles, nested: str | None = None) -> str:
    if nested is not None:
        return f"lists of events under {shown(nested)}, as in OTTO's sessions"
    return next((name for name, names in _KNOWN.items() if has_names(roles.names, names)), "a table")
