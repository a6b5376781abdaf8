"""Stand-ins for torchrec's two collections, in which every id has a row of its own."""

import os
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
)
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, pooling_type_to_str
from torchrec.optim.keyed import KeyedOptimizer

from lowprec.integrations.module_internals import has_global_hooks, registered_children
from lowprec.integrations.torchrec_collections import present_as_pooled, present_as_sequence
from lowprec.kernels.descriptors import Batch
from lowprec.modules.embedding import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.modules.grouping import is_plain_zch
from lowprec.tables.checks import check_not_exported
from lowprec.tables.lookups.bags import selected
from lowprec.tables.lookups.zch_group import ZCHGroups
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction
from lowprec.tables.zch_table import OnMiss, table_of
from lowprec.tensor.dtypes import Rounding
from lowprec.torchrec.collections.configs import PerTable, checked_configs, new_tables
from lowprec.torchrec.collections.features import Schema
from lowprec.torchrec.collections.grouped_lookup import features_of, look_up
from lowprec.torchrec.collections.in_backward import fused_optimizer_of
from lowprec.torchrec.collections.quantizers import NoQConfig


class _Collection(nn.Module):
    _schema: Schema
    _groups: ZCHGroups
    qconfig = NoQConfig()

    @property
    def device(self) -> torch.device:
        """Where the vectors are."""
        return next(self.parameters()).device

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        """The optimizers that ``apply_optimizer_in_backward`` has given to the tables."""
        return fused_optimizer_of(self)

    def reset_parameters(self) -> None:
        """Forget every id."""
        for table in tables_of(self).values():
            table.reset_parameters()

    @torch.compiler.disable
    def _look_up(self, features: KeyedJaggedTensor, insert: bool) -> Any:
        schema, tables = self._schema, registered_children(tables_of(self))
        modules = [tables[member.table] for member in schema.members]
        given = schema.read(features, table_of(modules[0]).check_real())
        if not has_global_hooks() and all(is_plain_zch(module) for module in modules):
            may_join = schema.is_pooled and given.inverse is None
            return schema.output(
                given,
                look_up(self._groups, modules, schema.members, given.simplest, may_join, insert).outputs,
            )
        return schema.output(given, self._call_tables(modules, given.batch, insert))

    def _call_tables(self, modules: list[Any], batch: Batch, insert: bool) -> list[Tensor]:
        """Call each table that has a hook or code of its own, and look the others up together."""
        members, vectors = self._schema.members, {}
        grouped = [n for n, module in enumerate(modules) if is_plain_zch(module) and not has_global_hooks()]
        if features := features_of(members, grouped):
            some = [modules[n] for n in grouped], tuple(members[n] for n in grouped)
            outputs, _ = look_up(self._groups, *some, selected(batch, features), False, insert)
            vectors = dict(zip(features, outputs, strict=True))
        for number in sorted(set(range(len(members))).difference(grouped)):
            own = selected(batch, features := features_of(members, [number]))
            arguments: dict[str, Any] = {"input": own.ids} | ({} if insert else {"insert": False})
            if feature := members[number].ttl_feature:
                arguments["feature"] = feature
            if self._schema.is_pooled:
                arguments |= {"offsets": own.offsets, "per_sample_weights": own.weights}
            sizes = [end - start for start, end in pairwise(own.bag_starts)]
            vectors.update(zip(features, modules[number](**arguments).float().split(sizes), strict=True))
        return [vectors[feature] for feature in sorted(vectors)]


