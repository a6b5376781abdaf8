"""A frozen table's checked lookups, as functions that TorchScript compiles and ``torch.fx`` leaves whole."""

from typing import Any

import torch
from torch import Tensor

from lowprec.serving import mapping, rows
from lowprec.serving.capture import guarded, is_captured
from lowprec.serving.mapping import Form


def look_up(
    arrays: list[Tensor],
    form: Form,
    line: list[Tensor],
    ids: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Tensor:
    """Return a float32 vector for each id, or for each bag if there are ``offsets``, which are checked."""
    found = mapping.rows_of(arrays, form, line, ids)
    if offsets is None:
        return rows.read(arrays[1], form.width, form.bits, found)
    return rows.pool(arrays[1], form.width, form.bits, found, offsets, weights, form.mode)


def line_of(arrays: list[Tensor], form: Form, number: int, ids: Tensor) -> list[Tensor]:
    """Return the layout's words for one table."""
    return mapping.lines_of(arrays, form, ids.new_full([1], number), ids)


def embedding(arrays: list[Tensor], form: Form, number: int, input: Tensor, like: Tensor) -> Tensor:
    """As ``nn.Embedding``, with the dtype of ``like``."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
        if getattr(input, "layout", None) == torch.jagged:
            nested: Any = torch.nested
            jagged: Any = input
            values = embedding(arrays, form, number, jagged.values(), like)
            return nested.nested_tensor_from_jagged(values, jagged.offsets(), jagged.lengths())
    ids = flat_ids(input, "input")
    vectors = look_up(arrays, form, line_of(arrays, form, number, ids), ids, None, None)
    shape = list(input.size())
    shape.append(form.width)
    return vectors.reshape(shape).to(like.dtype)


def embedding_bag(
    arrays: list[Tensor],
    form: Form,
    number: int,
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    is_closed: bool,
    like: Tensor,
) -> Tensor:
    """As ``nn.EmbeddingBag``, with the dtype of ``like``. ``is_closed`` is ``include_last_offset``."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if getattr(input, "is_nested", False) and offsets is None:
            jagged: Any = input
            input, offsets, is_closed = jagged.values(), jagged.offsets(), True
            weights = weights.values() if weights is not None and weights.is_nested else weights
    ids = flat_ids(input, "input")
    if weights is not None:
        weights = flat_weights(weights, input, form.mode)
    if input.dim() == 2:
        if offsets is not None:
            raise ValueError("offsets must be None when input is 2-D, since each row is then a bag")
        bounds = torch.arange(input.size(0) + 1, device=ids.device) * input.size(1)
    elif input.dim() != 1:
        raise ValueError(f"input must be 1-D or 2-D, got {input.dim()}-D")
    elif offsets is None:
        raise ValueError("offsets must be given when input is 1-D, to say where each bag starts")
    else:
        bounds = _closed(offsets, ids.size(0), is_closed)
    return look_up(arrays, form, line_of(arrays, form, number, ids), ids, bounds, weights).to(like.dtype)


def contains(arrays: list[Tensor], form: Form, number: int, input: Tensor) -> Tensor:
    """Return whether each id has a row."""
    ids = flat_ids(input, "ids")
    return (mapping.own_rows(arrays, line_of(arrays, form, number, ids), ids) != arrays[1].size(0) - 1).view(
        input.size()
    )


def flat_ids(ids: Tensor, name: str) -> Tensor:
    """Return integers as 1-D int64, and refuse anything else."""
    if not isinstance(ids, Tensor):
        raise TypeError(f"{name} must be an int64 or int32 tensor, got {type(ids).__name__}")
    if ids.dtype not in [torch.int64, torch.int32, torch.uint64]:
        raise TypeError(f"{name} must be an int64 or int32 tensor, or a uint64 one; got {ids.dtype}")
    return ids.flatten().long()


def flat_weights(weights: Tensor, ids: Tensor, mode: str) -> Tensor:
    """Return a checked weight for each id."""
    if mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode='sum', got mode='{mode}'")
    if not weights.is_floating_point():
        raise TypeError(f"per_sample_weights must be a floating-point tensor, got {weights.dtype}")
    if not torch.jit.is_tracing() and weights.size() != ids.size():
        raise ValueError(
            f"per_sample_weights must have the ids' shape, {list(ids.size())}; got {list(weights.size())}"
        )
    return weights.flatten()


def _closed(offsets: Tensor, count: int, is_closed: bool) -> Tensor:
    """Return checked offsets that end with ``count``. torch's fused bags trust theirs."""
    given = flat_ids(offsets, "offsets")
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, got {offsets.dim()}-D")
    padded = torch.cat([given.new_zeros([1]), given, given.new_ones([1]) * count])
    faults = (padded[1:] < padded[:-1]).sum() + (padded[1] != 0).long()
    if is_closed:
        faults = faults + (padded[-2] != padded[-1]).long()
    bounds = given if is_closed else padded[1:]
    if is_captured():
        return guarded(bounds, faults)
    if bool(faults) or bounds.size(0) == 0:
        end = "end with" if is_closed else "not pass"
        raise ValueError(f"offsets must start with 0, never decrease, and {end} the number of ids, {count}")
    return bounds
