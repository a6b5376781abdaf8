"""The hooks that keep a module converted through casts and loads, and its checkpoints plain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowprec._checks import warn
from lowprec.compat.distributed import local_of, with_local
from lowprec.compat.hooks import once
from lowprec.compat.modules import (
    around_casts,
    before_saving_and_loading,
    has_state_dict_hook,
    own_parameters,
    remove_state_dict_hooks,
)
from lowprec.compat.tensors import can_assign_data, restore_hooks
from lowprec.compat.transformers import is_asking_for_dtypes
from lowprec.tensor import saved_steps
from lowprec.tensor.dtypes import REPORTED_DTYPES
from lowprec.tensor.handlers import moving
from lowprec.tensor.packing import (
    check_rows,
    loaded,
    packing_for,
    saved_form,
    saved_packing,
    saved_shape,
    width_in,
)
from lowprec.tensor.saved_guard import for_loading, guarded
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, refuse_torchscript, stand_in, wrap
from lowprec.tensor.swap import keep_attributes


def attach_hooks(module: nn.Module) -> None:
    """Prepare ``module`` to own ``SRTensor`` parameters. A second call does nothing.

    A pickled module names these hooks, so they must not move.
    """
    if not has_state_dict_hook(module, _save_plain):
        module.register_state_dict_post_hook(_save_plain)
        module.register_state_dict_post_hook(saved_steps.after_saving)
        module.register_load_state_dict_pre_hook(_unguard)
        module.register_load_state_dict_pre_hook(saved_steps.before_loading)
        module.register_load_state_dict_pre_hook(_load_converted)
        module.register_load_state_dict_post_hook(saved_steps.after_loading)
        vars(module)["__prepare_scriptable__"] = refuse_torchscript


def attach_hooks_if_converted(module: nn.Module) -> None:
    """Call :func:`attach_hooks` if ``module`` itself owns an ``SRTensor``."""
    if any(isinstance(local_of(parameter), SRTensor) for parameter in own_parameters(module).values()):
        attach_hooks(module)


def detach_hooks(module: nn.Module) -> None:
    """Undo :func:`attach_hooks`."""
    if vars(module).get("__prepare_scriptable__") is refuse_torchscript:
        del vars(module)["__prepare_scriptable__"]
    remove_state_dict_hooks(
        module,
        (
            _save_plain,
            _unguard,
            _load_converted,
            saved_steps.after_saving,
            saved_steps.before_loading,
            saved_steps.after_loading,
        ),
    )
    if hasattr(vars(module).get("forward"), "only_while_converted"):
        del vars(module)["forward"]


def warn_of_fp16(name: str) -> None:
    """Say what goes wrong when a weight that trains reports fp16."""
    warn(
        f"{name} is float16, and so are its gradients. Stock optimizers' eps underflows there and makes "
        "untouched rows NaN: set eps to 1e-4 or more, use lowprec.optim, or keep the model in float32."
    )


@on_first_use
def _install(_: Settings) -> None:
    # This catches a tie that is made after conversion, and an SRTensor that is assigned by hand.
    once(register_module_parameter_registration_hook, _on_registration)
    # This catches an older tie to a module that quantize_ was never shown.
    once(before_saving_and_loading, attach_hooks_if_converted)
    once(around_casts, _keep_converted)


def _on_registration(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    if parameter is not None and isinstance(local_of(parameter), SRTensor):
        attach_hooks(module)


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in own_parameters(module).items():
        saved = state.get(prefix + name)
        # keep_vars=True asks for the parameter itself.
        if saved is not parameter and isinstance(local := local_of(saved), SRTensor):
            plain = saved_form(local)
            state[prefix + name] = guarded(plain) if local is saved else with_local(saved, plain)
        # A cast to another storage would overflow unseen, or make bytes of values, so ask for them wide.
        is_narrow = isinstance(own := local_of(parameter), SRTensor) and own.storage_dtype != torch.bfloat16
        if is_narrow and prefix + name in state and is_asking_for_dtypes():
            state[prefix + name] = with_local(
                parameter, torch.empty(own.shape, dtype=torch.float32, device="meta")
            )


def _unguard(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in own_parameters(module).items():
        if isinstance(parameter, SRTensor) and prefix + name in state:
            state[prefix + name] = for_loading(state[prefix + name])


def _load_converted(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in own_parameters(module).items():
        if name == "weight" and getattr(module, "_converts_saved_weight", False):
            continue
        key = prefix + name
        own, saved = local_of(parameter), local_of(state.get(key))
        is_known = type(saved) in (Tensor, nn.Parameter) or isinstance(saved, SRTensor)
        is_dense = is_known and saved.layout == torch.strided
        if isinstance(own, SRTensor) and is_dense and (saved.is_floating_point() or saved_packing(saved)):
            state[key] = with_local(state[key], loadable(f"the checkpoint's {key}", saved, own))


def loadable(name: str, saved: Tensor, own: SRTensor) -> SRTensor:
    """Return ``saved`` in the storage of ``own``. This rounds to nearest, and spends no noise."""
    plain, dtype = saved_form(saved), own.storage_dtype
    check_rows(name, shape := saved_shape(plain), dtype)
    settings = own._settings._replace(packing=packing_for(dtype, width_in(shape)))
    return wrap(loaded(name, plain, dtype), own._stream, settings)


def _keep_converted(module: nn.Module, fn: Callable[[Tensor], Tensor], apply: Callable[..., Any]) -> Any:
    """Cast or move a module.

    Left alone, torch would build a cast table in full. It also swaps a subclass for a new tensor, even
    when nothing changes, which drops hooks and attributes, and cuts DDP off from the gradient.
    """
    own = {id(p) for p in own_parameters(module).values() if isinstance(local_of(p), SRTensor)}
    if not own:
        return apply(fn)
    swapped: list[tuple[Tensor, dict[str, Any]]] = []

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in own:
            return fn(tensor)
        result = _applied(fn, tensor, f"the weight of this {type(module).__name__}")
        if isinstance(result, SRTensor) and _takes_data(tensor, result.stored):
            return stand_in(result)
        swapped.append((tensor, vars(tensor)))
        return result

    result = apply(convert)
    for parameter, attributes in swapped:
        keep_attributes(attributes, parameter)
        restore_hooks(parameter)
    return result


def _applied(fn: Callable[[Tensor], Tensor], parameter: Tensor, name: str) -> Tensor:
    """Return ``fn(parameter)``, except that a cast changes only the dtype that is reported."""
    local = local_of(parameter)
    dtype = fn(torch.empty((0,) * local.dim(), dtype=local.dtype, device=local.device)).dtype
    if dtype not in REPORTED_DTYPES:
        raise TypeError(f"{name} is an SRTensor, which cannot report {dtype}; call lowprec.dequantize_ first")
    if dtype == torch.float16 != local.dtype and parameter.requires_grad:
        warn_of_fp16(name)
    cast = wrap(local.stored, local._stream, local._settings._replace(dtype=dtype))
    with moving():
        result = fn(with_local(parameter, cast))
    if not isinstance(local_of(result), SRTensor):
        raise TypeError(f"this move would leave {name} no longer an SRTensor; call lowprec.dequantize_ first")
    return result


def _takes_data(parameter: Tensor, stored: Tensor) -> bool:
    """Return whether torch would assign a tensor like ``stored`` to ``parameter.data``."""
    return can_assign_data(parameter, stored) and not (
        torch.__future__.get_swap_module_params_on_conversion()
        or torch.__future__.get_overwrite_module_params_on_conversion()
    )
