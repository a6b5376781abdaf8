"""Wrappers for the tools that take an optimizer's parameters to be the same on every rank.

They wrap classes: a hook would miss an optimizer that has yet to step, and torchrec's run none.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer
from torchrec.optim.clipping import GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizer

from lowprec.compat.distributed import local_of
from lowprec.compat.hooks import attribute, wrap_method
from lowprec.compat.names import missing

_Fit = Callable[[Tensor, Any], Any]

_MARK = "rank_local"
_CLIPPING = "clipping the gradients of sharded tables"


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    """Return all that ``optimizer`` trains."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def around_function(function: Any, call: Callable[..., Any]) -> None:
    """Send one of torch's clipping functions to ``call(original, *args, **kwargs)``.

    It is changed in place, inside its ``no_grad`` decorator, since programs import it by name.
    """
    original = getattr(function, "__wrapped__", None)
    cells = [cell for cell in function.__closure__ or () if cell.cell_contents is original]
    if not cells:
        raise missing(f"{function.__module__}.{function.__name__}.__wrapped__", _CLIPPING)
    cells[0].cell_contents = functools.partial(call, original)


def around_torchrecs_norm(has_shards: Callable[[list[Tensor]], bool], norm: Callable[..., Tensor]) -> None:
    """Have a ``GradientClippingOptimizer`` with shards use ``norm(weights, order, declared)``.

    ``declared`` has the weights that the user said were sharded, by their process groups.
    """

    def around_step(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def stepped(self: Any, *args: Any, **kwargs: Any) -> Any:
            if has_shards(weights_of(self)):
                # Its other path leaves out the weights with no gradient, which differ by rank.
                attribute(self, "_sharded_params", _CLIPPING).setdefault((), [])
            return step(self, *args, **kwargs)

        return stepped

    def around_norm(compute: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute)
        def computed(self: Any) -> tuple[Tensor, list[Tensor]]:
            if not has_shards(weights := weights_of(self)):
                return compute(self)
            order, declared = (attribute(self, name, _CLIPPING) for name in ("_norm_type", "_sharded_params"))
            total = norm(weights, order, declared)
            grads = [local_of(weight.grad) for weight in weights if weight.grad is not None]
            return total, grads or [total.clone()]

        return computed

    wrap_method(GradientClippingOptimizer, "step", around_step, _CLIPPING)
    wrap_method(GradientClippingOptimizer, "compute_total_grad_norm", around_norm, _CLIPPING)


def after_overflow_check(share: Callable[[list[Tensor], dict[torch.device, Tensor]], None]) -> None:
    """Call ``share(weights, flags)`` when a ``GradScaler`` has flagged each device that overflowed."""

    def wrapper(unscale: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(unscale)
        def shared(self: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            flags = unscale(self, optimizer, *args, **kwargs)
            share(weights_of(optimizer), flags)
            return flags

        return shared

    wrap_method(torch.amp.GradScaler, "_unscale_grads_", wrapper, "loss scaling with sharded tables")


def before_step(kind: type[Optimizer], check: Callable[[Optimizer], None]) -> None:
    """Call ``check(optimizer)`` before each step of an optimizer of one class."""

    def wrapper(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def checked(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            check(self)
            return step(self, *args, **kwargs)

        return checked

    wrap_method(kind, "step", wrapper, "guarding sharded tables")


def mark_rank_local_state(local_weights: Callable[[], Container[int]], fitted: _Fit) -> None:
    """Keep ``torch.distributed.checkpoint`` from saving the state of the weights that have these ids.

    When a rank loads its own, each piece goes through ``fitted(weight, piece)``.
    """
    _mark_state_dict(Optimizer, _by_number, local_weights, fitted)
    _mark_state_dict(KeyedOptimizer, lambda optimizer, _: optimizer.params.items(), local_weights, fitted)


class _RankLocal:
    """Stops ``torch.distributed.checkpoint``, which would keep one rank's state for all. Others pass it."""

    def __create_write_items__(self, *_: Any) -> NoReturn:
        raise ValueError(
            "this optimizer trains sharded tables, so each rank's state is different, but "
            "torch.distributed.checkpoint would keep only one; "
            "use lowprec.torchrec.save(path, model, optimizer)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()

    def __deepcopy__(self, memo: Any) -> "_RankLocal":
        return self


def _by_number(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    for packed, group in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
        yield from zip(packed["params"], group["params"], strict=False)


def _mark_state_dict(
    kind: Any,
    keyed_weights: Callable[..., Iterable[tuple[Any, Any]]],
    local: Callable[[], Container[int]],
    fitted: _Fit,
) -> None:
    """Put a mark in each shard's entry, where it survives re-keying, and take it out again on load."""
    describe, restore = kind.state_dict, kind.load_state_dict

    @functools.wraps(describe)
    def state_dict(self: Any) -> Any:
        saved, weights = describe(self), local()
        entries = saved.get("state", {})
        for key, weight in keyed_weights(self, saved):
            if id(weight) in weights and entries.get(key):
                entries[key] = {**entries[key], _MARK: _RankLocal()}  # the entry itself is the live state
        return saved

    @functools.wraps(restore)
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        entries = state_dict.get("state", {})
        unmarked = {
            key: {name: fitted(weight, value) for name, value in entries[key].items() if name != _MARK}
            for key, weight in keyed_weights(self, state_dict)
            if isinstance(entries.get(key), Mapping) and _MARK in entries[key]
        }
        return restore(self, {**state_dict, "state": {**entries, **unmarked}} if unmarked else state_dict)

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict
