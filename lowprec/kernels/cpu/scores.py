"""What a training lookup does to an eviction policy's clocks and scores. ``policies.eviction`` defines it."""

import math
from typing import NamedTuple

from numba import float64, int64

from lowprec.kernels import index_layout as at
from lowprec.kernels import scoring
from lowprec.kernels.cpu.compiler import Double, Doubles, Ints, inlined
from lowprec.kernels.cpu.idmap import opened
from lowprec.kernels.cpu.simd import address_of, atomic_add, pointer_at, prefetch
from lowprec.kernels.cpu.victims import EMPTY
from lowprec.kernels.rules import MOST_COUNTED
from lowprec.kernels.scoring import HALF_LIVES_PER_ERA, LOWEST, Scoring

_AHEAD = 32
_elapsed = inlined(scoring.elapsed)


class EvictionRecord(NamedTuple):
    """An ``Advance``, less what changes from one lookup to the next."""

    scoring: int
    clock: int
    step: Double
    span: Double
    turnover: int  # ids
    ladder: Doubles


class TickRecord(NamedTuple):
    """One lookup's numbers."""

    now: float  # the time on the policy's own clock, afterwards
    value: float  # what the rows that it uses are raised to, or what each use adds
    expiry: float  # only rows below this may go, and under a TTL they all do
    rescale: float
    set_back: float


@inlined
def tick_of(header: Ints, policy: EvictionRecord, count: int, reading: float) -> TickRecord:
    """Work out the numbers of a lookup of ``count`` ids, changing nothing."""
    clocks = _clocks(header)
    if policy.scoring == Scoring.ADAPTIVE:
        now = clocks[0] + _elapsed(count / policy.turnover)
        set_back = now // policy.span * policy.span
        return TickRecord(now - set_back, now - set_back + policy.ladder[1], math.inf, 1.0, set_back)
    now = max(clocks[policy.clock] + policy.step, reading)
    if policy.scoring == Scoring.LFU:
        into_era = now % (HALF_LIVES_PER_ERA * policy.span)
        rescale = 1.0 if into_era else 2.0**-HALF_LIVES_PER_ERA
        return TickRecord(now, 2.0 ** (into_era / policy.span), math.inf, rescale, 0.0)
    latest = now
    for clock in range(header[at.NUM_CLOCKS]):
        latest = max(latest, clocks[clock])
    return TickRecord(
        now, latest + policy.span, latest if policy.scoring == Scoring.TTL else math.inf, 1.0, 0.0
    )


@inlined
def advance(header: Ints, policy: EvictionRecord, tick: TickRecord) -> None:
    """Move the clock on, and bring all the scores down if they would grow too large."""
    _clocks(header)[policy.clock] = tick.now
    if tick.rescale != 1 or tick.set_back:
        scores, header[at.HEAP_STATE] = opened(header).scores, EMPTY
        for row in range(header[at.ROOM]):
            scores[row] = max(scores[row] * tick.rescale - tick.set_back, LOWEST)


@inlined
def first_score(policy: EvictionRecord, tick: TickRecord) -> float:
    """Return what a new row scores before its lookup counts."""
    return 0.0 if policy.scoring == Scoring.LFU else tick.value


@inlined
def record(
    header: Ints, policy: EvictionRecord, value: float, rows: Ints, first: int, last: int, is_alone: bool
) -> None:
    """Score some rows of a lookup. Unless this thread ``is_alone``, others may be scoring the same rows.

    Each use adds the same value, so the order of a row's additions cannot change their rounding.
    """
    scores, ladder = opened(header).scores, policy.ladder
    for i in range(first, last):
        row = rows[i]
        prefetch(address_of(scores) + 8 * rows[min(i + _AHEAD, last - 1)])
        if row < 0:
            continue
        if policy.scoring == Scoring.ADAPTIVE:  # a row climbs one rung, however often it is used
            score, clock = scores[row], value - ladder[1]
            uses = int64(score) & MOST_COUNTED
            if score != clock + ladder[uses]:  # threads that race here write the same score
                scores[row] = clock + ladder[min(uses + 1, MOST_COUNTED)]
        elif policy.scoring != Scoring.LFU:
            if scores[row] < value:
                scores[row] = value
        elif is_alone:
            scores[row] += value
        else:
            atomic_add(scores, row, value)


@inlined
def _clocks(header: Ints) -> Doubles:
    return pointer_at(address_of(header) + 8 * header[at.CLOCKS], float64)
