"""Moving a table's contents in and out: checkpoints, growth, export and deltas.

Each function checks all of its input before it changes anything. The change itself then looks like a
single one to other threads, other processes and signal handlers.
"""

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import positive_int
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.streams import SEED
from lowprec.rows import lazy, space
from lowprec.rows.bags import check_ids
from lowprec.rows.guard import exclusively, reading
from lowprec.rows.paging import check_fits, pieces
from lowprec.rows.state import holding, is_per_row, plain, reset, resized, trainer_of
from lowprec.rows.store import start_rows
from lowprec.tensor.packing import (
    check_values,
    converted,
    decode_rows,
    saved_form,
    saved_packing,
    saved_rows,
    saved_shape,
)
from lowprec.tensor.subclass import SRTensor
from lowprec.tensor.swap import check_replaceable, replace_
from lowprec.zch import checkpoint, eviction, files, gaps
from lowprec.zch.index import new_index
from lowprec.zch.index.interface import MAX_CAPACITY, IdIndex, find, flat_ids
from lowprec.zch.lookup import check_not_reentered
from lowprec.zch.table import MappedTable, row_runs

_INDEX_BYTES = 17  # a saved row's id, score and flag
_USE_SAVE = "use table.save(path) or lowprec.torchrec.save, which write only the rows in use"


class Checked(NamedTuple):
    """A checkpoint that fits its table. ``moves`` has the rows past the capacity, and their new ones."""

    state: Mapping[str, Tensor]
    was_listed: bool  # if so, the free rows of ``state`` are blank
    vectors: Tensor
    id_index: IdIndex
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

    return reading([table.guard], describe, locked=True)


def _saved_weight(table: MappedTable, values: Tensor, copy: bool) -> Tensor:
    rows, used = len(values), min(len(values), table.extent)
    if values.is_cpu:
        new = values if copy else values[used if table.folder is None else rows :]
        check_fits(new.nbytes + _INDEX_BYTES * rows, f"a state dict of all {rows:,} rows", _USE_SAVE)
    if not copy:
        table.fill_free_rows(used, rows)
    table.finish_change()
    if not copy:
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
        part = reading([table.guard], lambda: gaps.part_for(table, [gaps.need_of(table)]), locked=True)
        with gaps.shortened({table: (part := part._replace(may_be_lazy=True))}):
            state = state_of(table, copy=table.guard.is_guest)  # an owner does not wait long for a guest
        if part.lists_sketch:
            state |= checkpoint.list_sketch(state.pop("admission_counts"))
        if isinstance(weight, SRTensor):
            state["rng_state"] = weight._stream
        if optimizer is not None:
            state |= checkpoint.describe_optimizer(optimizer, weight, partial(part.of, table))
        files.write(path, state)

    exclusively([table.guard], write)


def meet(table: MappedTable, optimizer: Optimizer) -> None:
    """Bring the state in ``optimizer`` up to date with the table's ids, and keep it so."""
    with table.guard.lock:
        group = trainer_of(optimizer, table.store.weight).group
        table.claim_store()
        if id(optimizer) not in table.store.trainers:  # a known one may have just stepped the new rows
            table.store.add_trainer(optimizer, group)
        table.store.catch_up()
        table.finish_change()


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
    index, moves = checkpoint.restore(state, len(values), table.policies, device, used)
    vectors, width = saved_rows(checkpoint.saved_vectors(state, "weight", len(state["ids"])))
    if width != table.store.weight.shape[1]:
        raise ValueError(
            f"the checkpoint's vectors have width {width} but embedding_dim is "
            f"{table.store.weight.shape[1]}; build the table with embedding_dim={width}"
        )
    check_values("the checkpoint's weight", vectors, width, table.store.dtype)
    stream = files.field(state, "rng_state", torch.int64, 4) if "rng_state" in state else None
    table.reserve(index.extent)
    return Checked(state, is_listed, vectors, index, moves, stream)


