"""The marks and hooks that ``apply_optimizer_in_backward`` leaves on a parameter."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

_MODULE = "torch.distributed.optim.apply_optimizer_in_backward"
_OPTIMIZERS, _CLASSES, _OPTIONS = "_in_backward_optimizers", "_optimizer_classes", "_optimizer_kwargs"
_FEATURE = "optimizers in the backward pass"


class OptimizerRequest(NamedTuple):
    """What was passed to ``apply_optimizer_in_backward``."""

    kind: type[Optimizer]
    options: dict[str, Any]


def optimizers_of(weight: Tensor) -> list[Optimizer]:
    """Return the optimizers that step ``weight`` in the backward pass."""
    return vars(weight).get(_OPTIMIZERS, [])


def requests_of(weight: Tensor) -> list[OptimizerRequest]:
    """Return how each of those was asked for."""
    return list(map(OptimizerRequest, vars(weight).get(_CLASSES, []), vars(weight).get(_OPTIONS, [])))


def mark(weight: Tensor, optimizer: Optimizer) -> None:
    """Have torchrec's ``in_backward_optimizer_filter`` know that ``optimizer`` steps ``weight``."""
    vars(weight)[_OPTIMIZERS] = [optimizer]


def attach(weight: Tensor, request: OptimizerRequest, optimizer: Optimizer, has_hook: bool = True) -> None:
    """Do as ``apply_optimizer_in_backward`` does, but with an optimizer that exists."""
    apply = private(f"{_MODULE}._apply_optimizer_in_backward", _FEATURE)
    apply(lambda *_, **__: optimizer, [weight], request.options, has_hook)
    attribute(weight, _CLASSES, _FEATURE)[-1] = request.kind


def detach(weight: Tensor) -> bool:
    """Undo ``attach``, and return whether there was a hook."""
    handles = []
    if requests_of(weight):
        attribute(sys.modules[_MODULE], "param_to_acc_grad_map", _FEATURE).pop(weight, None)
        handles = attribute(sys.modules[_MODULE], "param_to_optim_hook_handle_map", _FEATURE).pop(weight, [])
    for handle in handles:
        handle.remove()
    for name in (_OPTIMIZERS, _CLASSES, _OPTIONS):
        vars(weight).pop(name, None)
    return bool(handles)


@contextmanager
def detached(weight: Tensor) -> Iterator[None]:
    """Let ``weight`` be replaced in place. torch holds it weakly, and hooks the node that it has now."""
    pairs = list(zip(requests_of(weight), optimizers_of(weight), strict=False))
    has_hook = bool(pairs) and detach(weight)
    try:
        yield
    finally:
        for number, (request, optimizer) in enumerate(pairs):
            attach(weight, request, optimizer, has_hook and not number)  # one hook steps them all
