"""The private parts of ``DTensor`` and ``DistributedDataParallel``."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.compat.compiler import CACHE_KEY_METHOD, disable_dynamo
from lowprec.compat.hooks import attribute, once, wrap_method
from lowprec.compat.names import missing, private

DTENSOR_PACKAGE = "torch.distributed.tensor"  # never imported here: it is slow to load, and few need it

_SHARDS = "FSDP and DTensor"


def local_of(value: Any) -> Any:
    """Return this rank's part of a ``DTensor``, and anything else as it is."""
    if isinstance(value, getattr(sys.modules.get(DTENSOR_PACKAGE), "DTensor", ())):
        return attribute(value, "_local_tensor", _SHARDS)  # to_local() would give a view of it
    return value


def with_local(like: Any, local: Tensor) -> Tensor:
    """Return ``local``, distributed as ``like`` is. It has an entry for each element, or for each row."""
    if local_of(like) is like:
        return local
    spec = attribute(like, "_spec", _SHARDS)
    meta = spec.tensor_meta._replace(dtype=local.dtype)
    if local.dim() < like.dim():
        meta = meta._replace(shape=like.shape[:1], stride=(1,))
    return type(like)(local, spec.shallow_copy_with_tensor_meta(meta), requires_grad=False)


def origin_of(dtensor: Any) -> int:
    """Count the elements of all the shards that come before this rank's, in row-major order."""
    whole = dtensor.shape
    own, offsets = _locator()(whole, dtensor.device_mesh, dtensor.placements)
    return sum(math.prod(own[:i]) * offset * math.prod(whole[i + 1 :]) for i, offset in enumerate(offsets))


def watch_new_dtensors(dtensor: Any, on_new: Callable[[Any], None], local_key: Callable[[Any], str]) -> None:
    """Call ``on_new`` with each new ``DTensor``, and add ``local_key`` to its key among compiled graphs."""
    initialise = dtensor.__init__

    @disable_dynamo
    @functools.wraps(initialise)
    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        on_new(self)

    dtensor.__init__ = watched
    if own_key := getattr(dtensor, CACHE_KEY_METHOD, None):
        setattr(dtensor, CACHE_KEY_METHOD, lambda self: own_key(self) + local_key(local_of(self)))
    else:
        warn(str(missing(f"{DTENSOR_PACKAGE}.DTensor.{CACHE_KEY_METHOD}", "compiling steps on shards")))


def replicated_parameters(ddp: nn.Module) -> list[Tensor]:
    """Return the parameters that a ``DistributedDataParallel`` has not been told to ignore."""
    return attribute(ddp, "_module_parameters", "DistributedDataParallel")


def refuse_fsdp1(subclass: Any) -> None:
    """Have FSDP1 raise rather than flatten a parameter of our own ``subclass`` into its fp32 buffer.

    It first asks each parameter whether it is flattened already, so the wrapper can wait for that.
    """

    def wrapper(build: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(build)
        def checked(self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
            if any(isinstance(local_of(parameter), subclass) for parameter in params):
                raise RuntimeError(
                    "FullyShardedDataParallel (FSDP1) flattens parameters into one buffer, which a lowprec "
                    "table cannot share. Use torch.distributed.fsdp.fully_shard (FSDP2) for a converted "
                    "table and lowprec.torchrec.shard for a ZCH one, or list it in FSDP's ignored_modules."
                )
            build(self, params, *args, **kwargs)

        return checked

    def is_flattened(_: Tensor) -> bool:
        if "torch.distributed.fsdp" in sys.modules:
            handle = private("torch.distributed.fsdp._flat_param.FlatParamHandle", _SHARDS)
            bool(handle)  # it raises if the class has gone
            once(wrap_method, handle, "__init__", wrapper, _SHARDS)
        return False

    subclass._fsdp_flattened = property(is_flattened)


@functools.cache
def _locator() -> Any:
    return private(f"{DTENSOR_PACKAGE}._utils.compute_local_shape_and_global_offset", _SHARDS)