def install(table: MappedTable, checked: Checked, then: Callable[[], None] = lambda: None) -> None:
    """Replace the table's ids and vectors, and do ``then`` as a part of the same change."""
    (_, was_listed, vectors, index, (sources, targets), stream), store = checked, table.store

    def replace() -> None:
        for place, piece in pieces(vectors, table.capacity):
            store.write(place, _as_stored(table, piece))
        for place, some in pieces(sources):
            store.write(targets[place], _as_stored(table, vectors[some]))
        store.weight.grad = None
        table.replace_index(index)
        table.fill_free_rows(len(vectors), index.extent)
        if isinstance(store.weight, SRTensor):
            store.weight._stream[SEED] = index.policies.seed
            if stream is not None:
                store.weight._stream.copy_(stream)
        then()
        for rows in gaps.free_rows(index.occupied()[: len(vectors)]) if was_listed else ():
            rows = rows.to(store.values.device)
            start_rows([table.restart(rows, None)])
        table.reuse.unstepped.parts = []

    _change(table, replace)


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
                reset(trainer_of(optimizer, weight), weight, free)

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
    index, _ = checkpoint.restore(state, table.capacity, table.policies, table.store.values.device, used)

    def replace() -> None:
        table.replace_index(index)
        table.fill_free_rows(len(state["ids"]), index.extent)

    _change(table, replace)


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
        _change(table, forget)


