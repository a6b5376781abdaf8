"""The private parts of torchrec's models, and the wrappers that lowprec puts around their constructors."""

import functools
import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding_sharding import EmbeddingShardingInfo
from torchrec.distributed.types import ModuleSharder

from lowprec.integrations.patching import attribute, wrap_method

_SHARDING = "sharding"


class Sharding(NamedTuple):
    """What a ``DistributedModelParallel`` that is being built was given."""

    model: nn.Module | None = None
    sharders: Sequence[ModuleSharder] = ()


_NOTHING = Sharding()
_SHARDING_NOW = ContextVar("sharding", default=_NOTHING)


def watch_sharding(check: Callable[[nn.Module, Any, Any], None]) -> None:
    """Call ``check(model, sharders, env)`` as each ``DistributedModelParallel`` is built.

    It also lets sharders see the whole model, and each other. torchrec shows each only its own module.
    """

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def watched(*args: Any, **kwargs: Any) -> None:
            given = inspect.signature(build).bind(*args, **kwargs)
            given.apply_defaults()
            model, sharders, env = (given.arguments[name] for name in ("module", "sharders", "env"))
            check(model, sharders, env)
            token = _SHARDING_NOW.set(Sharding(model, sharders or ()))
            try:
                build(*args, **kwargs)
            finally:
                _SHARDING_NOW.reset(token)

        return watched

    wrap_method(DistributedModelParallel, "__init__", wrapper, _SHARDING)


def sharding_under_way() -> Sharding:
    """Return those of the ``DistributedModelParallel`` under construction, after ``watch_sharding``."""
    return _SHARDING_NOW.get()


def fused_params_of(sharder: ModuleSharder | None) -> dict[str, Any] | None:
    """Return those of one of torchrec's sharders, which may keep them in the sharder of its tables."""
    return getattr(
        getattr(sharder, "_ebc_sharder", getattr(sharder, "_e_sharder", sharder)), "fused_params", None
    )


def watch_stock_shards(check: Callable[[Tensor], None]) -> None:
    """Call ``check(weight)`` for each table that one of torchrec's sharded modules is about to replace."""

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def checked(self: EmbeddingShardingInfo, *args: object, **kwargs: object) -> None:
            build(self, *args, **kwargs)
            check(self.param)

        return checked

    wrap_method(EmbeddingShardingInfo, "__init__", wrapper, _SHARDING)


def size_history(module: nn.Module, features: Any) -> None:
    """Size the buffers in which torchrec's sorted ZCH remembers ids, for batches like ``features``."""
    attribute(module, "_init_history_buffers", "the testbed's sorted ZCH")(features)
