"""What ``freeze`` does with torchrec's collections, with sharded models, and with their checkpoints."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardedModule
from torchrec.modules.embedding_configs import pooling_type_to_str

from lowprec.compat.exporting import saved_names
from lowprec.compat.modules import EXTRA_STATE
from lowprec.distributed.ranks import Ranks
from lowprec.serving.contents import Contents, is_zch
from lowprec.serving.freezing import Freezer, name_of
from lowprec.serving.modules import FrozenTable
from lowprec.tensor.packing import loaded, saved_packing, saved_shape
from lowprec.torchrec import guards, saved_extra_state
from lowprec.torchrec.checkpoint import FORMAT_VERSION
from lowprec.torchrec.folder import check as check_folder
from lowprec.torchrec.frozen import FrozenEmbeddingBagCollection, FrozenEmbeddingCollection
from lowprec.torchrec.managed_collision import ZCHManagedCollisionModule
from lowprec.torchrec.modules import schema_of, tables_of
from lowprec.torchrec.sharded import ShardedCollection, ShardedTable
from lowprec.torchrec.shards import Shard
from lowprec.torchrec.spread_contents import folder_contents, sharded_contents
from lowprec.torchrec.stock_sharders import is_ours
from lowprec.zch import files


class TorchrecFreezer(Freezer):
    """Also freezes collections, and gathers sharded tables from all ranks."""

    def unwrapped(self, module: nn.Module) -> nn.Module | None:
        return module.module if isinstance(module, DistributedModelParallel) else super().unwrapped(module)

    def replacement(self, prefix: str, module: nn.Module) -> nn.Module | None:
        name, kind = name_of(prefix), type(module).__name__
        if isinstance(module, ShardedTable):
            return self.table(prefix, module, module.mode)
        if isinstance(module, ShardedCollection):
            return self._collection(prefix, module, module._schema)
        if isinstance(module, (ShardedModule, Shard)):
            raise TypeError(
                f"{name} is a {kind}, which freeze cannot gather; save the model with lowprec.torchrec.save, "
                "and call freeze(unsharded_model, checkpoint=folder)"
            )
        if isinstance(module, ZCHManagedCollisionModule):
            raise TypeError(f"{name} is a {kind}, which cannot be frozen; use a ZCH collection")
        if not isinstance(module, (EmbeddingBagCollection, EmbeddingCollection)) or not is_ours(module):
            return super().replacement(prefix, module)
        tables = tables_of(module).values()
        if any(map(is_zch, tables)):
            guards.check_not_subclassed(prefix.rstrip("."), module)
        elif type(module) not in guards.COLLECTIONS or not all(map(_is_ordinary, tables)):
            return None  # its own code must run, and will call the frozen tables
        return self._collection(prefix, module, schema_of(module))

    def read(self, prefix: str, table: Any, build: Callable[[Contents], FrozenTable]) -> FrozenTable:
        if isinstance(table, Shard):
            return build(sharded_contents(table))
        return super().read(prefix, table, build)

    def _collection(self, prefix: str, collection: nn.Module, schema: Any) -> nn.Module:
        prefix += "embedding_bags." if schema.is_pooled else "embeddings."
        live, frozen = tables_of(collection), {}
        for config in schema.configs:
            table, mode = live[config.name], pooling_type_to_str(config.pooling) if schema.is_pooled else None
            mode = table.mode if isinstance(table, nn.EmbeddingBag) else mode
            frozen[config.name] = self.table(f"{prefix}{config.name}.", table, mode)
        if schema.is_pooled:
            return FrozenEmbeddingBagCollection(schema.configs, frozen, schema.is_weighted)
        return FrozenEmbeddingCollection(schema.configs, frozen, schema.need_indices)


class FolderFreezer(TorchrecFreezer):
    """Takes the structure from the model, and every value from a checkpoint folder."""

    def __init__(self, dtype: torch.dtype | None, path: str | os.PathLike[str]) -> None:
        super().__init__(dtype)
        self._folder = folder = check_folder(Path(path), Ranks())
        # A folder from `dcp.save(model.state_dict())` holds the model alone.
        is_ours = "format_version" in folder.forms and "options" in folder.keys
        if is_ours:
            files.check_version(
                {"format_version": folder.read("format_version")}, "format_version", FORMAT_VERSION
            )
        self._root = "model." * is_ours
        self._state_keys: set[str] = set()

    def copy_of(self, model: nn.Module) -> nn.Module:
        while (inner := self.unwrapped(model)) is not None:
            model = inner
        known, tables, owners = set(), [], {}
        for path, module in model.named_modules(remove_duplicate=False):
            prefix = f"{self._root}{path}." if path else self._root
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                owners[prefix + EXTRA_STATE] = module
            if is_zch(module):
                tables.append(prefix)
                continue
            known |= {prefix + name for name in saved_names(module)}
        for key in sorted(self._folder.keys - known):
            if key.startswith(self._root) and not key.startswith(tuple(tables)):
                raise ValueError(
                    f"the model has no place for the checkpoint's {key.removeprefix(self._root)}"
                )
        self._state_keys, extra_state = known, {}
        if self._root and saved_extra_state.KEY in self._folder.keys:
            extra_state = saved_extra_state.read(self._folder, owners, Ranks())
        elif owners:
            key = min(owners).removeprefix(self._root)
            raise ValueError(f"the checkpoint has no {key}; is it another model's?")
        frozen = super().copy_of(model)
        for key, value in extra_state.items():
            if not isinstance(copy := self._copies[id(owners[key])], FrozenTable):
                copy.set_extra_state(value)
        return frozen

    def read(self, prefix: str, table: Any, build: Callable[[Contents], FrozenTable]) -> FrozenTable:
        return build(folder_contents(self._folder, self._root, prefix, table))

    def values(self, key: str, tensor: Tensor) -> Tensor | None:
        if self._root + key not in self._state_keys:
            if tensor.is_meta:
                raise ValueError(f"{key} is a buffer that no checkpoint holds; build it off the meta device")
            return None
        if (form := self._folder.forms.get(self._root + key)) is None:
            raise ValueError(f"the checkpoint has no {key}; is it another model's?")
        if saved_shape(form) != tensor.shape:
            raise ValueError(
                f"the checkpoint's {key} has shape {saved_shape(form)}, "
                f"but the model's has {tuple(tensor.shape)}"
            )
        saved = self._folder.read(self._root + key)
        values = loaded(key, saved, torch.float32) if saved_packing(saved) else saved
        return values.to("cpu" if tensor.is_meta else tensor.device, tensor.dtype)


def _is_ordinary(table: nn.Module) -> bool:
    return type(table) in (nn.Embedding, nn.EmbeddingBag) and guards.runs_only_stock_code(table)
