"""``shard``, and the sharders and the plan that it gives to ``DistributedModelParallel``."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import torch
import torch.distributed as dist

# torchrec would import this as it shards. It would then keep the live process group as a default argument,
# so that the group's threads outlived destroy_process_group, and could abort the process as it exits.
import torch.distributed.optim
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fp_embeddingbag import FeatureProcessedEmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.model_parallel import DataParallelWrapper, DefaultDataParallelWrapper
from torchrec.distributed.sharding_plan import (
    construct_module_sharding_plan,
    data_parallel,
    get_default_sharders,
    row_wise,
    table_wise,
)
from torchrec.distributed.types import (
    ModuleSharder,
    ParameterSharding,
    ShardedModule,
    ShardingEnv,
    ShardingEnv2D,
    ShardingPlan,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection

from lowprec.distributed.ranks import Ranks, default_device
from lowprec.integrations.exporting import copy_forward_hooks
from lowprec.integrations.in_backward import optimizers_of, requests_of
from lowprec.integrations.torchrec import fused_params_of, sharding_under_way
from lowprec.integrations.torchrec_shards import ShardedTensor
from lowprec.modules.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.modules.zch_module import TableModule
from lowprec.tables.policies import eviction
from lowprec.tables.store import RowStore
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.collections import guards
from lowprec.torchrec.collections.adapting import replace_modules
from lowprec.torchrec.collections.configs import PerTable, check_table_names
from lowprec.torchrec.collections.fused_params import FusedParams, choose
from lowprec.torchrec.collections.zch_collections import schema_of, tables_of
from lowprec.torchrec.managed_collision.sharder import CollisionBagSharder
from lowprec.torchrec.managed_collision.tables import USE_ZCH_COLLECTION
from lowprec.torchrec.sharding.sharded_modules import ReplicatedTable, ShardedCollection, ShardedTable
from lowprec.torchrec.stock_sharders import guard_stock_sharders, is_ours

_TYPES = (*guards.COLLECTIONS, ZCHEmbedding, ZCHEmbeddingBag)
_STOCK_TYPES = (EmbeddingBagCollection, EmbeddingCollection, FeatureProcessedEmbeddingBagCollection)
_SERVED_TYPES = (*_TYPES, FeatureProcessedEmbeddingBagCollection)
_KINDS = ("row_wise", "table_wise", "data_parallel")
_OUR_KERNEL = "customized_kernel"
_ROWS_AT_ONCE = 2**16


def shard(
    model: nn.Module,
    sharding: PerTable[Literal["row_wise", "table_wise", "data_parallel"] | int] = "row_wise",
    *,
    device: torch.device | str | None = None,
    process_group: dist.ProcessGroup | None = None,
    data_parallel_wrapper: DataParallelWrapper | None = None,
    fused_params: FusedParams | None = None,
) -> DistributedModelParallel:
    """Spread the tables of ``model`` over the ranks, in place, and replicate the rest of it.

    Every rank must call this. As under DDP, all ranks take the first rank's values and seeds, and a
    gradient is the mean of the ranks' gradients. Make the optimizer afterwards.

    It returns torchrec's ``DistributedModelParallel``. In its ``module``, each ZCH table has given way to
    this rank's shard, whose ``num_ids``, ``stats``, ``contains``, ``export_rows`` and ``import_rows`` cover
    the ids that the rank owns.

    Args:
        model: A model with collections (ZCH, converted by ``quantize_``, or stock) or ZCH modules.
            Any part of it may be on the meta device.
        sharding: ``"row_wise"`` spreads a table's ids over all ranks. ``"table_wise"`` puts it whole
            on the rank that has least so far, and a number puts it on that rank. ``"data_parallel"``
            keeps a copy on every rank, which suits a small table. A dict gives this by table
            name, or by path for a ZCH module outside a collection.
        device: This rank's device. By default the CPU, or the current CUDA device under NCCL.
        process_group: The ranks. By default, all.
        data_parallel_wrapper: torchrec's way to set DDP's options, such as ``find_unused_parameters``.
        fused_params: torchrec's way to choose the tables' optimizer, which then steps in the backward pass.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "shard needs a process group: start the program with torchrun, and call "
            "torch.distributed.init_process_group first"
        )
    group: Any = process_group or dist.group.WORLD
    ranks = Ranks(group, default_device(group) if device is None else torch.device(device))
    sharders = get_sharders(fused_params)
    by_type = {sharder.module_type: sharder for sharder in sharders}
    with ranks.together():
        modules = dict(_shardable(model, "", set()))
        plan = _plan(modules, sharding, by_type, ranks)
        guards.check_untied(model, [module for module in modules.values() if isinstance(module, _TYPES)])
    _check_same("modules to shard", {path: list(tables) for path, tables in plan.items()}, ranks)

    # Ours are built first, so that the model is left as it was if one of them fails.
    env = ShardingEnv.from_process_group(group)
    for sharder in sharders:
        if isinstance(sharder, Sharder):
            sharder._looks_for_ties = False
    new = {m: by_type[type(m)].shard(m, plan[path], env, ranks.device, path) for path, m in modules.items()}
    for module in filter(_needs_fbgemm, new):
        _copy_values(module, new[module], ranks)
    replace_modules(model, new)
    # torchrec's default, a static graph, skips DDP's averaging if a model returns an awaitable.
    wrapper = data_parallel_wrapper or DefaultDataParallelWrapper(static_graph=False)
    root, whole_plan = new.get(model, model), ShardingPlan(plan)
    with warnings.catch_warnings():  # torchrec passes this argument, so the user could do nothing about it
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return DistributedModelParallel(
            root, env, ranks.device, whole_plan, sharders, data_parallel_wrapper=wrapper
        )


