"""Cuts events into steps, and says which ids each table looks up in each."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowprec.bench.data import Events
from lowprec.bench.data.events import Feature
from lowprec.bench.ranks import Ranks

USER, ITEM = 0, 1


class Lookups(NamedTuple):
    """What fills a list of ``size`` vectors. Places that no rank fills hold zeros."""

    ids: list[Tensor]  # this rank's, for each table
    places: Tensor  # for all of those ids in turn
    size: int


class Vocabulary:
    """Turns codes into the ids that this rank's tables look up."""

    def __init__(self, features: Sequence[Feature], seed: int, ranks: Ranks) -> None:
        self._ids, self._is_own = [], []
        for number, feature in enumerate(features):
            ids = feature.vocabulary(derived(seed, number))
            self._ids.append(ids // ranks.size)
            self._is_own.append(np.append(ids % ranks.size == ranks.rank, False))  # the last is for code -1

    def distinct_ids(self, table: int) -> int:
        """Return how many ids this rank's part of a table may see."""
        return int(self._is_own[table].sum())

    def lookups(self, codes: Sequence[NDArray[Any]], places: Sequence[NDArray[Any]] = ()) -> Lookups:
        """Look up each table's ``codes``. Without ``places``, their vectors follow one another."""
        is_own = [own[wanted] for own, wanted in zip(self._is_own, codes, strict=True)]
        ids = [each[wanted[own]] for each, wanted, own in zip(self._ids, codes, is_own, strict=True)]
        chosen = np.concatenate(is_own)
        where = np.concatenate(places)[chosen] if places else np.flatnonzero(chosen)
        return Lookups(list(map(torch.from_numpy, ids)), torch.from_numpy(where), len(chosen))


class Step(NamedTuple):
    """One batch. Its vectors form a grid, with a line for each feature and then each place in a history."""

    lookups: Lookups
    start: int
    dense: Tensor
    has_history: Tensor
    labels: Tensor


def in_time_order(
    events: Events, end: int, batch_size: int, history: int, vocabulary: Vocabulary
) -> Iterator[Step]:
    """Yield the steps of one pass over the events before ``end``."""
    liked = _no_history(events, history)
    for span in _spans(0, end, batch_size):
        yield _step(events, span, liked, vocabulary)
        _remember(liked, events, span)  # only now, or a history would give away the labels of its own batch


def in_test_set(events: Events, batch_size: int, history: int, vocabulary: Vocabulary) -> Iterator[Step]:
    """Yield the steps of the test set. Histories stay as training left them."""
    liked, first = _no_history(events, history), len(events) - events.test_size
    for span in _spans(0, first, batch_size):
        _remember(liked, events, span)
    for span in _spans(first, len(events), batch_size):
        yield _step(events, span, liked, vocabulary)


def derived(seed: int, *path: int) -> int:
    """Return a seed for one part of a run."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


def _spans(start: int, end: int, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, end)) for first in range(start, end, size))


def _no_history(events: Events, history: int) -> NDArray[np.int32]:
    """Return room for each user's latest liked items. The last line, for no user, stays empty."""
    users = len(list(events._features.values())[USER].counts) if history else 0
    return np.full((users + 1, history), -1, np.int32)


def _step(events: Events, span: slice, liked: NDArray[np.int32], vocabulary: Vocabulary) -> Step:
    labels, history = events.labels[span], liked.shape[1]
    codes, size = [feature.codes[span] for feature in events._features.values()], len(labels)
    recent = liked[codes[USER]] if history else np.empty((size, 0), np.int32)
    wanted, places = list(codes), [np.arange(size) + table * size for table in range(len(codes))]
    if history:
        wanted[ITEM] = np.append(codes[ITEM], recent.T)
        places[ITEM] = np.append(places[ITEM], np.arange(recent.size) + len(codes) * size)
    dense = np.zeros((size, len(events.dense)), np.float32)
    for place, column in enumerate(events.dense.values()):
        dense[:, place] = column[span]
    dense = np.nan_to_num(np.sign(dense) * np.log1p(np.abs(dense)))
    tensors = (dense, recent >= 0, labels.astype(np.float32))
    return Step(vocabulary.lookups(wanted, places), span.start, *map(torch.from_numpy, tensors))


def _remember(liked: NDArray[np.int32], events: Events, span: slice) -> None:
    if not liked.shape[1]:
        return
    users, items, *_ = (feature.codes[span] for feature in events._features.values())
    labels = events.labels[span]
    is_liked = (labels != 0) & (users >= 0) & (items >= 0)
    users, items = users[is_liked], items[is_liked]
    while len(users):  # each round takes every user's earliest item
        distinct, firsts = np.unique(users, return_index=True)
        liked[distinct] = np.column_stack([items[firsts], liked[distinct, :-1]])
        users, items = np.delete(users, firsts), np.delete(items, firsts)
