"""An open-addressing index from id to row, with linear probing.

A slot is 0 when empty, and otherwise::

    | the top 32 bits of the id's hash | row + 1 |

``ids[row]`` settles whether a slot with the right hash is the right id, so no id is reserved.
The hash in a slot also gives its home, so removal can close gaps without tombstones. These
kernels trust ``zch.idmap``, which keeps rows in range and a third of the slots empty.
"""

from numba import int64, uint64

from lowprec.kernels.cpu.bitmap import first_absent, put
from lowprec.kernels.cpu.launch import Ints, Kernel, inlined
from lowprec.kernels.cpu.simd import address_of, prefetch, stack

_LOW = 2**32 - 1
_BATCH = 64  # ids whose cache misses overlap
_AHEAD = 16


@Kernel
def find(first: int, last: int, rows: Ints, wanted: Ints, slots: Ints, num_slots: int, ids: Ints) -> None:
    """Write the row of each wanted id, or -1."""
    tags = stack(int64, _BATCH)
    for start in range(first, last, _BATCH):
        count = min(_BATCH, last - start)
        for i in range(count):
            tags[i] = _tag(wanted[start + i])
            prefetch(address_of(slots) + 8 * _home(tags[i], num_slots))
        for i in range(count):
            row = (slots[_probe(slots, num_slots, _home(tags[i], num_slots), tags[i])] & _LOW) - 1
            rows[start + i] = row
            prefetch(address_of(ids) + 8 * row)
        for i in range(start, start + count):
            if rows[i] >= 0 and ids[rows[i]] != wanted[i]:
                rows[i] = (slots[_slot_of(slots, num_slots, ids, wanted[i])] & _LOW) - 1


@Kernel
def exchange(
    first: int,
    last: int,
    result: Ints,
    slots: Ints,
    num_slots: int,
    ids: Ints,
    occupied: Ints,
    new: Ints,
    new_rows: Ints,
    num_new: int,
    num_free: int,
    first_free: int,
    victims: Ints,
    num_victims: int,
) -> None:
    """Drop the ids of ``victims``, and put each new id in its row of ``new_rows``.

    With ``first_free`` at 0 or more, those rows are chosen here: the lowest ``num_free`` that were
    free, then the victims. ``result`` gets the place + 1 of an id that was there already, and a row
    below which none is free.
    """
    if first_free >= 0:
        first_absent(new_rows, num_free, occupied, first_free)
        result[1] = new_rows[num_free - 1] + 1 if num_free else first_free
        for i in range(num_victims):
            if num_free + i < num_new:
                new_rows[num_free + i] = victims[i]
            else:
                result[1] = min(result[1], victims[i])
    for i in range(num_victims):
        prefetch(address_of(ids) + 8 * victims[min(i + 2 * _AHEAD, num_victims - 1)])
        ahead = ids[victims[min(i + _AHEAD, num_victims - 1)]]
        prefetch(address_of(slots) + 8 * _home(_tag(ahead), num_slots))
        _close_gap(slots, num_slots, _slot_of(slots, num_slots, ids, ids[victims[i]]))
        ids[victims[i]] = 0
        put(occupied, victims[i], 0)
    for i in range(num_new):
        ahead = min(i + _AHEAD, num_new - 1)
        prefetch(address_of(slots) + 8 * _home(_tag(new[ahead]), num_slots))
        prefetch(address_of(ids) + 8 * new_rows[ahead])
        slot = _slot_of(slots, num_slots, ids, new[i])
        if slots[slot]:
            result[0] = i + 1
        else:
            slots[slot], ids[new_rows[i]] = _tag(new[i]) << 32 | (new_rows[i] + 1), new[i]
            put(occupied, new_rows[i], 1)


@Kernel
def distinct(
    first: int, last: int, groups: Ints, firsts: Ints, size: Ints, values: Ints, seen: Ints, num_seen: int
) -> None:
    """Number the distinct values in order of first appearance. ``seen`` is zeroed scratch space."""
    for i in range(first, last):
        slot = _home(_tag(values[i]), num_seen)
        while seen[slot] and firsts[seen[slot] - 1] != values[i]:
            slot = _next(slot, num_seen)
        if not seen[slot]:
            firsts[size[0]] = values[i]
            size[0] += 1
            seen[slot] = size[0]
        groups[i] = seen[slot] - 1


@Kernel
def hash_ids(first: int, last: int, hashes: Ints, ids: Ints, key: int) -> None:
    """Write 64 well-mixed bits for each id."""
    for i in range(first, last):
        hashes[i] = _mix(_mix(ids[i]) ^ key)


@inlined
def _close_gap(slots: Ints, num_slots: int, gap: int) -> None:
    """Empty a slot, and move back the entries that probed past it."""
    slot = _next(gap, num_slots)
    while slots[slot]:
        home = _home(slots[slot] >> 32 & _LOW, num_slots)
        is_past_gap = gap < home <= slot if gap < slot else home > gap or home <= slot
        if not is_past_gap:
            slots[gap], gap = slots[slot], slot
        slot = _next(slot, num_slots)
    slots[gap] = 0


@inlined
def _mix(value: int) -> int:
    """SplitMix64's output function: a bijection in which every bit affects every other."""
    x = uint64(value) + uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(x ^ (x >> uint64(31)))


@inlined
def _tag(value: int) -> int:
    return _mix(value) >> 32 & _LOW


@inlined
def _home(tag: int, num_slots: int) -> int:
    return int64(uint64(tag) * uint64(num_slots) >> uint64(32))


@inlined
def _next(slot: int, num_slots: int) -> int:
    return slot + 1 if slot + 1 < num_slots else 0


@inlined
def _probe(slots: Ints, num_slots: int, slot: int, tag: int) -> int:
    """Return the first slot from ``slot`` that is empty or has ``tag``."""
    while slots[slot] and slots[slot] >> 32 & _LOW != tag:
        slot = _next(slot, num_slots)
    return slot


@inlined
def _slot_of(slots: Ints, num_slots: int, ids: Ints, wanted: int) -> int:
    """Return the slot that holds ``wanted``, or the empty one where it would go."""
    tag = _tag(wanted)
    slot = _probe(slots, num_slots, _home(tag, num_slots), tag)
    while slots[slot] and ids[(slots[slot] & _LOW) - 1] != wanted:
        slot = _probe(slots, num_slots, _next(slot, num_slots), tag)
    return slot