def get_sharders(fused_params: FusedParams | None = None) -> list[ModuleSharder]:
    """Return a :class:`Sharder` for each type that has one, then torchrec's own for all other types.

    The one for managed-collision bags is a subclass of torchrec's, which keeps per-sample weights.
    ``fused_params`` goes to those for collections and tables.
    """
    ours: list[ModuleSharder] = [Sharder(kind, fused_params) for kind in _SERVED_TYPES]
    ours.append(CollisionBagSharder(EmbeddingBagCollectionSharder(fused_params=fused_params)))
    ours.append(ManagedCollisionEmbeddingCollectionSharder(EmbeddingCollectionSharder(fused_params)))
    served = {sharder.module_type for sharder in ours}
    return [*ours, *(sharder for sharder in get_default_sharders() if sharder.module_type not in served)]


class Sharder(BaseEmbeddingSharder):
    """torchrec's ``ModuleSharder`` for one type of module, row-wise, table-wise or data-parallel.

    It shards any ZCH or converted module itself, whatever kernel the plan names. A stock collection
    with plain weights goes to torchrec's sharder, with all of torchrec's placements and kernels, unless
    its kernel is ``"customized_kernel"``.

    Args:
        module_type: A ZCH collection, a stock or feature-processed collection, ``ZCHEmbedding`` or
            ``ZCHEmbeddingBag``. In a plan, the table of the last two is called ``"weight"``.
        fused_params: The tables' optimizer and its options, as torchrec takes them. By default, those of any
            of torchrec's own sharders for this kind of module that is in the same list.
    """

    def __init__(self, module_type: type[nn.Module], fused_params: FusedParams | None = None) -> None:
        if module_type not in _SERVED_TYPES:
            names = ", ".join(kind.__name__ for kind in _SERVED_TYPES)
            raise TypeError(f"module_type must be one of {names}; got {module_type!r}")
        super().__init__(fused_params)
        self._module_type = module_type
        self._looks_for_ties = True  # `shard` has done so before it calls a sharder
        self._plans_for_stock = module_type in _STOCK_TYPES
        guard_stock_sharders()

    @property
    def module_type(self) -> type[nn.Module]:
        return self._module_type

    def shardable_parameters(self, module: nn.Module) -> dict[str, nn.Parameter]:
        # The planner asks this of each module, and then asks what can be done without naming the module.
        self._plans_for_stock = not is_ours(module)
        return {name: table.weight for name, table in _tables(module).items()}

    def sharding_types(self, compute_device_type: str) -> list[str]:
        stock = self._stock().sharding_types(compute_device_type) if self._plans_for_stock else []
        return list(dict.fromkeys([*stock, *_KINDS]))

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        if self._plans_for_stock:
            return self._stock().compute_kernels(sharding_type, compute_device_type)
        # The nearest to ours among those that torchrec's planner can cost.
        return ["dense" if sharding_type == "data_parallel" else "fused"]

    def shard(
        self,
        module: nn.Module,
        params: Mapping[str, Any],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> Any:
        if not is_ours(module) and all(plan.compute_kernel != _OUR_KERNEL for plan in params.values()):
            return self._stock().shard(module, params, env, device, module_fqn)
        if isinstance(module, FeatureProcessedEmbeddingBagCollection):
            # The processors run on the rank that has the batch, and are replicated like any other layer.
            _, whole = module.split()
            guards.check_not_subclassed(module_fqn or "", whole)
            given = self.fused_params or fused_params_of(self._users_own())
            inner = Sharder(type(whole), given).shard(whole, params, env, device, module_fqn)
            replace_modules(module, {whole: inner})
            return module
        if env.process_group is None or isinstance(env, ShardingEnv2D):
            raise ValueError("lowprec tables need a ShardingEnv.from_process_group, with no replica groups")
        ranks, tables = Ranks(env.process_group, torch.device(device or "cpu")), _tables(module)
        with ranks.together():
            guards.check_ordinary(tables, is_alone=isinstance(module, TableModule))
            fused_params = self.fused_params or fused_params_of(self._users_own())
            choices = {name: choose(name, requests_of(t.weight), fused_params) for name, t in tables.items()}
            if (model := sharding_under_way().model) is not None:
                guards.check_untied(model, [module])
            holders = {name: _holders(name, params.get(name), ranks.size) for name in tables}
            outline: dict[str, Any] = {name: (holders[name], *_outline(tables[name])) for name in tables}
            outline["the optimizers"] = choices
            if not isinstance(module, TableModule):
                schema = schema_of(module)
                outline[""] = schema.members, schema.features, schema.is_weighted
        _check_same(f"tables in {module_fqn or type(module).__name__}", outline, ranks)
        if not isinstance(module, TableModule):
            sharded: ShardedModule = ShardedCollection(module, holders, ranks)
        elif holders["weight"] is None:
            sharded = ReplicatedTable(module, ranks)
        else:
            sharded = ShardedTable(module, holders["weight"], ranks)
        sharded._step_in_backward({name: choice for name, choice in choices.items() if choice})
        copy_forward_hooks(module, sharded)
        if model is None and self._looks_for_ties:
            guards.refuse_leftover_ties(module, sharded)
        return sharded

    def _users_own(self) -> ModuleSharder | None:
        """Return the sharder of torchrec's, in the same list, whose place this one takes."""
        others = [each for each in sharding_under_way().sharders if not isinstance(each, Sharder)]
        return next(
            (each for each in reversed(others) if issubclass(self._module_type, each.module_type)), None
        )

    def _stock(self) -> ModuleSharder:
        """Return the sharder for modules that have only plain weights."""
        if not self.fused_params and (own := self._users_own()) is not None:
            return own
        if self._module_type is EmbeddingCollection:
            return EmbeddingCollectionSharder(self.fused_params)
        bags = EmbeddingBagCollectionSharder(self.fused_params)
        is_plain = self._module_type is EmbeddingBagCollection
        return bags if is_plain else FeatureProcessedEmbeddingBagCollectionSharder(bags)


def _tables(module: nn.Module) -> dict[str, Any]:
    if isinstance(module, FeatureProcessedEmbeddingBagCollection):
        _, module = module.split()
    return {"weight": module} if isinstance(module, TableModule) else dict(tables_of(module).items())


def _holders(name: str, plan: ParameterSharding, size: int) -> list[int] | None:
    """Return the ranks that share a table, or None if each has the whole."""
    if plan is None or plan.sharding_type not in _KINDS:
        given = "leaves it out" if plan is None else f"says {plan.sharding_type}"
        raise ValueError(
            f"table {name!r} must be sharded row_wise or table_wise, or be data_parallel, "
            f"but the plan {given}"
        )
    if plan.sharding_type == "data_parallel":
        return None
    holders = sorted(set(plan.ranks or range(size)))
    if not 0 <= holders[0] <= holders[-1] < size:
        raise ValueError(f"the plan puts table {name!r} on the ranks {holders}, but there are {size}")
    return holders


def _outline(table: Any) -> tuple[Any, ...]:
    """Return what all ranks' copies of a table must have in common."""
    weight = table.weight
    form = tuple(weight.shape), RowStore.of(weight).dtype, getattr(table, "mode", None)
    if not isinstance(table, TableModule):
        return *form, type(weight).__name__
    _, evicts, admits = table_of(table).policies
    return *form, table_of(table).start, table.padding_idx, table.on_miss, eviction.describe(evicts), admits


def _check_same(what: str, value: object, ranks: Ranks) -> None:
    first, *others = ranks.gather(value)
    for rank, other in enumerate(others, 1):
        if repr(other) != repr(first):
            raise ValueError(
                f"the ranks have different {what}: rank 0 has {first}, but rank {rank} has {other}"
            )


def _shardable(module: nn.Module, path: str, seen: set[nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    if module in seen:
        return
    seen.add(module)
    if isinstance(module, (ShardedModule, DistributedModelParallel)):
        raise ValueError(f"{path or 'the model'} is sharded already")
    guards.check_not_subclassed(path, module)
    if isinstance(module, BaseManagedCollisionEmbeddingCollection) and is_ours(module):
        raise TypeError(
            f"{path or 'the model'} is a managed-collision collection, whose lowprec tables would lose their "
            f"rounding as FBGEMM's took their place; to shard it, {USE_ZCH_COLLECTION}"
        )
    if type(module) in _TYPES or isinstance(module, BaseManagedCollisionEmbeddingCollection):
        yield path, module
    elif isinstance(module, TableModule):
        raise TypeError(
            f"{path or 'the model'} is a {type(module).__name__}, a subclass of a ZCH module, and replacing "
            "it would lose its code; make it a module that holds a table"
        )
    else:
        for name, child in module.named_children():
            yield from _shardable(child, f"{path}.{name}".lstrip("."), seen)


def _plan(
    modules: Mapping[str, nn.Module], sharding: Any, sharders: Mapping[type, ModuleSharder], ranks: Ranks
) -> dict[str, Any]:
    if not modules:
        raise ValueError("the model has no torchrec collection or ZCH module; use DistributedDataParallel")
    weights = {
        (path, table, path if isinstance(module, TableModule) else table): weight
        for path, module in modules.items()
        for table, weight in sharders[type(module)].shardable_parameters(module).items()
    }
    check_table_names({"sharding": sharding}, [name for _, _, name in weights])
    loads, choices = [0] * ranks.size, {path: {} for path in modules}  # type: ignore[var-annotated]
    for (path, table, name), weight in sorted(weights.items(), key=lambda item: -item[1].nbytes):
        choice = sharding.get(name, "row_wise") if isinstance(sharding, Mapping) else sharding
        if choice not in _KINDS and (type(choice) is not int or not 0 <= choice < ranks.size):
            raise ValueError(
                f"sharding must be 'row_wise', 'table_wise', 'data_parallel' or a rank below {ranks.size}, "
                f"got {choice!r}"
            )
        kernel = "fused" if _needs_fbgemm(modules[path]) else _OUR_KERNEL
        if choice == "row_wise":
            choices[path][table] = row_wise(compute_kernel=kernel)
        elif isinstance(modules[path], BaseManagedCollisionEmbeddingCollection):
            raise ValueError(
                f"table {name!r} is in a managed-collision collection, which torchrec shards only row_wise, "
                f"not {choice!r}; to place the other tables, give sharding as a dict by table name"
            )
        elif choice == "data_parallel":
            choices[path][table] = data_parallel() if kernel == "fused" else _our_data_parallel
        else:
            rank = loads.index(min(loads)) if choice == "table_wise" else choice
            loads[rank] += weight.nbytes
            choices[path][table] = table_wise(rank, compute_kernel=kernel)
    return {
        path: construct_module_sharding_plan(
            module,
            choices[path],
            sharders[type(module)],
            local_size=int(os.environ.get("LOCAL_WORLD_SIZE", ranks.size)),
            world_size=ranks.size,
            device_type=ranks.device.type,
        )
        for path, module in modules.items()
    }


def _our_data_parallel(*arguments: Any) -> Any:
    return dataclasses.replace(data_parallel()(*arguments), compute_kernel=_OUR_KERNEL)


def _copy_values(whole: nn.Module, sharded: nn.Module, ranks: Ranks) -> None:
    """Give FBGEMM's shards the first rank's values, which torchrec's sharder would draw afresh."""
    state, weights = sharded.state_dict(), dict(whole.named_parameters())
    for name in ranks.gather([name for name, weight in weights.items() if not weight.is_meta])[0]:
        for number, rows in enumerate(weights[name].detach().split(_ROWS_AT_ONCE)):
            part, start = torch.empty_like(rows, device=ranks.device), number * _ROWS_AT_ONCE
            if ranks.own == 0:
                part.copy_(rows)
            dist.broadcast(part, group=ranks.group, group_src=0)
            for first, own in _local_rows(state[name]):
                low, high = max(start, first), min(start + len(part), first + len(own))
                if low < high:
                    own.detach()[low - first : high - first] = part[low - start : high - start]


def _local_rows(saved: Any) -> list[tuple[int, torch.Tensor]]:
    """Return each run of rows that this rank has, after the number of its first."""
    if isinstance(saved, ShardedTensor):
        return [(own.metadata.shard_offsets[0], own.tensor) for own in saved.local_shards()]
    return [(0, saved)]


def _needs_fbgemm(module: nn.Module) -> bool:
    """Return whether a module was set up for torchrec's own kernels."""
    if type(module) in _STOCK_TYPES and not is_ours(module):
        return any(map(optimizers_of, module.parameters()))
    return isinstance(module, BaseManagedCollisionEmbeddingCollection)
