"""``sample`` and ``topk`` over all the shards of a ZCH table. Every rank calls these together."""

import torch
from torch import Tensor

from lowprec.distributed.ranks import Ranks
from lowprec.tables import retrieval
from lowprec.tables.zch_table import MappedTable


def sample(shard: MappedTable, ranks: Ranks, n: int, generator: torch.Generator | None) -> Tensor:
    """Draw places among the ids of all the ranks, and ask each place's rank for its id."""
    sizes, device = torch.tensor(ranks.gather(shard.num_ids), device="cpu"), shard.check_real()
    with ranks.together():
        places = retrieval.draw_places(int(sizes.sum()), n, generator, device).cpu()
    owners, order = torch.searchsorted(sizes.cumsum(0), places, right=True).sort()
    asked = owners.bincount(minlength=ranks.size).tolist()
    given = [counts[ranks.own] for counts in ranks.gather(asked)]
    wanted = ranks.send_rows(places[order] - (sizes.cumsum(0) - sizes)[owners], asked, given)
    ids = ranks.send_rows(shard.reading_shared(lambda: shard.index.nth_ids(wanted)), given, asked)
    return torch.empty_like(places).index_copy_(0, order, ids.cpu()).to(device)


def topk(shard: MappedTable, ranks: Ranks, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Have each rank search its own rows for the queries of all, and keep the best of their answers."""
    sizes, device, width = ranks.gather(shard.num_ids), shard.check_real(), shard.store.weight.shape[1]
    with ranks.together():
        retrieval.check_queries(queries, width, device)
        k = retrieval.checked_k(k, sum(sizes))
    calls = ranks.gather((queries.detach().reshape(-1, width).float().cpu().clone(), k))
    answers = [
        retrieval.topk(shard, theirs.to(device), min(most, sizes[ranks.own])) for theirs, most in calls
    ]
    count, lengths = len(calls[ranks.own][0]), [min(k, size) for size in sizes]
    sent, received = [scores.numel() for scores, _ in answers], [count * length for length in lengths]

    def collected(parts: tuple[Tensor, ...]) -> Tensor:
        arrived = ranks.send_rows(torch.cat([part.flatten() for part in parts]), sent, received).to(device)
        return torch.cat(
            [part.view(count, n) for part, n in zip(arrived.split(received), lengths, strict=True)], 1
        )

    scores, ids = map(collected, zip(*answers, strict=True))
    best, places = scores.topk(k)
    return best.view(*queries.shape[:-1], k), ids.gather(1, places).view(*queries.shape[:-1], k)
