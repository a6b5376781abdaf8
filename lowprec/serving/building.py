"""Building one frozen table, with little more memory than it will take."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.kernels.reference import scaled
from lowprec.serving import perfect_hash
from lowprec.serving.arrays import Hashed, TablePart
from lowprec.serving.frozen_tables import FrozenEmbedding, FrozenEmbeddingBag, FrozenTable, Place
from lowprec.serving.live_rows import TableRows, is_zch
from lowprec.serving.mapping import Form
from lowprec.serving.perfect_hash import CHUNK, scratch
from lowprec.tables.memory.limits import check_fits
from lowprec.tensor.packing import check_values, new_rows, row_form

CODE_BITS = {torch.int8: 8, scaled.INT4: 4}

_PROPERTIES = ("capacity", "embedding_dim", "init_range", "on_miss", "padding_idx", "virtual_size")


def frozen_part(
    name: str, table: Any, contents: TableRows, dtype: torch.dtype, capacity: int | None
) -> TablePart:
    """Return the tensors of the live ``table``, rounded to nearest, with room for ``capacity`` ids."""
    if not is_zch(table):
        return TablePart(_rows(name, table, contents, dtype, contents.num_rows, None))
    count = sum(len(ids) for _, ids in contents.ids())
    room = max(count, capacity or 0)
    rows, ids, first = scratch(count, torch.int32), scratch(count, torch.int64), 0
    for some_rows, their_ids in contents.ids():
        some, first = slice(first, first + len(their_ids)), first + len(their_ids)
        rows[some], ids[some] = some_rows, their_ids
    hashed = Hashed(count, *perfect_hash.build(ids, room))  # before the rows, whose memory it borrows
    if table.on_miss != "fallback":
        del rows, ids
        return TablePart(_rows(name, table, contents, dtype, room, hashed), hashed)
    slot_rows = torch.full((room + 1,), -1, dtype=torch.int32, device="cpu")
    for some_ids, their_rows in zip(ids.split(CHUNK), rows.split(CHUNK), strict=True):
        slot_rows[_slots(hashed, some_ids)] = their_rows
    stored = _rows(name, table, contents, dtype, contents.num_rows, None)
    return TablePart(stored, hashed, slot_rows, torch.tensor(contents.shard_starts, device="cpu"))


def frozen_table(table: Any, place: Place, mode: str | None) -> FrozenTable:
    """Return the module that takes the place of ``table``. Without a ``mode``, it does not pool."""
    padding, must_hit = getattr(table, "padding_idx", None), getattr(table, "on_miss", "error") == "error"
    if padding is not None and not is_zch(table):  # an `nn.Embedding` reads its padding's row
        padding = padding % len(table.weight) if mode else None
    elif padding is not None and table.on_miss == "zeros":
        padding = None
    form = Form(place.bank.width, place.bank.bits, mode or "", padding, must_hit, 0)
    frozen = (FrozenEmbeddingBag if mode else FrozenEmbedding)(place, form, table.weight.dtype)
    rows = getattr(getattr(table, "_layout", None), "rows", len(table.weight))  # a shard has only some
    kept = {name: getattr(table, name) for name in _PROPERTIES if hasattr(table, name)}
    kept |= {name: value for name, value in vars(table).items() if _is_plain(name, value)}
    kept |= {"embedding_dim": form.width, "capacity" if is_zch(table) else "num_embeddings": rows}
    kept |= {"mode": mode, "include_last_offset": getattr(table, "include_last_offset", True)} if mode else {}
    kept = {name: copy.deepcopy(value) for name, value in kept.items() if not hasattr(frozen, name)}
    vars(frozen).update(kept, _weight_shape=(rows, form.width))
    return frozen


def _is_plain(name: str, value: object) -> bool:
    return not name.startswith("_") and not callable(value) and not isinstance(value, nn.Module)


def _slots(hashed: Hashed, ids: Tensor) -> Tensor:
    return perfect_hash.slots(ids, hashed.multiplier, hashed.pilots, hashed.size)


def _rows(
    name: str, table: Any, contents: TableRows, dtype: torch.dtype, count: int, by_id: Hashed | None
) -> Tensor:
    width, max_norm = contents.width, getattr(table, "max_norm", None)
    if contents.device.type == "cpu":
        columns, plain = row_form(dtype, width)
        way_out = "a frozen table keeps the rows of its capacity, or all of them under on_miss='fallback'"
        check_fits(count * columns * plain.itemsize, f"the {count:,} rows of {name}", way_out)
    stored = new_rows((count + 1, width), dtype, contents.device)
    stored[count if by_id is None else by_id.size :] = 0
    for keys, piece in () if stored.is_meta else contents.pieces(by_id is not None):
        if dtype != contents.dtype or max_norm is not None:
            values = scaled.decode(piece, contents.dtype, width) if contents.dtype in scaled.DTYPES else piece
            if max_norm is not None:  # a live table does this to each row before it is first read
                values = values.float().renorm(table.norm_type, 0, max_norm)
            piece = _encoded(name, values, dtype)
        rows = keys if by_id is None else _slots(by_id, keys)
        stored.index_copy_(0, rows.to(stored.device), piece.to(stored.device))
    return stored


def _encoded(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    check_values(name, values, values.shape[1], dtype)
    # The reference encodes them, since loading a kernel can take more memory than a table.
    return scaled.encode(values, dtype) if dtype in scaled.DTYPES else values.to(dtype)
