"""Copying a model, with a frozen table in the place of each of lowprec's."""

import copy
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.compat.distributed import local_of
from lowprec.compat.exporting import copy_forward_hooks, wrapped_by
from lowprec.compat.modules import children
from lowprec.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.serving import tables
from lowprec.serving.contents import Contents, is_zch, plain_copy, read_table
from lowprec.serving.modules import FrozenTable
from lowprec.serving.rows import Rows
from lowprec.tensor.dtypes import TABLE_DTYPES
from lowprec.tensor.modules import detach_hooks
from lowprec.tensor.subclass import SRTensor


def freeze(
    model: nn.Module, *, dtype: torch.dtype | None = None, checkpoint: str | os.PathLike[str] | None = None
) -> nn.Module:
    """Return a copy of ``model`` for serving, in which each of lowprec's tables is plain torch.

    The copy has the same ``forward``, and gives what ``model`` gives in eval mode. It can go through
    ``torch.export``, AOTInductor, ONNX and TorchScript, and what they make runs without lowprec.
    ``model`` is left as it was. docs/serving.md has the details.

    A frozen table has ``num_ids``, ``embedding_dim``, ``contains(ids)``, and ``export_rows()``, whose
    vectors are float32.

    Args:
        model: A model, a collection or a table. If it is sharded, every rank must call this, and each
            gets the whole of it.
        dtype: The tables' storage: ``torch.float32``, ``bfloat16``, ``float16``, ``int8`` or ``int4``,
            rounded to nearest. ``None`` keeps each table's own.
        checkpoint: A folder from :func:`lowprec.torchrec.save`, on any number of ranks. All values then
            come from there, so ``model`` may be on the meta device. One process does this alone.

    >>> table = ZCHEmbeddingBag(1000, 8, mode="sum")
    >>> _ = table(torch.tensor([[2**60, -1, 7]]))
    >>> frozen = freeze(table, dtype=torch.int8)
    >>> frozen.num_ids, frozen(torch.tensor([[7, 8]])).shape
    (3, torch.Size([1, 8]))
    """
    if not isinstance(model, nn.Module):
        hint = "; for a saved one, call freeze(model, checkpoint=folder)"
        raise TypeError(
            f"model must be an nn.Module, got {type(model).__name__}"
            + hint * isinstance(model, (str, os.PathLike))
        )
    if dtype is not None and dtype not in TABLE_DTYPES:
        raise ValueError(f"dtype must be None or one of {', '.join(map(str, TABLE_DTYPES))}; got {dtype!r}")
    if checkpoint is not None:
        freezer = importlib.import_module("lowprec.torchrec.freezing").FolderFreezer(dtype, checkpoint)
    elif sys.modules.get("torchrec") is not None:
        freezer = importlib.import_module("lowprec.torchrec.freezing").TorchrecFreezer(dtype)
    else:
        freezer = Freezer(dtype)
    with torch.inference_mode(False), torch.no_grad():
        return freezer.copy_of(model)


