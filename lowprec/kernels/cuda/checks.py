"""Checks that copy nothing to the host.

Values are checked by assertions in the kernels. Those mask their indices all the same, so that no
value can take them outside a tensor.
"""

import torch
from torch import Tensor


def check_indices(*tensors: Tensor | None) -> None:
    """Raise unless each tensor is a list of int64."""
    for tensor in tensors:
        if tensor is not None and (tensor.dtype != torch.int64 or tensor.dim() != 1):
            raise TypeError(f"a kernel needs 1-D int64 indices, got {tensor.dim()}-D {tensor.dtype}")


def check_lengths(rows: Tensor, *tensors: Tensor | None) -> None:
    """Raise unless each tensor has an element for each of ``rows``."""
    for tensor in tensors:
        if tensor is not None and tensor.shape != rows.shape:
            raise ValueError(f"{len(rows):,} rows need as many values, got shape {tuple(tensor.shape)}")
