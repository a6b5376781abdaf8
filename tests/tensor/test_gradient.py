"""``sparse_step=True``: the gradient stays unbuilt, yet acts as the sparse-gradient path does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lowprec
from lowprec import optim

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("device")]

ROWS, WIDTH = 60, 20


def converted(module):
    module.weight = nn.Parameter(lowprec.SRTensor(module.weight.detach().bfloat16(), seed=0))
    return module


def fp32_twin(table):
    return nn.Embedding.from_pretrained(table.weight.stored.float(), freeze=False)


TABLES = {
    "embedding": lambda sparse: converted(nn.Embedding(ROWS, WIDTH, padding_idx=3, sparse=sparse)),
    "mean bag": lambda sparse: converted(nn.EmbeddingBag(ROWS, WIDTH, padding_idx=3, sparse=sparse)),
    "zch": lambda sparse: lowprec.ZCHEmbedding(ROWS, WIDTH, sparse=sparse),
    "zch max bag": lambda sparse: lowprec.ZCHEmbeddingBag(ROWS, WIDTH, mode="max", sparse=sparse),
}


@pytest.mark.parametrize("kind", TABLES)
@pytest.mark.parametrize("make", [optim.RowwiseAdagrad, optim.AdamW])
def test_repeats_two_uses_and_accumulation_match_the_sparse_gradient_path(kind, make):
    results = []
    for sparse_step in (True, False):
        torch.manual_seed(0)
        table = TABLES[kind](not sparse_step)
        optimizer = make(table.parameters(), lr=0.1, sparse_step=sparse_step)
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                outputs = [table(torch.randint(40, (6, 4))) for _ in range(2)]
                # Whole numbers and bags of 4 keep most sums exact in any order.
                sum((out * torch.randint(-3, 4, out.shape)).sum() for out in outputs).backward()
            optimizer.step()
        results.append(table.weight.stored.float())
    # Where a sum's order does show, the same noise may land one spacing away.
    assert (results[0] != results[1]).float().mean() < 0.01
    torch.testing.assert_close(*results, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "options"), [(optim.SGD, {"momentum": 0.9, "weight_decay": 0.1}), (optim.AdamW, {})]
)
def test_untouched_rows_get_no_decay_and_no_momentum(make, options):
    table = converted(nn.Embedding(ROWS, WIDTH))
    optimizer = make(table.parameters(), lr=0.1, sparse_step=True, **options)
    for row in (1, 2):
        before = table.weight.stored.clone()
        table.zero_grad()
        table(torch.tensor([row])).sum().backward()
        optimizer.step()
        assert (table.weight.stored != before).any(1).nonzero().tolist() == [[row]]


def test_nothing_the_size_of_the_table_is_allocated_by_a_step_with_clipping_and_scaling(device):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            made = [x for x in tree_leaves(result) if type(x) is torch.Tensor and not func.is_view]
            self.size = max([self.size, *(x.numel() for x in made)])
            return result

    table = converted(nn.EmbeddingBag(100_000, WIDTH, mode="sum"))
    optimizer, scaler = (
        optim.RowwiseAdagrad(table.parameters(), sparse_step=True),
        torch.amp.GradScaler(device.type),
    )
    for watch in (Largest(), largest := Largest()):  # the first step allocates the state
        with watch:
            optimizer.zero_grad(set_to_none=False)
            scaler.scale(table(torch.randint(100_000, (8, 4))).sum()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(table.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
    assert 0 < largest.size <= 32 * WIDTH
    assert not table.weight.grad.is_built


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize(
    "clip",
    [
        lambda params, foreach: nn.utils.clip_grad_norm_(params, 0.5, foreach=foreach),
        lambda params, foreach: nn.utils.clip_grad_norm_(params, 0.5, float("inf"), foreach=foreach),
        lambda params, foreach: nn.utils.clip_grad_value_(params, 0.5, foreach=foreach),
    ],
)
def test_clipping_sees_the_summed_rows(clip, foreach):
    table = converted(nn.Embedding(ROWS, WIDTH))
    twin, ids, grad = fp32_twin(table), torch.randint(9, (30,)), torch.randn(30, WIDTH)
    optimizer = optim.SGD(table.parameters(), sparse_step=True)
    norms = []
    for module in (table, twin):
        module(ids).backward(grad)
        norms.append(clip([module.weight], foreach))
    torch.testing.assert_close(*norms)
    torch.testing.assert_close(table.weight.grad.to_dense(), twin.weight.grad)
    assert not table.weight.grad.is_built
    del optimizer


def test_clipping_a_mix_of_gradients_gives_each_its_own_norm_and_factor():
    tables = [converted(nn.Embedding(ROWS, WIDTH)) for _ in range(3)]
    ids, scales = torch.randint(9, (30,)), [1.0, 2.0, 3.0, 4.0]
    ours, twins = tables, [fp32_twin(table) for table in tables]
    norms = []
    for modules in (ours, twins):
        modules.insert(1, nn.Embedding.from_pretrained(torch.ones(ROWS, WIDTH), freeze=False))
        for module, scale in zip(modules, scales, strict=True):
            (scale * module(ids)).sum().backward()
        modules[2].weight.grad[0] = 7  # which builds it
        modules[3].weight.grad.mul_(0.5)
        grads = [module.weight.grad for module in modules]
        norms.append(torch._foreach_norm(grads))
        nn.utils.clip_grad_norm_([module.weight for module in modules], 0.5)
    torch.testing.assert_close(*norms)
    for own, twin in zip(ours, twins, strict=True):
        torch.testing.assert_close(own.weight.grad.to_dense(), twin.weight.grad)


def test_grad_scaler_unscales_and_skips_an_overflow(device):
    table = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.float32, init_range=(0, 0))
    optimizer, scaler = (
        optim.SGD(table.parameters(), lr=1, sparse_step=True),
        torch.amp.GradScaler(device.type),
    )
    for factor in (2.0, float("inf")):
        optimizer.zero_grad()
        scaler.scale(table(torch.tensor([5, 5])).sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert table.weight[0].eq(-4).all()
    assert scaler.get_scale() == 2.0**15


@pytest.mark.parametrize("order", ["one loss", "lookup first", "linear first"])
@pytest.mark.interpreted
def test_a_tied_weight_takes_one_dense_step_on_the_sum(order):
    table = converted(nn.Embedding(ROWS, WIDTH))
    twin, ids, x = copy.deepcopy(table), torch.tensor([1, 1, 4]), torch.randint(5, (3, WIDTH)).float()
    for module, sparse_step in ((table, True), (twin, False)):
        optimizer = optim.AdamW(module.parameters(), lr=0.1, sparse_step=sparse_step)
        losses = [module(ids).sum(), F.linear(x, module.weight).sum()]
        for loss in {"one loss": [sum(losses)], "lookup first": losses, "linear first": losses[::-1]}[order]:
            loss.backward()
        optimizer.step()
        assert optimizer.state[module.weight]["step"] == 1
    assert torch.equal(table.weight.stored, twin.weight.stored)


@pytest.mark.interpreted
def test_inputs_may_be_overwritten_between_backward_and_step():
    table = converted(nn.EmbeddingBag(ROWS, WIDTH, mode="sum"))
    optimizer = optim.SGD(table.parameters(), sparse_step=True)
    inputs, grad = [torch.tensor([1, 2, 2]), torch.tensor([0, 1]), torch.rand(3)], torch.randn(2, WIDTH)
    table(*inputs).backward(grad)
    expected = table.weight.grad.to_dense()
    for tensor in (*inputs, grad):
        tensor.zero_()
    assert torch.equal(table.weight.grad.to_dense(), expected)
    del optimizer


def test_autograd_grad_leaves_nothing_for_the_next_step():
    table = converted(nn.Embedding(ROWS, WIDTH))
    optimizer, before = optim.SGD(table.parameters(), lr=1, sparse_step=True), table.weight.stored.clone()
    (grad,) = torch.autograd.grad(table(torch.tensor([2, 2])).sum(), table.weight)
    optimizer.step()
    assert grad.sum() == 2 * WIDTH
    assert torch.equal(table.weight.stored, before)


def test_an_op_on_every_row_builds_the_gradient_and_says_so():
    table = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.float32, init_range=(0, 0))
    optimizer = optim.SGD(table.parameters(), lr=1, sparse_step=True)
    table(torch.tensor([7])).sum().backward()
    with pytest.warns(UserWarning, match="this step is dense"):
        table.weight.grad.add_(1)
    optimizer.step()
    assert table.weight[:, 0].tolist() == [-2] + [-1] * (ROWS - 1)


def test_gradients_are_ordinary_again_once_the_optimizer_is_gone():
    table = converted(nn.Embedding(ROWS, WIDTH, sparse=True))
    optim.SGD(table.parameters(), sparse_step=True)
    table(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse


def test_a_lookup_that_cannot_step_by_rows_says_so():
    table = converted(nn.Embedding(ROWS, WIDTH, scale_grad_by_freq=True))
    optimizer = optim.SGD(table.parameters(), sparse_step=True)
    table(torch.tensor([1])).sum().backward()
    with pytest.warns(UserWarning, match="takes dense steps"):
        optimizer.step()


def test_assigning_to_the_gradients_data_replaces_it():
    table = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.float32, init_range=(0, 0))
    optimizer = optim.SGD(table.parameters(), lr=1, sparse_step=True)
    table(torch.tensor([7])).sum().backward()
    table.weight.grad.data = table.weight.grad.data / 8
    optimizer.step()
    with pytest.warns(UserWarning, match="this step is dense"):
        table.weight.grad.data = table.weight.grad.data.sign()
    optimizer.step()
    assert table.weight[0].eq(-1.125).all()
