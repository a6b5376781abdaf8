"""Tasks that run in step."""

import pytest
import torch

import lowprec
from lowprec.kernels import ops
from lowprec.kernels.tasks import finish_all
from tests.kernels.support import threads

pytestmark = pytest.mark.usefixtures("cpu")


@pytest.mark.parametrize("count", [1, 3])
def test_large_small_and_empty_jobs_share_a_call(count):
    table = torch.randn(1000, 64)
    rows = [torch.randint(1000, (size,)) for size in (5, 20_000, 0, 1, 3000)]
    with threads(count):
        found = finish_all([ops.as_task(ops.gather, table, own) for own in rows])
    assert all(torch.equal(vectors, table[own]) for vectors, own in zip(found, rows, strict=True))


def test_an_interrupt_is_raised_before_an_error_and_after_the_other_tasks_end():
    ended = []

    def task(pauses, error=None):
        yield from [None] * pauses
        if error:
            raise error
        ended.append(pauses)

    with pytest.raises(KeyboardInterrupt):
        finish_all([task(0, ValueError()), task(1, KeyboardInterrupt()), task(5)])
    assert ended == [5]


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
