"""Sorting gradients' entries by row, so that each row is summed once, in a fixed order.

Rows are dealt to partitions. First each chunk of the entries is put in order of partition. Then each
partition collects its entries from the chunks, and sorts them. Both steps are stable, so the order
of a row's entries depends on neither the number of partitions nor that of the threads.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from numba import float32, int32, int64, uint64
from torch import Tensor

from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Ints, Reals, inlined
from lowprec.kernels.cpu.gradients import Given, given_at, record_of
from lowprec.kernels.cpu.launch import Kernel, Program, Stage, results, stage, team_for, words
from lowprec.kernels.cpu.lookup import Terms, sum_span
from lowprec.kernels.cpu.simd import address_of, pointer_at, stack
from lowprec.kernels.descriptors import Descriptor, Entries
from lowprec.kernels.memory import scratch

_MAX_DIGIT = 11  # bits sorted in a pass: more buckets than this overflow the L1 cache
_PARTITION_BITS = 12  # a partition has about this many entries, as a power of two
_MOST_PARTITIONS = 256
_SLACK = 8  # spare words after each partition's entries
_ENTRIES_AHEAD = 20
_SCATTER = 0x1E3779B97F4A7C15  # times a row's cache line of state, its top bits spread rows evenly

# A report starts with these. A fault is the number of a table plus one. Each table then has two words.
_WORDS, _ENTRIES, _TOO_LONG, _DEAL_FAULT, _SORT_FAULT, _FIRST_TABLE = range(6)
_START, _PARTITIONS = range(2)


class Sorting(NamedTuple):
    """What the stages of a program that sorts gradients share."""

    records: Ints  # the address of each gradient's record
    report: Ints
    memory: int
    ascending: int  # whether partitions are in order of row


class Sorted(NamedTuple):
    """A gradient's scratch memory, inside a kernel: ``_arrays`` finds its parts."""

    memory: Ints
    size: int
    partitions: int
    is_scaled: bool


class _Groups(NamedTuple):
    """Entries by row: ``rows[i]`` has the terms from ``starts[i]`` to ``starts[i + 1]``."""

    size: int
    rows: Ints
    starts: Ints
    terms: Terms


class Sort:
    """Sorts the gradients of tables of these ``heights``, and goes on to ``stages`` in the same call."""

    def __init__(self, heights: Sequence[int], stages: Sequence[Stage] = ()) -> None:
        tables = list(enumerate(heights))
        self._heights, self._heights_at = words(heights)
        self._program = Program([_deal.over(tables), _sort.over(tables), *stages])

    def run(
        self, records: Sequence[int], cost: int, ascending: bool, *rest: Any, work: int = 0
    ) -> tuple[Tensor, int]:
        """Return the scratch memory and the first gradient's number of partitions.

        ``records`` has the address of each gradient's record, ``cost`` is that of an entry, and ``work``
        is that of all that the stages do besides.
        """
        (_kept, records_at), (report, report_at) = words(records), results(_FIRST_TABLE + 2 * len(records))
        team = team_for(2**62)
        most = min(_MOST_PARTITIONS, 4 * team) if team > 1 else 1
        _lay_out(1, 0, records_at, self._heights_at, len(records), most, report_at)
        if table := report[_TOO_LONG]:
            raise ValueError(f"one step has too many ids for a table of {self._heights[table - 1]:,} rows")
        memory = scratch((report[_WORDS],), torch.int64)
        work += cost * report[_ENTRIES]
        self._program.run(work, records_at, report_at, memory.data_ptr(), ascending, *rest)
        if table := report[_DEAL_FAULT] or report[_SORT_FAULT]:
            height = self._heights[table - 1]
            raise IndexError(f"an entry of a gradient is out of range for a table of {height:,} rows")
        return memory, report[_FIRST_TABLE + _PARTITIONS]


