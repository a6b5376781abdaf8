"""A lookup in many id indexes, as three programs. ``tables.index.host_group`` runs them.

``find`` and ``choose`` change nothing that a table shows. ``apply``, ``start`` and ``score`` then make the
whole change in one call: they evict, insert, start the new rows, and count.
"""

import math
from typing import Any, NamedTuple

from numba import float64, int32, int64

from lowprec.kernels import index_layout as at
from lowprec.kernels.cpu import admission, idmap, scores, victims
from lowprec.kernels.cpu.compiler import Doubles, Ints, inlined
from lowprec.kernels.cpu.idmap import CHANGE_COST, FIND_COST
from lowprec.kernels.cpu.launch import run_part, stage
from lowprec.kernels.cpu.simd import address_of, atomic_add, pointer_at, prefetch, stack
from lowprec.kernels.rules import MOST_COUNTED
from lowprec.kernels.scoring import Scoring

# A report has this many words for the whole lookup, and then as many for each table.
REPORT_WORDS = 16
ALL_MISSES, MAY_CHANGE, LACKS_ROOM, LEAVES_OUT, _MEMORY_USED = range(5)
MISSES, MEMORY, WANTED, NUM_FREE, INSERTS, IS_REFUSED, _DISTINCT, _FRESH, _HAS_TAKEN, _VALUE = range(10)

# How a table's rows start: a part of `init.starts` or 0, its keys, the rows' stamps, and the latest of those.
PART, KEY, FREE_KEY, STAMPS, CHANGED_AT, START_WORDS = range(6)

SCORE_COST = 16
_EXPIRED_AT_ONCE = 1024


class Search(NamedTuple):
    """The ids of table ``t`` run from ``starts[t]`` to ``starts[t + 1]``."""

    ids: Ints
    rows: Ints
    starts: Ints
    report: Ints


class LookupRecord(NamedTuple):
    """What the stages of a training lookup share."""

    search: Search
    memory: int  # `admission.WORDS_PER_MISS` for each miss
    pins: int  # for each table, `num_pins` pairs of the address and the length of a list of rows
    num_pins: int
    readings: Doubles  # of each table's clock, or null
    row_starts: Ints
    time: int


class MemberRecord(NamedTuple):
    """A table that is training."""

    number: int
    header: Ints
    most_ids: int
    must_fit: int
    eviction: scores.EvictionRecord
    admits: admission.AdmissionRecord


def _all_ids(number: int, _: Ints, search: Search) -> tuple[int, int]:
    return search.starts[number + 1] - search.starts[number], FIND_COST


@stage(_all_ids)
def find(first: int, last: int, number: int, header: Ints, search: Search) -> None:
    """Write the row of each id, or -1, and count the latter."""
    start = search.starts[number]
    missed = idmap.find_all(header, search.ids, search.rows, start + first, start + last)
    if missed:
        atomic_add(_report(number, search), MISSES, missed)
        atomic_add(search.report, ALL_MISSES, missed)


def _whole_table(_member: MemberRecord, _call: LookupRecord) -> tuple[int, int]:
    return 1, 0


