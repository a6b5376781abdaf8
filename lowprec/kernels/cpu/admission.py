"""From a lookup's misses to the distinct ids that may have a row, in order of first appearance.

Three calls do it: ``count``, then ``judge``, then ``remember`` with ``collect``. Each gives the same
result in whatever order threads take its items. ``zch.admission`` defines the policies.
"""

from typing import NamedTuple

from numba import int64

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu.compiler import Bytes, Double, Doubles, Ints, inlined
from lowprec.kernels.cpu.idmap import home, mix
from lowprec.kernels.cpu.launch import Kernel
from lowprec.kernels.cpu.simd import address_of, atomic_add, atomic_read, atomic_replace, prefetch, stack
from lowprec.kernels.rules import MOST_COUNTED, SKETCH_HASHES

WANTED, FREE, IS_CROWDED, REPORT_WORDS = range(4)

_ADMITTED = -2  # less its sightings, in place of a row at an id's first appearance
_AHEAD = 24
_RUNGS = MOST_COUNTED + 1


class Misses(NamedTuple):
    """A table's lookup, and a zeroed hash table whose slots are (first place + 1, sightings)."""

    header: Ints
    ids: Ints
    rows: Ints
    slots: Ints
    num_slots: int


class Policy(NamedTuple):
    """An admission policy. With neither a sketch nor a chance of refusal, it admits every id."""

    key: int
    refusal: Double
    min_count: int
    sketch: Bytes
    sketch_size: int


class Claims(NamedTuple):
    """Each new id's victim must score below ``clock`` plus the ``ladder`` at the id's sightings."""

    scores: Doubles  # where to write those limits, or null for none
    ladder: Doubles
    clock: Double


@Kernel
def count(first: int, last: int, misses: Misses, is_counted: int) -> None:
    """Find where each missed id first appears, and how often. An item is an id."""
    _, ids, rows, slots, num_slots = misses
    for i in range(first, last):
        if rows[i] >= 0:
            continue
        slot = home(mix(ids[i]), num_slots)
        while True:
            seen = atomic_read(slots, 2 * slot)
            if seen and ids[seen - 1] != ids[i]:
                slot = slot + 1 if slot + 1 < num_slots else 0
            elif 0 < seen <= i or atomic_replace(slots, 2 * slot, seen, i + 1):
                break
        if is_counted:
            atomic_add(slots, 2 * slot + 1, 1)


@Kernel
def judge(first: int, last: int, misses: Misses, policy: Policy) -> None:
    """Mark the admitted ids, and put each one's total in place of its sightings. An item is a slot."""
    header, ids, rows, slots, _ = misses
    key, fresh = mix(policy.key + header[at.LOOKUPS]), 0
    for slot in range(first, last):
        if policy.sketch_size and slot + _AHEAD < last and slots[2 * (slot + _AHEAD)]:
            for number in range(SKETCH_HASHES):
                ahead = ids[slots[2 * (slot + _AHEAD)] - 1]
                prefetch(address_of(policy.sketch) + _counter(policy, ahead, number))
        place = slots[2 * slot]
        if not place:
            continue
        own, sightings, is_admitted = ids[place - 1], slots[2 * slot + 1], True
        if policy.sketch_size:
            least = MOST_COUNTED
            for number in range(SKETCH_HASHES):
                before = policy.sketch[_counter(policy, own, number)]
                least, fresh = min(least, before), fresh + (before == 0)
            slots[2 * slot + 1] = min(least + sightings, MOST_COUNTED)
            is_admitted = slots[2 * slot + 1] >= policy.min_count
        elif policy.refusal:
            is_admitted = (_hashed(own, key) >> 10) * 2.0**-53 >= policy.refusal ** float(sightings)
        if is_admitted:
            rows[place - 1] = _ADMITTED - min(sightings, MOST_COUNTED)
    atomic_add(header, at.SKETCH_IN_USE, fresh)


@Kernel
def remember(first: int, last: int, misses: Misses, policy: Policy) -> None:
    """Raise each counter only as far as the new total, which keeps shared counters low. An item is a slot."""
    for slot in range(first, last):
        place, total = misses.slots[2 * slot], misses.slots[2 * slot + 1]
        if place:
            for number in range(SKETCH_HASHES):
                counter = _counter(policy, misses.ids[place - 1], number)
                before = atomic_read(policy.sketch, counter)
                while before < total and not atomic_replace(policy.sketch, counter, before, total):
                    before = atomic_read(policy.sketch, counter)


@Kernel
def collect(
    _first: int,
    _last: int,
    misses: Misses,
    size: int,
    sketch_size: int,
    new_ids: Ints,
    report: Ints,
    claims: Claims,
) -> None:
    """Write the admitted ids among the lookup's ``size``, and report on the table's room.

    With ``claims``, those seen most come first.
    """
    header, ids, rows, wanted = misses.header, misses.ids, misses.rows, 0
    is_ranked, places = address_of(claims.scores) != 0, stack(int64, _RUNGS)
    if is_ranked:
        _first_places(places, rows, size)
    for i in range(size):
        if rows[i] <= _ADMITTED:
            place, sightings = wanted, _ADMITTED - rows[i]
            if is_ranked:
                place = places[sightings]
                places[sightings], claims.scores[place] = place + 1, claims.clock + claims.ladder[sightings]
            rows[i], new_ids[place] = -1, ids[i]
            wanted += 1
    report[WANTED], report[FREE] = wanted, header[at.CAPACITY] - header[at.SIZE]
    report[IS_CROWDED] = 0 < sketch_size < 4 * header[at.SKETCH_IN_USE]


@inlined
def _first_places(places: Ints, rows: Ints, size: int) -> None:
    """For each number of sightings, count the admitted ids that have more."""
    for sightings in range(_RUNGS):
        places[sightings] = 0
    for i in range(size):
        if rows[i] <= _ADMITTED:
            places[_ADMITTED - rows[i]] += 1
    ahead = 0
    for sightings in range(MOST_COUNTED, -1, -1):
        ahead, places[sightings] = ahead + places[sightings], ahead


@inlined
def _counter(policy: Policy, own: int, number: int) -> int:
    return _hashed(own, mix(policy.key - 1 - number)) % policy.sketch_size


@inlined
def _hashed(own: int, key: int) -> int:
    return mix(mix(own) ^ key) & 0x7FFFFFFFFFFFFFFF
