"""What a table knows of single ids: reading it, and erasing it."""

import math

import torch
from torch import Tensor

from lowprec.rows.guard import exclusively, reading
from lowprec.rows.signals import uninterrupted
from lowprec.zch import eviction, transfer
from lowprec.zch.admission import counters_of
from lowprec.zch.index.interface import find, flat_ids
from lowprec.zch.table import MappedTable


def remove(table: MappedTable, ids: Tensor) -> int:
    """See ``ZCHEmbedding.remove``."""

    def erase() -> int:
        table.check_owned()
        index, (_, width) = table.index, table.store.weight.shape
        own = flat_ids(ids, index.device).unique()
        held = own[find(index, own) >= 0]
        if len(held):
            # A serving copy keeps its place in the log, since a delta may name an id that it lacks.
            transfer.write_rows(table, held[:0], torch.empty(0, width, device="cpu"), held, index.last_delta)
        if index.sketch is not None:
            places = counters_of(own, table.policies.seed, len(index.sketch))
            index.clear_counters(places[:, index.sketch[places].amin(0) > 0].reshape(-1))
        return len(held)

    return exclusively([table.guard], lambda: uninterrupted(erase))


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
    known = reading([table.guard], read, locked=True)
    return {name: fact.view(ids.shape).to(ids.device) for name, fact in known.items()}
