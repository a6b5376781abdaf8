"""A sharded model's data-parallel tables. Each rank looks up its own batch, in replicas like those of DDP."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import Awaitable, LazyAwaitable
from torchrec.modules.embedding_configs import BaseEmbeddingConfig

from lowprec import init
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.replicas import FailedOnAnotherRank, Replicas
from lowprec.integrations.autograd import (
    after_backward,
    backward_pass_id,
    has_accumulation_hooks,
    will_accumulate,
)
from lowprec.integrations.tensors import no_subclass_functions
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.groups import checked_rows
from lowprec.modules.zch_module import TableModule
from lowprec.tables.lookups.bags import selected
from lowprec.torchrec.collections.configs import has_default_init
from lowprec.torchrec.collections.features import Member
from lowprec.torchrec.sharding.base_shard import PlacedShard
from lowprec.torchrec.sharding.sharded_lookup import Context, Deferred, Exchange


def materialize(table: Any, config: BaseEmbeddingConfig | None, ranks: Ranks) -> None:
    """Bring a whole table to this rank's device. One on the meta device is given its starting values."""
    with ranks.together():
        if not table.weight.is_meta:
            table.to(ranks.device)
        elif not isinstance(table.to_empty(device=ranks.device), TableModule) and config is not None:
            with torch.no_grad():
                (init.uniform_ if has_default_init(config) else config.init_fn)(table.weight)


@dataclass
class MixedContext(Context):
    """A lookup's state, with its share in the replicated tables."""

    replicated: Sequence[Member] = ()
    replicated_batch: Batch | None = None
    replicated_vectors: list[Tensor] = field(default_factory=list)

    def record_stream(self, stream: torch.Stream) -> None:
        super().record_stream(stream)
        for tensor in (self.replicated_batch or ())[:3]:
            if tensor is not None and not tensor.is_cpu:
                tensor.record_stream(stream)


class MixedExchange(Exchange):
    """An exchange in which the tables that are not shards are replicas of the first rank's."""

    def __init__(self, tables: Mapping[str, nn.Module], ranks: Ranks, is_weighted: bool) -> None:
        super().__init__(dict(tables), ranks, is_weighted)
        whole = {
            name or "weight": table for name, table in tables.items() if not isinstance(table, PlacedShard)
        }
        self._replicas, self._queued_in = Replicas(whole, ranks), -1
        if ranks.size > 1:
            self._replicas.copy_from(0)

    def request(self, ctx: Any, members: Sequence[Member], read: Callable[[], Any]) -> Awaitable:
        is_shard = {member.table: isinstance(self.tables[member.table], PlacedShard) for member in members}
        sharded = [member for member in members if is_shard[member.table]]
        ctx.replicated = [member for member in members if not is_shard[member.table]]
        travels = [is_shard[member.table] for member in members for _ in range(member.num_features)]

        def read_sharded() -> tuple[Batch | None, bool, Callable[[list[Tensor]], object]]:
            batch, _, finish = read()
            staying = [number for number, flag in enumerate(travels) if not flag]
            ctx.replicated_batch = selected(batch, staying) if sharded else batch
            self._check_ids(ctx.replicated, ctx.replicated_batch)
            local = ctx.replicated_vectors  # not the context, which must not refer to itself

            def merge(arrived: list[Tensor]) -> object:
                sources = iter(local), iter(arrived)
                return finish([next(sources[flag]) for flag in travels])

            leaving = [number for number, flag in enumerate(travels) if flag]
            return selected(batch, leaving) if sharded else None, False, merge

        if sharded:
            return super().request(ctx, sharded, read_sharded)  # type: ignore[arg-type]
        try:
            _, _, ctx.finish = read_sharded()
        except Exception as error:
            ctx.error = error
        return KJTListSplitsAwaitable([], ctx)

    def answer(self, ctx: Any, messages: Any) -> list[Tensor]:
        bad_input, replies = ctx.error, super().answer(ctx, messages) if ctx.members else []
        try:
            ctx.replicated_vectors += self._look_up_replicas(ctx, bad_input)
        except Exception as error:
            if not ctx.members or self.ranks.size == 1:
                raise
            ctx.error = ctx.error or error  # the reply tells the other ranks
        return replies

    def reply(self, ctx: Context, replies: list[Tensor]) -> LazyAwaitable:
        return super().reply(ctx, replies) if ctx.members else Deferred(lambda: ctx.finish([]))

    def _check_ids(self, members: Sequence[Member], batch: Batch) -> None:
        """Raise if an id is out of range for a table whose ids are its rows."""
        starts = [batch.id_starts[at] for at in (0, *accumulate(member.num_features for member in members))]
        for member, (first, end) in zip(members, pairwise(starts), strict=True):
            if not isinstance(table := self.tables[member.table], TableModule):
                checked_rows(batch.ids[first:end], len(table.weight))

    def _look_up_replicas(self, ctx: MixedContext, bad_input: Exception | None) -> list[Tensor]:
        """Return each replicated feature's vectors. In training, an error on any rank is raised on all."""

        def look_up() -> list[Tensor]:
            if bad_input is not None:
                raise bad_input
            assert ctx.replicated_batch is not None
            return self.look_up(ctx.replicated, ctx.replicated_batch, False, ctx.insert).outputs

        replicas = self._replicas
        trains = torch.is_grad_enabled() and any(weight.requires_grad for weight in replicas.weights)
        if self.ranks.size == 1 or not (trains or replicas.is_admitting):
            return look_up()
        replicas.begin_forward()
        try:
            vectors = look_up()
            if not replicas.num_rounds:  # only to hear of another rank's bad input
                replicas.catch_up()
        except FailedOnAnotherRank:
            self.ranks.raise_any(None)
            raise
        except Exception as error:
            if not replicas.num_rounds:
                replicas.report_failure()
                self.ranks.raise_any(error)
            raise
        finally:
            replicas.end_forward()
        for node in {each.grad_fn for each in vectors if each.grad_fn is not None}:
            node.register_prehook(self._average_after_backward)
        return vectors

    def _average_after_backward(self, _: object) -> None:
        if self._queued_in != backward_pass_id():
            self._queued_in = backward_pass_id()
            if [weight for weight in self._replicas.weights if _gets_gradient(weight)]:
                after_backward(self._replicas.average_gradients)


def _gets_gradient(weight: Tensor) -> bool:
    """Return whether this backward pass adds to a replica's ``.grad``. Raise if it would miss the average."""
    if not weight.requires_grad:
        return False
    try:
        with no_subclass_functions():
            if not has_accumulation_hooks(weight):
                return will_accumulate(get_gradient_edge(weight).node)
    except RuntimeError as error:
        if "autograd.grad" not in str(error):
            raise
    raise RuntimeError(
        "a data-parallel table's gradient is averaged in .grad when the backward pass ends, so "
        "torch.autograd.grad or a post-accumulate hook would get only this rank's; call backward() and "
        "then read .grad, or shard the table row_wise"
    )
