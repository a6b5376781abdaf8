"""A table's gradient as a list of rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.kernels import ops, reference
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream


class Entries(NamedTuple):
    """Entry ``i`` adds ``scales[i] * values[sources[i]]`` to row ``rows[i]``, unless that is negative."""

    rows: Tensor
    values: Tensor
    sources: Tensor | None = None
    scales: Tensor | None = None

    def summed(self, num_rows: int) -> "Entries":
        """Return the same gradient with one entry for each row, in ascending order."""
        if self._requires_grad():
            return Entries(*reference.sum_rows(*self, num_rows))  # for a gradient of this gradient
        return Entries(*ops.sum_rows(*self, num_rows))

    def to_sparse(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Return the gradient as a coalesced sparse tensor."""
        rows, values, *_ = self.summed(shape[0])
        return torch.sparse_coo_tensor(
            rows[None], values.to(dtype), shape, is_coalesced=True, check_invariants=False
        )

    def to_dense(self, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """Return the gradient as a plain tensor."""
        if backend_of(self.rows.device) == "triton" and not self._requires_grad():
            # A step of -1 from zero leaves the sums, and unlike `summed` it does not wait for the device.
            dense = self.values.new_zeros(shape, dtype=dtype)
            ops.sparse_step_(dense, [], *self, Rule.SGD, list(Scalars(lr=-1.0)), new_stream(0), True)
            return dense
        rows, values, *_ = self.summed(shape[0])
        return empty_table(shape, dtype, rows.device).zero_().index_copy_(0, rows, values.to(dtype))

    def _requires_grad(self) -> bool:
        return self.values.requires_grad or (self.scales is not None and self.scales.requires_grad)


def joined(parts: list[Entries]) -> Entries:
    """Return the sum of several gradients."""
    if len(parts) == 1:
        return parts[0]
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
        torch.cat([p.rows for p in parts]), torch.cat([p.values for p in parts]), torch.cat(sources), scales
    )
