"""A finished plan, as data and as text."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from lowprec._columns import aligned, bytes_text, count_text
from lowprec.kernels.reference.scaled import INT4
from lowprec.plan.costs import Cost, summed
from lowprec.plan.job import Job, Table
from lowprec.plan.shards import Shard

DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int8: "int8",
    INT4: "int4",
}

_T = TypeVar("_T")
_COLUMNS = {
    "weights": "weights",
    "state": "state",
    "gradients": "gradients",
    "zch_index": "ZCH index",
    "total": "total",
    "bytes_moved": "moved/step",
    "bytes_sent": "sent/step",
    "operations": "ops/step",
}


@dataclass(frozen=True)
class Plan:
    """What :func:`estimate` returns. Printing it gives the report.

    Attributes:
        tables: The tables, each with its name and sharding filled in.
        shards: For each rank, the ``shape`` and ``stride`` of what it holds, by table name.
        ranks: Each rank's :class:`Cost`.
        fp32: The same for fp32 weights and state, with the same shards.
        warnings: What to know before building this.
        disk: The bytes that each rank keeps in files.
        spare: The bytes of the spare rows of each rank's ZCH shards, with their state, beyond its total.
    """

    tables: tuple[Table, ...]
    shards: tuple[dict[str, Shard], ...]
    ranks: tuple[Cost, ...]
    fp32: tuple[Cost, ...]
    warnings: tuple[str, ...]
    _job: Job = field(repr=False)
    disk: tuple[int, ...] = ()
    spare: tuple[int, ...] = ()

    def __str__(self) -> str:
        job, name = self._job, DTYPE_NAMES[self._job.dtype]
        peak, fp32_peak = (max(cost.total for cost in costs) for costs in (self.ranks, self.fp32))
        lines = [
            f"{name} weights, {job.optimizer} with {DTYPE_NAMES[job.state_dtype]} state, {job.gradients} "
            f"gradients, {job.ranks:,} rank{'s' * (job.ranks > 1)} x {job.batch_size:,} examples a step",
            "",
            *aligned(list(_shard_rows(self)), 6),
            "",
            *aligned(list(_cost_rows(self)), 2),
            "",
            f"The fullest rank holds {bytes_text(peak)}, {peak / fp32_peak:.0%} of the "
            f"{bytes_text(fp32_peak)} that it would in fp32.",
        ]
        if any(self.spare):
            lines.append(f"The spare rows of its ZCH shards may add up to {bytes_text(max(self.spare))}.")
        if any(self.disk):
            lines.append(
                f"A rank also keeps up to {bytes_text(max(self.disk))} in files, which free memory caches."
            )
        return "\n".join(lines + [f"Warning: {warning}." for warning in self.warnings])


def as_json(plan: Plan) -> dict[str, Any]:
    """Return a plan as plain data, with an entry for each rank."""

    def fields(cost: Cost) -> dict[str, int]:
        return {name: getattr(cost, name) for name in _COLUMNS}

    ranks = [
        {
            "rank": rank,
            "shards": {name: shard._asdict() for name, shard in shards.items()},
            **fields(plan.ranks[rank]),
            "fp32": fields(plan.fp32[rank]),
            **({"spare": plan.spare[rank]} if any(plan.spare) else {}),
            **({"disk": plan.disk[rank]} if any(plan.disk) else {}),
        }
        for rank, shards in enumerate(plan.shards)
    ]
    return {"ranks": ranks, "warnings": list(plan.warnings)}


def _shard_rows(plan: Plan) -> Iterator[list[str]]:
    yield ["table", "size", "sharding", "ranks", "local shape", "stride"]
    for table in plan.tables:
        start = [table.name, f"{table.rows:,} x {table.width:,}", str(table.sharding)]
        for ranks, shard in _runs(shards.get(table.name) for shards in plan.shards):
            if shard is not None or table.sharding != "table":
                yield [*start, ranks, *(map(str, shard) if shard else ["empty", ""])]
                start = [""] * len(start)


def _cost_rows(plan: Plan) -> Iterator[list[str]]:
    yield ["each of ranks", "", *_COLUMNS.values()]
    groups = list(_runs(zip(plan.ranks, plan.fp32, strict=True)))
    if len(plan.ranks) > 1:
        groups.append(("all together", (summed(plan.ranks), summed(plan.fp32))))
    for ranks, (own, fp32) in groups:
        yield [ranks, DTYPE_NAMES[plan._job.dtype], *_cells(own)]
        if plan.ranks != plan.fp32:
            yield ["", "fp32", *_cells(fp32)]


def _cells(cost: Cost) -> list[str]:
    return [(count_text if name == "operations" else bytes_text)(getattr(cost, name)) for name in _COLUMNS]


def _runs(by_rank: Iterable[_T]) -> Iterator[tuple[str, _T]]:
    """Yield each run of ranks that have the same value, and the value."""
    first = 0
    for value, run in itertools.groupby(by_rank):
        last = first + len(list(run)) - 1
        yield str(first) if first == last else f"{first}-{last}", value
        first = last + 1
