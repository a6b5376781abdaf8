"""``RowwiseAdam``, against torch's Adam run on each row alone."""

import copy

import pytest
import torch
from torch import nn

import lowprec
from lowprec import optim, zch

pytestmark = pytest.mark.usefixtures("device")

ROWS, WIDTH = 12, 20


@pytest.mark.parametrize("sparse_step", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"betas": (0.8, 0.9), "eps": 1e-2},
        {"betas": (0.0, 0.999), "weight_decay": 0.3, "decoupled_weight_decay": True, "maximize": True},
    ],
)
@pytest.mark.interpreted
def test_each_row_follows_an_adam_of_its_own(options, sparse_step):
    """A row's gradients all have one magnitude, so its mean square is that of each element."""
    table = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.float32)
    table.import_rows(torch.arange(ROWS), torch.randn(ROWS, WIDTH))
    rows = [nn.Parameter(row.clone()) for row in table.weight.detach()]
    ours = optim.RowwiseAdam(table.parameters(), lr=0.1, sparse_step=sparse_step, **options)
    theirs = torch.optim.Adam(rows, lr=0.1, **options)
    for step in range(8):
        ids = torch.randperm(4 + step)[:3]
        grad = torch.randn(3, WIDTH).sign() * torch.rand(3, 1)
        ours.zero_grad(), theirs.zero_grad()
        table(ids).backward(grad)
        for number, own in zip(ids.tolist(), grad, strict=True):
            rows[number].grad = own
        ours.step(), theirs.step()
    torch.testing.assert_close(table.weight.detach(), torch.stack(rows).detach())


def test_the_second_moment_is_the_mean_over_a_row():
    weight = nn.Parameter(torch.zeros(1, 2))
    weight.grad = torch.tensor([[1.0, 7.0]])
    optim.RowwiseAdam([weight], lr=1).step()
    torch.testing.assert_close(weight.detach(), torch.tensor([[-0.2, -1.4]]))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_late_or_reused_row_moves_as_the_first_did(capturable):
    table = lowprec.ZCHEmbedding(2, WIDTH, dtype=torch.float32, eviction=zch.LRU())
    optimizer = optim.RowwiseAdam(table.parameters(), lr=0.01, sparse_step=True, capturable=capturable)
    grad, moves = torch.randn(1, WIDTH), []
    for number in (10, 11, 12):
        start = table(torch.tensor([number])).detach()
        for _ in range(30):
            optimizer.zero_grad()
            table(torch.tensor([number])).backward(grad)
            optimizer.step()
        moves.append(table(torch.tensor([number])).detach() - start)
    for move in moves:
        torch.testing.assert_close(move, -0.3 * grad / grad.square().mean().sqrt())


@pytest.mark.parametrize(("beta1", "row_bytes"), [(0, 8), (0.9, 8 + 2 * WIDTH)])
def test_packed_rows_resume_exactly_from_state_of_the_stated_size(beta1, row_bytes):
    def train(table, optimizer):
        for first in range(3):
            optimizer.zero_grad()
            table(torch.arange(first, first + 4)).square().sum().backward()
            optimizer.step()

    def build():
        table = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.int8, state_dtype=torch.bfloat16)
        return table, optim.RowwiseAdam(table.parameters(), betas=(beta1, 0.99), sparse_step=True)

    straight, resumed = build(), build()
    train(*straight)
    for saved, fresh in zip(straight, resumed, strict=True):
        fresh.load_state_dict(copy.deepcopy(saved.state_dict()))
    train(*straight), train(*resumed)
    assert torch.equal(straight[0].weight.stored, resumed[0].weight.stored)
    state = resumed[1].state[resumed[0].weight]
    assert sum(value.nbytes for value in state.values() if torch.is_tensor(value)) == ROWS * row_bytes


def test_a_bias_and_a_scalar_follow_adam():
    ours = [nn.Parameter(torch.randn(shape)) for shape in [(5,), ()]]
    theirs = copy.deepcopy(ours)
    optimizers = optim.RowwiseAdam(ours, lr=0.1), torch.optim.Adam(theirs, lr=0.1)
    for _ in range(4):
        for params, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            sum(p.square().sum() for p in params).backward()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_the_state_of_adam_is_refused():
    weight = nn.Parameter(torch.ones(3, 2))
    weight.grad, adam = torch.ones(3, 2), torch.optim.Adam([weight])
    adam.step()
    with pytest.raises(ValueError, match="'exp_avg_sq'"):
        optim.RowwiseAdam([weight]).load_state_dict(adam.state_dict())
