"""Choosing among the ids that a ZCH table holds: at random, or by their inner products with queries."""

import torch
from torch import Tensor

from lowprec._checks import int_at_least
from lowprec.kernels.devices import check_not_captured
from lowprec.kernels.search import top_rows
from lowprec.tables.zch_table import MappedTable


def sample(table: MappedTable, n: int, generator: torch.Generator | None) -> Tensor:
    """See ``ZCHEmbedding.sample``. The draws are places in order of row, so a loaded table repeats them."""
    device = table.check_real()
    check_not_captured(device, "sample", "draw from the ids that the table had then")
    return table.reading_shared(
        lambda: table.index.nth_ids(draw_places(table.index.size, n, generator, device))
    ).to(device)


def draw_places(size: int, n: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """Return ``n`` places among ``size`` ids."""
    n = int_at_least("n", n, 0)
    if n and not size:
        raise ValueError("the table has no ids to sample yet; look the batch's own ids up first")
    where = device if generator is None else generator.device
    # torch takes a narrow range's draws from 32 bits, which would favour the first ids of a large table.
    return torch.randint(2**62, (n,), generator=generator, device=where) % max(size, 1)


def topk(table: MappedTable, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """See ``ZCHEmbedding.topk``."""
    device, width = table.check_real(), table.store.weight.shape[1]
    check_queries(queries, width, device)
    check_not_captured(device, "topk", "trust the number of ids that the table had then")

    def search() -> tuple[Tensor, Tensor]:
        index = table.index
        count, occupied = checked_k(k, index.size), index.occupied_bits().to(device)
        stored = table.store.values[: index.extent]
        scores, rows = top_rows(stored, width, queries.reshape(-1, width), count, occupied)
        shape = *queries.shape[:-1], count
        return scores.view(shape), index.ids_of(rows.to(index.device)).to(device).view(shape)

    return table.reading_shared(search)


def check_queries(queries: Tensor, width: int, device: torch.device) -> None:
    """Raise unless ``queries`` holds vectors that can be scored against a table's."""
    if not isinstance(queries, Tensor) or not queries.is_floating_point() or queries.layout != torch.strided:
        got = f"{queries.dtype}, {queries.layout}" if isinstance(queries, Tensor) else type(queries).__name__
        raise TypeError(f"queries must be a dense floating-point tensor, got {got}")
    if queries.shape[-1:] != (width,):
        raise ValueError(f"queries must have the table's width, {width}; got shape {tuple(queries.shape)}")
    if queries.device != device:
        raise ValueError(f"queries is on {queries.device} but the table is on {device}; move it there")


def checked_k(k: int, size: int) -> int:
    """Return ``k`` as an int, or raise unless a table of ``size`` ids has that many."""
    if (k := int_at_least("k", k, 0)) > size:
        raise ValueError(f"k is {k:,}, but the table has only {size:,} ids")
    return k
