"""Keeping a weight converted under loaders that replace a parameter, and never call ``load_state_dict``."""

import sys
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowprec.compat.hooks import once
from lowprec.compat.modules import own_parameters
from lowprec.compat.transformers import is_checking_a_shape
from lowprec.tensor import resume
from lowprec.tensor.modules import loadable
from lowprec.tensor.packing import saved_form, saved_packing, saved_shape
from lowprec.tensor.subclass import OWN_ATTRIBUTES, Settings, SRTensor, on_first_use, overrides, wrap
from lowprec.tensor.swap import keep_attributes, replace_


@overrides(SRTensor)
def _rebuild_parameter(values: Tensor, /, *, requires_grad: bool, **attributes: Any) -> Tensor:
    """Answer ``type(old)(values, requires_grad=...)``, by which accelerate replaces a parameter ``old``.

    Nothing in that call says how ``old`` was stored, so it is looked for among the caller's variables.
    """
    frame: Any = sys._getframe()
    while frame.f_globals["__name__"].startswith("lowprec."):
        frame = frame.f_back
    olds = {id(each): each for each in frame.f_locals.values() if _is_replaced_by(each, values)}
    if len(olds) == 1:
        (old,) = olds.values()
    elif isinstance(values, SRTensor):
        old = values
    else:
        raise TypeError(
            "SRTensor takes requires_grad only from a loader that is replacing one; "
            "use nn.Parameter(SRTensor(stored), requires_grad)"
        )
    new = _in_place_of(old, values, values.dtype, requires_grad)
    keep_attributes({name: value for name, value in attributes.items() if name not in OWN_ATTRIBUTES}, new)
    return new


@overrides(Tensor.shape.__get__)  # type: ignore[attr-defined]
def _shape_to_load(weight: SRTensor) -> Any:
    """transformers would refuse the saved rows of a packed weight, and cast saved values to uint8."""
    if weight._settings.packing is not None and is_checking_a_shape():
        return saved_form(weight).shape
    return NotImplemented


def _is_replaced_by(old: Any, values: Tensor) -> bool:
    is_weight = isinstance(old, SRTensor) and isinstance(old, nn.Parameter)
    return is_weight and old is not values and old.shape == values.shape


@on_first_use
def _install(_: Settings) -> None:
    once(register_module_parameter_registration_hook, _on_assignment)


def _on_assignment(module: nn.Module, name: str, new: Tensor | None) -> None:
    """Convert a plain parameter that fills in for a converted one on the meta device."""
    old = own_parameters(module).get(name)
    if not (isinstance(old, SRTensor) and old.is_meta and type(new) is nn.Parameter):
        return
    if not new.is_meta and saved_shape(new) == old.shape and (new.is_floating_point() or saved_packing(new)):
        requires_grad = new.requires_grad if new.is_floating_point() else old.requires_grad
        replace_(new, _in_place_of(old, new, old.dtype, requires_grad))


def _in_place_of(old: SRTensor, values: Tensor, dtype: Any, requires_grad: bool) -> Tensor:
    local = loadable("the weight being loaded", values, old)
    new = nn.Parameter(wrap(local.stored, old._stream, local._settings._replace(dtype=dtype)), requires_grad)
    if not isinstance(values, SRTensor):
        resume.go_on(old._stream, resume.step_for(old._stream, local))
    return new
