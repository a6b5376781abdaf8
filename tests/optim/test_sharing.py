"""Parameters that share something still step rightly, though sparse steps share a kernel call."""

import torch

import lowprec
from tests.kernels.support import threads


def test_parameters_that_share_memory_step_one_after_the_other():
    memory = torch.zeros(20_000, 16)
    twins = [torch.nn.Parameter(memory) for _ in range(4)]
    optimizer = lowprec.optim.SGD(twins, lr=1)
    for twin in twins:
        twin.grad = torch.ones_like(memory).to_sparse(1)
    with threads(4):
        for _ in range(5):
            optimizer.step()
    assert (memory == -20).all()


def test_parameters_that_share_a_noise_stream_round_apart():
    """A tie that is loaded with ``assign=True`` comes apart like this."""
    twins = [torch.nn.Parameter(lowprec.SRTensor(torch.ones(50, 16).bfloat16(), seed=0)) for _ in range(2)]
    twins[1]._stream = twins[0]._stream
    for twin in twins:
        twin.grad = torch.ones(50, 16).to_sparse(1)
    lowprec.optim.SGD(twins, lr=1e-3).step()
    assert not torch.equal(twins[0].stored, twins[1].stored)
