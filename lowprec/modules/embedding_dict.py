"""Many tables that run as one group, for models that have no torchrec."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowprec.integrations.autograd import has_gradient_hooks
from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch, Layout
from lowprec.modules.embedding import ZCHEmbeddingBag
from lowprec.modules.grouping import ConvertedGroups, can_group, is_plain_zch, plain_converted_weight
from lowprec.modules.zch_module import TableModule, use_of
from lowprec.tables.lookups.bags import as_bags, check_ids, joined_batches, lone_batch
from lowprec.tables.lookups.zch_group import ZCHGroups

__all__ = ["EmbeddingDict"]

_BAGS = (nn.EmbeddingBag, ZCHEmbeddingBag)

Arguments = Tensor | tuple[Tensor | None, ...]


class EmbeddingDict(nn.ModuleDict):
    """A ``ModuleDict`` of tables that are looked up together, which is quicker than one by one.

    ZCH tables run as one group, and so do converted ones. Any other module is called as usual, and so is a
    table that has a hook or an option that the group lacks, such as ``mode="max"`` or a converted
    table's ``padding_idx``. Either way, each output is what the table itself would have given.

    Args:
        tables: The modules, by name.

    >>> from lowprec import ZCHEmbedding
    >>> tables = EmbeddingDict({"user": ZCHEmbedding(1000, 8), "seen": ZCHEmbeddingBag(1000, 4)})
    >>> ids, offsets = torch.tensor([1, 2, 3]), torch.tensor([0, 2])
    >>> found = tables({"user": torch.tensor([7, 9]), "seen": (ids, offsets)})
    >>> found["user"].shape, found["seen"].shape
    (torch.Size([2, 8]), torch.Size([2, 4]))
    """

    def __init__(
        self, tables: Mapping[str, nn.Module] | Iterable[tuple[str, nn.Module]] | None = None
    ) -> None:
        super().__init__(tables)  # type: ignore[arg-type]
        self._forget_groups()

    def add_module(self, name: str, module: nn.Module | None) -> None:
        super().add_module(name, module)
        self._forget_groups()

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self._forget_groups()

    def clear(self) -> None:
        super().clear()
        self._forget_groups()

    def _forget_groups(self) -> None:
        """They hold their tables, so they must not outlast one that is taken out."""
        self._zch, self._converted = ZCHGroups(), ConvertedGroups()

    def forward(self, inputs: Mapping[str, Arguments], *, insert: bool = True) -> dict[str, Tensor]:
        """Return the output of each table that ``inputs`` names.

        Each input is that table's ids, or a tuple of its arguments, such as ``(ids, offsets, weights)``.
        ``insert`` goes to the ZCH tables, and to the modules that hold them, whose ``forward`` must take it.
        """
        given = checked_inputs(self, inputs)
        readers = set() if insert else {name for name in given if _takes_insert(name, self[name])}
        outputs = {}
        if not torch.compiler.is_compiling():
            outputs = self._grouped(given, insert)
        elif not torch.compiler.is_exporting() and any(isinstance(self[name], TableModule) for name in given):
            outputs = _between_graphs(self, given, insert)
        for name, arguments in given.items():
            if name not in outputs:
                options = {"insert": False} if name in readers else {}
                outputs[name] = self[name](*arguments, **options)
        return {name: outputs[name] for name in inputs}

    def _grouped(self, given: dict[str, tuple[Any, ...]], insert: bool) -> dict[str, Tensor]:
        """Return the outputs of the tables that can run together. Their inputs are all checked first."""
        outputs: dict[str, Tensor] = {}
        with no_subclass_functions():
            for (is_zch, *_), calls in _sorted_into_groups(self, given).items() if can_group() else ():
                layout = _layout(tuple([call.is_mean for call in calls]))
                batch = joined_batches([call.batch for call in calls])
                if is_zch:
                    uses = [use_of(call.table, insert=insert) for call in calls]
                    vectors = self._zch.look_up(uses, layout, batch).outputs
                else:
                    weights, sparse = [call.weight for call in calls], [call.table.sparse for call in calls]
                    vectors = self._converted.of(weights, layout, sparse).read_ids(batch)
                for call, own in zip(calls, vectors, strict=True):
                    outputs[call.name] = own if call.shape is None else own.view(*call.shape, own.shape[1])
        return outputs


_between_graphs = disable_dynamo(EmbeddingDict._grouped)


def checked_inputs(tables: nn.ModuleDict, inputs: Mapping[str, Arguments]) -> dict[str, tuple[Any, ...]]:
    """Return each table's arguments, in the tables' order, so that ranks stay in step whatever theirs is."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"inputs must be a dict by table name, got {type(inputs).__name__}")
    if unknown := [name for name in inputs if name not in tables]:
        raise KeyError(f"there are no tables called {unknown}; the tables are {list(tables)}")
    return {name: _as_tuple(inputs[name]) for name in tables if name in inputs}


