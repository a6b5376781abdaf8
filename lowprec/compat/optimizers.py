"""Hearing of every optimizer that may keep state for a ZCH table's rows, and keeping stock ones quick."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.optim import Adagrad, Optimizer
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
    pause: Callable[[Optimizer], bool],
) -> None:
    """Call these for any optimizer. None can be hooked by itself, since a table is not told of them.

    A closure is no part of the step: it may wait for lookups in other threads, which wait for steps. So
    ``pause`` comes before it and ``before_step`` again after it, if ``pause`` says that there is a table.
    """
    leave, rejoin = disable_dynamo(pause), disable_dynamo(before_step)

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_positional = len(args) > 1 and _takes_closure_first(type(optimizer).step)
        closure: Any = args[1] if is_positional else kwargs.get("closure")
        has_closure = callable(closure) and pause(optimizer)
        before_step(optimizer)
        if not has_closure:
            return None

        @functools.wraps(closure)
        def paused(*own: Any, **named: Any) -> Any:
            leave(optimizer)
            result = closure(*own, **named)
            rejoin(optimizer)
            return result

        if is_positional:
            return (optimizer, paused, *args[2:]), kwargs
        return args, {**kwargs, "closure": paused}

    def wrapper(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def set_state(optimizer: Optimizer, state: Any) -> None:
            method(optimizer, state)
            after_load(optimizer)

        return set_state

    # load_state_dict, deepcopy and pickle all end here, and torch has no global hook for them.
    wrap_method(Optimizer, "__setstate__", wrapper, "resetting the state of reused rows")
    register_optimizer_step_pre_hook(disable_dynamo(before))
    register_optimizer_step_post_hook(disable_dynamo(lambda optimizer, *_: after_step(optimizer)))


def watch_adagrad(before_state: Callable[[Optimizer], None]) -> None:
    """Call this whenever torch's Adagrad takes parameters. It alone makes its state before any step."""

    def wrapper(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def add_param_group(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            method(optimizer, *args, **kwargs)
            before_state(optimizer)

        return add_param_group

    wrap_method(Adagrad, "add_param_group", wrapper, "refusing state that cannot fit in memory")


@functools.cache
def _takes_closure_first(step: Callable[..., Any]) -> bool:
    return list(inspect.signature(step).parameters)[1:2] == ["closure"]
