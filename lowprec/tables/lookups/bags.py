"""Checking the input of a lookup, and bringing bags into one form."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.integrations.autograd import num_dispatch_modes
from lowprec.kernels import ops
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.devices import backend_of

MODES = ("sum", "mean", "max")


def lone_batch(ids: Tensor, offsets: Tensor | None = None, weights: Tensor | None = None) -> Batch:
    """Return checked ids as the batch of one feature."""
    if not (ids.dtype is torch.int64 and ids.dim() == 1 and ids.is_contiguous()):
        ids = ids.long().contiguous().view(-1)
    count = ids.shape[0]
    return Batch(ids, offsets, weights, (0, count), (0, count if offsets is None else offsets.shape[0] - 1))


def selected(batch: Batch, features: Sequence[int]) -> Batch:
    """Return some of a batch's features, in the order given."""
    if features == (everything := range(len(batch.id_starts) - 1)) or features == list(everything):
        return batch

    def pick(values: Tensor, starts: Sequence[int]) -> tuple[Tensor, list[int]]:
        sizes = [end - start for start, end in pairwise(starts)]
        parts = values.split_with_sizes(sizes)
        return torch.cat([parts[f] for f in features]), [0, *accumulate(sizes[f] for f in features)]

    ids, id_starts = pick(batch.ids, batch.id_starts)
    weights = None if batch.weights is None else pick(batch.weights, batch.id_starts)[0]
    if batch.offsets is None:
        return Batch(ids, None, weights, id_starts, id_starts)
    sizes, bag_starts = pick(batch.offsets.diff(), batch.bag_starts)
    return Batch(ids, F.pad(sizes.cumsum(0), (1, 0)), weights, id_starts, bag_starts)


def joined_batches(batches: Sequence[Batch]) -> Batch:
    """Return batches of one feature each as one batch. Either all of them have weights, or none."""
    ids = torch.cat([batch.ids for batch in batches])
    id_starts = [0, *accumulate([batch.id_starts[1] for batch in batches])]
    if all(batch.offsets is None for batch in batches):
        return Batch(ids, None, None, id_starts, id_starts)
    ends = [
        torch.arange(first + 1, end + 1, device=ids.device)
        if batch.offsets is None
        else batch.offsets[1:] + first
        for batch, (first, end) in zip(batches, pairwise(id_starts), strict=True)
    ]
    weights = [batch.weights for batch in batches if batch.weights is not None]
    bag_starts = [0, *accumulate([batch.bag_starts[1] for batch in batches])]
    return Batch(
        ids,
        torch.cat([ids.new_zeros(1), *ends]),
        torch.cat(weights) if weights else None,
        id_starts,
        bag_starts,
    )


def offsets_of(lengths: Tensor, firsts: Sequence[int]) -> tuple[Tensor, list[int], bool]:
    """Return the offsets of bags on the CPU, those of the bags ``firsts``, and whether each has one id."""
    if _suits_kernel(lengths, torch.int32) and backend_of(lengths.device) == "cpu":
        offsets, starts, least, most = ops.load("cpu").offsets_of(lengths, firsts)
    else:
        sizes = lengths.cpu().numpy()
        least, most = sizes.min(initial=1), sizes.max(initial=1)
        offsets = torch.zeros(len(sizes) + 1, dtype=torch.int64, device="cpu")
        np.cumsum(sizes.astype(np.int64), out=offsets.numpy()[1:])
        starts = offsets.numpy()[firsts].tolist()
    if least < 0:
        raise ValueError(f"lengths must not be negative, got {least}")
    if int(most) * offsets.numel() >> 63:  # their sum could wrap round to the number of ids
        raise ValueError(f"lengths holds {most}, which is too long for a bag")
    return offsets, starts, least == most


def check_ids(ids: Tensor, device: torch.device | None, name: str = "input") -> None:
    """Raise unless ``ids`` is a dense integer tensor, on ``device`` if one is given."""
    if not isinstance(ids, Tensor) or ids.dtype not in (torch.int64, torch.int32, torch.uint64):
        got = ids.dtype if isinstance(ids, Tensor) else type(ids).__name__
        reason = (
            ": a float cannot hold every id" if isinstance(ids, Tensor) and ids.is_floating_point() else ""
        )
        raise TypeError(f"{name} must be an int64 or int32 tensor, or a uint64 one; got {got}{reason}")
    if ids.layout != torch.strided or ids.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got layout {ids.layout}")
    if device is not None and ids.device != device:
        raise ValueError(f"{name} is on {ids.device} but the table is on {device}; move it there")


