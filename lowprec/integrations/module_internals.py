"""The private parts of ``nn.Module`` that a module needs if it holds more than tensors."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, Self

from torch import nn

from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import missing

REPLICA_MARKS = frozenset(["_is_replica", "_is_fsdp_managed_module"])  # what DataParallel and FSDP set
_GLOBAL_HOOKS = [f"_global_{way}_{when}hooks" for way in ("forward", "backward") for when in ("", "pre_")]

registered_parameters = attrgetter("_parameters")  # several times as quick as `module.weight`
registered_children = attrgetter("_modules")


def registered_buffers(module: nn.Module) -> dict[str, Any]:
    """Return a module's own buffers, by name."""
    return module._buffers


def replace_buffers(module: nn.Module, buffers: dict[str, Any]) -> None:
    """Replace all of a module's buffers at once, so that no other thread sees some of each."""
    vars(module)["_buffers"] = buffers


class MovableModule(nn.Module):
    """A module that hears of ``to``, ``to_empty``, ``share_memory`` and the like, which have no hook."""

    def __init__(self) -> None:
        if not hasattr(nn.Module, "_apply"):
            raise missing("torch.nn.Module._apply", "moving a ZCH table's ids with its weight")
        super().__init__()

    def _move(self, move: Callable[[], Any], convert: Callable[[Any], Any]) -> None:
        """Call ``move``, which does what torch would have done: ``convert`` to each tensor."""
        move()

    def _apply(self, fn: Any, *args: Any, **kwargs: Any) -> Self:
        self._move(partial(super()._apply, fn, *args, **kwargs), fn)
        return self


@contextmanager
def without_load_hooks(module: nn.Module) -> Iterator[list[Callable[..., Any]]]:
    """Yield the hooks that run before ``module`` is loaded, and keep torch from running them too."""
    hooks = attribute(module, "_load_state_dict_pre_hooks", "loading a ZCH table")
    module._load_state_dict_pre_hooks = {}
    try:
        yield list(hooks.values())
    finally:
        module._load_state_dict_pre_hooks = hooks


def has_own_calls(module: nn.Module) -> bool:
    """Return whether calling ``module`` may do more than its class's ``forward``, as with a hook."""
    own = vars(module)
    try:
        return bool(
            own["_forward_hooks"]
            or own["_forward_pre_hooks"]
            or own["_backward_hooks"]
            or own["_backward_pre_hooks"]
            or "forward" in own
            or own.get("_compiled_call_impl")
        )
    except KeyError:
        return True


def has_global_hooks() -> bool:
    """Return whether there may be a hook that runs whenever any module is called."""
    return any(getattr(nn.modules.module, name, True) for name in _GLOBAL_HOOKS)
