"""Updates too small for nearest rounding, and the bound within which they must add up."""

import math

import torch
from torch import nn
from torchao.quantization import quantize_

from lowprec import SRTensor, stochastic_rounding_config

STORAGES = [torch.bfloat16, torch.float16]
START = 1.5  # far enough from 1 and 2 that the spacing of the grid never changes


def ulp(storage):
    return torch.finfo(storage).eps


def table(rows=256, width=32, kind=nn.Embedding, **options):
    """Return a plain module whose weights are all ``START``."""
    module = kind(rows, width, **options)
    nn.init.constant_(module.weight, START)
    return module


def converted(module, storage=torch.bfloat16, **options):
    quantize_(module, stochastic_rounding_config(storage, **options))
    return module


def constant(*shape, storage=torch.bfloat16, **options):
    return SRTensor(torch.full(shape, START, dtype=storage), **{"seed": 0, **options})


def assert_follows(actual, expected, storage, writes):
    """Check that ``actual`` has moved from ``START`` as far as ``expected`` has, on average.

    A rounding adds an error of mean 0 and variance at most ulp**2 / 4. The bound is five standard
    deviations of the mean, and a tensor that had stalled must miss it by as much again.
    """
    actual = actual.detach().double()
    expected = torch.as_tensor(expected).detach().double().expand_as(actual)
    bound = 5 * ulp(storage) / 2 * math.sqrt(writes / actual.numel())
    moved = expected - START
    assert moved.abs().mean() > 2 * bound, "this run is too short to tell a stall"
    assert abs(((actual - expected) * moved.sign()).mean()) < bound
    # Noise that repeated from step to step would spread the elements further than this.
    assert (actual - expected).square().mean() < 1.2 * writes * ulp(storage) ** 2 / 4


def assert_stored(tensor, storage=torch.bfloat16):
    assert isinstance(tensor, SRTensor)
    assert type(tensor.stored) is torch.Tensor
    assert tensor.stored.dtype == storage


def assert_trains(module, storage=torch.bfloat16, forward=None, optimizer=None, steps=16):
    """Check that a table is still 16-bit, and that SGD steps of an eighth of its spacing add up."""
    weight = module.weight
    assert_stored(weight, storage)
    weight.stored.fill_(START)
    optimizer = optimizer or torch.optim.SGD([weight], lr=ulp(storage) / 8)
    for _ in range(steps):
        optimizer.zero_grad()
        (module if forward is None else forward)(torch.arange(len(weight))).sum().backward()
        optimizer.step()
    assert_stored(module.weight, storage)
    assert_follows(module.weight.stored, START - steps * ulp(storage) / 8, storage, steps)


def op_by_op(kind):
    """Return a subclass of a stock optimizer. Its tables are updated by torch's own code, as shards are."""
    return type(kind.__name__, (kind,), {"__module__": kind.__module__})


def same_bits(a, b):
    a, b = (getattr(tensor, "stored", tensor).detach() for tensor in (a, b))
    return a.dtype == b.dtype and torch.equal(a.view(torch.int16), b.view(torch.int16))
