"""The wrappers around optimizers, such as a warm-up, and what they remember."""

import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard, cast

from torch import Tensor
from torch.optim import Optimizer

from lowprec._checks import warn
from lowprec.distributed.ranks import Ranks
from lowprec.integrations.optimizer_hooks import weights_of
from lowprec.integrations.optional import is_a
from lowprec.integrations.tensors import tree_map_only

if TYPE_CHECKING:
    from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer

Optimizers = Optimizer | Sequence[Optimizer] | None

_DIFFER_BY_RANK = {"ZeroRedundancyOptimizer", "SemisyncOptimizer"}


class Wrappers:
    """The wrappers among some optimizers' ``layers``. ``weights`` are the model's, by name."""

    def __init__(self, layers: Sequence[Optimizer], weights: Mapping[str, Tensor]) -> None:
        self._weights = weights
        self._fused = [layer for layer in layers if is_fused(layer)]
        self._layers = [layer for layer in layers if not is_fused(layer)]

    def describe(self, ranks: Ranks) -> dict[str, Any]:
        """Return what the wrappers remember, by name. Every rank calls this."""
        with ranks.together():
            state = {name: part.read() for name, part in self._parts().items()}
            plain = {name: pickle.dumps(tree_map_only(Tensor, Tensor.tolist, v)) for name, v in state.items()}
        first, *others = ranks.gather(plain)
        if differing := {name for each in others for name, _ in each.items() ^ first.items()}:
            raise ValueError(
                f"cannot save {min(differing)}, which differs between the ranks; pass the optimizer "
                "inside that wrapper, and save the wrapper's own state_dict() on each rank"
            )
        return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), state)

    def check(self, wrappers: Mapping[str, object]) -> None:
        """Warn of a wrapper that is new or gone."""
        parts = self._parts()
        if self._layers and (lost := [name for name in wrappers if wrappers[name] and name not in parts]):
            warn(f"the checkpoint has {', '.join(lost)}, but the optimizers given have no such wrapper")
        if new := [name for name, part in parts.items() if part.is_expected and name not in wrappers]:
            warn(f"the checkpoint lacks {', '.join(new)}, so that wrapper does not resume")

    def restore(self, wrappers: Mapping[str, object]) -> None:
        """Do this first, since a wrapper's ``load_state_dict`` may rebuild the optimizer inside it."""
        for name, part in self._parts().items():
            if name in wrappers:
                part.write(wrappers[name])

    def after_loading(self) -> None:
        """Let the wrappers set their options, such as a warm-up's rate."""
        for layer in filter(_is_keyed, self._layers):
            layer.post_load_state_dict()

    def _parts(self) -> dict[str, "_Part"]:
        counts: Counter[str] = Counter()
        parts = {}
        for name, part in (*self._keyed_parts(), *self._custom_parts()):
            counts[name] += 1
            parts[name if counts[name] == 1 else f"{name} ({counts[name]})"] = part
        return parts

    def _keyed_parts(self) -> Iterator[tuple[str, "_Part"]]:
        """torchrec's wrappers keep their state under a parameter that nothing trains."""
        keyed = [(layer, layer.params) for layer in self._layers if _is_keyed(layer)]
        known = {id(weight) for layer in self._layers for weight in weights_of(layer)}
        known |= {id(weight) for layer in self._fused for weight in layer.params.values()}
        known |= set(map(id, self._weights.values()))
        for name, key in (item for _, params in keyed for item in params.items()):
            if id(key) not in known:
                known.add(id(key))
                states = [layer.state for layer, params in keyed if any(key is p for p in params.values())]
                yield f"the state of {name!r}", _entry(states, key)

    def _custom_parts(self) -> Iterator[tuple[str, "_Part"]]:
        """Others add to their state dict, or have state of their own for each parameter."""
        for layer in filter(inner_of, self._layers):
            kind = type(layer)
            if not kind.state_dict.__module__.startswith(("torchrec.", Optimizer.__module__)):
                read, write = functools.partial(_additions, layer), functools.partial(_add, layer)
                yield f"the state dict of {kind.__name__}", _Part(read, write)
            state = vars(layer).get("state")
            is_own = isinstance(state, dict) and all(state is not inner.state for inner in inner_of(layer))
            if is_own and not _is_keyed(layer):
                yield f"the state of {kind.__name__}", _entries(layer, self._weights)


