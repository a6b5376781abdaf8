"""The private parts of ``nn.Module`` that a module needs if it holds more than tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, repeat
from operator import attrgetter, contains
from typing import Any, Self

from torch import nn

from lowprec.compat.hooks import attribute
from lowprec.compat.names import missing

REPLICA_MARKS = frozenset(["_is_replica", "_is_fsdp_managed_module"])  # what DataParallel and FSDP set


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


def are_plainly_called(modules: Sequence[nn.Module]) -> bool:
    """Return whether calling each module is known to just run its class's ``forward``."""
    try:
        has_hooks = any(chain(_global_hooks(nn.modules.module), *map(_own_hooks, modules)))
    except AttributeError:
        return False
    return not has_hooks and not any(map(contains, map(vars, modules), repeat("forward")))


def have_call_hooks(modules: Iterable[nn.Module]) -> bool:
    """Return whether any of the modules has a forward or backward hook of its own."""
    try:
        return any(chain.from_iterable(map(_call_hooks, modules)))
    except AttributeError:  # only a warning depends on it
        return False


_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_call_hooks = attrgetter(*_HOOKS)
_own_hooks, _global_hooks = (
    attrgetter(*_HOOKS, "_compiled_call_impl"),
    attrgetter(*(f"_global{n}" for n in _HOOKS)),
)
