"""Loading a table through transformers' ``from_pretrained``, which never calls ``load_state_dict``.

It builds the model on the meta device. For each key of the state dict, it reads the module's attribute of
that name to check the shape, and then assigns to it. So a table on the meta device has such attributes, and
it loads once all have been assigned.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.integrations.optional import offloading_hooks
from lowprec.integrations.transformers import is_from_checkpoint
from lowprec.io import saved_index
from lowprec.io.saved_table import REQUIRED, SKETCH, SavedTable
from lowprec.io.snapshot import saved_start
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_form
from lowprec.tensor.saved_guard import unguarded
from lowprec.tensor.swap import keep_attributes

_KEYS = (
    *REQUIRED,
    "last_digest",
    "start",
    "eviction_policy",
    "eviction_scores",
    "eviction_times",
    SKETCH,
    "admission_in_use",
)


class LoadsPretrained(nn.Module):
    """The part of a table's module that transformers loads, and that accelerate offloads."""

    _assigned: dict[str, Tensor]  # only while it is being loaded

    def __init__(self) -> None:
        super().__init__()
        self._awaits_loader = torch.get_default_device().type == "meta"  # even if it names another

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _KEYS and isinstance(value, Tensor) and name in (expected := _placeholders(self)):
            given = vars(self).setdefault("_assigned", {})
            given[name] = value
            if given.keys() == expected.keys():
                _load(self, vars(self).pop("_assigned"))
            return
        for hook in offloading_hooks(name, value):
            hook.weights_map = _OffloadedRows(hook.weights_map)
        super().__setattr__(name, value)


class _OffloadedRows:
    """accelerate fetches a parameter from a state dict by its name, but a table's has another key."""

    def __init__(self, saved: Mapping[str, Tensor]) -> None:
        self.saved = saved

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self.saved[name]
        except KeyError:
            return unguarded(self.saved["vectors" if name == "weight" else name])


class _Key:
    """An attribute for one key. ``__getattr__`` would serve, but would slow down ``module.weight``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: nn.Module | None, _: object = None) -> Tensor:
        if module is None or self.name not in (expected := _placeholders(module)):
            raise AttributeError(self.name)
        return nn.Parameter(expected[self.name], requires_grad=False)


def _placeholders(module: nn.Module) -> dict[str, Tensor]:
    if "_held" not in vars(module) or not (module.weight.is_meta or module._awaits_loader):
        return {}
    index = saved_index.describe_meta(table_of(module).capacity, table_of(module).policies)
    header = {**index.header, **saved_start(table_of(module))}
    return SavedTable(header, {"vectors": saved_form(module.weight), **index.rows}).tensors()


def _load(module: nn.Module, given: dict[str, Tensor]) -> None:
    state = {name: value.detach() for name, value in given.items() if is_from_checkpoint(value)}
    if "ids" in state and "vectors" not in state:
        raise ValueError(
            "this checkpoint has a ZCH table's vectors under `weight`, as lowprec 0.2 saved them; pass "
            "from_pretrained a key_mapping such as {r'items\\.weight$': 'items.vectors'} for each such table"
        )
    if "vectors" in state and state["vectors"].dim() > 2:  # it has cast the bytes of packed rows to floats
        state["vectors"] = state["vectors"].to(torch.uint8)
    vars(module)["_awaits_loader"] = False
    if module.weight.is_meta:
        module.to_empty(device=given["vectors"].device, recurse=False)  # which starts an empty table
    if state:
        with torch.no_grad():
            module.load_state_dict(state, strict=False)
    # The loader's mark keeps it from being initialised again.
    keep_attributes(vars(given["vectors"]), table_of(module).store.weight)


for _name in _KEYS:
    setattr(LoadsPretrained, _name, _Key(_name))
