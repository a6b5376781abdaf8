"""Pairing the parts of a model with those of a checkpoint, by name."""

from collections import defaultdict
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import Shard
from lowprec.io import optimizer_state
from lowprec.io.blocks import Blocks
from lowprec.io.fields import integers, vectors_field
from lowprec.io.formats.saved_model import FUSED, MODEL, STOCK, SavedModel
from lowprec.io.model_optimizers import ModelOptimizers
from lowprec.io.model_parts import ModelParts, SavedModule, walk
from lowprec.io.position import Position
from lowprec.io.saved_table import SavedTable
from lowprec.tables.memory.lazy import LazyRows
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_shape

_MOST_NAMED = 50


class Differences(NamedTuple):
    """How a model differs from a checkpoint. A tensor whose shape has changed is in both lists.

    Attributes:
        new: The tables, tensors and optimizer state that the checkpoint lacks, by name.
        dropped: Those that the model has no place for.
    """

    new: list[str]
    dropped: list[str]

    def __str__(self) -> str:
        def listed(names: list[str]) -> str:
            more = len(names) - _MOST_NAMED
            return ", ".join(names[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)

        parts = [f"the checkpoint lacks {listed(self.new)}"] * bool(self.new)
        parts += [f"the model has no place for the checkpoint's {listed(self.dropped)}"] * bool(self.dropped)
        return ", and ".join(parts) or "the checkpoint fits the model"


class Match:
    """What each part of a model takes from a checkpoint.

    Attributes:
        tables: The saved shards of each ZCH table, by prefix.
        tensors: This rank's blocks of each other tensor, and the saved tensor, by saved key.
        resized: The saved tensors that replace a frozen table's, whatever their shapes, by key.
        objects: The values that are no tensors, by key.
        fresh: The keys of the model's state dict that take nothing.
        saved_names: The name under which the checkpoint has a parameter's state, if it has several names.
        without_state: The parameters whose optimizer state is not loaded.
    """

    def __init__(self, saved: SavedModel, parts: ModelParts, optimizers: ModelOptimizers) -> None:
        self.saved, self.parts, self.optimizers = saved, parts, optimizers
        self.tables: dict[str, list[SavedTable]] = {}
        self.tensors: dict[str, tuple[Blocks, Tensor]] = {}
        self.resized: dict[str, Tensor] = {}
        self.fresh: set[str] = set()
        self.without_state: set[str] = set()
        self.saved_names: dict[str, str] = {}
        self.new: list[str] = []
        self._unused = saved.under(MODEL)
        self._beside: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in saved.under("parameter.").items():
            name, _, rest = key.partition("/")
            self._beside[unquote(name)][rest] = tensor
        self._adopt_stock_state()
        self._adopt_fbgemms_state()
        self._match_tables()
        self._match_resizable()
        self._match_tensors()
        objects = {k.removeprefix(MODEL): value for k, value in saved.named_objects("extra_state").items()}
        self.objects = {key: value for key, value in objects.items() if key in parts.objects}
        self.fresh |= parts.objects.keys() - objects.keys()
        self.new += [key for key in parts.objects if key not in objects]
        self._match_state()
        prefixes = parts.tables.keys() | parts.table_aliases.keys()
        self._dropped = [prefix[:-1] or "a ZCH table" for prefix in saved.tables if prefix not in prefixes]
        self._dropped += [*self._unused, *(key for key in objects if key not in parts.objects)]

    def differences(self, ranks: Ranks) -> Differences:
        """Return what all the ranks have found. Every rank calls this."""
        new, dropped = zip(*ranks.gather((self.new, self._dropped)), strict=True)
        return Differences(sorted(set().union(*new)), sorted(set(dropped[0]).intersection(*dropped)))

    def beside(self, name: str) -> dict[str, Tensor]:
        """Return the noise and optimizer state of a parameter that is no ZCH table."""
        return self._beside.get(self.saved_names.get(name, name), {})

    def trainer_of(self, name: str) -> Optimizer | None:
        """Return the optimizer that takes a parameter's saved state."""
        return None if name in self.without_state else self.optimizers.trainers.get(name)

    def _match_tables(self) -> None:
        for prefix, module in self.parts.tables.items():
            prefixes = self.parts.prefixes_of(prefix)
            if found := [each for each in prefixes if each in self.saved.tables]:
                self.tables[prefix] = self.saved.tables[found[0]]
                self._take_state_of(f"{found[0]}weight", module.weight)
            elif found := [f"{each}weight" for each in prefixes if f"{each}weight" in self._unused]:
                self._take_state_of(found[0], module.weight)
                self.tables[prefix] = [self._from_stock(found[0], module)]
            else:
                self.new.append(prefix[:-1] or "a ZCH table")
                self.without_state.add(self.optimizers.name_of(module.weight))
        for alias in self.parts.table_aliases:
            self._unused.pop(f"{alias}weight", None)

    def _take_state_of(self, key: str, weight: Tensor) -> None:
        """Note that ``weight`` has its values from the checkpoint's ``key``."""
        self.saved_names.setdefault(self.optimizers.name_of(weight), self.saved.first_names.get(key, key))

    def _from_stock(self, key: str, module: SavedModule) -> SavedTable:
        """Return a table whose ids are its rows as a ZCH table that holds all of those ids."""
        vectors = vectors_field({key: self._unused.pop(key)}, key, None)
        count, like = len(vectors), integers([])
        ids = LazyRows(count, like, lambda first, end: torch.arange(first, end, device="cpu"))
        rows = {"vectors": vectors, "ids": ids, "occupied": torch.ones(count, dtype=torch.bool, device="cpu")}
        header = {"seed": integers(table_of(module).policies.seed), "counters": integers([0] * 5)}
        for name, value in self.beside(self.optimizers.name_of(module.weight)).items():
            if name.startswith(optimizer_state.PREFIX) and "/" not in name:
                (rows if optimizer_state.is_by_row(name, value, saved_shape(vectors)) else header)[name] = (
                    value
                )
        return SavedTable(header | Position().saved(), rows)

    def _match_resizable(self) -> None:
        for prefix, module in walk(self.parts.root):
            if (own := getattr(module, "_resizable", None)) is None:
                continue
            if saved := self.saved.under(MODEL + prefix + own):
                cast(Any, module)._check_resizable(saved, prefix)
                self.resized |= {prefix + own + name: self._unused.pop(prefix + own + name) for name in saved}

    def _match_tensors(self) -> None:
        kinds = nn.Embedding, nn.EmbeddingBag, Shard
        tables = {f"{p}weight" for p, module in walk(self.parts.root) if isinstance(module, kinds)}
        weights = {id(weight) for weight in self.optimizers.weights.values()}
        optional = {
            p + key for p, each in walk(self.parts.root) for key in getattr(each, "_optional_state", ())
        }
        for key, value in self.parts.tensors.items():
            if key in self.resized:
                continue
            blocks, saved = Blocks.of(value), self._unused.get(key)
            if saved is not None and saved_shape(saved) == blocks.shape:
                self.tensors[MODEL + key] = blocks, self._unused.pop(key)
                if id(value) in weights:
                    self._take_state_of(key, value)
                continue
            if saved is not None and key in tables:  # a mistake must not cost a table its training
                raise ValueError(
                    f"the checkpoint's {key} has shape {saved_shape(saved)}, but the model's has "
                    f"{blocks.shape}; to start that table afresh, give it another name"
                )
            if key not in optional:
                self.new.append(key if saved is None else f"{key} of shape {blocks.shape}")
            self.fresh.add(key)
        for key in optional:
            self._unused.pop(key, None)
        self.fresh -= self.saved_names.keys()  # those have their values under another of their names
        self.without_state |= self.fresh

    def _match_state(self) -> None:
        prefixes = {self.optimizers.name_of(module.weight): p for p, module in self.parts.tables.items()}
        for name, optimizer in self.optimizers.trainers.items():
            if name not in self.without_state:
                saved = self.tables[prefixes[name]][0].header if name in prefixes else self.beside(name)
                if reason := optimizer_state.mismatch(saved, optimizer):
                    self.without_state.add(name)
                    self.new += [f"the optimizer state of {name} ({reason})"] * self.optimizers.is_given
        for key, value in self.optimizers.fused_state.items():
            blocks, state = Blocks.of(value), self.saved.tensors.get(key)
            if state is not None and state.shape == blocks.shape:
                self.tensors[key] = blocks, state
            elif self.optimizers.is_given and not key.startswith(tuple(f"{FUSED}{k}." for k in self.fresh)):
                self.new.append(f"FBGEMM's optimizer state {key.removeprefix(FUSED)}")

    def _adopt_stock_state(self) -> None:
        """``dcp.save`` has an optimizer's state by parameter but not its class, so go by the names in it."""
        states: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, value in self.saved.under(STOCK).items():
            name, _, part = key.rpartition(".")
            states[name][part] = value
        for name, optimizer in self.optimizers.trainers.items():
            key, own = optimizer_state.PREFIX + type(optimizer).__name__, states[name]
            expected = optimizer_state.SHARED_STATE.get(type(optimizer).__name__, ())
            if own and own.keys() - {"max_exp_avg_sq"} == set(expected) - {"max_exp_avg_sq"}:
                self._beside[name] = {f"{key}.{part}.tensor": value for part, value in own.items()}
                self._beside[name][key] = torch.tensor(False)

    def _adopt_fbgemms_state(self) -> None:
        """FBGEMM's row-wise Adagrad keeps the same sums as ours, so a table that has left it keeps those."""
        for name, optimizer in self.optimizers.trainers.items():
            stem = f"{FUSED}{name}.{f'.{name}'.split('.')[-2]}"  # the last part is the table's name
            sums, kind = self.saved.tensors.get(f"{stem}.momentum1"), type(optimizer).__name__
            is_adagrad = kind == "RowwiseAdagrad" and f"{stem}.momentum2" not in self.saved.tensors
            if is_adagrad and sums is not None and sums.dim() == 1:
                key = optimizer_state.PREFIX + kind
                own = {key: torch.tensor(True), f"{key}.sum.tensor": sums, f"{key}.step.number": integers(0)}
                self._beside[name] = own
