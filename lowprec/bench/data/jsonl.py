"""JSON Lines, turned into the text that a CSV would hold so that one set of rules reads both."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from lowprec.bench.data.events import DataError
from lowprec.bench.data.text import CUT, Block, open_text, shown

_BLOCK_ROWS = 1 << 14


def _fraction(text: str) -> str:
    """Keep 4.125 from looking like a whole number with a thousands point."""
    return text + "0" if text[-4:-3] == "." and text[-3:].isdecimal() else text


# Numbers stay text, so that no id passes through a float.
_DECODER = json.JSONDecoder(parse_float=_fraction, parse_int=str, parse_constant=str, strict=False)


def is_json(lines: list[str]) -> bool:
    """Say whether a file that starts with these lines is meant as JSON, even under a comment."""
    return re.match(r"""(\s*(#|//|`).*\n)?\s*(\[\s*)?\{\s*["'}]""", "".join(lines)) is not None


class JsonLines:
    """``names`` has the fields of all lines, since any line may lack some. So the file is read twice."""

    def __init__(self, path: Path, limit: int | None) -> None:
        self._path, self._limit = path, limit
        self.tally: Counter[str] = Counter()
        fields: dict[str, Any] = {}
        for _, record in self._records():
            fields.update(record)
        self.names = list(fields)

    def blocks(self, places: list[int]) -> Iterator[Block]:
        """Yield the fields at ``places`` in ``names``. One that a line lacks is empty."""
        names = [self.names[place] for place in places]
        rows = (
            [line, *(_text(record.get(name), name, line) for name in names)]
            for line, record in self._records()
        )
        while block := list(itertools.islice(rows, _BLOCK_ROWS)):
            lines, *columns = zip(*block, strict=True)
            yield Block([pa.array(column, pa.string()) for column in columns], np.array(lines))

    def _records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        self.tally.clear()
        with open_text(self._path) as file:
            rows = 0
            for line, text in enumerate(file, 1):
                if rows == self._limit:
                    if text.strip():
                        self.tally[CUT] = rows
                        return
                elif text.strip():
                    rows += 1
                    yield line, _record(text.strip(), line)
                else:
                    self.tally["blank rows skipped"] += 1


def _record(text: str, line: int) -> dict[str, Any]:
    try:
        record = _DECODER.decode(text)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict):
        raise DataError(
            f"line {line} is not one whole JSON object, as each of JSON Lines must be: {shown(text)}"
        )
    return record


def _text(value: Any, name: str, line: int) -> str:
    if isinstance(value, list | dict):
        kind = "a list" if isinstance(value, list) else "an object"
        raise DataError(
            f"line {line}, column {shown(name)}: it holds {kind}; each row must have one value there"
        )
    return "" if value is None else str(value).strip().encode(errors="backslashreplace").decode()
