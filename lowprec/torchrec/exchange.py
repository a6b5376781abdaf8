"""One sharded lookup: ids go to their owners, and vectors come back, by torchrec's all-to-alls.

A bag is cut into one part for each rank that owns some of its ids. The owner sums the part and
counts its hits, and the rank that asked adds the parts up. Only parts that have ids travel, so
no rank needs another's batch size, and a mean can leave out the misses of every rank.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torchrec import KeyedJaggedTensor, Multistreamable
from torchrec.distributed.comm_ops import Request, alltoall_sequence
from torchrec.distributed.dist_data import KJTAllToAll
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.types import LazyAwaitable, NoWait

from lowprec.kernels.descriptors import Batch
from lowprec.kernels.groups import share
from lowprec.rows.bags import lone_batch
from lowprec.rows.group import TableGroup
from lowprec.torchrec.features import Member
from lowprec.torchrec.lookup import look_up
from lowprec.torchrec.ownership import owners_of_all
from lowprec.torchrec.quotas import Quotas, make_room
from lowprec.torchrec.ranks import Ranks
from lowprec.torchrec.zch_shard import ZCHShard

_Sizes = list[int]  # one for each rank
_BAD_INPUT, _MAY_FILL = 1, 2  # the lengths of the last field of a request, which tell every rank
_Finish = Callable[[list[Tensor]], Any]


class _Route(NamedTuple):
    """What a rank must remember of a request, to make sense of the replies."""

    bags: Batch
    order: Tensor  # the places of the ids, as sent
    replies: _Sizes  # how many vectors will come back
    targets: Tensor | None  # the bag of each of those; None if each id has a vector of its own


@dataclass
class Context(Multistreamable):
    """The state of one lookup, from its request to its result."""

    members: Sequence[Member] = ()
    batch: Batch | None = None
    may_join: bool = False  # whether the features' vectors may come as one tensor
    routes: list[_Route] = field(default_factory=list)
    finish: _Finish = list
    error: Exception | None = None
    spent: Sequence[tuple[Quotas, int]] = ()

    def record_stream(self, stream: Any) -> None:
        routed = [tensor for route in self.routes for tensor in (route.order, route.targets)]
        for tensor in [*routed, *(self.batch or ())[:3]]:
            if tensor is not None and not tensor.is_cpu:
                tensor.record_stream(stream)


class Exchange:
    """The three stages of a torchrec ``ShardedModule``. An error in any of them is raised on every rank."""

    def __init__(self, tables: dict[str, Any], ranks: Ranks, is_weighted: bool) -> None:
        self.tables, self.ranks, self.is_weighted = tables, ranks, is_weighted

    def request(
        self, ctx: Context, members: Sequence[Member], read: Callable[[], tuple[Batch, bool, _Finish]]
    ) -> Any:
        """Start to send ids. ``read`` checks the input, and gives it, ``may_join`` and the last step."""
        ctx.members, ranks = members, self.ranks
        if ranks.size == 1:
            ctx.batch, ctx.may_join, ctx.finish = read()
            for member, bags in zip(members, shares_of(ctx.batch, members), strict=True):
                self.tables[member.table]._layout.owners(bags.ids)  # it checks their range
            return KJTListSplitsAwaitable([NoWait(NoWait(KeyedJaggedTensor.empty(device=ranks.device)))], ctx)

        nothing = torch.empty(0, dtype=torch.int64), [0] * ranks.size
        try:
            ctx.batch, ctx.may_join, ctx.finish = read()
            shares, layouts = (
                shares_of(ctx.batch, members),
                [self.tables[member.table]._layout for member in members],
            )
            owners = owners_of_all(layouts, [bags.ids for bags in shares])
            routed = [self._route(ctx, *own) for own in zip(members, shares, owners, strict=True)]
            fields = [field for kind in zip(*routed, strict=True) for field in kind]
            alarm = _MAY_FILL * self._spend(ctx, [max(counts) for (_, counts), *_ in routed])
        except Exception as error:
            ctx.error, fields, alarm = error, [nothing] * (3 * len(members)), _BAD_INPUT
        fields.append((torch.ones(alarm * ranks.size, dtype=torch.int64), [alarm] * ranks.size))
        # Each field is a key with one bag, so that ranks always agree on the batch size.
        message = KeyedJaggedTensor(
            keys=[str(number) for number in range(len(fields))] * ranks.size,
            values=_by_rank(fields).to(ranks.device),
            lengths=torch.tensor([sizes for _, sizes in fields], device=ranks.device).t().reshape(-1),
            stride=1,
            length_per_key=[sizes[rank] for rank in range(ranks.size) for _, sizes in fields],
        )
        return KJTListSplitsAwaitable([KJTAllToAll(ranks.group, [len(fields)] * ranks.size)(message)], ctx)

    def answer(self, ctx: Context, messages: Any) -> list[Any]:
        """Look up what all the ranks asked of this one, with one lookup for each member."""
        if self.ranks.size == 1:
            assert ctx.batch is not None
            return look_up(self.tables, ctx.members, ctx.batch, ctx.may_join)[0]
        sizes, count = messages[0].lengths().view(-1, self.ranks.size).tolist(), len(ctx.members)
        for quotas, sent in ctx.spent:
            quotas.in_flight -= sent
        if _BAD_INPUT in sizes[-1]:
            self.ranks.raise_any(ctx.error)
        kinds = [sizes[at : at + count] for at in range(0, 3 * count, count)]
        *fields, _ = messages[0].values().split([*(sum(map(sum, kind)) for kind in kinds), sum(sizes[-1])])
        if _MAY_FILL in sizes[-1]:
            self._make_room(ctx.members, fields[0].split(list(map(sum, kinds[0]))))
        answers = {}
        if ctx.error is None:
            try:
                answers = self._look_up(ctx.members, fields, kinds)
            except Exception as error:
                ctx.error = error
        replies: list[Sequence[Tensor]] = []
        nothing = messages[0].values().new_empty(0, dtype=torch.float32)
        for number, member in enumerate(ctx.members):
            shapes = self._reply_sizes(member, kinds[member.mode is not None][number])
            replies += answers.get(number) or [[nothing.new_zeros(size) for size in own] for own in shapes]
        return replies

    def reply(self, ctx: Context, replies: list[Any]) -> LazyAwaitable:
        """Start to send the vectors back."""
        ranks = self.ranks
        if ranks.size == 1:
            return Deferred(lambda: ctx.finish(replies))
        pairs = list(zip(ctx.members, ctx.routes, strict=True))
        expected = [sizes for member, route in pairs for sizes in self._reply_sizes(member, route.replies)]
        # A rank that holds no table must take part in the backward pass too.
        anchor = torch.zeros(0, device=ranks.device, requires_grad=True)
        unused = torch.empty(0, dtype=torch.int32)  # with no lengths, torchrec sends the values as they are
        vectors = alltoall_sequence(
            torch.cat([anchor, *(piece for own in zip(*replies, strict=True) for piece in own)]).unsqueeze(1),
            forward_recat_tensor=unused,
            backward_recat_tensor=unused,
            lengths_after_sparse_data_all2all=unused,
            input_splits=np.sum(expected, axis=0).tolist(),
            output_splits=[sum(map(len, own)) for own in zip(*replies, strict=True)],
            group=ranks.group,
        )
        wait_for_vectors = _without_cycle(vectors)
        # Tallies ride with the alarm, so that a state dict has their totals without a collective.
        counted = [table for table in self.tables.values() if isinstance(table, ZCHShard)]
        own = np.concatenate([[int(ctx.error is not None)], *(table._tallies() for table in counted)])
        totals = torch.tensor(own, device=ranks.device)
        summing = dist.all_reduce(totals, group=ranks.group, async_op=True)

        def finish() -> Any:
            arrived = wait_for_vectors().view(-1)
            summing.wait()
            others, start = totals.cpu().numpy() - own, 1
            for table in counted:
                table._tallies_elsewhere = others[start : start + len(table._tallies_elsewhere)]
                start += len(table._tallies_elsewhere)
            if others[0] or ctx.error is not None:
                ranks.raise_any(ctx.error)
            pieces = arrived.split([sizes[rank] for rank in range(ranks.size) for sizes in expected])
            parts = [pieces[number :: len(expected)] for number in range(len(expected))]
            vectors: list[Tensor] = []
            for number, (member, route) in enumerate(pairs):
                joined, starts = (
                    self._join(member, route, *parts[2 * number : 2 * number + 2]),
                    route.bags.bag_starts,
                )
                vectors += (
                    joined.split([end - start for start, end in pairwise(starts)]) if starts[2:] else [joined]
                )
            return ctx.finish(vectors)

        return Deferred(finish)

    def _spend(self, ctx: Context, counts: Sequence[int]) -> bool:
        """Take the most ids that go to one shard of each member, and return whether any shard may fill."""
        shards = zip([self.tables[member.table] for member in ctx.members], counts, strict=True)
        ctx.spent = [(s._quotas, count) for s, count in shards if isinstance(s, ZCHShard) and s.training]
        return sum(quotas.spend(count) for quotas, count in ctx.spent) > 0

    def _make_room(self, members: Sequence[Member], ids: Sequence[Tensor]) -> None:
        shards = zip([self.tables[member.table] for member in members], ids, strict=True)
        unsettled = {
            s: own for s, own in shards if isinstance(s, ZCHShard) and s._quotas.allowance < math.inf
        }
        if unsettled:
            make_room(list(unsettled), list(unsettled.values()), self.ranks)

    def _route(
        self, ctx: Context, member: Member, bags: Batch, owners: np.ndarray
    ) -> list[tuple[Tensor, _Sizes]]:
        """Return a request's three fields in order of owner: ids, the lengths of parts, and weights."""
        order, size = np.argsort(owners, kind="stable"), self.ranks.size
        bounds = np.searchsorted(owners, np.arange(size + 1, dtype=owners.dtype), sorter=order)
        counts = replies = np.diff(bounds).tolist()
        lengths = weights = torch.empty(0, dtype=torch.int64), [0] * size
        # Weights that are learned stay here, where their gradient is needed.
        keeps_weights = bags.weights is not None and (bags.weights.requires_grad or not self.is_weighted)
        targets = None
        if member.mode in ("sum", "mean") and bags.offsets is not None and not keeps_weights:
            sizes = np.diff(bags.offsets.cpu().numpy())
            bag_of = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes).take(order)
            is_first = np.ones(len(order) + 1, bool)
            np.not_equal(bag_of[1:], bag_of[:-1], out=is_first[1:-1])
            is_first[bounds] = True
            firsts = np.flatnonzero(is_first)
            replies = np.diff(np.searchsorted(firsts, bounds)).tolist()
            lengths = torch.from_numpy(np.diff(firsts)), replies
            targets = torch.from_numpy(bag_of[firsts[:-1]]).to(bags.ids.device, torch.int64)
        elif member.mode is not None:
            lengths = torch.ones(len(order), dtype=torch.int64, device="cpu"), counts
        if self.is_weighted and bags.weights is not None:
            scales = np.ones(len(order)) if keeps_weights else bags.weights.cpu().numpy().take(order)
            weights = torch.from_numpy(scales.astype(np.float64).view(np.int64)), counts
        ctx.routes.append(_Route(bags, torch.from_numpy(order).to(bags.ids.device), replies, targets))
        return [(torch.from_numpy(bags.ids.cpu().numpy().take(order)), counts), lengths, weights]

    def _reply_sizes(self, member: Member, counts: _Sizes) -> list[_Sizes]:
        """Return the sizes of a reply's two fields: vectors, and how many ids of each part had a row."""
        width = self.tables[member.table].weight.shape[1]
        return [[count * width for count in counts], [0 if member.mode is None else n for n in counts]]

    def _look_up(
        self, members: Sequence[Member], fields: Sequence[Tensor], sizes: Sequence[Sequence[_Sizes]]
    ) -> dict[int, list[Sequence[Tensor]]]:
        """Return the two fields of each rank's reply, by the number of each member that this rank holds."""
        # A table with no ids is looked up too, so that clocks keep in step.
        held = [number for number, member in enumerate(members) if self.tables[member.table]._is_holder]
        if not held:
            return {}
        (ids, lengths, weights), size, is_pooled = fields, self.ranks.size, members[0].mode is not None
        # What each rank asks of a member is a feature, so that its vectors are a tensor of their own.
        id_counts, bag_counts = (
            [count for number in held for count in kind[number]] for kind in (sizes[0], sizes[is_pooled])
        )
        offsets = F.pad(lengths.cumsum(0), (1, 0)) if is_pooled else None
        scales = weights.view(torch.float64).float() if self.is_weighted else None
        batch = Batch(ids, offsets, scales, [0, *accumulate(id_counts)], [0, *accumulate(bag_counts)])
        sums = [
            members[number]._replace(mode="sum" if is_pooled else None, num_features=size) for number in held
        ]
        vectors, rows = look_up(self.tables, sums, batch, False)
        hits = lengths
        if offsets is not None and len(rows) and rows.min() < 0:
            hits = F.pad((rows >= 0).cumsum(0), (1, 0))[offsets].diff()
        own_hits = hits.float().split([count * is_pooled for count in bag_counts])
        return {
            number: [[each.view(-1) for each in vectors[at : at + size]], own_hits[at : at + size]]
            for number, at in zip(held, range(0, len(vectors), size), strict=True)
        }

    def _join(
        self, member: Member, route: _Route, parts: Sequence[Tensor], counts: Sequence[Tensor]
    ) -> Tensor:
        """Return a member's result, given the two fields of each rank's reply."""
        bags, order, replies, targets = route
        parts = [part.view(-1, self.tables[member.table].weight.shape[1]) for part in parts]
        hits = torch.cat([own.detach() for own in counts])
        if targets is None or bags.offsets is None:
            vectors = torch.cat(parts)
            if member.mode is None:
                return torch.empty_like(vectors).index_copy_(0, order, vectors)
            places = torch.arange(len(order), device=order.device).masked_fill_(hits == 0, -1)
            places = torch.empty_like(order).index_copy_(0, order, places)
            return TableGroup.alone(vectors, member.mode, False).read(
                lone_batch(places, bags.offsets, bags.weights)
            )[0]
        count = len(bags.offsets) - 1
        sums = parts[0].new_zeros(count, parts[0].shape[1])
        for own, part in zip(targets.split(replies), parts, strict=True):
            sums.index_add_(0, own, part)
        if member.mode == "sum":
            return sums
        return sums / hits.new_zeros(count).index_add_(0, targets, hits).clamp_(min=1).unsqueeze(1)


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


