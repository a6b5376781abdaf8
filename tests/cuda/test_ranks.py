"""DDP and sharding on two ranks that each have the stand-in device, against the same run on their CPUs."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lowprec
from lowprec import optim, zch
from tests.cuda import stand_in, worker
from tests.cuda.models import DEVICE, configs, features, hashed

pytestmark = [pytest.mark.stand_in, pytest.mark.triton]


def sharded(device, rank, folder):
    model = lowprec.torchrec.shard(hashed(configs([8]), "meta", zch.LRU()), device=device)
    optimizer = optim.RowwiseAdagrad(model.parameters(), 0.1, sparse_step=True)
    given = features(1, 4, seed=rank).to(device)
    model(given).values().square().sum().backward()
    optimizer.step()
    lowprec.torchrec.save(folder, model, optimizer)
    lowprec.torchrec.load(folder, model, optimizer)
    return model.eval()(given).values().detach().cpu()


def replicated(device, rank, _):
    table = lowprec.ZCHEmbedding(4, 8, eviction=zch.LRU(), seed=1, device=device)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(table, nn.Linear(8, 1, bias=False).to(device)))
    optimizer = optim.SGD(model.parameters(), 0.1, sparse_step=True)
    model(torch.tensor([7, rank]).to(device)).square().sum().backward()
    optimizer.step()
    return table.eval()(torch.tensor([7, 0, 1]).to(device)).detach().cpu()


def on_both_devices(job, rank, folder):
    stand_in.init_process_group(f"file://{folder}/store", rank, 2)
    try:
        results = []
        for number, device in enumerate((DEVICE, "cpu")):
            torch.manual_seed(0)
            results.append(job(torch.device(device), rank, folder / str(number)))
        return results
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("job", [replicated, sharded])
def test_two_ranks_get_the_cpus_vectors(job, tmp_path):
    other = worker.pool("second rank").submit(on_both_devices, job, 1, tmp_path)
    for on_device, on_cpu in (on_both_devices(job, 0, tmp_path), other.result()):
        assert on_cpu.any()
        torch.testing.assert_close(on_device, on_cpu, atol=0, rtol=2**-7)
