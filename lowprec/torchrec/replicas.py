"""Data-parallel tables: every rank has the whole table, and the copies stay bit-identical.

In training, each rank looks up the distinct ids of all the ranks, so that copies admit and evict alike, and
pools its own bags from those vectors. Only their gradient is averaged, so traffic follows the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable

from lowprec import init
from lowprec.compat.tensors import no_subclass_functions
from lowprec.distributed.ranks import Ranks
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.groups import checked_rows, share
from lowprec.kernels.memory import sent_to
from lowprec.tables.bags import lone_batch, selected
from lowprec.tables.group import TableGroup
from lowprec.tables.zch_table import table_of
from lowprec.tensor import get_rng_state, set_rng_state
from lowprec.torchrec.configs import has_default_init
from lowprec.torchrec.exchange import Context, Deferred, Exchange
from lowprec.torchrec.features import Member
from lowprec.torchrec.replies import by_feature
from lowprec.torchrec.shards import Shard
from lowprec.zch import gaps
from lowprec.zch.module import TableModule


def replicate(table: Any, config: Any, ranks: Ranks) -> None:
    """Bring a whole table to this rank's device, with the first rank's contents and noise."""
    with ranks.together():
        if not table.weight.is_meta:
            table.to(ranks.device)
        elif not isinstance(table.to_empty(device=ranks.device), TableModule):
            with torch.no_grad():
                (init.uniform_ if has_default_init(config) else config.init_fn)(table.weight)
        tables = [table_of(table)] if isinstance(table, TableModule) else []
        with gaps.shortened({own: gaps.Part(gaps.needed_length(own)) for own in tables}):
            state = None if ranks.own else {name: value.cpu() for name, value in table.state_dict().items()}
    state, noise = ranks.gather((state, get_rng_state(table)))[0]
    with ranks.together():
        if ranks.own:
            table.load_state_dict(state)
        set_rng_state(table, noise)


@dataclass
class MixedContext(Context):
    """A lookup's state, with the share of it that needs no other rank's table."""

    replicated: Sequence[Member] = ()
    own: list[Batch] = field(default_factory=list)
    vectors: list[Tensor] = field(default_factory=list)

    def record_stream(self, stream: Any) -> None:
        super().record_stream(stream)
        for tensor in (tensor for bags in self.own for tensor in bags[:3]):
            if tensor is not None and not tensor.is_cpu:
                tensor.record_stream(stream)


class MixedExchange(Exchange):
    """An exchange in which the tables that are not shards are replicated."""

    def request(self, ctx: Any, members: Sequence[Member], read: Callable[[], Any]) -> Any:
        is_shard = [isinstance(self.tables[member.table], Shard) for member in members]
        sharded = [member for member, flag in zip(members, is_shard, strict=True) if flag]
        ctx.replicated = [member for member, flag in zip(members, is_shard, strict=True) if not flag]
        travels = [
            flag for member, flag in zip(members, is_shard, strict=True) for _ in range(member.num_features)
        ]

        def read_sharded() -> Any:
            batch, _, finish = read()
            ctx.own = [
                bags for bags, flag in zip(_shares_of(batch, members), is_shard, strict=True) if not flag
            ]
            for member, bags in zip(ctx.replicated, ctx.own, strict=True):
                if not isinstance(table := self.tables[member.table], TableModule):
                    checked_rows(bags.ids, len(table.weight))
            local = ctx.vectors  # not the context, which must not refer to itself

            def merge(arrived: list[Tensor]) -> Any:
                sources = iter(local), iter(arrived)
                return finish([next(sources[flag]) for flag in travels])

            features = [number for number, flag in enumerate(travels) if flag]
            return selected(batch, features) if sharded else None, False, merge

        if sharded:
            return super().request(ctx, sharded, read_sharded)
        try:
            _, _, ctx.finish = read_sharded()
        except Exception as error:
            ctx.error = error
        return KJTListSplitsAwaitable([], ctx)

    def answer(self, ctx: Any, messages: Any) -> list[Any]:
        bad_input, replies = ctx.error, super().answer(ctx, messages) if ctx.members else []
        tables = [self.tables[member.table] for member in ctx.replicated]
        trains = torch.is_grad_enabled() and any(table.weight.requires_grad for table in tables)
        admits = any(table.training and isinstance(table, TableModule) for table in tables)
        ranks = self.ranks if trains or admits else Ranks()
        ids = _everyones_ids(ctx.own, len(tables), bad_input, ranks)
        try:
            ctx.vectors += self._look_up_replicas(ctx, ids, ranks)
        except Exception as error:
            if not ctx.members or self.ranks.size == 1:
                raise
            ctx.error = ctx.error or error  # the reply tells the other ranks
        return replies

    def reply(self, ctx: Any, replies: list[Any]) -> LazyAwaitable:
        return super().reply(ctx, replies) if ctx.members else Deferred(lambda: ctx.finish([]))

    def _look_up_replicas(
        self, ctx: MixedContext, ids: list[tuple[Tensor, int]], ranks: Ranks
    ) -> list[Tensor]:
        found, places = [], []
        runs = _runs([everyones for everyones, _ in ids])
        for member, bags, (_, start), (*run, inverse) in zip(ctx.replicated, ctx.own, ids, runs, strict=True):
            vectors, has_row = self._distinct_vectors(member, *run)
            own = inverse[start : start + len(bags.ids)]
            found.append(vectors)
            places.append(own if has_row is None else own.masked_fill(~has_row[own], -1))
        if ranks.size > 1 and any(vectors.requires_grad for vectors in found):
            found = list(_AverageGradients.apply(ranks, *found))
        outputs: list[Tensor] = []
        for member, bags, vectors, own in zip(ctx.replicated, ctx.own, found, places, strict=True):
            rows = vectors if len(vectors) else F.pad(vectors, (0, 0, 0, 1))  # a table needs a row
            group = TableGroup.alone(rows, member.mode, False)
            (pooled,) = group.read(lone_batch(own, bags.offsets, bags.weights))
            outputs += by_feature(
                pooled, [end - start for start, end in pairwise(bags.bag_starts)], member.mode
            )
        return outputs

    def _distinct_vectors(self, member: Member, ids: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the vector of each run of equal ids and, if any may miss, whether it has a row."""
        table = self.tables[member.table]
        if not isinstance(table, TableModule):
            with no_subclass_functions():
                group = TableGroup.alone(table.weight, None, table.sparse)
                (vectors,) = group.read(lone_batch(ids[offsets[:-1]]))
            return vectors.float(), None
        # Policies count every sighting, so an id is a bag of its repeats, of which only the first has weight.
        weights = torch.zeros_like(ids, dtype=torch.float32).index_fill_(0, offsets[:-1], 1)
        summed = member._replace(mode="sum", num_features=1)
        (vectors,), rows = self.look_up([summed], lone_batch(ids, offsets, weights), False)
        return vectors, rows[offsets[:-1]] >= 0


