"""From the gradients of a lookup's outputs to those of its tables, each as a record that a step can read.

A record is ``Entries`` and a factor in seven words, so a step needs only its address.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from numba import float32, float64, int64, uint8
from torch import Tensor

from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, Width, inlined
from lowprec.kernels.cpu.launch import Kernel, Program, address, packed, stage, words
from lowprec.kernels.cpu.lookup import LEAST_STREAMED, OutputPlace, places_of, put, span_of
from lowprec.kernels.cpu.simd import LANES, address_of, atomic_read, fence, load, pointer_at, prefetch, store
from lowprec.kernels.descriptors import Batch, Entries, Layout
from lowprec.kernels.memory import scratch

_ROWS, _COUNT, _VALUES, _NUM_VALUES, _SOURCES, _SCALES, _FACTOR, _RECORD_WORDS = range(8)
_LEAST_BROUGHT, _MOST_BROUGHT = 2**17, 2**22  # bytes: fewer are still in the cache, and more would not stay
_ONE = 0x3FF << 52  # as a float64
DENSE = -1  # `num_values` of a record that has no entries, and whose values are the whole gradient


class Given(NamedTuple):
    """A record, inside a kernel."""

    rows: Ints
    count: int  # type: ignore[assignment]
    values: int
    num_values: int
    sources: Ints
    scales: Reals
    factor: float  # of each row's sum


class Record(NamedTuple):
    """Where a record is, and what must live for as long as it is used."""

    address: int
    memory: Any


def record_of(entries: Entries | Tensor) -> Record:
    """Return the record of entries whose tensors suit a kernel, or of a dense float32 gradient."""
    if isinstance(entries, Tensor):
        memory, start = words([0, 0, address(entries, torch.float32), DENSE, 0, 0, _ONE])
        return Record(start, (memory, entries))
    rows, values, sources, scales = entries
    own = address(rows, torch.int64), rows.numel(), address(values), values.shape[0]
    memory, start = words([*own, address(sources, torch.int64), address(scales, torch.float32), _ONE])
    return Record(start, (memory, entries))


class Spread:
    """Each table's gradient, in memory of its own. See ``groups.spread``.

    ``records`` has the address of each table's record, and ``norms`` is for ``norms.norm_of``.
    """

    def __init__(
        self,
        heights: tuple[int, ...],
        widths: tuple[int, ...],
        layout: Layout,
        batch: Batch,
        trained: Tensor,
        grads: Sequence[Tensor],
    ) -> None:
        self.heights, self.widths = heights, widths
        self.norms: Sequence[float] | None = None
        rows, offsets, weights, id_starts, bag_starts = batch
        self._layout, self._batch, self._trained = layout, batch, trained
        spans = zip(layout.starts, layout.starts[1:], widths, strict=False)
        sizes = [(bag_starts[end] - bag_starts[first]) * width for first, end, width in spans]
        self._value_starts = value_starts = [0, *accumulate(sizes)]
        self._copied = scratch((value_starts[-1],), torch.float32)
        self._sources = self._scales = None
        if offsets is not None:
            self._sources = torch.empty_like(rows)
            if weights is not None:
                self._scales = weights.clone()
            elif any(layout.means):
                self._scales = torch.empty_like(rows, dtype=torch.float32)

        grads = [_in_rows(grad) for grad in grads]
        tensors = [word for grad in grads for word in (grad.data_ptr(), grad.stride(0))]
        records = [0] * (_RECORD_WORDS * len(widths))
        self._memory, first = words([*records, *id_starts, *bag_starts, *tensors, *value_starts])
        self.records = range(first, first + 8 * len(records), 8 * _RECORD_WORDS)
        starts = accumulate([len(records), len(id_starts), len(id_starts), len(tensors)], initial=0)
        _program(widths, layout).run(
            id_starts[-1] * (offsets is not None) + value_starts[-1] // 2,
            *[first + 8 * start for start in starts],
            *(self._copied.data_ptr(), rows.data_ptr(), trained.data_ptr(), address(offsets)),
            *(address(self._sources), address(self._scales), weights is not None),
            4 * value_starts[-1] >= LEAST_STREAMED,
        )

    def factor(self, number: int) -> float:
        """Return what the sum of each of a table's rows is to be multiplied by. Its entries leave it out."""
        return struct.unpack_from("d", self._memory, 8 * (_RECORD_WORDS * number + _FACTOR))[0]

    def set_factor(self, number: int, factor: float) -> None:
        """Scale a table's gradient."""
        struct.pack_into("d", self._memory, 8 * (_RECORD_WORDS * number + _FACTOR), factor)

    def add_to_(self, dense: Tensor, number: int) -> None:
        """Add a table's gradient to a contiguous float32 tensor of its shape, entry by entry."""
        _add_entries(1, 0, self.records[number], address(dense, torch.float32), self.widths[number])

    def __getitem__(self, number: int) -> Entries:
        (_, _, weights, id_starts, bag_starts), width = self._batch, self.widths[number]
        first, end = self._layout.starts[number : number + 2]
        own = slice(id_starts[first], id_starts[end])
        values = self._copied[self._value_starts[number] : self._value_starts[number + 1]]
        is_scaled = weights is not None or self._layout.means[number]
        return Entries(
            self._trained[own],
            values.view(bag_starts[end] - bag_starts[first], width),
            None if self._sources is None else self._sources[own],
            self._scales[own] if self._scales is not None and is_scaled else None,
        )


