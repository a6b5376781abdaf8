"""An optimizer's step as a GPU is given it, and the clock that lets a CUDA graph replay one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from lowprec.kernels.descriptors import Entries
from lowprec.kernels.rules import Rule, Scalars


class Clock(NamedTuple):
    """A count of steps that a device keeps, and all that makes a step's numbers depend on it."""

    steps: Tensor
    lr: float | Tensor
    lr_decay: float
    beta1: float
    beta2: float
    decay: float  # Adam's decoupled weight decay
    is_sparse: bool

    def applied(self, scalars: Scalars, step: int) -> Scalars:
        """Return ``scalars`` with the schedules and bias corrections of step number ``step``."""
        lr, root = float(self.lr), math.sqrt(1 - self.beta2**step)
        rate = lr / (1 + (step - 1) * self.lr_decay) / (1 - self.beta1**step)
        scale = root if self.is_sparse else 1.0
        return scalars._replace(lr=rate * scale, shrink=1 - lr * self.decay, root_scale=scale / root)


class DeviceStep(NamedTuple):
    """A sparse or dense step of 2-D tensors. A ``clock`` counts it, and its count is added to the noise's."""

    table: Tensor
    states: list[Tensor]
    gradient: Entries | Tensor
    rule: Rule
    scalars: Scalars
    stream: Sequence[int]
    nearest: bool
    clock: Clock | None = None