@stage(_whole_table)
def choose(_first: int, _last: int, member: MemberRecord, call: LookupRecord) -> None:
    """Decide which new ids get rows, and which: first the lowest free ones, then the lowest scoring."""
    header, whole, own = member.header, call.search.report, _report(member.number, call.search)
    tick, (ids, rows, count) = _tick(member, call), _share(member, call)
    if member.eviction.scoring == Scoring.TTL and victims.may_be_below(header, tick.expiry):
        whole[MAY_CHANGE] = 1
    if header[at.HEAP_STATE] == victims.PENDING:  # an earlier lookup was stopped
        header[at.HEAP_STATE], whole[MAY_CHANGE] = victims.EMPTY, 1
    if not own[MISSES]:
        return
    own[MEMORY] = atomic_add(whole, _MEMORY_USED, admission.WORDS_PER_MISS * own[MISSES])
    misses, is_adaptive = _misses(own, call), member.eviction.scoring == Scoring.ADAPTIVE
    own[_DISTINCT] = admission.count_distinct(misses, own[MISSES], ids, rows, count)
    wanted, own[_FRESH] = admission.admit(header, misses, own[_DISTINCT], member.admits)
    if is_adaptive:
        admission.rank(misses, wanted)
    num_free = inserts = max(min(wanted, member.most_ids - header[at.SIZE]), 0)
    idmap.list_free(header, misses.new_rows, num_free)
    if member.eviction.scoring and wanted > num_free:
        for i in range(wanted - num_free):
            misses.limits[i] = tick.expiry
            if is_adaptive and not member.must_fit:
                rung = min(misses.sightings[misses.admitted[num_free + i]], MOST_COUNTED)
                misses.limits[i] = tick.now + tick.set_back + member.eviction.ladder[rung]
        evicted = _from(misses.new_rows, num_free)
        inserts += victims.take(header, evicted, misses.limits, wanted - num_free, _kept(member, call))
        if header[at.HEAP_STATE] == victims.READY:
            header[at.HEAP_STATE], own[_HAS_TAKEN] = victims.PENDING, 1
    for i in range(wanted):
        misses.new_ids[i] = misses.ids[misses.admitted[i]]
    own[WANTED], own[NUM_FREE], own[INSERTS] = wanted, num_free, inserts
    own[IS_REFUSED] = inserts < wanted and member.must_fit != 0
    if inserts:
        whole[MAY_CHANGE] = 1
    if header[at.SIZE] + num_free > header[at.ROOM]:
        whole[LACKS_ROOM] = 1
    if own[IS_REFUSED] or (inserts < wanted and not is_adaptive):  # to be declined is not to lack room
        whole[LEAVES_OUT] = 1


@stage(_whole_table)
def apply(_first: int, _last: int, member: MemberRecord, call: LookupRecord) -> None:
    """Carry out what was chosen, and count the lookup. A table that refused it stays as it was."""
    header, own = member.header, _report(member.number, call.search)
    if own[IS_REFUSED]:
        return
    tick, misses, inserts, num_free = _tick(member, call), _misses(own, call), own[INSERTS], own[NUM_FREE]
    if own[_HAS_TAKEN] and header[at.HEAP_STATE] == victims.PENDING:
        header[at.HEAP_STATE] = victims.READY
    if member.admits.sketch_size and own[MISSES]:
        admission.remember(header, misses, own[_DISTINCT], own[_FRESH], member.admits)
    idmap.remove(header, _from(misses.new_rows, num_free), inserts - num_free, True)
    if member.eviction.scoring:
        scores.advance(header, member.eviction, tick)
    idmap.link(header, misses.new_ids, misses.new_rows, 0, inserts, scores.first_score(member.eviction, tick))
    idmap.occupy(header, misses.new_rows, num_free, True)
    missed = own[MISSES]
    for i in range(inserts):
        misses.rows[misses.admitted[i]] = misses.new_rows[i]
        missed -= misses.sightings[misses.admitted[i]]
        victims.offer(header, tick.value, misses.new_rows[i])
    _stamp(member, call, misses.new_rows, inserts)
    expired = _expire(member, call, tick.expiry) if member.eviction.scoring == Scoring.TTL else 0

    pointer_at(address_of(own), float64)[_VALUE] = tick.value
    header[at.LOOKUPS] += 1
    header[at.HITS] += _share(member, call)[2] - missed - inserts
    header[at.INSERTS] += inserts
    header[at.MISSES] += missed
    header[at.EVICTIONS] += inserts - num_free + expired


def _new_rows(number: int, call: LookupRecord) -> tuple[int, int]:
    own = _report(number, call.search)
    return own[INSERTS] if own[INSERTS] and not own[IS_REFUSED] and _start(number, call)[
        PART
    ] else 0, CHANGE_COST


@stage(_new_rows)
def start(first: int, last: int, number: int, call: LookupRecord) -> None:
    """Give the new ids' rows their values and state."""
    misses, how = _misses(_report(number, call.search), call), _start(number, call)
    _start_rows(how[PART], misses.new_rows, misses.new_ids, first, last, how[KEY])


