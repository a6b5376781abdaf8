"""Loading a table whose ids are its rows from a checkpoint of another precision, a piece at a time."""

from collections.abc import Callable, Container, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.saved_folder import SavedFolder
from lowprec.compat.torchrec_shards import ShardedTensor
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import pieces
from lowprec.tensor.packing import check_values, converted, saved_packing, saved_rows, saved_shape
from lowprec.torchrec.saved_rows import saved_run
from lowprec.torchrec.shards import outline_of

_Run = tuple[int, Tensor]  # the number of its first row, and the rows


def prepare_conversions(
    saved: SavedFolder, state: Mapping[str, Any], converted_keys: Container[str]
) -> dict[str, Callable[[], None]]:
    """Check the saved values that ``state`` will hold in another precision. Nothing changes yet.

    torch's loader casts between floats, so return what fills a tensor only where either form is packed.
    """
    fills: dict[str, Callable[[], None]] = {}
    for key, value in state.items():
        if key not in saved.forms or (runs := _own_runs(value)) is None:
            continue
        ours, theirs = outline_of(value), saved.forms[key]
        if saved_shape(ours) != saved_shape(theirs) or not (_has_reals(ours) and _has_reals(theirs)):
            continue
        dtype, is_recoded = (saved_packing(ours) or ours).dtype, saved_packing(ours) != saved_packing(theirs)
        if is_recoded or (key in converted_keys and dtype == torch.float16 != theirs.dtype):
            source = _saved_for(saved, key, runs) if theirs.dim() else saved.read(key)
            check_values(f"the checkpoint's {key.removeprefix('model.')}", *saved_rows(source), dtype)
        if is_recoded:
            fills[key] = partial(_fill, saved, key, runs, dtype)
    return fills


def _own_runs(value: Any) -> list[_Run] | None:
    """Return this rank's part of a state dict's tensor, unless that is anything but runs of whole rows."""
    if not isinstance(value, ShardedTensor):
        return [(0, value)] if type(value) is Tensor else None
    whole = value.metadata()
    if any(tuple(shard.shard_sizes[1:]) != tuple(whole.size[1:]) for shard in whole.shards_metadata):
        return None
    return [(shard.metadata.shard_offsets[0], shard.tensor.detach()) for shard in value.local_shards()]


def _has_reals(form: Tensor) -> bool:
    return form.is_floating_point() or saved_packing(form) is not None


def _saved_for(saved: SavedFolder, key: str, runs: list[_Run]) -> Tensor:
    parts = [saved_run(saved, key, first, first + len(rows)) for first, rows in runs]
    return lazy.joined(parts, saved.forms[key])


def _fill(saved: SavedFolder, key: str, runs: list[_Run], dtype: torch.dtype) -> None:
    for first, rows in runs:
        for place, piece in pieces(saved_run(saved, key, first, first + len(rows))):
            rows[place] = converted(*saved_rows(piece), dtype).view(rows[place].shape)
