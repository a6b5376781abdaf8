"""Modules' extra state and sparse buffers, in a delta. A server reads them without running any pickle."""

import copy
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any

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
        if not (key.endswith(EXTRA_STATE) or isinstance(value, Tensor)):  # a state dict hook's note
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


@torch.no_grad()
def set_all(model: ModelParts, delta: Mapping[str, Tensor]) -> None:
    """Give each module its extra state from a delta. If one refuses, those before it take back their own."""
    keys = [key.removesuffix(SUFFIX) for key in delta if key.endswith(SUFFIX)]
    if not keys:
        return
    setters: dict[str, Callable[[Any], object]]
    setters = {key: value.copy_ for key, value in model.objects.items() if isinstance(value, Tensor)}
    setters |= {prefix + EXTRA_STATE: module.set_extra_state for prefix, module in walk(model.root)}
    states = {}
    for key in keys:
        if key not in model.objects or key not in setters:
            raise ValueError(f"the delta has {key!r}, for which this copy has no place")
        try:
            states[key] = _decoded(
                lazy.fetched(field(delta, key + SUFFIX, torch.uint8, None)).numpy().tobytes()
            )
        except (pickle.PickleError, RuntimeError) as error:
            raise ValueError(f"cannot read the delta's {key}: {error}") from None
    before = copy.deepcopy({key: model.objects[key] for key in keys})
    for number, key in enumerate(keys):
        try:
            setters[key](states[key])
        except Exception:
            for earlier in keys[:number]:
                setters[earlier](before[earlier])
            raise


def _decoded(data: bytes) -> object:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
