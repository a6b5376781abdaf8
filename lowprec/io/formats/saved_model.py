"""What a checkpoint's folder holds, in any format, and the names of its keys."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast
from urllib.parse import quote

from torch import Tensor

from lowprec.io.saved_table import SavedTable

MODEL, TABLE, FUSED, POSITION = "model.", "table.", "fused_optimizer.state.", "position."
STOCK = "stock_optimizer.state."  # only for what is read from a user's `dcp.save`


@dataclass
class SavedModel:
    """Its large tensors are read only as their rows are asked for.

    Attributes:
        tensors: All but the ZCH tables' own, each whole, by key.
        tables: The shards of each ZCH table, by its prefix in the model.
        first_names: For each other name of a parameter, the one under which its state and options are.
        objects: What unpickles each of its other values.
    """

    tensors: dict[str, Tensor] = field(default_factory=dict)
    tables: dict[str, list[SavedTable]] = field(default_factory=dict)
    first_names: dict[str, str] = field(default_factory=dict)
    objects: dict[str, Callable[[], object]] = field(default_factory=dict)

    def unpickled(self, name: str) -> object:
        """Return one of ``objects``, or None if it is not there."""
        return self.objects[name]() if name in self.objects else None

    def named_objects(self, name: str) -> dict[str, object]:
        """Return one of ``objects`` that is a dict by name, or an empty one."""
        return cast(dict[str, object], self.unpickled(name) or {})

    def under(self, prefix: str) -> dict[str, Tensor]:
        """Return the tensors whose keys have ``prefix``, by the rest of their keys."""
        return {key[len(prefix) :]: value for key, value in self.tensors.items() if key.startswith(prefix)}


def parameter_key(name: str) -> str:
    """Return what the keys of a parameter's noise and optimizer state start with."""
    return f"parameter.{quote(name, safe='')}/"


def table_key(prefix: str, place: str) -> str:
    """Return what the keys of one shard of a ZCH table start with."""
    return f"{TABLE}{quote(prefix, safe='')}/{place}/"
