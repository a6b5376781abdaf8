"""Telling which modules can be read as one table group, and keeping the group of converted ones."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.integrations.autograd import are_transforms_active, is_in_dual_level
from lowprec.integrations.module_internals import has_global_hooks, has_own_calls, registered_parameters
from lowprec.integrations.tensors import tracing_state
from lowprec.kernels.descriptors import Layout
from lowprec.modules.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.tables.lookups.group import TableGroup
from lowprec.tables.store import RowStore
from lowprec.tensor.subclass import SRTensor

_ZCH_FORWARDS = (ZCHEmbedding.forward, ZCHEmbeddingBag.forward)
_STOCK = (nn.Embedding, nn.EmbeddingBag)


def can_group() -> bool:
    """Return whether torch is running eagerly, with no hook or transform that must see each module."""
    is_traced = torch.compiler.is_compiling() or tracing_state() or are_transforms_active()
    return not (is_traced or is_in_dual_level() or has_global_hooks())


def is_plain_zch(module: nn.Module) -> bool:
    """Return whether calling ``module`` would do no more than look ids up in a ZCH table."""
    return type(module).forward in _ZCH_FORWARDS and not has_own_calls(module)


def plain_converted_weight(module: Any) -> SRTensor | None:
    """Return the weight of ``module``, if calling that would do no more than read its rows in float32.

    Tensor subclasses' ``__torch_function__`` must be off.
    """
    if type(module) not in _STOCK or has_own_calls(module):
        return None
    weight = registered_parameters(module).get("weight")
    if (
        not isinstance(weight, SRTensor)
        or weight.dtype is not torch.float32
        or type(weight.stored) is not Tensor
    ):
        return None
    is_plain = module.padding_idx is None and module.max_norm is None and not module.scale_grad_by_freq
    return weight if is_plain and not weight.is_meta else None


class ConvertedGroups:
    """The group of converted tables that a module last used."""

    def __init__(self) -> None:
        self._last: tuple[Any, TableGroup] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return ConvertedGroups, ()

    def of(self, weights: Sequence[Tensor], layout: Layout, sparse: list[bool]) -> TableGroup:
        """Return the group of ``weights``."""
        key = [id(weight) for weight in weights], layout, sparse  # the group keeps those ids in use
        if (last := self._last) is None or last[0] != key:
            self._last = last = key, TableGroup([RowStore.of(weight) for weight in weights], layout, sparse)
        return last[1]
