"""One sharded lookup: ids go to their owners, and vectors come back, by torchrec's all-to-alls.

A bag is cut into one part for each rank that owns some of its ids. The owner sums the part and
counts its hits, and the rank that asked adds the parts up. Only parts that have ids travel, so
no rank needs another's batch size, and a mean can leave out the misses of every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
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

from lowprec.tensor import lookup
from lowprec.tensor.bags import Bags
from lowprec.torchrec.features import Group, look_up
from lowprec.torchrec.ownership import owners_of_all
from lowprec.torchrec.ranks import Ranks
from lowprec.torchrec.zch_shard import ZCHShard

_Sizes = list[int]  # one for each rank
_Finish = Callable[[list[Tensor]], Any]


class _Route(NamedTuple):
    """What a rank must remember of a request, to make sense of the replies."""

    bags: Bags
    order: Tensor  # the places of the ids, as sent
    replies: _Sizes  # how many vectors will come back
    targets: Tensor | None  # the bag of each of those; None if each id has a vector of its own


@dataclass
class Context(Multistreamable):
    """The state of one lookup, from its request to its result."""

    groups: Sequence[Group] = ()
    bags: list[Bags] = field(default_factory=list)
    routes: list[_Route] = field(default_factory=list)
    finish: _Finish = list
    error: Exception | None = None

    def record_stream(self, stream: Any) -> None:
        routed = [tensor for route in self.routes for tensor in (route.order, route.targets)]
        for tensor in [*routed, *(tensor for bags in self.bags for tensor in bags)]:
            if tensor is not None and not tensor.is_cpu:
                tensor.record_stream(stream)


class Exchange:
    """The three stages of a torchrec ``ShardedModule``. An error in any of them is raised on every rank."""

    def __init__(self, tables: dict[str, Any], ranks: Ranks, is_weighted: bool) -> None:
        self.tables, self.ranks, self.is_weighted = tables, ranks, is_weighted

    def request(
        self, ctx: Context, groups: Sequence[Group], read: Callable[[], tuple[list[Bags], _Finish]]
    ) -> Any:
        """Start to send ids. ``read`` checks the input, and gives each group's bags and the last step."""
        ctx.groups, ranks = groups, self.ranks
        if ranks.size == 1:
            ctx.bags, ctx.finish = read()
            for group, bags in zip(groups, ctx.bags, strict=True):
                self.tables[group.table]._layout.owners(bags.ids)  # it checks their range
            return KJTListSplitsAwaitable([NoWait(NoWait(KeyedJaggedTensor.empty(device=ranks.device)))], ctx)

        nothing = torch.empty(0, dtype=torch.int64), [0] * ranks.size
        try:
            ctx.bags, ctx.finish = read()
            layouts = [self.tables[group.table]._layout for group in groups]
            owners = owners_of_all(layouts, [bags.ids for bags in ctx.bags])
            fields = [f for own in zip(groups, ctx.bags, owners, strict=True) for f in self._route(ctx, *own)]
            fields.append(nothing)
        except Exception as error:
            ctx.error, alarm = error, (torch.ones(ranks.size, dtype=torch.int64), [1] * ranks.size)
            fields = [nothing] * (3 * len(groups)) + [alarm]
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
        """Look up what all the ranks asked of this one, with one lookup for each group."""
        if self.ranks.size == 1:
            return [vectors for vectors, _ in look_up(self.tables, ctx.groups, ctx.bags)]
        sizes = messages[0].lengths().view(-1, self.ranks.size).tolist()
        fields = messages[0].values().split([sum(own) for own in sizes])
        if any(sizes[-1]):
            self.ranks.raise_any(ctx.error)
        answers = {}
        if ctx.error is None:
            try:
                answers = self._look_up(ctx.groups, fields)
            except Exception as error:
                ctx.error = error
        replies: list[tuple[Tensor, _Sizes]] = []
        for number, group in enumerate(ctx.groups):
            shapes = self._reply_sizes(group, sizes[3 * number + (group.mode is not None)])
            parts = answers.get(number) or [fields[0].new_zeros(sum(s), dtype=torch.float32) for s in shapes]
            replies += zip(parts, shapes, strict=True)
        return replies

    def reply(self, ctx: Context, replies: list[Any]) -> LazyAwaitable:
        """Start to send the vectors back."""
        ranks = self.ranks
        if ranks.size == 1:
            return _Deferred(lambda: ctx.finish(replies))
        pairs = list(zip(ctx.groups, ctx.routes, strict=True))
        expected = [sizes for group, route in pairs for sizes in self._reply_sizes(group, route.replies)]
        # A rank that holds no table must take part in the backward pass too.
        anchor = torch.zeros(0, device=ranks.device, requires_grad=True), [0] * ranks.size
        unused = torch.empty(0, dtype=torch.int32)  # with no lengths, torchrec sends the values as they are
        vectors = alltoall_sequence(
            _by_rank([*replies, anchor]).unsqueeze(1),
            forward_recat_tensor=unused,
            backward_recat_tensor=unused,
            lengths_after_sparse_data_all2all=unused,
            input_splits=np.sum(expected, axis=0).tolist(),
            output_splits=np.sum([sizes for _, sizes in replies], axis=0).tolist(),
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
            return ctx.finish([self._join(*pair, *parts[2 * n : 2 * n + 2]) for n, pair in enumerate(pairs)])

        return _Deferred(finish)

    def _route(
        self, ctx: Context, group: Group, bags: Bags, owners: np.ndarray
    ) -> list[tuple[Tensor, _Sizes]]:
        """Return a request's three fields in order of owner: ids, the lengths of parts, and weights."""
        order, size = np.argsort(owners, kind="stable"), self.ranks.size
        bounds = np.searchsorted(owners, np.arange(size + 1, dtype=owners.dtype), sorter=order)
        counts = replies = np.diff(bounds).tolist()
        lengths = weights = torch.empty(0, dtype=torch.int64), [0] * size
        # Weights that are learned stay here, where their gradient is needed.
        keeps_weights = bags.weights is not None and (bags.weights.requires_grad or not self.is_weighted)
        targets = None
        if group.mode in ("sum", "mean") and not keeps_weights:
            sizes = np.diff(bags.offsets.cpu().numpy())
            bag_of = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes).take(order)
            is_first = np.ones(len(order) + 1, bool)
            np.not_equal(bag_of[1:], bag_of[:-1], out=is_first[1:-1])
            is_first[bounds] = True
            firsts = np.flatnonzero(is_first)
            replies = np.diff(np.searchsorted(firsts, bounds)).tolist()
            lengths = torch.from_numpy(np.diff(firsts)), replies
            targets = torch.from_numpy(bag_of[firsts[:-1]]).to(bags.ids.device, torch.int64)
        elif group.mode is not None:
            lengths = torch.ones(len(order), dtype=torch.int64, device="cpu"), counts
        if self.is_weighted and bags.weights is not None:
            scales = np.ones(len(order)) if keeps_weights else bags.weights.cpu().numpy().take(order)
            weights = torch.from_numpy(scales.astype(np.float64).view(np.int64)), counts
        ctx.routes.append(_Route(bags, torch.from_numpy(order).to(bags.ids.device), replies, targets))
        return [(torch.from_numpy(bags.ids.cpu().numpy().take(order)), counts), lengths, weights]

    def _reply_sizes(self, group: Group, counts: _Sizes) -> list[_Sizes]:
        """Return the sizes of a reply's two fields: vectors, and how many ids of each part had a row."""
        width = self.tables[group.table].weight.shape[1]
        return [[count * width for count in counts], [0 if group.mode is None else n for n in counts]]

    def _look_up(self, groups: Sequence[Group], fields: Sequence[Tensor]) -> dict[int, list[Tensor]]:
        """Return the two fields of a reply, by the number of each group whose table this rank holds."""
        # A table with no ids is looked up too, so that clocks keep in step.
        held = [number for number, group in enumerate(groups) if self.tables[group.table]._is_holder]
        sums, bags, answers = [], [], {}
        for number in held:
            ids, lengths, weights = fields[3 * number : 3 * number + 3]
            scales = weights.view(torch.float64).float() if self.is_weighted else None
            bags.append(Bags(ids, F.pad(lengths.cumsum(0), (1, 0)), scales))
            sums.append(groups[number]._replace(mode=groups[number].mode and "sum"))
        for number, own, (vectors, rows) in zip(held, bags, look_up(self.tables, sums, bags), strict=True):
            hits = fields[3 * number + 1]
            if groups[number].mode is not None and len(rows) and rows.min() < 0:
                hits = F.pad((rows >= 0).cumsum(0), (1, 0))[own.offsets].diff()
            answers[number] = [vectors.view(-1), hits.float()]
        return answers

    def _join(self, group: Group, route: _Route, parts: Sequence[Tensor], counts: Sequence[Tensor]) -> Tensor:
        """Return a group's result, given the two fields of each rank's reply."""
        bags, order, replies, targets = route
        parts = [part.view(-1, self.tables[group.table].weight.shape[1]) for part in parts]
        hits = torch.cat([own.detach() for own in counts])
        if targets is None:
            vectors = torch.cat(parts)
            if group.mode is None:
                return torch.empty_like(vectors).index_copy_(0, order, vectors)
            places = torch.arange(len(order), device=order.device).masked_fill_(hits == 0, -1)
            places = torch.empty_like(order).index_copy_(0, order, places)
            rows = lookup.Rows(places, places, False)
            return lookup.pool(vectors, rows, bags.offsets, bags.weights, group.mode)
        count = len(bags.offsets) - 1
        sums = parts[0].new_zeros(count, parts[0].shape[1])
        for own, part in zip(targets.split(replies), parts, strict=True):
            sums.index_add_(0, own, part)
        if group.mode == "sum":
            return sums
        return sums / hits.new_zeros(count).index_add_(0, targets, hits).clamp_(min=1).unsqueeze(1)


class _Deferred(LazyAwaitable):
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