def check_mode(mode: str) -> None:
    """Raise unless ``mode`` is a way to pool."""
    if mode not in MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', got {mode!r}")


def as_bags(
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    include_last_offset: bool,
    device: torch.device,
    keep_offsets: bool = False,
) -> Batch:
    """Check the arguments of ``nn.EmbeddingBag.forward``.

    Unless ``keep_offsets``, the batch may have none if each bag's vector is just that of its one id.
    """
    check_mode(mode)
    may_drop = not keep_offsets and weights is None and mode != "max"
    if isinstance(ids, Tensor) and ids.is_nested and offsets is None:
        if weights is not None and not weights.is_nested:
            raise ValueError("per_sample_weights must be a nested tensor, since input is one")
        nested: Any = ids
        values = None if weights is None else weights.values()
        return as_bags(nested.values(), nested.offsets(), values, mode, True, device, keep_offsets)
    check_ids(ids, device)
    if weights is not None:
        _check_weights(weights, ids, mode)
        weights = weights.reshape(-1).resolve_neg().contiguous()
    if ids.dim() == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input is 2-D, since each row is then a bag")
        if may_drop and ids.shape[1] == 1 and ids.is_cpu:
            return lone_batch(ids)
        return lone_batch(ids, torch.arange(len(ids) + 1, device=device) * ids.shape[1], weights)
    if ids.dim() != 1:
        raise ValueError(f"input must be 1-D or 2-D, got shape {tuple(ids.shape)}")
    if offsets is None:
        raise ValueError("offsets must be given when input is 1-D, to say where each bag starts")
    check_ids(offsets, device, "offsets")
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, got shape {tuple(offsets.shape)}")
    closed, are_single = _closed(offsets, ids.numel(), include_last_offset)
    return lone_batch(ids, None if may_drop and are_single else closed, weights)


def _closed(offsets: Tensor, count: int, include_last_offset: bool) -> tuple[Tensor, bool]:
    """Return a checked copy of ``offsets`` that ends with ``count``, and True if each bag has one id."""
    if backend_of(offsets.device) == "triton" and offsets.numel():
        return ops.load("triton").closed_offsets(offsets, count, include_last_offset), False
    if _suits_kernel(offsets):
        closed, are_single = ops.load("cpu").copied_offsets(offsets, count, include_last_offset)
        if closed is not None:
            return closed, are_single
    given = offsets.cpu().numpy()
    bounds = np.empty(len(given) + (not include_last_offset), np.int64)
    bounds[-1:] = count
    bounds[: len(given)] = given
    if not len(bounds):
        raise ValueError("offsets is empty, but include_last_offset=True needs it to end with len(input)")
    if bounds[0] != 0:
        raise ValueError(f"offsets must start with 0, got {bounds[0] if len(given) else 'no offsets'}")
    if bounds[-1] != count or np.count_nonzero(bounds[1:] < bounds[:-1]):
        if given.max() > count:
            raise ValueError(f"offsets holds {given.max()}, but input has only {count} ids")
        if len(falls := np.flatnonzero(given[1:] < given[:-1])):
            i = falls[0] + 1
            raise ValueError(
                f"offsets must not decrease, but offsets[{i}] is {given[i]}, after {given[i - 1]}"
            )
        raise ValueError(
            f"with include_last_offset=True, offsets must end with len(input), {count}; got {given[-1]}"
        )
    return torch.from_numpy(bounds).to(offsets.device), False


def _suits_kernel(values: Tensor, *other_dtypes: torch.dtype) -> bool:
    is_plain = type(values) is Tensor and values.is_cpu and not num_dispatch_modes()
    return (
        is_plain
        and values.dtype in (torch.int64, *other_dtypes)
        and values.is_contiguous()
        and not values.is_neg()
    )


def _check_weights(weights: Tensor, ids: Tensor, mode: str) -> None:
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', got mode={mode!r}")
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        got = getattr(weights, "dtype", type(weights).__name__)
        raise TypeError(f"per_sample_weights must be a floating-point tensor, got {got}")
    if weights.shape != ids.shape or weights.device != ids.device:
        raise ValueError(
            f"per_sample_weights must have input's shape and device, {tuple(ids.shape)} on {ids.device}; "
            f"got {tuple(weights.shape)} on {weights.device}"
        )
