"""A frozen collection's lookups, as functions that TorchScript compiles and ``torch.fx`` leaves whole.

They use none of FBGEMM's ops, so an exported graph needs neither it nor torchrec.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from lowprec.serving.capture import after_zero, guarded, is_captured, numbers_beside, repeated
from lowprec.serving.lookups import flat_ids, look_up
from lowprec.serving.mapping import Form, lines_of


class FeatureRun(NamedTuple):
    """Features that are read together: each one's table in a bank, and the name of its output."""

    form: Form
    features: list[str]
    numbers: list[int]
    outputs: list[str]


class Bags(NamedTuple):
    """The checked input of some features.

    Attributes:
        offsets: Where each bag's ids start, and then their number.
        firsts: The same of each feature's bags.
        batch: How many bags each feature has, or None where that differs.
    """

    keys: list[str]
    ids: Tensor
    weights: Tensor | None
    offsets: Tensor
    firsts: Tensor
    batch: int | None


def pooled(
    features: KeyedJaggedTensor,
    banks: list[list[Tensor]],
    runs: list[FeatureRun],
    is_weighted: bool,
    keys: list[str],
    widths: list[int],
    columns: Tensor | None,
) -> KeyedTensor:
    """Return each feature's pooled vectors. ``columns`` puts those of the runs in the order of ``keys``."""
    if not torch.jit.is_scripting():
        features = checked(features)
    given, parts = bags_of(features, is_weighted), torch.jit.annotate(list[Tensor], [])
    for number, run in enumerate(runs):
        own, order = share(given, run.features)
        vectors = _vectors(banks[number], run, own, order, own.offsets)
        parts.append(by_example(vectors, own, order, features.inverse_indices_or_none()))
    values = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    return KeyedTensor(
        keys, widths, values if columns is None else values.index_select(1, columns.to(values.device))
    )


def sequences(
    features: KeyedJaggedTensor, banks: list[list[Tensor]], runs: list[FeatureRun], need_indices: bool
) -> dict[str, JaggedTensor]:
    """Return a vector for each id of each feature."""
    if not torch.jit.is_scripting():
        features = checked(features)
    given, found = bags_of(features, False), torch.jit.annotate(dict[str, JaggedTensor], {})
    for number, run in enumerate(runs):
        own, order = share(given, run.features)
        outputs = by_feature(features, _vectors(banks[number], run, own, order, None), own, need_indices)
        for place, name in enumerate(run.outputs):
            found[name] = outputs[order[place]]
    return found


def _vectors(
    arrays: list[Tensor], run: FeatureRun, own: Bags, order: list[int], offsets: Tensor | None
) -> Tensor:
    numbers = [0 for _ in order]
    for feature, place in enumerate(order):
        numbers[place] = run.numbers[feature]
    tables = numbers_beside(numbers, own.ids)
    if len(numbers) > 1:
        tables = repeated(tables, own.offsets.gather(0, own.firsts), own.ids.size(0))
    return look_up(
        arrays, run.form, lines_of(arrays, run.form, tables, own.ids), own.ids, offsets, own.weights
    )


def by_example(
    vectors: Tensor, own: Bags, order: list[int], inverse: tuple[list[str], Tensor] | None
) -> Tensor:
    """Return a row for each example, with the vectors of the features at ``order`` side by side."""
    batch = own.batch
    if (
        not is_captured()
        and inverse is None
        and batch is not None
        and batch == 1
        and order == list(range(len(order)))
    ):
        return vectors.reshape(1, -1)
    firsts = own.firsts.gather(0, numbers_beside(order, vectors))
    if inverse is not None:
        places = numbers_beside([_place(inverse[0], own.keys[place]) for place in order], vectors)
        bags = inverse[1].index_select(0, places).t()
        sizes = own.firsts.gather(0, numbers_beside(order, vectors) + 1) - firsts
        if not is_captured() and bool(((bags < 0) | (bags >= sizes)).any()):
            raise ValueError("inverse_indices must pick among the bags of each feature")
    elif batch is None:
        raise ValueError("the features have different batch sizes; give inverse_indices")
    else:
        bags = torch.arange(batch, device=vectors.device).unsqueeze(1)
    return vectors.index_select(0, (bags + firsts).flatten()).view(bags.size(0), len(order) * vectors.size(1))


