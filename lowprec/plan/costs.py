"""What one shard costs. Sizes come from the real modules and optimizers, built without memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import torch

from lowprec.distributed.owners import spare_rows
from lowprec.plan.job import OPTIMIZERS, Job, Table
from lowprec.plan.shards import Shard
from lowprec.tables.index import index_bytes
from lowprec.tables.index.interface import MAX_CAPACITY
from lowprec.tables.memory.space import is_paged
from lowprec.tables.policies.admission import Admission, MinCount, sketch_size
from lowprec.tables.policies.eviction import Eviction
from lowprec.tensor.packing import row_form, unless_too_narrow

_ID = 8  # bytes of an id, a length, a row number, an index slot or an eviction score
_FLOAT = 4  # pooled vectors and gradients are fp32 whatever the table stores


class Cost(NamedTuple):
    """The bytes that a rank holds for its tables, then the work of one training step.

    It is a named tuple. docs/plan.md says how each field is counted.

    Attributes:
        weights: The bytes of the vectors, unless they are in files.
        state: The bytes of the optimizer's state, likewise.
        gradients: The bytes of the gradients.
        zch_index: The bytes of the ids, their index, and what eviction and admission keep.
        bytes_moved: The bytes read and written in local memory.
        bytes_sent: The bytes sent to other ranks.
        operations: The arithmetic operations.
    """

    weights: int = 0
    state: int = 0
    gradients: int = 0
    zch_index: int = 0
    bytes_moved: int = 0
    bytes_sent: int = 0
    operations: int = 0

    @property
    def total(self) -> int:
        """All the bytes held."""
        return self.weights + self.state + self.gradients + self.zch_index


def summed(costs: Sequence[Cost]) -> Cost:
    """Add costs up, field by field."""
    return Cost(*map(sum, zip(*costs, strict=True)))


def table_costs(table: Table, shards: list[Shard | None], job: Job) -> list[Cost]:
    """Return what ``table`` costs each rank, including those that only send it ids."""
    counts = Counter(shard for shard in shards if shard is not None)
    messages = {shard: _messages(table, shard, job) for shard in counts}
    to_all = sum(count * messages[shard][0] for shard, count in counts.items())
    costs: dict[Shard | None, Cost] = {None: Cost(bytes_sent=round(to_all))}
    for shard, (to_itself, reply) in messages.items():
        sent = to_all - to_itself + (job.ranks - 1) * reply
        costs[shard] = shard_cost(table, shard, job)._replace(bytes_sent=round(sent))
    return [costs[shard] for shard in shards]


def shard_cost(table: Table, shard: Shard, job: Job) -> Cost:
    """Return the cost of a shard to its own rank, apart from the network."""
    rows, width = shard.shape
    columns, plain = row_form(unless_too_narrow(job.dtype, table.width), width)
    admission, capacity = table.admission, rows + _num_spare(table, shard, job)
    if rows < table.rows and isinstance(admission, MinCount):  # as `lowprec.torchrec.shard` splits it
        counters = -(-sketch_size(admission, table.rows) // min(job.ranks, table.rows))
        admission = replace(admission, counters=counters)
    index = _index_bytes(capacity, table.eviction, admission) if table.zch else 0
    if table.held and job.gradients != "dense" and is_paged((capacity, columns), plain, torch.device("meta")):
        rows = -(-table.held * rows // table.rows)
        room = min(capacity, rows * 3 // 2)  # the index grows by half at a time
        index += _index_bytes(room, table.eviction, None) - _index_bytes(capacity, table.eviction, None)
        index -= torch.int32.itemsize * (room - rows)  # only the rows in use have stamps
    weights = rows * columns * plain.itemsize
    state = _state_bytes((rows, width), job.optimizer, job.state_dtype)

    ids, bags = (job.ranks * count for count in _share(table, shard, job))
    touched = min(ids, -rows * math.expm1(ids * math.log1p(-1 / rows)) if rows > 1 else 1)
    pooled = bags * width * _FLOAT
    gradients = {
        "sparse-step": pooled + 2 * _ID * ids,  # the bags' gradient, and each id's row and bag
        "sparse": touched * (width * _FLOAT + _ID),
        "dense": rows * width * _FLOAT,
    }[job.gradients]
    updated = rows if job.gradients == "dense" else touched

    finding = _ID * (1 + 2 * table.zch + 2 * (table.eviction is not None))
    forward = ids * (finding + weights / rows) + pooled
    backward = ids * width * _FLOAT + (1 if job.gradients == "sparse-step" else 2) * gradients
    moved = forward + backward + 2 * updated * (weights + state) / rows

    rounded = rows * width * (job.dtype != torch.float32) + state * (job.state_dtype.itemsize == 2) / 2
    operations = 2 * ids * width + updated * (width * OPTIMIZERS[job.optimizer].operations + rounded / rows)
    weights, state = (0, 0) if table.storage else (weights, state)
    return Cost(weights, state, round(gradients), index, round(moved), 0, round(operations))


def spare_bytes(table: Table, shard: Shard, job: Job) -> int:
    """Return the bytes of the vectors and state of a ZCH shard's spare rows."""
    if not (rows := _num_spare(table, shard, job)):
        return 0
    columns, plain = row_form(unless_too_narrow(job.dtype, table.width), width := shard.shape[1])
    return rows * columns * plain.itemsize + _state_bytes((rows, width), job.optimizer, job.state_dtype)


def _num_spare(table: Table, shard: Shard, job: Job) -> int:
    return table.zch * min(spare_rows(table.rows, min(job.ranks, table.rows)), table.rows - shard.shape[0])


def _share(table: Table, shard: Shard, job: Job) -> tuple[float, float]:
    """Return how many of one rank's ids fall in a shard, and how many of its bags have one there."""
    chance, (whole, fraction) = shard.shape[0] / table.rows, divmod(table.ids_per_example, 1)
    none_there = (1 - chance) ** whole * (1 - fraction * chance)
    return job.batch_size * table.ids_per_example * chance, job.batch_size * (1 - none_there)


def _messages(table: Table, shard: Shard, job: Job) -> tuple[float, float]:
    """Return the bytes that one rank sends to the holder of a shard in a step, and gets back."""
    ids, bags = _share(table, shard, job)
    sums = bags * (shard.shape[1] + 1) * _FLOAT  # each comes with its number of hits
    return (ids + bags) * _ID + sums, sums  # ids, lengths, and later the gradient of the sums


@lru_cache(maxsize=1024)
@torch.inference_mode(False)
def _state_bytes(shape: tuple[int, ...], name: str, state_dtype: torch.dtype) -> int:
    weight = torch.nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"))
    weight.grad = torch.empty_like(weight)
    optimizer = OPTIMIZERS[name].build([weight], state_dtype=state_dtype)
    optimizer.step()
    return sum(value.nbytes for value in optimizer.state[weight].values() if isinstance(value, torch.Tensor))


def _index_bytes(rows: int, eviction: Eviction | None, admission: Admission | None) -> int:
    if rows > MAX_CAPACITY:  # the plan warns of this, and counts several tables
        full, rest = divmod(rows, MAX_CAPACITY)
        return full * _index_bytes(MAX_CAPACITY, eviction, admission) + _index_bytes(
            rest, eviction, admission
        )
    if not rows:
        return 0
    return index_bytes(rows, eviction, admission)
