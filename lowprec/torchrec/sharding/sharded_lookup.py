"""One sharded lookup: ids go to their owners, and vectors come back.

A bag is cut into one part for each rank that owns some of its ids. The owner sums the part and
counts its hits, and the rank that asked adds the parts up. Only parts that have ids travel, so
no rank needs another's batch size, and a mean can leave out the misses of every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import sub
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchrec import Multistreamable
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable

from lowprec.distributed.ranks import Ranks
from lowprec.integrations.tensors import assert_on_device
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.memory import sent_to
from lowprec.tables.lookups.zch_group import Result, ZCHGroups
from lowprec.torchrec.collections.features import Member
from lowprec.torchrec.collections.grouped_lookup import look_up
from lowprec.torchrec.sharding import replies
from lowprec.torchrec.sharding.ownership import check_all
from lowprec.torchrec.sharding.quotas import make_room
from lowprec.torchrec.sharding.requests import Request, by_member
from lowprec.torchrec.sharding.vector_all_to_all import Flight
from lowprec.torchrec.sharding.zch_shard import ZCHShard, tallies_of

_Finish = Callable[[list[Tensor]], Any]


@dataclass
class Context(Multistreamable):
    """The state of one lookup, from its request to its result."""

    members: Sequence[Member] = ()
    batch: Batch | None = None
    may_join: bool = False  # whether the features' vectors may come as one tensor
    insert: bool = True
    request: Request | None = None  # a lone rank needs none
    runs: Sequence[replies.Run] = ()
    finish: _Finish = list
    error: Exception | None = None

    def record_stream(self, stream: torch.Stream) -> None:
        routes = None if self.request is None else self.request.routes
        for tensor in [*(routes or ()), *(self.batch or ())[:3]]:
            if tensor is not None and not tensor.is_cpu:
                tensor.record_stream(stream)


class Exchange:
    """The three stages of a torchrec ``ShardedModule``. An error in any of them is raised on every rank."""

    def __init__(self, tables: dict[str, Any], ranks: Ranks, is_weighted: bool) -> None:
        self.tables, self.ranks, self.is_weighted = tables, ranks, is_weighted
        self._groups = ZCHGroups()

    def look_up(self, members: Sequence[Member], batch: Batch, may_join: bool, insert: bool) -> Result:
        """Look ids up in this rank's own tables."""
        tables = [self.tables[member.table] for member in members]
        return look_up(self._groups, tables, tuple(members), batch, may_join, insert)

    def request(
        self, ctx: Context, members: Sequence[Member], read: Callable[[], tuple[Batch, bool, _Finish]]
    ) -> Any:
        """Start to send ids. ``read`` checks the input, and gives it, ``may_join`` and the last step."""
        ctx.members, shards = members, [self.tables[member.table] for member in members]
        if self.ranks.size == 1:
            ctx.batch, ctx.may_join, ctx.finish = read()
            check_all([s._layout for s in shards], ctx.batch.ids, by_member(ctx.batch, members).id_starts)
            return KJTListSplitsAwaitable([], ctx)
        ctx.request = request = Request(members, self.ranks, self.is_weighted)
        ctx.runs = replies.runs_of(members, [shard.weight.shape[1] for shard in shards])
        try:
            ctx.batch, ctx.may_join, ctx.finish = read()
            request.sort(ctx.batch, shards, ctx.insert)
        except Exception as error:
            ctx.error = error
        request.announce()

        def send() -> Deferred:
            request.send()
            return Deferred(request.receive)

        return KJTListSplitsAwaitable([Deferred(send)], ctx)

    def answer(self, ctx: Context, messages: Any) -> list[Tensor]:
        """Look up what all the ranks asked of this one, with one lookup for each member."""
        if (request := ctx.request) is None:
            assert ctx.batch is not None
            return self.look_up(ctx.members, ctx.batch, ctx.may_join, ctx.insert).outputs
        if request.is_bad:
            self.ranks.raise_any(ctx.error)
        if not request.ranks_agree:  # an owner makes one lookup for all of them
            raise ValueError("every rank must pass the same insert=")
        shards, size = [self.tables[member.table] for member in ctx.members], self.ranks.size
        # A table with no ids is looked up too, so that clocks keep in step.
        held = [number for number, shard in enumerate(shards) if shard._is_holder]
        batch = request.unpack(messages[0], held) if held else None
        ids = dict.fromkeys(range(len(shards)), messages[0][:0])
        if batch is not None:
            starts = batch.id_starts[::size]
            ids.update(zip(held, batch.ids.split(list(map(sub, starts[1:], starts))), strict=True))
        zch = [(s, ids[n], request.arrivals[n]) for n, s in enumerate(shards) if isinstance(s, ZCHShard)]
        make_room(zch if ctx.insert else [], self.ranks)
        if batch is None:
            return []
        try:
            # What each rank asks of a member is a feature, so that its vectors are a tensor of their own.
            mode = None if batch.offsets is None else "sum"
            sums = [ctx.members[number]._replace(mode=mode, num_features=size) for number in held]
            return replies.pieces_of(ctx.runs, held, batch, *self.look_up(sums, batch, False, ctx.insert))
        except Exception as error:
            ctx.error = error
            return [batch.ids.new_zeros(replies.sizes_of(ctx.runs, request.given).sum(), dtype=torch.float32)]

    def reply(self, ctx: Context, pieces: list[Tensor]) -> LazyAwaitable:
        """Start to send the vectors back."""
        if (request := ctx.request) is None:
            return Deferred(lambda: ctx.finish(pieces))
        sent, received = (
            replies.sizes_of(ctx.runs, own).sum((1, 2)) for own in (request.given, request.asked)
        )
        empty = [shard for member in ctx.members if not (shard := self.tables[member.table])._is_holder]
        flight = Flight(pieces, sent.tolist(), received.tolist(), self.ranks, empty)
        check_outcome = self._share_outcome(ctx)

        def finish() -> Any:
            arrived = flight.wait()
            check_outcome()
            assert ctx.batch is not None
            return ctx.finish(replies.joined(ctx.runs, request, arrived, ctx.batch, ctx.may_join))

        return Deferred(finish)

    def _share_outcome(self, ctx: Context) -> Callable[[], None]:
        """Start to tell the ranks whether this one's lookup failed. Return what raises if any did."""
        # Tallies ride with the alarm, so that a state dict has their totals without a collective.
        ranks, counted = self.ranks, [table for table in self.tables.values() if isinstance(table, ZCHShard)]
        own, sizes = tallies_of(counted, ranks.device)
        totals = torch.cat([own, sent_to([ctx.error is not None], ranks.device)])
        summing = dist.all_reduce(totals, group=ranks.group, async_op=True)

        def check() -> None:
            summing.wait()
            for table, others in zip(counted, (totals[:-1] - own).split(sizes), strict=False):
                table._tallies_elsewhere = others
            if totals.is_cpu or any(getattr(t, "on_miss", "") == "error" for t in self.tables.values()):
                if totals[-1]:
                    ranks.raise_any(ctx.error)
            elif ctx.error is not None:
                raise ctx.error
            else:  # no input can have caused it, so it is not worth a wait at every step
                assert_on_device(totals[-1] == 0, "a sharded lookup failed on another rank, which says why")

        return check


class Deferred(LazyAwaitable):
    """A result that is worked out once, when it is first used."""

    def __init__(self, finish: Callable[[], Any]) -> None:
        super().__init__()
        self._finish, self._value = finish, None
        self._grad_is_enabled = torch.is_grad_enabled()

    def _wait_impl(self) -> Any:
        if self._value is None:
            with torch.set_grad_enabled(self._grad_is_enabled):  # the first use may be under no_grad
                self._value = self._finish()
        return self._value
