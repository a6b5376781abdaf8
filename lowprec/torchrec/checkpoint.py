"""Saving a model and its optimizers on some ranks, and loading them on any number.

The folder is ``torch.distributed.checkpoint``'s, with these keys::

    model.KEY                     the model's state dict
    parameter.PATH/NAME           a parameter's noise stream and optimizer state; PATH is percent-encoded
    parameter.PATH/NAME/I of N    what shard I of N has apart from its rows, for an exact resume
    parameter.PATH/capacity       a ZCH table's, if only its rows in use were saved
    extra_state                   a pickle of what modules' ``get_extra_state`` gave, if any; from format 2
    format_version, fused_optimizer, options, wrappers, extra
"""

import os
import pickle
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import get_unwrapped_module
from torchrec.distributed.types import ShardedModule

from lowprec.compat.modules import children
from lowprec.compat.saved_folder import SavedFolder, flattened
from lowprec.compat.torchrec import has_optimizer_in_backward, process_group_of, uncompiled
from lowprec.compat.torchrec_shards import ShardedTensor
from lowprec.distributed.ranks import Ranks
from lowprec.tables.zch_table import MappedTable, table_of
from lowprec.tensor.packing import saved_form
from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec import folder, saved_extra_state
from lowprec.torchrec.managed_collision import ZCHManagedCollisionModule
from lowprec.torchrec.saved_optimizers import SavedOptimizers
from lowprec.torchrec.saved_parameter import SavedParameter
from lowprec.torchrec.saved_precisions import prepare_conversions
from lowprec.torchrec.sharded import ReplicatedTable, ShardedCollection
from lowprec.torchrec.shards import Shard, shape_of
from lowprec.zch import files, gaps
from lowprec.zch.module import TableModule

Optimizers = Optimizer | Sequence[Optimizer] | None

FORMAT_VERSION = 2
_PICKLES = ("options", "wrappers", "extra")


def save(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None, *, extra: Any = None
) -> None:
    """Write the model, its noise streams and its optimizers' state to a new folder.

    For a sharded model every rank must call this, and all must see the folder. If a write fails,
    every rank raises ``OSError`` and nothing is left behind.

    Args:
        path: A folder that holds no checkpoint yet, so that a crash cannot damage the last one.
        model: What :func:`shard` returned, or a model that is not sharded.
        optimizer: An optimizer or several. Wrappers keep their state too, such as a warm-up's step.
        extra: Anything that can be pickled, such as a step count. The first rank's is saved.
    """
    model = uncompiled(model)
    ranks = _ranks_of(model)
    parts = _saved_parts(model, ranks)
    with ranks.together(), gaps.shortened(parts):
        optimizers = SavedOptimizers(optimizer, _root(model))
        state: dict[str, Any] = {}
        for parameter in (parameters := _parameters(model, optimizers.leaves)):
            state |= parameter.describe()
        unsaved = {key for parameter in parameters for key in parameter.unsaved_keys()}
        state |= {key: value for key, value in _model_state(model).items() if key not in unsaved}
        _check_all_take_part(state, ranks)
        extra_state = saved_extra_state.take(state)
        # The lowest format that can hold it, so that release 0.1 opens most folders.
        state["format_version"] = torch.tensor(FORMAT_VERSION if extra_state else 1, device="cpu")
    wrappers = optimizers.wrappers(ranks)
    with ranks.together():
        if ranks.own == 0:
            state |= zip(_PICKLES, map(pickle.dumps, (optimizers.options(), wrappers, extra)), strict=True)
            state |= {saved_extra_state.KEY: pickle.dumps(extra_state)} if extra_state else {}
    folder.write(path, state, ranks)


