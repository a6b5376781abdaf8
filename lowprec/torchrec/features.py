"""From a ``KeyedJaggedTensor`` to one lookup for each table, and from their results to torchrec's outputs."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from lowprec.kernels.devices import backend_of
from lowprec.kernels.tasks import Task, finish_all
from lowprec.tensor import lookup
from lowprec.tensor.bags import Bags, check_ids
from lowprec.zch import TTL


class Group(NamedTuple):
    """Features that are looked up together: all of a table's, unless each has its own TTL."""

    table: str
    mode: str | None  # None gives a vector for each id
    ttl_feature: str | None = None
    features: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()


class Schema:
    """What a collection takes and returns, whether or not it is sharded."""

    def __init__(
        self,
        configs: Sequence[Any],
        tables: Mapping[str, nn.Module] | nn.ModuleDict,
        *,
        is_pooled: bool,
        is_weighted: bool = False,
        need_indices: bool = False,
    ) -> None:
        self.configs, self.is_pooled = list(configs), is_pooled
        self.is_weighted, self.need_indices = is_weighted, need_indices
        self.groups: list[Group] = []
        for config, outputs in zip(configs, get_embedding_names_by_table(self.configs), strict=True):
            name, features = config.name, tuple(config.feature_names)
            mode = pooling_type_to_str(config.pooling) if is_pooled else None
            if is_weighted and mode != "sum":
                raise ValueError(f"is_weighted=True needs PoolingType.SUM, but table {name!r} has {mode}")
            eviction = getattr(tables[name], "_eviction", None)
            if not (isinstance(eviction, TTL) and isinstance(eviction.ttl, Mapping)):
                self.groups.append(Group(name, mode, None, features, tuple(outputs)))
            elif set(eviction.ttl) == set(features):
                self.groups += [
                    Group(name, mode, f, (f,), (o,)) for f, o in zip(features, outputs, strict=True)
                ]
            else:
                raise ValueError(
                    f"table {name!r} has the features {sorted(features)}, but a TTL for each of "
                    f"{sorted(eviction.ttl)}; they must be the same"
                )
        self._features = {feature for group in self.groups for feature in group.features}

    def read(self, features: KeyedJaggedTensor, device: torch.device) -> "Batch":
        """Check the input of a forward pass."""
        return Batch(
            maybe_td_to_kjt(features, None), self._features, self.is_weighted, self.is_pooled, device
        )

    def output(self, batch: "Batch", results: Sequence[Tensor]) -> Any:
        """Turn the result of each group's lookup into what torchrec's collection would return."""
        parts: dict[str, tuple[str, Tensor]] = {}
        for group, result in zip(self.groups, results, strict=True):
            spans = [(batch.bag_spans if self.is_pooled else batch.id_spans)[f] for f in group.features]
            split = result.split([span.stop - span.start for span in spans]) if spans[1:] else [result]
            parts.update(zip(group.outputs, zip(group.features, split, strict=True), strict=True))
        if not self.is_pooled:
            return {
                name: JaggedTensor(
                    values=vectors,
                    lengths=batch.lengths[batch.bag_spans[feature]],
                    weights=batch.values[batch.id_spans[feature]] if self.need_indices else None,
                )
                for name, (feature, vectors) in parts.items()
            }
        columns = [v if batch.inverse is None else v[batch.inverse[feature]] for feature, v in parts.values()]
        return KeyedTensor(list(parts), [column.shape[1] for column in columns], torch.cat(columns, dim=1))


