"""Formats that would pass for columns of ids, and be misread."""

import re

from lowprec.bench.data.events import DataError

_NUMBER = r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?"
# One label; or several or none, if two entries follow, since a row of a CSV may end in " 12:30".
_LABELS = rf"(?:{_NUMBER}\s+|(?:\d+(?:,\d+)+\s+)?(?=\S+\s+\S+:))"
_PAIRS = "write the label and each field's id as columns of a CSV"
_FORMATS = (
    (
        rf"{_LABELS}(?:(?:\d+|qid):{_NUMBER}(?:\s+|$))+(?:#.*)?",
        "libsvm's format, of index:value pairs",
        _PAIRS,
    ),
    (
        rf"{_LABELS}(?:\d+:\d+:{_NUMBER}(?:\s+|$))+(?:#.*)?",
        "libffm's format, of field:index:value triples",
        _PAIRS,
    ),
    (
        r'(?:[^\t,]*[\t,]){4}"?(?:\w+-[01](?: \w+-[01])+|N\d+-[01]|N\d+(?: N\d+)+)"?',
        "MIND's behaviors.tsv, with a list of impressions in each row",
        "write a row for each impression, with its user, item, label and time",
    ),
)


def refuse_foreign(lines: list[str]) -> None:
    """Raise, naming the format, if most of a file's first ``lines`` are in one of them."""
    # A libsvm row may be a label alone, which says nothing either way.
    rows = [row for row in map(str.strip, lines) if not re.fullmatch(rf"|#.*|{_NUMBER}", row)]
    for pattern, name, remedy in _FORMATS:
        if 2 * sum(re.fullmatch(pattern, row) is not None for row in rows) > len(rows):
            raise DataError(f"this is {name}, which the testbed does not read; {remedy}")
