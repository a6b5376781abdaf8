"""Each way to write to an ``SRTensor`` is unbiased, and gives a neighbour of the fp32 result."""

import pytest
import torch

from lowprec import SRTensor
from lowprec.kernels.memory import CHUNK_ELEMENTS
from tests.tensor.drift import (
    START,
    STORAGES,
    assert_follows,
    assert_stored,
    constant,
    converted,
    same_bits,
    table,
    ulp,
)
from tests.tensor.test_reads import Widest

pytestmark = pytest.mark.usefixtures("device", "constants_on_device")

N = 128
ALL = torch.arange(N)


def full(value):
    return torch.full((N, N), value)


# Each adds about `d` to every element.
WRITES = {
    "add_ number": lambda w, d: w.add_(d),
    "add_ tensor": lambda w, d: w.add_(full(d)),
    "add_ row": lambda w, d: w.add_(torch.ones(N), alpha=d),
    "add_ fp64": lambda w, d: w.add_(full(d).double()),
    "add_ integers": lambda w, d: w.add_(full(1), alpha=d),
    "add_ itself": lambda w, d: w.add_(w, alpha=d / START),
    "add_ sparse rows": lambda w, d: w.add_(full(d).to_sparse(1)),
    "add_ sparse elements": lambda w, d: w.add_(full(d).to_sparse()),
    "sub_": lambda w, d: w.sub_(full(1.0), alpha=-d),
    "mul_": lambda w, d: w.mul_(1 + d / START),
    "div_": lambda w, d: w.div_(1 - d / START),
    "lerp_": lambda w, d: w.lerp_(full(START + 1), d),
    "addcmul_": lambda w, d: w.addcmul_(full(2.0), full(d), value=0.5),
    "addcdiv_": lambda w, d: w.addcdiv_(full(d), full(2.0), value=2),
    "addmm_": lambda w, d: w.addmm_(torch.ones(N, 1), torch.full((1, N), d)),
    "copy_": lambda w, d: w.copy_(w + d),
    "out=": lambda w, d: torch.add(w, d, out=w),
    "data": lambda w, d: w.data.add_(d),
    "data =": lambda w, d: setattr(w, "data", w.data + d),
    "transposed": lambda w, d: w.T.add_(full(d)),
    "flat": lambda w, d: w.view(-1).add_(d),
    "columns": lambda w, d: [part.add_(d) for part in (w[:, ::2], w[:, 1::2])],
    "chunks": lambda w, d: [part.add_(d) for part in w.chunk(4)],
    "setitem rows": lambda w, d: w.__setitem__(ALL, w[ALL] + d),
    "setitem negative rows": lambda w, d: w.__setitem__(ALL - N, w[ALL] + d),
    "setitem mask": lambda w, d: w.__setitem__(w > 0, (w + d).view(-1)),
    "index_add_ repeats": lambda w, d: w.index_add_(0, ALL.repeat(2), full(d / 2).repeat(2, 1)),
    "index_add_ columns": lambda w, d: w.index_add_(1, ALL, full(d)),
    "index_copy_": lambda w, d: w.index_copy_(0, ALL, w + d),
    "scatter_add_": lambda w, d: w.scatter_add_(1, ALL.expand(N, N), full(d)),
    "foreach": lambda w, d: torch._foreach_add_([torch.ones(2), w], [torch.ones(2), full(d)]),
    "foreach scalars": lambda w, d: torch._foreach_addcmul_(
        [w], [full(1.0)], [full(1.0)], torch.tensor([d], device="cpu")
    ),
}


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize("name", WRITES)
def test_small_writes_add_up(name, storage):
    weight, expected = constant(N, N, storage=storage), full(START)
    for step in range(8):
        for tensor in (weight, expected):
            WRITES[name](tensor, ulp(storage) / 5)
        if step == 0:
            assert weight.stored.unique().tolist() == [START, START + ulp(storage)]
    assert_stored(weight, storage)
    assert weight.dtype == torch.float32
    assert_follows(weight, expected, storage, 8)


