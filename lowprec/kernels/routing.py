"""Putting a batch in order of the ranks that own its ids. Nothing here waits for a device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowprec.kernels import ops
from lowprec.kernels.descriptors import Batch
from lowprec.kernels.devices import backend_of
from lowprec.kernels.memory import sent_to


class Routes(NamedTuple):
    """A batch in order of rank, and otherwise as it was. A part is the ids of one bag that go to one rank.

    ``bags`` and ``lengths`` have an entry for each part, and may go on past the last.
    """

    ids: Tensor
    weights: Tensor | None
    bags: Tensor
    lengths: Tensor
    counts: Tensor  # by rank, then ids and parts, then feature


def route(batch: Batch, owners: Tensor, size: int) -> Routes:
    """Sort a checked batch by its ids' ``owners``, which are below ``size``. Any weights are float32."""
    if backend_of(batch.ids.device) == "cpu":
        return Routes(*ops.load("cpu").route(batch, owners, size))
    ids, offsets, weights, id_starts, _ = batch
    count, device = len(ids), ids.device
    ranks, places = owners.to(torch.int16 if size < 2**15 else torch.int32).sort(stable=True)
    ranks, firsts = ranks.long(), torch.arange(size, device=device)[:, None] * count
    edges = torch.searchsorted(ranks * count + places, firsts + sent_to(id_starts, device))
    bags = places if offsets is None else torch.searchsorted(offsets[1:], places, right=True)
    keys = ranks * (batch.bag_starts[-1] + 1) + bags
    parts_so_far = (keys != F.pad(keys, (1, 0), value=-1)[:-1]).cumsum(0)
    starts = torch.searchsorted(parts_so_far, torch.arange(1, count + 2, device=device))
    return Routes(
        ids[places],
        None if weights is None else weights[places],
        F.pad(bags, (0, 1))[starts[:-1]],
        starts.diff(),
        torch.stack([edges, F.pad(parts_so_far, (1, 0))[edges]], 1).diff(),
    )
