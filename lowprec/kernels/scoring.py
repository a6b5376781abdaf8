"""What kernels must know of the eviction policies, whose clocks they move by themselves."""

from decimal import Context, Decimal
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from lowprec.kernels.rules import MOST_COUNTED

HALF_LIVES_PER_ERA = 256  # LFU's scores grow instead of decaying. After this many they are all scaled back.
LOWEST = -(2.0**52)  # no score is set back further than this
NUM_POWERS = 256

# Adaptive's scores are whole numbers, which `tables.policies.adaptive` draws.
TURNOVERS_PER_HALF_LIFE = 6  # a turnover is as many ids looked up as the table has rows
STEPS_PER_HALF_LIFE = 2**20
STEP = MOST_COUNTED + 1
_LONGEST = 9  # in half-lives: after it, the most used row is worth less than a new one


class Scoring(IntEnum):
    """An eviction policy. Zero is none."""

    LRU = 1
    LFU = 2
    ADAPTIVE = 3
    TTL = 4


class Advance(NamedTuple):
    """A training lookup moves one ``clock`` on by ``step``, and at least to ``reading``."""

    scoring: int
    clock: int = 0
    step: float = 1.0
    reading: float = float("-inf")
    span: float = 0.0  # the half-life, the time to live, or ``Adaptive``'s era


def elapsed(turnovers: float) -> int:
    """Return how far a lookup moves Adaptive's clock: never 0, so a score shows which lookup set it."""
    half_lives = min(turnovers / TURNOVERS_PER_HALF_LIFE, _LONGEST)
    return max(round(half_lives * STEPS_PER_HALF_LIFE), 1) * STEP


@cache
def powers() -> list[float]:
    """Return the powers of two from 1 to 2 in equal steps, each as a float and then what that lacks."""
    fine = Context(prec=40)
    exact = [fine.power(2, fine.divide(step, NUM_POWERS)) for step in range(NUM_POWERS)]
    return [part for x in exact for part in (float(x), float(fine.subtract(x, Decimal(float(x)))))]
