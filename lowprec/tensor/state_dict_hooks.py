"""The hooks by which a converted module saves plain tensors, and stays converted as it loads."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowprec.integrations.dtensor import local_of, with_local
from lowprec.integrations.module_hooks import (
    has_state_dict_hook,
    keep_parameters_in,
    own_parameters,
    remove_state_dict_hooks,
)
from lowprec.integrations.patching import once
from lowprec.tensor import saved_steps
from lowprec.tensor.loaders import ConvertingParameters, fill_in_, loadable
from lowprec.tensor.packing import saved_form, saved_packing
from lowprec.tensor.saved_guard import for_loading, guarded
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, refuse_torchscript


def attach_hooks(module: nn.Module) -> None:
    """Prepare ``module`` to own ``SRTensor`` parameters. A second call does nothing.

    A pickled module names these hooks and ``ConvertingParameters``, so they must stay importable.
    """
    if not has_state_dict_hook(module, _save_plain):
        module.register_state_dict_post_hook(_save_plain)
        module.register_state_dict_post_hook(saved_steps.after_saving)
        module.register_load_state_dict_pre_hook(_unguard)
        module.register_load_state_dict_pre_hook(saved_steps.before_loading)
        module.register_load_state_dict_pre_hook(_load_converted)
        module.register_load_state_dict_post_hook(saved_steps.after_loading)
        keep_parameters_in(module, ConvertingParameters)
        vars(module)["__prepare_scriptable__"] = refuse_torchscript


def attach_hooks_if_converted(module: nn.Module) -> None:
    """Call :func:`attach_hooks` if ``module`` itself owns an ``SRTensor``."""
    if any(isinstance(local_of(parameter), SRTensor) for parameter in own_parameters(module).values()):
        attach_hooks(module)


def detach_hooks(module: nn.Module) -> None:
    """Undo :func:`attach_hooks`."""
    if vars(module).get("__prepare_scriptable__") is refuse_torchscript:
        del vars(module)["__prepare_scriptable__"]
        keep_parameters_in(module, dict)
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


@on_first_use
def _install(_: Settings) -> None:
    once(register_module_parameter_registration_hook, _on_registration)


def _on_registration(module: nn.Module, name: str, parameter: Tensor | None) -> None:
    """Catch a tie that is made after conversion, an ``SRTensor`` that is assigned by hand, and a loader."""
    old = own_parameters(module).get(name)
    if (
        isinstance(old, SRTensor)
        and old.is_meta
        and type(parameter) is nn.Parameter
        and not parameter.is_meta
    ):
        fill_in_(parameter, old, f"the converted {name} of a {type(module).__name__}")
    if isinstance(local_of(parameter), SRTensor):
        attach_hooks(module)


def _save_plain(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, parameter in own_parameters(module).items():
        saved = state.get(prefix + name)
        # keep_vars=True asks for the parameter itself.
        if saved is not parameter and isinstance(local := local_of(saved), SRTensor):
            plain = _placeholder(local) if local.is_meta else saved_form(local)
            state[prefix + name] = guarded(with_local(saved, plain))


def _placeholder(weight: SRTensor) -> Tensor:
    """Return what stands in a state dict for a weight on the meta device.

    ``from_pretrained`` casts what it reads to that dtype, which must not overflow or make bytes of values.
    """
    dtype = torch.bfloat16 if weight.storage_dtype == torch.bfloat16 else torch.float32
    return torch.empty(weight.size(), dtype=dtype, device="meta")


def _unguard(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in own_parameters(module).items():
        if isinstance(local_of(parameter), SRTensor) and prefix + name in state:
            state[prefix + name] = for_loading(state[prefix + name])


def _load_converted(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, parameter in own_parameters(module).items():
        if name == "weight" and getattr(module, "_converts_saved_weight", False):
            continue
        key = prefix + name
        own, saved = local_of(parameter), local_of(state.get(key))
        is_known = type(saved) in (Tensor, nn.Parameter) or isinstance(saved, SRTensor)
        is_dense = is_known and saved.layout == torch.strided
        if isinstance(own, SRTensor) and is_dense and (saved.is_floating_point() or saved_packing(saved)):
            state[key] = with_local(state[key], loadable(f"the checkpoint's {key}", saved, own))
