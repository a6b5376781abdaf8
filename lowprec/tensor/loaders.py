"""Keeping a weight converted under loaders that replace a parameter, and never call ``load_state_dict``.

transformers assigns a plain parameter to the module. accelerate calls
``type(old)(values, requires_grad=...)``, and puts the result straight into the module's dict of parameters.
"""

from collections.abc import Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from lowprec.kernels.streams import STEP
from lowprec.tensor import saved_steps
from lowprec.tensor.handlers import overrides
from lowprec.tensor.packing import (
    check_rows,
    loaded,
    packing_for,
    saved_form,
    saved_packing,
    saved_shape,
    width_in,
)
from lowprec.tensor.subclass import SRTensor, packing_of, wrap
from lowprec.tensor.swap import keep_attributes, replace_

# Marks a table that was asked to be packed but is too narrow. Its checkpoints may hold packed rows.
TOO_NARROW = "is_too_narrow_to_pack"


def loadable(name: str, saved: Tensor, own: SRTensor) -> SRTensor:
    """Return ``saved`` in the storage of ``own``. This rounds to nearest, and spends no noise."""
    plain, dtype = saved_form(saved), own.storage_dtype
    check_rows(name, shape := saved_shape(plain), dtype)
    settings = own._settings._replace(packing=packing_for(dtype, width_in(shape)))
    return wrap(loaded(name, plain, dtype), own._stream, settings)


def fill_in_(new: nn.Parameter, old: SRTensor, name: str) -> None:
    """Convert, in place, a plain parameter that is being assigned over a converted one on the meta device."""
    values = as_saved(new.detach(), old)
    if saved_shape(values) != old.size():
        return
    if not (values.is_floating_point() or saved_packing(values)):
        raise TypeError(f"cannot load {values.dtype} values into {name}")
    requires_grad = new.requires_grad if new.is_floating_point() else old.requires_grad
    replace_(new, _in_place_of(old, values, old.dtype, requires_grad))


def as_saved(values: Tensor, weight: Tensor) -> Tensor:
    """Return what a loader has for ``weight``. If that is packed rows, it has cast their bytes to floats."""
    return values.to(torch.uint8) if _takes_packed_rows(weight) and values.dim() > 2 else values


class ConvertingParameters(dict[str, Any]):
    """A converted module's dict of parameters. It alone sees which weight accelerate is replacing."""

    def __setitem__(self, name: str, parameter: object) -> None:
        if isinstance(parameter, _Replacement):
            parameter = parameter.in_place_of(self.get(name))
        super().__setitem__(name, parameter)


class _Replacement:
    """New values for a converted weight. They wait for the module's dict to show how it is stored."""

    def __init__(self, values: Tensor, requires_grad: bool) -> None:
        self._source: Tensor = values
        self._trains = requires_grad

    def to(self, *args: Any, **kwargs: Any) -> Self:
        self._source = self._source.to(*args, **kwargs)
        return self

    def in_place_of(self, old: object) -> Tensor:
        if not isinstance(old, SRTensor):
            _refuse_requires_grad()
        if not isinstance(values := self._source, SRTensor):
            dtype = values.dtype if values.is_floating_point() else old.dtype
            self._source = _in_place_of(old, as_saved(values, old), dtype, self._trains)
            marks = {name: mark for name, mark in vars(self).items() if name not in ("_source", "_trains")}
            keep_attributes(marks, self._source)
        return self._source

    def __getattr__(self, name: str) -> NoReturn:
        _refuse_requires_grad()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        _refuse_requires_grad()


def _refuse_requires_grad() -> NoReturn:
    raise TypeError(
        "SRTensor takes requires_grad only from a loader that is replacing one; "
        "use nn.Parameter(SRTensor(stored), requires_grad)"
    )


@overrides(SRTensor)
def _as_parameter(values: Tensor, /, *, requires_grad: bool, **attributes: object) -> Tensor | _Replacement:
    """Answer ``type(old)(values, requires_grad=...)``. Plain values do not say how ``old`` was stored."""
    if not isinstance(values, SRTensor):
        if torch.is_grad_enabled():  # loaders turn it off
            _refuse_requires_grad()
        return _Replacement(values, requires_grad)
    new = nn.Parameter(wrap(values.stored, values._stream, values._settings), requires_grad)
    keep_attributes(attributes, new)
    return new


@overrides(Tensor.shape.__get__)  # type: ignore[attr-defined]
def _shape(tensor: SRTensor) -> Sequence[int]:
    """Loaders refuse a saved tensor unless its shape equals that of the empty weight that it is for."""
    is_waiting = tensor.is_meta and isinstance(tensor, nn.Parameter) and _takes_packed_rows(tensor)
    return _AwaitedShape(tensor.size()) if is_waiting else tensor.size()


class _AwaitedShape(list[int]):
    """The shape of a packed weight on the meta device. It also equals those of its saved forms.

    It is no tuple, or ``torch.Size`` would make the comparison itself.
    """

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, tuple | list):
            return NotImplemented
        is_packed = isinstance(other, torch.Size) and len(other) > 2
        shape = saved_shape(torch.empty(other, dtype=torch.uint8, device="meta")) if is_packed else other
        return tuple(self) == tuple(shape)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self))

    def __getitem__(self, index: Any) -> Any:
        return torch.Size(self)[index]

    def __add__(self, other: tuple[int, ...]) -> torch.Size:  # type: ignore[override]
        return torch.Size((*self, *other))

    def __radd__(self, other: tuple[int, ...]) -> torch.Size:
        return torch.Size((*other, *self))

    def __repr__(self) -> str:
        return repr(torch.Size(self))

    def numel(self) -> int:
        return torch.Size(self).numel()


def _takes_packed_rows(weight: Tensor) -> bool:
    return packing_of(weight) is not None or TOO_NARROW in vars(weight)


def _in_place_of(old: SRTensor, values: Tensor, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    local = loadable("the weight being loaded", values, old)
    new = nn.Parameter(wrap(local.stored, old._stream, local._settings._replace(dtype=dtype)), requires_grad)
    old._stream.numpy()[STEP] = saved_steps.step_for(old._stream, local)
    return new
