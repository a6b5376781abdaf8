"""Opening a checkpoint folder for ``freeze``."""

import os
from typing import cast

import torch
from torch import Tensor, nn

from lowprec.distributed.ranks import Ranks
from lowprec.integrations.exporting import saved_names
from lowprec.integrations.module_hooks import EXTRA_STATE
from lowprec.io.formats import folder
from lowprec.io.formats.saved_model import MODEL
from lowprec.serving.live_rows import Checkpoint, TableRows, is_zch
from lowprec.serving.spread_rows import saved_contents, saved_rows_contents
from lowprec.tables.memory.lazy import fetched
from lowprec.tensor.packing import loaded, saved_packing, saved_shape


def open_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> Checkpoint:
    """Return what the folder at ``path`` holds for ``model``. Raise if it is another model's."""
    keys, tables, owners = set(), set(), {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{name}." if name else ""
        keys |= {prefix + own for own in saved_names(module)}
        tables |= {prefix} if is_zch(module) else set()
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            owners[MODEL + prefix + EXTRA_STATE] = module
    saved = folder.read(path, Ranks(), keys | {f"{prefix}vectors" for prefix in tables})
    tensors, extra_state = saved.under(MODEL), saved.named_objects("extra_state")
    sparse = [key for key in keys if MODEL + key in extra_state]
    tensors |= {key: cast(Tensor, extra_state.pop(MODEL + key)) for key in sparse}
    strays = [*tensors.keys() - keys, *(f"{prefix}vectors" for prefix in saved.tables.keys() - tables)]
    if strays := [*strays, *(key.removeprefix(MODEL) for key in extra_state.keys() - owners.keys())]:
        raise ValueError(f"the model has no place for the checkpoint's {min(strays)}; is it another model's?")
    if absent := owners.keys() - extra_state.keys():
        raise _lacks(min(absent).removeprefix(MODEL))

    def tensor_at(key: str, shape: tuple[int, ...]) -> Tensor:
        if key not in tensors:
            raise _lacks(key)
        if saved_shape(tensors[key]) != shape:
            raise ValueError(
                f"the checkpoint's {key} has shape {saved_shape(tensors[key])}, but the model's has {shape}"
            )
        return tensors[key]

    def contents(prefix: str, table: nn.Module) -> TableRows:
        weight = table.get_parameter("weight")
        rows, width = weight.shape
        if not is_zch(table):
            shape = getattr(getattr(table, "_layout", None), "rows", rows), width
            return saved_rows_contents(tensor_at(f"{prefix}weight", shape), weight)
        if prefix not in saved.tables:
            raise _lacks(f"ZCH table for {prefix[:-1] or 'the model'}")
        if (theirs := saved_shape(saved.tables[prefix][0].rows["vectors"])[1]) != width:
            raise ValueError(
                f"the checkpoint's {prefix}vectors have width {theirs}, but the model's have {width}"
            )
        return saved_contents(saved.tables[prefix], table)

    def values(key: str, like: Tensor) -> Tensor:
        found = fetched(tensor_at(key, tuple(like.shape)))
        return loaded(key, found, torch.float32) if saved_packing(found) else found

    return Checkpoint(contents, values, [(owners[key], state) for key, state in extra_state.items()])


def _lacks(name: str) -> ValueError:
    return ValueError(f"the checkpoint has no {name}; is it another model's?")
