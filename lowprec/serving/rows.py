"""Reading and pooling a bank's rows as float32. Its last row holds zeros, and stands for no row."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.integrations.exporting import describe_fused_bag
from lowprec.serving.capture import after_zero, is_captured, is_for_onnx, runs_of
from lowprec.serving.decoding import decode_int4, decode_int8, int4_as_int8

_PIECE_ELEMENTS = 2**19  # that many decoded values stay in the processor's cache


def read(stored: Tensor, width: int, bits: int, rows: Tensor) -> Tensor:
    """Return a vector for each of the 1-D ``rows``. ``bits`` are those of a code, or 0 for floats."""
    if _is_fused(stored, bits):
        return _fused_sum(stored, rows, torch.arange(rows.size(0) + 1, device=rows.device), None)
    return decoded(stored.index_select(0, rows), width, bits)


def decoded(some: Tensor, width: int, bits: int) -> Tensor:
    """Return stored rows as the live table reads them. The fused op may differ in the last bit."""
    if bits == 8:
        return decode_int8(some)
    return decode_int4(some, width) if bits == 4 else some.float()


def pool(
    stored: Tensor, width: int, bits: int, rows: Tensor, offsets: Tensor, weights: Tensor | None, mode: str
) -> Tensor:
    """Return a vector for each bag, leaving out absent rows. ``offsets`` runs from 0 to ``len(rows)``."""
    absent = stored.size(0) - 1
    if weights is not None:
        weights = weights.float().masked_fill(rows == absent, 0.0)  # zero times infinity is not zero
    if mode == "sum":
        return _sum(stored, width, bits, rows, offsets, weights)
    is_present = rows != absent
    totals = after_zero(is_present.long()).cumsum(0).index_select(0, offsets)
    counts = (totals[1:] - totals[:-1]).unsqueeze(1)
    if mode == "mean":
        return _sum(stored, width, bits, rows, offsets, None) / counts.clamp(min=1).float()
    vectors = read(stored, width, bits, rows).masked_fill(~is_present.unsqueeze(1), float("-inf"))
    return _reduce(vectors, offsets, None, "max").masked_fill(counts == 0, 0.0)


def prepare_exporters() -> None:
    """Tell them of the op that reads int8 rows."""
    describe_fused_bag(_unfused_sum)


def _sum(
    stored: Tensor, width: int, bits: int, rows: Tensor, offsets: Tensor, weights: Tensor | None
) -> Tensor:
    if _is_fused(stored, bits):
        return _fused_sum(stored, rows, offsets, weights)
    if stored.dtype == torch.float32 and not is_for_onnx():
        return F.embedding_bag(
            rows, stored, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
        )
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only a branch with this one test)
        if stored.is_cpu and not is_captured():
            return _sum_in_pieces(stored, width, bits, rows, offsets, weights)
    # On 16-bit rows, torch's bag would round each sum to 16 bits.
    return _reduce(read(stored, width, bits, rows), offsets, weights, "sum")


def _sum_in_pieces(
    stored: Tensor, width: int, bits: int, rows: Tensor, offsets: Tensor, weights: Tensor | None
) -> Tensor:
    def piece(rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        if bits != 4:
            return _reduce(read(stored, width, bits, rows), offsets, weights, "sum")
        places, parts = (
            torch.arange(len(rows), device=rows.device),
            int4_as_int8(stored.index_select(0, rows)),
        )
        return torch.cat([_fused_sum(part, places, offsets, weights) for part in parts], 1)[:, :width]

    most = _PIECE_ELEMENTS * (4 if bits else 1) // width + 1
    if len(rows) <= most:
        return piece(rows, offsets, weights).contiguous()
    cuts = torch.searchsorted(offsets, torch.arange(0, len(rows), most, device=rows.device)).tolist()
    sums = []
    for first, end in pairwise(sorted({*cuts, len(offsets) - 1})):
        own = slice(int(offsets[first]), int(offsets[end]))
        sums.append(
            piece(rows[own], offsets[first : end + 1] - own.start, None if weights is None else weights[own])
        )
    return torch.cat(sums)


def _is_fused(stored: Tensor, bits: int) -> bool:
    return bits == 8 and stored.is_cpu and not is_for_onnx()


def _fused_sum(stored: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
    return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
        stored,
        rows.contiguous(),
        offsets.contiguous(),
        per_sample_weights=None if weights is None else weights.contiguous(),
        include_last_offset=True,
    )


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
    shape = [offsets.size(0) - 1, vectors.size(1)]
    bags = runs_of(offsets, vectors.size(0)).unsqueeze(1).expand_as(vectors)
    if mode == "max":
        return vectors.new_full(shape, float("-inf")).scatter_reduce(0, bags, vectors, "amax")
    return vectors.new_zeros(shape).scatter_add(
        0, bags, vectors if weights is None else vectors * weights.unsqueeze(1)
    )
