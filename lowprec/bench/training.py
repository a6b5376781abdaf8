"""One run: a single pass in time order, in which each batch is scored before it is trained on."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec import optim
from lowprec.bench import machine, methods, metrics
from lowprec.bench.data import DataError, Events
from lowprec.bench.feed import Feed, Step, derived
from lowprec.bench.ledger import Ledger, rates
from lowprec.bench.models import MODELS, Batch, Shape
from lowprec.bench.ranks import Ranks
from lowprec.bench.settings import Part, Settings, name_of
from lowprec.bench.summary import largest_memory, size_text

_OPTIMIZERS: dict[str, Any] = {
    "rowwise-adagrad": optim.RowwiseAdagrad,
    "adagrad": optim.Adagrad,
    "sgd": optim.SGD,
}
_WINDOWS = 50
_WARM_UP_STEPS = 4

Point = dict[str, float]


class Diverged(Exception):
    """The model's output is no longer finite."""


class Job(NamedTuple):
    """What sets a run apart from the others in its sweep."""

    method: Part
    precision: str
    capacity: float | None  # None for a table with no bound
    seed: int

    def key(self) -> dict[str, Any]:
        """Return the fields by which results know the run."""
        return {**self._asdict(), "method": name_of(self.method)}


def first_scored(events: Events) -> int:
    """Return where the last fifth starts, or raise if it cannot be scored."""
    first = len(events) * 4 // 5
    tail = events.labels[first:]
    if not 0 < np.count_nonzero(tail) < len(tail):
        raise DataError(
            f"{events.name}: the last fifth of the events ({len(tail):,}) must have both positives and "
            "negatives to be scored; use more data, or check --label and --positive"
        )
    return first


def train(
    events: Events, settings: Settings, job: Job, ranks: Ranks, on_point: Callable[[Point], None]
) -> dict[str, Any]:
    """Run a job and return its record. ``on_point`` gets each point of the curves as it is made."""
    _Learner(events, settings, job, ranks, is_warm_up=True).warm_up()
    at_rest = machine.settled_memory()
    learner = _Learner(events, settings, job, ranks)
    machine.settled_memory()  # tables that were built only to be measured do not count
    machine.reset_peak_memory()
    first, steps = first_scored(events), math.ceil(len(events) / settings.batch_size)
    scored = np.empty(len(events) - first, np.float32)
    ledgers = [Ledger(table) for table in learner.tables]
    totals: list[Counter[str]] = [Counter() for _ in ledgers]
    window: Counter[str] = Counter()
    points: list[Point] = []
    seconds = loss = 0.0
    table_bytes = 0

    for number, step in enumerate(learner.feed):
        before = [table.find(ids) for table, ids in zip(learner.tables, step.ids, strict=True)]
        started = time.perf_counter()
        logits = learner.learn(step).numpy()
        seconds += time.perf_counter() - started
        if not np.isfinite(logits).all():
            raise Diverged(f"it diverged after {step.start:,} events; lower the learning rate")
        for ledger, total, ids, rows in zip(ledgers, totals, step.ids, before, strict=True):
            counts = ledger.record(ids, rows)
            total.update(counts)
            window.update(counts)
        end = step.start + len(logits)
        if end > first:
            scored[max(step.start - first, 0) : end - first] = logits[max(first - step.start, 0) :]
        loss += float(metrics.log_losses(logits, step.labels.numpy()).sum())
        if (number + 1) * _WINDOWS // steps > number * _WINDOWS // steps:
            size = end - (points[-1]["events"] if points else 0)
            points.append({"events": end, "log_loss": loss / size, **rates(_sum(ranks.gathered(window)))})
            on_point(points[-1])
            window, loss = Counter(), 0.0
            table_bytes = max(table_bytes, sum(table.nbytes for table in learner.tables))

    peak = machine.peak_memory()
    loads: list[dict[str, Any]] = ranks.gathered(
        {
            "rank": ranks.rank,
            "lookups": _sum(totals)["lookup"],
            "distinct_ids": sum(map(learner.feed.distinct_ids, range(len(ledgers)))),
            "rows": sum(table.num_rows for table in learner.tables),
            "rows_used": sum(int(ledger.is_owned.sum()) for ledger in ledgers),
            **rates(_sum(totals)),
            "table_bytes": table_bytes,
            "optimizer_bytes": learner.optimizer_bytes(),
            "peak_memory_bytes": peak,
            "added_memory_bytes": max(peak - at_rest, 0) if peak and at_rest else None,
            "seconds": seconds,
        }
    )
    by_table = ranks.gathered(
        [(table.num_rows, total) for table, total in zip(learner.tables, totals, strict=True)]
    )
    tables = {
        name: (sum(rows for rows, _ in parts), _sum([counts for _, counts in parts]))
        for name, *parts in zip(events.features, *by_table, strict=True)
    }
    counts, seconds = _sum([counts for _, counts in tables.values()]), max(load["seconds"] for load in loads)
    return {
        **job.key(),
        "model": name_of(settings.model),
        **metrics.quality(scored, events.labels[first:]),
        **rates(counts),
        **{name: sum(load[name] for load in loads) for name in ("rows", "table_bytes", "optimizer_bytes")},
        **largest_memory(loads),
        "seconds": seconds,
        "examples_per_second": len(events) / seconds,
        "ids_per_second": counts["lookup"] / seconds,
        "tables": [{"feature": name, "rows": rows, **rates(own)} for name, (rows, own) in tables.items()],
        "over_budget": learner.over_budget,
        "ranks": loads,
        "curves": {name: [point[name] for point in points] for name in points[0]},
    }


