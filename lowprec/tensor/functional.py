"""``F.embedding`` and ``F.embedding_bag`` on an ``SRTensor``, through the lookup kernels.

Whatever is passed over here reaches torch's own ops, which ``reads`` handles.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.distributed.max_norm import note_rescaled
from lowprec.integrations.autograd import are_transforms_active, is_in_dual_level
from lowprec.integrations.tensors import tracing_state
from lowprec.kernels.groups import checked_rows
from lowprec.tables.lookups.bags import as_bags, check_ids, lone_batch
from lowprec.tables.lookups.group import TableGroup
from lowprec.tables.optimizer_state import is_part_of_rows
from lowprec.tensor.handlers import overrides
from lowprec.tensor.subclass import SRTensor


@overrides(F.embedding)
def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if max_norm is not None and type(input) is Tensor and not are_transforms_active():
        note_rescaled(weight, input)
    if scale_grad_by_freq or not _is_plain_lookup(input, weight):
        return NotImplemented
    check_ids(input, weight.device)
    batch, group = lone_batch(input), TableGroup.alone(weight, None, sparse)
    if padding_idx is None and max_norm is None:
        (vectors,) = group.read_ids(batch)
    else:
        rows, unpadded = _rows(batch.ids, weight, padding_idx, max_norm, norm_type)
        (vectors,) = group.read(batch._replace(ids=rows), unpadded)
    return vectors if input.dim() == 1 else vectors.view(*input.shape, weight.shape[1])


@overrides(F.embedding_bag)
def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    if max_norm is not None and type(input) is Tensor and not are_transforms_active():
        note_rescaled(weight, input)
    if scale_grad_by_freq or not _is_plain_lookup(input, weight):
        return NotImplemented
    bags = as_bags(input, offsets, per_sample_weights, mode, include_last_offset, weight.device)
    group = TableGroup.alone(weight, mode, sparse)
    if padding_idx is None and max_norm is None:
        return group.read_ids(bags)[0]
    return group.read(bags._replace(ids=_rows(bags.ids, weight, padding_idx, max_norm, norm_type)[1]))[0]


def _is_plain_lookup(ids: Tensor, weight: Tensor) -> bool:
    is_transformed = are_transforms_active() or tracing_state() or is_in_dual_level()
    if is_transformed or type(ids) is not Tensor or not isinstance(weight, SRTensor):
        return False
    return (
        weight.dim() == 2
        and weight.dtype != torch.float64
        and type(weight.stored) is Tensor
        and not weight.is_meta
        and not is_part_of_rows(weight)
    )


def _rows(
    ids: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> tuple[Tensor, Tensor]:
    """Return a checked copy of ``ids``, and the same without padding. Apply ``max_norm`` to them."""
    num_rows = weight.shape[0]
    rows = checked_rows(ids, num_rows)
    if padding_idx is not None and not -num_rows <= padding_idx < num_rows:
        raise ValueError(f"padding_idx={padding_idx} is out of range for a table of {num_rows:,} rows")
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), rows, max_norm, norm_type)
    return rows, rows if padding_idx is None else rows.masked_fill(rows == padding_idx % num_rows, -1)
