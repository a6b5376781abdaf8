"""The private parts of ``DTensor`` and ``DistributedDataParallel``."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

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


def watch_new_dtensors(dtensor: Any, on_new: Callable[[Tensor], None]) -> None:
    """Call ``on_new`` with each new ``DTensor``."""
    initialise = dtensor.__init__

    @disable_dynamo
    @functools.wraps(initialise)
    def watched(self: Any, *args: Any, **kwargs: Any) -> None:
        initialise(self, *args, **kwargs)
        on_new(self)

    dtensor.__init__ = watched


def replicated_parameters(ddp: nn.Module) -> list[Tensor]:
    """Return the parameters that a ``DistributedDataParallel`` has not been told to ignore."""
    return attribute(ddp, "_module_parameters", "DistributedDataParallel")


def before_fsdp1_flattens(subclass: type[Tensor], note: Callable[[Any], None]) -> None:
    """Call ``note`` with each parameter of our own ``subclass`` that FSDP1 is about to flatten.

    FSDP1 first asks whether it is flat already. So does its ``optim_state_dict``, so ``note`` must not raise.
    """

    def is_flat(parameter: Tensor) -> bool:
        note(parameter)
        return False

    setattr(subclass, "_is_flat_param", property(is_flat))  # noqa: B010


@functools.cache
def _locator() -> Any:
    return private(f"{DTENSOR_PACKAGE}._utils.compute_local_shape_and_global_offset", _SHARDS)
