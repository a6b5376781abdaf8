"""One run: a task, learned with one method, precision, size and seed."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec import optim
from lowprec._columns import bytes_text
from lowprec.bench import machine, methods
from lowprec.bench.feed import Lookups, Vocabulary, derived
from lowprec.bench.ledger import Ledger, rates
from lowprec.bench.ranks import Ranks
from lowprec.bench.settings import Part, Settings, name_of, recipe_of
from lowprec.bench.summary import largest_memory
from lowprec.bench.tasks import Task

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

    def __init__(self, events: int) -> None:
        super().__init__(f"it diverged after {events:,} events; lower the learning rate")


class Job(NamedTuple):
    """What sets a run apart from the others in its sweep."""

    method: Part
    precision: str
    capacity: float | None  # None for a table with no bound
    seed: int

    def key(self) -> dict[str, Any]:
        """Return the fields by which results know the run."""
        return {**self._asdict(), "method": name_of(self.method)}


def train(
    task: Task, settings: Settings, job: Job, ranks: Ranks, on_point: Callable[[Point], None]
) -> dict[str, Any]:
    """Run a job and return its record. ``on_point`` gets each point of the curves as it is made."""
    _Learner(task, settings, job, ranks, is_warm_up=True).warm_up()
    at_rest = machine.settled_memory()
    learner = _Learner(task, settings, job, ranks)
    machine.settled_memory()  # tables that were built only to be measured do not count
    machine.reset_peak_memory()
    ledgers = [Ledger(table) for table in learner.tables]
    totals: list[Counter[str]] = [Counter() for _ in ledgers]
    window: Counter[str] = Counter()
    points: list[Point] = []
    seconds = loss = 0.0
    table_bytes = done = 0

    for number, step in enumerate(learner.steps):
        before = [table.find(ids) for table, ids in zip(learner.tables, step.lookups.ids, strict=True)]
        started = time.perf_counter()
        outputs = learner.learn(step)
        seconds += time.perf_counter() - started
        if not outputs.isfinite().all():
            raise Diverged(done)
        for ledger, total, ids, rows in zip(ledgers, totals, step.lookups.ids, before, strict=True):
            counts = ledger.record(ids, rows)
            total.update(counts)
            window.update(counts)
        done += len(outputs)
        loss += task.record(step, outputs)
        if (number + 1) * _WINDOWS // task.step_count > number * _WINDOWS // task.step_count:
            size = done - (points[-1]["events"] if points else 0)
            points.append({"events": done, "log_loss": loss / size, **rates(_sum(ranks.gathered(window)))})
            on_point(points[-1])
            window, loss = Counter(), 0.0
            table_bytes = max(table_bytes, sum(table.nbytes for table in learner.tables))

    peak = machine.peak_memory()
    with torch.no_grad():
        quality = task.quality(learner.model.eval(), learner.vocabulary, learner.read)
    if not all(map(math.isfinite, quality.values())):
        raise Diverged(done)
    loads: list[dict[str, Any]] = ranks.gathered(
        {
            "rank": ranks.rank,
            "lookups": _sum(totals)["lookup"],
            "distinct_ids": sum(map(learner.vocabulary.distinct_ids, range(len(ledgers)))),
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
        for name, *parts in zip(task.features, *by_table, strict=True)
    }
    counts, seconds = _sum([counts for _, counts in tables.values()]), max(load["seconds"] for load in loads)
    return {
        **job.key(),
        "task": settings.task,
        "model": name_of(settings.model),
        "lr": learner.lr,
        **quality,
        **rates(counts),
        **{name: sum(load[name] for load in loads) for name in ("rows", "table_bytes", "optimizer_bytes")},
        **largest_memory(loads),
        "seconds": seconds,
        "examples_per_second": task.examples / seconds,
        "ids_per_second": counts["lookup"] / seconds,
        "tables": [{"feature": name, "rows": rows, **rates(own)} for name, (rows, own) in tables.items()],
        "over_budget": learner.over_budget,
        "ranks": loads,
        "curves": {name: [point[name] for point in points] for name in points[0]},
    }


class _Learner:
    """The tables, the model and their optimizers."""

    def __init__(
        self, task: Task, settings: Settings, job: Job, ranks: Ranks, is_warm_up: bool = False
    ) -> None:
        self._task, self._ranks, self._recipe = task, ranks, recipe_of(settings)
        self.lr = self._recipe.lr[job.precision]
        torch.default_generator.manual_seed(job.seed)
        self.model = task.model()
        self.vocabulary = Vocabulary(list(task.features.values()), job.seed, ranks)
        self.steps = task.steps(self.model, self.vocabulary, job.seed)
        self.over_budget: list[str] = []  # the features for which even one row takes too many bytes
        self.tables = [self._table(settings, job, number, is_warm_up) for number in range(len(task.features))]
        weights = [weight for table in self.tables for weight in table.parameters()]
        self._optimizers = [_OPTIMIZERS[settings.optimizer](weights, lr=self.lr, sparse_step=True)]
        for table in self.tables:
            table.optimizer = self._optimizers[0]
        if own := list(self.model.parameters()):
            self._optimizers.append(torch.optim.Adam(own, lr=settings.dense_lr, fused=True))

    def learn(self, step: Any) -> Tensor:
        """Return the batch's outputs, from before the update that this then makes."""
        loss, outputs = self._task.forward(self.model, step, self._vectors(step.lookups))
        loss.backward()
        for optimizer in self._optimizers:
            optimizer.step()
            optimizer.zero_grad()
        return outputs.detach()

    @torch.no_grad()
    def read(self, lookups: Lookups) -> Tensor:
        """Return vectors as they would be served. This ends training."""
        before = [table.eval().find(ids) for table, ids in zip(self.tables, lookups.ids, strict=True)]
        vectors = self._vectors(lookups)
        for table, ids, rows in zip(self.tables, lookups.ids, before, strict=True):
            if not torch.equal(table.find(ids), rows):
                raise ValueError(
                    f"{type(table).__name__} moved ids while it was being scored; "
                    "its forward must insert only if self.training"
                )
        return vectors

    def warm_up(self) -> None:
        """Compile and load what a run needs, so that none of that is timed."""
        for step in itertools.islice(self.steps, _WARM_UP_STEPS):
            self.learn(step)

    def optimizer_bytes(self) -> int:
        """Return the size of the tables' optimizer state."""
        states = self._optimizers[0].state.values()
        return sum(value.nbytes for state in states for value in state.values() if isinstance(value, Tensor))

    def _vectors(self, lookups: Lookups) -> Tensor:
        found = torch.cat([table(ids) for table, ids in zip(self.tables, lookups.ids, strict=True)])
        vectors = found.new_zeros(lookups.size, self._recipe.dim).index_copy(0, lookups.places, found)
        return self._ranks.combined(vectors)

    def _table(self, settings: Settings, job: Job, number: int, is_warm_up: bool) -> methods.Table:
        name, feature = list(self._task.features.items())[number]
        distinct = len(feature.counts)
        size = job.capacity if settings.rows and job.capacity else round((job.capacity or 1) * distinct)
        spec = methods.TableSpec(
            max(math.ceil(size / self._ranks.size), 1),
            self._recipe.dim,
            *methods.PRECISIONS[job.precision],
            init_range=(-self._recipe.init_range, self._recipe.init_range),
            seed=derived(job.seed, number, self._ranks.rank),
            distinct_ids=self.vocabulary.distinct_ids(number),
            ids_per_step=self._task.ids_per_step(self.model, number),
            ttl=settings.ttl or math.ceil(self._task.step_count / 10),
        )
        method = methods.METHODS[job.method] if isinstance(job.method, str) else job.method
        if is_warm_up:  # small enough to fill up and evict
            return methods.build(
                method, dataclasses.replace(spec, rows=min(spec.rows, 64), distinct_ids=64, ttl=1)
            )
        needed = spec.rows * (4 * spec.dim if settings.equal == "bytes" else methods.row_bytes(spec))
        if needed > (machine.total_memory() or math.inf):
            raise methods.Unavailable(
                f"a table of {bytes_text(needed)} does not fit in this machine's memory"
            )
        if settings.equal == "bytes" and job.capacity is not None:
            table = methods.build_within(method, spec, needed)
            if table.nbytes > needed:
                self.over_budget.append(str(name))
            return table
        return methods.build(method, spec)


def _sum(counters: list[Counter[str]]) -> Counter[str]:
    return sum(counters, Counter())
