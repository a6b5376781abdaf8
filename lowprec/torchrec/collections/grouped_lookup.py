"""Looking up the members of a collection, or of its shards, as one table group."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lowprec.distributed.shards import Shard
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch, Layout
from lowprec.modules.zch_module import TableModule, use_of
from lowprec.tables.lookups.bags import selected
from lowprec.tables.lookups.group import TableGroup
from lowprec.tables.lookups.zch_group import Result, ZCHGroups
from lowprec.tables.store import RowStore
from lowprec.torchrec.collections.features import Member


def look_up(
    groups: ZCHGroups,
    modules: Sequence[Any],
    members: tuple[Member, ...],
    batch: Batch,
    may_join: bool,
    insert: bool = True,
) -> Result:
    """Return each feature's float32 vectors for a checked batch, and the row that each id read, or -1.

    ``modules`` has each member's table. With ``may_join``, the vectors may come as the columns of one tensor.
    """
    are_zch = {isinstance(module, TableModule) for module in modules}
    with no_subclass_functions():
        if len(are_zch) == 1 and len(set(modules)) == len(modules):
            return _look_up_alike(groups, modules, members, batch, may_join, insert)
        # A table that comes twice must finish one lookup before the next, so it takes a round for each.
        rounds: dict[tuple[int, bool], list[int]] = {}
        for number, module in enumerate(modules):
            rounds.setdefault((modules[:number].count(module), isinstance(module, TableModule)), []).append(
                number
            )
        vectors: dict[int, Tensor] = {}
        rows: dict[int, Tensor] = {}
        for _, numbers in sorted(rounds.items()):
            features = features_of(members, numbers)
            own, own_members = selected(batch, features), tuple(members[number] for number in numbers)
            result = _look_up_alike(
                groups, [modules[number] for number in numbers], own_members, own, False, insert
            )
            vectors.update(zip(features, result.outputs, strict=True))
            counts = [end - start for start, end in pairwise(own.id_starts)]
            rows.update(zip(features, result.rows.split(counts), strict=True))
        return Result([vectors[n] for n in sorted(vectors)], torch.cat([rows[n] for n in sorted(rows)]))


def features_of(members: tuple[Member, ...], numbers: Sequence[int]) -> list[int]:
    """Return the places of the features of some of the members."""
    starts = layout_of(members, False).starts
    return [feature for number in numbers for feature in range(starts[number], starts[number + 1])]


@lru_cache(maxsize=256)
def layout_of(members: tuple[Member, ...], is_joined: bool) -> Layout:
    """Return the layout of a group with a table for each member."""
    counts = [member.num_features for member in members]
    tables = tuple(number for number, count in enumerate(counts) for _ in range(count))
    return Layout(
        (0, *accumulate(counts)), tables, tuple(member.mode == "mean" for member in members), is_joined
    )


def _look_up_alike(
    groups: ZCHGroups,
    modules: Sequence[Any],
    members: tuple[Member, ...],
    batch: Batch,
    may_join: bool,
    insert: bool,
) -> Result:
    if isinstance(modules[0], TableModule):
        uses = [
            use_of(module, member.ttl_feature, insert)
            for module, member in zip(modules, members, strict=True)
        ]
        is_joined = may_join and {use.table.store.weight.dtype for use in uses} == {torch.float32}
        vectors, rows = groups.look_up(uses, layout_of(members, is_joined), batch, members[0].mode == "max")
    else:  # shards or replicas whose ids are their rows
        layout = layout_of(members, False)
        spans = pairwise(batch.id_starts[at] for at in layout.starts)
        rows = torch.cat([_rows(m, batch.ids[slice(*span)]) for m, span in zip(modules, spans, strict=True)])
        group = TableGroup([RowStore.of(m.weight) for m in modules], layout, [m.sparse for m in modules])
        vectors = group.read(batch._replace(ids=rows))
    return Result([each.float() for each in vectors], rows)


def _rows(module: nn.Module, ids: Tensor) -> Tensor:
    layout: Any = module._layout if isinstance(module, Shard) else None
    return ids if layout is None else layout.local_rows(ids)
