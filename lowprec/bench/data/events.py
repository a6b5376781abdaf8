"""The form in which the testbed holds any data set."""

import hashlib
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

SPREAD_BITS = 50
_CHUNK = 1 << 18


class DataError(ValueError):
    """The data is broken or ambiguous. The message is one line, and names the place."""


def shown(text: str) -> str:
    """Quote text from a file, short and on one line."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(texts: list[str]) -> str:
    """Quote the first few of many texts."""
    return ", ".join(map(shown, texts[:20])) + (f" and {len(texts) - 20:,} more" if len(texts) > 20 else "")


@dataclass(frozen=True)
class Feature:
    """One column of ids.

    Codes count from 0 in order of first appearance, so they do not depend on how ids are spelled.
    """

    codes: NDArray[np.int32]  # for each event; -1 where it has no id
    counts: NDArray[np.int64]  # for each code
    kept: NDArray[np.int64] | None  # the id of each code, unless ids are to be spread

    @classmethod
    def of(cls, codes: NDArray[Any], size: int, kept: NDArray[np.int64] | None) -> "Feature":
        """Renumber ``codes``, which are in time order and below ``size``."""
        firsts, counts = np.full(size + 1, len(codes), np.uint32), np.zeros(size + 1, np.int64)
        for start in range(0, len(codes), _CHUNK):  # the last place of each array is for code -1
            chunk = codes[start : start + _CHUNK].astype(np.intp)
            np.minimum.at(firsts, chunk, np.arange(start, start + len(chunk), dtype=np.uint32))
            np.add.at(counts, chunk, 1)
        order = np.argsort(firsts[:size])[: np.count_nonzero(counts[:size])]
        numbers = np.full(size + 1, -1, np.int32)
        numbers[order] = np.arange(len(order))
        return cls(spilled(taken(numbers, codes)), counts[order], None if kept is None else kept[order])

    def vocabulary(self, seed: int) -> NDArray[np.int64]:
        """Return the id of each code."""
        return spread(np.arange(len(self.counts)), seed) if self.kept is None else self.kept


@dataclass(frozen=True)
class Events:
    """Events in time order. :func:`read`, :func:`synthetic` and :meth:`from_arrays` make them.

    Attributes:
        name: Where they came from.
        labels: 0 or 1 for each event.
        dense: The number columns, by name, with NaN for an empty field.
        notes: What was read, and each choice that was made.
        has_labels: False for a log of what users did, in which every event is a positive.
        has_time: False if nothing says that their order is that of time.
        test_size: How many events, at the end, are a given test set. With 0, a share is held out.
    """

    name: str
    labels: NDArray[np.uint8]
    _features: dict[str, Feature] = field(repr=False)
    dense: dict[str, NDArray[np.float32]] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    has_labels: bool = True
    has_time: bool = True
    test_size: int = 0

    @classmethod
    def from_arrays(
        cls,
        ids: Mapping[str, ArrayLike],
        labels: ArrayLike | None = None,
        *,
        dense: Mapping[str, ArrayLike] | None = None,
        times: ArrayLike | None = None,
        is_test: ArrayLike | None = None,
        keep_ids: bool = False,
        name: str = "arrays",
    ) -> "Events":
        """Build events from columns: integer or text ids, masked where absent, and labels of 0 or 1.

        Args:
            ids: The id columns by name: the user first and the item second, where there are such.
            labels: One for each event. Without them, every event is a positive.
            dense: Columns of numbers for the model, by name.
            times: Numbers or ``datetime64`` to sort by. Without them the order is kept, and retrieval
                holds out events at random.
            is_test: True for each event that is to be scored, and never trained on.
            keep_ids: Use integer ids as they are, without spreading them over 2**50.
            name: What results call the data.

        >>> events = Events.from_arrays({"user": [7, 9, 7]}, [1, 0, 0], times=[3, 1, 2], keep_ids=True)
        >>> events.ids("user").tolist(), events.labels.tolist()
        ([9, 7, 7], [0, 0, 1])
        """
        if not ids:
            raise DataError("ids must hold at least one column")
        targets = np.ones(np.size(next(iter(ids.values())))) if labels is None else np.asarray(labels)
        if targets.ndim != 1 or not np.isin(targets, (0, 1)).all():
            raise DataError("labels must be one column of 0 and 1")
        if np.ma.is_masked(labels) or np.ma.is_masked(times):
            raise DataError("labels and times must have none masked")
        others = "each column must have" if labels is None else "labels have"
        for key, column in [*ids.items(), *(dense or {}).items(), ("times", times), ("is_test", is_test)]:
            if column is not None and np.shape(column) != targets.shape:
                raise DataError(f"{key!r} has shape {np.shape(column)}, but {others} {targets.shape}")
        order: Any = slice(None)
        if times is not None:
            moments = np.asarray(times)
            if moments.dtype.kind not in "iufM" or (moments != moments).any():
                raise DataError("times must be numbers or datetime64, with none missing")
            order = np.argsort(moments, kind="stable")
        test_size = 0
        if is_test is not None:
            flags = np.asarray(is_test)
            test_size = int(np.count_nonzero(flags))
            if not np.isin(flags, (0, 1)).all() or test_size in (0, len(flags)):
                raise DataError("is_test must be true for some events and false for the others")
            order = np.arange(len(flags))[order][np.argsort(flags[order], kind="stable")]
        numbers = {
            key: np.ma.asarray(column, np.float32).filled(np.nan)[order]
            for key, column in (dense or {}).items()
        }
        for key, values in numbers.items():
            if np.isinf(values).any():
                raise DataError(f"{key!r} holds a number that is infinite in float32")
        features = {key: _feature(key, column, order, keep_ids) for key, column in ids.items()}
        return cls(
            name,
            targets.astype(np.uint8)[order],
            features,
            numbers,
            (),
            labels is not None,
            times is not None,
            test_size,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def features(self) -> tuple[str, ...]:
        """The names of the id columns, which :meth:`ids` reads: the user and the item first, if any."""
        return tuple(self._features)

    def ids(self, feature: str, seed: int = 0) -> NDArray[np.int64]:
        """Return each event's id in one column, or -1 where it has none.

        ``seed`` keys the spreading of ids over 2**50. Kept and synthetic ids do not depend on it.
        """
        if feature not in self._features:
            raise KeyError(f"feature must be one of {', '.join(map(repr, self.features))}; got {feature!r}")
        column = self._features[feature]
        return np.append(column.vocabulary(seed), -1)[column.codes]

    def describe(self) -> list[str]:
        """Return lines that say what the events are and how they were made."""
        sizes = ", ".join(f"{name} {len(feature.counts):,}" for name, feature in self._features.items())
        is_spread = any(feature.kept is None for feature in self._features.values())
        share = np.count_nonzero(self.labels) / max(len(self), 1)
        labels = f"{share:.1%} positive" if self.has_labels else "with no labels"
        size = f"{len(self) - self.test_size:,} events" + f" and {self.test_size:,} to test on" * bool(
            self.test_size
        )
        return [
            f"{self.name}: {size}, {labels}.",
            *self.notes,
            f"Distinct ids: {sizes}.",
            f"Ids are spread one-to-one over 2^{SPREAD_BITS}, since public data sets number theirs densely "
            "and production ids are opaque."
            if is_spread
            else "Ids are kept as they are.",
        ]


def fingerprint(events: Events) -> str:
    """Return a digest of all that a result depends on."""
    columns: list[Any] = [events.labels, *events.dense.values()]
    for feature in events._features.values():
        columns += [feature.codes] if feature.kept is None else [feature.codes, feature.kept]
    if events.test_size:
        columns.append(np.array([events.test_size]))
    digest = hashlib.blake2b(digest_size=12)
    for column in columns:
        digest.update(np.ascontiguousarray(column).data)
    return digest.hexdigest()


def spread(numbers: NDArray[Any], seed: int) -> NDArray[np.int64]:
    """Scatter numbers below 2**50 over that range. Each step can be undone, so no two meet."""
    mask = np.uint64(2**SPREAD_BITS - 1)
    ids = numbers.astype(np.uint64)
    for offset, factor in np.random.default_rng(seed).integers(2**SPREAD_BITS, size=(3, 2), dtype=np.uint64):
        ids = (ids + offset) * (factor | np.uint64(1)) & mask
        ids ^= ids >> np.uint64(SPREAD_BITS // 2)
    return ids.astype(np.int64)


def taken(values: NDArray[Any], places: Any) -> NDArray[Any]:
    """Return ``values[places]``. That is slower for narrow ``places``, and ``take`` would widen them all."""
    if isinstance(places, slice):
        return values[places]
    found = np.empty(len(places), values.dtype)
    for start in range(0, len(places), _CHUNK):
        values.take(places[start : start + _CHUNK], out=found[start : start + _CHUNK], mode="wrap")
    return found


def spilled(column: NDArray[Any]) -> NDArray[Any]:
    """Move a long column to a temporary file, so that memory does not grow with the number of columns."""
    if len(column) < _CHUNK:
        return column
    with tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(column).data)
        file.flush()
        return np.asarray(np.memmap(file, column.dtype, "r", shape=column.shape))


def _feature(name: str, column: ArrayLike, order: Any, keep_ids: bool) -> Feature:
    values = np.ma.asarray(column)[order]
    present = ~np.ma.getmaskarray(values)
    if values.dtype.kind not in ("iu" if keep_ids else "iuUSO"):
        wanted = "integers" if keep_ids else "integers or text"
        raise DataError(f"the ids of {name!r} must be {wanted}, got {values.dtype}")
    try:
        distinct, places = np.unique(values.data[present], return_inverse=True)
    except TypeError:
        raise DataError(f"the ids of {name!r} are of mixed types; mask those that are absent") from None
    codes = np.full(len(values), -1, np.int32)
    codes[present] = places
    return Feature.of(codes, len(distinct), distinct.astype(np.int64) if keep_ids else None)
