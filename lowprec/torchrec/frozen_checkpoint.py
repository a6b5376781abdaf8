"""Opening a checkpoint folder for ``freeze``."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from lowprec.compat.exporting import saved_names
from lowprec.compat.modules import EXTRA_STATE
from lowprec.distributed.ranks import Ranks
from lowprec.serving.contents import Checkpoint, Contents, is_zch
from lowprec.tensor.packing import loaded, saved_packing, saved_shape
from lowprec.torchrec import saved_extra_state
from lowprec.torchrec.checkpoint import FORMAT_VERSION
from lowprec.torchrec.folder import check as check_folder
from lowprec.torchrec.spread_contents import folder_contents
from lowprec.zch import files


def open_checkpoint(path: str | os.PathLike[str], model: nn.Module) -> Checkpoint:
    """Return what the folder at ``path`` holds for ``model``. Raise if it is another model's."""
    folder = check_folder(Path(path), Ranks())
    # A folder from `dcp.save(model.state_dict())` holds the model alone.
    root = "model." if "format_version" in folder.forms and "options" in folder.keys else ""
    if root:
        version = {"format_version": folder.read("format_version")}
        files.check_version(version, "format_version", FORMAT_VERSION)
    known, tables, owners = set(), [], {}
    for name, module in model.named_modules(remove_duplicate=False):
        prefix = f"{root}{name}." if name else root
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            owners[prefix + EXTRA_STATE] = module
        if is_zch(module):
            tables.append(prefix)
        else:
            known |= {prefix + own for own in saved_names(module)}
    for key in sorted(folder.keys - known):
        if key.startswith(root) and not key.startswith(tuple(tables)):
            raise ValueError(f"the model has no place for the checkpoint's {key.removeprefix(root)}")
    extra_state = {}
    if root and saved_extra_state.KEY in folder.keys:
        extra_state = saved_extra_state.read(folder, owners, Ranks())
    elif owners:
        raise ValueError(f"the checkpoint has no {min(owners).removeprefix(root)}; is it another model's?")

    def contents(prefix: str, table: nn.Module) -> Contents:
        return folder_contents(folder, root, prefix, table)

    def values(key: str, like: Tensor) -> Tensor:
        if (form := folder.forms.get(root + key)) is None:
            raise ValueError(f"the checkpoint has no {key}; is it another model's?")
        if saved_shape(form) != like.shape:
            raise ValueError(
                f"the checkpoint's {key} has shape {saved_shape(form)}, "
                f"but the model's has {tuple(like.shape)}"
            )
        saved = folder.read(root + key)
        return loaded(key, saved, torch.float32) if saved_packing(saved) else saved

    return Checkpoint(contents, values, [(owners[key], state) for key, state in extra_state.items()])
