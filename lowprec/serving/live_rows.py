"""Reading a live table a little at a time. This is all that freezing knows of a table's insides."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from lowprec.kernels import groups
from lowprec.kernels.descriptors import NewRows
from lowprec.kernels.streams import Purpose, derive
from lowprec.modules.zch_module import TableModule
from lowprec.tables.optimizer_state import plain
from lowprec.tables.start_distribution import Start
from lowprec.tables.zch_table import MappedTable, table_of
from lowprec.tensor.packing import new_rows
from lowprec.tensor.subclass import storage_dtype_of

_T = TypeVar("_T")

# Encoding makes several float32 copies of a piece, which at this size stay in the cache.
_PIECE_ELEMENTS = 2**17
SCAN_ROWS = 2**16


class TableRows(Protocol):
    """All the rows of one table, wherever they are. Row numbers run through all of its shards."""

    dtype: torch.dtype  # the storage
    width: int
    device: torch.device
    num_rows: int
    shard_starts: Sequence[int]  # the bounds of the rows that each shard's fallback reads

    def ids(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows of a ZCH table that are in use, and their ids, on the CPU."""

    def pieces(self, by_id: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield stored vectors: those in use with their ids, or else all with their rows."""


class Checkpoint(NamedTuple):
    """A saved model, as ``freeze`` reads it. Prefixes and keys are those of the model's state dict."""

    contents: Callable[[str, nn.Module], TableRows]  # of the table at a prefix
    values: Callable[[str, Tensor], Tensor]  # for the parameter or buffer at a key, decoded, in its shape
    extra_state: Sequence[tuple[nn.Module, object]]  # of the model's modules that have any


class LocalRows:
    """The rows of a table that is not sharded."""

    def __init__(self, weight: Tensor, table: MappedTable | None = None) -> None:
        self._stored, self._table = stored_rows(weight), table
        self._index = None if table is None else table.index
        self.dtype, self.width, self.device = storage_dtype_of(weight), weight.shape[1], weight.device
        self.num_rows = len(weight)
        self.shard_starts: Sequence[int] = [0, len(weight)]

    def ids(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._index is None:
            return
        for number, occupied in enumerate(self._index.occupied().split(SCAN_ROWS)):
            rows = occupied.nonzero().view(-1) + number * SCAN_ROWS
            yield rows.cpu(), self._index.ids_of(rows).cpu()

    def pieces(self, by_id: bool) -> Iterator[tuple[Tensor, Tensor]]:
        step = piece_rows(self.width)
        if by_id:
            for rows, ids in self.ids():
                for first in range(0, len(rows), step):
                    some = slice(first, first + step)
                    yield ids[some], self._stored.index_select(0, rows[some].to(self.device))
            return
        for first in range(0, len(self._stored), step):
            stored = self._stored[first : first + step]
            rows = torch.arange(first, first + len(stored), device="cpu")
            yield rows, stored if self._table is None else self._table.read(rows)


def read_table(module: Any, work: Callable[[TableRows], _T]) -> _T:
    """Return ``work(contents)``, which sees no change that another thread makes to a ZCH table's ids."""
    if not is_zch(module) or module.weight.is_meta:
        return work(LocalRows(module.weight))
    table = table_of(module)

    def read() -> _T:
        return work(LocalRows(module.weight, table))

    return table.reading(read)


def is_zch(module: Any) -> bool:
    """Return whether ``module`` is a ZCH table, or a shard of one."""
    return isinstance(module, TableModule)


def stored_rows(weight: Tensor) -> Tensor:
    """Return the plain tensor that holds the rows of ``weight``."""
    return plain(weight).detach()


def starting_rows(
    module: Any, seed: int, start: Start | None, dtype: torch.dtype, first: int, count: int
) -> Tensor:
    """Return what some free rows of a ZCH table like ``module`` hold, given what was saved of it."""
    width, key = module.embedding_dim, derive(seed, Purpose.INIT, 1)
    rows, places = new_rows((count, width), dtype, "cpu"), torch.arange(count, device="cpu")
    bounds = (start or table_of(module).start).bounds(dtype)
    groups.start_rows_([NewRows(rows, places, places + first, key, bounds, (), width)])
    return rows


def plain_copy(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the values of a converted weight."""
    return torch.empty(weight.shape, dtype=dtype, device=weight.device).copy_(weight.detach())


def piece_rows(width: int) -> int:
    """Return how many rows to handle at a time."""
    return max(1, _PIECE_ELEMENTS // max(1, width))
