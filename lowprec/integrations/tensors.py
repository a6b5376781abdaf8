"""torch's private names for making, inspecting and swapping tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec.integrations.aten import aten_op
from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

make_wrapper_subclass = private("torch.Tensor._make_wrapper_subclass", "tensor subclasses")
no_subclass_functions = private("torch._C.DisableTorchFunctionSubclass", "tensor subclasses")
disabled_torch_function = private("torch._C._disabled_torch_function_impl", "tensor subclasses")
tree_leaves = private("torch.utils._pytree.tree_leaves", "ops on tensor subclasses")
tree_map_only = private("torch.utils._pytree.tree_map_only", "ops on tensor subclasses")
tracing_state = private("torch._C._get_tracing_state", "refusing torch.jit.trace")
shares_memory = private("torch._C._is_alias_of", "writes that may overlap their input")
can_assign_data = private("torch._has_compatible_shallow_copy_type", "casting a converted model")
assert_on_device = private("torch._assert_async", "reporting another rank's error on a GPU")

# Unlike the public methods, these read a sparse tensor that is not coalesced.
sparse_indices = private("torch.Tensor._indices", "sparse gradients")
sparse_values = private("torch.Tensor._values", "sparse gradients")

_SWAPS = "converting a parameter in place"
_no_functions = private("torch._C.DisableTorchFunction", "assigning to .data")
_LIBRARIES: list[torch.library.Library] = []  # a kernel lasts only as long as its library


def use_count(tensor: Tensor) -> int:
    """Return how many holders ``tensor`` has in C++. ``swap_tensors`` needs it to have no others."""
    return attribute(tensor, "_use_count", _SWAPS)()


def restore_hooks(parameter: Tensor) -> None:
    """Attach gradient hooks again after a swap, which leaves them on the old autograd node."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := attribute(parameter, name, _SWAPS)) is not None:
            setattr(parameter, name, hooks)


def guard_data_assignment(is_refused: Callable[[Tensor, Tensor], bool]) -> None:
    """Have ``target.data = source`` raise where ``is_refused(target, source)``."""
    check: Any = aten_op("_has_compatible_shallow_copy_type.default", "guarding assignments to .data")

    def can_assign(target: Tensor, source: Tensor) -> bool:
        if is_refused(target, source):
            return False
        with _no_functions():
            return check.decompose(target, source)

    library = torch.library.Library("aten", "IMPL")
    # Only tensor subclasses and dispatch modes have this key, so plain tensors pay nothing.
    library.impl(check.name(), can_assign, "PythonTLSSnapshot")
    _LIBRARIES.append(library)
