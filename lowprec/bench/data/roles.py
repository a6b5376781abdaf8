"""Which columns are the user, the item, the label and the time."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from lowprec.bench.data import kinds
from lowprec.bench.data.events import DataError, listed, shown

CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_IDS = [f"C{number}" for number in range(1, 27)]
CRITEO = ["label", *CRITEO_DENSE, *CRITEO_IDS]
HOW = "name them with --ids, and --label and --time if there are such"

# A name is a noun, perhaps with a word for an id. Patterns match it as key() or as _words() spells it.
_ID = "(unique_?)?(id|idx|index|key|no|nr|num|number|code|uuid|guid|hash|token)"
_SURE_ID = "(id|uuid|guid|hash)"  # after other words, as in follow_user_num, a number is a count
_PEOPLE = (
    "(user|usr|customer|cust|visitor|client|member|account|buyer|shopper|consumer|reviewer|listener|reader|"
    "viewer|player|subscriber|student|learner|worker|person|profile|household)"
)
_VISITS = "(session|visit|basket|cart|order|invoice|transaction|playlist|device|cookie)"
_THINGS = (
    "(item|product|prod|article|goods|stock|sku|listing|offer|movie|film|video|show|anime|song|track|music|"
    "book|game|app|news|story|post|content|recipe|course|job|business|venue|place|poi|hotel|restaurant|ad)"
)
_CONTEXTS = (
    "(category|cat|cate|channel|type|event|review|rating|row|record|log|request|impression|store|tag|genre|"
    "brand|seller|vendor|author|campaign|country|city|region|language)"
)

# Each role's names. A later pattern is tried only if no column has an earlier one.
_USERS = (
    "user(id)?",
    "reviewerid",
    f"{_PEOPLE}{_ID}|id{_PEOPLE}|uid",
    f".+_{_PEOPLE}_?{_SURE_ID}",
    "session(id)?",
    _PEOPLE,
    f"{_PEOPLE}name",
    f"(.+_)?{_VISITS}_?{_ID}|sid",
)
_ITEMS = (
    "(item|movie)(id)?|videoid",
    "asin",
    f"{_THINGS}{_ID}|id{_THINGS}|sku|isbn(1[03])?|iid|aid",
    f".+_({_THINGS}_?{_SURE_ID}|asin|sku|isbn)",
    _THINGS,
    f"{_THINGS}(name|title)",
    f"(artist|album|location|page){_ID}?",
)
_LABELS = ("(user|my)?rating|label|isclick|click|clicked", "overall|stars")
_OTHER_RATINGS = "(.+_)?(rating|stars)|(review_)?score"
_OTHER_CLICKS = ".+_label|is_?clicked|clk|target"
_ACTIONS = "(behaviou?r|event|action|interaction)(type|name)?"
_TIMES = ("timestamp", "timems", "ratingtimestamp", "unixreviewtime", "datetime", "time|date")
_TIME_WORD = r".*(time|date|stamp|epoch|created).*|(.+_)?(ts|dt|dat|day|at|t)(_.+)?"
_DAY_WORD = "(.+_)?(dat|date|datetime)(_.+)?"
# Such a column describes the user or the item, and not the event.
_ATTRIBUTE = (
    r"(.+_)?(avg|average|mean|num|count|total|dob|born|since|first|last"
    r"|(birth|release|publi|upload|sign_?up|regist|join|expir|launch)[a-z]*)(_.+)?"
)
_TYPE = re.compile(
    r"(?<=\S)\s*:\s*(token|float|double|u?int|integer|long|number|str|string|text|bool|boolean|category|"
    r"date|datetime|timestamp)\d*(_seq)?\s*$",
    re.IGNORECASE,
)


class Wanted(NamedTuple):
    """The columns that the user named, by name or by number from 1."""

    ids: Sequence[str]
    label: str | None
    time: str | None
    dense: Sequence[str]
    file_order: bool
    positive: float | Sequence[str] | None

    @property
    def named(self) -> list[str]:
        return [name for name in (*self.ids, self.label, self.time, *self.dense) if name is not None]


class Roles(NamedTuple):
    """The columns to read, by their places in ``names``."""

    names: list[str]
    ids: list[int]
    label: int | None
    time: int | None
    dense: list[int]
    notes: list[str]

    @property
    def used(self) -> list[int]:
        return [place for place in (*self.ids, self.label, self.time, *self.dense) if place is not None]

    @property
    def has_ratings(self) -> bool:
        return self.label is not None and _is(self.names[self.label], ".*(rating|stars).*|overall|.*score")


def assign(names: list[str], sample: Sequence[Sequence[str]], wanted: Wanted) -> Roles:
    """Give columns their roles: as the user says, and otherwise by their names and their first values."""
    columns = _Columns(names, sample)
    is_criteo = has_names(names, CRITEO)
    ids = [columns.named(name) for name in wanted.ids or (CRITEO_IDS if is_criteo else ())]
    dense = [
        columns.named(name) for name in wanted.dense or (CRITEO_DENSE if is_criteo and not wanted.ids else ())
    ]
    label, time = (None if name is None else columns.named(name) for name in (wanted.label, wanted.time))
    ids = ids or columns.user_and_item()
    for place in ids:
        if (typed := _TYPE.search(names[place])) and typed[2]:
            raise DataError(f"column {shown(names[place])} holds lists; each row must have one id there")
    if label is None:
        label = columns.label(isinstance(wanted.positive, Sequence))
    if time is None and not wanted.file_order:
        time = columns.time(by_values=not is_criteo)
    roles = Roles(names, ids, label, time, dense, columns.notes)
    for place, count in Counter(roles.used).items():
        if count > 1:
            raise DataError(f"column {shown(names[place])} is given two parts; name it once")
    return roles


def key(name: str) -> str:
    """Return a name without what does not matter in it: letter case, punctuation and a type."""
    return re.sub(r"[\W_]", "", _TYPE.sub("", name).casefold()) or name


def has_names(names: Iterable[str], wanted: Iterable[str]) -> bool:
    """Say whether all of ``wanted`` are among ``names``."""
    return set(map(key, wanted)) <= set(map(key, names))


def has_item(names: Iterable[str]) -> bool:
    """Say whether one of these names is an item's."""
    return any(_is(name, pattern) for name in names for pattern in _ITEMS)


