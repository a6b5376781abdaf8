"""The first half of a sharded lookup: ids travel to the ranks that own them.

Ranks first exchange a header of sizes, and reading it is the one time that the host waits for a device.
Each rank's message then has its ids, the lengths of their parts, and their weights.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from lowprec.distributed.ranks import Ranks
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.routing import Routes, route
from lowprec.torchrec.collections.features import Member
from lowprec.torchrec.collections.grouped_lookup import layout_of
from lowprec.torchrec.sharding.ownership import owners_of_all

IDS, PARTS, _MOST = range(3)


class Request:
    """What this rank asks of the others, and they of it. Its methods are called in the order below.

    Attributes:
        has_parts: Whether owners sum the parts of its bags. If not, each id is a part.
        asked: How many ids and parts this rank sends: by rank, then ``IDS`` and ``PARTS``, then member.
        given: The same of those that it receives.
        arrivals: For each member, a bound on the ids that any one shard gets.
        is_bad: Whether any rank's input was refused. If so, nothing more is sent.
        ranks_agree: Whether all passed the same ``insert``.
    """

    routes: Routes | None = None
    has_parts = is_bad = False

    def __init__(self, members: Sequence[Member], ranks: Ranks, is_weighted: bool) -> None:
        self.members, self._ranks, self._is_weighted = members, ranks, is_weighted
        self._fields = [IDS] + [PARTS] * (members[0].mode is not None) + [IDS] * is_weighted
        self._header = torch.zeros(
            2, ranks.size, 3 * len(members) + 1, dtype=torch.int64, device=ranks.device
        )

    def sort(self, batch: Batch, shards: Sequence[Any], insert: bool) -> None:
        """Put a checked batch in order of owner. Until this succeeds, the header says that it was bad."""
        ids, _, weights, starts, _ = sent = by_member(batch, self.members)
        owners = owners_of_all([shard._layout for shard in shards], ids, starts)
        # Weights that are learned stay here, where their gradient is needed.
        keeps_weights = weights is not None and (weights.requires_grad or not self._is_weighted)
        self.has_parts = self.members[0].mode in ("sum", "mean") and not keeps_weights
        if not self.has_parts:
            ones = torch.ones_like(ids, dtype=torch.float32) if self._is_weighted else None
            sent = Batch(ids, None, ones, starts, starts)
        routes = route(sent, owners, self._ranks.size)
        most = routes.counts[:, IDS].amax(0)  # in eval too, since a pipeline may answer after `train()`
        sizes = [routes.counts.flatten(1), most.expand(self._ranks.size, -1)]
        self._header[0] = F.pad(torch.cat(sizes, 1), (0, 1), value=1 + insert)
        self.routes = routes

    def announce(self) -> None:
        """Start to send the header."""
        own, others = self._header.unbind()
        self._work = dist.all_to_all_single(others, own, group=self._ranks.group, async_op=True)

    def send(self) -> None:
        """Read the header, and start to send the messages."""
        self._work.wait()
        header = self._header.cpu().numpy()
        self.asked, self.given = header[..., :-1].reshape(2, self._ranks.size, 3, -1)
        self.arrivals, self.is_bad = self.given[:, _MOST].sum(0).tolist(), not header[1, :, -1].all()
        self.ranks_agree = len(set(header[1, :, -1])) == 1
        self._message = self._header[:0].view(-1)
        if self.is_bad or self.routes is None:
            return
        ids, weights, _, lengths, _ = self.routes
        fields = [ids, lengths] + ([] if weights is None else [weights.double().view(torch.int64)])
        asked, given = (counts[:, self._fields].sum(2) for counts in (self.asked, self.given))
        pieces = [
            field[: sum(sizes)].split(sizes) for field, sizes in zip(fields, asked.T.tolist(), strict=False)
        ]
        self._message = ids.new_empty(given.sum())
        self._work = dist.all_to_all_single(
            self._message,
            torch.cat([piece for own in zip(*pieces, strict=True) for piece in own]) if pieces[1:] else ids,
            given.sum(1).tolist(),
            asked.sum(1).tolist(),
            self._ranks.group,
            async_op=True,
        )

    def receive(self) -> Tensor:
        """Return the messages of all the ranks."""
        self._work.wait()
        return self._message

    def unpack(self, message: Tensor, held: Sequence[int]) -> Batch:
        """Return the messages as a batch, in which each ``held`` member has a feature for each rank."""
        sizes = self.given[:, self._fields]
        pieces = message.split(sizes.ravel().tolist())
        places = np.arange(sizes.size).reshape(sizes.shape)[:, :, held].transpose(1, 2, 0)
        ids, *others = (torch.cat([pieces[place] for place in field.ravel()]) for field in places)
        offsets = F.pad(others[0].cumsum(0), (1, 0)) if others else None
        weights = others[1].view(torch.float64).float() if others[1:] else None
        starts = ([0, *accumulate(self.given[:, kind, held].T.ravel().tolist())] for kind in (IDS, PARTS))
        return Batch(ids, offsets, weights, *starts)


def by_member(batch: Batch, members: Sequence[Member]) -> Batch:
    """Return a batch in which the features of each member count as one."""
    starts = layout_of(tuple(members), False).starts
    ids, bags = ([own[at] for at in starts] for own in (batch.id_starts, batch.bag_starts))
    return batch._replace(id_starts=ids, bag_starts=bags)
