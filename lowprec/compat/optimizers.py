"""Hearing of every optimizer that may keep state for a ZCH table's rows, and keeping stock ones quick."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowprec.compat.compiler import disable_dynamo
from lowprec.compat.hooks import wrap_method
from lowprec.compat.names import private

# What is on a thread's stack from before the first of a step's hooks until after the last.
STEP_CODE = Optimizer.profile_hook_step(print).__code__


def allow_foreach(kind: type) -> None:
    """Keep ``foreach`` a stock optimizer's default for a group that has this class, as DTensor does."""
    private("torch.optim.optimizer._foreach_supported_types", "foreach optimizers").append(kind)


def watch_optimizers(
    before_step: Callable[[Optimizer], None],
    after_step: Callable[[Optimizer], None],
    after_load: Callable[[Optimizer], None],
) -> None:
    """Call these for any optimizer. None can be hooked by itself, since a table is not told of them."""

    def hook(call: Callable[[Optimizer], None]) -> Any:
        return disable_dynamo(lambda optimizer, *_: call(optimizer))

    def wrapper(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def set_state(optimizer: Optimizer, state: Any) -> None:
            method(optimizer, state)
            after_load(optimizer)

        return set_state

    # load_state_dict, deepcopy and pickle all end here, and torch has no global hook for them.
    wrap_method(Optimizer, "__setstate__", wrapper, "resetting the state of reused rows")
    register_optimizer_step_pre_hook(hook(before_step))
    register_optimizer_step_post_hook(hook(after_step))
