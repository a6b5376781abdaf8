"""The arithmetic of ``Adaptive``'s scores, which every back end shares.

A row is worth ``1 + uses``, halved for each half-life since the last of them. Its score is the logarithm
of that plus the clock, so it stands still between uses. It is a whole number, and exact in a float64::

    | (clock at the last use + log2(1 + uses)) in 2**-20 half-lives | uses: 8 bits |
"""

import math
from array import array

from torch import Tensor

from lowprec.kernels.rules import MOST_COUNTED
from lowprec.kernels.scoring import LOWEST

TURNOVERS_PER_HALF_LIFE = 6  # a turnover is as many ids looked up as the table has rows
ERA = 2.0**51  # the clock goes back by this much before it gets too large to be exact

_STEPS_PER_HALF_LIFE = 2**20
_STEP = MOST_COUNTED + 1
_LONGEST = 9  # in half-lives: after it, the most used row is worth less than a new one

# What each number of uses scores, over the clock.
LADDER = array("d", (round(_STEPS_PER_HALF_LIFE * math.log2(1 + n)) * _STEP + n for n in range(_STEP)))


def elapsed(turnovers: float) -> int:
    """Return how far a lookup moves the clock. It always does, so a score shows if this lookup set it."""
    half_lives = min(turnovers / TURNOVERS_PER_HALF_LIFE, _LONGEST)
    return max(round(half_lives * _STEPS_PER_HALF_LIFE), 1) * _STEP


def set_back_(scores: Tensor, time: float) -> Tensor:
    """Change ``scores`` to what they are on a clock that is ``time`` behind."""
    return scores.sub_(time).clamp_(min=LOWEST)


def explain(scores: Tensor, time: float) -> dict[str, Tensor]:
    """Return rows' uses, and what they are worth at ``time``."""
    uses = scores % _STEP
    return {"uses": uses, "worth": ((scores - uses - time) / (_STEP * _STEPS_PER_HALF_LIFE)).exp2()}