def _takes_insert(name: str, module: nn.Module) -> bool:
    """Return whether ``module`` must be told not to insert ids, or raise if it cannot be."""
    if isinstance(module, TableModule):
        return True
    if not any(isinstance(each, TableModule) and each.training for each in module.modules()):
        return False
    if "insert" not in inspect.signature(module.forward).parameters:
        raise TypeError(
            f"insert=False cannot reach the ZCH table inside {name!r}, since {type(module).__name__}.forward "
            "does not take insert; put the table itself in the dict, or pass the argument on"
        )
    return True


class _Call(NamedTuple):
    """One table's checked input. ``shape`` is that of its ids, if its output is not a matrix."""

    name: str
    table: Any
    weight: Tensor
    batch: Batch
    is_mean: bool
    shape: torch.Size | None


def _sorted_into_groups(tables: EmbeddingDict, given: dict[str, tuple[Any, ...]]) -> dict[Any, list[_Call]]:
    groups, seen = defaultdict(list), set()
    for name, arguments in given.items():
        table: Any = tables[name]
        is_zch = is_plain_zch(table)
        weight = table.weight if is_zch else plain_converted_weight(table)
        # A ZCH table that has two names must finish one lookup before the next.
        if weight is None or weight.is_meta or (is_zch and id(weight) in seen):
            continue
        if has_gradient_hooks(weight):  # in a group, they would run even if its output were not used
            continue
        try:
            call = _checked(name, table, weight, arguments)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise type(error)(f"table {name!r}: {error}") from None
        if call is not None:
            seen.add(id(weight))
            groups[is_zch, weight.device, weight.requires_grad, call.batch.weights is None].append(call)
    return groups


def _checked(name: str, table: Any, weight: Tensor, arguments: Sequence[Any]) -> _Call | None:
    """Return None for a call that only the table itself can make, or can say what is wrong with."""
    is_bag = isinstance(table, _BAGS)
    if not 1 <= len(arguments) <= (3 if is_bag else 1) or type(ids := arguments[0]) is not Tensor:
        return None
    if not is_bag:
        check_ids(ids, weight.device)
        return _Call(name, table, weight, lone_batch(ids), False, None if ids.dim() == 1 else ids.shape)
    _, offsets, weights = (*arguments, None, None)[:3]
    batch = as_bags(ids, offsets, weights, table.mode, table.include_last_offset, weight.device)
    are_plain = weights is None or (weights.dtype is torch.float32 and not weights.requires_grad)
    if table.mode == "max" or not are_plain:
        return None
    return _Call(name, table, weight, batch, table.mode == "mean", None)


@cache
def _layout(means: tuple[bool, ...]) -> Layout:
    return Layout(tuple(range(len(means) + 1)), tuple(range(len(means))), means, False)


def _as_tuple(arguments: Arguments) -> tuple[Any, ...]:
    return tuple(arguments) if isinstance(arguments, (tuple, list)) else (arguments,)
