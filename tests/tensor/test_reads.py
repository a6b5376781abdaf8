"""Lookups and other reads give what torch gives on the same values in fp32."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lowprec import SRTensor
from tests.tensor.drift import STORAGES, assert_stored, converted, same_bits, ulp

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

IDS = torch.tensor([3, 0, 3, 7, 2, 2, 9, 2, 5])
OFFSETS = torch.tensor([0, 0, 4, 6, 9])  # bags: empty, mixed, only row 2, mixed, empty

# Without torch functions, lookups reach aten's own ops, as they do under torch.compile.
ROUTES = {"eager": contextlib.nullcontext, "aten": torch._C.DisableTorchFunctionSubclass}

each_route = pytest.mark.parametrize("route", ROUTES)
each_storage = pytest.mark.parametrize("storage", STORAGES, ids=str)


def twins(module, storage):
    module.weight.data = module.weight.data.to(storage).float()
    return converted(copy.deepcopy(module), storage), module


def assert_same_lookup(ours, plain, route, *inputs, weights=None):
    results = []
    for module in (ours, plain):
        own = [] if weights is None else [weights.clone().requires_grad_()]
        with ROUTES[route]():
            output = module(*inputs, *own)
            output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape))
        assert type(output) is torch.Tensor
        assert module.weight.grad.is_sparse == module.sparse
        results.append([output, module.weight.grad.to_dense(), *(each.grad for each in own)])
    torch.testing.assert_close(*results)


@each_route
@each_storage
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sparse": True},
        {"padding_idx": 2},
        {"padding_idx": -1, "sparse": True},
        {"scale_grad_by_freq": True},
    ],
    ids=str,
)
def test_embedding_matches_fp32(route, storage, options):
    module = nn.Embedding(10, 5, **options)
    nn.init.normal_(module.weight)  # a padding row is read as it is, even if it is not zero
    assert_same_lookup(*twins(module, storage), route, IDS.view(3, 3))


@each_route
@each_storage
@pytest.mark.parametrize("padding_idx", [None, 2])
@pytest.mark.parametrize(
    ("mode", "sparse", "weighted"),
    [
        *((mode, sparse, False) for mode in ("sum", "mean") for sparse in (False, True)),
        ("max", False, False),
        ("sum", False, True),
        ("sum", True, True),
    ],
)
@pytest.mark.parametrize("form", ["offsets", "last offset", "2-D", "int32"])
def test_bags_match_fp32(route, storage, padding_idx, mode, sparse, weighted, form):
    module = nn.EmbeddingBag(
        10, 5, mode=mode, sparse=sparse, padding_idx=padding_idx, include_last_offset=form == "last offset"
    )
    nn.init.normal_(module.weight)
    ids, offsets = {"2-D": (IDS.view(3, 3), None), "int32": (IDS.int(), OFFSETS.int())}.get(
        form, (IDS, OFFSETS)
    )
    weights = torch.randn(ids.shape) if weighted else None
    assert_same_lookup(*twins(module, storage), route, ids, offsets, weights=weights)


@each_route
@each_storage
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_rescales_only_the_long_rows_that_are_read(route, storage, kind):
    module = kind(10, 64, max_norm=1.0)
    module.weight.data[0] /= 100
    ours, plain = twins(module, storage)
    before = ours.weight.stored.clone()
    with ROUTES[route]():
        output = ours(IDS.view(3, 3))
    torch.testing.assert_close(output, plain(IDS.view(3, 3)), rtol=0, atol=ulp(storage) / 2)
    assert_stored(ours.weight, storage)
    torch.testing.assert_close(ours.weight.stored.float(), plain.weight.data, rtol=ulp(storage), atol=1e-7)
    assert same_bits(ours.weight.stored[[0, 1, 4, 6, 8]], before[[0, 1, 4, 6, 8]])


class Widest(TorchDispatchMode):
    """Notes the largest fp32 tensor that any op makes, inside the subclass's handlers too."""

    numel = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if SRTensor in types:
            return NotImplemented
        result = func(*args, **kwargs or {})
        for tensor in () if func.is_view and torch._C._is_alias_of(result, args[0]) else tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.dtype == torch.float32 and not tensor.is_sparse:
                self.numel = max(self.numel, tensor.numel())
        return result


@each_route
@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_lookup_and_sparse_step_never_widen_the_table(route, kind):
    options = {"mode": "sum"} if kind is nn.EmbeddingBag else {}
    module = converted(kind(1000, 8, sparse=True, max_norm=1.0, **options))
    inputs = (IDS, OFFSETS, torch.ones(9, requires_grad=True)) if options else (IDS,)
    with ROUTES[route](), Widest() as widest:
        module(*inputs).sum().backward()
        torch.optim.SGD(module.parameters()).step()
    assert 0 < widest.numel <= 10 * 8
    with Widest() as widest:
        module.weight.sum()
    assert widest.numel == 1000 * 8


@each_route
@pytest.mark.parametrize("index", [-1, 10])
@pytest.mark.no_gpu
def test_index_out_of_range_raises(route, index):
    weight = converted(nn.Embedding(10, 4)).weight
    with ROUTES[route](), pytest.raises(IndexError):
        F.embedding(torch.tensor([index]), weight)
    with ROUTES[route](), pytest.raises(IndexError):
        F.embedding_bag(torch.tensor([[index]]), weight)


READS = {
    "linear": lambda w: F.linear(torch.ones(2, 4), w),
    "norm": lambda w: w.norm(dim=1),
    "cat": lambda w: torch.cat([w, torch.ones(1, 4)]),
    "index": lambda w: w[IDS],
    "mask": lambda w: w[w > 0],
    "gather": lambda w: w.gather(0, IDS[:4].view(1, 4)),
    "transposed product": lambda w: w.T @ w,
    "slice": lambda w: w[2:5, ::2] * 3,
    "double": lambda w: w.double(),
    "normalize": F.normalize,
}


@each_storage
@pytest.mark.parametrize("name", READS)
def test_other_reads_and_their_gradients_match_fp32(storage, name):
    results = []
    for module in twins(nn.Embedding(10, 4), storage):
        output = READS[name](module.weight)
        output.square().sum().backward()
        assert type(output) is type(module.weight.grad) is torch.Tensor
        results.append((output, module.weight.grad))
    torch.testing.assert_close(*results, rtol=0, atol=0)
