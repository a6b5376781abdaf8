"""``capturable=True``: a step's count lives on the device, and its noise follows from that count.

The host cannot know how often a graph is replayed. So a weight's noise stream sets aside a stretch
of steps for the optimizer, and the optimizer's state says where that stretch begins.
"""

from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.device_steps import Clock
from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.rules import Rule
from lowprec.kernels.streams import STEP
from lowprec.tensor.subclass import SRTensor

_STRETCH = 2**32


def clock_of(
    group: dict[str, Any], state: dict[str, Any], device: torch.device, rule: Rule, is_sparse: bool
) -> Clock:
    """Return the clock of a parameter's next step. Its count moves to ``device`` if it is not there."""
    steps, lr = state.get("step", 0), group["lr"]
    if not isinstance(steps, Tensor) or (steps.dtype, steps.device) != (torch.int64, device):
        check_started(device)
        state["step"] = steps = torch.full((), int(steps), dtype=torch.int64, device=device)
    lr = lr.float() if isinstance(lr, Tensor) and lr.device == device and not lr.is_cpu else float(lr)
    decay = group["weight_decay"] if group.get("decoupled_weight_decay") else 0
    beta1, beta2 = (0.0, 0.0) if rule.num_rowwise else map(float, group.get("betas", (0, 0)))
    return Clock(steps, lr, float(group.get("lr_decay", 0)), beta1, beta2, float(decay), is_sparse)


def noise_offset(weight: Tensor, state: dict[str, Any]) -> int:
    """Return what to add to a step's number to get that of its noise. Call this before ``clock_of``."""
    if not isinstance(weight, SRTensor):
        return 0
    words = weight._stream.numpy()
    if "noise_offset" not in state:
        check_started(weight.device)
        state["noise_offset"] = int(words[STEP]) - int(state.get("step", 0)) - 1
    words[STEP] = max(words[STEP], state["noise_offset"] + _STRETCH)
    return state["noise_offset"]


def check_started(device: torch.device) -> None:
    """Raise in a capture. Call this before making state, which each replay would make again."""
    check_not_captured(device, "an optimizer's first step", "reset its state")