def by_feature(
    features: KeyedJaggedTensor, vectors: Tensor, own: Bags, need_indices: bool
) -> list[JaggedTensor]:
    """Return the vectors of each of the keys of ``own``."""
    starts, batch = own.offsets.gather(0, own.firsts), own.batch
    counts, lengths = (
        starts[1:] - starts[:-1],
        (own.offsets[1:] - own.offsets[:-1]).to(features.lengths().dtype),
    )
    if batch is None:
        their_lengths = _split(lengths, own.firsts[1:] - own.firsts[:-1])
    else:
        places = own.firsts[:-1].unsqueeze(1) + torch.arange(batch, device=lengths.device)
        their_lengths = list(lengths[places].unbind())
    values = _split(vectors, counts)
    ids = _split(own.ids.to(features.values().dtype), counts) if need_indices else values
    return [
        JaggedTensor(values[place], ids[place] if need_indices else None, their_lengths[place])
        for place in range(len(own.keys))
    ]


def share(given: Bags, features: list[str]) -> tuple[Bags, list[int]]:
    """Return the input of ``features`` alone, and where each is among its keys."""
    if features == given.keys:
        return given, list(range(len(features)))
    places = [_place(given.keys, feature) for feature in features]
    if sorted(places) == list(range(len(given.keys))):
        return given, places
    chosen, device, batch = numbers_beside(places, given.ids), given.ids.device, given.batch
    if batch is None:
        bags, firsts = _picked(given.firsts, chosen)
    else:
        bags = (given.firsts.gather(0, chosen).unsqueeze(1) + torch.arange(batch, device=device)).flatten()
        firsts = torch.arange(len(places) + 1, device=device) * batch
    entries, _ = _picked(given.offsets.gather(0, given.firsts), chosen)
    offsets = after_zero(given.offsets.gather(0, bags + 1) - given.offsets.gather(0, bags)).cumsum(0)
    weights = given.weights
    weights = None if weights is None else weights.gather(0, entries)
    own = Bags(features, given.ids.gather(0, entries), weights, offsets, firsts, given.batch)
    return own, list(range(len(features)))


def _picked(starts: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Return the places that some runs cover, one run after another, and where each begins among those."""
    own = starts.gather(0, chosen)
    begins = after_zero(starts.gather(0, chosen + 1) - own).cumsum(0)
    if torch.jit.is_tracing():  # which would take a number for a constant
        places = torch.arange(begins[-1], device=starts.device)  # type: ignore[call-overload]
    else:
        counts: list[int] = begins[-1:].tolist()
        places = torch.arange(counts[0], device=starts.device)
    return places + repeated(own - begins[:-1], begins, places.size(0)), begins


def bags_of(features: KeyedJaggedTensor, is_weighted: bool) -> Bags:
    """Check an input. No sum that it has cached is trusted."""
    ids, lengths, keys = _ids(features), features.lengths().flatten().long(), features.keys()
    offsets, count = after_zero(lengths).cumsum(0), max(1, len(keys))
    batch: int | None = None
    if features.variable_stride_per_key():
        strides = features.stride_per_key()
        firsts = after_zero(numbers_beside(strides, ids)).cumsum(0)
        batch = strides[0] if min(strides) == max(strides) else None
    else:
        size = lengths.size(0) // count
        if not torch.jit.is_scripting():
            size = _unassuming(size, lengths, count)
        firsts, batch = torch.arange(count + 1, device=ids.device) * size, size
    if is_captured():
        faults = (
            (lengths < 0).sum() + (offsets[-1] != ids.size(0)).long() + (firsts[-1] != lengths.size(0)).long()
        )
        firsts = guarded(firsts, faults)
        offsets = offsets + firsts[:1]  # which is zero, but only once the guard has passed
    elif int(offsets[-1]) != ids.size(0) or int(firsts[-1]) != lengths.size(0) or bool((lengths < 0).any()):
        raise ValueError(
            "the input needs a length for each bag, none negative, which add up to its number of values, "
            f"{ids.size(0)}; its {lengths.size(0)} lengths add up to {int(offsets[-1])}"
        )
    return Bags(keys, ids, _weights(features) if is_weighted else None, offsets, firsts, batch)


def checked(features: Any) -> KeyedJaggedTensor:
    """Return an input as a ``KeyedJaggedTensor`` whose keys are distinct."""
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