@pytest.mark.parametrize("name", WRITES)
def test_nearest_baseline_loses_the_same_writes(name):
    weight = constant(N, N, rounding="nearest")
    WRITES[name](weight, ulp(torch.bfloat16) / 5)
    assert (weight.stored == START).all()


@pytest.mark.parametrize("shape", [(1100, 1000), (2, CHUNK_ELEMENTS + 3)], ids=str)
@pytest.mark.no_gpu
def test_large_write_goes_in_chunks_and_gives_the_bits_of_a_whole_one(shape):
    start, divisors = torch.randn(shape).bfloat16(), torch.rand(shape[1]) + 1
    chunked, whole = (SRTensor(start.clone(), seed=3) for _ in range(2))
    with Widest() as widest:
        chunked.div_(divisors)
    assert widest.numel <= CHUNK_ELEMENTS
    whole.index_reduce_(0, torch.arange(len(start)), start / divisors, "amax", include_self=False)
    assert same_bits(chunked, whole)


def test_chunk_does_not_read_what_an_earlier_chunk_wrote():
    weight = constant(1100, 1000)
    weight.div_(weight[0])
    assert (weight.stored == 1).all()


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad, torch.optim.AdamW])
@pytest.mark.no_gpu
def test_fused_step_on_a_large_table_follows_fp32_in_chunks(kind):
    weights = [torch.nn.Parameter(w) for w in (constant(1100, 1000), torch.full((1100, 1000), START))]
    grad = torch.rand(1100, 1000) + 1
    for weight in weights:
        weight.grad = grad.clone()
        optimizer = kind([weight], lr=1e-3, fused=True)
        optimizer.step()
        with Widest() as widest:
            optimizer.step()
        assert widest.numel <= CHUNK_ELEMENTS or weight is weights[1]
    assert_follows(*weights, torch.bfloat16, 2)
    assert_follows(weights[0][-50:], weights[1][-50:], torch.bfloat16, 2)


def test_writes_leave_torch_generator_alone():
    weight, before = constant(N, N), torch.get_rng_state()
    for write in WRITES.values():
        write(weight, 1e-3)
    assert torch.equal(torch.get_rng_state(), before)


def test_plain_tensor_is_written_from_the_values():
    target = torch.zeros(4)
    target.add_(constant(4), alpha=1e-3)
    assert torch.equal(target, torch.full((4,), START) * 1e-3)


def test_write_is_noticed_by_autograd():
    weight = torch.nn.Parameter(constant(4))
    loss = weight.square().sum()
    with torch.no_grad():
        weight[:2].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda w: w.resize_(9), "reshape an SRTensor in place"),
        (lambda w: w.t_(), "reshape an SRTensor in place"),
        (lambda w: torch.add(torch.ones(9), 1, out=w), "resize an SRTensor"),
        (lambda w: w.add_(torch.ones(3, 2).to_sparse(1)), r"shape \(3, 2\)"),
        (lambda w: w.add_(torch.ones(3)), "must match"),
        (lambda w: w.index_add_(0, torch.tensor([0, 2]), torch.ones(2, 2)), "out of"),
        (lambda w: w[:1].expand(2, 2).add_(torch.ones(2, 2)), "single memory location"),
        (lambda w: w.view(torch.int32), r"view its \.stored"),
    ],
)
@pytest.mark.no_gpu
def test_impossible_write_raises_and_changes_nothing(write, error):
    weight = constant(2, 2)
    with pytest.raises((RuntimeError, IndexError, TypeError), match=error):
        write(weight)
    assert weight.tolist() == [[START] * 2] * 2


@pytest.mark.parametrize("storage", [torch.bfloat16, torch.float16, torch.int8, torch.int4], ids=str)
def test_a_uniform_fill_stays_inside_its_range_so_that_erfinv_makes_it_normal(storage):
    weight = converted(table(4000, 64), storage).weight.detach()
    assert weight.uniform_(-1, 1).abs().max() < 1
    values = weight.erfinv_().mul_(2**0.5) + 0
    assert values.isfinite().all()
    assert (float(values.mean()), float(values.std())) == pytest.approx((0, 1), abs=0.03)
    assert weight.uniform_().log_().neg_().log_().isfinite().all()  # Gumbel noise, less a sign
