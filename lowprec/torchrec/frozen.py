"""Frozen collections. They use none of FBGEMM's ops, so an exported graph needs neither it nor torchrec."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Final

import torch
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from lowprec.compat.exporting import has_forward_hooks
from lowprec.serving.capture import after_zero, guarded, is_captured
from lowprec.serving.modules import FrozenTable, flat_ids
from lowprec.torchrec.quantizers import NoQConfig


class FrozenCollection(nn.Module):
    """What both kinds have. Their accessors are those of torchrec's collections."""

    __jit_unused_properties__: ClassVar[list[str]] = ["device"]
    __jit_ignored_attributes__: ClassVar[list[str]] = ["_configs"]
    qconfig = NoQConfig()

    def __init__(self, configs: Sequence[Any]) -> None:
        super().__init__()
        self._configs = [copy.copy(config) for config in configs]
        for config in self._configs:
            config.init_fn = None  # it may not pickle
        self._features = [list(config.feature_names) for config in configs]
        self._outputs = get_embedding_names_by_table(self._configs)

    @property
    def device(self) -> torch.device:
        """Where the vectors are."""
        return next(buffer for name, buffer in self.named_buffers() if name.endswith("stored")).device


class FrozenEmbeddingBagCollection(FrozenCollection):
    """A frozen ``EmbeddingBagCollection``, ZCH or converted."""

    _is_weighted: Final[bool]

    def __init__(self, configs: Sequence[Any], tables: Mapping[str, FrozenTable], is_weighted: bool) -> None:
        super().__init__(configs)
        self.embedding_bags, self._is_weighted = nn.ModuleDict(tables), is_weighted
        self._keys = [name for names in self._outputs for name in names]
        self._widths = [config.embedding_dim for config in configs for _ in config.feature_names]

    def forward(self, features: KeyedJaggedTensor) -> KeyedTensor:
        """Return each feature's pooled vectors, in float32."""
        if not torch.jit.is_scripting():
            features = _checked(features)
        offsets, counts = _bags(features)
        ids, keys = _split(_ids(features), counts), features.keys()
        weights = _split(_weights(features), counts) if self._is_weighted else ids
        columns: list[Tensor] = []
        for number, table in enumerate(self.embedding_bags.values()):
            for feature in self._features[number]:
                place = _place(keys, feature)
                own = weights[place] if self._is_weighted else None
                if torch.jit.is_scripting():
                    pooled = table.pool(ids[place], offsets[place], own)  # type: ignore[operator]
                else:
                    pooled = _pooled(table, ids[place], offsets[place], own)
                inverse = features.inverse_indices_or_none()
                if inverse is not None:
                    pooled = pooled.index_select(0, inverse[1][_place(inverse[0], feature)])
                columns.append(pooled)
        return KeyedTensor(self._keys, self._widths, torch.cat(columns, 1))

    def embedding_bag_configs(self) -> list[Any]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._is_weighted


