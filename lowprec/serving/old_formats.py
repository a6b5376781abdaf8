"""Reading frozen formats 1 and 2, in which each table has tensors of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lowprec.io import fields
from lowprec.kernels.reference.scaled import INT4
from lowprec.serving.arrays import NAMES, Hashed, TablePart, joined
from lowprec.serving.bank import FORMAT_VERSION, REMEDY, Bank
from lowprec.tensor.packing import converted, row_form, unless_too_narrow


def upgrade_(state: dict[str, Any], prefix: str, bank: Bank) -> None:
    """If the tables of ``bank`` are in an old format, under ``prefix`` and their names, put it in the new."""
    prefixes = [f"{prefix}{name}." if name else prefix for name, _ in bank.tables]
    if prefixes[0] + "frozen_version" not in state:
        return
    try:
        parts = [
            _part(take_old_(state, own), bank, rows)
            for own, (_, rows) in zip(prefixes, bank.tables, strict=True)
        ]
    except ValueError as error:
        raise ValueError(f"cannot load {prefixes[0][:-1] or 'the table'}: {error}; {REMEDY}") from None
    new = dict(zip(NAMES, joined(parts, [*bank.facts, 0]), strict=False))
    new["frozen_version"] = torch.tensor(FORMAT_VERSION, device="cpu")
    state.update({f"{prefixes[0]}bank.{name}": tensor for name, tensor in new.items()})


def take_old_(state: dict[str, Any], prefix: str) -> dict[str, Tensor]:
    """Remove and return what an old format has for one table."""
    starts = tuple(prefix + name for name in ("frozen_version", "row_format", "index.", "rows."))
    return {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(starts)}


def _part(saved: Mapping[str, Tensor], bank: Bank, rows: int) -> TablePart:
    own = bank.arrays()
    if fields.check_version(saved, "frozen_version", 2) == 2:
        found = fields.field(saved, "row_format", torch.int64, 2).tolist()
        packed = {8: torch.int8, 4: INT4}.get(found[1])
        if found[0] == bank.width and packed and unless_too_narrow(packed, bank.width) == own[1].dtype:
            rows_saved = fields.field(
                saved, "rows.stored", torch.uint8, None, row_form(packed, bank.width)[0]
            )
            saved = {**saved, "rows.stored": converted(rows_saved, bank.width, own[1].dtype)}
        elif found != [bank.width, bank.bits]:
            raise ValueError(f"its rows have the width and bits {found}, not {[bank.width, bank.bits]}")
    stored = fields.field(saved, "rows.stored", own[1].dtype, rows + 1 if rows else None, own[1].shape[1])
    if ("index.ids" in saved, "index.rows" in saved) != (len(own) > 2, len(own) > 4):
        raise ValueError("it is another kind of table")
    if len(own) == 2:
        return TablePart(stored)
    ids = fields.field(saved, "index.ids", torch.int64, len(stored) if len(own) == 4 else None)
    pilots = fields.field(saved, "index.pilots", torch.int64, (len(ids) + 1) // 2)
    hashed = Hashed(len(ids) - 1, ids, pilots, fields.field(saved, "index.multiplier", torch.int64, 1))
    if len(own) == 4:
        return TablePart(stored, hashed)
    starts = fields.field(saved, "index.shard_starts", torch.int64, None)
    if starts[-1] >= len(stored):
        raise ValueError("its index and its rows are those of different tables")
    return TablePart(stored, hashed, fields.field(saved, "index.rows", torch.int32, len(ids)), starts)
