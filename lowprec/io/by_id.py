"""Reading, writing and erasing what a table has for some of its ids. Input is checked before any change."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lowprec.kernels.reference.scaled import is_scaled
from lowprec.tables.concurrency.signals import uninterrupted
from lowprec.tables.index import new_index
from lowprec.tables.index.interface import check_distinct, find, flat_ids
from lowprec.tables.lookups.bags import check_ids
from lowprec.tables.memory.lazy import copy_rows_, fetched
from lowprec.tables.memory.paging import pieces
from lowprec.tables.policies import eviction
from lowprec.tables.policies.admission import counters_of
from lowprec.tables.stamps import now
from lowprec.tables.zch_table import MappedTable
from lowprec.tensor.packing import (
    check_values,
    converted,
    decode_rows,
    saved_form,
    saved_packing,
    saved_rows,
    saved_shape,
)


def export_rows(table: MappedTable) -> tuple[Tensor, Tensor]:
    """See ``ZCHEmbedding.export_rows``."""

    def read() -> tuple[Tensor, Tensor]:
        rows = table.index.occupied().nonzero().view(-1)
        vectors = table.store.read(rows)
        if is_scaled(vectors):
            vectors = decode_rows(vectors, table.store.weight.shape[1])
        return table.index.ids_of(rows).to(vectors.device), vectors

    return table.reading(read)


def as_tensor(values: Tensor | np.ndarray) -> Tensor:
    """Return a NumPy array as a tensor, which shares its memory if it can. Anything else stays as it is."""
    if not isinstance(values, np.ndarray):
        return values
    return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))


def import_rows(table: MappedTable, ids: Tensor, vectors: Tensor) -> None:
    """See ``ZCHEmbedding.import_rows``."""
    check_ids(ids, None, "ids")
    if ids.dim() != 1:
        raise ValueError(f"ids must be 1-D, got shape {tuple(ids.shape)}")
    table.guard.exclusively(lambda: prepare_write(table, ids, vectors, ids[:0])())


def prepare_write(
    table: MappedTable, ids: Tensor, vectors: Tensor, removed: Tensor, position: tuple[int, ...] = (0, 0)
) -> Callable[[], None]:
    """Return what drops the ``removed`` ids, and gives each of ``ids`` its vector. Hold the table's lock.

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
    if (pad := table.options.padding_idx) is not None and (is_pad := fetched(ids).long() == pad).any():
        ids, vectors = fetched(ids).long()[~is_pad], fetched(vectors)[~is_pad.to(vectors.device)]
    check_values("vectors", vectors, width, store.dtype)
    converted(vectors[:1], width, store.dtype).to(
        store.values.device
    )  # what cannot be read must fail before the change
    if type(vectors) is Tensor and vectors.untyped_storage().data_ptr() == store.values.data_ptr():
        vectors = vectors.clone()  # they are the table's own rows
    ids, removed = ids.to(index.device, torch.int64), flat_ids(removed, index.device)
    scratch = removed.new_empty(len(ids) + len(removed))
    rows, scratch[len(ids) :] = copy_rows_(scratch[: len(ids)], ids), removed
    check_distinct(scratch)
    for place, some in pieces(ids):
        rows[place] = find(index, some)
    freed = find(index, removed)
    freed = freed[freed >= 0]
    if (needed := index.size - len(freed) + int((rows < 0).count_nonzero())) > index.capacity:
        raise ValueError(
            f"the table would hold {needed:,} ids but its capacity is {index.capacity:,}; "
            f"grow it to {needed:,} or more"
        )
    policy = table.policies.eviction
    tick = (
        None
        if policy is None
        else eviction.tick(policy, index.times, None, 0, reading=eviction.read_clock(policy))
    )

    table.reserve(needed)

    def write() -> None:
        index.reserve(needed)
        index.exchange(freed, ids[:0], rows[:0], None)
        table.wipe(freed)
        table.stamps.mark(freed)
        for place, piece in pieces(vectors):
            rows[place] = index.exchange(freed[:0], ids[place].contiguous(), rows[place], tick)
            store.write(rows[place], converted(piece, width, store.dtype))
        for _, some in pieces(rows):
            store.reset_state(some)
            table.stamps.mark(some)
        if len(freed):  # a gradient that is still to come may be for an id that has gone
            table.replaced_at = now()
        index.last_delta = position

    return partial(table.rewrite, write)


def remove(table: MappedTable, ids: Tensor) -> int:
    """See ``ZCHEmbedding.remove``."""

    def erase() -> int:
        table.check_owned()
        index, (_, width) = table.index, table.store.weight.shape
        own = flat_ids(ids, index.device).unique()
        held = own[find(index, own) >= 0]
        if len(held):
            # A serving copy keeps its place in the log, since a delta may name an id that it lacks.
            prepare_write(table, held[:0], torch.empty(0, width, device="cpu"), held, index.last_delta)()
        if index.sketch is not None:
            places = counters_of(own, table.policies.seed, len(index.sketch))
            if len(counted := places[:, index.sketch[places].amin(0) > 0].reshape(-1)):
                table.stamps.mark(own[:0])  # so that replicas check that all have done it
                index.clear_counters(counted)
        return len(held)

    return table.guard.exclusively(lambda: uninterrupted(erase))


def remove_padding(table: MappedTable) -> None:
    """Erase the id that stands for padding, if the table has it."""
    if (pad := table.options.padding_idx) is not None and not table.store.values.is_meta:
        remove(table, torch.tensor([pad], device="cpu"))


def metadata(table: MappedTable, ids: Tensor) -> dict[str, Tensor]:
    """See ``ZCHEmbedding.metadata``."""

    def read() -> dict[str, Tensor]:
        index, (seed, policy, _) = table.index, table.policies
        own = flat_ids(ids, index.device)
        rows = find(index, own)
        known = {"held": rows >= 0}
        if policy is not None:
            facts = eviction.explain(policy, index.scores[rows.clamp(min=0)], index.times)
            known |= {name: fact.masked_fill(rows < 0, math.nan) for name, fact in facts.items()}
        if index.sketch is not None:
            known["sightings"] = index.sketch[counters_of(own, seed, len(index.sketch))].amin(0).long()
        return known

    table.check_real()
    known = table.reading(read)
    return {name: fact.view(ids.shape).to(ids.device) for name, fact in known.items()}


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
        table.rewrite(forget)
