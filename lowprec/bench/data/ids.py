"""Ids, which are compared as text and so never pass through a float."""

import hashlib
import re
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from lowprec.bench.data.columns import Column
from lowprec.bench.data.events import Feature, shown, taken

ABSENT = r"(?i)^(|na|n/a|#n/a|nan|null|none|\\n|<na>)$"
_ROUNDED = r"^-?\d([.,]\d+[eE]\+?|[eE]\+)\d+$"
_LIST = re.compile(r"\[[^][]*\]|\d+([,|] ?\d+)+")
_TOTAL = re.compile("((grand )?totals?|sum):?", re.IGNORECASE)


class Ids(NamedTuple):
    """A column of ids, in the file's order."""

    name: str
    codes: NDArray[np.int32]  # for each row; -1 where it has no id
    size: int  # the number of distinct ids
    kept: NDArray[np.int64] | None
    notes: list[str]

    def feature(self, order: Any) -> Feature:
        """Return the ids in time ``order``."""
        return Feature.of(taken(self.codes, order), self.size, self.kept)


def read_ids(column: Column, keep_ids: bool, place: int) -> Ids:
    """Give each distinct id a code. At ``place`` 0 are the users, and at 1 the items."""
    (codes, distinct), is_user = column.encoded(), place == 0
    if column.is_integer:
        return Ids(column.name, codes, len(distinct), distinct.to_numpy() if keep_ids else None, [])
    if is_user and _TOTAL.fullmatch(column.text(column.size - 1)) and (codes == codes[-1]).sum() == 1:
        column.fail(column.size - 1, "starts a row of totals, which is no event; remove it")
    if (
        is_user
        and column.text(column.size - 1).startswith(("(", "#"))
        and not column.text(0).startswith(("(", "#"))
    ):
        column.fail(column.size - 1, "starts a footer, which is no event; remove it")
    if place < 2:
        _check_are_no_lists(column, distinct[:1000].to_pylist())
    return _merged(column, codes, distinct, keep_ids)


def _check_are_no_lists(column: Column, texts: list[str]) -> None:
    """An id of several parts always has as many. Lists differ in length."""
    lengths = [len(re.split("[,|]", text)) for text in texts if _LIST.fullmatch(text)]
    if 2 * len(lengths) > len(texts) and len(set(lengths)) > 2:
        column.refuse("holds lists of ids; write each id in a row of its own")


def _merged(column: Column, codes: NDArray[np.int32], texts: Any, keep_ids: bool) -> Ids:
    """Give all spellings of an id one code, and an absent id -1."""
    notes, spellings = [], texts
    if not pc.all(pc.string_is_ascii(texts)).as_py():  # accents in either form, and full-width numbers
        narrow = pc.utf8_normalize(texts, "NFKC")
        texts = pc.if_else(pc.utf8_is_decimal(texts), narrow, pc.utf8_normalize(texts, "NFC"))

    def matches(pattern: str) -> NDArray[np.bool_]:
        return pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)

    def first_row(is_chosen: NDArray[np.bool_]) -> int:
        return int(np.argmax(codes == np.argmax(is_chosen)))

    if (is_rounded := matches(_ROUNDED)).any():
        column.fail(first_row(is_rounded), "is an id that was rounded as a float; export ids as text")
    # "NA" among numbers, decimal or hexadecimal, is a missing id. Among words it may be a country.
    is_absent = matches(ABSENT)
    is_other = ~(matches(r"^[+-]?\d+([.,]0+)?$") | is_absent)
    is_decimal = not is_other.any()
    if not is_decimal and is_other.mean() < 0.1 and not matches("^[0-9a-fA-F]*$").all():
        odd = shown(column.text(first_row(is_other)))
        notes.append(
            f"Most ids of {shown(column.name)} are whole numbers, but not {odd}; all are read as text."
        )
    if is_decimal:
        if (is_float := matches(r"^[+-]?\d{16,}[.,]0+$")).any():
            column.fail(
                first_row(is_float), "is an id that may have been rounded as a float; export ids as text"
            )
        texts = pc.replace_substring_regex(texts, r"^\+|[.,]0+$", "")
    else:
        if not (matches("^(0[xX])?[0-9a-fA-F]{6,}$") | is_absent).all():
            is_absent = matches("^$")
        texts = pc.replace_substring(texts, "\u00a0", " ")
    if is_absent.any() or not texts.equals(spellings):
        merged = pc.dictionary_encode(pc.if_else(is_absent, None, texts))
        codes, texts = taken(merged.indices.fill_null(-1).to_numpy(), codes), merged.dictionary

    name = shown(column.name)
    if absent := int(np.count_nonzero(codes < 0)):
        notes.append(f"{name} is empty in {absent:,} rows; they are kept, and look nothing up there.")
    if _has_lookalikes(texts, is_decimal):
        how = "leading zeros" if is_decimal else "letter case or Unicode form"
        notes.append(f"Some ids of {name} differ only in {how}; they count as different ids.")
    kept = None
    if keep_ids:
        kept = _as_integers(texts.to_pylist(), is_decimal, name, notes)
        is_repeat = np.ones(len(kept), bool)
        is_repeat[np.unique(kept, return_index=True)[1]] = False
        if is_repeat.any():
            column.fail(
                first_row(is_repeat), "is the same 64-bit integer as another id; leave out --keep-ids"
            )
    return Ids(column.name, codes, len(texts), kept, notes)


def _has_lookalikes(texts: Any, is_decimal: bool) -> bool:
    if is_decimal:
        folded = pc.utf8_ltrim(texts, "0")
    elif not pc.all(pc.string_is_ascii(texts)).as_py():
        folded = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    elif (folded := pc.ascii_upper(texts)).equals(texts) or pc.ascii_lower(texts).equals(texts):
        return False
    return len(pc.unique(folded)) < len(texts)


def _as_integers(texts: list[str], is_decimal: bool, name: str, notes: list[str]) -> NDArray[np.int64]:
    numbers = None
    if is_decimal and all(len(text) < 100 for text in texts):
        numbers = [int(text) for text in texts]
    elif all(re.fullmatch("(0[xX])?[0-9a-fA-F]{1,16}", text) for text in texts):
        numbers = [int(text, 16) for text in texts]
        notes.append(f"The ids of {name} are read as hexadecimal.")
    if numbers is None or not all(-(2**63) <= number < 2**64 for number in numbers):
        notes.append(f"The ids of {name} are not 64-bit integers, so each is hashed to one; no two met.")
        numbers = [int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) for text in texts]
    elif any(number >= 2**63 for number in numbers):
        notes.append(f"Ids of {name} from 2^63 up keep their 64 bits, as negative int64.")
    return np.array([number % 2**64 for number in numbers], np.uint64).view(np.int64)
