"""The ways of giving ids rows that the testbed compares."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.reference.scaled import INT4
from lowprec.kernels.streams import new_stream
from lowprec.modules.embedding import ZCHEmbedding
from lowprec.tables import optimizer_state
from lowprec.tables.index import index_bytes
from lowprec.tables.index.interface import find
from lowprec.tables.lookups.bags import lone_batch
from lowprec.tables.lookups.group import TableGroup
from lowprec.tables.store import RowStore
from lowprec.tables.zch_table import table_of
from lowprec.tensor import subclass
from lowprec.tensor.convert import new_parameter
from lowprec.tensor.dtypes import Rounding, is_nearest
from lowprec.tensor.packing import converted, new_rows, packing_for, row_form
from lowprec.zch import LFU, LRU, TTL, Adaptive

PRECISIONS: dict[str, tuple[torch.dtype, Rounding]] = {
    "fp32": (torch.float32, "nearest"),
    "bf16": (torch.bfloat16, "nearest"),
    "bf16-sr": (torch.bfloat16, "stochastic"),
    "fp16": (torch.float16, "nearest"),
    "fp16-sr": (torch.float16, "stochastic"),
    "int8": (torch.int8, "nearest"),
    "int8-sr": (torch.int8, "stochastic"),
    "int4": (INT4, "nearest"),
    "int4-sr": (INT4, "stochastic"),
}


class Unavailable(Exception):
    """Raised by a method that cannot run here. Its runs are shown as skipped, with the message."""


@dataclass(frozen=True)
class TableSpec:
    """What a method is asked to build, for one feature.

    Attributes:
        rows: How many rows the table may have.
        dim: The width of a vector.
        dtype: What the vectors are stored as.
        rounding: ``"stochastic"`` or ``"nearest"``.
        init_range: ``(low, high)`` of the starting values.
        seed: The table's own seed.
        distinct_ids: How many ids it will see in the whole stream.
        ids_per_step: The most ids in one lookup.
        ttl: The steps after which a method that expires ids should drop an unused one.
    """

    rows: int
    dim: int
    dtype: torch.dtype
    rounding: Rounding
    init_range: tuple[float, float]
    seed: int
    distinct_ids: int
    ids_per_step: int
    ttl: int


class Table(nn.Module):
    """One feature's table. Calling it with 1-D ids is a training lookup, and gives fp32 vectors.

    A subclass writes ``forward`` and ``find``, and sets ``num_rows``. Retrieval is scored in eval mode,
    where a lookup must give no id a row.

    Attributes:
        num_rows: How many rows it has.
        optimizer: What trains it. The testbed sets this before the first lookup.
    """

    num_rows: int
    optimizer: torch.optim.Optimizer | None = None

    def find(self, ids: Tensor) -> Tensor:
        """Return the row that each id reads now, or -1. Change nothing."""
        raise NotImplementedError

    @property
    def nbytes(self) -> int:
        """The bytes of the vectors and of all bookkeeping."""
        return sum(tensor.nbytes for tensor in (*self.parameters(), *self.buffers()))


class RowTable(Table):
    """A table for any method that maps ids to rows. A subclass writes ``find``, and perhaps ``insert``.

    It holds ``spec.rows`` vectors, in the precision that ``spec`` asks for.

    Attributes:
        spec: The :class:`TableSpec` that it was built from.
    """

    def __init__(self, spec: TableSpec) -> None:
        super().__init__()
        self.spec, self.num_rows = spec, spec.rows
        self._generator = torch.Generator().manual_seed(spec.seed)
        stored = new_rows((spec.rows, spec.dim), spec.dtype, "cpu")
        for chunk in stored.split(1 << 14):
            chunk.copy_(self._drawn(len(chunk)))
        if spec.dtype == torch.float32:
            self._weight = nn.Parameter(stored)
        else:
            packing = packing_for(spec.dtype, spec.dim)
            settings = subclass.Settings(nearest=is_nearest(spec.rounding), packing=packing)
            self._weight = new_parameter(stored, new_stream(spec.seed), settings)

    def insert(self, ids: Tensor) -> Tensor | None:
        """See a step's ids before they are looked up. Return any rows that should start afresh."""
        return None

    def forward(self, ids: Tensor) -> Tensor:
        fresh = self.insert(ids) if self.training else None
        if fresh is not None and len(fresh):
            RowStore.of(self._weight).write(fresh, self._drawn(len(fresh)))
            if self.optimizer is not None:
                optimizer_state.trainer_of(self.optimizer, self._weight).reset(fresh)
        rows = checked_rows(self, ids)
        with no_subclass_functions():
            return TableGroup.alone(self._weight, None, False).read(lone_batch(rows))[0]

    def _drawn(self, count: int) -> Tensor:
        """Return new rows, as they are stored."""
        values = torch.empty(count, self.spec.dim).uniform_(*self.spec.init_range, generator=self._generator)
        return converted(values, self.spec.dim, self.spec.dtype)


