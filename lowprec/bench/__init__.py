"""The testbed: a fair comparison of collision methods and precisions. See docs/testbed.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowprec.bench.data import DataError, Events, read, synthetic
    from lowprec.bench.methods import RowTable, Table, TableSpec, Unavailable, ZCHTable
    from lowprec.bench.models import Batch, Shape
    from lowprec.bench.settings import Settings
    from lowprec.bench.sweep import compare

__all__ = [
    "Batch",
    "DataError",
    "Events",
    "RowTable",
    "Settings",
    "Shape",
    "Table",
    "TableSpec",
    "Unavailable",
    "ZCHTable",
    "compare",
    "read",
    "synthetic",
]


def __getattr__(name: str) -> Any:
    # Modules load on demand, so that the command can check its options first.
    for module in ("settings", "data", "models", "methods", "sweep") if name in __all__ else ():
        if hasattr(loaded := importlib.import_module(f"{__name__}.{module}"), name):
            return getattr(loaded, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
