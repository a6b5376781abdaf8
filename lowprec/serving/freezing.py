"""Copying a model, with a frozen table in the place of each of lowprec's."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.compat.distributed import local_of
from lowprec.compat.exporting import copy_forward_hooks, saved_names, wrapped_by
from lowprec.compat.modules import children
from lowprec.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.serving import tables
from lowprec.serving.contents import Checkpoint, Contents, is_zch, plain_copy, read_table
from lowprec.serving.modules import FrozenTable
from lowprec.serving.rows import Rows
from lowprec.tensor.modules import detach_hooks
from lowprec.tensor.subclass import SRTensor


class Freezer:
    """One call of ``freeze``. A prefix is what a module's keys start with in a state dict."""

    def __init__(self, model: nn.Module, dtype: torch.dtype | None = None) -> None:
        while (inner := self.unwrapped(model)) is not None:
            model = inner
        self.model, self.dtype = model, dtype
        self.checkpoint: Checkpoint | None = None  # where the values are, if they are not the model's
        self._copies: dict[int, Any] = {}  # deepcopy's memo
        self._seen: set[int] = set()
        self._wrappers: list[tuple[nn.Module, nn.Module]] = []
        self._replaced: dict[int, nn.Module] = {}
        self._shared_rows: dict[Any, Rows] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def frozen(self) -> nn.Module:
        """Return the frozen model."""
        self._visit("", model := self.model)
        if not any(isinstance(each, FrozenTable) for each in self._copies.values()):
            warn("freeze found no ZCH or converted table, so it only copied the model")
        for wrapper, inner in self._wrappers:
            self._copies[id(wrapper)] = copy.deepcopy(inner, self._copies)
        frozen = copy.deepcopy(model, self._copies)
        for (
            module
        ) in self._replaced.values():  # a hook may be a method of the model, which must not be the live one
            copy_forward_hooks(module, self._copies[id(module)], self._copies)
        for module, state in self.checkpoint.extra_state if self.checkpoint else ():
            if not isinstance(own := self._copies[id(module)], FrozenTable):
                own.set_extra_state(state)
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
        return build(self.checkpoint.contents(prefix, table)) if self.checkpoint else read_table(table, build)

    def values(self, key: str, tensor: Tensor, is_saved: bool) -> Tensor | None:
        """Return new values for a parameter or a buffer that is no table's, or None to copy it."""
        if self.checkpoint and is_saved:
            return self.checkpoint.values(key, tensor).to(
                "cpu" if tensor.is_meta else tensor.device, tensor.dtype
            )
        if self.checkpoint and tensor.is_meta:
            raise ValueError(f"{key} is a buffer that no checkpoint holds; build it off the meta device")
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
                if (
                    id(tensor) not in self._copies
                    and (new := self.values(prefix + name, tensor, name in saved_names(module))) is not None
                ):
                    self._copies[id(tensor)] = (
                        nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
                    )
            for name, child in named.items():
                self._visit(f"{prefix}{name}.", child)


def name_of(prefix: str) -> str:
    """Return what errors call the module at ``prefix``."""
    return prefix.rstrip(".") or "the model"
