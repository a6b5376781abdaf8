"""The replay of a ZCH step in a real CUDA graph. ``test_graphs`` has the stand-in's."""

import pytest
import torch

from lowprec import ZCHEmbeddingBag, optim, zch

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.mark.filterwarnings("ignore:this ZCH")
@pytest.mark.parametrize("admission", [zch.MinCount(2), zch.Probability(0.5)])
@pytest.mark.parametrize("eviction", [None, zch.LRU(), zch.LFU(half_life=1), zch.Adaptive(), zch.TTL(9)])
def test_replays_equal_eager_steps(eviction, admission):
    batches = torch.randint(50_000, (300, 64, 8), device="cuda")

    def run(is_captured):
        table = ZCHEmbeddingBag(9000, 16, eviction=eviction, admission=admission, seed=1, device="cuda")
        optimizer = optim.Adam(table.parameters(), sparse_step=True, capturable=True)
        ids, graph = batches[0].clone(), torch.cuda.CUDAGraph()

        def step():
            optimizer.zero_grad()
            table(ids).square().sum().backward()
            optimizer.step()

        step()
        if is_captured:
            with torch.cuda.graph(graph):
                step()
        for number, batch in enumerate(batches):
            ids.copy_(batch)
            graph.replay() if is_captured and number % 50 else step()
        return table.state_dict(), optimizer.state[table.weight]["exp_avg"]

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
