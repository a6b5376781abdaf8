"""Moving a table's contents in and out: checkpoints, growth, export and deltas.

Each function checks all of its input before it changes anything. The change itself then looks like a
single one to other threads, other processes and signal handlers.
"""

import os
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from lowprec._checks import positive_int
from lowprec.kernels.reference.scaled import is_scaled
from lowprec.kernels.streams import SEED
from lowprec.rows.bags import check_ids
from lowprec.rows.guard import exclusively, reading
from lowprec.rows.state import is_per_row, reset, resized, trainer_of
from lowprec.rows.store import start_rows
from lowprec.tensor.packing import (
    check_values,
    converted,
    decode_rows,
    loaded,
    saved_form,
    saved_packing,
    saved_rows,
    saved_shape,
)
from lowprec.tensor.subclass import SRTensor
from lowprec.tensor.swap import check_replaceable, replace_
from lowprec.zch import checkpoint, eviction, files
from lowprec.zch.index import new_index
from lowprec.zch.index.interface import MAX_CAPACITY, IdIndex, find, flat_ids
from lowprec.zch.lookup import check_not_reentered
from lowprec.zch.table import MappedTable


class Checked(NamedTuple):
    """A checkpoint that fits its table. ``moves`` has the rows past the capacity, and their new ones."""

    vectors: Tensor
    id_index: IdIndex
    moves: tuple[Tensor, Tensor]
    stream: Tensor | None


def state_of(table: MappedTable, copy: bool = True) -> dict[str, Tensor]:
    """Return a table's state dict. Without ``copy``, its weight is the table's own memory."""

    def describe() -> dict[str, Tensor]:
        values = saved_form(table.store.weight)
        if values.is_meta:
            state = {"weight": values, **checkpoint.describe_meta(len(values), table.policies)}
        else:
            table.finish_change()
            state = {"weight": values.clone() if copy else values, **checkpoint.describe(table.index)}
        if saved_packing(values):
            state["format_version"].fill_(checkpoint.PACKED_VERSION)
        return state

    return reading([table.guard], describe, locked=True)


