"""Telling torch's clipping and loss scaling of our gradients: their class, and that they differ by rank."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from lowprec.integrations.patching import wrap_method
from lowprec.integrations.private_names import missing, private

_CLIPPING = "clipping the gradients of sharded tables"
_GROUP = "_group_tensors_by_device_and_dtype"


class AllGradients:
    """Stands for a list of tensors inside ``torch.nn.utils``' clipping, as if they were one.

    Only that code ever sees it, so no op on a real gradient has to communicate.
    """

    def __init__(self, local: list[Tensor], norm: Callable[[float], Tensor]) -> None:
        self.local, self.norm = local, norm

    def mul_(self, factor: Tensor) -> None:
        group = private(f"torch.utils._foreach_utils.{_GROUP}", _CLIPPING)
        for (device, _), ([own], _) in group([self.local]).items():
            torch._foreach_mul_(own, factor.to(device))

    def clamp_(self, min: float | None = None, max: float | None = None) -> None:
        for tensor in self.local:
            tensor.clamp_(min, max)

    @classmethod
    def __torch_function__(
        cls, func: object, _: object, args: Sequence[Any], kwargs: object = None
    ) -> object:
        own, number = args[0][0] if isinstance(args[0], list) else args[0], args[1]
        ops: dict[object, Callable[[], object]] = {
            torch.linalg.vector_norm: lambda: own.norm(number),
            torch._foreach_norm: lambda: [own.norm(number)],
            torch._foreach_mul_: lambda: own.mul_(number),
            torch._foreach_clamp_min_: lambda: own.clamp_(min=number),
            torch._foreach_clamp_max_: lambda: own.clamp_(max=number),
        }
        return ops[func]() if func in ops else NotImplemented


def allow_foreach_clipping(kind: type) -> None:
    """Keep ``foreach`` the default of the clipping functions for gradients of this class, as DTensor does."""
    with suppress(RuntimeError):  # without it, clipping is only slower
        private("torch.utils._foreach_utils._foreach_supported_types", "clipping").append(kind)


def join_gradients(join: Callable[[list[Tensor]], AllGradients | None]) -> None:
    """Have the clipping functions work on ``join(tensors)``, unless that is None.

    Programs import those functions by name, so this replaces the helper with which they all begin.
    """
    seen: list[object] = []

    def wrapper(group: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(group)
        def joined(lists: list[list[Tensor]]) -> object:
            seen[:] = [True]
            if (whole := join(lists[0])) is None:
                return group(lists)
            return {(whole.local[0].device, whole.local[0].dtype): ([[whole]], [])}

        return joined

    wrap_method(clip_grad, _GROUP, wrapper, _CLIPPING)
    torch.nn.utils.get_total_norm([torch.zeros(1, device="cpu")])
    if not seen:
        raise missing(f"{clip_grad.__name__}.{_GROUP}", _CLIPPING)


def after_overflow_check(share: Callable[[Optimizer, dict[torch.device, Tensor]], None]) -> None:
    """Call ``share(optimizer, flags)`` when a ``GradScaler`` has flagged each device that overflowed."""

    def wrapper(unscale: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(unscale)
        def shared(self: object, optimizer: Optimizer, *args: object, **kwargs: object) -> object:
            flags = unscale(self, optimizer, *args, **kwargs)
            share(optimizer, flags)
            return flags

        return shared

    wrap_method(torch.amp.GradScaler, "_unscale_grads_", wrapper, "loss scaling with sharded tables")
