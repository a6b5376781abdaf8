import pytest
import torch
import torch.distributed as dist
from torch import nn

from lowprec import ZCHEmbedding, optim, zch
from lowprec.torchrec import shard
from tests.torchrec.samples import everywhere


def run_and_log(plan, first_id):
    """Train a sharded table that evicts. Return each step's deltas by rank, and what the table then held."""
    model = shard(nn.Sequential(ZCHEmbedding(60, 4, eviction=zch.TTL(2))), plan)
    table, optimizer = model.module[0], optim.SGD(model.parameters(), lr=0.1)
    log, steps = zch.DeltaLog(table), []
    for step in range(5):
        optimizer.zero_grad()
        model(torch.arange(8) + first_id + 4 * step + dist.get_rank()).sum().backward()
        optimizer.step()
        own = {name: value.tolist() for name, value in log.next().items()}
        steps.append((everywhere(own), {k: v for part in everywhere(held(table)) for k, v in part.items()}))
    return steps


def held(table):
    return dict(zip(*(each.tolist() for each in table.export_rows()), strict=True))


def as_delta(lists):
    delta = {
        name: torch.tensor(value, dtype=torch.int64) for name, value in lists.items() if name != "vectors"
    }
    return delta | {"vectors": torch.tensor(lists["vectors"]).view(-1, 4)}


def test_one_table_follows_every_shard_through_restarts_on_other_ranks(pool, tmp_path):
    serving, stale = ZCHEmbedding(60, 4).eval(), None
    for size, plan, first_id in [(3, "row_wise", 0), (2, "row_wise", 18), (2, "table_wise", 100)]:
        steps = pool.run(size, run_and_log, plan=plan, first_id=first_id)[0]
        for deltas, expected in steps[:2]:
            for delta in deltas:
                serving.apply_delta(as_delta(delta))
            assert held(serving) == expected
        if stale is not None:
            with pytest.raises(ValueError, match="of shard 0 is from a log that a newer one has replaced"):
                serving.apply_delta(stale)

        serving.save(tmp_path / "server")  # the server restarts too
        serving = ZCHEmbedding(60, 4).eval()
        serving.load(tmp_path / "server")
        for rank in reversed(range(size)):  # one log runs ahead of the others
            for deltas, _ in steps[2:]:
                serving.apply_delta(as_delta(deltas[rank]))
        assert held(serving) == steps[-1][1]
        stale = as_delta(steps[-1][0][0])
        with pytest.raises(ValueError, match="applied already"):
            for delta in steps[-1][0]:
                serving.apply_delta(as_delta(delta))
