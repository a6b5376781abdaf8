"""The text layouts that write a user or an item once, with all its events after it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowprec.bench.data.columns import Block
from lowprec.bench.data.delimited import Delimited, Row
from lowprec.bench.data.events import DataError, shown
from lowprec.bench.data.text import BLANK

_ID = re.compile(r"[A-Za-z_]*\d[0-9A-Za-z_]*")
_FILM = r"^\d+:$"


class Lists:
    """LightGCN's layout: each line is a user, and then that user's items."""

    format = "LightGCN's lists of items"

    def __init__(self, table: Delimited) -> None:
        self._table, self.names, head = table, ["user", "item"], table.head
        # A user may be set off from its items, which then have spaces between them.
        self._has_spaces = all(len(row.filled) <= 2 for row in head) and all(
            _ID.fullmatch(word) for row in head[len(head) // 2 :] for word in " ".join(row.fields).split()
        )
        if self._has_spaces:
            head = [row._replace(fields=" ".join(row.fields).split()) for row in head]
        start = next((place for place, row in enumerate(head) if _ID.fullmatch(row.fields[0])), 0)
        # With --grouped, ids may be any words, so nothing is taken for a title unless the rest are numbered.
        start *= 2 * sum(map(_are_ids, head[start:])) > len(head) - start
        self.titles, self._rows = head[:start], head[start:]

    def may_fit(self) -> bool:
        """Say whether the first lines hold only ids, each with a user of its own, under no table's header."""
        users = {row.fields[0] for row in self._rows if _are_ids(row)}
        longest = max(len(row.filled) for row in self._rows)
        return len(users) >= 0.95 * len(self._rows) and all(len(row.filled) < longest for row in self.titles)

    def lengths(self) -> int:
        """Return how many lengths the first lines have, or 1 if all but the odd one are alike."""
        counts = Counter(len(row.filled) for row in self._rows)
        return len(counts) if max(counts.values()) < 0.9 * len(self._rows) else 1

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """Yield an event for each item."""
        if any(row.fields[:3] == ["", "0", "1"] for row in self.titles):
            raise DataError(
                "the first column is pandas' index, which may or may not be the user; save the lists with "
                "the user first and index=False"
            )

        def parse(text: str, line: int) -> Block:
            if self._has_spaces and self._table.delimiter != " ":
                text = re.sub(r"(?<=\w) +(?=\w)", self._table.delimiter, text)
            fields, lines, starts, counts = _fields(self._table, text, line)
            if len(empty := np.flatnonzero(np.asarray(pc.equal(fields, "")))):
                raise DataError(f"line {np.repeat(lines, counts)[empty[0]]} has an empty field among its ids")
            self._table.file.tally["lines of a user with no items"] += int((counts == 1).sum())
            is_item = np.ones(len(fields), bool)
            is_item[starts] = False
            columns = [fields.take(np.repeat(starts, counts - 1)), fields.filter(is_item)]
            return Block([columns[place] for place in places], np.repeat(lines, counts - 1))

        return self._table.file.blocks(self._rows[0].line - 1, parse)


class Films:
    """The Netflix prize's layout: a line such as ``17:``, and then one for each user who rated that film."""

    format = "the Netflix prize's ratings"

    def __init__(self, table: Delimited) -> None:
        self._table = table
        start = next((place for place, row in enumerate(table.head) if re.match(r"\d", row.fields[0])), 0)
        self.titles, self._rows = table.head[:start], table.head[start:]
        self._width = next((len(row.filled) for row in self._rows if not _is_film(row)), 0)
        # The prize's probe.txt has neither ratings nor dates, and its qualifying.txt only dates.
        self.names = ["movie", "user", *["rating", "date"][3 - self._width :]]

    def fits(self) -> bool:
        """Say whether the file starts in this way."""
        return _is_film(self._rows[0]) and 1 <= self._width <= 3

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """Yield an event for each user."""
        film = pa.array([""])  # the last one of the block before

        def parse(text: str, line: int) -> Block:
            nonlocal film
            fields, lines, starts, counts = _fields(self._table, text, line)
            firsts = fields.take(starts)
            is_film = np.asarray(pc.ends_with(firsts, ":")) & (counts == 1)
            if len(misfits := np.flatnonzero(~is_film & (counts != self._width))):
                row = misfits[0]
                found = self._table.separator.join(fields[starts[row] :][: counts[row]].to_pylist())
                raise DataError(
                    f"line {lines[row]} is neither a film nor {self._width} fields, "
                    f"as in the Netflix prize's files: {shown(found)}"
                )
            films = pa.concat_arrays([film, pc.utf8_rtrim(firsts.filter(is_film), ":")])
            film = films[-1:]
            columns = [films.take(np.cumsum(is_film)[~is_film])]
            columns += [fields.take(starts[~is_film] + place) for place in range(self._width)]
            return Block([columns[place] for place in places], lines[~is_film])

        return self._table.file.blocks(self._rows[0].line - 1, parse)


def _are_ids(row: Row) -> bool:
    return all(map(_ID.fullmatch, row.filled))


def _is_film(row: Row) -> bool:
    return len(row.filled) == 1 and re.match(_FILM, row.fields[0]) is not None


def _fields(table: Delimited, text: str, first: int) -> tuple[Any, Any, Any, Any]:
    """Return all the fields of the lines that are not blank, and each line's number, first field and size."""
    lines = pc.split_pattern(table.tidy(text).replace('"', "")[:-1], "\n").values
    lines = pc.utf8_rtrim(lines, table.delimiter + " \t")
    is_filled = np.asarray(pc.not_equal(lines, ""))
    table.file.tally[BLANK] += int((~is_filled).sum())
    lists = pc.split_pattern(lines.filter(is_filled), table.delimiter)
    offsets = lists.offsets.to_numpy()
    fields = pc.utf8_trim_whitespace(lists.flatten())
    return fields, first + np.flatnonzero(is_filled), offsets[:-1], np.diff(offsets)
