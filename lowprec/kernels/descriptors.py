"""What kernels are told of many tables and their batch. Every back end reads these records."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain, pairwise, repeat
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.kernels.reference.scaled import dtype_of
from lowprec.kernels.rules import Rule, Scalars

FP32, BF16, FP16, INT8, INT4 = range(5)
MAX_SCALED_WIDTH = 8192  # a packed row is encoded from scratch space on the stack
FORMATS = {torch.float32: FP32, torch.bfloat16: BF16, torch.float16: FP16}

PLAIN_TYPES = frozenset([Tensor, torch.nn.Parameter])

_form = attrgetter("dtype", "shape", "is_cpu")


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

    starts: Sequence[int]
    tables: Sequence[int]  # for each feature
    means: Sequence[bool]  # for each table: whether its bags are averaged
    is_joined: bool  # whether the features' outputs are the columns of one tensor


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


class Step(NamedTuple):
    """One table's sparse step. See ``reference.sparse_step_``."""

    table: Tensor
    states: list[Tensor]
    entries: Entries
    rule: Rule
    scalars: Scalars
    stream: Sequence[int]  # the words of the noise stream
    nearest: bool


class Descriptors(tuple[Descriptor, ...]):
    """Those of several tables."""

    are_apart: bool  # whether no two of them share memory


def describe(tables: Sequence[Tensor], widths: Iterable[int] = ()) -> Descriptors | None:
    """Return the descriptors of CPU tables, or None unless kernels can read them all in place.

    They are cached under all that they hold, so a table that has moved or grown cannot meet a stale one.
    Packed rows need their ``widths``.
    """
    if not (PLAIN_TYPES.issuperset(map(type, tables)) and all(map(Tensor.is_contiguous, tables))):
        return None
    return _descriptors(tuple(map(_form, tables)), tuple(widths), tuple(map(Tensor.data_ptr, tables)))


@lru_cache(maxsize=1024)
def _descriptors(
    forms: tuple[Any, ...], widths: tuple[int, ...], starts: tuple[int, ...]
) -> Descriptors | None:
    described, spans = [], []
    for (dtype, shape, is_cpu), width, start in zip(forms, chain(widths, repeat(0)), starts, strict=False):
        if is_cpu and dtype in FORMATS:
            described += [Descriptor(start, FORMATS[dtype], shape[0], shape[1:].numel())]
        elif is_cpu and dtype == torch.uint8 and 0 < width <= MAX_SCALED_WIDTH:
            codec = INT8 if dtype_of(shape[-1], width) == torch.int8 else INT4
            described += [Descriptor(start, codec, shape[0], width)]
        else:
            return None
        spans += [(start, start + shape.numel() * dtype.itemsize)]
    result = Descriptors(described)
    result.are_apart = all(end <= start for (_, end), (start, _) in pairwise(sorted(spans)))
    return result
