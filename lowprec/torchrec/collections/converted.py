"""Running a stock collection that ``quantize_`` has converted as one table group."""

import weakref
from typing import Any

from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, JaggedTensor, KeyedJaggedTensor, KeyedTensor

from lowprec.integrations.in_backward import optimizers_of
from lowprec.integrations.module_hooks import has_state_dict_hook
from lowprec.integrations.module_internals import registered_children
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.devices import backend_of
from lowprec.modules.grouping import ConvertedGroups, can_group, plain_converted_weight
from lowprec.tables.store import RowStore
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.collections.features import Schema
from lowprec.torchrec.collections.grouped_lookup import layout_of
from lowprec.torchrec.collections.in_backward import carry_over, fused_optimizer_of
from lowprec.torchrec.collections.quantizers import widen_for_quantizer
from lowprec.torchrec.collections.zch_collections import schema_of, tables_of

_STOCK = {EmbeddingBagCollection: nn.EmbeddingBag, EmbeddingCollection: nn.Embedding}


def group_collections(model: nn.Module) -> None:
    """Give a ``GroupedForward`` to each stock collection in ``model`` that has a converted table."""
    for module in model.modules():
        is_converted = type(module) in _STOCK and any(isinstance(p, SRTensor) for p in module.parameters())
        if is_converted and "forward" not in vars(module):
            module.forward = GroupedForward(module)
            if any(map(optimizers_of, module.parameters())):
                for name, table in tables_of(module).items():
                    carry_over(name, table.weight, table.weight)
                vars(module)["fused_optimizer"] = fused_optimizer_of(module)
            if not has_state_dict_hook(module, widen_for_quantizer):
                module.register_state_dict_post_hook(widen_for_quantizer)


class GroupedForward:
    """A collection's ``forward``. Whatever one table group would not do alike goes to torchrec's own.

    It is set on the instance, since torchrec's tools choose what to do with a module by its exact class.
    """

    only_while_converted = True  # `dequantize_` removes it

    def __init__(self, collection: nn.Module) -> None:
        self._collection = weakref.ref(collection)  # a cycle would keep the tables until the next collection
        self._schema: Schema | None = None
        self._groups = ConvertedGroups()

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedForward, (self._collection(),)

    @property
    def __wrapped__(self) -> Any:
        """torchrec's own, whose signature tools that inspect this one should see."""
        collection = self._collection()
        if collection is None:
            raise RuntimeError("this is a shallow copy of a collection that is gone; use copy.deepcopy")
        return type(collection).forward.__get__(collection)

    def __call__(self, features: KeyedJaggedTensor) -> KeyedTensor | dict[str, JaggedTensor]:
        if (
            can_group()
            and type(features) is KeyedJaggedTensor
            and (collection := self._collection()) is not None
        ):
            with no_subclass_functions():
                if (result := self._grouped(collection, features)) is not None:
                    return result
        return self.__wrapped__(features)

    def _grouped(
        self, collection: nn.Module, features: KeyedJaggedTensor
    ) -> KeyedTensor | dict[str, JaggedTensor] | None:
        tables = registered_children(tables_of(collection))
        kind: Any = _STOCK[type(collection)]
        try:
            self._schema = schema = self._schema or schema_of(collection)
            # Each feature is a lookup of its own, as it is in torchrec, so its gradient is summed alike.
            members, weights = schema.members_by_feature, []
            for member, width in zip(members, schema.widths, strict=True):
                table: Any = tables[member.table]
                if (weight := plain_converted_weight(table)) is None or type(table) is not kind:
                    return None
                if weight.shape[1] != width or (
                    member.mode and (table.mode != member.mode or not table.include_last_offset)
                ):
                    return None
                weights.append(weight)
            if len(devices := {weight.device for weight in weights}) > 1:
                return None
            given = schema.read(features, *devices)
        except (KeyError, TypeError, ValueError):  # torchrec takes more forms of input, and explains the rest
            return None
        if type(given.batch.ids) is not Tensor:
            return None
        is_shared = len(members) > len(schema.members) and backend_of(*devices) == "triton"
        if is_shared and all(RowStore.of(weight).stepper() is not None for weight in weights):
            # Joining the gradients of a table's features would take a GPU several calls for each table.
            members = schema.members
            weights = [tables[member.table].weight for member in members]
        layout = layout_of(members, schema.is_pooled and given.inverse is None)
        group = self._groups.of(weights, layout, [tables[member.table].sparse for member in members])
        return schema.output(given, group.read_ids(given.simplest))
