"""Plain tensors of packed rows: how they are described, saved and converted.

In a state dict, packed rows are uint8 with extra dimensions of size 1. No weight has such a shape, so
loading them as values fails, and their places tell the format::

    (rows, bytes, 1)     int8
    (rows, 1, bytes)     int4
    (rows, 1, 1, bytes)  int4 of an odd width, whose last four bits of codes are unused
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.kernels import ops
from lowprec.kernels.memory import CHUNK_ELEMENTS, chunks, empty_table
from lowprec.kernels.reference.scaled import DTYPES, HEADER_BYTES, INT4, is_scaled, row_bytes
from lowprec.kernels.streams import new_stream
from lowprec.tables.optimizer_state import plain
from lowprec.tensor.ranges import check_fp16_range, to_nearest
from lowprec.tensor.saved_guard import unguarded


class Packing(NamedTuple):
    """What packed bytes do not say of themselves. Pickles name this class, so it must not move."""

    dtype: torch.dtype
    width: int
    # For a view that is not whole rows: its sizes, strides and offset among the values of its rows.
    view: tuple[tuple[int, ...], tuple[int, ...], int] | None = None

    def place_of(self, stored: Tensor) -> tuple[Any, Any, int]:
        """Return the sizes, strides and offset that the values would have in a table that was not packed."""
        shape, strides, skip = self.view or ((stored.shape[0], self.width), (self.width, 1), 0)
        return shape, strides, stored.storage_offset() // stored.shape[1] * self.width + skip


def packing_for(dtype: torch.dtype, width: int) -> Packing | None:
    """Return the packing of a table stored as ``dtype``, which is ``None`` for floating point."""
    return Packing(dtype, width) if dtype in DTYPES else None


def row_form(dtype: torch.dtype, width: int) -> tuple[int, torch.dtype]:
    """Return the columns and the dtype of the plain tensor that stores rows as ``dtype``."""
    return (row_bytes(dtype, width), torch.uint8) if dtype in DTYPES else (width, dtype)


def unless_too_narrow(dtype: torch.dtype, width: int, rival: torch.dtype = torch.bfloat16) -> torch.dtype:
    """Return ``dtype``, or bf16 if a packed row with its scale and offset is no smaller than in ``rival``."""
    is_too_narrow = dtype in DTYPES and 0 < width * rival.itemsize <= row_bytes(dtype, width)
    return torch.bfloat16 if is_too_narrow else dtype


def new_rows(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str | None) -> Tensor:
    """Return the storage for a table of ``shape``, to be written in full. Packed rows start at zero."""
    if dtype not in DTYPES:
        return empty_table(shape, dtype, device)
    check_rows("the tensor", shape, dtype)
    return empty_table((shape[0], row_bytes(dtype, shape[1])), torch.uint8, device).zero_()


def check_rows(name: str, shape: Sequence[int], dtype: torch.dtype) -> None:
    """Raise unless a tensor of ``shape`` can be stored as ``dtype``."""
    if dtype in DTYPES and (len(shape) != 2 or not shape[1]):
        raise ValueError(
            f"{name} has shape {tuple(shape)}, but {dtype} stores a table of rows, each with a scale of "
            "its own; store it as torch.bfloat16"
        )


def within(packing: Packing, rows: Tensor) -> Tensor:
    """Return the part of its decoded ``rows`` that a packed tensor is."""
    return rows if packing.view is None else rows.as_strided(*packing.view)


def decode_rows(packed: Tensor, width: int) -> Tensor:
    """Return the float32 values of packed rows, which lie along the last dimension."""
    table = packed.reshape(-1, packed.shape[-1])
    values = ops.gather(table, torch.arange(table.shape[0], device=table.device), width)
    return values.view(*packed.shape[:-1], width)


def encode_rows_(packed: Tensor, values: Tensor, stream: Tensor, start: int, nearest: bool) -> None:
    """Write every row of ``packed``. One that already holds its values keeps its bits."""
    rows = torch.arange(packed.shape[0], device=packed.device)
    ops.scatter_(packed, rows, values.float(), stream, start, nearest)


def converted(rows: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Return rows of any format stored as ``dtype``, rounded to nearest, and never wide all at once.

    Rows that are in that format already are not copied.
    """
    if not is_scaled(rows) and dtype not in DTYPES:
        return to_nearest(rows, dtype)
    if (rows.shape[1], rows.dtype) == row_form(dtype, width):
        return rows
    out = new_rows((len(rows), width), dtype, rows.device)
    for place, values in _pieces(rows, width):
        if dtype in DTYPES:
            encode_rows_(out[place], values, new_stream(0), 0, nearest=True)
        else:
            out[place] = values
    return out


