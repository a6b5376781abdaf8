"""Building one frozen table, with little more memory than it will take."""

from typing import Any

import torch
from torch import Tensor

from lowprec.kernels.reference import scaled
from lowprec.serving.contents import Contents, is_zch
from lowprec.serving.index import FallbackIndex, HashIndex, RowNumbers
from lowprec.serving.modules import FrozenEmbedding, FrozenEmbeddingBag, FrozenTable
from lowprec.serving.perfect_hash import scratch
from lowprec.serving.rows import Rows
from lowprec.tables.memory.limits import check_fits
from lowprec.tensor.packing import check_values, new_rows, row_form


def frozen_index(table: Any, contents: Contents) -> HashIndex | RowNumbers:
    """Return the index of the live ``table``. Make it before the rows, whose room it borrows meanwhile."""
    size = contents.num_rows
    if not is_zch(table):
        padding = getattr(table, "padding_idx", None)
        return RowNumbers(size, -1 if padding is None or not hasattr(table, "mode") else padding % size)
    count = sum(len(ids) for _, ids in contents.ids())
    rows, ids, first = scratch(count, torch.int32), scratch(count, torch.int64), 0
    for some_rows, their_ids in contents.ids():
        some, first = slice(first, first + len(their_ids)), first + len(their_ids)
        rows[some], ids[some] = some_rows, their_ids
    if table.on_miss == "fallback":
        return FallbackIndex(ids, rows, list(contents.shard_starts))
    del rows
    return HashIndex(ids, must_hit=table.on_miss == "error")


def frozen_rows(
    name: str, table: Any, contents: Contents, index: HashIndex | RowNumbers, dtype: torch.dtype | None
) -> Rows:
    """Return the rows of the live ``table`` where ``index`` expects them, rounded to nearest."""
    dtype, width, by_id = dtype or contents.dtype, contents.width, type(index) is HashIndex
    count = len(index.ids) - 1 if type(index) is HashIndex else contents.num_rows
    if contents.device.type == "cpu" and type(index) is FallbackIndex:
        columns, plain = row_form(dtype, width)
        way_out = "set another on_miss, which keeps only rows with ids"
        check_fits(count * columns * plain.itemsize, f"all the rows that {name} may fall back to", way_out)
    stored = new_rows((count + 1, width), dtype, contents.device)
    stored[-1] = 0
    max_norm = getattr(table, "max_norm", None)
    for keys, piece in () if stored.is_meta else contents.pieces(by_id):
        if dtype != contents.dtype or max_norm is not None:
            values = scaled.decode(piece, contents.dtype, width) if contents.dtype in scaled.DTYPES else piece
            if max_norm is not None:  # a live table does this to each row before it is first read
                values = values.float().renorm(table.norm_type, 0, max_norm)
            piece = _encoded(name, values, dtype)
        rows = index.slots(keys) if type(index) is HashIndex else keys
        stored.index_copy_(0, rows.to(stored.device), piece.to(stored.device))
    return Rows(stored, dtype, width)


def frozen_table(table: Any, index: HashIndex | RowNumbers, rows: Rows, mode: str | None) -> FrozenTable:
    """Return the module that takes the place of ``table``. Without a ``mode``, it does not pool."""
    parts = index, rows, table.weight.dtype
    closed = getattr(table, "include_last_offset", True)
    frozen = (
        FrozenEmbeddingBag(*parts, mode=mode, include_last_offset=closed) if mode else FrozenEmbedding(*parts)
    )
    return frozen if rows.stored.is_meta else frozen.to(rows.stored.device)


def _encoded(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    check_values(name, values, values.shape[1], dtype)
    # The reference encodes them, since loading a kernel can take more memory than a table.
    return scaled.encode(values, dtype) if dtype in scaled.DTYPES else values.to(dtype)