def _shares_of(batch: Batch, members: Sequence[Member]) -> list[Batch]:
    """Return the features of each member, as a batch of their own."""
    shares = []
    for first, end in pairwise([0, *accumulate(member.num_features for member in members)]):
        ids, bags = ([at - starts[first] for at in starts[first : end + 1]] for starts in batch[3:])
        shares.append(Batch(*share(batch, first, end), ids, bags))
    return shares


def _runs(ids: Sequence[Tensor]) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Return each table's ids in order, the offsets of their runs of equals, and the run of each id as given.

    ``unique`` would wait for a device once for each table, and this does so once for them all.
    """
    sorts = [own.sort() for own in ids]
    numbers = [F.pad((own[1:] != own[:-1]).cumsum(0), (1, 0))[: len(own)] for own, _ in sorts]
    lasts = torch.stack([F.pad(own[-1:], (1, 0), value=-1)[-1] for own in numbers]).tolist() if ids else []
    return [
        (
            ordered,
            torch.searchsorted(own, torch.arange(last + 2, device=own.device)),
            torch.empty_like(own).index_copy_(0, places, own),
        )
        for (ordered, places), own, last in zip(sorts, numbers, lasts, strict=True)
    ]


def _everyones_ids(
    own: Sequence[Batch], count: int, error: Exception | None, ranks: Ranks
) -> list[tuple[Tensor, int]]:
    """Return each table's ids on all the ranks, and where this rank's start. Raise any rank's ``error``."""
    if ranks.size == 1:
        ranks.raise_any(error)
        return [(bags.ids, 0) for bags in own]
    lengths = [-1] * count if error else [len(bags.ids) for bags in own]
    sizes = torch.stack(ranks.gather_tensors(sent_to(lengths, ranks.device))).tolist()
    if min(map(min, sizes)) < 0:
        ranks.raise_any(error)
    padded = F.pad(torch.cat([bags.ids for bags in own]), (0, max(1, *map(sum, sizes)) - sum(lengths)))
    parts = [
        ids[: sum(each)].split(each) for ids, each in zip(ranks.gather_tensors(padded), sizes, strict=True)
    ]
    return [(torch.cat(ids), sum(map(len, ids[: ranks.own]))) for ids in zip(*parts, strict=True)]


class _AverageGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, *vectors: Tensor) -> tuple[Tensor, ...]:
        ctx.ranks = ranks
        return tuple(each.view_as(each) for each in vectors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        total = torch.cat([grad.reshape(-1) for grad in grads]).div_(ctx.ranks.size)
        if len(total):
            dist.all_reduce(total, group=ctx.ranks.group)
        parts = total.split([grad.numel() for grad in grads])
        return None, *(part.view(grad.shape) for part, grad in zip(parts, grads, strict=True))
