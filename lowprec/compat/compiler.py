"""torch.compile's private names."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lowprec._checks import warn
from lowprec.compat.names import missing, private

# The public decorator does the same, but imports Dynamo at once, which takes seconds.
disable_dynamo: Any = getattr(torch, "_disable_dynamo", None) or torch.compiler.disable

CACHE_KEY_METHOD = "_stable_hash_for_caching"
AOT_AUTOGRAD = "torch._functorch"  # it copies back the inputs that a compiled graph wrote to


def never_compile_alone(*functions: Any) -> None:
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
    setattr(subclass, CACHE_KEY_METHOD, key)


def cache_metadata(tensor: Tensor) -> Any:
    """Return all that the cache of compiled graphs must know of a plain tensor."""
    path = "torch._inductor.codecache.extract_tensor_metadata_for_cache_key"
    return private(path, "torch.compile")(tensor)
