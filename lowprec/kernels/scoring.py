"""What a GPU must know of the eviction policies, whose clocks it moves by itself."""

from decimal import Context, Decimal
from enum import IntEnum
from functools import cache
from typing import NamedTuple

HALF_LIVES_PER_ERA = 256  # LFU's scores grow instead of decaying. After this many they are all scaled back.
LOWEST = -(2.0**52)  # no score is set back further than this
NUM_POWERS = 256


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


@cache
def powers() -> list[float]:
    """Return the powers of two from 1 to 2 in equal steps, each as a float and then what that lacks."""
    fine = Context(prec=40)
    exact = [fine.power(2, fine.divide(step, NUM_POWERS)) for step in range(NUM_POWERS)]
    return [part for x in exact for part in (float(x), float(fine.subtract(x, Decimal(float(x)))))]
