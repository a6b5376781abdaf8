"""Checks that copy nothing to the host.

A value is checked by an assertion on the device, queued ahead of the kernel that uses it.
Kernels mask their indices all the same, so that no value can take them outside a tensor.
"""

import torch
from torch import Tensor

from lowprec.compat.tensors import assert_on_device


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


def assert_rows(rows: Tensor, num_rows: int) -> None:
    """Assert that no row is past the end. A negative one is no row."""
    if rows.numel():
        assert_on_device(rows.max() < num_rows, f"a row is out of range for a table of {num_rows:,} rows")
