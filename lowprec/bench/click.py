"""The click task: predict each event's label, in time order, before training on it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from lowprec.bench import metrics
from lowprec.bench.data import DataError, Events
from lowprec.bench.feed import ITEM, Lookups, Step, Vocabulary, in_test_set, in_time_order
from lowprec.bench.models import MODELS, Batch, Shape
from lowprec.bench.settings import Settings, recipe_of


class Click:
    """Quality is over the last fifth of the events, which only the last pass reaches, or over a test set."""

    def __init__(self, events: Events, settings: Settings) -> None:
        self._events, self._model, self._recipe = events, settings.model, recipe_of(settings)
        self._first = len(events) - events.test_size if events.test_size else len(events) * 4 // 5
        tail = events.labels[self._first :]
        if not 0 < np.count_nonzero(tail) < len(tail):
            part = "the test set" if events.test_size else "the last fifth of the events"
            raise DataError(
                f"{events.name}: {part} ({len(tail):,}) must have both positives and "
                "negatives to be scored; use more data, check --label and --positive, or use --task retrieval"
            )
        self._scored = np.empty(len(tail), np.float32)  # each run writes all of it
        self._ends = [self._first] * (self._recipe.epochs - 1) + [len(events) - events.test_size]
        self.features = events._features
        self.examples = sum(self._ends)
        self.step_count = sum(math.ceil(end / self._recipe.batch_size) for end in self._ends)
        self.facts: dict[str, Any] = {"first_scored": self._first}
        if events.test_size:
            self.facts["held_out"] = "the given test set"

    def model(self) -> nn.Module:
        make = MODELS[self._model] if isinstance(self._model, str) else self._model
        model = make(Shape(len(self.features), len(self._events.dense), self._recipe.dim))
        if _history(model) and len(self.features) < 2:
            raise ValueError("a model with a history needs two id columns: the user, then the item")
        return model

    def ids_per_step(self, model: nn.Module, table: int) -> int:
        return min(self._recipe.batch_size, len(self._events)) * (1 + _history(model) * (table == ITEM))

    def steps(self, model: nn.Module, vocabulary: Vocabulary, seed: int) -> Iterator[Step]:
        for end in self._ends:
            yield from in_time_order(self._events, end, self._recipe.batch_size, _history(model), vocabulary)

    def forward(self, model: nn.Module, step: Step, vectors: Tensor) -> tuple[Tensor, Tensor]:
        size, features = len(step.labels), len(self.features)
        grid = vectors.view(-1, size, vectors.shape[1]).transpose(0, 1)
        logits = model(Batch(grid[:, :features], step.dense, grid[:, features:], step.has_history))
        if logits.shape != step.labels.shape:
            raise ValueError(
                f"a model must return one logit an event, shape ({size},); got {tuple(logits.shape)}"
            )
        return F.binary_cross_entropy_with_logits(logits, step.labels, reduction="sum"), logits

    def record(self, step: Step, outputs: Tensor) -> float:
        logits, ahead = outputs.numpy(), step.start - self._first
        if ahead + len(logits) > 0:
            self._scored[max(ahead, 0) : ahead + len(logits)] = logits[max(-ahead, 0) :]
        return float(metrics.log_losses(logits, step.labels.numpy()).sum())

    def quality(
        self, model: nn.Module, vocabulary: Vocabulary, read: Callable[[Lookups], Tensor]
    ) -> dict[str, float]:
        if self._events.test_size:
            for step in in_test_set(self._events, self._recipe.batch_size, _history(model), vocabulary):
                self.record(step, self.forward(model, step, read(step.lookups))[1])
        return metrics.quality(self._scored, self._events.labels[self._first :])


def _history(model: nn.Module) -> int:
    return getattr(model, "history", 0)
