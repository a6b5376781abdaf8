import torch

from tests.distributed.ranks import processes
from tests.tensor.drift import START, assert_follows, assert_stored, converted, table, ulp

BF16 = torch.bfloat16


def descend(module):
    optimizer = torch.optim.SGD(module.parameters(), lr=ulp(BF16) / 8)
    module.weight.grad = torch.ones(256, 32)
    for _ in range(8):
        optimizer.step()


def test_processes_that_share_a_table_add_up_their_steps_with_fresh_noise():
    module = converted(table()).share_memory()
    descend(module)
    worker = processes().Process(target=descend, args=(module,), daemon=True)
    worker.start()
    worker.join(300)
    assert worker.exitcode == 0
    descend(module)

    alone = converted(table())
    for _ in range(3):
        descend(alone)
    assert_stored(module.weight)
    assert torch.equal(module.weight, alone.weight)
    assert_follows(module.weight, START - 3 * ulp(BF16), BF16, 24)
