"""Hearing of every optimizer that may train a table, and keeping stock ones quick."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.patching import once, wrap_method
from lowprec.integrations.private_names import private

_AFTER_LOAD: list[Callable[[Optimizer], None]] = []
_OWN_HOOKS: list[int] = []
_TORCH: Any = inspect.getmodule(Optimizer)
_Positional = tuple[Any, ...]
_Call = tuple[_Positional, dict[str, Any]]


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


def watch_steps(
    before_step: Callable[[Optimizer, Callable[[], bool]], Callable[[], None] | None],
    after_step: Callable[[Optimizer], None],
    breaks_graph: Callable[[Optimizer], bool],
) -> None:
    """Call these for any optimizer. None can be hooked by itself, since a table is not told of them.

    ``before_step`` is also given what tells whether the step is still under way, and returns what pauses
    it, or None. A closure is no part of the step: it may wait for lookups in other threads, which wait for
    steps. So the step is paused before it, and begun again after it. An optimizer whose class
    ``reports_its_steps`` is left to do so, and a compiled step is heard only if it ``breaks_graph``.
    """
    begin, end = disable_dynamo(before_step), disable_dynamo(after_step)

    def is_heard(optimizer: Optimizer) -> bool:
        if getattr(type(optimizer), "reports_its_steps", False):
            return False
        return not torch.compiler.is_compiling() or breaks_graph(optimizer)

    @disable_dynamo
    def before(optimizer: Optimizer, args: _Positional, kwargs: dict[str, Any]) -> _Call | None:
        held = weakref.ref(kwargs := _Arguments(kwargs))

        def is_under_way() -> bool:
            return held() is not None

        if (pause := before_step(optimizer, is_under_way)) is None:
            return None
        _around_closure_(optimizer, rest := list(args), kwargs, pause, lambda: begin(optimizer, is_under_way))
        return tuple(rest), kwargs

    _OWN_HOOKS[:] = [
        register_optimizer_step_pre_hook(lambda own, *call: before(own, *call) if is_heard(own) else None).id,
        register_optimizer_step_post_hook(lambda own, *_: end(own) if is_heard(own) else None).id,
    ]


def is_step_watched(optimizer: Optimizer) -> bool:
    """Return False only if no profiler, and no hook but those of ``watch_steps``, is to see a step."""
    try:
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return True
        hooks = [*_TORCH._global_optimizer_pre_hooks, *_TORCH._global_optimizer_post_hooks]
        return hooks != _OWN_HOOKS or torch.autograd._profiler_enabled()
    except AttributeError:
        return True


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


def around_update(
    optimizer: Optimizer, before: Callable[[], None], after: Callable[[], None]
) -> list[RemovableHandle]:
    """Have a step call ``before`` after its pre-hooks and closure, and ``after`` before its post-hooks.

    A global pre-hook may do this for the step that has called it.
    """

    @disable_dynamo
    def pre_hook(optimizer: Optimizer, args: _Positional, kwargs: dict[str, Any]) -> _Call:
        if not _around_closure_(optimizer, rest := list(args), kwargs, lambda: None, before):
            before()
        return tuple(rest), kwargs

    last = optimizer.register_step_pre_hook(pre_hook)
    first = optimizer.register_step_post_hook(disable_dynamo(lambda *_: after()))
    hooks: Any = first.hooks_dict_ref()
    hooks.move_to_end(first.id, last=False)
    return [last, first]


def _around_closure_(
    optimizer: Optimizer,
    args: list[Any],
    kwargs: dict[str, Any],
    before: Callable[[], object],
    after: Callable[[], object],
) -> bool:
    """Wrap the closure among a step's arguments, and return whether there is one."""
    is_positional = len(args) > 1 and _takes_closure_first(type(optimizer).step)
    if not callable(closure := args[1] if is_positional else kwargs.get("closure")):
        return False

    @functools.wraps(closure)
    def wrapped(*own: Any, **named: Any) -> Any:
        _eagerly(before)
        result = closure(*own, **named)
        _eagerly(after)
        return result

    if is_positional:
        args[1] = wrapped
    else:
        kwargs["closure"] = wrapped
    return True


@disable_dynamo
def _eagerly(function: Callable[[], object]) -> None:
    function()


@functools.cache
def _takes_closure_first(step: Callable[..., Any]) -> bool:
    return list(inspect.signature(step).parameters)[1:2] == ["closure"]
