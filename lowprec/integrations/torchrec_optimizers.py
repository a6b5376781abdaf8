"""Wrappers on torchrec's optimizers, which run no hooks, and take parameters to be the same on every rank."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from lowprec.integrations.patching import attribute, wrap_method

_CLIPPING = "clipping the gradients of sharded tables"

Norm = Callable[[float, Mapping[Any, list[Tensor]]], tuple[Tensor, list[Tensor]]]
Rewrite = Callable[[Mapping[Any, Tensor], dict[str, Any]], dict[str, Any]]


def replace_norm(norm_for: Callable[[Optimizer], Norm | None]) -> None:
    """Have each new ``GradientClippingOptimizer`` use ``norm_for(optimizer)``, unless that is None.

    A norm is given its order, and the weights that the user said were sharded, by their process groups.
    """

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def __init__(self: Any, *args: object, **kwargs: object) -> None:
            build(self, *args, **kwargs)
            if (norm := norm_for(self)) is not None:
                order, declared = (attribute(self, n, _CLIPPING) for n in ("_norm_type", "_sharded_params"))
                declared.setdefault((), [])  # its other path leaves out empty gradients, which differ by rank
                self.compute_total_grad_norm = functools.partial(norm, order, declared)

        return __init__

    wrap_method(GradientClippingOptimizer, "__init__", wrapper, _CLIPPING)


def rewrite_keyed_state(after_saving: Rewrite, before_loading: Rewrite) -> None:
    """Pass each ``KeyedOptimizer``'s state dicts through these, with its weights by key."""
    describe, restore = KeyedOptimizer.state_dict, KeyedOptimizer.load_state_dict

    @functools.wraps(describe)
    def state_dict(self: KeyedOptimizer) -> dict[str, Any]:
        return after_saving(self.params, describe(self))

    @functools.wraps(restore)
    def load_state_dict(self: KeyedOptimizer, state_dict: dict[str, Any]) -> None:
        restore(self, before_loading(self.params, state_dict))

    KeyedOptimizer.state_dict, KeyedOptimizer.load_state_dict = state_dict, load_state_dict
