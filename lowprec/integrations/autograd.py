"""What torch's autograd engine and dispatcher are doing now, which only private names tell."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

_PINS = "keeping a ZCH table's rows until their gradient is applied"

num_dispatch_modes = private("torch._C._len_torch_dispatch_stack", "calling kernels")
are_transforms_active = private("torch._C._are_functorch_transforms_active", "lookups and rounding")
is_batched_gradient = private("torch._C._functorch.is_legacy_batchedtensor", "gradients of lookups")
backward_pass_id = private(
    "torch._C._current_graph_task_id", "ZCH lookups and ops on an SRTensor"
)  # -1 outside one
keeps_graph = private("torch._C._autograd._get_current_graph_task_keep_graph", _PINS)
is_forward_ad_enabled = private("torch._C._is_fwd_grad_enabled", _PINS)

# Whether a leaf's gradient is needed. It raises RuntimeError if `torch.autograd.grad` will return it.
will_accumulate = private("torch._C._will_engine_execute_node", _PINS)

_ENGINE = private("torch.autograd.Variable._execution_engine", _PINS)


def after_backward(callback: Callable[[], None]) -> None:
    """Call ``callback`` when this backward pass ends. If the pass fails, it is dropped."""
    _ENGINE.queue_callback(callback)


def goes_to_grad(leaf: Tensor, node: Any) -> bool:
    """Return whether this backward pass adds a gradient of ``leaf`` to its ``.grad``."""
    try:
        return node is not None and leaf.requires_grad and leaf.is_leaf and will_accumulate(node)
    except RuntimeError:
        return False


def may_set_gradient(leaf: Tensor, node: Any) -> bool:
    """Return whether it would do nothing else with that gradient."""
    return not has_gradient_hooks(leaf) and goes_to_grad(leaf, node)


def has_gradient_hooks(tensor: Tensor) -> bool:
    """Return False only if no hook of the tensor's own is to see its gradient."""
    try:
        return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)
    except AttributeError:
        return True


def has_accumulation_hooks(tensor: Tensor) -> bool:
    """Return whether a hook is to see the tensor's ``.grad`` before the backward pass ends."""
    return bool(getattr(tensor, "_post_accumulate_grad_hooks", None))


def is_in_dual_level() -> bool:
    """Return whether tensors may have forward-mode gradients."""
    return getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def version_of(tensor: Tensor) -> int:
    """Return how many times ``tensor`` has been written in place."""
    return 0 if tensor.is_inference() else attribute(tensor, "_version", _PINS)


def active_ddp() -> Any:
    """Return the ``DistributedDataParallel`` whose forward pass is running, if any."""
    return attribute(DistributedDataParallel, "_active_ddp_module", "telling whether a table is replicated")


def native_library() -> str:
    """Return the file of torch's own extension module, through which its OpenMP runtime can be found."""
    return private("torch._C", "torch's threads").__file__
