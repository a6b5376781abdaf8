"""A table's tensor in a state dict, which refuses to be averaged.

Packed rows are bytes, bf16 rows would lose every small step to rounding, and a ZCH table's are a copy.
So an average that is kept through ``state_dict()`` would be wrong without a word.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn

from lowprec.integrations.dtensor import local_of
from lowprec.integrations.tensors import no_subclass_functions

_ARITHMETIC = {"add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide"}
_ARITHMETIC |= {"lerp", "addcmul", "addcdiv", "floordiv", "floor_divide", "pow", "neg", "mean", "sum"}
_COPIES = {"copy_", "_foreach_copy_", "__setitem__", "__set__"}  # the last is `tensor.data = ...`
_REFUSAL = (
    "this tensor is a lowprec table's, from a state dict, and arithmetic on it would not give the table the "
    "right values; average the model with torch.optim.swa_utils.AveragedModel, or under FSDP keep the "
    "average in .float() copies"
)


class _Watched(Tensor):
    """A plain tensor or ``DTensor`` to every library, whose class says where its values came from."""

    _plain_class: type[Tensor] = Tensor

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        _: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        stem, is_in_place = _stem_of(name)
        is_arithmetic = stem in _ARITHMETIC or (is_in_place and stem.startswith(("clamp", "clip")))
        written = list(_tensors_in([args[:1] if is_in_place or name in _COPIES else (), kwargs.get("out")]))
        watched = [each for each in _tensors_in([args, list(kwargs.values())]) if isinstance(each, _Watched)]
        is_computed = is_arithmetic or any(isinstance(each, Computed) for each in watched)
        if is_computed and any(isinstance(each, TableValues) for each in written):
            raise RuntimeError(_REFUSAL)
        with no_subclass_functions():
            result = func(*args, **kwargs)
            for each in written if is_computed else ():
                if isinstance(each, _Watched):
                    _mark_(each, Computed)
            for each in () if written or not watched else _tensors_in([result]):
                is_new = not any(each is given for given in _tensors_in(args))
                if is_new and _can_mark(each) and (kind := _kind_of(each, watched[0], is_computed)):
                    _mark_(each, kind)
        return result

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return unguarded(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(unguarded(self))

    @property
    def _is_param(self) -> bool:
        return False

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """``nn.Parameter`` marks a subclass so, as in ``assign=True``. It is then no state dict's."""
        if self._plain_class is Tensor:
            self.__class__ = nn.Parameter  # type: ignore[assignment]
        else:
            self.__class__ = self._plain_class  # type: ignore[assignment]
            self._is_param = True


class TableValues(_Watched):
    """A table's tensor, a view of it, or a copy in its precision."""


class _Cast(_Watched):
    """A copy in another precision, on which arithmetic is sound."""


class Computed(_Watched):
    """The result of arithmetic on either."""


def guarded(saved: Tensor) -> Tensor:
    """Return a view of a table's plain tensor, or of a ``DTensor`` of one, for a state dict."""
    return _mark_(saved.detach(), TableValues) if _can_mark(saved) else saved


def unguarded(saved: Any) -> Any:
    """Return a plain view of a tensor from a state dict, and anything else as it is."""
    if not isinstance(saved, _Watched):
        return saved
    with no_subclass_functions():
        return saved.detach()


def for_loading(saved: Any, has_ids: bool = False) -> Any:
    """As ``unguarded``, but raise for what was averaged in 16 bits or as bytes.

    If the table ``has_ids``, any average may have mixed them.
    """
    if isinstance(saved, Computed) and (
        has_ids or saved.itemsize < torch.float32.itemsize or saved.dim() > 2
    ):
        raise RuntimeError(_REFUSAL)
    return unguarded(saved)


def _can_mark(tensor: Tensor) -> bool:
    return type(local_of(tensor)) is Tensor and not isinstance(tensor, _Watched)


def _mark_(tensor: Tensor, kind: type[_Watched]) -> Tensor:
    plain = tensor._plain_class if isinstance(tensor, _Watched) else type(tensor)
    tensor.__class__ = kind if plain is Tensor else _mixed(kind, plain)
    return tensor


@cache
def _mixed(kind: type[_Watched], plain: type[Tensor]) -> type[Tensor]:
    """A ``DTensor`` does not show its ops to its local tensor, so it has to be watched itself."""
    return type(kind.__name__, (kind, plain), {"_plain_class": plain})


def _stem_of(name: str) -> tuple[str, bool]:
    """Return an op's plain name, and whether it works in place."""
    if name.startswith("__"):
        stem = name.strip("_")
        has_prefix = stem[:1] in ("i", "r") and stem[1:] in _ARITHMETIC
        return stem[has_prefix:], has_prefix and stem[0] == "i"
    return name.removeprefix("_foreach_").removesuffix("_"), name.endswith("_")


def _kind_of(result: Tensor, source: Tensor, is_computed: bool) -> type[_Watched] | None:
    """What is smaller than the table, such as a row or a norm, is no longer watched, unless it is a view."""
    is_view = result.layout == torch.strided and result.untyped_storage() is source.untyped_storage()
    is_number = result.is_floating_point() or result.dtype == source.dtype
    is_whole = (
        result.shape[-2:] == source.shape[-2:] and result.dim() > 1
    ) or result.numel() == source.numel()
    if not (is_view or (is_number and is_whole)) or result.requires_grad:
        return None
    if is_computed:
        return Computed
    return TableValues if isinstance(source, TableValues) and result.dtype == source.dtype else _Cast


def _tensors_in(values: Sequence[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)
