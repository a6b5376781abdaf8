"""Sorting gradients' entries by row, so that each row is summed once, in a fixed order.

Rows are dealt to partitions. First each chunk of the entries is put in order of partition. Then each
partition collects its entries from the chunks, and sorts them. Both steps are stable, so the order
of a row's entries depends on neither the number of partitions nor that of the threads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numba import float32, int32, int64, uint64
from torch import Tensor

from lowprec.kernels.cpu import threads
from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Constant, Ints, Reals, inlined
from lowprec.kernels.cpu.launch import Kernel, addresses, results
from lowprec.kernels.cpu.lookup import Terms, sum_span
from lowprec.kernels.cpu.simd import address_of, pointer_at, stack
from lowprec.kernels.descriptors import Descriptor, Entries
from lowprec.kernels.memory import scratch

_MAX_DIGIT = 11  # bits sorted in a pass: more buckets than this overflow the L1 cache
_PARTITION_BITS = 12  # a partition has about this many entries, as a power of two
_MOST_PARTITIONS = 256
_SLACK = 8  # spare words after each partition's entries
_ENTRIES_AHEAD = 8
_SCATTER = 0x1E3779B97F4A7C15  # times a row's cache line of state, its top bits spread rows evenly


class Sorted(NamedTuple):
    """A gradient's scratch memory, inside a kernel: ``_arrays`` finds its parts."""

    memory: Ints
    size: int
    partitions: int
    is_scaled: Constant


class _Groups(NamedTuple):
    """Entries by row: ``rows[i]`` has the terms from ``starts[i]`` to ``starts[i + 1]``."""

    size: int
    rows: Ints
    starts: Ints
    terms: Terms


