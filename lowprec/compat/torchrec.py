"""The private parts of torchrec's models, and the wrappers that lowprec puts around their constructors."""

import functools
import inspect
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from lowprec.compat.hooks import attribute, wrap_method
from lowprec.compat.names import missing

_SHARDING = "sharding"
_MODEL: ContextVar[nn.Module | None] = ContextVar("model_being_sharded", default=None)


def watch_sharding(check: Callable[[nn.Module, Any, Any], None]) -> None:
    """Call ``check(model, sharders, env)`` as each ``DistributedModelParallel`` is built.

    It also lets sharders see the whole model. torchrec shows each only the module that it is to replace.
    """

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def watched(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(build).bind(*args, **kwargs)
            given.apply_defaults()
            model, sharders, env = (given.arguments[name] for name in ("module", "sharders", "env"))
            check(model, sharders, env)
            token = _MODEL.set(model)
            try:
                build(*args, **kwargs)
            finally:
                _MODEL.reset(token)

        return watched

    wrap_method(DistributedModelParallel, "__init__", wrapper, _SHARDING)


def model_being_sharded() -> nn.Module | None:
    """Return the model of the ``DistributedModelParallel`` under construction, after ``watch_sharding``."""
    return _MODEL.get()


def watch_stock_shards(check: Callable[[Tensor], None]) -> None:
    """Call ``check(weight)`` for each table that one of torchrec's sharded modules is about to replace."""

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def checked(self: EmbeddingShardingInfo, *args: object, **kwargs: object) -> None:
            build(self, *args, **kwargs)
            check(self.param)

        return checked

    wrap_method(EmbeddingShardingInfo, "__init__", wrapper, _SHARDING)


def has_optimizer_in_backward(weight: Tensor) -> bool:
    """Return whether ``weight`` was given to ``apply_optimizer_in_backward``."""
    return any(hasattr(weight, mark) for mark in _in_backward_marks())


def size_history(module: nn.Module, features: Any) -> None:
    """Size the buffers in which torchrec's sorted ZCH remembers ids, for batches like ``features``."""
    attribute(module, "_init_history_buffers", "the testbed's sorted ZCH")(features)


@functools.cache
def _in_backward_marks() -> tuple[str, ...]:
    """Find the names of the attributes by trial, so that a rename cannot hide them."""
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.enable_grad():
        probe = nn.Parameter(torch.zeros(1, device="cpu"))
        before = set(vars(probe))
        apply_optimizer_in_backward(torch.optim.SGD, [probe], {"lr": 0.0})
    if marks := vars(probe).keys() - before:
        return tuple(marks)
    raise missing("torch.nn.Parameter._optimizer_classes", "tables with an optimizer in the backward pass")
