import torch
from torchao.quantization import quantize_

import lowprec
from lowprec.kernels.memory import scratch

LARGE = 2**19


def test_scratch_memory_is_used_again_only_when_nothing_refers_to_it():
    first = scratch((LARGE,), torch.float32).fill_(1)
    address, view = first.data_ptr(), first[5:7].detach()
    del first
    others = [scratch((LARGE,), torch.float32).fill_(2) for _ in range(2)]
    assert view.tolist() == [1, 1]
    assert len({address, *(each.data_ptr() for each in others)}) == 3
    del view
    assert scratch((LARGE // 2,), torch.int64).data_ptr() == address


def test_large_gradients_that_wait_for_a_step_keep_their_own_values():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(8, 64), freeze=False)
    quantize_(table, lowprec.stochastic_rounding_config())
    optimizer = lowprec.optim.SGD(table.parameters(), lr=2**-13, sparse_step=True)
    for row in range(8):
        table(torch.full((2**13,), row)).backward(torch.full((2**13, 64), -float(row)))
    optimizer.step()
    assert torch.equal(table.weight.detach().float(), torch.arange(8.0)[:, None].expand(8, 64))
