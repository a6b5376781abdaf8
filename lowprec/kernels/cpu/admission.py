"""From a lookup's misses to the distinct ids that may have a row. ``policies.admission`` has the rules."""

from typing import NamedTuple

from numba import float64, int64

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu.compiler import Bytes, Double, Doubles, Ints, inlined
from lowprec.kernels.cpu.idmap import home, mix
from lowprec.kernels.cpu.simd import address_of, pointer_at, prefetch, stack
from lowprec.kernels.rules import MOST_COUNTED, SKETCH_HASHES

WORDS_PER_MISS = 10
NEW_IDS, NEW_ROWS = 5, 6  # places among the arrays of `Misses`

_AHEAD = 12
_RUNGS = MOST_COUNTED + 1


class AdmissionRecord(NamedTuple):
    """An admission policy. With neither a sketch nor a chance of refusal, it admits every id."""

    key: int
    refusal: Double
    min_count: int
    sketch: Bytes
    sketch_size: int


class Misses(NamedTuple):
    """Scratch memory for one table's misses. During a lookup, distinct id ``k`` has row ``-2 - k``."""

    # By distinct id, in order of first appearance:
    ids: Ints
    sightings: Ints
    totals: Ints  # what the sketch is to remember
    rows: Ints  # the row that it gets, or -1
    # By admitted id, in the order in which they choose:
    admitted: Ints  # which distinct id it is
    new_ids: Ints
    new_rows: Ints
    limits: Doubles  # what its victim must score below
    slots: Ints  # a hash table, with two for each miss


@inlined
def misses_at(start: int, count: int) -> Misses:
    """Return the ``Misses`` in ``WORDS_PER_MISS * count`` words."""
    size = 8 * count
    return Misses(
        pointer_at(start, int64),
        pointer_at(start + size, int64),
        pointer_at(start + 2 * size, int64),
        pointer_at(start + 3 * size, int64),
        pointer_at(start + 4 * size, int64),
        pointer_at(start + NEW_IDS * size, int64),
        pointer_at(start + NEW_ROWS * size, int64),
        pointer_at(start + 7 * size, float64),
        pointer_at(start + 8 * size, int64),
    )


@inlined
def count_distinct(misses: Misses, num_misses: int, ids: Ints, rows: Ints, size: int) -> int:
    """Find the distinct ids among those of a lookup that have no row, and return how many there are."""
    slots, num_slots, count = misses.slots, 2 * num_misses, 0
    for slot in range(num_slots):
        slots[slot] = -1
    for i in range(size):
        if rows[i] >= 0:
            continue
        slot = home(mix(ids[i]), num_slots)
        while slots[slot] >= 0 and misses.ids[slots[slot]] != ids[i]:
            slot = slot + 1 if slot + 1 < num_slots else 0
        if slots[slot] < 0:
            misses.ids[count], misses.sightings[count], misses.rows[count] = ids[i], 0, -1
            slots[slot], count = count, count + 1
        misses.sightings[slots[slot]] += 1
        rows[i] = -2 - slots[slot]
    return count


@inlined
def admit(header: Ints, misses: Misses, count: int, policy: AdmissionRecord) -> tuple[int, int]:
    """List the admitted among ``count`` distinct ids. Return their number, and that of new counters."""
    key, wanted, fresh = mix(policy.key + header[at.LOOKUPS]), 0, 0
    for k in range(count):
        own, sightings, is_admitted = misses.ids[k], misses.sightings[k], True
        if policy.sketch_size:
            least, ahead = MOST_COUNTED, misses.ids[min(k + _AHEAD, count - 1)]
            for number in range(SKETCH_HASHES):
                prefetch(address_of(policy.sketch) + _counter(policy, ahead, number))
                before = policy.sketch[_counter(policy, own, number)]
                least, fresh = min(least, before), fresh + (before == 0)
            misses.totals[k] = min(least + sightings, MOST_COUNTED)
            is_admitted = misses.totals[k] >= policy.min_count
        elif policy.refusal:
            is_admitted = (_hashed(own, key) >> 10) * 2.0**-53 >= policy.refusal ** float(sightings)
        misses.admitted[wanted] = k
        wanted += is_admitted
    return wanted, fresh


@inlined
def rank(misses: Misses, wanted: int) -> None:
    """Put the admitted ids that were seen most first."""
    places, spare, ahead = stack(int64, _RUNGS), misses.slots, 0
    for rung in range(_RUNGS):
        places[rung] = 0
    for i in range(wanted):
        spare[i] = misses.admitted[i]
        places[min(misses.sightings[spare[i]], MOST_COUNTED)] += 1
    for rung in range(MOST_COUNTED, -1, -1):
        ahead, places[rung] = ahead + places[rung], ahead
    for i in range(wanted):
        rung = min(misses.sightings[spare[i]], MOST_COUNTED)
        misses.admitted[places[rung]] = spare[i]
        places[rung] += 1


@inlined
def remember(header: Ints, misses: Misses, count: int, fresh: int, policy: AdmissionRecord) -> None:
    """Count the ids in the sketch. While more than a quarter of its counters are in use, halve them all."""
    sketch = policy.sketch
    for k in range(count):
        for number in range(SKETCH_HASHES):  # only as far as the new total, which keeps shared counters low
            counter = _counter(policy, misses.ids[k], number)
            sketch[counter] = max(sketch[counter], misses.totals[k])
    in_use = header[at.SKETCH_IN_USE] + fresh
    while 4 * in_use > policy.sketch_size:
        in_use = 0
        for counter in range(policy.sketch_size):
            sketch[counter] >>= 1
            in_use += sketch[counter] != 0
    header[at.SKETCH_IN_USE] = in_use


@inlined
def _counter(policy: AdmissionRecord, own: int, number: int) -> int:
    return _hashed(own, mix(policy.key - 1 - number)) % policy.sketch_size


@inlined
def _hashed(own: int, key: int) -> int:
    return mix(mix(own) ^ key) & 0x7FFFFFFFFFFFFFFF
