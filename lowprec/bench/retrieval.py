"""The retrieval task: find, among all items, those that each user went on to choose."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lowprec.bench.data import Events
from lowprec.bench.feed import ITEM, USER, Lookups, Vocabulary
from lowprec.bench.holdout import hold_out
from lowprec.bench.models import TwoTower
from lowprec.bench.ranking import ranking_quality
from lowprec.bench.settings import Settings, recipe_of

_NEGATIVES = 256


class Step(NamedTuple):
    """One batch. Its vectors are the users', their items' and then the negatives', which all users share."""

    lookups: Lookups
    is_own_item: Tensor  # (events, negatives): where a negative happens to be the event's item


class Retrieval:
    """Each epoch takes the training events in a new order. Quality is measured once, after the last."""

    def __init__(self, events: Events, settings: Settings) -> None:
        recipe = recipe_of(settings)
        self._holdout, self._batch_size = hold_out(events), recipe.batch_size
        self._epochs, size = recipe.epochs, self._holdout.training.shape[1]
        self._candidates = np.unique(self._holdout.training[ITEM])
        self.features = dict(itertools.islice(events._features.items(), 2))
        self.examples = self._epochs * size
        self.step_count = self._epochs * math.ceil(size / recipe.batch_size)
        self.facts: dict[str, Any] = {
            "held_out": self._holdout.rule,
            "training_events": size,
            "scored_pairs": self._holdout.wanted.shape[1],
            "unscored_events": self._holdout.unscored,
            "scored_users": len(np.unique(self._holdout.wanted[USER])),
        }

    def model(self) -> nn.Module:
        return TwoTower(len(self._candidates))

    def ids_per_step(self, model: nn.Module, table: int) -> int:
        return min(self._batch_size, self._holdout.training.shape[1]) + _NEGATIVES * (table == ITEM)

    def steps(self, model: nn.Module, vocabulary: Vocabulary, seed: int) -> Iterator[Step]:
        generator, training = np.random.default_rng(seed), self._holdout.training
        for _ in range(self._epochs):
            order = generator.permutation(training.shape[1])
            for start in range(0, len(order), self._batch_size):
                users, items = training[:, order[start : start + self._batch_size]]
                negatives = self._candidates[generator.integers(len(self._candidates), size=_NEGATIVES)]
                lookups = vocabulary.lookups([users, np.append(items, negatives)])
                yield Step(lookups, torch.from_numpy(items[:, None] == negatives))

    def forward(self, model: nn.Module, step: Step, vectors: Tensor) -> tuple[Tensor, Tensor]:
        size = len(step.is_own_item)
        losses = model(*vectors.split([size, size, _NEGATIVES]), step.is_own_item)
        return losses.sum(), losses

    def record(self, step: Step, outputs: Tensor) -> float:
        return float(outputs.sum())

    def quality(
        self, model: nn.Module, vocabulary: Vocabulary, read: Callable[[Lookups], Tensor]
    ) -> dict[str, float]:
        sizes = [len(feature.counts) for feature in self.features.values()]
        users, items = read(vocabulary.lookups([np.arange(size) for size in sizes])).split(sizes)
        return ranking_quality(users, TwoTower.scaled_items(items), self._holdout.seen, self._holdout.wanted)