def load(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore what :func:`save` wrote, and return its ``extra``. Every rank must call this.

    The number of ranks, the plan and the capacities of ZCH tables may all differ, and either model
    may be unsharded. If the ids do not fit, or a file is damaged, every rank raises and nothing
    changes. A checkpoint holds pickles, so load only one that you trust.
    """
    model = uncompiled(model)
    ranks = _ranks_of(model)
    saved = folder.check(Path(path), ranks)
    if "format_version" not in saved.forms:
        raise ValueError(f"the checkpoint in {path} was not written by lowprec.torchrec.save")
    large = [table for table in map(table_of, _zch_modules(model)) if table.is_paged]
    with ranks.together(), gaps.shortened(dict.fromkeys(large, gaps.Part(gaps.LEAST_ROWS, is_outline=True))):
        files.check_version(
            {"format_version": saved.read("format_version")}, "format_version", FORMAT_VERSION
        )
        optimizers = SavedOptimizers(optimizer, _root(model))
        parameters = _parameters(model, optimizers.leaves)
        tables = {key for parameter in parameters for key in parameter.table_keys}
        rest = {key: value for key, value in _model_state(model).items() if key not in tables}
        has_extra_state = saved_extra_state.KEY in saved.keys  # release 0.1 left it with the model's
        extra_state = saved_extra_state.take(rest) if has_extra_state else {}
        converted = {f"model.{each.name}" for each in parameters if isinstance(each.weight, SRTensor)}
        fills = prepare_conversions(saved, rest, converted)
        recoded = {key: rest.pop(key) for key in fills}
        _check_keys(rest, saved, tables | fills.keys())
        buffers: dict[str, Any] = {key: b"" for key in _PICKLES if key in saved.keys}
        maps = {
            f"model.{prefix}_output_segments_tensor": module
            for prefix, module in _walk(_root(model))
            if isinstance(module, ZCHManagedCollisionModule)
        }
        buffers |= {key: torch.empty_like(rest[key], device="cpu") for key in maps}
    folder.read(saved, buffers, ranks)
    with ranks.together():
        options, wrappers, extra = (pickle.loads(buffers.pop(key, pickle.dumps(None))) for key in _PICKLES)
        for key, module in maps.items():
            module._check_segments(buffers[key])
        optimizers.check(options, wrappers or {})
    if has_extra_state:
        extra_state = saved_extra_state.read(saved, extra_state, ranks)
    keys = _by_parameter(saved, parameters)
    installs = [parameter.prepare(saved, keys[parameter.key], ranks) for parameter in parameters]

    # All is checked. Each ZCH table builds its new index as it is installed, and all rows are read in place.
    with ranks.together():
        optimizers.restore_wrappers(wrappers or {})
    folder.read(saved, rest, ranks)
    with ranks.together():
        for fill in fills.values():
            fill()
    own = {key.removeprefix("model."): value for key, value in rest.items() if key.startswith("model.")}
    own |= {key.removeprefix("model."): value for key, value in (recoded | extra_state).items()}
    _root(model).load_state_dict(own, strict=False)
    for install in installs:
        install()
    optimizers.restore_options(options)
    return extra


def _root(model: nn.Module) -> nn.Module:
    """Return the model without the wrappers that are around the whole of it."""
    inner = uncompiled(get_unwrapped_module(model))
    return model if inner is model else _root(inner)


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield every module with its prefix. torchrec's ``named_modules`` leaves some out."""
    yield prefix, module
    for name, child in children(module).items():
        yield from _walk(child, f"{prefix}{name}.")


def _ranks_of(model: nn.Module) -> Ranks:
    if isinstance(model, DistributedModelParallel):
        return Ranks(process_group_of(model), model.device)
    if isinstance(model, DistributedDataParallel):
        return Ranks(model.process_group, model.device)
    return next((module._ranks for module in model.modules() if _is_ours(module)), Ranks())


def _is_ours(module: nn.Module) -> TypeGuard[Any]:
    return isinstance(module, (Shard, ShardedCollection, ReplicatedTable))


def _zch_modules(model: nn.Module) -> list[TableModule]:
    return [module for _, module in _walk(_root(model)) if isinstance(module, TableModule)]


def _saved_parts(model: nn.Module, ranks: Ranks) -> dict[MappedTable, gaps.Part]:
    """Return what to save of each ZCH table that need not save every row. Shards save as many each."""
    modules = _zch_modules(model)
    own = [
        gaps.need_of(table_of(module))
        if not isinstance(module, Shard) or module._is_holder
        else gaps.Need(0, 0)
        for module in modules
    ]
    parts = {}
    for module, needs in zip(modules, zip(*ranks.gather(own), strict=False), strict=False):
        spans = module._layout.spans if isinstance(module, Shard) else []
        part = gaps.part_for(table_of(module), needs)
        if part.length < min([span.size for span in spans] or [module.capacity]):
            parts[table_of(module)] = part
    return parts


def _parameters(model: nn.Module, optimizers: list[Optimizer]) -> list[SavedParameter]:
    trainers: dict[int, Optimizer] = {}
    for optimizer in optimizers:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if trainers.setdefault(id(weight), optimizer) is not optimizer:
                raise ValueError("two of the optimizers train the same parameter; pass only one of them")
    root, parameters = _root(model), []
    sharded = tuple(prefix for prefix, module in _walk(root) if isinstance(module, ShardedModule))
    for prefix, module in _walk(root):
        if get_unwrapped_module(module) is not module and not prefix.startswith(sharded):
            raise ValueError(
                f"{prefix[:-1]} is a {type(module).__name__} inside another module, which save and load "
                "cannot see through; pass it alone, or wrap the whole model"
            )
    weights = dict(root.named_parameters())
    for path, module in root.named_modules():
        if isinstance(module, ShardedModule) and not any(map(_is_ours, module.modules())):
            state = module.state_dict(prefix=f"{path}.".lstrip("."))
            for name, weight in module.named_parameters(prefix=path):
                if name in state and not isinstance(state[name], (ShardedTensor, DTensor)):
                    weights[name] = weight  # a data-parallel table, or a feature processor
                    continue
                weights.pop(name, None)
                if trainers.pop(id(weight), None) and not has_optimizer_in_backward(weight):
                    raise ValueError(f"cannot save optimizer state for {name}, which torchrec's sharder made")
    for name, weight in weights.items():
        if weight.is_meta:
            raise ValueError(f"{name} is on the meta device; shard the model, or call to_empty, first")
        module = root.get_submodule(name.rpartition(".")[0])
        parameters.append(SavedParameter(name, weight, module, trainers.pop(id(weight), None)))
    if trainers:
        raise ValueError(
            f"the optimizer trains {len(trainers)} parameters that are not in the model; "
            "make it after adapt and shard, which replace the tables"
        )
    return parameters


def _model_state(model: nn.Module) -> dict[str, Any]:
    """Return the state dict, sharing the model's memory. A table with two names is in it once."""
    root, state = _root(model), {}
    named = dict(root.named_modules(remove_duplicate=False))
    firsts = dict(root.named_modules())
    aliases = tuple(
        f"{p}." for p, m in named.items() if p not in firsts and isinstance(m, (TableModule, Shard))
    )
    for key, value in root.state_dict(keep_vars=True).items():
        is_plain = isinstance(value, Tensor) and not isinstance(value, ShardedTensor)
        if not key.startswith(aliases):
            state[f"model.{key}"] = saved_form(value) if is_plain else value
    if isinstance(model, DistributedModelParallel) and model.fused_optimizer.params:
        state["fused_optimizer"] = model.fused_optimizer.state_dict()
    return state


def _check_all_take_part(state: Mapping[str, Any], ranks: Ranks) -> None:
    """Raise if other ranks hold parts of the model, but this one would save alone."""
    for key, value in state.items():
        is_split = isinstance(value, DTensor) and not all(each.is_replicate() for each in value.placements)
        if is_split and ranks.group is None and value.device_mesh.size() > 1:
            raise TypeError(
                f"{key.removeprefix('model.')} is a DTensor, and only this rank's part would be saved; "
                "save a model that FSDP has sharded with torch.distributed.checkpoint"
            )


def _by_parameter(saved: SavedFolder, parameters: list[SavedParameter]) -> dict[str, dict[str, str]]:
    """Return the key of each name that is saved for each parameter."""
    index = {
        parameter.key: {name: key for key, name in parameter.table_keys.items() if key in saved.forms}
        for parameter in parameters
    }
    for key in saved.forms:
        owner, _, name = key.partition("/")
        if owner in index:
            index[owner][name] = key
    return index


def _check_keys(own: Mapping[str, Any], saved: SavedFolder, read_apart: set[str]) -> None:
    """Raise unless ``own`` has a place for just what is saved of the model, less the keys ``read_apart``."""
    own = flattened(own)
    for key, value in own.items():
        name, is_tensor = key.removeprefix("model."), isinstance(value, Tensor)
        if key not in (saved.forms if is_tensor else saved.keys):
            raise ValueError(f"the checkpoint has no {name}; is it another model's?")
        if is_tensor and shape_of(value) != saved.forms[key].shape:
            raise ValueError(
                f"the checkpoint's {name} has shape {tuple(saved.forms[key].shape)}, "
                f"but the model's has {shape_of(value)}"
            )
    if unused := [key for key in saved.keys - read_apart - own.keys() if key.startswith("model.")]:
        raise ValueError(f"the model has no place for the checkpoint's {min(unused).removeprefix('model.')}")
