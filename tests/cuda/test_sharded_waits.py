"""How often a sharded step waits for the stand-in device, and that it gets the CPU's numbers."""

import pytest
import torch
import torch.distributed as dist

from lowprec import optim, zch
from tests.cuda import stand_in, worker
from tests.cuda.models import DEVICE, configs, converted, features

pytestmark = [pytest.mark.stand_in, pytest.mark.triton, pytest.mark.launches]


def two_steps(device, rank, kind, widths):
    from lowprec.torchrec import ZCHEmbeddingBagCollection, shard

    torch.manual_seed(0)
    if kind == "converted":
        tables = converted(configs(widths))
    else:
        rows = {"roomy": 200, "filling": 13, "data_parallel": 13}[kind]
        tables = ZCHEmbeddingBagCollection(configs(widths, rows), device="meta", eviction=zch.LRU(), seed=1)
    model = shard(tables, kind if kind == "data_parallel" else "row_wise", device=device)
    optimizer = optim.SGD(model.parameters(), 0.1, sparse_step=True)
    for seed in (rank, 2 + rank):
        given = features(len(widths), 6, seed).to(device)
        with stand_in.counted() as log:
            optimizer.zero_grad()
            output = model(given).values()
            output.square().sum().backward()
            optimizer.step()
    counters = [value.tolist() for name, value in model.state_dict().items() if name.endswith("counters")]
    return output.detach().cpu(), counters, log.waits


def on_both_devices(rank, folder, *arguments):
    stand_in.init_process_group(f"file://{folder}/store", rank, 2)
    try:
        return [two_steps(torch.device(device), rank, *arguments) for device in (DEVICE, "cpu")]
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    ("kind", "widths", "waits"),
    [
        ("roomy", [8], 1),
        ("filling", [8, 8, 4], 2),
        ("converted", [8, 8, 8], 1),
        ("data_parallel", [8, 8, 8], 2),
    ],
)
def test_a_sharded_step_waits_at_most_twice_for_all_its_tables(kind, widths, waits, tmp_path):
    other = worker.pool("second rank").submit(on_both_devices, 1, tmp_path, kind, widths)
    for on_device, on_cpu in (on_both_devices(0, tmp_path, kind, widths), other.result()):
        assert len(on_device[2]) == waits, on_device[2]
        assert on_cpu[0].any() and on_device[1] == on_cpu[1]
        torch.testing.assert_close(on_device[0], on_cpu[0], atol=0, rtol=2**-7)
