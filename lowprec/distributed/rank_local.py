"""Keeping ``torch.distributed.checkpoint`` from saving one rank's optimizer state as that of all ranks.

In a state dict, each shard's entry has a mark, which survives re-keying. A load takes it out again.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

from torch import Tensor
from torch.optim import Optimizer

from lowprec.distributed.shards import shards_among
from lowprec.integrations.module_hooks import has_state_dict_hook, runs_state_dict_hooks
from lowprec.integrations.optimizer_hooks import weights_of
from lowprec.tables.optimizer_state import is_per_row, resized
from lowprec.tables.store import zch_table_of

_MARK = "rank_local"


def watch_optimizer(optimizer: Optimizer) -> None:
    """Give an optimizer the hooks that mark its state dicts, if it trains shards."""
    is_new = runs_state_dict_hooks(optimizer) and not has_state_dict_hook(optimizer, _after_saving)
    if is_new and shards_among(weights_of(optimizer)):
        optimizer.register_state_dict_post_hook(_after_saving)
        optimizer.register_load_state_dict_pre_hook(_before_loading, prepend=True)


def after_load(optimizer: Optimizer) -> None:
    """Take the marks out of the state of an optimizer that was loaded before it had its hooks."""
    if runs_state_dict_hooks(optimizer):
        weights = {weight: weight for weight in weights_of(optimizer)}
        optimizer.state.update(unmarked(weights, {"state": optimizer.state})["state"])
        watch_optimizer(optimizer)


def marked(weights: Mapping[Any, Tensor], saved: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict with a mark in each shard's entry. ``weights`` has the weight of each key."""
    local, entries = {id(shard.weight) for shard in shards_among(weights.values())}, saved.get("state", {})
    for key, weight in weights.items():
        if id(weight) in local and entries.get(key):
            entries[key] = {**entries[key], _MARK: _RankLocal()}  # the entry itself is the live state
    return saved


def unmarked(weights: Mapping[Any, Tensor], saved: dict[str, Any]) -> dict[str, Any]:
    """Undo ``marked``, in a copy."""
    entries = saved.get("state", {})
    changed = {
        key: {name: _with_spare_rows(weight, value) for name, value in entries[key].items() if name != _MARK}
        for key, weight in weights.items()
        if isinstance(entries.get(key), Mapping) and _MARK in entries[key]
    }
    return {**saved, "state": {**entries, **changed}} if changed else saved


class _RankLocal:
    """``torch.distributed.checkpoint`` asks this how to save it. Any other way to save passes over it."""

    def __create_write_items__(self, *_: object) -> NoReturn:
        raise ValueError(
            "this optimizer trains sharded tables, so each rank's state is different, but "
            "torch.distributed.checkpoint would keep only one; use lowprec.save(path, model, optimizer)"
        )

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return OrderedDict, ()

    def __deepcopy__(self, memo: object) -> "_RankLocal":
        return self


def _after_saving(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return marked(_by_number(optimizer, saved), saved)


def _before_loading(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    return unmarked(_by_number(optimizer, saved), saved)


def _by_number(optimizer: Optimizer, saved: Mapping[str, Any]) -> dict[int, Tensor]:
    groups = zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False)
    return {n: w for packed, group in groups for n, w in zip(packed["params"], group["params"], strict=False)}


def _with_spare_rows(weight: Tensor, state: Any) -> Any:
    """Lengthen a piece of optimizer state from release 0.1, whose ZCH shards had no spare rows."""
    table = zch_table_of(weight)
    is_short = table and table.spare and is_per_row(state, (len(weight) - table.spare, weight.shape[1]))
    return resized(state, len(weight)) if is_short else state
