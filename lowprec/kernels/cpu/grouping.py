"""Sorting a gradient's entries by row, so that each row is summed once, in a fixed order."""

from typing import Any, NamedTuple

import torch
from numba import int32, uint64
from torch import Tensor

from lowprec.kernels import reference
from lowprec.kernels.cpu.launch import FORMATS, Constant, Floats, Ints, Kernel, Reals, Width, inlined, packed
from lowprec.kernels.cpu.lookup import sum_span
from lowprec.kernels.cpu.simd import address_of, stack
from lowprec.kernels.tasks import Task, finish

_MAX_DIGIT = 11  # bits sorted in a pass: more buckets than this overflow the L1 cache
_ENTRIES_AHEAD = 8
_SORT_COST = 32  # sorting an entry takes about as long as rounding this many elements


class Groups(NamedTuple):
    """Entries by row: ``rows[i]`` has those from ``starts[i]`` to ``starts[i + 1]``."""

    size: int
    rows: Tensor
    starts: Tensor
    sources: Tensor
    scales: Tensor | None


def sum_rows(
    rows: Tensor, values: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int
) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``."""
    if values.dtype not in FORMATS:
        return reference.sum_rows(rows, values, sources, scales, num_rows)
    groups, width = finish(group(rows, sources, scales, num_rows, len(values))), values.shape[1]
    out = values.new_empty((groups.size, width), dtype=torch.float32)
    entries = (groups.starts, groups.sources, groups.scales, scales is not None)
    _sum_rows(groups.size, out, packed(values), width, *entries, cost=width)
    return groups.rows[: groups.size].clone(), out


def group(
    rows: Tensor, sources: Tensor | None, scales: Tensor | None, num_rows: int, num_values: int
) -> Task[Groups]:
    """Sort entries by row, keeping their order within a row and dropping those with no row."""
    count = rows.numel()
    row_bits, entry_bits = max(num_rows - 1, 1).bit_length(), max(count, num_values).bit_length()
    if count >= 2**31 or row_bits + entry_bits > 63:
        raise ValueError(f"{count:,} ids in one step are too many for a table of {num_rows:,} rows")
    passes = -(-row_bits // min(max(count.bit_length(), 4), _MAX_DIGIT))
    distinct, starts, ordered, result = rows.new_empty((4, count + 4)).unbind()
    scales = None if scales is None else scales.float()
    ordered_scales = None if scales is None else scales.new_empty(count)
    entries = [None if x is None else packed(x) for x in (rows, sources, scales)]
    if any(x is not None and x.numel() != count for x in entries):
        raise ValueError(f"a gradient with {count:,} entries needs as many sources and scales")
    sizes = (count, num_rows, num_values, entry_bits, passes, -(-row_bits // passes))
    outputs = distinct, starts, ordered, ordered_scales, result
    yield _sort.job(1, *outputs, *entries, *sizes, work=_SORT_COST * count)
    size = int(result[0])
    if size < 0:
        raise IndexError(f"entry {-1 - size} of a gradient is out of range for a table of {num_rows:,} rows")
    return Groups(size, distinct, starts, ordered, ordered_scales)


@inlined
def sum_group(out: Floats, at: int, values: Floats, width: int, groups: Any, i: int, last: int) -> None:
    """Write the sum of group ``i``, given (starts, sources, scales, whether there are scales)."""
    starts, sources, scales, scaled = groups
    terms, span = (sources, scales, scaled, _ENTRIES_AHEAD), (starts[i], starts[i + 1], starts[last])
    sum_span(out, at, values, -1, width, terms, span, 1)  # the sort has checked the sources


@Kernel
def _sum_rows(
    first: int,
    last: int,
    out: Floats,
    values: Floats,
    width: Width,
    starts: Ints,
    sources: Ints,
    scales: Reals,
    scaled: Constant,
) -> None:
    for i in range(first, last):
        sum_group(out, i * width, values, width, (starts, sources, scales, scaled), i, last)


@Kernel
def _sort(
    _first: int,
    _last: int,
    distinct: Ints,
    starts: Ints,
    ordered: Ints,
    ordered_scales: Reals,
    result: Ints,
    rows: Ints,
    sources: Ints,
    scales: Reals,
    count: int,
    num_rows: int,
    num_values: int,
    entry_bits: int,
    passes: int,
    digit: int,
) -> None:
    """A radix sort of ``row << entry_bits | entry``. The result is a size, or -1 - a bad entry."""
    has_sources, has_scales = address_of(sources) != 0, address_of(scales) != 0
    # The two buffers swap on each pass, and the last pass must fill `ordered`.
    keys, spare = (distinct, ordered) if passes & 1 else (ordered, distinct)
    kept = 0
    for i in range(count):
        source = sources[i] if has_sources else i
        if uint64(rows[i]) < uint64(num_rows) and uint64(source) < uint64(num_values):
            keys[kept] = rows[i] << entry_bits | (i if has_scales else source)
            kept += 1
        elif rows[i] >= 0:
            result[0] = -1 - i
            return

    # Keys go four at a time, loads first. Where speculative store bypass is off, as on most cloud
    # machines, a load waits until the address of every earlier store is known.
    padded = (kept + 3) & -4
    for i in range(kept, padded):
        keys[i] = -1  # these sort last
    places, mask = stack(int32, 1 << _MAX_DIGIT), (1 << digit) - 1
    for shift in range(entry_bits, entry_bits + passes * digit, digit):
        for bucket in range(mask + 1):
            places[bucket] = 0
        for i in range(0, padded, 4):
            for key in (keys[i], keys[i + 1], keys[i + 2], keys[i + 3]):
                places[key >> shift & mask] += 1
        place = 0
        for bucket in range(mask + 1):
            place, places[bucket] = place + places[bucket], place
        for i in range(0, padded, 4):
            a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
            to_a, to_b = _take(places, a >> shift & mask), _take(places, b >> shift & mask)
            to_c, to_d = _take(places, c >> shift & mask), _take(places, d >> shift & mask)
            spare[to_a], spare[to_b], spare[to_c], spare[to_d] = a, b, c, d
        keys, spare = spare, keys

    size, previous = 0, -1
    for i in range(0, padded, 4):
        place = i
        for key in (ordered[i], ordered[i + 1], ordered[i + 2], ordered[i + 3]):
            distinct[size], starts[size] = key >> entry_bits, place
            size += (key >> entry_bits != previous) & (key >= 0)
            previous, place = key >> entry_bits, place + 1
    starts[size], result[0] = kept, size
    for i in range(kept):
        ordered[i] &= (1 << entry_bits) - 1
    for i in range(kept if has_scales else 0):
        entry = ordered[i]
        ordered_scales[i], ordered[i] = scales[entry], sources[entry] if has_sources else entry


@inlined
def _take(places: Any, bucket: int) -> int:
    place = places[bucket]
    places[bucket] = place + 1
    return place
