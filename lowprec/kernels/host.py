"""Kernels that are not custom ops: the CPU's as attributes, and any other device's by a call."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch

from lowprec.kernels.devices import backend_of

if TYPE_CHECKING:
    from lowprec.kernels.cpu import bitmap, idmap, launch, ranking

__all__ = ["bitmap", "idmap", "launch", "ranking"]


def idmap_for(device: torch.device) -> ModuleType:
    """Return ``reference.idmap``, or its twin in Triton."""
    return import_module(f"lowprec.kernels.{'cuda' if backend_of(device) == 'triton' else 'reference'}.idmap")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    globals()[name] = import_module(f"lowprec.kernels.cpu.{name}")  # Numba takes a second to import
    return globals()[name]
