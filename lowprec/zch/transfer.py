"""Saving a table, and replacing all that it holds.

Each function checks all of its input before it changes anything. The change itself then looks like a
single one to other threads, other processes and signal handlers.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.kernels.streams import SEED
from lowprec.tables import optimizers
from lowprec.tables.index import new_index
from lowprec.tables.index.interface import IdIndex
from lowprec.tables.memory import lazy, space
from lowprec.tables.memory.limits import check_fits
from lowprec.tables.memory.paging import pieces
from lowprec.tables.state import holding, plain, resized, trainer_of
from lowprec.tables.zch_table import MappedTable, row_runs
from lowprec.tensor.packing import (
    check_values,
    converted,
    saved_form,
    saved_packing,
    saved_rows,
)
from lowprec.tensor.subclass import SRTensor
from lowprec.zch import checkpoint, files, gaps

_INDEX_BYTES = 17  # a saved row's id, score and flag
_USE_SAVE = "use table.save(path) or lowprec.torchrec.save, which write only the rows in use"


class Checked(NamedTuple):
    """A checkpoint that fits its table. ``moves`` has the rows past the capacity, and their new ones."""

    state: Mapping[str, Tensor]
    was_listed: bool  # if so, the free rows of ``state`` are blank
    vectors: Tensor
    build_index: Callable[[], IdIndex]
    moves: tuple[Tensor, Tensor]
    stream: Tensor | None


def state_of(table: MappedTable, copy: bool = True) -> dict[str, Tensor]:
    """Return a table's state dict. Without ``copy``, its weight is the table's own memory."""

    def describe() -> dict[str, Tensor]:
        values, part = saved_form(table.store.weight), gaps.saved_part(table)
        if values.is_meta or part.is_outline:
            values = values[: part.length]
            state = {"weight": values, **checkpoint.describe_meta(len(values), table.policies)}
        elif part.numbers is None:
            weight = _saved_weight(table, values[: part.length], copy)
            state = {"weight": weight, **checkpoint.describe(table.index, part.length)}
        else:
            table.fill_free_rows(table.extent, min(part.length, table.capacity))
            weight = values[part.numbers] if copy else part.of(table, values)
            state = {"weight": weight, **checkpoint.describe_listed(table.index, part.numbers)}
        if saved_packing(values):
            state["format_version"].clamp_(min=checkpoint.PACKED_VERSION)
        return state

    return table.reading(describe)


def _saved_weight(table: MappedTable, values: Tensor, copy: bool) -> Tensor:
    rows, used = len(values), min(len(values), table.extent)
    if values.is_cpu:
        new = values if copy else values[used if table.folder is None else rows :]
        check_fits(new.nbytes + _INDEX_BYTES * rows, f"a state dict of all {rows:,} rows", _USE_SAVE)
    if not copy:
        table.fill_free_rows(used, rows)
        return values
    weight = torch.empty_like(values)
    weight[:used] = values[:used]
    table.fill_free_rows(used, rows, weight.flatten(1))
    return weight


def save(table: MappedTable, path: str | os.PathLike[str], optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.save``."""
    weight = table.store.weight
    table.check_real()

    def write() -> None:
        if optimizer is not None:
            meet(table, optimizer)
        part = table.reading(lambda: gaps.part_for(table, [gaps.need_of(table)]))
        with gaps.shortened({table: (part := part._replace(may_be_lazy=True))}):
            state = state_of(table, copy=table.is_guest)  # an owner does not wait long for a guest
        if part.lists_sketch:
            state |= checkpoint.list_sketch(state.pop("admission_counts"))
        if isinstance(weight, SRTensor):
            state["rng_state"] = weight._stream
        if optimizer is not None:
            state |= checkpoint.describe_optimizer(optimizer, weight, partial(part.of, table))
        files.write(path, state)

    table.guard.holding(write)


def meet(table: MappedTable, optimizer: Optimizer) -> None:
    """Bring the state in ``optimizer`` up to date with the table's ids, and keep it so."""
    group = trainer_of(optimizer, table.store.weight).group
    table.claim_store()
    table.guard.holding(lambda: table.meet(optimizer, group))


def check(table: MappedTable, state: Mapping[str, Tensor]) -> Checked:
    """Raise unless ``state`` is a checkpoint that fits ``table``."""
    values, is_listed = table.store.values, checkpoint.ROW_NUMBERS in state
    if is_listed:
        state = gaps.put_back(state, len(values))
    device = (
        checkpoint.saved_vectors(state, "weight", None).device
        if values.is_meta and "weight" in state
        else values.device
    )
    used = table.extent if space.is_paged(values.shape, values.dtype, device) else None
    old = vars(table).get("index")  # there is none before its first use
    build, moves = checkpoint.restore(state, len(values), table.policies, device, used, old)
    vectors, width = saved_rows(checkpoint.saved_vectors(state, "weight", len(state["ids"])))
    if width != table.store.weight.shape[1]:
        raise ValueError(
            f"the checkpoint's vectors have width {width} but embedding_dim is "
            f"{table.store.weight.shape[1]}; build the table with embedding_dim={width}"
        )
    check_values("the checkpoint's weight", vectors, width, table.store.dtype)
    stream = files.field(state, "rng_state", torch.int64, 4) if "rng_state" in state else None
    table.reserve(len(values) if used is None else max(used, len(vectors)))
    return Checked(state, is_listed, vectors, build, moves, stream)


