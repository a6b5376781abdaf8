"""Looking up the members of a collection, or of its shards, as one table group."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from lowprec.compat.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch, Layout
from lowprec.tables import zch_group as lookup
from lowprec.tables.bags import selected
from lowprec.tables.group import TableGroup
from lowprec.tables.store import RowStore
from lowprec.torchrec.features import Member
from lowprec.zch.module import TableModule, use_of

_dtype = attrgetter("table.store.weight.dtype")


def look_up(
    tables: Mapping[str, Any], members: Sequence[Member], batch: Batch, may_join: bool
) -> tuple[list[Tensor], Tensor]:
    """Return each feature's float32 vectors for a checked batch, and the row that each id read, or -1.

    With ``may_join``, the vectors may come as the columns of one tensor.
    """
    modules = [tables[member.table] for member in members]
    kinds = {issubclass(kind, TableModule) for kind in set(map(type, modules))}
    with no_subclass_functions():
        if len(kinds) == 1 and len(set(map(id, modules))) == len(modules):
            return _look_up(modules, tuple(members), batch, may_join)
        # A table that comes twice must finish one lookup before the next, so it takes a round for each.
        rounds: dict[tuple[int, bool], list[int]] = {}
        for number, module in enumerate(modules):
            rounds.setdefault((modules[:number].count(module), isinstance(module, TableModule)), []).append(
                number
            )
        starts = layout_of(tuple(members), False).starts
        vectors: dict[int, Tensor] = {}
        rows: dict[int, Tensor] = {}
        for _, numbers in sorted(rounds.items()):
            features = [feature for n in numbers for feature in range(starts[n], starts[n + 1])]
            own = selected(batch, features)
            outputs, read = _look_up(
                [modules[n] for n in numbers], tuple(members[n] for n in numbers), own, False
            )
            vectors.update(zip(features, outputs, strict=True))
            rows.update(
                zip(
                    features, read.split([end - start for start, end in pairwise(own.id_starts)]), strict=True
                )
            )
        return [vectors[n] for n in sorted(vectors)], torch.cat([rows[n] for n in sorted(rows)])


@lru_cache(maxsize=256)
def layout_of(members: tuple[Member, ...], is_joined: bool) -> Layout:
    """Return the layout of a group with a table for each member."""
    counts = [member.num_features for member in members]
    tables = tuple(number for number, count in enumerate(counts) for _ in range(count))
    return Layout(
        (0, *accumulate(counts)), tables, tuple(member.mode == "mean" for member in members), is_joined
    )


def _look_up(
    modules: list[Any], members: tuple[Member, ...], batch: Batch, may_join: bool
) -> tuple[list[Tensor], Tensor]:
    if isinstance(modules[0], TableModule):
        uses = list(map(use_of, modules, [member.ttl_feature for member in members]))
        is_plain = set(map(_dtype, uses)) == {torch.float32}
        layout = layout_of(members, may_join and is_plain)
        vectors, rows = lookup.look_up(uses, layout, batch, members[0].mode == "max")
    else:  # shards whose ids are their rows
        layout = layout_of(members, False)
        spans = pairwise(batch.id_starts[at] for at in layout.starts)
        rows = torch.cat(
            [m._layout.local_rows(batch.ids[slice(*span)]) for m, span in zip(modules, spans, strict=True)]
        )
        group = TableGroup([RowStore.of(m.weight) for m in modules], layout, [m.sparse for m in modules])
        vectors = group.read(batch._replace(ids=rows))
    return list(map(Tensor.float, vectors)), rows