class Batch:
    """A checked ``KeyedJaggedTensor``. Kernels trust their offsets, so its cached sums are not trusted."""

    def __init__(
        self, features: KeyedJaggedTensor, needed: set[str], is_weighted: bool, is_pooled: bool, device: Any
    ) -> None:
        if not isinstance(features, KeyedJaggedTensor):
            raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
        keys, values, self.lengths = features.keys(), features.values(), features.lengths().reshape(-1)
        if missing := needed.difference(keys):
            raise KeyError(f"the input lacks the features {sorted(missing)}; it has {keys}")
        if len(set(keys)) < len(keys):
            raise ValueError(f"a feature appears twice in the input's keys, {keys}")
        self.values = values
        if not values.numel():  # torchrec's own empty input has float values
            values = values.long()
        check_ids(values, device, "features.values()")
        if values.dim() != 1:
            raise ValueError(f"features.values() must be 1-D, got shape {tuple(values.shape)}")
        self._ids = values.long().contiguous()
        self._weights = _checked_weights(features) if is_weighted else None

        firsts = np.cumsum([0, *features.stride_per_key()]).tolist()
        if len(self.lengths) != firsts[-1]:
            raise ValueError(
                f"the input has {len(self.lengths)} lengths, but its features have {firsts[-1]} bags"
            )
        counts = features.length_per_key_or_none() if backend_of(values.device) == "triton" else None
        starts = self._starts(firsts) if counts is None else self._starts_on_device(firsts, counts)
        if starts[-1] != len(values):
            raise ValueError(f"the input's lengths add up to {starts[-1]}, but it has {len(values)} values")
        self.bag_spans = dict(zip(keys, map(slice, firsts, firsts[1:]), strict=False))
        self.id_spans = dict(zip(keys, map(slice, starts, starts[1:]), strict=False))
        self.inverse = self._checked_inverse(features, needed) if is_pooled else None

    def bags(self, names: Sequence[str]) -> Bags:
        """Return the bags of these features, one feature after another."""

        def joined(values: Tensor) -> Tensor:
            parts = [values[self.id_spans[name]] for name in names]
            return torch.cat(parts) if parts[1:] else parts[0]

        sizes = [self._sizes[self.bag_spans[name]] for name in names]
        if isinstance(self._sizes, Tensor):
            offsets = F.pad(torch.cat(sizes).cumsum(0), (1, 0))
        else:
            offsets = torch.from_numpy(offsets_of(np.concatenate(sizes))).to(self._ids.device)
        return Bags(joined(self._ids), offsets, None if self._weights is None else joined(self._weights))

    def _starts(self, firsts: list[int]) -> list[int]:
        """Return where each feature's ids start, and where the last one's end, given the same of its bags."""
        self._sizes: Any = self.lengths.cpu().numpy().astype(np.int64)
        if (shortest := self._sizes.min(initial=0)) < 0:
            raise ValueError(f"lengths must not be negative, got {shortest}")
        return offsets_of(self._sizes)[firsts].tolist()

    def _starts_on_device(self, firsts: list[int], counts: list[int]) -> list[int]:
        """Take the input's word for them, so that the host need not wait, and have the device check it."""
        if len(counts) != len(firsts) - 1 or min(counts, default=0) < 0:
            raise ValueError(f"length_per_key must hold each feature's number of ids, got {counts}")
        self._sizes = self.lengths.to(self._ids.device, torch.int64)
        offsets, starts = F.pad(self._sizes.cumsum(0), (1, 0)), np.cumsum([0, *counts]).tolist()
        agree = torch.stack([offsets[first] == start for first, start in zip(firsts, starts, strict=True)])
        torch._assert_async(
            agree.all() & (self._sizes >= 0).all(),
            "lengths must not be negative, and must add up to length_per_key",
        )
        return starts

    def _checked_inverse(self, features: KeyedJaggedTensor, needed: set[str]) -> dict[str, Tensor] | None:
        """Return which bag each example has, where features have batch sizes of their own."""
        counts = {name: self.bag_spans[name].stop - self.bag_spans[name].start for name in sorted(needed)}
        if features.inverse_indices_or_none() is None:
            if len(set(counts.values())) > 1:
                raise ValueError(f"the features have different batch sizes, {counts}; give inverse_indices")
            return None
        inverse = dict(zip(*features.inverse_indices(), strict=True))
        for name, count in counts.items():
            if name not in inverse or ((inverse[name] < 0) | (inverse[name] >= count)).any():
                raise ValueError(f"inverse_indices must pick among the {count} bags of feature {name!r}")
        return inverse


def look_up(tables: Any, groups: Sequence[Group], bags: Sequence[Bags]) -> list[tuple[Tensor, Tensor]]:
    """Return each group's vectors for its checked bags, and the row that each id read, or -1.

    The tables go through their kernels together.
    """
    results: list[Any] = [None] * len(groups)
    turns: dict[Any, list[int]] = {}
    for number, group in enumerate(groups):
        turns.setdefault(tables[group.table], []).append(number)

    def task(table: Any) -> Task[None]:
        for number in turns[table]:
            group, (ids, offsets, weights) = groups[number], bags[number]
            rows = yield from table._rows(ids, group.ttl_feature)
            output = yield from lookup.reading(table.weight, rows, offsets, weights, group.mode)
            results[number] = output, rows.read

    with torch._C.DisableTorchFunctionSubclass(), ExitStack() as locks:
        for table in sorted(turns, key=id):  # another collection may list the same tables in another order
            table._real_storage()
            locks.enter_context(table._locked())
        finish_all([task(table) for table in turns])
        return [(output().float(), rows) for output, rows in results]


def offsets_of(sizes: np.ndarray) -> np.ndarray:
    """Return where each of several runs starts, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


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
    return weights.float().contiguous()