class _Part(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    is_expected: bool = False  # whether a checkpoint without it is worth a warning


def _entry(states: list[Any], key: Tensor) -> _Part:
    """Layers may share one dict or hold old copies of it, so the innermost is read, and all are written."""

    def write(entry: Any) -> None:
        for state in states:
            state.pop(key, None)
            state.update({} if entry is None else {key: entry})

    return _Part(lambda: next((state[key] for state in states if key in state), None), write, True)


def _entries(wrapper: Optimizer, weights: Mapping[str, Tensor]) -> _Part:
    def read() -> dict[str, Any]:
        return {name: wrapper.state[weight] for name, weight in weights.items() if weight in wrapper.state}

    def write(entries: Mapping[str, Any]) -> None:
        for name, weight in weights.items():
            wrapper.state.pop(weight, None)
            if name in entries:
                move = functools.partial(Tensor.to, device=weight.device)
                wrapper.state[weight] = tree_map_only(Tensor, move, entries[name])

    return _Part(read, write)


def _additions(wrapper: Optimizer) -> Any:
    """Return a wrapper's state dict without those of the optimizers inside it, wherever it nests them."""
    inner = [set(each.state_dict()) for each in inner_of(wrapper)]

    def beyond(saved: Any) -> Any:
        if not isinstance(saved, Mapping):
            return saved
        theirs = set().union(*(keys for keys in inner if keys <= saved.keys()))
        return {key: beyond(value) for key, value in saved.items() if key not in theirs}

    return beyond(wrapper.state_dict())


def _add(wrapper: Optimizer, additions: Any) -> None:
    def merged(own: Any, old: Any, new: Any) -> Any:
        if not all(isinstance(each, Mapping) for each in (own, old, new)):
            return new
        theirs = {key: value for key, value in own.items() if key not in old}
        return theirs | {key: merged(own.get(key), old.get(key), value) for key, value in new.items()}

    if additions:
        wrapper.load_state_dict(merged(wrapper.state_dict(), _additions(wrapper), additions))


def layers_of(optimizer: Optimizers) -> Iterator[Optimizer]:
    """Yield every optimizer and wrapper, each after those inside it."""
    if optimizer is None or isinstance(optimizer, (list, tuple)):
        for each in optimizer or ():
            yield from layers_of(each)
        return
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an optimizer or a list of them, got {type(optimizer).__name__}")
    if _DIFFER_BY_RANK & {kind.__name__ for kind in type(optimizer).__mro__}:
        raise TypeError(
            f"the state of a {type(optimizer).__name__} differs between the ranks, and cannot be resharded; "
            "pass the model alone, and save this optimizer by its own state_dict()"
        )
    yield from layers_of(inner_of(optimizer))
    yield optimizer


def inner_of(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimizers that a wrapper has inside it."""
    if is_a(optimizer, "torchrec.optim.keyed.CombinedOptimizer"):
        return [each for _, each in cast("CombinedOptimizer", optimizer).optimizers]
    values = (each if isinstance(each, (list, tuple)) else [each] for each in vars(optimizer).values())
    return [each for own in values for each in own if isinstance(each, Optimizer) and each is not optimizer]


def is_fused(optimizer: Optimizer) -> TypeGuard["KeyedOptimizer"]:
    """Return whether ``optimizer`` is one of torchrec's that step in the backward pass."""
    return is_a(optimizer, "torchrec.optim.fused.FusedOptimizer")


def _is_keyed(optimizer: Optimizer) -> TypeGuard["KeyedOptimizer"]:
    return is_a(optimizer, "torchrec.optim.keyed.KeyedOptimizer")
