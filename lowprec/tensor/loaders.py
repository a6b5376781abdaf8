"""Keeping a weight converted under loaders that replace a parameter, and never call ``load_state_dict``."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowprec.compat.accelerate import is_called_by_setter, outside_caller
from lowprec.compat.hooks import once
from lowprec.compat.modules import own_parameters
from lowprec.kernels.streams import STEP
from lowprec.tensor import saved_steps
from lowprec.tensor.handlers import overrides
from lowprec.tensor.modules import loadable
from lowprec.tensor.packing import saved_form, saved_packing, saved_shape
from lowprec.tensor.subclass import Settings, SRTensor, on_first_use, packing_of, wrap
from lowprec.tensor.swap import keep_attributes, replace_


@overrides(SRTensor)
def _rebuild_parameter(values: Tensor, /, *, requires_grad: bool, **attributes: Any) -> Tensor:
    """Answer ``type(old)(values, requires_grad=...)``, by which accelerate replaces a parameter ``old``.

    Nothing in that call says how ``old`` was stored, so it is looked for among the caller's variables.
    """
    olds = {id(each): each for each in outside_caller().f_locals.values() if _is_replaced_by(each, values)}
    if len(olds) == 1:
        (old,) = olds.values()
    elif isinstance(values, SRTensor):
        old = values
    else:
        raise TypeError(
            "SRTensor takes requires_grad only from a loader that is replacing one; "
            "use nn.Parameter(SRTensor(stored), requires_grad)"
        )
    dtype = values.dtype if values.is_floating_point() else old.dtype
    new = _in_place_of(old, as_saved(values, old), dtype, requires_grad)
    keep_attributes(attributes, new)
    return new


def as_saved(values: Tensor, weight: Tensor) -> Tensor:
    """Return what a loader has for ``weight``. If that is packed rows, it has cast their bytes to floats."""
    is_packed = packing_of(weight) is not None and values.dim() > 2
    return values.to(torch.uint8) if is_packed else values


class _EitherShape(list[int]):
    """The shape of packed rows, which also passes for that of their saved form.

    It is no tuple, or ``torch.Size`` would make the comparison itself.
    """

    saved: torch.Size

    def __ne__(self, other: object) -> bool:
        return other not in (tuple(self), self.saved)


@overrides(Tensor.shape.__get__)  # type: ignore[attr-defined]
def _shape(tensor: SRTensor) -> Any:
    if tensor._settings.packing is None or not is_called_by_setter():
        return NotImplemented
    shape = _EitherShape(tensor.shape)
    shape.saved = saved_form(tensor).shape
    return shape


def _is_replaced_by(old: Any, values: Tensor) -> bool:
    is_weight = isinstance(old, SRTensor) and isinstance(old, nn.Parameter)
    return is_weight and old is not values and tuple(old.shape) == saved_shape(as_saved(values, old))


@on_first_use
def _install(_: Settings) -> None:
    once(register_module_parameter_registration_hook, _on_assignment)


def _on_assignment(module: nn.Module, name: str, new: Tensor | None) -> None:
    """Convert a plain parameter that fills in for a converted one on the meta device."""
    old = own_parameters(module).get(name)
    if not (isinstance(old, SRTensor) and old.is_meta and type(new) is nn.Parameter and not new.is_meta):
        return
    values = as_saved(new.detach(), old)
    if saved_shape(values) != tuple(old.shape):
        return
    if not (values.is_floating_point() or saved_packing(values)):
        raise TypeError(
            f"cannot load {values.dtype} values into the converted {name} of a {type(module).__name__}"
        )
    requires_grad = new.requires_grad if new.is_floating_point() else old.requires_grad
    replace_(new, _in_place_of(old, values, old.dtype, requires_grad))


def _in_place_of(old: SRTensor, values: Tensor, dtype: Any, requires_grad: bool) -> Tensor:
    local = loadable("the weight being loaded", values, old)
    new = nn.Parameter(wrap(local.stored, old._stream, local._settings._replace(dtype=dtype)), requires_grad)
    if not isinstance(values, SRTensor):
        old._stream.numpy()[STEP] = saved_steps.step_for(old._stream, local)
    return new
