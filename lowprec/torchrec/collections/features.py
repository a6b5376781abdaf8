"""From a ``KeyedJaggedTensor`` to one batch for a collection's tables, and on to torchrec's outputs."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import BaseEmbeddingConfig, pooling_type_to_str
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from lowprec.kernels import ops
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.devices import backend_of
from lowprec.modules.zch_module import TableModule
from lowprec.tables.lookups.bags import check_ids, offsets_of, selected
from lowprec.tables.zch_table import table_of
from lowprec.zch import TTL


class Member(NamedTuple):
    """Features that count as one lookup: all of a table's, unless each has its own TTL."""

    table: str
    mode: str | None  # None gives a vector for each id
    ttl_feature: str | None = None
    num_features: int = 1


class Schema:
    """What a collection takes and returns, whether or not it is sharded."""

    def __init__(
        self,
        configs: Sequence[BaseEmbeddingConfig],
        tables: Mapping[str, nn.Module] | nn.ModuleDict,
        *,
        is_pooled: bool,
        is_weighted: bool = False,
        need_indices: bool = False,
    ) -> None:
        self.configs, self.is_pooled = list(configs), is_pooled
        self.is_weighted, self.need_indices = is_weighted, need_indices
        self.features = [feature for config in configs for feature in config.feature_names]
        self.outputs = [name for names in get_embedding_names_by_table(self.configs) for name in names]
        self.widths = [config.embedding_dim for config in configs for _ in config.feature_names]
        members = []
        for config in configs:
            name, features, table = config.name, config.feature_names, tables[config.name]
            mode = pooling_type_to_str(config.pooling) if is_pooled else None
            if is_weighted and mode != "sum":
                raise ValueError(f"is_weighted=True needs PoolingType.SUM, but table {name!r} has {mode}")
            eviction = table_of(table).policies.eviction if isinstance(table, TableModule) else None
            if not (isinstance(eviction, TTL) and isinstance(eviction.ttl, Mapping)):
                members.append(Member(name, mode, None, len(features)))
            elif set(eviction.ttl) == set(features):
                members += [Member(name, mode, feature) for feature in features]
            else:
                raise ValueError(
                    f"table {name!r} has the features {sorted(features)}, but a TTL for each of "
                    f"{sorted(eviction.ttl)}; they must be the same"
                )
        self.members = tuple(members)
        self.members_by_feature = tuple(
            Member(m.table, m.mode) for m in members for _ in range(m.num_features)
        )

    def read(self, features: KeyedJaggedTensor, device: torch.device) -> "Input":
        """Check the input of a forward pass."""
        return Input(maybe_td_to_kjt(features, None), self, device)

    def places_among(self, keys: list[str]) -> Sequence[int]:
        """Return where each feature is among the keys of an input."""
        if keys == self.features and len(set(keys)) == len(keys):
            return range(len(keys))
        places = {key: place for place, key in enumerate(keys)}
        if missing := set(self.features).difference(places):
            raise KeyError(f"the input lacks the features {sorted(missing)}; it has {keys}")
        if len(places) < len(keys):
            raise ValueError(f"a feature appears twice in the input's keys, {keys}")
        return [places[feature] for feature in self.features]

    def output(self, given: "Input", vectors: Sequence[Tensor]) -> KeyedTensor | dict[str, JaggedTensor]:
        """Turn each feature's vectors, or one tensor of them all, into what torchrec would return."""
        if not self.is_pooled:
            lengths = given.lengths.split_with_sizes(given.bag_counts)
            counts = [end - start for start, end in pairwise(given.id_starts)]
            ids = given.values.split_with_sizes(counts) if self.need_indices else [None] * len(lengths)
            return {
                name: JaggedTensor(own, ids[place], lengths[place])
                for name, own, place in zip(self.outputs, vectors, given.places, strict=True)
            }
        if given.inverse is not None:
            vectors = [own[given.inverse[name]] for name, own in zip(self.features, vectors, strict=True)]
        joined = torch.cat(list(vectors), dim=1) if vectors[1:] else vectors[0]
        return KeyedTensor(list(self.outputs), list(self.widths), joined)


