"""torch.compile's private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from lowprec._checks import warn
from lowprec.integrations.private_names import missing, private

# The public decorator does the same, but imports Dynamo at once, which takes seconds.
disable_dynamo: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable

_CACHE_KEY_METHOD = "_stable_hash_for_caching"


def never_compile_alone(*functions: Callable[..., object]) -> None:
    """Let Dynamo inline ``functions``, but not compile one when eager code between graphs calls it."""
    try:
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

        strategy = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    except (ImportError, AttributeError):
        # Eager code is unharmed, and nothing tells us when compiled code is about to break its graph.
        warn(str(missing("torch._C._dynamo.eval_frame._FrameExecStrategy", "graph breaks in torch.compile")))
        return
    for function in functions:
        set_code_exec_strategy(function.__code__, strategy)


def key_compiled_graphs(subclass: type, key: Callable[[Any], str]) -> None:
    """Have torch's cache of compiled graphs tell tensors of our own ``subclass`` apart by ``key``."""
    setattr(subclass, _CACHE_KEY_METHOD, key)


def cache_metadata(tensor: Tensor) -> Any:
    """Return all that the cache of compiled graphs must know of a plain tensor."""
    path = "torch._inductor.codecache.extract_tensor_metadata_for_cache_key"
    return private(path, "torch.compile")(tensor)


def stop_caching_traced_graphs() -> None:
    """Turn off AOTAutograd's cache on disk. Inductor's, which saves most of the time, stays on."""
    config = private("torch._functorch.config", "compiling steps on shards")
    config.enable_autograd_cache = config.enable_remote_autograd_cache = False


def before_taking_apart(check: Callable[[Tensor], None]) -> None:
    """Call ``check(weight)`` as torch splits a subclass into plain parameters, to lower a program.

    torch does that by registering a parametrization, for which a registration hook can give a stand-in.
    """
    stock = private("torch._functorch._aot_autograd.subclass_parametrization.UnwrapTensorSubclass", "")
    if not isinstance(stock, type):  # the error is then only torch's own
        return

    class CheckedUnwrap(stock):  # type: ignore[misc, valid-type]
        def right_inverse(self, tensor: Tensor) -> list[Tensor]:
            check(tensor)
            return super().right_inverse(tensor)

    def substitute(_: nn.Module, name: str, module: nn.Module | None) -> nn.Module | None:
        return CheckedUnwrap() if type(module) is stock else None

    register_module_module_registration_hook(substitute)  # type: ignore[arg-type]
