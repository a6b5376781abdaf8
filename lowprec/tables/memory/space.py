"""Where a ZCH table's rows and their state go: ordinary memory, untouched memory, or files."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import empty_table
from lowprec.tables.memory import paging
from lowprec.tables.memory.disk import Folder
from lowprec.tables.memory.limits import check_fits

_INDEX_BYTES = 24  # about what a row costs in the index


def is_paged(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether rows stored like this are filled only as they are given out."""
    nbytes = shape[0] * (math.prod(shape[1:]) * dtype.itemsize + _INDEX_BYTES)
    is_here = device.type == "meta" or (device.type == "cpu" and backend_of(device) == "cpu")
    return is_here and nbytes >= paging.PAGED_BYTES


def allocate(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    folder: Folder | None,
    is_lazy: bool = False,
) -> Tensor:
    """Return a tensor with an entry for each row. Its contents are for the caller to write.

    On the CPU it is untouched if it is large, or ``is_lazy`` as the rest of its table is.
    """
    if folder is not None:
        check_on_cpu(device)
    if folder is not None and device.type == "cpu":
        return folder.new(shape, dtype)
    is_real = device.type == "cpu" and type(torch.zeros(0, device=device)) is Tensor
    if is_real and (is_lazy or is_paged(shape, dtype, device)):
        return paging.untouched(shape, dtype)
    return empty_table(shape, dtype, device)


def copied(table: Tensor, capacity: int, used: int, folder: Folder | None) -> Tensor:
    """Return a tensor of ``capacity`` rows that has the first ``used`` of ``table``."""
    if folder is not None:
        folder.reserve(used)
    elif table.is_cpu:
        check_fits(table[:used].nbytes, "a copy of the table's rows", "give the table storage=FOLDER")
    new = allocate(
        (capacity, *table.shape[1:]), table.dtype, table.device, folder, paging.mapping_of(table) is not None
    )
    new[:used] = table[:used]
    return new


def widened(table: Tensor, capacity: int, used: int, folder: Folder | None) -> Tensor:
    """As ``copied``, but on the very memory or file of ``table`` where that has room."""
    if folder is not None and folder.holds(table):
        return folder.widened(table, capacity)
    mapping, shape = paging.mapping_of(table), (capacity, *table.shape[1:])
    if folder is None and mapping is not None and capacity * table[0].nbytes <= len(mapping):
        return mapping.tensor(shape, table.dtype)
    return copied(table, capacity, used, folder)


def check_on_cpu(device: torch.device) -> None:
    """Raise unless a table on ``device`` can be in files."""
    if device.type not in ("cpu", "meta"):
        raise ValueError(
            f"a table with storage= lives in files, so it must be on the CPU, not on {device}; "
            "move only the other modules, and the table's outputs"
        )