class Input:
    """A checked ``KeyedJaggedTensor``. Kernels trust their offsets, so its cached sums are not trusted.

    Attributes:
        batch: The features that the schema lists, in its order.
        simplest: The same, but without offsets if each bag's vector is just that of its one id.
        places: Where each feature is among the input's keys.
        inverse: Which bag each example has, where features have batch sizes of their own.
    """

    def __init__(self, features: KeyedJaggedTensor, schema: Schema, device: torch.device) -> None:
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
        keys, values, self.lengths = features.keys(), features.values(), features.lengths().flatten()
        self.values, self.places = values, schema.places_among(keys)
        if not values.numel():  # torchrec's own empty input has float values
            values = values.long()
        check_ids(values, device, "features.values()")
        if values.dim() != 1:
            raise ValueError(f"features.values() must be 1-D, got shape {tuple(values.shape)}")
        weights = _checked_weights(features) if schema.is_weighted else None

        self.bag_counts = features.stride_per_key()
        firsts = [0, *accumulate(self.bag_counts)]
        if min(self.bag_counts, default=0) < 0:
            raise ValueError(f"a feature's batch size must not be negative, got {self.bag_counts}")
        if self.lengths.numel() != firsts[-1]:
            raise ValueError(
                f"the input has {len(self.lengths)} lengths, but its features have {firsts[-1]} bags"
            )
        counts = features.length_per_key_or_none() if backend_of(values.device) == "triton" else None
        offsets, starts, are_single = (
            offsets_of(self.lengths, firsts) if counts is None else (None, self._starts(counts), False)
        )
        if starts[-1] != values.numel():
            raise ValueError(f"the input's lengths add up to {starts[-1]}, but it has {len(values)} values")
        self.id_starts = starts
        ids = values.long().contiguous()
        if offsets is None:
            whole, lengths = Batch(ids, None, weights, starts, firsts), self.lengths.to(values.device)
            self.batch = ops.load("triton").arranged(whole, lengths, self.places, schema.is_pooled)
        elif schema.is_pooled:
            offsets = offsets if values.is_cpu else offsets.to(values.device)
            self.batch = selected(Batch(ids, offsets, weights, starts, firsts), self.places)
        else:
            self.batch = selected(Batch(ids, None, weights, starts, starts), self.places)
        is_plain = are_single and weights is None and values.is_cpu
        self.simplest = Batch(self.batch.ids, None, *self.batch[2:]) if is_plain else self.batch
        self.inverse = self._checked_inverse(features, schema) if schema.is_pooled else None

    def _starts(self, counts: list[int]) -> list[int]:
        """Take the input's word for where each feature starts, so as not to wait. The device checks it."""
        if len(counts) != len(self.bag_counts) or min(counts, default=0) < 0:
            raise ValueError(f"length_per_key must hold each feature's number of ids, got {counts}")
        return [0, *accumulate(counts)]

    def _checked_inverse(self, features: KeyedJaggedTensor, schema: Schema) -> dict[str, Tensor] | None:
        if features.inverse_indices_or_none() is None and len(set(self.bag_counts)) == 1:
            return None
        counts = {
            name: self.bag_counts[place] for name, place in zip(schema.features, self.places, strict=True)
        }
        if features.inverse_indices_or_none() is None:
            if len(set(counts.values())) > 1:
                raise ValueError(f"the features have different batch sizes, {counts}; give inverse_indices")
            return None
        inverse = dict(zip(*features.inverse_indices(), strict=True))
        for name, count in counts.items():
            if name not in inverse or ((inverse[name] < 0) | (inverse[name] >= count)).any():
                raise ValueError(f"inverse_indices must pick among the {count} bags of feature {name!r}")
        return inverse


def _checked_weights(features: KeyedJaggedTensor) -> Tensor:
    weights, values = features.weights_or_none(), features.values()
    if weights is None and not values.numel():
        return values.float()
    if weights is None:
        raise ValueError("the collection has is_weighted=True, but the input has no weights")
    if not weights.is_floating_point() or (weights.shape, weights.device) != (values.shape, values.device):
        raise ValueError(
            f"features.weights() must hold a float for each of the {len(values)} values, on {values.device}; "
            f"got {weights.dtype} of shape {tuple(weights.shape)} on {weights.device}"
        )
    return weights.float().resolve_neg().contiguous()
