"""The second half of a sharded lookup: what an owner sends back, and how the rank that asked joins it.

Neighbouring members of one width and mode make a run. For each run a reply has the vector of each part
and then, if misses change the result, how many ids of each part had a row.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from lowprec.kernels.descriptors import Batch
from lowprec.kernels.groups import share
from lowprec.tables.lookups.bags import lone_batch
from lowprec.tables.lookups.group import TableGroup
from lowprec.torchrec.collections.features import Member
from lowprec.torchrec.sharding.requests import PARTS, Request
from lowprec.torchrec.sharding.vector_all_to_all import new_buffer


class Run(NamedTuple):
    """The members from ``first`` to ``end``."""

    first: int
    end: int
    width: int
    mode: str | None

    @property
    def has_hits(self) -> bool:
        return self.mode in ("mean", "max")


def runs_of(members: Sequence[Member], widths: Sequence[int]) -> list[Run]:
    """Return the runs that the members make."""
    runs: list[Run] = []
    for kind, own in groupby(zip(widths, [member.mode for member in members], strict=True)):
        first = runs[-1].end if runs else 0
        runs.append(Run(first, first + len(list(own)), *kind))
    return runs


def sizes_of(runs: Sequence[Run], counts: np.ndarray) -> np.ndarray:
    """Return the lengths of the replies to a request's ``counts``: by rank, then run, then the two fields."""
    return _parts(runs, counts)[:, :, None] * [(run.width, run.has_hits) for run in runs]


def pieces_of(
    runs: Sequence[Run], held: Sequence[int], batch: Batch, vectors: Sequence[Tensor], rows: Tensor
) -> list[Tensor]:
    """Return the replies in the order that they are sent, given the lookup of ``Request.unpack``'s batch."""
    size, hits = len(vectors) // len(held), ()
    if batch.offsets is not None and any(run.has_hits for run in runs):
        counts = F.pad((rows >= 0).cumsum(0), (1, 0))[batch.offsets].diff().float()
        hits = counts.split(np.diff(batch.bag_starts).tolist())
    features = [
        [size * at for at, number in enumerate(held) if run.first <= number < run.end] for run in runs
    ]
    return [
        field[feature + rank].view(-1)
        for rank in range(size)
        for run, own in zip(runs, features, strict=True)
        for field in (vectors, hits)[: 1 + run.has_hits]
        for feature in own
    ]


def joined(
    runs: Sequence[Run], request: Request, arrived: Tensor, batch: Batch, may_join: bool
) -> list[Tensor]:
    """Return each feature's vectors. With ``may_join``, several may come as the columns of one tensor."""
    assert request.routes is not None
    fields = _by_column(arrived, sizes_of(runs, request.asked).reshape(-1, 2 * len(runs)))
    all_bags = _by_column(request.routes.bags, _parts(runs, request.asked))
    starts = [0, *accumulate(member.num_features for member in request.members)]
    outputs: list[Tensor] = []
    for run, parts, hits, bags in zip(runs, fields[::2], fields[1::2], all_bags, strict=True):
        first, end, parts = starts[run.first], starts[run.end], parts.view(-1, run.width)
        sizes = [stop - start for start, stop in pairwise(batch.bag_starts[first : end + 1])]
        bags = bags - (batch.bag_starts if request.has_parts else batch.id_starts)[first]
        if request.has_parts:
            if may_join and sizes[0]:  # number the bags by example, so that their sums lie side by side
                bags = bags * len(sizes) - bags // sizes[0] * (sum(sizes) - 1)
            vectors = _Sum.apply(parts, bags, sum(sizes))
            if run.has_hits:
                vectors = vectors / _Sum.apply(hits.detach().view(-1, 1), bags, sum(sizes)).clamp_(min=1)
            if may_join:
                outputs.append(vectors.view(sizes[0], len(sizes) * run.width))
                continue
        elif run.mode is None:
            vectors = torch.empty_like(parts).index_copy_(0, bags, parts)
        else:
            places = torch.arange(len(bags), device=bags.device)
            places = places.masked_fill_(hits == 0, -1) if run.has_hits else places
            _, offsets, weights = share(batch, first, end)
            own = lone_batch(torch.empty_like(bags).index_copy_(0, bags, places), offsets, weights)
            (vectors,) = TableGroup.alone(parts, run.mode, False).read(own)
        outputs += by_feature(vectors, sizes, run.mode)
    return outputs


def by_feature(vectors: Tensor, sizes: Sequence[int], mode: str | None) -> Sequence[Tensor]:
    """Cut ``vectors`` into runs. Unpooled ones reach the user as they are, who may change each in place."""
    if not sizes[1:]:
        return [vectors]
    parts = vectors.split(list(sizes))
    return [part.clone() for part in parts] if mode is None else parts


def _parts(runs: Sequence[Run], counts: np.ndarray) -> np.ndarray:
    return np.add.reduceat(counts[:, PARTS], [run.first for run in runs], axis=1)


def _by_column(values: Tensor, sizes: np.ndarray) -> list[Tensor]:
    """Cut ``values`` into pieces of ``sizes``, row by row, and join those of each column."""
    values = values if len(values) == sizes.sum() else values[: sizes.sum()]
    if not sizes[:, 1:].any():  # they are together already
        return [values, *[values[:0]] * (sizes.shape[1] - 1)]
    pieces = values.split(sizes.ravel().tolist())
    return [torch.cat(pieces[column :: sizes.shape[1]]) for column in range(sizes.shape[1])]


class _Sum(torch.autograd.Function):
    """Add up each bag's parts in order of rank. On a GPU ``index_add_`` would take them in any order."""

    @staticmethod
    def forward(ctx: Any, parts: Tensor, bags: Tensor, count: int) -> Tensor:
        ctx.save_for_backward(bags)
        if bags.is_cpu:
            return parts.new_zeros(count, parts.shape[1]).index_add_(0, bags, parts)
        ordered, places = bags.sort(stable=True)
        offsets = torch.searchsorted(ordered, torch.arange(count, device=bags.device))
        return F.embedding_bag(places, parts.detach(), offsets, mode="sum")

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (bags,), width = ctx.saved_tensors, grad.shape[1]
        parts = new_buffer(len(bags) * width, grad.device).view(len(bags), width)
        return torch.index_select(grad, 0, bags, out=parts), None, None
