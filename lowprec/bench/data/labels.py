"""Labels of 0 and 1, made from numbers or from words."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column, as_text
from lowprec.bench.data.events import DataError, listed, shown
from lowprec.bench.data.numbers import Marks, numbers

_RARE = 0.01
_NO_LABEL = "is no label; every row needs one"


def labels(
    columns: Sequence[Column],
    marks: Sequence[Marks],
    is_rating: bool,
    positive: float | Sequence[str] | None,
    notes: list[str],
) -> NDArray[np.uint8]:
    """Read each file's labels, ratings or words as 0 and 1, by one rule, and note the rule."""
    column = Column.joined(columns)
    if isinstance(positive, Sequence):
        return _from_words(column, positive, notes)
    try:
        values = [numbers(own, mark, words=True) for own, mark in zip(columns, marks, strict=True)]
    except DataError:
        found = _counted(column)[1]
        words = [text for text in found if text and not text.lstrip("+-")[:1].isdecimal()]
        if 2 * sum(found[word] for word in words) <= column.size - found.get("", 0):
            raise
        column.refuse(
            f"holds the words {listed(words)}; "
            "name those that are positives with --positive, with commas between them"
        )
    whole = values[0] if len(values) == 1 else np.concatenate(values)
    return _from_numbers(column, whole, is_rating, positive, notes)


def _from_words(column: Column, positive: Sequence[str], notes: list[str]) -> NDArray[np.uint8]:
    codes, counts = _counted(column)
    found = list(counts)
    if "" in counts:
        column.fail(int((codes == found.index("")).argmax()), _NO_LABEL)
    for word in positive:
        if word.casefold() not in map(str.casefold, found):
            column.refuse(f"lacks {shown(word)}, which --positive names; it holds only {listed(found)}")
    is_chosen = np.array([text.casefold() in map(str.casefold, positive) for text in found])
    chosen = [text for text, is_own in zip(found, is_chosen, strict=True) if is_own]
    others = [text for text in found if text not in chosen]
    notes.append(
        f"A positive has {shown(column.name)} of {' or '.join(map(shown, chosen))}"
        + (f"; the other words are {listed(others)}." if others else ".")
    )
    return is_chosen.astype(np.uint8)[codes]


def _counted(column: Column) -> tuple[NDArray[np.intp], dict[str, int]]:
    """Return each row's place among the distinct texts, and their counts, from the most common down."""
    codes, distinct = column.encoded()
    counts = np.bincount(codes)
    order = np.argsort(-counts, kind="stable")
    texts = as_text(distinct.take(order)).to_pylist()
    return order.argsort()[codes], dict(zip(texts, counts[order].tolist(), strict=True))


def _from_numbers(
    column: Column, values: NDArray[np.float64], is_rating: bool, positive: float | None, notes: list[str]
) -> NDArray[np.uint8]:
    def refuse(is_bad: NDArray[np.bool_], problem: str) -> None:
        if is_bad.any():
            column.fail(int(is_bad.argmax()), problem)

    refuse(np.isnan(values), _NO_LABEL)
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
