"""Runs every job of a comparison."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from lowprec.bench import machine, summary
from lowprec.bench.data.events import Events, fingerprint
from lowprec.bench.folder import Folder
from lowprec.bench.methods import Unavailable
from lowprec.bench.ranks import Ranks, joined
from lowprec.bench.settings import Settings, as_dict, sizes_of
from lowprec.bench.tasks import TASKS, Task, settled
from lowprec.bench.training import Diverged, Job, Point, train

FORMAT_VERSION = 1

_WORTH_COLLECTING = 500_000


def compare(
    events: Events,
    settings: Settings | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = False,
) -> dict[str, Any]:
    """Run a sweep, and return what ``results.json`` holds. Under ``torchrun``, call it on every rank.

    Args:
        events: The data.
        settings: What to run.
        out: A folder for the results, which are saved after each run. ``None`` writes nothing.
        overwrite: Replace results that ``out`` already holds.
        resume: Keep the runs that ``out`` already holds, and make the rest.
        progress: Show a progress bar.

    >>> from lowprec.bench import synthetic
    >>> results = compare(synthetic(2000), Settings(methods=["zch"], precisions=["bf16-sr"]))
    >>> results["runs"][0]["collision_rate"]
    0.0
    """
    if not isinstance(events, Events):
        raise TypeError(
            f"events must come from read, synthetic or Events.from_arrays; got {type(events).__name__}"
        )
    if overwrite and resume:
        raise ValueError("overwrite and resume contradict each other; give one")
    if not isinstance(settings, Settings | None):
        raise TypeError(f"settings must be a lowprec.bench.Settings or None, got {type(settings).__name__}")
    settings = settled(settings or Settings(), events)
    task = TASKS[settings.task](events, settings)
    with joined() as ranks, _isolated(settings.threads):
        results = _blank(events, task, settings, ranks)
        folder = Folder(out, overwrite, resume) if out is not None and ranks.rank == 0 else None
        refusal = None
        try:
            results["runs"] = folder.claim(results) if folder else []
        except (OSError, ValueError) as error:
            refusal = error
        refusal, results["runs"] = ranks.gathered((refusal, results["runs"]))[0]
        if refusal is not None:
            raise refusal
        try:
            _run_all(task, settings, ranks, results, folder, progress and ranks.rank == 0)
            results["complete"] = True
        finally:
            results["summary"] = summary.summarise(results["runs"])
            if folder:
                folder.finish(results)
    return results


def _run_all(
    task: Task,
    settings: Settings,
    ranks: Ranks,
    results: dict[str, Any],
    folder: Folder | None,
    progress: bool,
) -> None:
    # Seeds are outermost, so that a sweep that is cut short still compares like with like.
    jobs = [
        Job(method, precision, size, int(seed))
        for seed in range(settings.seed, settings.seed + settings.seeds)
        for method in settings.methods
        for size in ([None] if method == "unbounded" else sizes_of(settings))
        for precision in settings.precisions
    ]
    jobs = [job for job in jobs if not any(job.key().items() <= run.items() for run in results["runs"])]
    with tqdm(
        total=len(jobs) * task.examples,
        unit=" events",
        unit_scale=True,
        disable=not progress,
        leave=False,
        mininterval=0.1 if progress and sys.stderr.isatty() else 10,  # a log keeps every update
    ) as bar:
        for done, job in enumerate(jobs):
            name = summary.label(job.key(), len(sizes_of(settings)) > 1)
            bar.set_description(name)
            with folder.board(job.key()) if folder else contextlib.nullcontext(lambda *_: None) as log:

                def on_point(point: Point, before: int = done * task.examples, log: Any = log) -> None:
                    bar.update(before + point["events"] - bar.n)
                    log(point, point["events"])

                try:
                    run = train(task, settings, job, ranks, on_point)
                except (Unavailable, Diverged) as reason:
                    results["skipped"].append({**job.key(), "reason": str(reason)})
                else:
                    results["runs"].append(run)
                    log({f"final/{name}": run[name] for name in summary.measures(run)}, task.examples)
            results["summary"] = summary.summarise(results["runs"])
            if folder:
                folder.save(results)
            if results["runs"] and results["runs"][-1]["table_bytes"] > _WORTH_COLLECTING:
                gc.collect()  # or this run's tables would count in the next one's peak


def _blank(events: Events, task: Task, settings: Settings, ranks: Ranks) -> dict[str, Any]:
    features = []
    for name, feature in task.features.items():
        counts = np.sort(feature.counts)[::-1]
        places = np.unique(np.geomspace(1, len(counts), 60).round().astype(int)) if len(counts) else counts
        popularity = {"rank": places.tolist(), "events": counts[places - 1].tolist()}
        features.append({"name": str(name), "distinct_ids": len(counts), "popularity": popularity})
    return {
        "format_version": FORMAT_VERSION,
        "complete": False,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "versions": machine.versions(),
        "settings": {**as_dict(settings), "ranks": ranks.size},
        "data": {
            "name": events.name,
            "events": len(events),
            **task.facts,
            "fingerprint": fingerprint(events),
            "description": events.describe(),
            "features": features,
        },
        "summary": [],
        "skipped": [],
        "runs": [],
    }


@contextlib.contextmanager
def _isolated(threads: int) -> Iterator[None]:
    """Leave the caller's generator and threads as they were, and hide notices that a user cannot act on."""

    def is_news(record: logging.LogRecord) -> bool:
        return "is_fx_tracing" not in str(record.msg)  # torch 2.14 says it of any JaggedTensor

    before, tracer_log = torch.get_num_threads(), logging.getLogger("torch.fx._symbolic_trace")
    torch.set_num_threads(threads)
    tracer_log.addFilter(is_news)
    try:
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"this ZCH\w+ is full")  # the miss rate says so
            warnings.filterwarnings("ignore", "`torch.jit.script` is")  # torchrec's baselines use it
            yield
    finally:
        tracer_log.removeFilter(is_news)
        torch.set_num_threads(before)