class Freezer:
    """One call of ``freeze``. A prefix is what a module's keys start with in a state dict."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._copies: dict[int, Any] = {}  # deepcopy's memo
        self._seen: set[int] = set()
        self._wrappers: list[tuple[nn.Module, nn.Module]] = []
        self._replaced: dict[int, nn.Module] = {}
        self._shared_rows: dict[Any, Rows] = {}

    def copy_of(self, model: nn.Module) -> nn.Module:
        """Return the frozen model."""
        while (inner := self.unwrapped(model)) is not None:
            model = inner
        self._visit("", model)
        if not any(isinstance(each, FrozenTable) for each in self._copies.values()):
            warn("freeze found no ZCH or converted table, so it only copied the model")
        for wrapper, inner in self._wrappers:
            self._copies[id(wrapper)] = copy.deepcopy(inner, self._copies)
        frozen = copy.deepcopy(model, self._copies)
        for (
            module
        ) in self._replaced.values():  # a hook may be a method of the model, which must not be the live one
            copy_forward_hooks(module, self._copies[id(module)], self._copies)
        for module in frozen.modules():
            detach_hooks(module)
        return frozen.requires_grad_(False).eval()

    def unwrapped(self, module: nn.Module) -> nn.Module | None:
        """Return what is inside ``module``, if that is a wrapper which serving has no use for."""
        return wrapped_by(module)

    def replacement(self, prefix: str, module: nn.Module) -> nn.Module | None:
        """Return what takes the place of ``module``, or None to copy it and look at its children."""
        name, kind = name_of(prefix), type(module).__name__
        if isinstance(module, FrozenTable) and self.dtype is not None:
            raise ValueError(f"{name} is frozen already; to change its dtype, freeze the live model again")
        if is_zch(module):
            base = ZCHEmbeddingBag if isinstance(module, ZCHEmbeddingBag) else ZCHEmbedding
            if getattr(module.forward, "__func__", None) is not base.forward:
                raise TypeError(
                    f"{name} is a {kind}, whose own forward would be lost by freezing it; "
                    f"make it a module that holds a {base.__name__}"
                )
        elif not isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or not isinstance(
            module.weight, SRTensor
        ):
            return None
        elif type(module) not in (nn.Embedding, nn.EmbeddingBag) or "forward" in vars(module):
            warn(
                f"{name} is a {kind}, which has code of its own, so freeze gives it a plain "
                f"{module.weight.dtype} weight. To keep it small, make it a module that holds a table."
            )
            return None
        return self.table(prefix, module, getattr(module, "mode", None))

    def table(self, prefix: str, table: Any, mode: str | None) -> FrozenTable:
        """Return ``table`` frozen. Tables that share a weight still do."""
        norm = getattr(table, "max_norm", None), getattr(table, "norm_type", None)
        key = id(table) if is_zch(table) else (id(table.weight), *norm)

        def build(contents: Contents) -> FrozenTable:
            index, rows = tables.frozen_index(table, contents), self._shared_rows.get(key)
            rows = rows or tables.frozen_rows(name_of(prefix), table, contents, index, self.dtype)
            return tables.frozen_table(table, index, rows, mode)

        if id(table) not in self._copies:
            self._copies[id(table)] = frozen = self.read(prefix, table, build)
            self._shared_rows[key], self._replaced[id(table)] = frozen.rows, table
        return self._copies[id(table)]

    def read(self, prefix: str, table: Any, build: Callable[[Contents], FrozenTable]) -> FrozenTable:
        """Return what ``build`` makes of the rows of ``table``."""
        return read_table(table, build)

    def values(self, key: str, tensor: Tensor) -> Tensor | None:
        """Return new values for a parameter or a buffer that is no table's, or None to copy it."""
        if isinstance(tensor, SRTensor):
            return plain_copy(tensor, tensor.dtype)
        if isinstance(local_of(tensor), SRTensor):
            raise TypeError(
                f"{key} is a DTensor; load the model's full state dict into one that is converted "
                "but not sharded, and freeze that"
            )
        return None

    def _visit(self, prefix: str, module: nn.Module) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        named = children(module)
        if (inner := self.unwrapped(module)) is not None:
            self._visit(prefix + "".join(f"{n}." for n, child in named.items() if child is inner), inner)
            self._wrappers.append((module, inner))
        elif (frozen := self.replacement(prefix, module)) is not None:
            self._replaced[id(module)] = module
            self._copies[id(module)] = frozen
        else:
            for name, tensor in (
                *module.named_parameters(recurse=False),
                *module.named_buffers(recurse=False),
            ):
                if id(tensor) not in self._copies and (new := self.values(prefix + name, tensor)) is not None:
                    self._copies[id(tensor)] = (
                        nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
                    )
            for name, child in named.items():
                self._visit(f"{prefix}{name}.", child)


def name_of(prefix: str) -> str:
    """Return what errors call the module at ``prefix``."""
    return prefix.rstrip(".") or "the model"
