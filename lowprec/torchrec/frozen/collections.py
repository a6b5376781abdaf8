"""Frozen collections, which read all the tables of a bank at once."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, ClassVar, Final

import torch
import torch.fx
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from lowprec.integrations.exporting import copy_of_modules, has_forward_hooks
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
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_configs", "_grouped"]
    qconfig = NoQConfig()

    _runs: list[FeatureRun]

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], name: str, tables: Mapping[str, FrozenTable]
    ) -> None:
        super().__init__()
        self.add_module(name, nn.ModuleDict(tables))
        self._configs, self._name = [copy.copy(config) for config in configs], name
        for config in self._configs:
            config.init_fn = None  # it may not pickle
        self._outputs = get_embedding_names_by_table(self._configs)
        self._keys = [name for names in self._outputs for name in names]

    def regroup(self) -> None:
        """Work out which features are read together. ``_firsts`` has the place of a table of each run."""
        self._grouped, self._firsts = self._tables(), []
        runs: dict[tuple[Bank, object], FeatureRun] = {}
        for place, (config, table) in enumerate(zip(self._configs, self._grouped, strict=True)):
            self._firsts += [] if (table.bank, table.form) in runs else [place]
            run = runs.setdefault((table.bank, table.form), FeatureRun(table.form, [], [], []))
            run.features.extend(config.feature_names)
            run.numbers.extend([table.number] * len(config.feature_names))
            run.outputs.extend(self._outputs[place])
        self._runs = list(runs.values())

    @property
    def device(self) -> torch.device:
        """Where the vectors are."""
        return self._tables()[0].arrays()[1].device

    def __prepare_scriptable__(self) -> nn.Module:
        (twin := copy_of_modules(self)).regroup()
        return twin

    def _banks(self) -> list[list[Tensor]]:
        """Return the tensors of each run's bank."""
        if torch.jit.is_scripting():
            arrays = self._all_arrays()
            return [arrays[place] for place in self._firsts]
        else:  # TorchScript skips only an explicit branch
            return [self._grouped[place].arrays() for place in self._firsts]

    def _all_arrays(self) -> list[list[Tensor]]:
        raise NotImplementedError

    def _tables(self) -> list[Any]:
        return list(getattr(self, self._name).values())

    def _must_call_each(self) -> bool:
        """Return whether a table has a hook, or has been replaced."""
        pairs = zip(self._tables(), self._grouped, strict=True)
        return any(table is not known or has_forward_hooks(table) for table, known in pairs)

    def _one_by_one(
        self, features: KeyedJaggedTensor, is_weighted: bool
    ) -> Iterator[tuple[FrozenTable, Bags]]:
        """Yield each feature's table and input."""
        given = bags_of(features, is_weighted)
        for config, table in zip(self._configs, self._tables(), strict=True):
            yield from ((table, share(given, [feature])[0]) for feature in config.feature_names)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for bank in {table.bank for table in self._tables() if table.bank.tables[0][0]}:
            old_formats.upgrade_(state, f"{prefix}{self._name}.", bank)
        super()._load_from_state_dict(state, prefix, *rest)


class FrozenEmbeddingBagCollection(FrozenCollection):
    """A frozen ``EmbeddingBagCollection``, ZCH or converted."""

    _runs: list[FeatureRun]  # TorchScript reads only a class's own annotations
    _is_weighted: Final[bool]
    _columns: Tensor | None
    if TYPE_CHECKING:  # TorchScript would take the annotation for an attribute's
        embedding_bags: Any

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], tables: Mapping[str, FrozenTable], is_weighted: bool
    ) -> None:
        super().__init__(configs, "embedding_bags", tables)
        self._is_weighted = is_weighted
        self._widths = [config.embedding_dim for config in configs for _ in config.feature_names]

    def regroup(self) -> None:
        super().regroup()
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
            if self._must_call_each():
                return self._call_tables(checked(features))
        return pooled(
            features, self._banks(), self._runs, self._is_weighted, self._keys, self._widths, self._columns
        )

    def _call_tables(self, features: KeyedJaggedTensor) -> KeyedTensor:
        parts = []
        for table, own in self._one_by_one(features, self._is_weighted):
            vectors = table(input=own.ids, offsets=own.offsets, per_sample_weights=own.weights)
            parts.append(by_example(vectors, own, [0], features.inverse_indices_or_none()))
        return KeyedTensor(self._keys, self._widths, torch.cat(parts, 1))

    def _all_arrays(self) -> list[list[Tensor]]:
        return [table.arrays() for table in self.embedding_bags.values()]

    def embedding_bag_configs(self) -> list[BaseEmbeddingConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class FrozenEmbeddingCollection(FrozenCollection):
    """A frozen ``EmbeddingCollection``, ZCH or converted."""

    _runs: list[FeatureRun]
    _need_indices: Final[bool]
    if TYPE_CHECKING:
        embeddings: Any

    def __init__(
        self, configs: Sequence[BaseEmbeddingConfig], tables: Mapping[str, FrozenTable], need_indices: bool
    ) -> None:
        super().__init__(configs, "embeddings", tables)
        self._need_indices = need_indices

    def forward(self, features: KeyedJaggedTensor, insert: bool = True) -> dict[str, JaggedTensor]:
        """Return a float32 vector for each id of each feature. ``insert`` matters only in training."""
        if not torch.jit.is_scripting():  # noqa: SIM102
            if self._must_call_each():
                return self._call_tables(checked(features))
        found = sequences(features, self._banks(), self._runs, self._need_indices)
        return {key: found[key] for key in self._keys}

    def _call_tables(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        return {
            key: by_feature(features, table(input=own.ids), own, self._need_indices)[0]
            for key, (table, own) in zip(self._keys, self._one_by_one(features, False), strict=True)
        }

    def _all_arrays(self) -> list[list[Tensor]]:
        return [table.arrays() for table in self.embeddings.values()]

    def embedding_configs(self) -> list[BaseEmbeddingConfig]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._outputs

    def need_indices(self) -> bool:
        return self._need_indices