def grow(table: MappedTable, capacity: int, optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.grow``."""
    store, weight, before = table.store, table.store.weight, table.capacity
    if positive_int("capacity", capacity, MAX_CAPACITY) < before:
        raise ValueError(
            f"capacity={capacity:,} is below the present {before:,}; "
            "save the table and load it into a smaller one"
        )
    if optimizer is not None:
        meet(table, optimizer)

    def wider(tensor: Tensor, is_ours: bool = True) -> Tensor:
        if not is_ours or tensor.is_sparse:
            return resized(tensor, capacity)
        return holding(tensor, space.widened(plain(tensor).detach(), capacity, table.extent, table.folder))

    def enlarge() -> None:
        check_replaceable("the table's weight", weight)
        store.catch_up()
        values, index = store.values, table.index
        if hasattr(index, "enlarged") and space.is_paged(
            (capacity, values.shape[1]), values.dtype, values.device
        ):
            index = index.enlarged(capacity)
        else:
            index, _ = checkpoint.restore(checkpoint.describe(index), capacity, table.policies, values.device)
        optimizers = [own for each in list(store.trainers.values()) if (own := each.optimizer())]
        larger = [
            {
                name: wider(value, checkpoint.is_ours(own))
                for name, value in own.state.get(weight, {}).items()
                if is_per_row(value, weight.shape)
            }
            for own in optimizers
        ]
        new = nn.Parameter(wider(weight), weight.requires_grad)
        if table.folder is not None:
            table.folder.reserve(index.extent)
        table.reuse.pins.before_step(weight)
        pins = table.reuse.pins.successor(capacity)
        grad = None if weight.grad is None else resized(weight.grad, capacity)
        replace_(weight, new)
        weight.grad = grad
        table.replace_index(index, pins)
        table.fill_free_rows(before, index.extent)
        for own, state in zip(optimizers, larger, strict=True):
            own.state.get(weight, {}).update(state)
        table.reset_state(before, index.extent)

    if capacity > before:
        _change(table, enlarge, needs_rows=False)
        if table.folder is None:  # guests keep the smaller table, which no longer changes
            table.guard.unshare()
        table.refuses_training = ""


def export_rows(table: MappedTable) -> tuple[Tensor, Tensor]:
    """See ``ZCHEmbedding.export_rows``."""

    def read() -> tuple[Tensor, Tensor]:
        rows = table.index.occupied().nonzero().view(-1)
        vectors = table.store.read(rows)
        if is_scaled(vectors):
            vectors = decode_rows(vectors, table.store.weight.shape[1])
        return table.index.ids_of(rows).to(vectors.device), vectors

    return reading([table.guard], read, locked=True)


def import_rows(table: MappedTable, ids: Tensor, vectors: Tensor) -> None:
    """See ``ZCHEmbedding.import_rows``."""
    check_ids(ids, None, "ids")
    if ids.dim() != 1:
        raise ValueError(f"ids must be 1-D, got shape {tuple(ids.shape)}")
    exclusively([table.guard], lambda: write_rows(table, ids, vectors, ids[:0]))


def write_rows(
    table: MappedTable, ids: Tensor, vectors: Tensor, removed: Tensor, position: tuple[int, ...] = (0, 0)
) -> None:
    """Drop the ``removed`` ids, and give each of ``ids`` its vector. The caller holds the table's lock.

    Afterwards the table is a copy at the delta ``position``, if that is one.
    """
    table.check_owned()
    store, index, width = table.store, table.index, table.store.weight.shape[1]
    if not isinstance(vectors, Tensor) or not (vectors.is_floating_point() or saved_packing(vectors)):
        raise TypeError(
            f"vectors must be a floating-point tensor, got {getattr(vectors, 'dtype', type(vectors))}"
        )
    if saved_shape(vectors) != (len(ids), width):
        raise ValueError(f"vectors must have shape {(len(ids), width)}, got {saved_shape(vectors)}")
    vectors, _ = saved_rows(saved_form(vectors))
    check_values("vectors", vectors, width, store.dtype)
    _as_stored(table, vectors[:1]).to(store.values.device)  # what cannot be read must fail before the change
    if vectors.untyped_storage().data_ptr() == store.values.data_ptr():  # they are the table's own rows
        vectors = vectors.clone()
    ids, removed = flat_ids(ids, index.device), flat_ids(removed, index.device)
    _check_distinct(torch.cat([ids, removed]))
    rows, freed = find(index, ids), find(index, removed)
    freed = freed[freed >= 0]
    if (needed := index.size - len(freed) + int((rows < 0).count_nonzero())) > index.capacity:
        raise ValueError(
            f"the table would hold {needed:,} ids but its capacity is {index.capacity:,}; "
            f"grow it to {needed:,} or more"
        )
    policy = table.policies.eviction
    tick = None if policy is None else eviction.tick(policy, index.times, None, steps=0)

    def write() -> None:
        table.reserve(needed)
        index.reserve(needed)
        index.exchange(freed, ids[:0], rows[:0], None)
        start_rows([table.restart(freed, None)])
        for place, piece in pieces(vectors):
            rows[place] = index.exchange(freed[:0], ids[place], rows[place], tick)
            store.write(rows[place], _as_stored(table, piece))
        for _, some in pieces(rows):
            store.reset_state(some)
        table.reuse.unstepped.add(rows)
        table.reuse.pins.on_reuse(store.weight, rows, True)
        if len(freed):  # a gradient that is still to come may be for an id that has gone
            table.replace_pins(table.reuse.pins.successor(index.capacity))
        index.last_delta = position

    _change(table, write)


def _as_stored(table: MappedTable, vectors: Tensor) -> Tensor:
    return converted(vectors, table.store.weight.shape[1], table.store.dtype)


def _check_distinct(ids: Tensor) -> None:
    ordered = ids.cpu().numpy()
    ordered.sort()  # in place, where torch's would take three times the memory
    if len(repeats := ordered[1:][ordered[1:] == ordered[:-1]]):
        raise ValueError(f"id {repeats[0]} appears more than once")


def _change(table: MappedTable, work: Callable[[], None], needs_rows: bool = True) -> None:
    def checked() -> None:
        if needs_rows or table.guard.is_guest:
            table.check_owned()
        check_not_reentered(table)
        table.claim_store()
        table.finish_change()
        table.unfinished = None
        table.guard.changing(work)

    exclusively([table.guard], checked)