def sort(
    gradients: Sequence[Entries], heights: Sequence[int], ascending: bool = False
) -> tuple[list[Any], Tensor]:
    """Return the words of each gradient's ``Sorted``, and the memory that they point into.

    The entries must be contiguous and of one length. With ``ascending``, partitions are in order of row.
    """
    counts = [entries.rows.shape[0] for entries in gradients]
    most = (
        min(_MOST_PARTITIONS, 4 * team)
        if max(counts) >> _PARTITION_BITS + 1 and (team := threads.team_size()) > 1
        else 1
    )
    splits = [
        1 if most == 1 else 1 << min(most, count >> _PARTITION_BITS | 1).bit_length() - 1 for count in counts
    ]
    sizes = [
        (4 + (entries.scales is not None)) * (count + _SLACK * n) + n * (n + 3)
        for entries, count, n in zip(gradients, counts, splits, strict=True)
    ]
    memory = scratch(sum(sizes), torch.int64)
    (faults, fault_at), at = results(len(counts)), memory.data_ptr()
    words, dealing, sorting = [], [], []
    places = addresses([entries.rows for entries in gradients])
    for (_, values, sources, scales), rows_at, height, count, n, size in zip(
        gradients, places, heights, counts, splits, sizes, strict=True
    ):
        if count >> 31 or height * (count + values.shape[0]) >> 61:
            raise ValueError(f"{count:,} ids in one step are too many for a table of {height:,} rows")
        own = at, count, n, scales is not None
        given = rows_at, 0 if sources is None else sources.data_ptr(), scales.data_ptr() if own[3] else 0
        shared = *own, *given, height, values.shape[0], ascending, fault_at
        words += [own]
        dealing += [(n, 8 * count // n, *shared)] if n > 1 else []  # `_sort` deals a lone partition
        sorting += [(n, 32 * count // n, *shared)]
        at, fault_at = at + 8 * size, fault_at + 8
    for kernel, parts in ((_deal, dealing), (_sort, sorting)):
        if parts:
            kernel(parts)
        if any(faults):  # checked after each, since a faulty deal leaves keys that must not be sorted
            fault, height = next(pair for pair in zip(faults, heights, strict=True) if pair[0])
            raise IndexError(
                f"entry {fault - 1} of a gradient is out of range for a table of {height:,} rows"
            )
    return words, memory


def sum_rows(entries: Entries, values: Descriptor, num_rows: int) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``."""
    (own,), memory = sort([entries], [num_rows], ascending=True)
    _, count, partitions, _ = own
    size = sum(memory[:partitions].tolist())
    rows, sums = memory.new_empty(size), memory.new_empty((size, values.width), dtype=torch.float32)
    _sum([(partitions, values.width * count // partitions, *own, *values, rows.data_ptr(), sums.data_ptr())])
    return rows, sums


class _Given(NamedTuple):
    """A gradient's entries, and the bounds on their rows and sources."""

    rows: Ints
    sources: Ints
    scales: Reals
    num_rows: int
    num_values: int


@inlined
def groups_of(own: Sorted, partition: int) -> Any:
    """Return the ``_Groups`` of a partition that has been sorted."""
    sizes, firsts = own.memory, pointer_at(address_of(own.memory) + 8 * own.partitions, int64)
    rows, starts, sources, _ = _arrays(own, firsts[partition])
    scales = _scales(own, firsts[partition])
    size = sizes[partition]
    return _Groups(size, rows, starts, Terms(sources, starts[size], scales, own.is_scaled))


@inlined
def sum_group(out: int, values: Table, groups: Any, i: int) -> None:
    """Write the sum of group ``i`` to the address ``out``."""
    sum_span(out, values, groups.terms, (groups.starts[i], groups.starts[i + 1], _ENTRIES_AHEAD), 1)


@Kernel
def _sum(first: int, last: int, own: Sorted, values: Table, rows: Ints, sums: int) -> None:
    at = 0
    for partition in range(last):
        groups = groups_of(own, partition)
        for i in range(groups.size if partition >= first else 0):
            rows[at + i] = groups.rows[i]
            sum_group(sums + 4 * (at + i) * values.width, values, groups, i)
        at += groups.size


@Kernel
def _deal(first: int, last: int, own: Sorted, given: _Given, ascending: int, fault: Ints) -> None:
    _deal_chunks(first, last, own, given, ascending, fault)


@inlined
def _deal_chunks(first: int, last: int, own: Sorted, given: _Given, ascending: int, fault: Ints) -> None:
    """Write each chunk's keys, ``row << entry_bits | entry``, in order of partition."""
    has_sources, entry_bits, n = address_of(given.sources) != 0, _entry_bits(own, given), own.partitions
    rows, places = given.rows, stack(int64, _MOST_PARTITIONS)
    low_bits = max(_bit_length(given.num_rows - 1) - _bit_length(n - 1), 0)
    rule = (low_bits, 1, 0, n - 1) if ascending else (4, _SCATTER, 40, n - 1)
    for chunk in range(first, last):
        start, stop = own.size * chunk // n, own.size * (chunk + 1) // n
        edges, keys = _edges(own, chunk), _arrays(own, 0)[3]
        for partition in range(n):
            places[partition] = 0
        for i in range(start, stop if n > 1 else start):
            places[_partition_of(rows[i], rule)] += rows[i] >= 0
        place = start
        for partition in range(n):
            edges[partition] = place
            place, places[partition] = place + places[partition], place
        place = start
        for i in range(start, stop):
            row, source = rows[i], given.sources[i] if has_sources else i
            if uint64(row) < uint64(given.num_rows) and uint64(source) < uint64(given.num_values):
                keys[_take(places, _partition_of(row, rule)) if n > 1 else place] = row << entry_bits | (
                    i if own.is_scaled else source
                )
                place += 1
            elif row >= 0:
                fault[0] = i + 1
        edges[n] = place


@Kernel
def _sort(first: int, last: int, own: Sorted, given: _Given, ascending: int, fault: Ints) -> None:
    """Collect each partition's keys, sort them by radix, and find where each row's run starts."""
    if own.partitions == 1:
        _deal_chunks(0, 1, own, given, ascending, fault)
    entry_bits, row_bits = _entry_bits(own, given), max(_bit_length(given.num_rows - 1), 1)
    dealt, places = _arrays(own, 0)[3], stack(int32, 1 << _MAX_DIGIT)
    for partition in range(first, last):
        origin, count = _SLACK * partition, 0
        for chunk in range(own.partitions):
            edges = _edges(own, chunk)
            origin, count = (
                origin + edges[partition] - edges[0],
                count + edges[partition + 1] - edges[partition],
            )
        passes = -(-row_bits // min(max(_bit_length(count), 4), _MAX_DIGIT))
        digit = -(-row_bits // passes)
        rows, _, ordered, _ = _arrays(own, origin)
        # The two buffers swap on each pass, and the last pass must fill `ordered`.
        keys, spare = (rows, ordered) if passes & 1 else (ordered, rows)
        count = 0
        for chunk in range(own.partitions):
            edges = _edges(own, chunk)
            for i in range(edges[partition], edges[partition + 1]):
                keys[count] = dealt[i]
                count += 1
        for i in range(count, (count + 3) & -4):
            keys[i] = -1  # these sort last
        for shift in range(entry_bits, entry_bits + passes * digit, digit):
            _radix_pass(spare, keys, count, places, shift, digit)
            keys, spare = spare, keys
        own.memory[own.partitions + partition] = origin
        own.memory[partition] = _find_runs(own, given, origin, count, entry_bits)


@inlined
def _radix_pass(target: Ints, keys: Ints, count: int, places: Any, shift: int, digit: int) -> None:
    # Keys go four at a time, loads first. Where speculative store bypass is off, as on most cloud
    # machines, a load waits until the address of every earlier store is known.
    mask = (1 << digit) - 1
    for bucket in range(mask + 1):
        places[bucket] = 0
    for i in range(0, count, 4):
        for key in (keys[i], keys[i + 1], keys[i + 2], keys[i + 3]):
            places[key >> shift & mask] += 1
    place = 0
    for bucket in range(mask + 1):
        place, places[bucket] = place + places[bucket], place
    for i in range(0, count, 4):
        a, b, c, d = keys[i], keys[i + 1], keys[i + 2], keys[i + 3]
        to_a, to_b = _take(places, a >> shift & mask), _take(places, b >> shift & mask)
        to_c, to_d = _take(places, c >> shift & mask), _take(places, d >> shift & mask)
        target[to_a], target[to_b], target[to_c], target[to_d] = a, b, c, d


@inlined
def _find_runs(own: Sorted, given: _Given, origin: int, count: int, entry_bits: int) -> int:
    """Turn a partition's sorted keys into its groups, and return how many there are."""
    rows, starts, ordered, _ = _arrays(own, origin)
    size, previous = 0, -1
    for i in range(0, count, 4):
        place = i
        for key in (ordered[i], ordered[i + 1], ordered[i + 2], ordered[i + 3]):
            rows[size], starts[size] = key >> entry_bits, place
            size += (key >> entry_bits != previous) & (key >= 0)
            previous, place = key >> entry_bits, place + 1
    starts[size] = count
    for i in range(count):
        ordered[i] &= (1 << entry_bits) - 1
    scales = _scales(own, origin)
    for i in range(count if own.is_scaled else 0):
        entry = ordered[i]
        scales[i], ordered[i] = (
            given.scales[entry],
            given.sources[entry] if address_of(given.sources) else entry,
        )
    return size


@inlined
def _arrays(own: Sorted, at: int) -> Any:
    """Return the groups' rows, their starts, the entries' sources and the dealt keys, each from ``at``.

    Ahead of them come each partition's number of groups, where its arrays start, and the chunks' edges.
    """
    n = own.partitions
    start, length = address_of(own.memory) + 8 * (n * (n + 3) + at), 8 * (own.size + _SLACK * n)
    return (
        pointer_at(start, int64),
        pointer_at(start + length, int64),
        pointer_at(start + 2 * length, int64),
        pointer_at(start + 3 * length, int64),
    )


@inlined
def _scales(own: Sorted, at: int) -> Any:
    return pointer_at(address_of(_arrays(own, own.size + _SLACK * own.partitions)[3]) + 4 * at, float32)


@inlined
def _edges(own: Sorted, chunk: int) -> Any:
    """Return where each partition starts among a chunk's keys, and where the last one ends."""
    return pointer_at(address_of(own.memory) + 8 * (2 * own.partitions + chunk * (own.partitions + 1)), int64)


@inlined
def _partition_of(row: int, rule: tuple[int, int, int, int]) -> int:
    return (row >> rule[0]) * rule[1] >> rule[2] & rule[3]


@inlined
def _entry_bits(own: Sorted, given: _Given) -> int:
    return _bit_length(max(own.size, given.num_values))


@inlined
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


@inlined
def _take(places: Any, bucket: int) -> int:
    place = places[bucket]
    places[bucket] = place + 1
    return place
