"""JSON Lines, turned into the text that a CSV would hold so that one set of rules reads both."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lowprec.bench.data.columns import Block
from lowprec.bench.data.events import DataError, shown
from lowprec.bench.data.roles import has_item, key
from lowprec.bench.data.text import BLANK, TextFile

# Numbers stay text, so that no id passes through a float.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str, strict=False)

Record = dict[str, Any]


def is_json(lines: list[str]) -> bool:
    """Say whether a file that starts with these lines is meant as JSON, even under a comment."""
    return re.match(r"""(\s*(#|//|`).*\n)?\s*(\[\s*)?\{\s*["'}]""", "".join(lines)) is not None


class JsonLines:
    """A line is an event, or holds a list of them, as OTTO's sessions do.

    Attributes:
        names: The fields of the first lines, and of as many more as it takes to meet those in ``named``.
            Later ones are added as the blocks are read.
        nested: The field that lists a line's events, if there is one.
        sample: The first values of each field.
    """

    def __init__(self, file: TextFile, named: Sequence[str]) -> None:
        self._file, self._fields = file, dict[str, Any]()
        head = _records("".join(file.head), 1, lenient=True)
        self.nested = _list_of_events([record for _, record in head])
        events = [event for _, event in self._events(head)]
        lacking, line = {key(name) for name in named if not name.isdecimal()}, 1
        for text in file.texts():
            if self._fields and lacking <= set(map(key, self._fields)):
                break
            self._events(_records(text, line, lenient=True))
            line += text.count("\n")
        self.sample = [[_text(event.get(name)) for event in events] for name in self._fields]
        file.tally.clear()

    @property
    def names(self) -> list[str]:
        return list(self._fields)

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        """Yield the fields at ``places`` in ``names``. One that an event lacks is empty."""
        names = [self.names[place] for place in places]

        def parse(text: str, line: int) -> Block:
            records = _records(text, line)
            self._file.tally[BLANK] += text.count("\n") - len(records)
            events = self._events(records)
            lines = np.array([line for line, _ in events], np.int64)
            return Block([_column(events, name) for name in names], lines)

        return self._file.blocks(0, parse)

    def _events(self, records: list[tuple[int, Record]]) -> list[tuple[int, Record]]:
        events = records
        if self.nested is not None:
            events = []
            for line, record in records:
                listed = record.get(self.nested) or []
                if not isinstance(listed, list) or not all(isinstance(event, dict) for event in listed):
                    raise DataError(f"line {line}: {shown(self.nested)} is no list of objects, as in OTTO")
                shared = {name: value for name, value in record.items() if name != self.nested}
                events += [(line, shared | event) for event in listed]
                self._file.tally["lines with no events"] += not listed
        for _, event in events:
            self._fields.update(event)
        return events


def _records(text: str, first: int, lenient: bool = False) -> list[tuple[int, Record]]:
    """Decode lines. If ``lenient``, stop at a broken one below the first, which may be past the limit."""
    records = []
    for line, own in enumerate(text.split("\n"), first):
        if own := own.strip():
            try:
                record, end = _DECODER.raw_decode(own)
            except (ValueError, RecursionError):
                record, end = None, 0
            if end == len(own) and isinstance(record, dict):
                records.append((line, record))
            elif lenient and records:
                break
            else:
                raise DataError(
                    f"line {line} is not one whole JSON object, as each of JSON Lines must be: {shown(own)}"
                )
    return records


def _list_of_events(records: list[Record]) -> str | None:
    """Return the field that holds a list of objects, if the lines themselves name no item."""
    lists = {
        name: None
        for record in records
        for name, value in record.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if len(lists) != 1 or has_item({name for record in records for name in record} - lists.keys()):
        return None
    return next(iter(lists))


def _column(events: list[tuple[int, Record]], name: str) -> Any:
    values = [event.get(name, "") for _, event in events]
    if not all(type(value) is str and value.isascii() for value in values):
        for (line, _), value in zip(events, values, strict=True):
            if isinstance(value, list | dict):
                kind = "a list" if isinstance(value, list) else "an object"
                raise DataError(
                    f"line {line}, column {shown(name)}: it holds {kind}; each row must have one value there"
                )
        values = list(map(_text, values))
    return pa.array(values, pa.string())


def _text(value: Any) -> str:
    return "" if value is None else str(value).encode(errors="backslashreplace").decode()
