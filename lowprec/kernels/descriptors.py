"""What kernels are told of many tables and their batch. Every back end reads these records."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.reference.scaled import dtype_of

FP32, BF16, FP16, INT8, INT4 = range(5)
MAX_SCALED_WIDTH = 8192  # a packed row is encoded from scratch space on the stack
FORMATS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}

PLAIN_TYPES: set[type] = {Tensor, torch.nn.Parameter}  # those whose own memory holds their values


class Descriptor(NamedTuple):
    """A table's rows, as four 8-byte words. A kernel needs nothing else to read or write them."""

    address: int
    codec: int
    num_rows: int
    width: int


class Entries(NamedTuple):
    """Entry ``i`` adds ``scales[i] * values[sources[i]]`` to row ``rows[i]``, unless that is negative."""

    rows: Tensor
    values: Tensor
    sources: Tensor | None = None
    scales: Tensor | None = None


class Batch(NamedTuple):
    """The lookups of several features, one feature after another.

    Feature ``f`` has the ids from ``id_starts[f]`` to ``id_starts[f + 1]``, and its bags likewise.
    Bag ``b`` has the ids from ``offsets[b]`` to ``offsets[b + 1]``. With no offsets, each id is a bag.
    """

    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    id_starts: Sequence[int]
    bag_starts: Sequence[int]


class Layout(NamedTuple):
    """Which table each feature reads. Table ``t`` has those from ``starts[t]`` to ``starts[t + 1]``."""

    starts: tuple[int, ...]
    tables: tuple[int, ...]  # for each feature
    means: tuple[bool, ...]  # for each table: whether its bags are averaged
    is_joined: bool  # whether the features' outputs are the columns of one tensor


@cache
def lone_layout(is_mean: bool) -> Layout:
    """Return the layout of one table with one feature."""
    return Layout((0, 1), (0,), (is_mean,), False)


class Spill(NamedTuple):
    """The first ``size`` of some rows, where only a device knows how many. Nearly always there are none."""

    rows: Tensor  # int32
    size: Tensor

    def listed(self) -> Tensor:
        """Return them as int64, padded with -1. The list is as long as the table, so kernels do without."""
        return self.rows.long().where(torch.arange(len(self.rows), device=self.rows.device) < self.size, -1)


class NewRows(NamedTuple):
    """Rows that start afresh, with the values of their ids. See ``reference.init_rows_``."""

    table: Tensor
    rows: Tensor
    ids: Tensor
    key: int
    bounds: list[float]
    states: Sequence[tuple[Tensor, float]] = ()  # tensors with an entry for each row, and its value
    width: int = 0  # of packed rows
    spill: Spill | None = None  # on a GPU, more rows, each of which is its own id


class RowStart(NamedTuple):
    """How a ZCH table's rows start when they change hands. See ``reference.init_rows_``."""

    table: Tensor
    width: int
    key: int  # of the values of a row that goes to an id
    free_key: int  # and of one that goes to none, for which its own number stands
    bounds: list[float]
    states: Sequence[tuple[Tensor, float]]  # tensors with an entry for each row, and its value

    def of(self, rows: Tensor, ids: Tensor | None, spill: Spill | None = None) -> NewRows:
        """Return the start of ``rows``, for ``ids`` or for none."""
        key, ids = (self.free_key, rows) if ids is None else (self.key, ids)
        return NewRows(self.table, rows, ids, key, self.bounds, self.states, self.width, spill)


Form = tuple[int, torch.dtype, torch.Size] | None


def forms_of(tensors: Iterable[Any]) -> tuple[Form, ...]:
    """Return all that a CPU kernel must know of each tensor, or None for one that it cannot read in place.

    Programs are cached under these, so a table that has moved or grown cannot meet a stale one.
    """
    return tuple(
        [
            (each.data_ptr(), each.dtype, each.shape)
            if type(each) in PLAIN_TYPES and each.is_cpu and each.is_contiguous()
            else None
            for each in tensors
        ]
    )


def described(form: Form, width: int = 0) -> Descriptor | None:
    """Return a table's descriptor, if the CPU's kernels have its format. Packed rows need a ``width``."""
    if form is None:
        return None
    start, dtype, shape = form
    if dtype in FORMATS:
        return Descriptor(start, FORMATS[dtype], shape[0], shape[1:].numel())
    if dtype == torch.uint8 and 0 < width <= MAX_SCALED_WIDTH:
        return Descriptor(start, INT8 if dtype_of(shape[-1], width) == torch.int8 else INT4, shape[0], width)
    return None


def describe(table: Tensor, width: int = 0) -> Descriptor | None:
    """Return the descriptor of a table, or None unless the CPU's kernels can read it in place."""
    return described(forms_of([table])[0], width)
