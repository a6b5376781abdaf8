"""Making tools that see only one rank's parameters act on the whole model, or refuse.

A shard's weight is an ordinary parameter, which torch takes to be the same on every rank.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowprec.distributed import rank_local
from lowprec.distributed.ddp_tables import watch_ddp
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import SHARDS, Shard, shards_among
from lowprec.integrations.clipping import AllGradients, after_overflow_check, join_gradients
from lowprec.integrations.compiler import disable_dynamo
from lowprec.integrations.dtensor import local_of
from lowprec.integrations.in_backward import optimizers_of
from lowprec.integrations.optimizer_hooks import watch_loads, weights_of
from lowprec.integrations.patching import once
from lowprec.tables.gradients.row_gradient import GradientParts, row_gradient
from lowprec.tables.store import RowStore

_Groups = tuple["dist.ProcessGroup | None", ...]


def watch_shard(shard: Shard) -> None:
    """Have clipping, loss scaling, DDP and optimizers know that ``shard`` differs by rank."""
    once(join_gradients, _joined)
    once(after_overflow_check, _share_overflow)
    once(register_optimizer_step_pre_hook, _before_step)
    once(watch_loads, rank_local.after_load)
    watch_ddp()
    SHARDS.add(shard)


def give_empty_gradients(shards: Iterable[Shard]) -> None:
    """Give a gradient of zeros to each shard that holds no rows, so that its rank joins in clipping."""
    for shard in shards:
        if (weight := shard.weight).requires_grad and weight.grad is None and not optimizers_of(weight):
            empty = row_gradient(
                weight.shape, weight.dtype, weight.device, GradientParts(None, 0, None, lambda: None)
            )
            is_lazy = RowStore.of(weight).stepper() is not None
            weight.grad = empty if is_lazy else empty.to_sparse() if shard.sparse else empty.to_dense()


def norm_and_gradients(
    weights: Sequence[Tensor], order: float, declared: Mapping[_Groups, list[Tensor]]
) -> tuple[Tensor, list[Tensor]]:
    """Return the norm that the unsharded model's gradient would have, and this rank's gradients.

    ``declared`` has other weights that differ by rank, by the groups over which they are spread.
    """
    shards = shards_among(weights)
    groups = {id(weight): own for own, members in declared.items() for weight in members}
    groups |= {id(shard.weight): (shard._ranks.group,) for shard in shards}
    parts: dict[_Groups, list[Tensor]] = defaultdict(list)
    for weight in weights:
        if id(weight) in groups:  # a rank that has no gradient for a table still takes part
            parts[groups[id(weight)]] += [] if weight.grad is None else [local_of(weight.grad)]
        elif weight.grad is not None:
            own, local = _spread(weight.grad)
            parts[own].append(local)
    total = _norm(parts, order, shards[0].weight)
    return total, [local_of(weight.grad) for weight in weights if weight.grad is not None] or [total.clone()]


def _joined(tensors: list[Tensor]) -> AllGradients | None:
    """Return gradients or weights as one, if any of them is a shard's."""
    owners = {id(own): shard for shard in SHARDS for own in (shard.weight, shard.weight.grad)}
    shards = [owners.get(id(tensor)) for tensor in tensors]
    if (first := next(filter(None, shards), None)) is None:
        return None

    def norm(order: float) -> Tensor:
        parts: dict[_Groups, list[Tensor]] = defaultdict(list)
        for tensor, shard in zip(tensors, shards, strict=True):
            groups, local = _spread(tensor) if shard is None else ((shard._ranks.group,), tensor)
            parts[groups] += [local] * (shard is None or shard._is_holder)
        return _norm(parts, order, first.weight)

    return AllGradients([local_of(tensor) for tensor in tensors], norm)


def _spread(tensor: Any) -> tuple[_Groups, Tensor]:
    """Return the process groups over which a tensor that is no table's is spread, and this rank's part."""
    if local_of(tensor) is tensor:
        return (), tensor
    if any(placement.is_partial() for placement in tensor.placements):
        return (), tensor.full_tensor()
    split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    return tuple(map(tensor.device_mesh.get_group, split)), local_of(tensor)


@torch.no_grad()
def _norm(parts: Mapping[_Groups, list[Tensor]], order: float, like: Tensor) -> Tensor:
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


def _share_overflow(optimizer: Optimizer, flags: dict[torch.device, Tensor]) -> None:
    """An overflow in one rank's shard must skip the step, and lower the scale, on every rank."""
    shards = shards_among(weights_of(optimizer))
    for group, device in {shard._ranks.group: shard.weight.device for shard in shards}.items():
        total = sum((flag.to(device) for flag in flags.values()), torch.zeros((), device=device))
        dist.all_reduce(total, group=group)
        flags[device] = total.clamp_(max=1)


@disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    rank_local.watch_optimizer(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS) and shards_among(weights_of(optimizer)):
        raise RuntimeError(
            "LBFGS takes its direction from all of its parameters, so each rank's shards would lead the "
            "replicas apart; train a sharded model with an optimizer such as lowprec.optim.RowwiseAdagrad"
        )
