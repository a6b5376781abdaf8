"""The hooks that keep a module converted through casts and loads, and its checkpoints plain."""

import functools
import gc
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.tensor.ranges import check_range, to_nearest
from lowprec.tensor.shards import local_of, with_local
from lowprec.tensor.subclass import REPORTED_DTYPES, SRTensor, refuse_torchscript, stand_in, storage_of, wrap
from lowprec.tensor.swap import keep_attributes, restore_hooks


def attach_hooks(module: nn.Module) -> None:
    """Prepare ``module`` to own ``SRTensor`` parameters. A second call does nothing."""
    if _save_plain not in module._state_dict_hooks.values():
        module.register_state_dict_post_hook(_save_plain)
        module.register_load_state_dict_pre_hook(_load_converted)
        vars(module)["__prepare_scriptable__"] = refuse_torchscript


def detach_hooks(module: nn.Module) -> None:
    """Undo :func:`attach_hooks`."""
    if vars(module).get("__prepare_scriptable__") is refuse_torchscript:
        del vars(module)["__prepare_scriptable__"]
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if getattr(hook, "hook", hook) in (_save_plain, _load_converted):
                del hooks[key]


def may_be_tied(module: nn.Module, name: str) -> bool:
    """Return whether anything but ``module`` refers to its parameter ``name``."""
    sole = {name: object()}
    return sys.getrefcount(module._parameters[name]) > sys.getrefcount(sole[name])


def other_owners(parameters: list[Tensor], known: Iterable[nn.Module]) -> list[nn.Module]:
    """Return the modules, besides those ``known``, that own any of ``parameters``.

    torchao may show a handler only one module, and a parameter does not know its owners. Only the
    garbage collector can say what is tied to it, in some tens of milliseconds.
    """
    referrers = gc.get_referrers(*parameters) if parameters else []
    holders = {id(each) for each in referrers if isinstance(each, dict) and isinstance(next(iter(each)), str)}
    holders -= {id(module._parameters) for module in known}
    modules = (each for each in (gc.get_objects() if holders else ()) if issubclass(type(each), nn.Module))
    return [module for module in modules if id(vars(module).get("_parameters")) in holders]


def warn_of_fp16(name: str) -> None:
    """Say what goes wrong when a weight that trains reports fp16."""
    warn(
        f"{name} is float16, and so are its gradients. Stock optimizers' eps underflows there and makes "
        "untouched rows NaN: set eps to 1e-4 or more, use lowprec.optim, or keep the model in float32."
    )


def _on_registration(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if parameter is not None and isinstance(local_of(parameter), SRTensor):
        attach_hooks(module)


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module._parameters.items():
        saved = state.get(prefix + name)
        # keep_vars=True asks for the parameter itself.
        if saved is not parameter and isinstance(local := local_of(saved), SRTensor):
            state[prefix + name] = with_local(saved, local.stored.detach())


def _load_converted(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module._parameters.items():
        key = prefix + name
        own, saved = local_of(parameter), local_of(state.get(key))
        is_dense = type(saved) in (Tensor, nn.Parameter, SRTensor) and saved.layout == torch.strided
        if isinstance(own, SRTensor) and is_dense and saved.is_floating_point():
            # Loading rounds to nearest, as conversion does, and spends no noise.
            values, dtype = storage_of(saved).detach(), own.stored.dtype
            check_range(f"the checkpoint's {key}", values, dtype)
            state[key] = with_local(state[key], wrap(to_nearest(values, dtype), own._stream, own._settings))


def _keep_converted(apply: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``Module._apply``, through which ``to``, ``half`` and the like pass, and which has no hook.

    It would build a cast table in full. It also swaps a subclass for a new tensor, even when nothing
    changes, which drops hooks and attributes, and cuts DDP off from the gradient.
    """

    @functools.wraps(apply)
    def _apply(self: nn.Module, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        own = {id(p) for p in self._parameters.values() if isinstance(local_of(p), SRTensor)}
        if not own:
            return apply(self, fn, *args, **kwargs)
        swapped: list[tuple[Tensor, dict[str, Any]]] = []

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) not in own:
                return fn(tensor)
            result = _applied(fn, tensor, f"the weight of this {type(self).__name__}")
            if isinstance(result, SRTensor) and _takes_data(tensor, result.stored):
                return stand_in(result)
            swapped.append((tensor, vars(tensor)))
            return result

        result = apply(self, convert, *args, **kwargs)
        for parameter, attributes in swapped:
            keep_attributes(attributes, parameter)
            restore_hooks(parameter)
        return result

    return _apply


def _applied(fn: Callable[[Tensor], Tensor], parameter: Tensor, name: str) -> Tensor:
    """Return ``fn(parameter)``, except that a cast changes only the dtype that is reported."""
    local = local_of(parameter)
    dtype = fn(torch.empty((0,) * local.dim(), dtype=local.dtype, device=local.device)).dtype
    if dtype not in REPORTED_DTYPES:
        raise TypeError(f"{name} is an SRTensor, which cannot report {dtype}; call lowprec.dequantize_ first")
    if dtype == torch.float16 != local.dtype and parameter.requires_grad:
        warn_of_fp16(name)
    return fn(with_local(parameter, wrap(local.stored, local._stream, local._settings._replace(dtype=dtype))))


def _takes_data(parameter: Tensor, stored: Tensor) -> bool:
    """Return whether torch would assign a tensor like ``stored`` to ``parameter.data``."""
    return torch._has_compatible_shallow_copy_type(parameter, stored) and not (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
    )


# This catches a tie that is made after conversion, and an SRTensor that is assigned by hand.
nn.modules.module.register_module_parameter_registration_hook(_on_registration)
nn.Module._apply = _keep_converted(nn.Module._apply)  # type: ignore[method-assign]