@lru_cache(maxsize=256)
def _program(widths: tuple[int, ...], layout: Layout) -> Program:
    places = places_of([widths[table] for table in layout.tables], layout)
    features = [
        (*place, table, layout.starts[table], widths[table])
        for place, table in zip(places, layout.tables, strict=True)
    ]
    tables = [(number, *span, layout.means[number]) for number, span in enumerate(pairwise(layout.starts))]
    return Program([_copy.over(features), _describe.over(tables)])


def _in_rows(grad: Tensor) -> Tensor:
    """Return ``grad`` with each row in order in memory. That of a sum has only one row to copy."""
    if not grad.data_ptr():  # some derivatives, such as that of sgn, are zeros with no memory
        return torch.zeros(grad.shape, dtype=grad.dtype, device=grad.device)
    if grad.stride(1) == 1 and not grad.is_neg():
        return grad
    return packed(grad) if grad.stride(0) else packed(grad[:1]).expand(grad.shape)


class _Spreading(NamedTuple):
    records: Ints
    id_starts: Ints
    bag_starts: Ints
    tensors: Ints  # the address and the stride of each output's gradient
    value_starts: Ints  # where each table's values start
    values: int
    rows: Ints
    trained: int
    offsets: Ints
    sources: Ints
    scales: Reals
    is_weighted: int
    is_large: int


@inlined
def given_at(record: int) -> Given:
    """Return the record at an address."""
    own = pointer_at(record, int64)
    sources, scales = pointer_at(own[_SOURCES], int64), pointer_at(own[_SCALES], float32)
    rows, factor = pointer_at(own[_ROWS], int64), float32(pointer_at(record, float64)[_FACTOR])
    return Given(rows, own[_COUNT], own[_VALUES], own[_NUM_VALUES], sources, scales, factor)


@inlined
def bring_in(given: Given, row_bytes: int) -> None:
    """Read a gradient's values in order, which is quicker than to miss each of them at random."""
    size = given.num_values * row_bytes
    for at in range(0, size if _LEAST_BROUGHT <= size <= _MOST_BROUGHT else 0, 64):
        atomic_read(pointer_at(given.values + at, uint8), 0)  # LLVM would drop a plain read


@Kernel
def _add_entries(_first: int, _last: int, record: int, dense: int, width: int) -> None:
    given = given_at(record)
    for i in range(given.count):
        source = given.values + 4 * width * (given.sources[i] if address_of(given.sources) else i)
        scale = given.factor * (given.scales[i] if address_of(given.scales) else float32(1))
        for column in range(0, width if given.rows[i] >= 0 else 0, LANES):
            at, left = dense + 4 * (given.rows[i] * width + column), width - column
            store(at, load(at, float32, left) + scale * load(source + 4 * column, float32, left), left)


def _copied_bags(
    place: OutputPlace, _table: int, _first_feature: int, width: int, call: _Spreading
) -> tuple[int, int]:
    return call.bag_starts[place.feature + 1] - call.bag_starts[place.feature], width // 2 + 1


@stage(_copied_bags)
def _copy(
    first: int, last: int, place: OutputPlace, table: int, first_feature: int, width: Width, call: _Spreading
) -> None:
    before = call.bag_starts[place.feature] - call.bag_starts[first_feature]
    target = call.values + 4 * (call.value_starts[table] + before * width)
    source, stride = call.tensors[2 * place.tensor] + 4 * place.column, call.tensors[2 * place.tensor + 1]
    streams = call.is_large != 0 and (target | 4 * width) & 63 == 0
    for i in range(first, last):
        for column in range(0, width, LANES):
            at = source + 4 * (i * stride + column)
            prefetch(at + 4 * 8 * stride)
            put(target + 4 * (i * width + column), load(at, float32, width - column), width - column, streams)
    fence()


def _numbered_bags(_number: int, feature: int, end: int, _mean: int, call: _Spreading) -> tuple[int, int]:
    bags = call.bag_starts[end] - call.bag_starts[feature] if address_of(call.offsets) else 0
    return max(bags, 1), 1 + (call.id_starts[end] - call.id_starts[feature]) // max(bags, 1)


@stage(_numbered_bags)
def _describe(
    first: int, last: int, number: int, feature: int, end: int, mean: Constant, call: _Spreading
) -> None:
    """Write a table's record, and each id's bag and its share of a mean. ``feature`` is its first."""
    first_id, first_bag = call.id_starts[feature], call.bag_starts[feature]
    num_bags, has_offsets = call.bag_starts[end] - first_bag, address_of(call.offsets) != 0
    if first == 0:
        record = pointer_at(address_of(call.records) + 8 * _RECORD_WORDS * number, int64)
        record[_ROWS], record[_COUNT] = call.trained + 8 * first_id, call.id_starts[end] - first_id
        record[_VALUES], record[_NUM_VALUES] = call.values + 4 * call.value_starts[number], num_bags
        record[_FACTOR] = _ONE
        record[_SOURCES] = address_of(call.sources) + 8 * first_id if has_offsets else 0
        is_scaled = has_offsets and (mean != 0 or call.is_weighted != 0)
        record[_SCALES] = address_of(call.scales) + 4 * first_id if is_scaled else 0
    for bag in range(first, min(last, num_bags) if has_offsets else first):
        start, stop = span_of(call.offsets, first_bag + bag, call.id_starts[end])
        size = 0
        for i in range(start, stop):
            call.sources[i] = bag
            size += call.rows[i] >= 0
        for i in range(start, stop if mean else start):
            call.scales[i] = float32(1) / float32(max(size, 1))
