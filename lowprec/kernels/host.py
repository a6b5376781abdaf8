"""The kernels behind a ZCH table's index, which stays on the CPU wherever its rows are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowprec.kernels.cpu import bitmap, idmap, ranking

__all__ = ["bitmap", "idmap", "ranking"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    globals()[name] = import_module(f"lowprec.kernels.cpu.{name}")  # Numba takes a second to import
    return globals()[name]
