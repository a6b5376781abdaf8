"""What modules' ``get_extra_state`` returns, in a delta. A server reads it without running any pickle."""

import copy
import io
import pickle
from collections.abc import Mapping

import torch
from torch import Tensor

from lowprec.integrations.module_hooks import EXTRA_STATE
from lowprec.io.fields import field
from lowprec.io.model_parts import ModelParts, walk
from lowprec.tables.memory import lazy

SUFFIX = "/saved"


def encoded(parts: ModelParts) -> dict[str, bytes]:
    """Return each piece of extra state by its key in a delta, or raise if a server could not read one."""
    found = {}
    for key, value in parts.objects.items():
        if not key.endswith(EXTRA_STATE):  # a state dict hook's note, which no module could take
            continue
        try:
            torch.save(value, buffer := io.BytesIO())
            _decoded(buffer.getvalue())
        except (pickle.PickleError, AttributeError, TypeError) as error:
            raise TypeError(
                f"a delta cannot carry {key}; make it of tensors, numbers, strings, lists and dicts, or list "
                "its class in torch.serialization.add_safe_globals here and on the servers"
            ) from error
        found[key + SUFFIX] = buffer.getvalue()
    return found


def set_all(model: ModelParts, delta: Mapping[str, Tensor]) -> None:
    """Give each module its extra state from a delta. If one refuses, those before it take back their own."""
    keys = [key.removesuffix(SUFFIX) for key in delta if key.endswith(SUFFIX)]
    owners = {prefix + EXTRA_STATE: module for prefix, module in walk(model.root)} if keys else {}
    states = {}
    for key in keys:
        if key not in model.objects or key not in owners:
            raise ValueError(f"the delta has {key!r}, for which this copy has no set_extra_state")
        try:
            states[key] = _decoded(
                lazy.fetched(field(delta, key + SUFFIX, torch.uint8, None)).numpy().tobytes()
            )
        except (pickle.PickleError, RuntimeError) as error:
            raise ValueError(f"cannot read the delta's {key}: {error}") from None
    before = copy.deepcopy({key: model.objects[key] for key in keys})
    for number, key in enumerate(keys):
        try:
            owners[key].set_extra_state(states[key])
        except Exception:
            for earlier in keys[:number]:
                owners[earlier].set_extra_state(before[earlier])
            raise


def _decoded(data: bytes) -> object:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
