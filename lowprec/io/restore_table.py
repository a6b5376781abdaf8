"""Replacing all that a ZCH table holds with a ``SavedTable``.

Everything is checked before anything changes. The change itself then looks like a single one to other
threads, other processes and signal handlers.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.io import optimizer_state, saved_index
from lowprec.io.by_id import remove_padding
from lowprec.io.fields import field
from lowprec.io.saved_table import BY_ROW, SavedTable
from lowprec.io.snapshot import unset_rows, update_state
from lowprec.kernels.memory import mark_changed
from lowprec.kernels.streams import SEED
from lowprec.tables import step_hooks
from lowprec.tables.index.interface import IdIndex
from lowprec.tables.memory import lazy, space
from lowprec.tables.memory.paging import MAX_ROWS, pieces
from lowprec.tables.optimizer_state import trainer_of
from lowprec.tables.start_distribution import Start
from lowprec.tables.zch_table import MappedTable, row_runs
from lowprec.tensor.packing import check_values, converted, row_form, saved_rows
from lowprec.tensor.subclass import SRTensor


def prepare(
    table: MappedTable, saved: SavedTable, optimizer: Optimizer | None = None, *, keeps_state: bool = False
) -> Callable[[], None]:
    """Check a load and set its space aside. Return what carries it out, which is not expected to fail.

    Args:
        optimizer: It takes the saved state. That of any other optimizer is reset.
        keeps_state: Leave optimizers' state alone, since it may yet be loaded too. If it has not been by
            the time that it is next used, that of each row which has changed hands is reset.
    """
    weight, dtype = table.store.weight, table.store.dtype
    if optimizer is not None:
        trainer_of(optimizer, weight)
    saved = saved.fitted(table.capacity)
    vectors, width = saved_rows(saved.rows["vectors"])
    if width != weight.shape[1]:
        raise ValueError(
            f"the checkpoint's vectors have width {width} but embedding_dim is {weight.shape[1]}; "
            f"build the table with embedding_dim={width}"
        )
    check_values("the checkpoint's vectors", vectors, width, dtype)
    stream = field(saved.header, "rng_state", torch.int64, 4) if "rng_state" in saved.header else None
    build_index = _prepare_index(table, saved, vectors.device if weight.is_meta else weight.device)
    start = table.start if saved.start is None else saved.start.checked(dtype)
    give_state = None
    if optimizer is not None:
        place = partial(_place, table, optimizer, saved)
        give_state = optimizer_state.prepare(saved.header, saved.rows, optimizer, weight, place)

    def replace(former_ids: Callable[[], None]) -> None:
        weight = table.store.weight
        write_vectors(
            table.store.values[: saved.extent], saved_rows(saved.by_row("vectors"))[0], width, dtype
        )
        mark_changed(weight)
        weight.grad = None
        table.take_start(start)
        _take_index(table, build_index())
        if isinstance(weight, SRTensor):
            weight._stream[SEED] = table.policies.seed
            if stream is not None:
                weight._stream.copy_(stream)
        if not keeps_state:  # what other optimizers remember belongs to the ids that had these rows before
            table.reset_state(0, table.extent, but=optimizer)
        if optimizer is not None and give_state is not None:
            give_state()
            update_state(table, optimizer)
        _start_unsaved_rows(table, saved)
        if optimizer is not None:
            table.store.trainers[id(optimizer)].note_state()
        former_ids()

    def take() -> None:
        table.rewrite(partial(replace, _former_ids(table) if keeps_state else lambda: None))
        remove_padding(table)  # the saved table may have had no `padding_idx`

    if not weight.is_meta:
        table.check_owned()
    return take


def take_ids(table: MappedTable, state: Mapping[str, Tensor]) -> None:
    """Take the tensors of the ``index_snapshot`` of a replica, which has the same capacity and policies."""
    rows = {name: value for name, value in state.items() if name in BY_ROW}
    saved = SavedTable({name: value for name, value in state.items() if name not in rows}, rows)
    build_index = _prepare_index(table, saved, table.store.values.device)

    def replace() -> None:
        table.take_start(saved.start or Start(*table.options.init_range))
        _take_index(table, build_index())
        _start_unsaved_rows(table, saved)

    table.rewrite(replace)


def write_vectors(target: Tensor, vectors: Tensor, width: int, dtype: torch.dtype) -> None:
    """Fill rows that are stored as ``dtype`` from ``vectors`` of any precision, a piece at a time."""
    if (vectors.shape[1], vectors.dtype) == row_form(dtype, width):
        lazy.copy_rows_(target, vectors)
        return
    for place, piece in pieces(vectors):
        target[place] = converted(piece, width, dtype)


def _prepare_index(table: MappedTable, saved: SavedTable, device: torch.device) -> Callable[[], IdIndex]:
    values = table.store.values
    used = table.extent if space.is_paged(values.shape, values.dtype, device) else None
    old = vars(table).get("index")  # there is none before its first use
    build = saved_index.prepare(saved, table.capacity, table.policies, device, used, old)
    table.reserve(table.capacity if used is None else max(used, saved.extent))
    return build


def _take_index(table: MappedTable, index: IdIndex) -> None:
    used = table.extent
    table.replace_index(index)
    for trainer in list(table.store.trainers.values()):
        trainer.start_unused(slice(used, index.extent))


def _start_unsaved_rows(table: MappedTable, saved: SavedTable) -> None:
    if saved.numbers is not None:
        is_saved = torch.zeros(saved.extent, dtype=torch.bool, device="cpu")
        is_saved[saved.numbers] = True
        for rows in unset_rows(is_saved, MAX_ROWS):
            table.wipe(rows)
    for rows in row_runs(saved.extent, table.extent, torch.device("cpu")):
        table.wipe(rows)


def _former_ids(table: MappedTable) -> Callable[[], None]:
    """Return what tells the optimizers, after a load, which ids their state is for."""
    formers, held = [], None
    for trainer in list(table.store.trainers.values()):
        if trainer.has_own_state() and trainer.former_ids is None and held is None:
            held = table.index.ids_of(slice(None)).to("cpu", copy=True), table.index.occupied().cpu()
        formers.append((trainer, (trainer.former_ids or held) if trainer.has_own_state() else None))

    def note() -> None:
        for trainer, former in formers:
            trainer.former_ids = former
            trainer.note_state()  # with no former ids, it has just been loaded, and belongs with these
            if former is not None and (optimizer := trainer.optimizer()) is not None:
                step_hooks.settle_before_saving(optimizer)
        step_hooks.look_again()

    return note


def _place(
    table: MappedTable, optimizer: Optimizer, saved: SavedTable, key: str, dtype: torch.dtype
) -> Callable[[], Tensor]:
    weight, rows = table.store.weight, saved.by_row(key)
    shape = table.capacity, *rows.shape[1:]
    is_large = table.folder is not None or space.is_paged(shape, dtype, weight.device)
    if is_paged := is_large and optimizer_state.skips_unused_rows(optimizer):
        used = 0 if optimizer.state.get(weight) else len(rows)
        memory: Callable[[], Tensor] = table.new_state(shape, dtype, used).detach
    else:
        memory = optimizer_state.memory_for(optimizer, weight, shape, dtype)

    def copy() -> Tensor:
        new = lazy.copy_rows_(memory(), rows)
        if not is_paged:
            new[len(rows) :] = 0
        return new

    return copy