class ZCHTable(Table):
    """A :class:`Table` that holds a :class:`~lowprec.ZCHEmbedding`.

    Args:
        spec: What to build.
        policies: Its ``eviction`` and ``admission``.
    """

    def __init__(self, spec: TableSpec, **policies: Any) -> None:
        super().__init__()
        self.num_rows = spec.rows
        self._embedding = ZCHEmbedding(
            spec.rows,
            spec.dim,
            dtype=spec.dtype,
            rounding=spec.rounding,
            init_range=spec.init_range,
            seed=spec.seed,
            **policies,
        )

    def forward(self, ids: Tensor) -> Tensor:
        return self._embedding(ids)

    def find(self, ids: Tensor) -> Tensor:
        return find(table_of(self._embedding).index, ids)

    @property
    def nbytes(self) -> int:
        table = table_of(self._embedding)  # as the planner counts it, with the heap that eviction will add
        _, eviction, admission = table.policies
        return table.store.weight.nbytes + index_bytes(table.capacity, eviction, admission)


class Modulo(RowTable):
    """The hashing trick."""

    def find(self, ids: Tensor) -> Tensor:
        return ids % self.num_rows


class TorchrecTable(RowTable):
    """One of torchrec's managed-collision modules, in front of the same rows as every other method."""

    def __init__(self, spec: TableSpec, kind: str) -> None:
        super().__init__(spec)
        try:
            baselines = importlib.import_module("lowprec.torchrec.managed_collision.baselines")
        except (ImportError, OSError):
            raise Unavailable(
                "it needs a working torchrec; `import lowprec.torchrec` says how to get one"
            ) from None
        self.mapping = getattr(baselines, kind)(spec.rows, spec.ids_per_step)

    def insert(self, ids: Tensor) -> Tensor | None:
        return self.mapping.insert(ids)

    def find(self, ids: Tensor) -> Tensor:
        return self.mapping.find(ids)

    @property
    def nbytes(self) -> int:
        # A batch's scratch space and the list of shards are of fixed size, and would fill a small budget.
        buffers = self.mapping.named_buffers()
        fixed = sum(buffer.nbytes for name, buffer in buffers if "history" in name or "segments" in name)
        return super().nbytes - fixed


def _multi_probe(spec: TableSpec) -> Table:
    if not torch.cuda.is_available():
        raise Unavailable("torchrec's multi-probe ZCH cannot insert on CPU, and there is no CUDA device")
    return TorchrecTable(spec, "MultiProbeZCH")


def _unbounded(spec: TableSpec) -> Table:
    return ZCHTable(dataclasses.replace(spec, rows=max(spec.distinct_ids, 1)))


Method = Callable[[TableSpec], Table]

METHODS: dict[str, Method] = {
    "modulo": Modulo,
    "zch": ZCHTable,
    "zch-adaptive": lambda spec: ZCHTable(spec, eviction=Adaptive()),
    "zch-lru": lambda spec: ZCHTable(spec, eviction=LRU()),
    "zch-lfu": lambda spec: ZCHTable(spec, eviction=LFU()),
    "zch-ttl": lambda spec: ZCHTable(spec, eviction=TTL(spec.ttl)),
    "torchrec-sorted": lambda spec: TorchrecTable(spec, "SortedZCH"),
    "torchrec-mpzch": _multi_probe,
    "unbounded": _unbounded,
}


def build(method: Method, spec: TableSpec) -> Table:
    """Call a method, and check what it returns."""
    table = method(spec)
    if not isinstance(table, Table):
        raise TypeError(f"a method must return a lowprec.bench.Table, got {type(table).__name__}")
    return table


def build_within(method: Method, spec: TableSpec, budget: int) -> Table:
    """Return the largest table that takes at most ``budget`` bytes, or else one of one row."""

    def size(rows: int) -> int:
        return build(method, dataclasses.replace(spec, rows=rows)).nbytes

    low, high = 1, budget // row_bytes(spec) + 1  # the vectors alone rule out `high`
    least, most = size(low), size(high)
    for attempt in itertools.count():
        if high - low <= 1 or least > budget:
            break
        # Sizes are close to linear in rows, so a few guesses do; halving is for those that are not.
        share = (budget - least) / (most - least) if attempt < 8 and most > least else 0.5
        middle = min(max(low + int(share * (high - low)), low + 1), high - 1)
        if (found := size(middle)) <= budget:
            low, least = middle, found
        else:
            high, most = middle, found
    return build(method, dataclasses.replace(spec, rows=low))


def row_bytes(spec: TableSpec) -> int:
    """Return what one stored vector takes."""
    columns, plain = row_form(spec.dtype, spec.dim)
    return columns * plain.itemsize


def checked_rows(table: Table, ids: Tensor) -> Tensor:
    """Return ``table.find(ids)``, made safe for kernels that do not check bounds."""
    rows = table.find(ids)
    if not (isinstance(rows, Tensor) and rows.dtype == torch.int64 and rows.shape == ids.shape):
        raise TypeError(f"{type(table).__name__}.find must return an int64 tensor with a row for each id")
    if len(rows):
        least, most = map(int, rows.aminmax())
        if least < -1 or most >= table.num_rows:
            raise IndexError(
                f"{type(table).__name__}.find returned row {least if least < -1 else most}; "
                f"rows run from 0 to {table.num_rows - 1}, and -1 is a miss"
            )
    return rows.contiguous()
