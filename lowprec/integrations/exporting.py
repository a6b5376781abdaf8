"""What torch's exporters need to be told, and the private names that a frozen model is built with."""

import copy
import os
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lowprec.integrations.patching import once
from lowprec.integrations.private_names import private

_M = TypeVar("_M", bound=nn.Module)

_FUSED_BAG = "quantized::embedding_bag_byte_rowwise_offsets"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_HOOK_OPTIONS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
)


def describe_fused_bag(in_plain_ops: Callable[..., Tensor]) -> None:
    """Give torch's fused int8 bag the shape rule that it lacks, and the plain ops that ONNX needs.

    ``in_plain_ops(packed, rows, offsets, weights)`` must sum bags whose offsets end with ``len(rows)``.
    """
    once(_register_fused_bag, in_plain_ops)
    # Under CI alone, Inductor will not call an op that has a decomposition, unless it is listed.
    if os.getenv("CI"):
        allowed = private("torch._inductor.lowering.FALLBACK_ALLOW_LIST", "compiling a frozen int8 table")
        allowed.add(_FUSED_BAG)


def _register_fused_bag(in_plain_ops: Callable[..., Tensor]) -> None:
    op = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default
    names = [argument.name for argument in op._schema.arguments]

    def named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        given = dict(zip(names, args, strict=False)) | kwargs
        if given.get("pruned_weights") or given["indices"].dim() != 1:
            raise NotImplementedError(f"{_FUSED_BAG} can be exported only with 1-D indices and no pruning")
        rows, offsets = given["indices"], given["offsets"]
        if not given.get("include_last_offset"):
            offsets = torch.cat([offsets, offsets.new_full((1,), rows.shape[0])])
        return given["weight"], rows, offsets, given.get("per_sample_weights")

    def shape_rule(*args: Any, **kwargs: Any) -> Tensor:
        packed, _, offsets, _ = named(args, kwargs)
        return packed.new_empty((offsets.shape[0] - 1, packed.shape[1] - 8), dtype=torch.float32)

    tables = private("torch._decomp.global_decomposition_table", "exporting a frozen int8 table").copy()
    if not private("torch._C._dispatch_has_kernel_for_dispatch_key", "exporting")(_FUSED_BAG, "Meta"):
        torch.library.register_fake(_FUSED_BAG, shape_rule)
    tables["meta"].setdefault(op, shape_rule)  # or else fake tensors would run the decomposition
    tables["post_autograd"].setdefault(op, lambda *args, **kwargs: in_plain_ops(*named(args, kwargs)))


def has_forward_hooks(module: nn.Module) -> bool:
    """Return whether ``module`` has a hook of its own before or after its forward."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def copy_forward_hooks(source: nn.Module, target: nn.Module, memo: dict[int, Any] | None = None) -> None:
    """Have ``target`` run the forward hooks of ``source``, or their deep copies under ``memo``."""
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = getattr(source, name)
        getattr(target, name).update(hooks if memo is None else copy.deepcopy(hooks, memo))


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """Return what ``module`` wraps, if it is the work of ``torch.compile``, DDP or ``DataParallel``."""
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        return module.module
    return module._modules.get("_orig_mod")


def saved_names(module: nn.Module) -> set[str]:
    """Return the names of the parameters and buffers of ``module`` itself that a state dict holds."""
    return {*module._parameters, *module._buffers} - module._non_persistent_buffers_set


def copy_of_modules(module: _M, but_hooks: Collection[int] = ()) -> _M:
    """Return a copy of a tree of modules that shares its tensors, less the forward hooks with these ids.

    TorchScript replaces children in place, so it must not be given the user's own.
    """
    twins: dict[nn.Module, Any] = {each: copy.copy(each) for each in module.modules()}
    for twin in twins.values():
        own = {name: copy.copy(getattr(twin, name)) for name in ("_parameters", "_buffers")}
        vars(twin).update(own, _modules={name: twins.get(child) for name, child in twin._modules.items()})
    for name in (*_HOOKS, *_HOOK_OPTIONS):
        hooks = getattr(module, name)
        vars(twins[module])[name] = type(hooks)((key, h) for key, h in hooks.items() if key not in but_hooks)
    return twins[module]
