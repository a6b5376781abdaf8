"""Telling the objects of a library that may not be installed, or is slow to import, without importing it."""

import sys
from typing import Any, cast

from torch import nn
from torch.distributed import ProcessGroup
from torch.nn.parallel import DistributedDataParallel

from lowprec.integrations.patching import attribute

_WRAPPERS = "saving and loading whole models"


def is_a(value: object, path: str) -> bool:
    """Return whether ``value`` is of the class at a dotted ``path``, without importing its module."""
    module, _, name = path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_model_parallel(module: nn.Module) -> bool:
    """Return whether ``module`` is torchrec's ``DistributedModelParallel``."""
    return is_a(module, "torchrec.distributed.model_parallel.DistributedModelParallel")


def is_sharded_tensor(value: object) -> bool:
    """Return whether ``value`` is the kind of tensor in which torchrec's state dicts hold shards."""
    return is_a(value, "torch.distributed._shard.sharded_tensor.api.ShardedTensor")


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return the model that ``module`` compiles, replicates or shards, if it is such a wrapper."""
    if is_a(module, "torch._dynamo.eval_frame.OptimizedModule"):
        return attribute(module, "_orig_mod", _WRAPPERS)
    is_wrapper = isinstance(module, DistributedDataParallel) or is_model_parallel(module)
    return cast(nn.Module, module.module) if is_wrapper else None


def process_group_of(wrapper: nn.Module) -> "ProcessGroup | None":
    """Return the group over which a wrapper spreads its model, or None for one that does not."""
    if is_model_parallel(wrapper):
        return attribute(wrapper, "_env", _WRAPPERS).process_group
    return wrapper.process_group if isinstance(wrapper, DistributedDataParallel) else None


def offloading_hooks(name: str, value: Any) -> list[Any]:
    """Return accelerate's hooks that fetch weights, if that is what a module's attribute is being set to."""
    hooks = getattr(value, "hooks", [value]) if name == "_hf_hook" else []
    return [hook for hook in hooks if getattr(hook, "weights_map", None) is not None]
