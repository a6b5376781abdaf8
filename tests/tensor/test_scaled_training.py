"""Training a converted weight of 8 or 4 bits, with stock optimizers and our own."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.utils._python_dispatch import TorchDispatchMode

import lowprec
from tests.tensor.test_scaled import TOP, assert_within_a_step, converted, values

pytestmark = [pytest.mark.parametrize("dtype", TOP, ids=str), pytest.mark.usefixtures("device")]

DENSE = {
    "SGD": partial(optim.SGD, momentum=0.5),
    "fused SGD": partial(optim.SGD, fused=True),
    "foreach Adagrad": partial(optim.Adagrad, foreach=True),
    "fused Adagrad": partial(optim.Adagrad, fused=True),
    "Adam": optim.Adam,
    "foreach AdamW": partial(optim.AdamW, weight_decay=0, foreach=True),
    "fused Adam": partial(optim.Adam, fused=True),
    "RMSprop": optim.RMSprop,
    "foreach NAdam": partial(optim.NAdam, foreach=True),
    "ASGD": partial(optim.ASGD, lambd=0),
    "Adafactor": optim.Adafactor,
    "our SGD": partial(lowprec.optim.SGD, momentum=0.5),
    "our Adam": lowprec.optim.Adam,
    "our RowwiseAdagrad": lowprec.optim.RowwiseAdagrad,
}
SPARSE = {
    "sparse SGD": optim.SGD,
    "sparse Adagrad": optim.Adagrad,
    "SparseAdam": optim.SparseAdam,
    "our sparse Adagrad": partial(lowprec.optim.Adagrad, sparse_step=True),
    "our sparse RowwiseAdagrad": partial(lowprec.optim.RowwiseAdagrad, sparse_step=True),
}


def train(module, optimizer, ids, push, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (module(ids) * push).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("name", [*DENSE, *SPARSE])
def test_small_steps_add_up_where_nearest_loses_them_and_idle_rows_keep_their_bits(dtype, name):
    make, steps, rows = {**DENSE, **SPARSE}[name], 5, 1500
    # The ends of each row stand still, so that its scale cannot carry the steps.
    start, push = torch.linspace(-1, 1, 7).repeat(rows + 3, 1), torch.tensor([0, 1, -1, 1, 1, -1, 0])
    lr, ids, gap = 0.4 / TOP[dtype] / steps, torch.arange(rows), 2 / TOP[dtype]
    lr /= 10 if name == "RMSprop" else 1

    def bias(rounding):
        module = converted(dtype, rows + 3, _weight=start.clone(), sparse=name in SPARSE, rounding=rounding)
        plain = nn.Embedding(rows + 3, 7, _weight=values(module.weight), sparse=name in SPARSE)
        bits = module.weight.stored.clone()
        for each in (module, plain):
            train(each, make(each.parameters(), lr=lr), ids, push, steps)
        assert torch.equal(module.weight.stored[rows:], bits[rows:])
        return (values(module.weight) - plain.weight)[:rows].mean(0).abs().max()

    # A value that moves by less than half a gap in all has a deviation of less than 0.71 gaps.
    assert bias("stochastic") < 4 * 0.71 * gap / rows**0.5 < bias("nearest")


@pytest.mark.parametrize("make", [DENSE["SGD"], DENSE["fused Adam"], partial(optim.AdamW, weight_decay=0.5)])
@pytest.mark.parametrize("reported", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_step_follows_fp32_with_16_bit_state_and_any_reported_dtype(dtype, make, reported, monkeypatch):
    monkeypatch.setattr(lowprec.tensor.scaled, "CHUNK_ELEMENTS", 30)
    module = converted(dtype, state_dtype=torch.bfloat16)
    plain = nn.Embedding(12, 7, _weight=values(module.weight))
    for each in (module.to(reported), plain):
        optimizer = make(each.parameters(), lr=0.25)
        train(each, optimizer, torch.arange(12), torch.arange(7) - 3, 2)
        if each is module:
            assert all(
                x.storage_dtype == torch.bfloat16 for x in optimizer.state[module.weight].values() if x.dim()
            )
    assert_within_a_step(module.float().weight, values(plain.weight), 4)


@pytest.mark.parametrize("name", ["Adam", "SparseAdam", "our sparse RowwiseAdagrad"])
def test_a_resumed_run_has_the_same_bits(dtype, name):
    def new():
        module = converted(dtype, sparse=name in SPARSE)
        return module, {**DENSE, **SPARSE}[name](module.parameters(), lr=0.01)

    (module, optimizer), (resumed, its_optimizer) = new(), new()
    batch = torch.tensor([1, 5, 1]), torch.randn(7)
    train(module, optimizer, *batch, 2)
    resumed.load_state_dict(module.state_dict())
    its_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    lowprec.set_rng_state(resumed, lowprec.get_rng_state(module))
    train(module, optimizer, *batch, 3)
    train(resumed, its_optimizer, *batch, 3)
    assert torch.equal(resumed.weight.stored, module.weight.stored)


class LargestFloats(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if type(result) is torch.Tensor and result.is_floating_point() and not result.is_sparse:
            self.size = max(self.size, 0 if result.is_meta else result.numel())
        return result


@pytest.mark.parametrize("name", ["sparse SGD", "our sparse RowwiseAdagrad"])
def test_a_lookup_and_a_sparse_step_make_no_wide_copy(dtype, name):
    module = converted(dtype, 1000, 16, sparse=True)
    with LargestFloats() as largest:
        train(module, SPARSE[name](module.parameters(), lr=0.1), torch.tensor([3, 999]), 1, 1)
        module.weight[5:7].sum(), module.weight[torch.tensor([4])]
    assert 0 < largest.size <= 1000


def test_a_compiled_step_is_the_eager_one(dtype):
    modules = []
    for compile_ in (lambda function: function, partial(torch.compile, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(0)
        module = converted(dtype, kind=nn.EmbeddingBag)

        def loss(ids, module=module):
            return (module(ids) @ module.weight[:4].T).square().sum()

        @torch.no_grad()
        def step(weight):
            weight.add_(weight.grad, alpha=-0.01)

        bits = module.weight.stored.clone()
        compile_(loss)(torch.tensor([[5, 6], [6, 7]])).backward()
        expected = values(module.weight) - 0.01 * module.weight.grad
        compile_(step)(module.weight)
        assert_within_a_step(module.weight, expected)
        assert (module.weight.stored == bits).all(1).tolist() == [row == 4 or row > 7 for row in range(12)]
        modules.append(module)
    torch.testing.assert_close(modules[0].weight.grad, modules[1].weight.grad)