def sum_rows(entries: Entries, values: Descriptor, num_rows: int) -> tuple[Tensor, Tensor]:
    """See ``reference.sum_rows``."""
    record, count = record_of(entries), len(entries.rows)
    memory, partitions = _sort_alone(num_rows).run([record.address], 32, True)
    size = sum(memory[:partitions].tolist())
    rows, sums = memory.new_empty(size), memory.new_empty((size, values.width), dtype=torch.float32)
    own = memory.data_ptr(), count, partitions, entries.scales is not None
    _sum(partitions, values.width * count // partitions, *own, *values, rows.data_ptr(), sums.data_ptr())
    return rows, sums


@lru_cache(maxsize=256)
def _sort_alone(height: int) -> Sort:
    return Sort([height])


@inlined
def sorted_of(number: int, call: Sorting) -> Sorted:
    """Return where the gradient of table ``number`` is sorted."""
    given, at = given_at(call.records[number]), _FIRST_TABLE + 2 * number
    memory = pointer_at(call.memory + 8 * call.report[at + _START], int64)
    return Sorted(memory, given.count, call.report[at + _PARTITIONS], address_of(given.scales) != 0)


@inlined
def is_sorted(call: Sorting) -> bool:
    """Return whether all the gradients were in range."""
    return call.report[_DEAL_FAULT] == 0 and call.report[_SORT_FAULT] == 0


@inlined
def groups_of(own: Sorted, partition: int) -> _Groups:
    """Return the ``_Groups`` of a partition that has been sorted."""
    sizes, firsts = own.memory, pointer_at(address_of(own.memory) + 8 * own.partitions, int64)
    rows, starts, sources, _ = _arrays(own, firsts[partition])
    scales = _scales(own, firsts[partition])
    size = sizes[partition]
    return _Groups(size, rows, starts, Terms(sources, starts[size], scales, own.is_scaled))


@inlined
def partition_bits(own: Sorted, num_rows: int) -> int:
    """Return the shift that takes a row to its partition, where these are in order of row."""
    return max(_bit_length(num_rows - 1) - _bit_length(own.partitions - 1), 0)


@inlined
def first_group(groups: _Groups, row: int) -> int:
    """Return the number of a partition's groups whose rows are below ``row``."""
    low, high = 0, groups.size
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if groups.rows[middle] < row else (low, middle)
    return low


@inlined
def sum_group(out: int, values: Table, groups: _Groups, i: int, factor: float) -> None:
    """Write the sum of group ``i``, times ``factor``, to the address ``out``."""
    sum_span(out, values, groups.terms, (groups.starts[i], groups.starts[i + 1], _ENTRIES_AHEAD), 1, factor)


@Kernel
def _lay_out(
    _first: int, _last: int, records: Ints, heights: Ints, size: int, most: int, report: Ints
) -> None:
    for number in range(size):
        given = given_at(records[number])
        n = 1 << _bit_length(min(most, given.count >> _PARTITION_BITS | 1)) - 1
        if given.count >> 31 or _bit_length(heights[number]) + _entry_bits(given) > 62:
            report[_TOO_LONG] = number + 1
        report[_FIRST_TABLE + 2 * number + _START] = report[_WORDS]
        report[_FIRST_TABLE + 2 * number + _PARTITIONS] = n
        report[_WORDS] += (4 + (address_of(given.scales) != 0)) * (given.count + _SLACK * n) + n * (n + 3)
        report[_ENTRIES] += given.count


@Kernel
def _sum(
    first: int,
    last: int,
    memory: Ints,
    count: int,
    partitions: int,
    is_scaled: int,
    values: Table,
    rows: Ints,
    sums: int,
) -> None:
    own, at = Sorted(memory, count, partitions, is_scaled != 0), 0
    for partition in range(last):
        groups = groups_of(own, partition)
        for i in range(groups.size if partition >= first else 0):
            rows[at + i] = groups.rows[i]
            sum_group(sums + 4 * (at + i) * values.width, values, groups, i, float32(1))
        at += groups.size


def _chunks(number: int, _: int, call: Sorting) -> tuple[int, int]:
    own = sorted_of(number, call)
    return own.partitions if own.partitions > 1 else 0, 8 * own.size // own.partitions  # or `_sort` deals


@stage(_chunks)
def _deal(first: int, last: int, number: int, num_rows: int, call: Sorting) -> None:
    given = given_at(call.records[number])
    if not _deal_chunks(first, last, sorted_of(number, call), given, num_rows, call.ascending):
        call.report[_DEAL_FAULT] = number + 1


@inlined
def _deal_chunks(first: int, last: int, own: Sorted, given: Given, num_rows: int, ascending: int) -> bool:
    """Write each chunk's keys, ``row << entry_bits | entry``, in order of partition, if all are in range."""
    has_sources, entry_bits, n = address_of(given.sources) != 0, _entry_bits(given), own.partitions
    rows, places, is_in_range = given.rows, stack(int64, _MOST_PARTITIONS), True
    rule = (partition_bits(own, num_rows), 1, 0, n - 1) if ascending else (4, _SCATTER, 40, n - 1)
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
            if uint64(row) < uint64(num_rows) and uint64(source) < uint64(given.num_values):
                key = row << entry_bits | (i if own.is_scaled else source)
                keys[_take(places, _partition_of(row, rule)) if n > 1 else place] = key
                place += 1
            elif row >= 0:
                is_in_range = False
        edges[n] = place
    return is_in_range


def _partitions(number: int, _: int, call: Sorting) -> tuple[int, int]:
    own = sorted_of(number, call)
    return 0 if call.report[_DEAL_FAULT] else own.partitions, 32 * own.size // own.partitions


@stage(_partitions)
def _sort(first: int, last: int, number: int, num_rows: int, call: Sorting) -> None:
    """Collect each partition's keys, sort them by radix, and find where each row's run starts."""
    own, given = sorted_of(number, call), given_at(call.records[number])
    if own.partitions == 1 and not _deal_chunks(0, 1, own, given, num_rows, call.ascending):
        call.report[_SORT_FAULT] = number + 1
    entry_bits, row_bits = _entry_bits(given), max(_bit_length(num_rows - 1), 1)
    dealt, places = _arrays(own, 0)[3], stack(int32, 1 << _MAX_DIGIT)
    for partition in range(first, last):
        origin, count = _SLACK * partition, 0
        for chunk in range(own.partitions):
            edges = _edges(own, chunk)
            origin += edges[partition] - edges[0]
            count += edges[partition + 1] - edges[partition]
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
def _radix_pass(target: Ints, keys: Ints, count: int, places: Ints, shift: int, digit: int) -> None:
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
def _find_runs(own: Sorted, given: Given, origin: int, count: int, entry_bits: int) -> int:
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
def _arrays(own: Sorted, at: int) -> tuple[Ints, Ints, Ints, Ints]:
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
def _scales(own: Sorted, at: int) -> Reals:
    return pointer_at(address_of(_arrays(own, own.size + _SLACK * own.partitions)[3]) + 4 * at, float32)


@inlined
def _edges(own: Sorted, chunk: int) -> Ints:
    """Return where each partition starts among a chunk's keys, and where the last one ends."""
    return pointer_at(address_of(own.memory) + 8 * (2 * own.partitions + chunk * (own.partitions + 1)), int64)


@inlined
def _partition_of(row: int, rule: tuple[int, int, int, int]) -> int:
    return (row >> rule[0]) * rule[1] >> rule[2] & rule[3]


@inlined
def _entry_bits(given: Given) -> int:
    return _bit_length(max(given.count, given.num_values))


@inlined
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits > 0:
        bits += 1
    return bits


@inlined
def _take(places: Ints, bucket: int) -> int:
    place = places[bucket]
    places[bucket] = place + 1
    return place