def save(table: MappedTable, path: str | os.PathLike[str], optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.save``."""
    weight = table.store.weight
    table.check_real()

    def write() -> None:
        state = state_of(table, copy=table.guard.is_guest)  # an owner does not wait long for a guest
        if isinstance(weight, SRTensor):
            state["rng_state"] = weight._stream
        if optimizer is not None:
            meet(table, optimizer)
            state |= checkpoint.describe_optimizer(optimizer, weight)
        files.write(path, state)

    exclusively([table.guard], write)


def meet(table: MappedTable, optimizer: Optimizer) -> None:
    """Bring the state in ``optimizer`` up to date with the table's ids, and keep it so."""
    with table.guard.lock:
        group = trainer_of(optimizer, table.store.weight).group
        table.claim_store()
        table.store.add_trainer(optimizer, group)
        table.store.catch_up()
        table.finish_change()


def check(table: MappedTable, state: Mapping[str, Tensor]) -> Checked:
    """Raise unless ``state`` is a checkpoint that fits ``table``."""
    values = table.store.values
    device = (
        checkpoint.saved_vectors(state, "weight", None).device
        if values.is_meta and "weight" in state
        else values.device
    )
    index, moves = checkpoint.restore(state, len(values), table.policies, device)
    vectors, width = saved_rows(checkpoint.saved_vectors(state, "weight", len(state["ids"])))
    if width != table.store.weight.shape[1]:
        raise ValueError(
            f"the checkpoint's vectors have width {width} but embedding_dim is "
            f"{table.store.weight.shape[1]}; build the table with embedding_dim={width}"
        )
    check_values("the checkpoint's weight", vectors, width, table.store.dtype)
    if is_scaled(vectors) or is_scaled(values):  # floats are rounded as they are written, with no copy
        vectors = converted(vectors, width, table.store.dtype)
    stream = files.field(state, "rng_state", torch.int64, 4) if "rng_state" in state else None
    return Checked(vectors, index, moves, stream)


def install(table: MappedTable, checked: Checked, then: Callable[[], None] = lambda: None) -> None:
    """Replace the table's ids and vectors, and do ``then`` as a part of the same change."""
    (vectors, index, (sources, targets), stream), store = checked, table.store

    def replace() -> None:
        store.write(slice(len(vectors)), vectors[: table.capacity])
        store.write(targets, vectors[sources])
        store.weight.grad = None
        table.replace_index(index)
        table.fill_free_rows(len(vectors))
        if isinstance(store.weight, SRTensor):
            store.weight._stream[SEED] = index.policies.seed
            if stream is not None:
                store.weight._stream.copy_(stream)
        then()

    _change(table, replace)


def load(table: MappedTable, state: Mapping[str, Tensor], optimizer: Optimizer | None) -> None:
    """See ``ZCHEmbedding.load``."""
    weight, rows = table.store.weight, torch.arange(table.capacity, device="cpu")
    trainer = None if optimizer is None else trainer_of(optimizer, weight)
    checked = check(table, state)
    own = {} if optimizer is None else checkpoint.restore_optimizer(state, optimizer, weight, checked.moves)

    def replace_state() -> None:
        # What other optimizers remember belongs to the ids that had these rows before.
        table.store.reset_state(rows, but=optimizer)
        if optimizer is not None and trainer is not None:
            optimizer.state[weight] = own
            meet(table, optimizer)
            reset(trainer, weight, rows[len(checked.vectors) :])

    install(table, checked, replace_state)


def take_ids(table: MappedTable, state: Mapping[str, Tensor]) -> None:
    """Replace all but the vectors with those of a replica, which has the same capacity and policies."""
    index, _ = checkpoint.restore(state, table.capacity, table.policies, table.store.values.device)
    _change(table, lambda: table.replace_index(index))


def clear(table: MappedTable) -> None:
    """See ``ZCHEmbedding.reset_parameters``."""

    def forget() -> None:
        table.replace_index(new_index(table.capacity, table.policies, table.store.values.device))
        table.fill_free_rows(0)
        table.store.weight.grad = None
        table.store.reset_state(torch.arange(table.capacity, device="cpu"))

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

    def enlarge() -> None:
        check_replaceable("the table's weight", weight)
        store.catch_up()
        index, _ = checkpoint.restore(
            checkpoint.describe(table.index), capacity, table.policies, store.values.device
        )
        states = [
            own.state.get(weight, {}) for each in list(store.trainers.values()) if (own := each.optimizer())
        ]
        larger = [
            {n: resized(v, capacity) for n, v in own.items() if is_per_row(v, weight.shape)} for own in states
        ]
        table.reuse.pins.before_step(weight)
        pins = table.reuse.pins.successor(capacity)
        grad = None if weight.grad is None else resized(weight.grad, capacity)
        replace_(weight, nn.Parameter(resized(weight, capacity), weight.requires_grad))
        weight.grad = grad
        table.replace_index(index, pins)
        table.fill_free_rows(before)
        for state, values in zip(states, larger, strict=True):
            state.update(values)
        store.reset_state(torch.arange(before, capacity, device="cpu"))

    if capacity > before:
        _change(table, enlarge, needs_rows=False)
        table.guard.unshare()  # guests keep the smaller table, which no longer changes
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
    # A copy, since they may be the table's own rows.
    vectors = loaded("vectors", saved_form(vectors), store.dtype).to(store.values.device, copy=True)
    ids, removed = flat_ids(ids, index.device), flat_ids(removed, index.device)
    ordered = torch.cat([ids, removed]).sort().values
    if (is_repeat := ordered[1:] == ordered[:-1]).any():
        raise ValueError(f"id {int(ordered[1:][is_repeat][0])} appears more than once")
    rows, freed = find(index, ids), find(index, removed)
    freed = freed[freed >= 0]
    if (needed := index.size - len(freed) + int((rows < 0).sum())) > index.capacity:
        raise ValueError(
            f"the table would hold {needed:,} ids but its capacity is {index.capacity:,}; "
            f"grow it to {needed:,} or more"
        )
    policy = table.policies.eviction
    tick = None if policy is None else eviction.tick(policy, index.times, None, steps=0)

    def write() -> None:
        own = index.exchange(freed, ids, rows, tick)
        start_rows([table.restart(freed, None)])
        store.write(own, vectors)
        store.reset_state(own)
        table.reuse.unstepped.add(own)
        table.reuse.pins.on_reuse(store.weight, own, True)
        if len(freed):  # a gradient that is still to come may be for an id that has gone
            table.replace_pins(table.reuse.pins.successor(index.capacity))
        index.last_delta = position

    _change(table, write)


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
