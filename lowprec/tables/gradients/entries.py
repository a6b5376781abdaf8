"""Sums of a table's gradient, which is a list of ``Entries``."""

import torch
from torch import Tensor

from lowprec.kernels import ops, reference
from lowprec.kernels.descriptors import Entries
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table, scratch
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import USE_SPARSE_STEP


def summed(entries: Entries, num_rows: int) -> Entries:
    """Return the same gradient with one entry for each row, in ascending order."""
    kernels = reference if _requires_grad(entries) else ops  # for a gradient of this gradient
    return Entries(*kernels.sum_rows(*entries, num_rows))


def as_sparse(entries: Entries, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the gradient as a coalesced sparse tensor."""
    rows, values, *_ = summed(entries, shape[0])
    return torch.sparse_coo_tensor(
        rows[None], values.to(dtype), shape, is_coalesced=True, check_invariants=False
    )


def as_dense(entries: Entries, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return the gradient as a plain tensor."""
    if backend_of(entries.rows.device) == "triton" and not _requires_grad(entries):
        # A step of -1 from zero leaves the sums, and unlike `summed` it does not wait for the device.
        dense = entries.values.new_zeros(shape, dtype=dtype)
        ops.sparse_step_(dense, [], *entries, Rule.SGD, list(Scalars(lr=-1.0)), new_stream(0), True)
        return dense
    if entries.rows.is_cpu:
        check_fits(shape.numel() * dtype.itemsize, "a dense gradient of the table", USE_SPARSE_STEP)
    rows, values, *_ = summed(entries, shape[0])
    return empty_table(shape, dtype, rows.device).zero_().index_copy_(0, rows, values.to(dtype))


def joined(parts: list[Entries]) -> Entries:
    """Return the sum of several gradients."""
    sources, first = [], 0
    for part in parts:
        own = torch.arange(len(part.rows), device=part.rows.device) if part.sources is None else part.sources
        sources.append(own + first)
        first += len(part.values)
    scales = None
    if any(part.scales is not None for part in parts):
        ones = parts[0].rows.new_ones((), dtype=torch.float32)
        scales = torch.cat([ones.expand(len(p.rows)) if p.scales is None else p.scales for p in parts])
    return Entries(
        torch.cat([p.rows for p in parts]), _stacked([p.values for p in parts]), torch.cat(sources), scales
    )


def is_among(rows: Tensor, others: Tensor) -> Tensor:
    """Return which of ``rows`` are rows of ``others``. Unlike ``torch.isin``, it waits for no device."""
    ordered, rows = others.sort().values, rows.contiguous()
    return (torch.searchsorted(ordered, rows) < torch.searchsorted(ordered, rows, right=True)) & (rows >= 0)


def _stacked(blocks: list[Tensor]) -> Tensor:
    if not all(
        type(b) is Tensor and b.is_cpu and b.dtype is torch.float32 and not b.requires_grad for b in blocks
    ):
        return torch.cat(blocks)
    rows, width = sum(map(len, blocks)), blocks[0].shape[1]
    return torch.cat(blocks, out=scratch((rows, width), torch.float32))


def _requires_grad(entries: Entries) -> bool:
    return entries.values.requires_grad or (entries.scales is not None and entries.scales.requires_grad)