def is_name(text: str) -> bool:
    """Say whether a field is surely a column's name, and no value."""
    return _is(text, "|".join([*_USERS[:3], "session(id)?", *_ITEMS[:3], *_LABELS]))


class _Columns:
    """Hands out each column once."""

    def __init__(self, names: list[str], sample: Sequence[Sequence[str]]) -> None:
        self._names, self._sample = names, sample
        self._taken: set[int] = set()
        self.notes: list[str] = []

    def named(self, name: str) -> int:
        places = [place for place, own in enumerate(self._names) if own == name]
        places = places or [place for place, own in enumerate(self._names) if key(own) == key(name)]
        if not places and name.isdecimal() and 1 <= int(name) <= len(self._names):
            places = [int(name) - 1]
        if not places:
            raise DataError(f"there is no column {shown(name)}; the columns are {listed(self._names)}")
        return self._only(places, f"be {shown(name)}; pick one by its number")

    def user_and_item(self) -> list[int]:
        user = self._first(map(self._matching, _USERS), "be the user; choose with --ids")
        item = self._first(map(self._matching, _ITEMS), "be the item; choose with --ids")
        for role, place, patterns in (("user", user, _USERS[:5]), ("item", item, _ITEMS[:4])):
            if place is not None and (rivals := self._matching("|".join(patterns))):
                self.notes.append(
                    f"The {role} is {shown(self._names[place])}. "
                    f"To take {' or '.join(shown(self._names[rival]) for rival in rivals)}, pass --ids."
                )
        # If only one of the two has a known noun, the other is the one column of ids that is left.
        known = self._matching("|".join([*_USERS, *_ITEMS, f"(.+_)?{_CONTEXTS}_?{_ID}"]))
        others = [place for place in self._matching(r".+_(id|idx|uuid)|[a-z]{3,}id") if place not in known]
        others = [place for place in others if kinds.mostly(self._sample[place], kinds.is_id)]
        if user is None and item is not None:
            user = self._first([others], "be the user; choose with --ids")
        elif item is None and user is not None:
            item = self._first([others], "be the item; choose with --ids")
        if user is None or item is None:
            raise DataError(f"cannot tell the user and item columns among {listed(self._names)}; {HOW}")
        return [user, item]

    def label(self, are_words: bool) -> int | None:
        ranked = list(map(self._matching, _LABELS))
        if are_words:
            types = self._fitting("type", lambda text: not kinds.is_number(text))
            ranked = [self._matching(_ACTIONS), *ranked, types]
        ranked.append(
            self._fitting(_OTHER_RATINGS, kinds.is_rating) + self._fitting(_OTHER_CLICKS, kinds.is_binary)
        )
        return self._first(ranked, "be the label; choose with --label")

    def time(self, by_values: bool) -> int | None:
        ranked = list(map(self._matching, _TIMES))
        # A column called "time" may hold how long the event took.
        is_unsure = not any(ranked[:-1]) and not self._fitting(_TIMES[-1], kinds.is_time)
        if by_values and is_unsure:
            times = self._fitting(_TIME_WORD, kinds.is_time) + self._fitting(_DAY_WORD, kinds.is_serial_day)
            # Without a header, there is no telling the day of an event from a birthday.
            ranked = [sorted({*ranked[-1], *times, *self._fitting(r"(?!column_?\d+$).*", kinds.is_date)})]
        return self._first(ranked, "be the time; choose with --time, or pass --file-order")

    def _matching(self, pattern: str) -> list[int]:
        names = enumerate(self._names)
        return [place for place, name in names if place not in self._taken and _is(name, pattern)]

    def _fitting(self, pattern: str, fits: Callable[[str], bool]) -> list[int]:
        """Return the columns that have such a name and such values."""
        places = [place for place in self._matching(pattern) if not _is(self._names[place], _ATTRIBUTE)]
        # The odd empty field must not hide a column, but one that is mostly empty is not meant.
        filled = {place: [text or "-" for text in self._sample[place]] for place in places}
        return [place for place in places if kinds.mostly(filled[place], fits)]

    def _first(self, ranked: Iterable[list[int]], doubt: str) -> int | None:
        return next((self._only(places, doubt) for places in ranked if places), None)

    def _only(self, places: list[int], doubt: str) -> int:
        if len(places) > 1:
            *most, last = (f"{place + 1} ({shown(self._names[place])})" for place in places[:10])
            raise DataError(f"columns {', '.join(most)} and {last} could each {doubt}")
        self._taken.add(places[0])
        return places[0]


def _is(name: str, pattern: str) -> bool:
    return any(re.fullmatch(pattern, spelling) for spelling in (key(name), _words(name)))


def _words(name: str) -> str:
    """Spell ``anonUserID`` as ``anon_user_id``."""
    spaced = re.sub(r"(?<=[a-z\d])(?=[A-Z])", " ", _TYPE.sub("", name))
    return "_".join(re.findall(r"[^\W_]+", spaced.casefold()))