def shares_of(batch: Batch, members: Sequence[Member]) -> list[Batch]:
    """Return the features of each member, as a batch of their own."""
    shares = []
    for first, end in pairwise([0, *accumulate(member.num_features for member in members)]):
        ids, bags = ([at - starts[first] for at in starts[first : end + 1]] for starts in batch[3:])
        shares.append(Batch(*share(batch, first, end), ids, bags))
    return shares


def _without_cycle(request: Any) -> Callable[[], Tensor]:
    """Return what waits for ``request``.

    torchrec's request and its graph refer to each other until the backward pass. If none comes, the
    lookup's rows would be safe from eviction until the garbage collector ran.
    """
    if not isinstance(request, Request):
        return request.wait
    link = request.dummy_tensor
    request.dummy_tensor = link.detach()

    def wait() -> Tensor:
        request.dummy_tensor = link
        try:
            return request.wait()
        finally:
            request.dummy_tensor = link.detach()

    return wait


def _by_rank(fields: Sequence[tuple[Tensor, _Sizes]]) -> Tensor:
    """Join fields, each in order of rank, into all of rank 0's, then all of rank 1's, and so on."""
    pieces = zip(*(values.split(sizes) for values, sizes in fields), strict=True)
    return torch.cat([piece for own in pieces for piece in own])
