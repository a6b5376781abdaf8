"""torch's private ops, and what its ops say of themselves."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

if TYPE_CHECKING:
    from torch._ops import OpOverload as Op
else:
    Op = object

_DISPATCH = "ops on tensor subclasses"
_T = TypeVar("_T")


def aten_op(name: str, feature: str = _DISPATCH) -> Any:
    """Return ``torch.ops.aten.<name>``. If it has gone, return a stand-in that equals no op."""
    try:
        return operator.attrgetter(name)(torch.ops.aten)
    except AttributeError:
        return private(f"torch._ops.aten.{name}", feature)


# Should one of these be renamed, the general rule for reads or writes serves its successor.
EMBEDDING_BAGS = aten_op("_embedding_bag.default"), aten_op("_embedding_bag_forward_only.default")
EMBEDDING_BAG_WEIGHTS_BACKWARD = aten_op("_embedding_bag_per_sample_weights_backward.default")
FOREACH_SQRT = aten_op("_foreach_sqrt.default")
FUSED_STEPS = tuple(aten_op(f"_fused_{name}_") for name in ("sgd", "adagrad", "adam", "adamw"))
TANGENT_LAYOUTS = aten_op("_has_same_storage_numel"), aten_op("_new_zeros_with_same_feature_meta")
UNSAFE_VIEW = aten_op("_unsafe_view")

# Without these, a weight that moves would come out plain, so a module's move checks that it has not.
PIN_MEMORY = aten_op("_pin_memory.default")
TO_COPY = aten_op("_to_copy.default")


def is_composite(op: Any) -> bool:
    """Return whether ``op.decompose`` can take ``op`` apart."""
    return attribute(op, "_can_decompose", _DISPATCH)()


def is_mutable(op: Any) -> bool:
    """Return whether the schema of ``op`` marks any argument as written."""
    return bool(_written_arguments(op))


def written_tensors(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """Return the tensors that the schema of ``op`` marks as written."""
    given = [args[place] if place < len(args) else kwargs.get(name) for place, name in _written_arguments(op)]
    return tensors_in(given)


def tensors_in(value: object) -> list[Tensor]:
    """Return the tensors in an op's arguments or results. It is several times as fast as ``pytree``."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    return [t for each in value for t in tensors_in(each)] if isinstance(value, (list, tuple)) else []


def map_tensors(kind: type[_T], change: Callable[[_T], object], value: Any) -> Any:
    """Return an op's arguments or results, with ``change`` applied to each tensor of that ``kind``."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is tuple or isinstance(value, list):
        return type(value)([map_tensors(kind, change, each) for each in value])
    if isinstance(value, dict):
        return {name: map_tensors(kind, change, each) for name, each in value.items()}
    return value


@functools.cache
def foreach_method(op: Any) -> str | None:
    """Return the name of the op that a foreach op applies to each tensor, or ``None`` for other ops."""
    prefix, _, name = op.overloadpacket.__name__.partition("_foreach_")
    return None if prefix else name


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(attribute(op, "_schema", _DISPATCH).arguments)
    return [(place, arg.name) for place, arg in arguments if arg.alias_info and arg.alias_info.is_write]
