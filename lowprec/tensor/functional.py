"""``F.embedding`` and ``F.embedding_bag`` on an ``SRTensor``, through the lookup kernels.

Whatever is passed over here reaches torch's own ops, which ``reads`` handles.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels.devices import backend_of
from lowprec.tensor import lookup
from lowprec.tensor.bags import as_bags, check_ids
from lowprec.tensor.subclass import SRTensor, overrides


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
    if scale_grad_by_freq or not _is_plain_lookup(input, weight):
        return NotImplemented
    check_ids(input, weight.device)
    rows, unpadded = _rows(input.reshape(-1), weight, padding_idx, max_norm, norm_type)
    return lookup.gather(weight, lookup.Rows(rows, unpadded, sparse)).view(*input.shape, weight.shape[1])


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
    if scale_grad_by_freq or not _is_plain_lookup(input, weight):
        return NotImplemented
    bags = as_bags(input, offsets, per_sample_weights, mode, include_last_offset, weight.device)
    _, rows = _rows(bags.ids, weight, padding_idx, max_norm, norm_type)
    return lookup.pool(weight, lookup.Rows(rows, rows, sparse), bags.offsets, bags.weights, mode)


def _is_plain_lookup(ids: Tensor, weight: Tensor) -> bool:
    is_transformed = torch._C._are_functorch_transforms_active() or torch._C._get_tracing_state()
    if is_transformed or type(ids) is not Tensor or not isinstance(weight, SRTensor):
        return False
    return (
        weight.dim() == 2
        and weight.dtype != torch.float64
        and type(weight.stored) is Tensor
        and not weight.is_meta
    )


def _rows(
    ids: Tensor, weight: Tensor, padding_idx: int | None, max_norm: float | None, norm_type: float
) -> tuple[Tensor, Tensor]:
    """Return a checked copy of ``ids``, and the same without padding. Apply ``max_norm`` to them."""
    num_rows = weight.shape[0]
    rows = ids.to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    if backend_of(rows.device) == "triton":  # asserted on the device, so that the host need not wait
        is_in_range = (rows >= 0) & (rows < num_rows)
        torch._assert_async(is_in_range.all(), f"an index is out of range for a table of {num_rows} rows")
    elif rows.numel():
        least, most = map(int, rows.aminmax())
        if least < 0 or most >= num_rows:
            raise IndexError(
                f"index {least if least < 0 else most} is out of range for a table of {num_rows:,} rows"
            )
    if padding_idx is not None and not -num_rows <= padding_idx < num_rows:
        raise ValueError(f"padding_idx={padding_idx} is out of range for a table of {num_rows:,} rows")
    if max_norm is not None:
        torch.embedding_renorm_(weight.detach(), rows, max_norm, norm_type)
    return rows, rows if padding_idx is None else rows.masked_fill(rows == padding_idx % num_rows, -1)