def install(table: MappedTable, checked: Checked, then: Callable[[], None] = lambda: None) -> None:
    """Replace the table's ids and vectors, and do ``then`` as a part of the same change."""
    (_, was_listed, vectors, build_index, (sources, targets), stream), store = checked, table.store

    def replace() -> None:
        for place, piece in pieces(vectors, table.capacity):
            store.write(place, as_stored(table, piece))
        for place, some in pieces(sources):
            store.write(targets[place], as_stored(table, vectors[some]))
        store.weight.grad = None
        index = _take_index(table, build_index, len(vectors))
        if isinstance(store.weight, SRTensor):
            store.weight._stream[SEED] = index.policies.seed
            if stream is not None:
                store.weight._stream.copy_(stream)
        then()
        for rows in gaps.free_rows(index.occupied()[: len(vectors)]) if was_listed else ():
            table.wipe(rows)

    change(table, replace)


def install_alone(table: MappedTable, checked: Checked) -> None:
    """As ``install``, where optimizers keep their state, which may yet be loaded too.

    If it has not been by the time that it is next used, that of each row which has changed hands is reset.
    """

    def note_former_ids() -> None:
        for trainer, former in formers:
            trainer.former_ids = former
            trainer.note_state()  # with no former ids, it has just been loaded, and belongs with these
            if former is not None and (optimizer := trainer.optimizer()) is not None:
                optimizers.settle_before_saving(optimizer)
        optimizers.look_again()

    formers, held = [], None
    for trainer in list(table.store.trainers.values()):
        if trainer.has_own_state() and trainer.former_ids is None and held is None:
            held = table.index.ids_of(slice(None)).to("cpu", copy=True), table.index.occupied().cpu()
        formers.append((trainer, (trainer.former_ids or held) if trainer.has_own_state() else None))
    install(table, checked, note_former_ids)


def load(table: MappedTable, state: Mapping[str, Tensor], optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.load``."""
    prepare_load(table, state, optimizer)()


def prepare_load(
    table: MappedTable, state: Mapping[str, Tensor], optimizer: Optimizer | None
) -> Callable[[], None]:
    """Check a load and set its space aside. Return what carries it out, which is not expected to fail."""
    weight = table.store.weight
    if optimizer is not None:
        trainer_of(optimizer, weight)
    checked = check(table, state)
    table.check_owned()
    if optimizer is not None:
        place = partial(_placed, table, optimizer, checked.moves)
        give_state = checkpoint.restore_optimizer(checked.state, optimizer, weight, place)

    def replace_state() -> None:
        # What other optimizers remember belongs to the ids that had these rows before.
        table.reset_state(0, table.extent, but=optimizer)
        if optimizer is not None:
            give_state()
            meet(table, optimizer)
            for free in row_runs(len(checked.vectors), table.extent, torch.device("cpu")):
                trainer_of(optimizer, weight).reset(free)
            table.store.trainers[id(optimizer)].note_state()

    return partial(install, table, checked, replace_state)


def _placed(
    table: MappedTable, optimizer: Optimizer, moves: tuple[Tensor, Tensor], saved: Tensor
) -> Callable[[], Tensor]:
    """Set space aside for a piece of saved state. Return what copies it there."""
    weight, capacity, (sources, targets), rows = table.store.weight, table.capacity, moves, plain(saved)
    if saved.is_sparse:
        return resized(saved.to(weight.device), capacity, moves).detach
    shape = capacity, *saved.shape[1:]
    is_large = table.folder is not None or space.is_paged(shape, rows.dtype, weight.device)
    if is_paged := is_large and checkpoint.is_ours(optimizer):
        used = 0 if optimizer.state.get(weight) else min(len(saved), capacity)
        memory: Callable[[], Tensor] = table.new_state(shape, rows.dtype, used).detach
    else:
        memory = checkpoint.state_memory(optimizer, weight, shape, rows.dtype)

    def copy() -> Tensor:
        new = lazy.copy_rows_(memory(), rows)
        for place, some in pieces(sources):
            new[targets[place]] = rows[some].to(new.device)
        if not is_paged:
            new[len(rows) :] = 0
        return holding(saved, new)

    return copy


def take_ids(table: MappedTable, state: Mapping[str, Tensor]) -> None:
    """Replace all but the vectors with those of a replica, which has the same capacity and policies."""
    used = table.extent if table.is_paged else None
    device = table.store.values.device
    build_index, _ = checkpoint.restore(state, table.capacity, table.policies, device, used, table.index)
    change(table, partial(_take_index, table, build_index, len(state["ids"])))


def _take_index(table: MappedTable, build: Callable[[], IdIndex], num_saved: int) -> IdIndex:
    """Replace the index, and start what the ``num_saved`` rows that came with it leave unwritten."""
    used = table.extent
    table.replace_index(index := build())
    table.fill_free_rows(num_saved, index.extent)
    for trainer in list(table.store.trainers.values()):
        trainer.start_unused(slice(used, index.extent))
    return index


def clear(table: MappedTable) -> None:
    """See ``ZCHEmbedding.reset_parameters``."""

    def forget() -> None:
        used = table.extent if table.is_paged else table.capacity
        table.reserve(used)
        table.replace_index(new_index(table.capacity, table.policies, table.store.values.device, extent=used))
        table.fill_free_rows(0, used)
        table.store.weight.grad = None
        table.reset_state(0, used)

    if not table.store.values.is_meta:
        change(table, forget)


def as_stored(table: MappedTable, vectors: Tensor) -> Tensor:
    """Return ``vectors`` in a form that the table's store can write."""
    return converted(vectors, table.store.weight.shape[1], table.store.dtype)


def change(table: MappedTable, work: Callable[[], object], needs_rows: bool = True) -> None:
    """Do ``work``, which must not fail, as one change to the table."""

    if needs_rows or table.is_guest:
        table.check_owned()
    table.claim_store()
    table.changing(work)