class ZCHEmbeddingBagCollection(_Collection, EmbeddingBagCollection):
    """torchrec's ``EmbeddingBagCollection`` for any int64 ids, with no collisions.

    ``embedding_bags[name]`` is each table's :class:`~lowprec.ZCHEmbeddingBag`. All the features of
    a table are looked up at once, and count as one step of its eviction policy.

    Args:
        tables: torchrec's configs. ``num_embeddings`` is the capacity, and ``data_type`` the storage:
            ``BF16``, ``FP16``, ``INT8``, ``INT4``, or ``FP32`` (torchrec's default) for a plain table.
        is_weighted: Whether the input has a weight for each id.
        device: Where the vectors are. ``shard`` takes ``"meta"``.
        seed: With a table's name, it keys that table's starting values and noise. ``None`` draws
            one from torch's generator.

    The other arguments are those of :class:`~lowprec.ZCHEmbedding`. Each is one value for all the
    tables, or a dict by table name. ``forward`` takes ``insert`` as that table's does.

    >>> from torchrec import DataType
    >>> config = EmbeddingBagConfig(1000, 8, "films", DataType.BF16, feature_names=["seen", "bought"])
    >>> tables = ZCHEmbeddingBagCollection([config])
    >>> ids, lengths = torch.tensor([2**60, -1, 2**60]), torch.tensor([1, 1, 0, 1])
    >>> tables(KeyedJaggedTensor(["bought", "seen"], ids, lengths=lengths))["seen"].shape
    torch.Size([2, 8])
    >>> tables.embedding_bags["films"].num_ids
    2
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        padding_idx: PerTable[int | None] = None,
        eviction: PerTable[Eviction | None] = None,
        admission: PerTable[Admission | None] = None,
        on_miss: PerTable[OnMiss] = "zeros",
        sparse: PerTable[bool] = False,
        state_dtype: PerTable[torch.dtype] = torch.float32,
        rounding: PerTable[Rounding] = "stochastic",
        seed: int | None = None,
        storage: PerTable[str | os.PathLike[str] | None] = None,
    ) -> None:
        nn.Module.__init__(self)  # torchrec's own would allocate its tables
        configs = checked_configs(tables, EmbeddingBagConfig)

        def build(config: BaseEmbeddingConfig, **arguments: Any) -> nn.Module:
            shape, mode = (config.num_embeddings, config.embedding_dim), pooling_type_to_str(config.pooling)
            return ZCHEmbeddingBag(*shape, mode=mode, include_last_offset=True, device=device, **arguments)

        options = _options(padding_idx, eviction, admission, on_miss, sparse, state_dtype, rounding, storage)
        self.embedding_bags = new_tables(configs, build, seed, options)
        self._schema = Schema(configs, self.embedding_bags, is_pooled=True, is_weighted=is_weighted)
        self._groups = ZCHGroups()
        present_as_pooled(self, configs, is_weighted)

    def forward(self, features: KeyedJaggedTensor, *, insert: bool = True) -> KeyedTensor:
        """Return each feature's pooled vectors, in float32. A missed id is left out of its bag."""
        check_not_exported()
        return self._look_up(features, insert)


class ZCHEmbeddingCollection(_Collection, EmbeddingCollection):
    """torchrec's ``EmbeddingCollection`` for any int64 ids, with no collisions.

    It takes the arguments of :class:`ZCHEmbeddingBagCollection`. ``embeddings[name]`` is each
    table's :class:`~lowprec.ZCHEmbedding`.

    Args:
        need_indices: Whether each output holds its ids, as ``weights()``.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        padding_idx: PerTable[int | None] = None,
        eviction: PerTable[Eviction | None] = None,
        admission: PerTable[Admission | None] = None,
        on_miss: PerTable[OnMiss] = "zeros",
        sparse: PerTable[bool] = False,
        state_dtype: PerTable[torch.dtype] = torch.float32,
        rounding: PerTable[Rounding] = "stochastic",
        seed: int | None = None,
        storage: PerTable[str | os.PathLike[str] | None] = None,
    ) -> None:
        nn.Module.__init__(self)  # torchrec's own would allocate its tables
        configs = checked_configs(tables, EmbeddingConfig)
        widths = {config.name: config.embedding_dim for config in configs}
        if len(set(widths.values())) > 1:
            raise ValueError(
                f"the tables of an EmbeddingCollection must have one embedding_dim, got {widths}"
            )

        def build(config: BaseEmbeddingConfig, **arguments: Any) -> nn.Module:
            return ZCHEmbedding(config.num_embeddings, config.embedding_dim, device=device, **arguments)

        options = _options(padding_idx, eviction, admission, on_miss, sparse, state_dtype, rounding, storage)
        self.embeddings = new_tables(configs, build, seed, options)
        self._schema = Schema(configs, self.embeddings, is_pooled=False, need_indices=need_indices)
        self._groups = ZCHGroups()
        present_as_sequence(self, configs, need_indices)

    def forward(self, features: KeyedJaggedTensor, *, insert: bool = True) -> dict[str, JaggedTensor]:
        """Return a float32 vector for each id of each feature. A missed id keeps its place, with zeros."""
        check_not_exported()
        return self._look_up(features, insert)


def tables_of(collection: Any) -> Any:
    """Return the tables, by name, of a collection of either kind: ours, torchrec's, or a sharded one."""
    return collection.embedding_bags if hasattr(collection, "embedding_bags") else collection.embeddings


def schema_of(collection: EmbeddingBagCollection | EmbeddingCollection) -> Schema:
    """Return the schema of a collection, ours or torchrec's."""
    tables = tables_of(collection)
    if isinstance(collection, EmbeddingBagCollection):
        configs = collection.embedding_bag_configs()
        return Schema(configs, tables, is_pooled=True, is_weighted=collection.is_weighted())
    configs = collection.embedding_configs()
    return Schema(configs, tables, is_pooled=False, need_indices=collection.need_indices())


def _options(*values: Any) -> dict[str, Any]:
    names = (
        "padding_idx",
        "eviction",
        "admission",
        "on_miss",
        "sparse",
        "state_dtype",
        "rounding",
        "storage",
    )
    return dict(zip(names, values, strict=True))
