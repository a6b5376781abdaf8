"""The arithmetic that kernels can fuse with rounding, as plain data that every back end reads."""

from enum import IntEnum
from typing import NamedTuple

import torch

# In a step, one 16-bit draw serves an element's weight, and its state number k takes the draw times
# the k-th of these, modulo 2**16. They are odd, so each product is exactly uniform, and powers of a
# number chosen so that any two of the four draws cover their square evenly.
STATE_MULTIPLIERS = (24055, 24055**2 % 2**16, 24055**3 % 2**16)

SKETCH_HASHES, MOST_COUNTED = 4, 255  # of the count-min sketch that admits ids


class Pointwise(IntEnum):
    """In-place ops on a tensor ``w``, with tensors ``x`` and ``y`` and a number ``alpha``."""

    SCALE = 0  # w * alpha
    ADD = 1  # w + alpha * x
    LERP = 2  # w + alpha * (x - w)
    ADDCMUL = 3  # w + alpha * x * y
    ADDCDIV = 4  # w + alpha * x / y


class Rule(IntEnum):
    """Optimizer updates. ``reference.update`` spells each one out."""

    SGD = 0
    MOMENTUM = 1
    NESTEROV = 2
    ADAGRAD = 3
    ROWWISE_ADAGRAD = 4
    ADAM = 5
    AMSGRAD = 6
    ROWWISE_ADAM = 7
    ROWWISE_RMSPROP = 8  # row-wise Adam with no momentum

    @property
    def num_states(self) -> int:
        """How many state tensors the rule keeps."""
        return (0, 1, 1, 1, 1, 2, 3, 3, 2)[self]

    @property
    def num_rowwise(self) -> int:
        """How many of them, from the first, have one number for each row."""
        return (0, 0, 0, 0, 1, 0, 0, 2, 2)[self]

    def state_widths(self, width: int) -> list[int]:
        """Return how many numbers each state tensor has for a row of ``width`` weights."""
        return [1] * self.num_rowwise + [width] * (self.num_states - self.num_rowwise)


class Scalars(NamedTuple):
    """The numbers of one step, with schedules and bias corrections already folded in."""

    lr: float
    sign: float = 1.0  # multiplies the gradient: -1 to maximise
    l2: float = 0.0  # weight decay that joins the gradient
    shrink: float = 1.0  # Adam's decoupled weight decay, which multiplies the weight
    eps: float = 0.0
    keep: float = 0.0  # first moment = keep * itself + gain * gradient
    gain: float = 1.0
    square_gain: float = 0.0  # the second moment moves this far toward the squared gradient
    root_scale: float = 1.0  # multiplies the second moment's root, before eps is added


class Update(NamedTuple):
    """One parameter's step."""

    rule: Rule
    scalars: Scalars
    states: tuple[str, ...] = ()  # the names of its state, in the rule's order
    start: float = 0.0  # the value of state that is new

    @property
    def moves_idle_rows(self) -> bool:
        """Whether a row whose gradient is zero may change, through weight decay or momentum."""
        if self.rule in (Rule.ROWWISE_ADAM, Rule.ROWWISE_RMSPROP):
            return False
        return self.rule not in (Rule.SGD, Rule.ADAGRAD, Rule.ROWWISE_ADAGRAD) or self.decays

    @property
    def decays(self) -> bool:
        """Whether it has weight decay of either kind."""
        return self.scalars.l2 != 0 or self.scalars.shrink != 1

    def is_rowwise(self, name: str) -> bool:
        """Return whether the state called ``name`` has one number for each row."""
        return name in self.states[: self.rule.num_rowwise]


def working_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Return the dtype in which arithmetic on ``tensor`` is done."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
