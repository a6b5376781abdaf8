"""Hearing of every optimizer that may keep state for a ZCH table's rows, and keeping stock ones quick."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Adagrad, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from lowprec.compat.compiler import disable_dynamo
from lowprec.compat.hooks import once, wrap_method
from lowprec.compat.names import private

_AFTER_LOAD: list[Callable[[Optimizer], None]] = []


class _Arguments(dict[str, Any]):
    """A step's keyword arguments. torch holds them until the step has ended, whether or not it raises."""


def groups_of(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return its parameter groups. A wrapper that is being unpickled may have none yet."""
    return vars(optimizer).get("param_groups") or getattr(optimizer, "param_groups", [])


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return all that ``optimizer`` trains."""
    return [weight for group in groups_of(optimizer) for weight in group["params"]]


def allow_foreach(kind: type) -> None:
    """Keep ``foreach`` a stock optimizer's default for a group that has this class, as DTensor does."""
    private("torch.optim.optimizer._foreach_supported_types", "foreach optimizers").append(kind)


def watch_optimizers(
    before_step: Callable[[Optimizer, Callable[[], bool]], Callable[[], None] | None],
    after_step: Callable[[Optimizer], None],
) -> None:
    """Call these for any optimizer. None can be hooked by itself, since a table is not told of them.

    ``before_step`` is also given what tells whether the step is still under way, and returns what pauses
    it, or None. A closure is no part of the step: it may wait for lookups in other threads, which wait for
    steps. So the step is paused before it, and begun again after it. An optimizer whose class
    ``reports_its_steps`` is left to do so.
    """
    begin, call = disable_dynamo(before_step), disable_dynamo(lambda function: function())

    def before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if getattr(type(optimizer), "reports_its_steps", False):
            return None
        held = weakref.ref(kwargs := _Arguments(kwargs))

        def is_under_way() -> bool:
            return held() is not None

        if (pause := before_step(optimizer, is_under_way)) is None:
            return None
        is_positional = len(args) > 1 and _takes_closure_first(type(optimizer).step)
        closure: Any = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure):
            return args, kwargs

        @functools.wraps(closure)
        def paused(*own: Any, **named: Any) -> Any:
            call(pause)
            result = closure(*own, **named)
            begin(optimizer, is_under_way)
            return result

        if is_positional:
            return (optimizer, paused, *args[2:]), kwargs
        kwargs["closure"] = paused
        return args, kwargs

    def after(optimizer: Optimizer, *_: Any) -> None:
        if not getattr(type(optimizer), "reports_its_steps", False):
            after_step(optimizer)

    register_optimizer_step_pre_hook(disable_dynamo(before))
    register_optimizer_step_post_hook(disable_dynamo(after))


def watch_loads(after_load: Callable[[Optimizer], None]) -> None:
    """Call ``after_load`` when any optimizer has been given state."""
    _AFTER_LOAD.append(after_load)
    # load_state_dict, deepcopy and pickle all end here, and torch has no global hook for them.
    once(wrap_method, Optimizer, "__setstate__", _telling_of_loads, "finding a loaded optimizer")


def _telling_of_loads(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def set_state(optimizer: Optimizer, state: object) -> None:
        method(optimizer, state)
        for after_load in _AFTER_LOAD:
            after_load(optimizer)

    return set_state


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
