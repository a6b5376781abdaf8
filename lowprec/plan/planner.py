"""Placing tables on ranks, and adding up what each rank pays."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from lowprec.plan.costs import Cost, shard_cost, spare_bytes, summed, table_costs
from lowprec.plan.job import SHARDINGS, Job, Table, check_choice
from lowprec.plan.report import Plan
from lowprec.plan.shards import Shard, split
from lowprec.tables.index.interface import MAX_CAPACITY

Layout = list[Shard | None]  # one table's shard on each rank


def estimate(
    tables: Iterable[Table | tuple[int, int]],
    *,
    dtype: torch.dtype = torch.bfloat16,
    optimizer: str = "rowwise-adagrad",
    state_dtype: torch.dtype = torch.float32,
    gradients: str = "sparse-step",
    sharding: str = "row",
    ranks: int = 1,
    batch_size: int = 4096,
) -> Plan:
    """Work out what tables cost each rank, beside fp32, without allocating them.

    Args:
        tables: Each is a :class:`Table`, or its ``(rows, width)``.
        dtype: What the weights are stored as. A table that is no larger in bf16 is counted in bf16.
        optimizer: ``"sgd"``, ``"momentum"``, ``"rowwise-adagrad"``, ``"adagrad"``, ``"rowwise-adam"``,
            ``"rowwise-adam-no-momentum"``, ``"adam"``, ``"adamw"`` or ``"amsgrad"``.
        state_dtype: What the optimizer's state is stored as.
        gradients: ``"sparse-step"`` for an optimizer with ``sparse_step=True``, ``"sparse"`` for a table
            built with ``sparse=True``, or ``"dense"``.
        sharding: Split each table by ``"row"`` or ``"column"``, or keep each whole ``"table"`` on one rank.
        ranks: How many processes share the tables.
        batch_size: The examples that each rank brings to a step.

    >>> plan = estimate([(10**10, 64)], ranks=512)
    >>> plan.shards[0]["table0"].shape
    (19531250, 64)
    >>> plan.ranks[0].weights, plan.fp32[0].weights
    (2500000000, 5000000000)
    """
    check_choice("sharding", sharding, SHARDINGS)
    job = Job(dtype, optimizer, state_dtype, gradients, ranks, batch_size)
    named = _completed(tables, sharding)
    layouts = _place(named, job)
    return Plan(
        tables=tuple(named),
        shards=tuple(
            {
                table.name: shard
                for table, layout in zip(named, layouts, strict=True)
                if (shard := layout[rank])
            }
            for rank in range(job.ranks)
        ),
        ranks=_rank_costs(named, layouts, job),
        fp32=_rank_costs(named, layouts, replace(job, dtype=torch.float32, state_dtype=torch.float32)),
        warnings=tuple(_warnings(named, layouts)),
        _job=job,
        disk=_disk_bytes(named, layouts, job),
        spare=_spare_bytes(named, layouts, job),
    )


def _completed(tables: Iterable[Table | tuple[int, int]], sharding: str) -> list[Table]:
    """Give each table a name and a sharding."""
    named: dict[str, Table] = {}
    for number, table in enumerate(tables if isinstance(tables, Iterable) else [None]):
        if isinstance(table, tuple | list) and len(table) == 2:
            table = Table(*table)
        if not isinstance(table, Table):
            raise TypeError(f"tables must be a list of Table objects or (rows, width) pairs, got {tables!r}")
        name = table.name or f"table{number}"
        if name in named:
            raise ValueError(f"two tables are named {name!r}")
        named[name] = replace(table, name=name, sharding=table.sharding or sharding)
    if not named:
        raise ValueError("tables is empty; pass at least one")
    return list(named.values())


def _place(tables: list[Table], job: Job) -> list[Layout]:
    """Split the tables that are split. The others go, largest first, to the rank that holds least."""
    layouts: list[Layout] = []
    whole = []
    for table in tables:
        shape = table.rows, table.width
        if table.sharding == "table":
            layouts.append([None] * job.ranks)
            shard = split(shape, 0, 1)[0]
            whole.append((shard_cost(table, shard, job).total, shard, layouts[-1]))
        else:
            shards = split(shape, 0 if table.sharding == "row" else 1, job.ranks)
            layouts.append([None if 0 in shard.shape else shard for shard in shards])
    if whole:
        loads = sorted((cost.total, rank) for rank, cost in enumerate(_rank_costs(tables, layouts, job)))
        for size, shard, layout in sorted(whole, key=lambda entry: -entry[0]):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + size, rank))
            layout[rank] = shard
    return layouts


def _rank_costs(tables: list[Table], layouts: list[Layout], job: Job) -> tuple[Cost, ...]:
    by_table = [table_costs(table, layout, job) for table, layout in zip(tables, layouts, strict=True)]
    return tuple(map(summed, zip(*by_table, strict=True)))


def _spare_bytes(tables: list[Table], layouts: list[Layout], job: Job) -> tuple[int, ...]:
    by_table = []
    for table, layout in zip(tables, layouts, strict=True):
        sizes = {shard: spare_bytes(table, shard, job) if shard else 0 for shard in set(layout)}
        by_table.append(map(sizes.__getitem__, layout))
    return tuple(map(sum, zip(*by_table, strict=True)))


def _disk_bytes(tables: list[Table], layouts: list[Layout], job: Job) -> tuple[int, ...]:
    sizes = [0] * job.ranks
    for table, layout in zip(tables, layouts, strict=True):
        for rank, cost in enumerate(
            table_costs(replace(table, storage=False), layout, job) if table.storage else ()
        ):
            sizes[rank] += cost.weights + cost.state
    return tuple(sizes)


def _warnings(tables: list[Table], layouts: list[Layout]) -> Iterator[str]:
    for table, layout in zip(tables, layouts, strict=True):
        most = max(shard.shape[0] for shard in layout if shard is not None)
        if table.zch and most > MAX_CAPACITY:
            yield (
                f"{table.name} has {most:,} rows on one rank, and a ZCH table holds at most "
                f"{MAX_CAPACITY:,}; split it by row over {-(-table.rows // MAX_CAPACITY):,} ranks or more"
            )
        if table.held and table.held < table.rows:
            yield (
                f"{table.name} costs only its {table.held:,} ids on the CPU, with sparse gradients; "
                f"on a GPU, or with dense ones, it takes all {table.rows:,} rows at once"
            )
        if table.zch and table.sharding == "column" and len(layout) > 1:
            yield f"{table.name} is split by column, so each shard needs a ZCH index of all its rows"
