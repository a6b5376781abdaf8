"""The id index's kernels for a device, and the hash that is the same on all of them."""

from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from lowprec.kernels.devices import backend_of

_FOLDERS = {"cpu": "cpu", "triton": "cuda", "reference": "reference"}


def idmap_for(device: torch.device) -> ModuleType:
    """Return the ``idmap`` module of a device's back end."""
    return import_module(f"lowprec.kernels.{_FOLDERS[backend_of(device)]}.idmap")


def hashed(ids: Tensor, key: int) -> Tensor:
    """Return 63 well-mixed bits for each of the contiguous int64 ``ids``."""
    return idmap_for(ids.device).hash_ids(ids, key).bitwise_and_(2**63 - 1)