def _used_rows(member: MemberRecord, call: LookupRecord) -> tuple[int, int]:
    own = _report(member.number, call.search)
    has_work = (member.eviction.scoring != 0 or own[MISSES] != 0) and not own[IS_REFUSED]
    return _share(member, call)[2] if has_work else 0, SCORE_COST


@stage(_used_rows)
def score(first: int, last: int, member: MemberRecord, call: LookupRecord) -> None:
    """Give the lookup the rows of its new ids, and score all its rows."""
    own, (_, rows, count) = _report(member.number, call.search), _share(member, call)
    given = _misses(own, call).rows
    for i in range(first, last if own[MISSES] else first):
        if rows[i] < -1:
            rows[i] = given[-2 - rows[i]]
    if member.eviction.scoring:
        value = pointer_at(address_of(own), float64)[_VALUE]
        scores.record(member.header, member.eviction, value, rows, first, last, last - first == count)


@inlined
def _expire(member: MemberRecord, call: LookupRecord, expiry: float) -> int:
    """Free every row that has expired, leaving no trace of its id, and return how many."""
    rows, limits, total = stack(int64, _EXPIRED_AT_ONCE), stack(float64, _EXPIRED_AT_ONCE), 0
    count = (
        _EXPIRED_AT_ONCE
        if call.search.report[MAY_CHANGE] and victims.may_be_below(member.header, expiry)
        else 0
    )
    for i in range(count):
        limits[i] = expiry
    while count == _EXPIRED_AT_ONCE:
        count = victims.take(member.header, rows, limits, count, _kept(member, call))
        idmap.remove(member.header, rows, count, False)
        _stamp(member, call, rows, count)
        how = _start(member.number, call)
        if how[PART]:
            _start_rows(how[PART], rows, rows, 0, count, how[FREE_KEY])
        total += count
    return total


@inlined
def _stamp(member: MemberRecord, call: LookupRecord, rows: Ints, count: int) -> None:
    if count and _start(member.number, call)[STAMPS]:
        how = _start(member.number, call)
        stamps, pointer_at(how[CHANGED_AT], int64)[0] = pointer_at(how[STAMPS], int32), call.time
        for i in range(count):
            prefetch(how[STAMPS] + 4 * rows[min(i + 16, count - 1)])
            stamps[rows[i]] = call.time


@inlined
def _start_rows(part: int, rows: Ints, ids: Ints, first: int, last: int, key: int) -> None:
    new = stack(int64, 4)  # an `init.Rows`
    new[0], new[1], new[2], new[3] = address_of(rows), address_of(ids), last, key
    run_part(part, first, last, address_of(new))


@inlined
def _tick(member: MemberRecord, call: LookupRecord) -> Any:
    if not member.eviction.scoring:
        return scores.TickRecord(0.0, 0.0, math.inf, 1.0, 0.0)
    reading = call.readings[member.number] if address_of(call.readings) else -math.inf
    return scores.tick_of(member.header, member.eviction, _share(member, call)[2], reading)


@inlined
def _share(member: MemberRecord, call: LookupRecord) -> tuple[Any, Any, int]:
    """Return a table's ids, their rows, and how many they are."""
    ids, rows, starts, _ = call.search
    first = starts[member.number]
    return _from(ids, first), _from(rows, first), starts[member.number + 1] - first


@inlined
def _kept(member: MemberRecord, call: LookupRecord) -> victims.Kept:
    _, rows, count = _share(member, call)
    return victims.Kept(
        rows, count, pointer_at(call.pins + 16 * member.number * call.num_pins, int64), call.num_pins
    )


@inlined
def _report(number: int, search: Search) -> Ints:
    return _from(search.report, REPORT_WORDS * (number + 1))


@inlined
def _misses(own: Ints, call: LookupRecord) -> Any:
    return admission.misses_at(call.memory + 8 * own[MEMORY], own[MISSES])


@inlined
def _start(number: int, call: LookupRecord) -> Any:
    return _from(call.row_starts, START_WORDS * number)


@inlined
def _from(words: Ints, first: int) -> Ints:
    return pointer_at(address_of(words) + 8 * first, int64)
