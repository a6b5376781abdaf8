"""Cuts events into steps, and says which ids each table looks up in each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lowprec.bench.data import Events
from lowprec.bench.ranks import Ranks

USER, ITEM = 0, 1


class Step(NamedTuple):
    """One batch. Its vectors form a grid, with a line for each feature and then each place in a history."""

    start: int
    ids: list[Tensor]  # for each table
    places: Tensor  # in the flattened grid, for all of those ids in turn
    dense: Tensor
    has_history: Tensor
    labels: Tensor


class Feed:
    """Iterating gives the steps of one pass."""

    def __init__(self, events: Events, batch_size: int, history: int, seed: int, ranks: Ranks) -> None:
        if history and len(events.features) < 2:
            raise ValueError("a model with a history needs two id columns: the user, then the item")
        self.events, self.batch_size, self.history = events, batch_size, history
        self._features = list(events._features.values())
        self._vocabularies, self._is_own = [], []
        for number, feature in enumerate(self._features):
            ids = feature.vocabulary(derived(seed, number))
            self._vocabularies.append(ids // ranks.size)
            self._is_own.append(np.append(ids % ranks.size == ranks.rank, False))  # the last is for code -1

    def distinct_ids(self, table: int) -> int:
        """Return how many ids this rank's part of a table will see."""
        return int(self._is_own[table].sum())

    def ids_per_step(self, table: int) -> int:
        """Return the most ids that a table looks up at once."""
        return min(self.batch_size, len(self.events)) * (1 + self.history * (table == ITEM))

    def __iter__(self) -> Iterator[Step]:
        users = len(self._features[USER].counts) if self.history else 0
        liked = np.full((users + 1, self.history), -1, np.int32)  # the last, for no user, stays empty
        for start in range(0, len(self.events), self.batch_size):
            span = slice(start, start + self.batch_size)
            labels = self.events.labels[span]
            codes, size = [feature.codes[span] for feature in self._features], len(labels)
            recent = liked[codes[USER]] if self.history else np.empty((size, 0), np.int32)
            ids, places = [], []
            for table, own in enumerate(codes):
                wanted, where = own, np.arange(size) + table * size
                if self.history and table == ITEM:
                    wanted = np.append(own, recent.T)
                    where = np.append(where, np.arange(recent.size) + len(codes) * size)
                is_own = self._is_own[table][wanted]
                ids.append(torch.from_numpy(self._vocabularies[table][wanted[is_own]]))
                places.append(where[is_own])
            dense = np.zeros((size, len(self.events.dense)), np.float32)
            for place, column in enumerate(self.events.dense.values()):
                dense[:, place] = column[span]
            dense = np.nan_to_num(np.sign(dense) * np.log1p(np.abs(dense)))
            tensors = (np.concatenate(places), dense, recent >= 0, labels.astype(np.float32))
            yield Step(start, ids, *map(torch.from_numpy, tensors))
            if self.history:  # only now, or a history would give away the labels of its own batch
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
