"""Eviction policies. Each gives rows a score that only rises, and the lowest score goes first."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from torch import Tensor

from lowprec._checks import positive_int
from lowprec.kernels.scoring import HALF_LIVES_PER_ERA, Advance, Scoring, elapsed
from lowprec.tables.policies import adaptive


@dataclass(frozen=True)
class Adaptive:
    """When the table is full, weigh how often ids were used against how lately. There is nothing to set.

    A row is worth one more than the number of training lookups that used it, and that halves each time
    the table looks up six times its capacity in ids without it. A new id is worth one more than its
    repeats in the batch. It takes the row worth least only if it is worth more, and otherwise misses.
    """


@dataclass(frozen=True)
class LRU:
    """When the table is full, evict the id whose last training lookup is the oldest."""


@dataclass(frozen=True)
class LFU:
    """When the table is full, evict the id that has been looked up least, with old uses counting less.

    Args:
        half_life: The number of training lookups after which a use counts for half.
    """

    half_life: int = 10_000

    def __post_init__(self) -> None:
        positive_int("half_life", self.half_life)


@dataclass(frozen=True)
class TTL:
    """Evict an id once more than ``ttl`` has passed since its last training lookup, full or not.

    An id that has not expired is never evicted, so a table full of them misses new ids.

    Args:
        ttl: A number of steps, or a time on ``clock``. Where features share a table it may be a
            dict from feature name to either; each lookup then names its ``feature``.
        clock: Returns the time, such as that of the batch's latest event. It never runs backwards:
            an earlier reading counts as the latest so far. Without it, a step is one training
            lookup, of the feature that has had the most.
    """

    ttl: float | Mapping[str, float]
    clock: Callable[[], float] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.ttl, Mapping):
            object.__setattr__(self, "ttl", dict(self.ttl))
        spans = self.ttl.values() if isinstance(self.ttl, Mapping) else [self.ttl]
        if not spans or not all(isinstance(span, Real) and 0 < float(span) < math.inf for span in spans):
            raise ValueError(f"ttl must be a positive number, or a dict of them by feature; got {self.ttl!r}")
        if self.clock is not None and not callable(self.clock):
            raise TypeError(f"clock must be a function that returns the time, got {self.clock!r}")


Eviction = Adaptive | LRU | LFU | TTL


class Tick(NamedTuple):
    """What one training lookup does to the scores."""

    times: list[float]  # the policy's clocks, afterwards
    value: float  # what the rows that it uses are raised to
    adds: bool = False  # or, instead, what each use adds
    expiry: float | None = None  # rows below this go, whether or not there is need
    rescale: float = 1.0
    ladder: float | None = None  # or the clock that ``adaptive.LADDER`` stands on, as each climbs a rung
    set_back: float = 0.0  # how far that clock goes back, once victims are chosen
    advance: Advance | None = None  # or, in place of all that, what a GPU works it out from


def describe(policy: Eviction | None) -> list[int]:
    """Return numbers that are equal for two policies when one can use the other's scores."""
    if isinstance(policy, TTL):
        return [3, len(start_times(policy))] if policy.clock is None else [4, 0]
    if isinstance(policy, LFU):
        return [2, policy.half_life]
    if isinstance(policy, Adaptive):
        return [5, 0]
    return [int(policy is not None), 0]


def start_times(policy: Eviction) -> list[float]:
    """Return the clocks of a new table. Features that have their own TTL in steps each have one."""
    if isinstance(policy, TTL) and policy.clock is not None:
        return [-math.inf]
    return [0.0] * (len(policy.ttl) if isinstance(policy, TTL) and isinstance(policy.ttl, Mapping) else 1)


def clocks_of(policy: Eviction | None) -> list[float]:
    """As ``start_times``, but a table with no policy has none."""
    return [] if policy is None else start_times(policy)


def as_saved(policy: Eviction | None, scores: Tensor, times: list[float]) -> tuple[Tensor, list[float]]:
    """Return scores and clocks in a form that shards have in common. ``scores`` may be changed in place.

    ``Adaptive``'s clock runs with each shard's own traffic, so it is set back to zero.
    """
    return (adaptive.set_back_(scores, times[0]), [0.0]) if isinstance(policy, Adaptive) else (scores, times)


