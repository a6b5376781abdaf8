"""Loading a table through transformers' ``from_pretrained``, which never calls ``load_state_dict``.

For each key of the state dict, it reads the module's attribute of that name to check the shape, and then
assigns to it. Such attributes exist only for transformers. Once all have been assigned, the table loads.
"""

from typing import Any

import torch
from torch import Tensor, nn

from lowprec.compat.transformers import is_called_by_transformers, is_from_checkpoint
from lowprec.tables.zch_table import table_of
from lowprec.tensor.loaders import as_saved
from lowprec.tensor.swap import keep_attributes
from lowprec.zch import checkpoint


class LoadsPretrained(nn.Module):
    """The part of a table's module that transformers loads."""

    _assigned: dict[str, Tensor]  # only while it is being loaded

    def __setattr__(self, name: str, value: Any) -> None:
        is_key = name in checkpoint.KEYS and isinstance(value, Tensor) and not value.is_meta
        if is_key and is_called_by_transformers(directly=True) and name in (expected := _placeholders(self)):
            given = vars(self).setdefault("_assigned", {})
            given[name] = value
            if given.keys() == expected.keys():
                _load(self, vars(self).pop("_assigned"))
        else:
            super().__setattr__(name, value)


class _Key:
    """An attribute for one key. ``__getattr__`` would serve, but would slow down ``module.weight``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: Any, _: Any = None) -> Tensor:
        if module is None or not is_called_by_transformers() or self.name not in _placeholders(module):
            raise AttributeError(self.name)
        return nn.Parameter(_placeholders(module)[self.name], requires_grad=False)


def _placeholders(module: Any) -> dict[str, Tensor]:
    table = table_of(module)
    return {"weight": module.weight, **checkpoint.describe_meta(table.capacity, table.policies)}


def _load(module: Any, given: dict[str, Tensor]) -> None:
    state = {name: value.detach() for name, value in given.items() if is_from_checkpoint(value)}
    if module.weight.is_meta:
        module.to_empty(device=given["weight"].device, recurse=False)  # which starts an empty table
    if "weight" in state:
        state["weight"] = as_saved(state["weight"], module.weight)
    if state:
        with torch.no_grad():
            module.load_state_dict(state, strict=False)
        keep_attributes(vars(given["weight"]), module.weight)  # so that it is not initialised again


for _name in set(checkpoint.KEYS) - {"weight"}:
    setattr(LoadsPretrained, _name, _Key(_name))
