"""The private parts of ``nn.Module`` and ``Optimizer`` that keep a converted model converted."""

import functools
import gc
import sys
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec.integrations.patching import attribute, wrap_method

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


def runs_state_dict_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper, such as torchrec's, that has never run torch's constructor."""
    return "_optimizer_state_dict_post_hooks" in vars(optimizer)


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


def keep_parameters_in(module: nn.Module, kind: type[dict[str, Any]]) -> None:
    """Have ``module`` hold its parameters in a dict of this ``kind``."""
    if isinstance(parameters := attribute(module, "_parameters", "converted models"), dict):
        vars(module)["_parameters"] = kind(parameters)


def may_be_tied(module: nn.Module, name: str) -> bool:
    """Return whether anything but ``module`` refers to its parameter ``name``."""
    parameters, alone = attribute(module, "_parameters", "converted models"), {name: object()}
    return sys.getrefcount(parameters[name]) > sys.getrefcount(alone[name])


def live_modules() -> list[nn.Module]:
    """Return every module in the process. A parameter has no other way to find the modules that own it."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    return [module for module in modules if isinstance(vars(module).get("_parameters"), dict)]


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
