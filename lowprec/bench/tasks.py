"""What a run learns, and how it is scored."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from torch import Tensor, nn

from lowprec.bench.click import Click
from lowprec.bench.data import DataError, Events
from lowprec.bench.data.events import Feature
from lowprec.bench.feed import Lookups, Vocabulary
from lowprec.bench.retrieval import Retrieval
from lowprec.bench.settings import Settings, recipe_of


class Task(Protocol):
    """All the runs of a sweep share one."""

    features: dict[str, Feature]  # those that get a table
    examples: int  # in a run, over all epochs
    step_count: int
    facts: dict[str, Any]  # what the results say of how the events were divided

    def model(self) -> nn.Module:
        """Return a new model."""

    def ids_per_step(self, model: nn.Module, table: int) -> int:
        """Return the most ids that a table looks up at once."""

    def steps(self, model: nn.Module, vocabulary: Vocabulary, seed: int) -> Iterator[Any]:
        """Yield a run's batches. Each has its ``lookups``."""

    def forward(self, model: nn.Module, step: Any, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the batch's summed loss, and an output for each example."""

    def record(self, step: Any, outputs: Tensor) -> float:
        """Keep what ``quality`` needs of the outputs, and return their summed log loss."""

    def quality(
        self, model: nn.Module, vocabulary: Vocabulary, read: Callable[[Lookups], Tensor]
    ) -> dict[str, float]:
        """Score the run that has just ended. ``read`` looks vectors up, and changes no table."""


TASKS: dict[str | None, Callable[[Events, Settings], Task]] = {"click": Click, "retrieval": Retrieval}


def settled(settings: Settings, events: Events) -> Settings:
    """Return the settings with the task, the model and the defaults that suit these events."""
    task = settings.task or ("click" if events.has_labels and settings.model != "two-tower" else "retrieval")
    if task == "click" and not events.has_labels:
        raise DataError(
            f"{events.name} has no labels; name their column with --label, or use --task retrieval"
        )
    model = "two-tower" if task == "retrieval" and settings.model == "factor" else settings.model
    settings = dataclasses.replace(settings, task=task, model=model)
    recipe = recipe_of(settings)
    rates = {precision: recipe.lr[precision] for precision in settings.precisions}
    lr = rates if len(set(rates.values())) > 1 else rates[settings.precisions[0]]
    return dataclasses.replace(
        settings,
        epochs=recipe.epochs,
        dim=recipe.dim,
        batch_size=recipe.batch_size,
        init_range=recipe.init_range,
        lr=lr,
    )
