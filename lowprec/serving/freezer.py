"""Copying a model, with a frozen table in the place of each of lowprec's."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.integrations.dtensor import local_of
from lowprec.integrations.exporting import copy_forward_hooks, saved_names, wrapped_by
from lowprec.integrations.module_hooks import children
from lowprec.modules.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.modules.embedding_dict import EmbeddingDict
from lowprec.serving import building
from lowprec.serving.arrays import TablePart, joined
from lowprec.serving.bank import Bank
from lowprec.serving.frozen_dict import FrozenDict
from lowprec.serving.frozen_tables import BankReader, FrozenTable, Place, TiedLinear
from lowprec.serving.gate import Gate
from lowprec.serving.live_rows import Checkpoint, TableRows, is_zch, plain_copy, read_table
from lowprec.tensor.state_dict_hooks import detach_hooks
from lowprec.tensor.subclass import SRTensor

_T = TypeVar("_T")

ByTable: TypeAlias = _T | Mapping[str, _T] | None


class Freezer:
    """One call of ``freeze``. A prefix is what a module's keys start with in a state dict."""

    def __init__(
        self, model: nn.Module, dtype: ByTable[torch.dtype] = None, capacity: ByTable[int] = None
    ) -> None:
        while (inner := self.unwrapped(model)) is not None:
            model = inner
        self.model, self.dtype, self.capacity = model, dtype, capacity
        self.checkpoint: Checkpoint | None = None  # where the values are, if they are not the model's
        self._copies: dict[int, Any] = {}  # deepcopy's memo
        self._seen: set[int] = set()
        self._wrappers: list[tuple[nn.Module, nn.Module]] = []
        self._replaced: dict[int, nn.Module] = {}
        self._layers: list[tuple[str, nn.Linear]] = []  # they may be tied to tables that come later
        self._names: set[str] = set()
        self._paths: dict[int, list[str]] = defaultdict(list)  # a module may have several
        for path, module in model.named_modules(remove_duplicate=False):
            self._paths[id(module)].append(path)
        self._too_large: list[tuple[int, str, int]] = []  # each such table's ids, name and capacity
        self._by_weight: dict[Any, tuple[FrozenTable, torch.dtype | None]] = {}
        self._banks: dict[Any, tuple[Bank, list[TablePart]]] = {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def frozen(self) -> nn.Module:
        """Return the frozen model."""
        self._visit("", model := self.model)
        for prefix, layer in self._layers:
            self._tie(prefix, layer)
        self._check_names()
        self._check_capacities()
        self._fill_banks()
        if not any(isinstance(each, FrozenTable) for each in self._copies.values()):
            warn("freeze found no ZCH or converted table, so it only copied the model")
        for wrapper, inner in self._wrappers:
            self._copies[id(wrapper)] = copy.deepcopy(inner, self._copies)
        frozen = copy.deepcopy(model, self._copies)
        # A hook may be a method of the model, which must not be the live one.
        for module in self._replaced.values():
            copy_forward_hooks(module, self._copies[id(module)], self._copies)
        for module, state in self.checkpoint.extra_state if self.checkpoint else ():
            if not isinstance(own := self._copies[id(module)], FrozenTable):
                own.set_extra_state(state)
        self.connect(frozen)
        if not isinstance(frozen, FrozenTable):  # which takes all its tensors at once
            Gate.install(frozen)
        return frozen.requires_grad_(False).eval()

    def connect(self, frozen: nn.Module) -> None:
        """Finish the copy's modules, now that the banks are full."""
        adopted = set()
        for module in list(frozen.modules()):
            detach_hooks(module)
            if type(module) is EmbeddingDict:
                module.__class__ = FrozenDict
            if isinstance(module, BankReader):
                module.form = module.form._replace(signature=module.bank.facts[2])
                if module.bank not in adopted:
                    adopted.add(module.bank)
                    module.adopt_bank()

    def unwrapped(self, module: nn.Module) -> nn.Module | None:
        """Return what is inside ``module``, if that is a wrapper which serving has no use for."""
        return wrapped_by(module)

    def replacement(self, prefix: str, module: nn.Module, group: str) -> nn.Module | None:
        """Return what takes the place of ``module``, or None to copy it. ``group`` is as in ``table``."""
        name, kind = name_of(prefix), type(module).__name__
        if isinstance(module, FrozenTable) and (self.dtype, self.capacity) != (None, None):
            raise ValueError(f"{name} is frozen already; to change it, freeze the live model again")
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
        return self.table(prefix, module, getattr(module, "mode", None), group)

    def table(self, prefix: str, table: Any, mode: str | None, group: str) -> FrozenTable:
        """Return ``table`` frozen. Tables of one ``group`` may share a bank, and tied ones share rows."""
        key, dtype = _rows_key(table), self._choice(self.dtype, prefix, table)
        capacity = self._choice(self.capacity, prefix, table)
        first, first_dtype = self._by_weight.get(key, (None, dtype))
        if dtype != first_dtype:
            raise ValueError(f"{name_of(prefix)} shares its weight with another table; give both one dtype")
        if id(table) in self._copies:
            return self._copies[id(table)]

        def build(contents: TableRows) -> tuple[TablePart, torch.dtype]:
            own = dtype or contents.dtype
            part = building.frozen_part(name_of(prefix), table, contents, own, capacity)
            if part.hashed and capacity is not None and part.hashed.size > capacity:
                self._too_large.append((part.hashed.size, name_of(prefix), capacity))
            return part, own

        if first is None:
            place = self._place(
                group, prefix[len(group) : -1], table.weight.shape[1], *self.read(prefix, table, build)
            )
            if is_zch(table) and table.padding_idx is not None:
                place.bank.paddings.append((place.number, table.padding_idx))
        else:
            place = Place(first.bank, first.number)
        frozen = building.frozen_table(table, place, mode)
        self._by_weight.setdefault(key, (frozen, dtype))
        self._copies[id(table)], self._replaced[id(table)] = frozen, table
        return frozen

    def read(self, prefix: str, table: Any, build: Callable[[TableRows], _T]) -> _T:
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

    def _choice(self, option: ByTable[_T], prefix: str, table: nn.Module) -> _T | None:
        """Return an option for one table. A dict names it by any of its paths, or by the last part of one."""
        last_parts = {path: path.rpartition(".")[2] for path in (prefix[:-1], *self._paths[id(table)])}
        self._names |= {*last_parts, *last_parts.values()}
        if not isinstance(option, Mapping):
            return option
        choices = {option.get(path, option.get(name)) for path, name in last_parts.items()} - {None}
        if len(choices) > 1:
            raise ValueError(f"{sorted(last_parts)} are one table; give it one dtype and one capacity")
        return choices.pop() if choices else None

    def _check_capacities(self) -> None:
        """Name the largest table first, since its capacity would do for all."""
        problems = [
            f"{name} holds {count:,} ids but capacity is {capacity:,}; pass capacity >= {count:,}"
            for count, name, capacity in sorted(self._too_large, reverse=True)
        ]
        if problems:
            raise ValueError(". ".join(problems if isinstance(self.capacity, Mapping) else problems[:1]))

    def _check_names(self) -> None:
        for option, value in {"dtype": self.dtype, "capacity": self.capacity}.items():
            if isinstance(value, Mapping) and (unknown := value.keys() - self._names):
                raise ValueError(
                    f"{option} names {sorted(unknown)}, but the tables are {sorted(self._names)}"
                )

    def _place(self, group: str, name: str, width: int, part: TablePart, dtype: torch.dtype) -> Place:
        key = group, width, dtype, len(part.tensors), part.stored.device
        bank, parts = self._banks.setdefault(key, (Bank(width, building.CODE_BITS.get(dtype, 0)), []))
        parts.append(part)
        bank.tables.append((name, 0 if part.hashed else len(part.stored) - 1))
        return Place(bank, len(parts) - 1)

    def _fill_banks(self) -> None:
        for serial, (bank, parts) in enumerate(self._banks.values()):
            arrays = joined(parts, [*bank.facts, serial])
            for spare in arrays[2:4]:  # ONNX merges equal tensors, which could then not be replaced
                spare[-1] = serial
            bank.take(arrays)

    def _tie(self, prefix: str, layer: nn.Linear) -> None:
        table, _ = self._by_weight.get((id(layer.weight), None), (None, None))
        self._copy_tensors(prefix, layer, but=None if table is None else layer.weight)
        if table is not None:
            bias = copy.deepcopy(layer.bias, self._copies)
            self._copies[id(layer)], self._replaced[id(layer)] = (
                TiedLinear(table, len(layer.weight), bias),
                layer,
            )

    def _visit(self, prefix: str, module: nn.Module, group: str | None = None) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        named = children(module)
        if (inner := self.unwrapped(module)) is not None:
            self._visit(prefix + "".join(f"{n}." for n, child in named.items() if child is inner), inner)
            self._wrappers.append((module, inner))
        elif (frozen := self.replacement(prefix, module, prefix if group is None else group)) is not None:
            self._replaced[id(module)] = module
            self._copies[id(module)] = frozen
        elif type(module) is nn.Linear and "forward" not in vars(module) and not named:
            self._layers.append((prefix, module))
        else:
            self._copy_tensors(prefix, module)
            for name, child in sorted(named.items()):  # so that a bank does not depend on its tables' order
                self._visit(f"{prefix}{name}.", child, prefix if isinstance(module, EmbeddingDict) else None)

    def _copy_tensors(self, prefix: str, module: nn.Module, but: Tensor | None = None) -> None:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if id(tensor) in self._copies or tensor is but:
                continue
            if (new := self.values(prefix + name, tensor, name in saved_names(module))) is not None:
                self._copies[id(tensor)] = (
                    nn.Parameter(new, False) if isinstance(tensor, nn.Parameter) else new
                )


def _rows_key(table: Any) -> object:
    """Return what is equal for tables whose frozen rows are the same."""
    if is_zch(table):
        return id(table)
    return id(table.weight), (table.max_norm, table.norm_type) if getattr(table, "max_norm", None) else None


def name_of(prefix: str) -> str:
    """Return what errors call the module at ``prefix``."""
    return prefix.rstrip(".") or "the model"
