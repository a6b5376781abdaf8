"""torchrec's private names, and the wrappers that lowprec puts around its classes."""

import functools
from contextvars import ContextVar
from typing import Any

from torch import nn
from torchrec.distributed import DistributedModelParallel

_MODEL: ContextVar[nn.Module | None] = ContextVar("model_being_sharded", default=None)


def model_being_sharded() -> nn.Module | None:
    """Return the model of the ``DistributedModelParallel`` under construction, after ``watch_sharding``."""
    return _MODEL.get()


@functools.cache
def watch_sharding() -> None:
    """Let sharders see the whole model. torchrec shows each only the module that it is to replace."""
    build = DistributedModelParallel.__init__

    @functools.wraps(build)
    def watched(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        token = _MODEL.set(module)
        try:
            build(self, module, *args, **kwargs)
        finally:
            _MODEL.reset(token)

    DistributedModelParallel.__init__ = watched
