"""Running a stock collection that ``quantize_`` has converted as one table group."""

import weakref
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor

from lowprec.compat.casts import are_plainly_called
from lowprec.compat.engine import are_transforms_active, is_in_dual_level
from lowprec.compat.tensors import no_subclass_functions, tracing_state
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.devices import backend_of
from lowprec.tables.bags import checked_rows
from lowprec.tables.group import TableGroup
from lowprec.tables.store import RowStore
from lowprec.tensor.scaled import ScaledTensor
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.features import Member, Schema
from lowprec.torchrec.lookup import layout_of
from lowprec.torchrec.modules import schema_of, tables_of

_STOCK = {EmbeddingBagCollection: nn.EmbeddingBag, EmbeddingCollection: nn.Embedding}

_weight, _sparse, _mode = (
    attrgetter("weight"),
    attrgetter("sparse"),
    attrgetter("mode", "include_last_offset"),
)
_options = attrgetter("__class__", "padding_idx", "max_norm", "scale_grad_by_freq")
_form = attrgetter("dtype", "stored.__class__", "device")


def group_collections(model: nn.Module) -> None:
    """Give a ``GroupedForward`` to each stock collection in ``model`` that has a converted table."""
    for module in model.modules():
        is_converted = type(module) in _STOCK and any(isinstance(p, SRTensor) for p in module.parameters())
        if is_converted and "forward" not in vars(module):
            module.forward = GroupedForward(module)


class GroupedForward:
    """A collection's ``forward``. Whatever one table group would not do alike goes to torchrec's own.

    It is set on the instance, since torchrec's tools choose what to do with a module by its exact class.
    """

    only_while_converted = True  # `dequantize_` removes it

    def __init__(self, collection: nn.Module) -> None:
        self._collection = weakref.ref(collection)  # a cycle would keep the tables until the next collection
        self._schema: Schema | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupedForward, (self._collection(),)

    @property
    def __wrapped__(self) -> Any:
        """torchrec's own, whose signature tools that inspect this one should see."""
        collection = self._collection()
        if collection is None:
            raise RuntimeError("this is a shallow copy of a collection that is gone; use copy.deepcopy")
        return type(collection).forward.__get__(collection)

    def __call__(self, features: KeyedJaggedTensor) -> Any:
        is_traced = torch.compiler.is_compiling() or tracing_state() or are_transforms_active()
        if (
            not (is_traced or is_in_dual_level())
            and type(features) is KeyedJaggedTensor
            and (collection := self._collection()) is not None
        ):
            with no_subclass_functions():
                if (result := self._grouped(collection, features)) is not None:
                    return result
        return self.__wrapped__(features)

    def _grouped(self, collection: nn.Module, features: KeyedJaggedTensor) -> Any:
        tables = dict(tables_of(collection).items())
        try:
            self._schema = schema = self._schema or schema_of(collection)
            # Each feature is a lookup of its own, as it is in torchrec, so its gradient is summed alike.
            members = _by_feature(schema.members)
            modules = [tables[member.table] for member in members]
            weights = list(map(_weight, modules))
            if not set(map(type, weights)) <= {SRTensor, ScaledTensor} or not are_plainly_called(modules):
                return None
            device = weights[0].device
            is_plain = set(map(_options, modules)) == {(_STOCK[type(collection)], None, None, False)}
            if (
                not is_plain
                or set(map(_form, weights)) != {(torch.float32, Tensor, device)}
                or device.type == "meta"
            ):
                return None
            if schema.is_pooled and list(map(_mode, modules)) != [(member.mode, True) for member in members]:
                return None
            given = schema.read(features, device)
        except (KeyError, TypeError, ValueError):  # torchrec takes more forms of input, and explains the rest
            return None
        if type(given.batch.ids) is not Tensor or [weight.shape[1] for weight in weights] != schema.widths:
            return None
        is_shared = members is not schema.members and backend_of(device) == "triton"
        if is_shared and all(RowStore.of(weight).stepper() is not None for weight in weights):
            # Joining the gradients of a table's features would take a GPU several calls for each table.
            members = schema.members
            modules = [tables[member.table] for member in members]
            weights = list(map(_weight, modules))
        layout = layout_of(members, schema.is_pooled and given.inverse is None)
        group = TableGroup(list(map(RowStore.of, weights)), layout, list(map(_sparse, modules)))
        return schema.output(given, group.read(given.simplest._replace(ids=_rows(given.batch, weights))))


def _by_feature(members: tuple[Member, ...]) -> tuple[Member, ...]:
    if sum(map(attrgetter("num_features"), members)) == len(members):
        return members
    return tuple(Member(member.table, member.mode) for member in members for _ in range(member.num_features))


def _rows(batch: Batch, weights: list[Tensor]) -> Tensor:
    """Return a copy of the ids, none of them negative. The kernels refuse one past the end of its table."""
    if backend_of(batch.ids.device) == "triton":
        return checked_rows(batch.ids, 2**63 - 1)
    if len(batch.ids) and int(batch.ids.min()) < 0:
        for weight, first, end in zip(weights, batch.id_starts, batch.id_starts[1:], strict=False):
            checked_rows(batch.ids[first:end], len(weight))
    return batch.ids.clone()
