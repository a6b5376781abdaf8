"""What a model is made of, for saving and for deltas: its ZCH tables, its other tensors, and its ranks."""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import Shard
from lowprec.integrations.dtensor import local_of
from lowprec.integrations.module_hooks import EXTRA_STATE, children
from lowprec.integrations.optional import (
    is_a,
    is_model_parallel,
    is_sharded_tensor,
    process_group_of,
    wrapped_by,
)
from lowprec.integrations.tensors import tree_leaves
from lowprec.tables.zch_table import MappedTable

if TYPE_CHECKING:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor


class TablesApart(OrderedDict[str, object]):
    """A ``destination`` for ``state_dict`` in which a ZCH table puts only its module, as its ``vectors``."""


class SavedModule(nn.Module):
    """The type of a table's module, whose own class is in a layer above."""

    weight: nn.Parameter


def place_of(module: object) -> str:
    """Return which shard of its table ``module`` is, as saved keys say it."""
    return f"{module._number} of {len(module._layout.holders)}" if isinstance(module, Shard) else "0 of 1"


def is_zch(module: nn.Module) -> bool:
    """Return whether ``module`` holds a ZCH table, or a shard of one."""
    return isinstance(vars(module).get("_held"), MappedTable)


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model without the wrappers that are around the whole of it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return model if (inner := wrapped_by(model)) is None else unwrapped(inner)


def walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every module with its prefix. torchrec's ``named_modules`` leaves some out."""
    yield prefix, module
    for name, child in children(module).items():
        yield from walk(child, f"{prefix}{name}.")


def ranks_of(model: nn.Module) -> Ranks:
    """Return the ranks that save or load ``model`` together."""
    root = unwrapped(model)
    while model is not root:
        if (group := process_group_of(model)) is not None:
            return Ranks(group, cast(torch.device, model.device))
        model = wrapped_by(model) or root
    for module in root.modules():
        if isinstance(ranks := vars(module).get("_ranks"), Ranks):
            return ranks
    for module in root.modules():
        if is_a(module, "torch.distributed.fsdp.FSDPModule"):  # a forward pass leaves the root's gathered
            cast("FSDPModule", module).reshard()
    for weight in root.parameters():
        if local_of(weight) is not weight and (mesh := cast("DTensor", weight).device_mesh).size() > 1:
            return Ranks(mesh.get_group() if mesh.ndim == 1 else dist.group.WORLD, weight.device)
    return Ranks()


def is_sharded(value: object) -> bool:
    """Return whether ``value`` is a ``ShardedTensor`` or a ``DTensor``."""
    return is_sharded_tensor(value) or local_of(value) is not value


def is_stock_sharded(module: nn.Module) -> bool:
    """Return whether ``module`` is one that torchrec's own sharders made."""
    is_ours = any("_ranks" in vars(each) for each in module.modules())
    return is_a(module, "torchrec.distributed.types.ShardedModule") and not is_ours


class ModelParts:
    """The entries of a model's state dict, by kind. Each shares the model's memory.

    Attributes:
        tables: The modules of the ZCH tables, each under the first prefix that it has.
        table_aliases: The first prefix, by each of the others.
        tensors: The other tensors, by key.
        objects: What is no dense tensor, and whatever ``get_extra_state`` returned.
    """

    def __init__(self, model: nn.Module) -> None:
        self.root = unwrapped(model)
        self._check_no_wrapper_inside()
        self.tables: dict[str, SavedModule] = {}
        self.table_aliases: dict[str, str] = {}
        self.tensors: dict[str, Tensor] = {}
        self.objects: dict[str, object] = {}
        self.state = dict(self.root.state_dict(destination=(apart := TablesApart()), keep_vars=True) or apart)
        seen: dict[int, str] = {}
        for key, value in list(self.state.items()):
            if isinstance(value, nn.Module):
                prefix = key.removesuffix("vectors")
                if (first := seen.setdefault(id(self.state.pop(key)), prefix)) == prefix:
                    self.tables[prefix] = cast(SavedModule, value)
                else:
                    self.table_aliases[prefix] = first
            elif any(map(is_sharded, tree_leaves(value))):
                self.tensors |= flattened(key, value)
            elif (
                isinstance(value, Tensor) and value.layout == torch.strided and not key.endswith(EXTRA_STATE)
            ):
                self.tensors[key] = value
            else:
                self.objects[key] = value
        self._take_tables_that_were_not_apart(seen)

    def keys(self) -> list[str]:
        """Return the keys by which the model is found in a checkpoint that has more."""
        return [*self.tensors, *(prefix + name for prefix in self.tables for name in ("weight", "vectors"))]

    def prefixes_of(self, table: str) -> list[str]:
        """Return all the prefixes of the ZCH table whose first is ``table``."""
        return [table, *(alias for alias, first in self.table_aliases.items() if first == table)]

    def check_real(self) -> None:
        """Raise if a part of the model has no memory."""
        weights = {f"{prefix}weight": module.weight for prefix, module in self.tables.items()}
        for key, tensor in (weights | self.tensors).items():
            if not is_sharded_tensor(tensor) and tensor.is_meta:
                raise ValueError(f"{key} is on the meta device; shard the model, or call to_empty, first")

    def _take_tables_that_were_not_apart(self, seen: Collection[int]) -> None:
        """A module's own ``state_dict`` may have dropped the destination."""
        for prefix, module in walk(self.root):
            if is_zch(module) and id(module) not in seen and prefix + "vectors" in self.state:
                self.tables[prefix] = cast(SavedModule, module)
                for name in module.state_dict().keys() - module.state_dict(destination=TablesApart()).keys():
                    del self.state[prefix + name], self.tensors[prefix + name]
                del self.state[prefix + "vectors"], self.tensors[prefix + "vectors"]

    def _check_no_wrapper_inside(self) -> None:
        modules = list(walk(self.root))
        sharded = tuple(
            p for p, module in modules if is_a(module, "torchrec.distributed.types.ShardedModule")
        )
        for prefix, module in modules:
            is_wrapper = isinstance(module, DistributedDataParallel) or is_model_parallel(module)
            is_wrapper |= is_a(module, "torch.distributed.fsdp.FullyShardedDataParallel")
            if is_wrapper and not prefix.startswith(sharded):
                raise ValueError(
                    f"{prefix[:-1] or 'the model'} is a {type(module).__name__}"
                    f"{' inside another module' * bool(prefix)}, which save and load cannot see through; "
                    "pass it alone, or wrap the whole model"
                )


def flattened(key: str, value: object) -> dict[str, Tensor]:
    """Return the tensors in nested dicts and lists, under dotted keys."""
    if isinstance(value, Tensor):
        return {key: value}
    items = (
        value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    )
    return {name: leaf for part, each in items for name, leaf in flattened(f"{key}.{part}", each).items()}
