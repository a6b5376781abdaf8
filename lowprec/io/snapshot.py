"""A live ZCH table as a ``SavedTable``: with the rows that a load needs, or with all, for a state dict."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.io import optimizer_state, saved_index
from lowprec.io.fields import integers
from lowprec.io.saved_table import SavedTable, end_of
from lowprec.tables.memory import lazy
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import piece_length, pieces
from lowprec.tables.optimizer_state import plain, trainer_of
from lowprec.tables.start_distribution import Start
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.packing import saved_form
from lowprec.tensor.subclass import SRTensor

_INDEX_BYTES = 17  # a saved row's id, score and flag
_FULL_ENOUGH = 7 / 8  # rows are listed by number if fewer than this share of them must be saved
_USE_SAVE = "use lowprec.save or table.save, which write only the rows in use"


def snapshot(table: MappedTable, optimizer: Optimizer | None = None) -> SavedTable:
    """Return the table, its noise, and its state in ``optimizer``.

    The vectors and the state are read from the table's own memory, so use them before it changes.
    """
    table.check_real()
    weight = table.store.weight
    if optimizer is not None:
        update_state(table, optimizer)

    def read() -> SavedTable:
        index = saved_index.describe(table.index)
        header = saved_index.with_short_sketch(index.header) | {"capacity": integers(table.capacity)}
        header |= saved_start(table)
        rows = {"vectors": saved_form(weight), **index.rows}
        if isinstance(weight, SRTensor):
            header["rng_state"] = weight._stream.clone()
        for key, value in ({} if optimizer is None else optimizer_state.describe(optimizer, weight)).items():
            (rows if optimizer_state.is_by_row(key, value, weight.shape) else header)[key] = value
        is_saved = _needed_rows(table, index.rows["occupied"], optimizer)
        end = end_of(is_saved)
        saved = SavedTable(header, {name: value[:end] for name, value in rows.items()})
        if is_saved.count_nonzero() < _FULL_ENOUGH * end:
            numbers = is_saved.nonzero().view(-1).int()
            picked = {name: lazy.picked(value, numbers) for name, value in saved.rows.items()}
            saved = SavedTable(header, picked | {"occupied": rows["occupied"][numbers]}, numbers)
        if table.is_in_worker:  # its owner does not wait long
            return replace(saved, rows={name: value.clone() for name, value in saved.rows.items()})
        return saved

    return table.reading(read)


def full_snapshot(table: MappedTable, rows: int | None = None) -> SavedTable:
    """Return a copy of all of the table's rows, or of its first ``rows``.

    Unlike torch's state dicts it is no view: rows change hands, so a view would disagree with the ids.
    """

    def read() -> SavedTable:
        values = saved_form(table.store.weight)[:rows]
        if values.is_meta:
            index, vectors = saved_index.describe_meta(len(values), table.policies), values
        else:
            if values.is_cpu:
                name = f"a state dict of all {len(values):,} rows"
                check_fits(values.nbytes + _INDEX_BYTES * len(values), name, _USE_SAVE)
            index, vectors = saved_index.describe(table.index, len(values)), torch.empty_like(values)
            used = min(len(values), table.extent)
            vectors[:used] = values[:used]
            table.fill_free_rows(used, len(values), vectors.flatten(1))
        return SavedTable({**index.header, **saved_start(table)}, {"vectors": vectors, **index.rows})

    return table.reading(read)


def index_snapshot(table: MappedTable) -> SavedTable:
    """Return all but the vectors, up to the last row that is not as it started."""

    def read() -> SavedTable:
        needed = _needed_rows(table, table.index.occupied().cpu(), None)
        index = saved_index.describe(table.index, end_of(needed))
        return replace(index, header={**index.header, **saved_start(table)})

    return table.guard.unchanging(read)


def saved_start(table: MappedTable) -> dict[str, Tensor]:
    """Return whether an initialiser has set how the table's ids start, and then how."""
    is_set = table.start != Start(*table.options.init_range)
    numbers = [1, *table.start] if is_set else [0] * (1 + len(table.start))
    return {"start": torch.tensor(numbers, dtype=torch.float64, device="cpu")}


def update_state(table: MappedTable, optimizer: Optimizer) -> None:
    """Bring the state in ``optimizer`` up to date with the table's ids, and keep it so."""
    group = trainer_of(optimizer, table.store.weight).group
    table.claim_store()
    table.guard.unchanging(lambda: table.sync_state(optimizer, group))


def unset_rows(flags: Tensor, most: int) -> Iterator[Tensor]:
    """Yield the rows whose flag is False, at most ``most`` at a time."""
    for place, piece in pieces(flags):
        if len(rows := (~piece).nonzero().view(-1) + place.start):
            yield from rows.split(most)


def _needed_rows(table: MappedTable, occupied: Tensor, optimizer: Optimizer | None) -> Tensor:
    """Return whether each row has an id, or has been changed while it was free, as by weight decay."""
    values, needed, fills = table.store.values, occupied.clone(), []
    if optimizer is not None:
        trainer = trainer_of(optimizer, table.store.weight)
        fills = trainer.fills()[0]
        if len(fills) < sum(not value.is_sparse for _, value in trainer.by_row()):  # its start is no constant
            return needed.fill_(True)
    for free in unset_rows(occupied, piece_length(values)):
        rows = free.to(values.device)
        differs = (values[rows] != table.starting_rows(rows)).any(1)
        for state, start in fills:
            own = plain(state).detach()[rows]
            differs |= (own != own.new_tensor(start)).view(len(rows), -1).any(1)
        needed[free] = differs.cpu()
    return needed
