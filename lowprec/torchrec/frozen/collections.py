"""Frozen collections, which read all the tables of a bank at once."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, ClassVar, Final

import torch
import torch.fx
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lowprec.integrations.exporting import has_forward_hooks
from lowprec.serving import old_formats
from lowprec.serving.bank import Bank
from lowprec.serving.frozen_tables import FrozenTable
from lowprec.torchrec.collections.quantizers import NoQConfig
from lowprec.torchrec.frozen.lookups import (
    Bags,
    FeatureRun,
    bags_of,
    by_example,
    by_feature,
    checked,
    pooled,
    sequences,
    share,
)

for _leaf in ("pooled", "sequences"):
    torch.fx.wrap(_leaf)


class FrozenCollection(nn.Module):
    """What both kinds have. Their accessors are those of torchrec's collections."""

    __jit_unused_properties__: ClassVar[list[str]] = ["device"]
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_configs", "_tables", "_banks"]
    qconfig = NoQConfig()

    _runs: list[FeatureRun]
    _scripted: list[list[Tensor]]

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], name: str, tables: Mapping[str, FrozenTable]
    ) -> None:
        super().__init__()
        self.add_module(name, nn.ModuleDict(tables))
        self._configs, self._name, self._tables = (
            [copy.copy(config) for config in configs],
            name,
            dict(tables),
        )
        self._outputs = get_embedding_names_by_table(self._configs)
        self._keys = [name for names in self._outputs for name in names]
        runs: dict[tuple[Bank, object], FeatureRun] = {}
        for config, outputs, table in zip(self._configs, self._outputs, tables.values(), strict=True):
            config.init_fn = None  # it may not pickle
            run = runs.setdefault((table.bank, table.form), FeatureRun(table.form, [], [], []))
            run.features.extend(config.feature_names)
            run.numbers.extend([table.number] * len(outputs))
            run.outputs.extend(outputs)
        self._runs, self._banks = list(runs.values()), [bank for bank, _ in runs]
        self._scripted = [bank.scripted for bank in self._banks]

    @property
    def device(self) -> torch.device:
        """Where the vectors are."""
        return self._banks[0].arrays()[1].device

    def _arrays(self) -> list[list[Tensor]]:
        """Return the tensors of each run's bank."""
        if torch.jit.is_scripting():
            return self._scripted
        else:  # TorchScript skips only an explicit branch
            return [bank.arrays() for bank in self._banks]

    def _has_hooks(self) -> bool:
        return any(has_forward_hooks(table) for table in self._tables.values())

    def _one_by_one(
        self, features: KeyedJaggedTensor, is_weighted: bool
    ) -> Iterator[tuple[FrozenTable, Bags]]:
        """Yield each feature's table and input, for tables whose hooks must run."""
        given = bags_of(features, is_weighted)
        for config, table in zip(self._configs, self._tables.values(), strict=True):
            yield from ((table, share(given, [feature])[0]) for feature in config.feature_names)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for bank in [table.bank for table in self._tables.values() if table.owns]:
            names = {
                table.number: name for name, table in reversed(self._tables.items()) if table.bank is bank
            }
            old_formats.upgrade_(state, [f"{prefix}{self._name}.{names[n]}." for n in sorted(names)], bank)
        super()._load_from_state_dict(state, prefix, *rest)


class FrozenEmbeddingBagCollection(FrozenCollection):
    """A frozen ``EmbeddingBagCollection``, ZCH or converted."""

    _runs: list[FeatureRun]  # TorchScript reads only a class's own annotations
    _is_weighted: Final[bool]
    _columns: Tensor | None

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], tables: Mapping[str, FrozenTable], is_weighted: bool
    ) -> None:
        super().__init__(configs, "embedding_bags", tables)
        self._is_weighted = is_weighted
        self._widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        widths = {name: run.form.width for run in self._runs for name in run.outputs}
        starts, columns = dict(zip(widths, accumulate(widths.values(), initial=0), strict=False)), None
        if list(widths) != self._keys:
            columns = torch.tensor(
                [starts[key] + n for key in self._keys for n in range(widths[key])], device="cpu"
            )
        self.register_buffer("_columns", columns, persistent=False)

    def forward(self, features: KeyedJaggedTensor, insert: bool = True) -> KeyedTensor:
        """Return each feature's pooled vectors, in float32. ``insert`` matters only in training."""
        if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
            if self._has_hooks():
                return self._call_tables(checked(features))
        return pooled(
            features, self._arrays(), self._runs, self._is_weighted, self._keys, self._widths, self._columns
        )

    def _call_tables(self, features: KeyedJaggedTensor) -> KeyedTensor:
        parts = []
        for table, own in self._one_by_one(features, self._is_weighted):
            vectors = table(input=own.ids, offsets=own.offsets, per_sample_weights=own.weights)
            parts.append(by_example(vectors, own, [0], features.inverse_indices_or_none()))
        return KeyedTensor(self._keys, self._widths, torch.cat(parts, 1))

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class FrozenEmbeddingCollection(FrozenCollection):
    """A frozen ``EmbeddingCollection``, ZCH or converted."""

    _runs: list[FeatureRun]
    _need_indices: Final[bool]

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], tables: Mapping[str, FrozenTable], need_indices: bool
    ) -> None:
        super().__init__(configs, "embeddings", tables)
        self._need_indices = need_indices

    def forward(self, features: KeyedJaggedTensor, insert: bool = True) -> dict[str, JaggedTensor]:
        """Return a float32 vector for each id of each feature. ``insert`` matters only in training."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self._has_hooks():
                return self._call_tables(checked(features))
        return sequences(features, self._arrays(), self._runs, self._need_indices, self._keys)

    def _call_tables(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return {
            key: by_feature(features, table(input=own.ids), own, self._need_indices)[0]
            for key, (table, own) in zip(self._keys, self._one_by_one(features, False), strict=True)
        }

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._outputs

    def need_indices(self) -> bool:
        return self._need_indices
