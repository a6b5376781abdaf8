"""The private parts of ``nn.Module`` and ``Optimizer`` that keep a converted model converted."""

import functools
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec.compat.hooks import attribute, wrap_method

EXTRA_STATE = "_extra_state"  # the key of what a module's `get_extra_state` returns

_CHECKPOINTS = "the state dict of a converted model"


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters of ``module`` itself, under all their names, whatever its class overrides."""
    parameters = attribute(module, "_parameters", "converted models")
    return {name: parameter for name, parameter in parameters.items() if parameter is not None}


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the children of ``module`` under all their names, whatever its class overrides."""
    modules = attribute(module, "_modules", "walking a model")
    return {name: each for name, each in modules.items() if each is not None}


def has_state_dict_hook(owner: nn.Module | Optimizer, hook: Callable[..., Any]) -> bool:
    """Return whether ``hook`` runs after ``owner.state_dict()``."""
    name = "_state_dict_hooks" if isinstance(owner, nn.Module) else "_optimizer_state_dict_post_hooks"
    return hook in attribute(owner, name, _CHECKPOINTS).values()


def remove_state_dict_hooks(module: nn.Module, unwanted: Container[Callable[..., Any]]) -> None:
    """Remove hooks from saving and loading. Their handles would not have survived a copy of the module."""
    for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"):
        hooks = attribute(module, name, "dequantize_")
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in unwanted:
                del hooks[key]


def before_saving_and_loading(prepare: Callable[[nn.Module], None]) -> None:
    """Call ``prepare(module)`` as any module is saved or loaded, in time for it to register hooks."""

    def wrapper(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def prepared(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            prepare(module)
            return method(module, *args, **kwargs)

        return prepared

    for name in ("_save_to_state_dict", "_load_from_state_dict"):
        wrap_method(nn.Module, name, wrapper, _CHECKPOINTS)


def around_casts(cast: Callable[..., Any]) -> None:
    """Send ``to``, ``half`` and the like to ``cast(module, fn, apply)``. ``apply(fn)`` does the usual.

    A wrapper on the instance would keep its module, and so a table, alive until the next collection.
    """

    def wrapper(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def _apply(module: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
            return cast(module, fn, lambda fn: method(module, fn, *args, **kwargs))

        return _apply

    wrap_method(nn.Module, "_apply", wrapper, "casting a converted model")