class FrozenEmbeddingCollection(FrozenCollection):
    """A frozen ``EmbeddingCollection``, ZCH or converted."""

    _need_indices: Final[bool]

    def __init__(self, configs: Sequence[Any], tables: Mapping[str, FrozenTable], need_indices: bool) -> None:
        super().__init__(configs)
        self.embeddings, self._need_indices = nn.ModuleDict(tables), need_indices

    def forward(self, features: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """Return a float32 vector for each id of each feature."""
        if not torch.jit.is_scripting():
            features = _checked(features)
        offsets, counts = _bags(features)
        ids, keys = _split(_ids(features), counts), features.keys()
        outputs: dict[str, JaggedTensor] = {}
        for number, table in enumerate(self.embeddings.values()):
            for turn, feature in enumerate(self._features[number]):
                place = _place(keys, feature)
                if torch.jit.is_scripting():
                    vectors = table.rows(table.index(ids[place]))  # type: ignore[operator]
                else:
                    vectors = _vectors(table, ids[place])
                outputs[self._outputs[number][turn]] = JaggedTensor(
                    values=vectors,
                    lengths=(offsets[place][1:] - offsets[place][:-1]).to(features.lengths().dtype),
                    weights=ids[place].to(features.values().dtype) if self._need_indices else None,
                )
        return outputs

    def embedding_configs(self) -> list[Any]:
        return self._configs

    def embedding_dim(self) -> int:
        return self._configs[0].embedding_dim

    def embedding_names_by_table(self) -> list[list[str]]:
        return self._outputs

    def need_indices(self) -> bool:
        return self._need_indices


def _pooled(table: Any, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    if has_forward_hooks(table):
        return table(input=ids, offsets=offsets, per_sample_weights=weights)
    return table.pool(ids, offsets, weights)


def _vectors(table: Any, ids: Tensor) -> Tensor:
    return table(input=ids) if has_forward_hooks(table) else table.rows(table.index(ids))


def _checked(features: Any) -> KeyedJaggedTensor:
    features = maybe_td_to_kjt(features, None)
    if not isinstance(features, KeyedJaggedTensor):
        raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
    if len(set(keys := features.keys())) < len(keys):
        raise ValueError(f"a feature appears twice in the input's keys, {keys}")
    return features


def _place(keys: list[str], feature: str) -> int:
    if feature not in keys:
        raise KeyError(f"the input lacks the feature '{feature}'; it has {keys}")
    return keys.index(feature)


def _ids(features: KeyedJaggedTensor) -> Tensor:
    values = features.values()
    if values.dim() != 1:
        raise ValueError(f"features.values() must be 1-D, got {values.dim()}-D")
    is_empty = values.is_floating_point() and values.size(0) == 0  # as torchrec's own empty input is
    return flat_ids(values.long() if is_empty else values, "features.values()")


def _weights(features: KeyedJaggedTensor) -> Tensor:
    weights, values = features.weights_or_none(), features.values()
    if weights is None:
        if values.size(0) > 0:
            raise ValueError("the collection has is_weighted=True, but the input has no weights")
        return values.float()
    if not weights.is_floating_point() or (not torch.jit.is_tracing() and weights.size() != values.size()):
        raise ValueError(f"features.weights() must hold a float for each of the {values.size(0)} values")
    return weights


def _bags(features: KeyedJaggedTensor) -> tuple[list[Tensor], Tensor]:
    """Return each key's checked offsets, from 0, and its number of ids. No cached sum is trusted."""
    lengths, count = features.lengths().flatten().long(), features.values().size(0)
    ends, keys = after_zero(lengths).cumsum(0), max(1, len(features.keys()))
    if features.variable_stride_per_key():
        firsts, first = [0], 0
        for stride in features.stride_per_key():
            first += stride
            firsts.append(first)
        bags = [ends[firsts[key] : firsts[key + 1] + 1] for key in range(keys)]
        offsets = [each - each[0] for each in bags]
        counts, covered = torch.stack([each[-1] for each in offsets]), lengths.new_ones([1]) * first
    else:
        # Reading by index, unlike a view, makes an exporter assume nothing about the batch size.
        batch = lengths.size(0) // keys
        if not torch.jit.is_scripting():
            batch = _unassuming(batch, lengths, keys)
        places = torch.arange(keys, device=ends.device).unsqueeze(1) * batch
        offsets = list((ends[places + torch.arange(batch + 1, device=ends.device)] - ends[places]).unbind())
        counts, covered = (
            (ends[places + batch] - ends[places]).flatten(),
            lengths.new_ones([1]) * (batch * keys),
        )
    faults = (lengths < 0).sum() + (ends[-1] != count).long() + (covered != lengths.size(0)).sum()
    if is_captured():
        return offsets, guarded(counts, faults)
    if bool(faults):
        raise ValueError(
            "the input needs a length for each bag, none negative, which add up to its number of values, "
            f"{count}; its {lengths.size(0)} lengths add up to {int(ends[-1])}"
        )
    return offsets, counts


def _unassuming(batch: Any, lengths: Tensor, keys: int) -> Any:
    """Return a batch size that an exporter will not take to be over 1, as it would a quotient of sizes."""
    if not torch.compiler.is_exporting():
        return batch
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if statically_known_true(batch * keys == lengths.size(0)):
        return batch
    return torch.ones_like(lengths).sum().item() // keys


def _split(values: Tensor, counts: Tensor) -> list[Tensor]:
    if torch.jit.is_tracing():  # which would take a list of numbers for constants
        ends = counts.cumsum(0)
        return [values[end - count : end] for end, count in zip(ends.unbind(), counts.unbind())]  # noqa: B905
    sizes: list[int] = counts.tolist()
    return list(values.split(sizes))