def check_values(name: str, rows: Tensor, width: int, dtype: torch.dtype) -> None:
    """Raise if rows of any format would lose their values as ``dtype``."""
    if not is_scaled(rows) and dtype in DTYPES:
        suspects = (values for _, values in _pieces(rows, width) if not values.sum().isfinite())
        if count := sum(int((~x.isfinite().all(1) & ~x.isnan().all(1)).sum()) for x in suspects):
            raise ValueError(
                f"{count:,} rows of {name} hold NaN or infinity, which would make the whole row NaN in "
                f"{dtype}; replace those values, or store it as torch.bfloat16"
            )
    elif dtype == torch.float16 != rows.dtype and rows.numel() and not rows.is_meta:
        if is_scaled(rows):
            check_fp16_range(name, (values for _, values in _pieces(rows, width)))
        else:  # of any shape
            places = chunks(rows.shape, size=_piece_size(rows))
            check_fp16_range(name, (rows.detach()[place] for place, _ in places))


def saved_form(tensor: Any) -> Tensor:
    """Return any tensor as a state dict holds it. For a table, that is a view of its storage."""
    packing, stored = (
        getattr(vars(tensor).get("_settings"), "packing", None),
        unguarded(plain(tensor)).detach(),
    )
    if packing is None:
        return stored
    if packing.view is not None:
        return within(packing, decode_rows(stored, packing.width))
    if packing.dtype == torch.int8:
        return stored[:, :, None]
    return stored[:, None, None] if packing.width % 2 else stored[:, None]


def saved_packing(saved: Any) -> Packing | None:
    """Return the packing of what :func:`saved_form` made of packed rows, and ``None`` for anything else."""
    if not isinstance(saved, Tensor) or not is_scaled(saved):
        return None
    match saved.shape:
        case (_, size, 1) if size > HEADER_BYTES:
            return Packing(torch.int8, size - HEADER_BYTES)
        case (_, 1, size) if size > HEADER_BYTES:
            return Packing(INT4, 2 * (size - HEADER_BYTES))
        case (_, 1, 1, size) if size > HEADER_BYTES:
            return Packing(INT4, 2 * (size - HEADER_BYTES) - 1)
    return None


def saved_shape(saved: Tensor) -> tuple[int, ...]:
    """Return the shape of the values that a saved tensor stands for."""
    packing = saved_packing(saved)
    return tuple(saved.shape) if packing is None else (len(saved), packing.width)


def loaded(name: str, saved: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a saved table of any precision, stored as ``dtype``."""
    check_values(name, *saved_rows(saved), dtype)
    return converted(*saved_rows(saved), dtype)


def saved_rows(saved: Tensor) -> tuple[Tensor, int]:
    """Return a saved table as kernels take it, and its width."""
    return saved.flatten(1) if saved_packing(saved) else saved, width_in(saved_shape(saved))


def width_in(shape: Sequence[int]) -> int:
    """Return the length of a row of a tensor of any shape."""
    return shape[-1] if shape else 1


def _pieces(rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
    size = max(1, _piece_size(rows) // width)
    for first in range(0, 0 if rows.is_meta else len(rows), size):
        place = slice(first, first + size)
        yield place, decode_rows(rows[place], width) if is_scaled(rows) else rows[place].float()


def _piece_size(rows: Tensor) -> int:
    """The CPU's allocator holds on to several pieces' memory, which a load must keep small."""
    return CHUNK_ELEMENTS // 4 if rows.is_cpu else CHUNK_ELEMENTS


torch.serialization.add_safe_globals([Packing])
