"""Labels of 0 and 1, made from numbers or from words."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column
from lowprec.bench.data.events import DataError
from lowprec.bench.data.numbers import numbers
from lowprec.bench.data.text import listed, shown

_RARE = 0.01


def labels(
    column: Column,
    is_rating: bool,
    positive: float | Sequence[str] | None,
    decimal: str | None,
    notes: list[str],
) -> NDArray[np.uint8]:
    """Read a column of labels, ratings or words as 0 and 1, and note the rule."""
    if isinstance(positive, Sequence):
        return _from_words(column, positive, notes)
    try:
        values = numbers(column, decimal, words=True)
    except DataError:
        found = _counted(column)
        words = [text for text, _ in found.most_common() if text and not text.lstrip("+-")[:1].isdecimal()]
        if 2 * sum(found[word] for word in words) <= column.size - found[""]:
            raise
        raise DataError(
            f"column {shown(column.name)} holds the words {listed(words)}; "
            "name those that are positives with --positive, with commas between them"
        ) from None
    return _from_numbers(column, values, is_rating, positive, notes)


def _from_words(column: Column, positive: Sequence[str], notes: list[str]) -> NDArray[np.uint8]:
    found = [text for text, _ in _counted(column).most_common()]
    column.refuse_empty("is no label; every row needs one")
    for word in positive:
        if word.casefold() not in map(str.casefold, found):
            raise DataError(
                f"--positive names {shown(word)}, but column {shown(column.name)} holds only {listed(found)}"
            )
    chosen = [text for text in found if text.casefold() in map(str.casefold, positive)]
    others = [text for text in found if text not in chosen]
    notes.append(
        f"A positive has {shown(column.name)} of {' or '.join(map(shown, chosen))}"
        + (f"; the other words are {listed(others)}." if others else ".")
    )
    blocks = [np.asarray(pc.is_in(texts, pa.array(chosen))) for _, texts in column]
    return np.concatenate(blocks).astype(np.uint8)


def _counted(column: Column) -> Counter[str]:
    found: Counter[str] = Counter()
    for _, texts in column:
        found.update({each["values"]: each["counts"] for each in pc.value_counts(texts).to_pylist()})
    return found


def _from_numbers(
    column: Column, values: NDArray[np.float64], is_rating: bool, positive: float | None, notes: list[str]
) -> NDArray[np.uint8]:
    def refuse(is_bad: NDArray[np.bool_], problem: str) -> None:
        if is_bad.any():
            column.fail(int(is_bad.argmax()), problem)

    refuse(np.isnan(values), "is no label; every row needs one")
    how = "say where positives start with --positive"
    is_other = (values != 1) & (values != (-1 if values.min() == -1 else 0))
    if positive is not None:
        rule = f"{positive:g} or more"
    elif not is_other.any():
        positive, rule = 1, "1 or true"
    elif not is_rating:
        column.fail(int(((values != 0) & (values != 1)).argmax()), f"is not 0 or 1; {how}")
    else:
        refuse((values < 0) | (values > 10), f"is not on a 5-point or 10-point scale; {how}")
        if (is_high := values > 5).mean() < _RARE:
            refuse(is_high, f"is above 5, unlike nearly all other ratings; correct it, or {how}")
        positive, scale = (8, 10) if is_high.any() else (4, 5)
        rule = f"{positive} or more on a {scale}-point scale"
    notes.append(f"A positive has {shown(column.name)} of {rule}.")
    return (values >= positive).astype(np.uint8)
