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
    features = list(events._features.values())
    users = len(features[USER].counts) if history else 0
    liked = np.full((users + 1, history), -1, np.int32)  # the last, for no user, stays empty
    for start in range(0, end, batch_size):
        span = slice(start, min(start + batch_size, end))
        labels = events.labels[span]
        codes, size = [feature.codes[span] for feature in features], len(labels)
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
        yield Step(vocabulary.lookups(wanted, places), start, *map(torch.from_numpy, tensors))
        if history:  # only now, or a history would give away the labels of its own batch
            _remember(liked, codes[USER], codes[ITEM], labels)


def derived(seed: int, *path: int) -> int:
    """Return a seed for one part of a run."""
    return int(np.random.SeedSequence(seed, spawn_key=path).generate_state(1)[0])


def _remember(liked: NDArray[Any], users: NDArray[Any], items: NDArray[Any], labels: NDArray[Any]) -> None:
    is_liked = (labels != 0) & (users >= 0) & (items >= 0)
    users, items = users[is_liked], items[is_liked]
    while len(users):  # each round takes every user's earliest item
        distinct, firsts = np.unique(users, return_index=True)
        liked[distinct] = np.column_stack([items[firsts], liked[distinct, :-1]])
        users, items = np.delete(users, firsts), np.delete(items, firsts)