class _Learner:
    """The tables, the model and their optimizers."""

    def __init__(
        self, events: Events, settings: Settings, job: Job, ranks: Ranks, is_warm_up: bool = False
    ) -> None:
        self._ranks, self._dim = ranks, settings.dim
        torch.default_generator.manual_seed(job.seed)
        make = MODELS[settings.model] if isinstance(settings.model, str) else settings.model
        self.model = make(Shape(len(events.features), len(events.dense), settings.dim))
        self.feed = Feed(events, settings.batch_size, getattr(self.model, "history", 0), job.seed, ranks)
        self.over_budget: list[str] = []  # the features for which even one row takes too many bytes
        self.tables = [
            self._table(settings, job, number, is_warm_up) for number in range(len(events.features))
        ]
        weights = [weight for table in self.tables for weight in table.parameters()]
        self._optimizers = [_OPTIMIZERS[settings.optimizer](weights, lr=settings.lr, sparse_step=True)]
        for table in self.tables:
            table.optimizer = self._optimizers[0]
        if own := list(self.model.parameters()):
            self._optimizers.append(torch.optim.Adam(own, lr=settings.dense_lr, fused=True))

    def learn(self, step: Step) -> Tensor:
        """Return the batch's logits, from before the update that this then makes."""
        size, features = len(step.labels), len(self.tables)
        found = torch.cat([table(ids) for table, ids in zip(self.tables, step.ids, strict=True)])
        grid = found.new_zeros((features + self.feed.history) * size, self._dim).index_copy(
            0, step.places, found
        )
        grid = self._ranks.combined(grid).view(-1, size, self._dim).transpose(0, 1)
        logits = self.model(Batch(grid[:, :features], step.dense, grid[:, features:], step.has_history))
        if logits.shape != step.labels.shape:
            raise ValueError(
                f"a model must return one logit an event, shape ({size},); got {tuple(logits.shape)}"
            )
        F.binary_cross_entropy_with_logits(logits, step.labels, reduction="sum").backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return logits.detach()

    def warm_up(self) -> None:
        """Compile and load what a run needs, so that none of that is timed."""
        for step in itertools.islice(self.feed, _WARM_UP_STEPS):
            self.learn(step)

    def optimizer_bytes(self) -> int:
        """Return the size of the tables' optimizer state."""
        states = self._optimizers[0].state.values()
        return sum(value.nbytes for state in states for value in state.values() if isinstance(value, Tensor))

    def _table(self, settings: Settings, job: Job, number: int, is_warm_up: bool) -> methods.Table:
        events = self.feed.events
        distinct = len(list(events._features.values())[number].counts)
        size = job.capacity if settings.rows and job.capacity else round((job.capacity or 1) * distinct)
        spec = methods.TableSpec(
            max(math.ceil(size / self._ranks.size), 1),
            settings.dim,
            *methods.PRECISIONS[job.precision],
            init_range=(-settings.init_range, settings.init_range),
            seed=derived(job.seed, number, self._ranks.rank),
            distinct_ids=self.feed.distinct_ids(number),
            ids_per_step=self.feed.ids_per_step(number),
            ttl=settings.ttl or math.ceil(len(events) / settings.batch_size / 10),
        )
        method = methods.METHODS[job.method] if isinstance(job.method, str) else job.method
        if is_warm_up:  # small enough to fill up and evict
            return methods.build(
                method, dataclasses.replace(spec, rows=min(spec.rows, 64), distinct_ids=64, ttl=1)
            )
        needed = spec.rows * spec.dim * (4 if settings.equal == "bytes" else spec.dtype.itemsize)
        if needed > (machine.total_memory() or math.inf):
            raise methods.Unavailable(f"a table of {size_text(needed)} does not fit in this machine's memory")
        if settings.equal == "bytes" and job.capacity is not None:
            table = methods.build_within(method, spec, needed)
            if methods.expected_bytes(table) > needed:
                self.over_budget.append(str(events.features[number]))
            return table
        return methods.build(method, spec)


def _sum(counters: list[Counter[str]]) -> Counter[str]:
    return sum(counters, Counter())
