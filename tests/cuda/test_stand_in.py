"""Checkpoints and deltas on a device that is not the CPU, where a tensor in the wrong place is an error."""

from functools import partial
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from lowprec import ZCHEmbedding, optim, zch
from tests.cuda import stand_in
from tests.cuda.models import DEVICE, assert_same

pytestmark = [pytest.mark.stand_in, pytest.mark.triton]

OPTIMIZERS = {
    "capturable": partial(optim.Adam, lr=0.1, sparse_step=True, capturable=True),
    "fused": partial(torch.optim.Adam, lr=0.1, fused=True),
}


def build(device=DEVICE):
    return ZCHEmbedding(4, 8, eviction=zch.LRU(), seed=1, device=device)


def train(table, optimizer, *ids):
    optimizer.zero_grad()
    table(torch.tensor(ids).to(DEVICE)).square().sum().backward()
    optimizer.step()


def vectors(table):
    ids, values = (each.cpu() for each in table.export_rows())
    return dict(zip(ids.tolist(), values.tolist(), strict=True))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_loaded_optimizer_counts_its_steps_on_the_device_and_resumes_exactly(name, tmp_path):
    table, resumed = build(), build()
    optimizer, other = (OPTIMIZERS[name](each.parameters()) for each in (table, resumed))
    train(table, optimizer, 1, 2, 3)
    table.save(tmp_path / "table", optimizer)
    resumed.load(tmp_path / "table", other)
    assert other.state[resumed.weight]["step"].device == torch.device(DEVICE)
    train(table, optimizer, 3, 4, 5), train(resumed, other, 3, 4, 5)
    assert vectors(resumed) == vectors(table)


def test_a_state_dict_resumes_a_capturable_optimizer_ready_for_capture():
    results = []
    for _ in range(2):
        weight = torch.nn.Parameter(torch.ones(64, dtype=torch.bfloat16, device=DEVICE))
        optimizer, weight.grad = OPTIMIZERS["capturable"]([weight]), torch.ones_like(weight)
        optimizer.step()
        if results:
            saved, optimizer = optimizer.state_dict(), OPTIMIZERS["capturable"]([weight])
            optimizer.load_state_dict(saved)
        with stand_in.captured():
            optimizer.step()
        results.append(weight.detach().cpu())
    assert_same(*results)


def test_deltas_carry_a_table_from_the_device_to_copies_there_and_on_the_cpu():
    table, copies = build(), [build().eval(), build("cpu").eval()]
    optimizer, log = optim.SGD(table.parameters(), 0.1, sparse_step=True), zch.DeltaLog(table)
    for ids in ((1, 2, 3), (3, 4, 5)):
        train(table, optimizer, *ids)
        delta = log.next()
        for copy in copies:
            copy.apply_delta(delta)
            assert vectors(copy) == vectors(table)


def test_a_table_on_a_device_cannot_go_to_another_process_and_trains_on():
    table = build()
    train(table, optimizer := OPTIMIZERS["capturable"](table.parameters()), 1, 2)
    with pytest.raises(RuntimeError, match="cannot be shared with another process"):
        ForkingPickler.dumps(table)
    train(table, optimizer, 3)
    assert sorted(vectors(table)) == [1, 2, 3]