def has_clock(policy: Eviction | None) -> bool:
    """Return whether a policy's time is read from a clock of the user's."""
    return isinstance(policy, TTL) and policy.clock is not None


def read_clock(policy: Eviction | None) -> float:
    """Return the time on a TTL's clock, or minus infinity for a policy that has none."""
    if not (isinstance(policy, TTL) and policy.clock is not None):
        return -math.inf
    if not math.isfinite(reading := float(policy.clock())):
        raise ValueError(f"the TTL's clock must return a finite number, got {reading}")
    return reading


def tick(
    policy: Eviction,
    times: list[float],
    feature: str | None,
    steps: int = 1,
    turnovers: float = 0.0,
    reading: float = -math.inf,
) -> Tick:
    """Work out a lookup's effect, changing nothing. With ``steps=0``, rows arrive by another way.

    ``turnovers`` is its number of ids over the table's capacity, and ``reading`` is from :func:`read_clock`.
    """
    if isinstance(policy, TTL):
        return _tick_ttl(policy, times, feature, steps, reading)
    if isinstance(policy, Adaptive):
        if not steps:
            return Tick(times, times[0] + adaptive.LADDER[1])
        back, now = divmod(times[0] + elapsed(turnovers), adaptive.ERA)
        return Tick([now], now + adaptive.LADDER[1], ladder=now, set_back=back * adaptive.ERA)
    now = times[0] + steps
    if isinstance(policy, LRU):
        return Tick([now], now)
    into_era = now % (HALF_LIVES_PER_ERA * policy.half_life)
    rescale = 2.0**-HALF_LIVES_PER_ERA if steps and not into_era else 1.0
    return Tick([now], 2.0 ** (into_era / policy.half_life), adds=True, rescale=rescale)


def explain(policy: Eviction, scores: Tensor, times: list[float]) -> dict[str, Tensor]:
    """Return what rows' scores say of their ids, under the names that ``ZCHEmbedding.metadata`` gives."""
    if isinstance(policy, Adaptive):
        return adaptive.explain(scores, times[0])
    if isinstance(policy, LRU):
        return {"last_seen": scores}
    if isinstance(policy, LFU):
        return {"uses": scores / tick(policy, times, None, steps=0).value}
    if isinstance(policy.ttl, Mapping):  # a row does not say which feature's TTL it was given
        return {"expires": scores}
    return {"last_seen": scores - policy.ttl, "expires": scores}


def advance(
    policy: Eviction | None, feature: str | None, turnovers: float = 0.0, reading: float = -math.inf
) -> Advance:
    """Return what a kernel works a lookup's ``Tick`` out from."""
    if policy is None:
        return Advance(0)
    if isinstance(policy, LRU):
        return Advance(Scoring.LRU)
    if isinstance(policy, LFU):
        return Advance(Scoring.LFU, span=float(policy.half_life))
    if isinstance(policy, Adaptive):
        return Advance(Scoring.ADAPTIVE, step=float(elapsed(turnovers)), span=adaptive.ERA)
    span, clock = _span_and_clock(policy, feature)
    if policy.clock is None:
        return Advance(Scoring.TTL, clock, span=float(span))
    return Advance(Scoring.TTL, 0, 0.0, reading, float(span))


def _tick_ttl(policy: TTL, times: list[float], feature: str | None, steps: int, reading: float) -> Tick:
    if isinstance(policy.ttl, Mapping) and not steps:
        span, own = max(policy.ttl.values()), 0
    else:
        span, own = _span_and_clock(policy, feature)
    if policy.clock is None:
        times = [time + steps * (place == own) for place, time in enumerate(times)]
    else:
        times = [max(times[0], reading)]
    return Tick(times, max(times) + span, expiry=max(times))


def _span_and_clock(policy: TTL, feature: str | None) -> tuple[float, int]:
    if not isinstance(policy.ttl, Mapping):
        return policy.ttl, 0
    if feature is None or feature not in policy.ttl:
        raise ValueError(
            f"this table has a TTL for each of {sorted(policy.ttl)}; pass one as feature=, not {feature!r}"
        )
    return policy.ttl[feature], sorted(policy.ttl).index(feature)
