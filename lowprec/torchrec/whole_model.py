"""Making tools that see only one rank's parameters act on the whole model, or refuse.

A shard's weight is an ordinary parameter, which torch takes to be the same on every rank.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec.compat import torchrec_optimizers as tools
from lowprec.compat.distributed import local_of
from lowprec.compat.hooks import once
from lowprec.distributed.ddp import watch_ddp
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import SHARDS
from lowprec.tables.state import is_per_row, resized
from lowprec.tables.zch_table import table_of
from lowprec.torchrec.shards import Shard
from lowprec.zch.module import TableModule


def watch_shard(shard: Shard) -> None:
    """Have clipping, loss scaling, DDP and optimizers' state dicts know that ``shard`` differs by rank."""
    once(tools.mark_rank_local_state, _shards_by_weight, _with_spare_rows)
    once(tools.around_function, nn.utils.clip_grad_norm_, _clip_grad_norm)
    once(tools.around_function, nn.utils.get_total_norm, _get_total_norm)
    once(tools.around_torchrecs_norm, _has_shards, _gradient_norm)
    once(tools.after_overflow_check, _share_overflow)
    once(tools.before_step, torch.optim.LBFGS, _refuse_lbfgs)
    watch_ddp()
    SHARDS.add(shard)


def _shards_by_weight() -> dict[int, Any]:
    return {id(shard.weight): shard for shard in SHARDS}


def _shards_among(weights: Iterable[Tensor]) -> list[Any]:
    shards = _shards_by_weight()
    return [shards[id(weight)] for weight in weights if id(weight) in shards]


def _has_shards(weights: Iterable[Tensor]) -> bool:
    return bool(_shards_among(weights))


def _with_spare_rows(weight: Tensor, state: Any) -> Any:
    """Lengthen a piece of optimizer state from release 0.1, whose ZCH shards had no spare rows."""
    for shard in _shards_among([weight]):
        spare = table_of(shard).spare if isinstance(shard, TableModule) else 0
        if spare and is_per_row(state, (len(weight) - spare, weight.shape[1])):
            return resized(state, len(weight))
    return state


def _clip_grad_norm(
    original: Callable[..., Tensor],
    parameters: Any,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not _has_shards(weights):  # an empty generator goes on as it is, for torch to warn of
        return original(weights or parameters, max_norm, norm_type, error_if_nonfinite, foreach)
    total = _checked(_gradient_norm(weights, float(norm_type), {}), error_if_nonfinite)
    for is_plain in (True, False):  # a foreach op refuses a list that has both plain tensors and DTensors
        if own := [weight for weight in weights if (local_of(weight) is weight) == is_plain]:
            nn.utils.clip_grads_with_norm_(own, max_norm, total, foreach)
    return total


def _get_total_norm(
    original: Callable[..., Tensor],
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    owners: dict[int, Any] = _shards_by_weight()
    owners |= {id(s.weight.grad): s for s in SHARDS if s.weight.grad is not None}
    shards = [owners.get(id(tensor)) for tensor in tensors]
    found = [shard for shard in shards if shard is not None]
    if not found:
        return original(tensors, norm_type, error_if_nonfinite, foreach)
    everywhere = {s._ranks.group for s in found if len(s._layout.holders) == s._ranks.size}
    if any(shard._ranks.group not in everywhere for shard in found):
        raise RuntimeError(
            "get_total_norm was given part of a table that some ranks do not hold, and those cannot know to "
            "join in; use torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm), which returns the "
            "whole model's norm and takes max_norm=math.inf"
        )
    parts: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    # The others go first, since which shards have a gradient, and so their order, may differ by rank.
    for tensor, shard in sorted(zip(tensors, shards, strict=True), key=lambda pair: pair[1] is not None):
        if shard is None:
            groups, local = _spread(tensor)
            parts[groups].append(local)
        else:
            parts[(shard._ranks.group,)].extend([tensor] * shard._is_holder)
    return _checked(_norm(parts, float(norm_type), found[0].weight), error_if_nonfinite)


def _gradient_norm(weights: Sequence[Tensor], order: float, declared: Mapping[Any, list[Tensor]]) -> Tensor:
    """Return the norm that the unsharded model's gradient would have, with the same bits on every rank."""
    shards = _shards_among(weights)
    groups = {id(weight): own for own, members in declared.items() for weight in members}
    groups |= {id(shard.weight): (shard._ranks.group,) for shard in shards}
    parts: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    for weight in weights:
        if id(weight) in groups:  # a rank that has no gradient for a table still takes part
            parts[groups[id(weight)]] += [] if weight.grad is None else [local_of(weight.grad)]
        elif weight.grad is not None:
            own, local = _spread(weight.grad)
            parts[own].append(local)
    return _norm(parts, order, shards[0].weight)


def _spread(tensor: Any) -> tuple[tuple[Any, ...], Tensor]:
    """Return the process groups over which a tensor that is no table's is spread, and this rank's part."""
    if local_of(tensor) is tensor:
        return (), tensor
    if any(placement.is_partial() for placement in tensor.placements):
        return (), tensor.full_tensor()
    split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(map(tensor.device_mesh.get_group, split)), local_of(tensor)


@torch.no_grad()
def _norm(parts: Mapping[tuple[Any, ...], list[Tensor]], order: float, like: Tensor) -> Tensor:
    """Return the norm of all the tensors, given by the process groups over which they are spread."""
    if not order > 0:
        raise ValueError(f"norm_type must be above 0 for a model with sharded tables, got {order}")
    dtype = torch.promote_types(like.dtype, torch.float32)
    norm, zero = functools.partial(torch.linalg.vector_norm, ord=order), torch.zeros((), device=like.device)

    def joined(norms: Iterable[Tensor]) -> Tensor:
        return norm(torch.stack([each.to(like.device, dtype) for each in (zero, *norms)]))

    norms = []
    for groups, tensors in parts.items():
        values = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
        own = joined(norm(each) for each in values if each.numel())
        for group in groups:  # a gather, since a reduction by MAX may lose a NaN, and powers may overflow
            own = joined(Ranks(group).gather_tensors(own))
        norms.append(own)
    return joined(norms)


def _checked(total: Tensor, error_if_nonfinite: bool) -> Tensor:
    if error_if_nonfinite and not math.isfinite(total):
        raise RuntimeError(
            f"the gradients' total norm is non-finite ({total.item()}), so they cannot be clipped; "
            "pass error_if_nonfinite=False to scale them by it anyway"
        )
    return total


def _share_overflow(weights: list[Tensor], flags: dict[torch.device, Tensor]) -> None:
    """An overflow in one rank's shard must skip the step, and lower the scale, on every rank."""
    for group, device in {s._ranks.group: s.weight.device for s in _shards_among(weights)}.items():
        total = sum((flag.to(device) for flag in flags.values()), torch.zeros((), device=device))
        dist.all_reduce(total, group=group)
        flags[device] = total.clamp_(max=1)


def _refuse_lbfgs(optimizer: Optimizer) -> None:
    if _has_shards(tools.weights_of(optimizer)):
        raise RuntimeError(
            "LBFGS takes its direction from all of its parameters, so each rank's shards would lead the "
            "replicas apart; train a sharded model with an optimizer such as lowprec.optim.RowwiseAdagrad"
        )
