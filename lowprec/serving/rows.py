"""A frozen table's vectors, at their stored size, and the reading and pooling of them."""

from typing import Any, Final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lowprec.compat.exporting import describe_fused_bag
from lowprec.kernels.reference.scaled import INT4
from lowprec.serving.capture import after_zero, is_for_onnx
from lowprec.serving.decoding import decode_int4, decode_int8

_CODE_BITS = {torch.int8: 8, INT4: 4}


class Rows(nn.Module):
    """Reads rows as float32. The last row holds zeros, and stands for no row."""

    stored: Tensor
    width: Final[int]
    code_bits: Final[int]  # 0 where the rows are floats

    def __init__(self, stored: Tensor, dtype: torch.dtype, width: int) -> None:
        super().__init__()
        self.register_buffer("stored", stored)
        self.width, self.code_bits = width, _CODE_BITS.get(dtype, 0)
        self._prepare_exporters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._prepare_exporters()

    def forward(self, rows: Tensor) -> Tensor:
        """Return a vector for each of the 1-D ``rows``."""
        if self._is_fused():
            return self._fused_sum(rows, torch.arange(rows.size(0) + 1, device=rows.device), None)
        stored = self.stored.index_select(0, rows)
        if self.code_bits == 8:
            return decode_int8(stored)
        return decode_int4(stored, self.width) if self.code_bits == 4 else stored.float()

    def pool(self, rows: Tensor, offsets: Tensor, weights: Tensor | None, mode: str) -> Tensor:
        """Return a vector for each bag, leaving out absent rows. ``offsets`` runs from 0 to ``len(rows)``."""
        absent = self.stored.size(0) - 1
        if weights is not None:
            weights = weights.float().masked_fill(rows == absent, 0.0)  # zero times infinity is not zero
        if mode == "sum":
            return self._sum(rows, offsets, weights)
        is_present = rows != absent
        totals = after_zero(is_present.long()).cumsum(0).index_select(0, offsets)
        counts = (totals[1:] - totals[:-1]).unsqueeze(1)
        if mode == "mean":
            return self._sum(rows, offsets, None) / counts.clamp(min=1).float()
        vectors = self.forward(rows).masked_fill(~is_present.unsqueeze(1), float("-inf"))
        return _reduce(vectors, offsets, None, "max").masked_fill(counts == 0, 0.0)

    def extra_repr(self) -> str:
        dtype = f"torch.int{self.code_bits}" if self.code_bits else self.stored.dtype
        return f"{len(self.stored) - 1}, {self.width}, dtype={dtype}"

    def _sum(self, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        if self._is_fused():
            return self._fused_sum(rows, offsets, weights)
        if self.stored.dtype == torch.float32 and not is_for_onnx():
            return F.embedding_bag(
                rows, self.stored, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
            )
        # On 16-bit rows, torch's bag would round each sum to 16 bits.
        return _reduce(self.forward(rows), offsets, weights, "sum")

    def _is_fused(self) -> bool:
        return self.code_bits == 8 and self.stored.is_cpu and not is_for_onnx()

    def _fused_sum(self, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            self.stored,
            rows.contiguous(),
            offsets.contiguous(),
            per_sample_weights=None if weights is None else weights.contiguous(),
            include_last_offset=True,
        )

    def _prepare_exporters(self) -> None:
        if self.code_bits == 8:
            describe_fused_bag(_unfused_sum)


def _unfused_sum(packed: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    return _scatter(decode_int8(packed.index_select(0, rows)), offsets, weights, "sum")


def _reduce(vectors: Tensor, offsets: Tensor, weights: Tensor | None, mode: str) -> Tensor:
    """Return the sum or the max of each run of ``vectors``."""
    if is_for_onnx():  # there, a bag is a loop, which is slow and fails on an empty batch
        return _scatter(vectors, offsets, weights, mode)
    places = torch.arange(vectors.size(0), device=vectors.device)
    return F.embedding_bag(
        places, vectors, offsets, mode=mode, per_sample_weights=weights, include_last_offset=True
    )


def _scatter(vectors: Tensor, offsets: Tensor, weights: Tensor | None, mode: str) -> Tensor:
    count, shape = vectors.size(0), [offsets.size(0) - 1, vectors.size(1)]
    starts = offsets.new_zeros([count + 1]).scatter_add(0, offsets, torch.ones_like(offsets))
    bags = (starts.cumsum(0)[:-1] - 1).unsqueeze(1).expand_as(vectors)
    if mode == "max":
        return vectors.new_full(shape, float("-inf")).scatter_reduce(0, bags, vectors, "amax")
    return vectors.new_zeros(shape).scatter_add(
        0, bags, vectors if weights is None else vectors * weights.unsqueeze(1)
    )
