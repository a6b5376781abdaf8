"""The rule by which an ``SRTensor`` gets its rounding noise.

A table has a key, which never changes and which its copies share, and a step, which every write moves
on. An element's noise is a hash of the key, the step, its position and, outside a fused optimizer step,
its own unrounded bits. So replicas, shards and resumed runs round alike, since their values are the same.
An average rounds apart from its weight, since its values differ.

All that is left to do here is to see that no tensor takes a step twice.
"""

from numbers import Real

import torch
from torch import Tensor

from lowprec.integrations.aten import FUSED_STEPS, Op
from lowprec.kernels.streams import COPIED, SEED, STEP, TABLE

aten = torch.ops.aten

# An optimizer's update adds 1 to the step, and any other write adds this. So the low bits count updates,
# and a model that takes the mean of its trained copies does not go on to the steps that they have used.
STRIDE = 2**24

_UPDATES = {aten.sub_, aten.addcmul_, aten.addcdiv_, *FUSED_STEPS}


def steps_taken(func: Op, alpha: object = 1) -> int:
    """Return how far the write ``func`` moves a stream on."""
    is_descent = func.overloadpacket is aten.add_ and isinstance(alpha, Real) and alpha < 0
    return 1 if is_descent or func.overloadpacket in _UPDATES else STRIDE


def updates_in(step: int) -> int:
    """Return how many optimizer updates a stream at ``step`` has had, modulo ``STRIDE``."""
    return step % STRIDE


def for_copy(stream: Tensor) -> Tensor:
    """Return the stream for a copy: the same, with a note of the step at which it was taken."""
    return torch.cat([stream[:COPIED], stream[STEP:COPIED] + 1])


def copy_back_(stream: Tensor, source: Tensor) -> None:
    """Have ``stream`` skip the steps of ``source``, if that has been updated in its place.

    Some optimizers update a clone of the weight and copy it back, and compiled code does the same with
    the weight's own stream. An older copy, such as an average, leaves the step alone, so that one replica
    can borrow its values and still agree with the others.
    """
    if stream is not source:
        has_key = (source[SEED] == stream[SEED]) & (source[TABLE] == stream[TABLE])
        is_current = (source[COPIED] > stream[STEP]) | (source[COPIED] == stream[COPIED])
        step = torch.where(has_key & is_current, stream[STEP].maximum(source[STEP]), stream[STEP])
        if type(stream) is Tensor:  # copy_ would refuse a stream that was made under inference_mode
            stream.numpy()[STEP] = step
        else:
            stream.copy_(torch.cat([stream[:STEP], step[None], stream[COPIED:]]))
