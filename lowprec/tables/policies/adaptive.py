"""The arithmetic of ``Adaptive``'s scores, which every back end shares.

A row is worth ``1 + uses``, halved for each half-life since the last of them. Its score is the logarithm
of that plus the clock, so it stands still between uses. It is a whole number, and exact in a float64::

    | (clock at the last use + log2(1 + uses)) in 2**-20 half-lives | uses: 8 bits |
"""

import math
from array import array

from torch import Tensor

from lowprec.kernels.scoring import LOWEST, STEP, STEPS_PER_HALF_LIFE

ERA = 2.0**51  # the clock goes back by this much before it gets too large to be exact

# What each number of uses scores, over the clock.
LADDER = array("d", (round(STEPS_PER_HALF_LIFE * math.log2(1 + n)) * STEP + n for n in range(STEP)))


def set_back_(scores: Tensor, time: float) -> Tensor:
    """Change ``scores`` to what they are on a clock that is ``time`` behind."""
    return scores.sub_(time).clamp_(min=LOWEST)


def explain(scores: Tensor, time: float) -> dict[str, Tensor]:
    """Return rows' uses, and what they are worth at ``time``."""
    uses = scores % STEP
    return {"uses": uses, "worth": ((scores - uses - time) / (STEP * STEPS_PER_HALF_LIFE)).exp2()}
