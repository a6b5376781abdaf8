"""Each back end's cast and fused in-place ops give the reference's bits, and stay within their tensors."""

import pytest
import torch

from lowprec.kernels import ops, reference
from lowprec.kernels.reference.philox import noise_run
from lowprec.kernels.rules import Pointwise
from lowprec.kernels.streams import key_and_step, new_stream
from tests.kernels.support import BF16, FP16, FP32, FP64, Guards, any_floats, same_bits, spread, threads

STREAM = new_stream(-12345, 6, 2**33 + 7)
OPERANDS = {
    Pointwise.SCALE: 0,
    Pointwise.ADD: 1,
    Pointwise.LERP: 1,
    Pointwise.ADDCMUL: 2,
    Pointwise.ADDCDIV: 2,
}


def check_cast(backend, x, dtype, start=0, offsets=(0, 0), by_value=False):
    expected = torch.empty(x.shape, dtype=dtype)
    reference.round_(expected, x, STREAM, start, by_value)
    with Guards() as guards:
        out = guards.around(torch.zeros_like(expected), offsets[0])
        backend.round_(out, guards.around(x, offsets[1]), STREAM, start, by_value)
    assert same_bits(out, expected)


@pytest.mark.parametrize("where", [-1, 8])
def test_guards_notice_a_write_next_to_a_tensor(where):
    with pytest.raises(AssertionError, match="out of bounds"), Guards():
        x = torch.ones(1).new_empty(8)
        x.as_strided((1,), (1,), x.storage_offset() + where).zero_()


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_cast_gives_the_references_bits_at_any_thread_count(backend, dtype, count):
    special = torch.tensor([0.0, torch.inf, torch.finfo(dtype).max, torch.finfo(FP32).max, 2.0**-14])
    x = torch.cat([any_floats(150_000), spread(100_003, 2.0**-45, 2.0**17), special, -special])
    with threads(count):
        out = torch.empty(len(x), dtype=dtype)
        backend.round_(out, x, STREAM, 0)
    expected = torch.empty_like(out)
    reference.round_(expected, x, STREAM, 0)
    assert same_bits(out, expected)


@pytest.mark.parametrize(
    ("dtype", "base", "spacing"), [(BF16, 1, 2.0**-7), (FP16, 1, 2.0**-10), (FP16, 0, 2.0**-24)]
)
@pytest.mark.interpreted
def test_cast_turns_at_exactly_the_references_threshold(backend, device, few, dtype, base, spacing):
    # Random input meets the threshold once in 2**16 times, so it would hide an error of one unit.
    noise = noise_run(0, few(4096, 1024), 16, *key_and_step(STREAM), device)
    for miss in (-8, -1, -0.75, -0.5, -0.25, 0, 1):
        check_cast(backend, (base + spacing * (2**16 - noise.double() + miss) / 2**16).float(), dtype)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.interpreted
def test_cast_is_right_at_any_length_and_alignment(backend, few, dtype):
    for size in few([*range(35), 127, 128, 129, 255, 256, 257, 513, 1025], [0, 1, 7, 1024, 1025]):
        check_cast(backend, torch.randn(size), dtype, start=size % 11, offsets=(size % 32, size % 5))


@pytest.mark.parametrize("source", [FP32, FP16])
@pytest.mark.interpreted
def test_cast_that_hashes_its_values_gives_the_references_bits(backend, source):
    check_cast(backend, torch.randn(1001).to(source), BF16, 3, by_value=True)
    check_cast(backend, any_floats(1001), FP16, by_value=True)


@pytest.mark.parametrize("start", [2**31 - 300, 2**32 - 301, 2**35 - 302, 2**62 + 5])
@pytest.mark.interpreted
def test_cast_is_right_at_positions_past_32_bits(backend, start):
    check_cast(backend, torch.randn(700), BF16, start)


@pytest.mark.interpreted
def test_pieces_of_a_tensor_get_the_bits_of_the_whole(backend):
    x, whole, pieces = torch.randn(1000), torch.empty(1000, dtype=BF16), torch.empty(1000, dtype=BF16)
    backend.round_(whole, x, STREAM, 0)
    for first in range(0, 1000, 77):
        backend.round_(pieces[first : first + 77], x[first : first + 77], STREAM, first)
    assert same_bits(pieces, whole)


def check_pointwise(backend, op, alpha, target, operands, start=2**32 - 5):
    expected = target.clone()
    reference.pointwise_(expected, operands, op, alpha, STREAM, start)
    with Guards() as guards:
        found = guards.around(target, 1)
        backend.pointwise_(found, [guards.around(x, 3) for x in operands], op, alpha, STREAM, start)
    assert same_bits(found, expected)


@pytest.mark.parametrize(
    ("op", "dtype", "other"),
    [
        (Pointwise.SCALE, BF16, FP32),
        (Pointwise.ADD, BF16, FP32),
        (Pointwise.ADD, FP16, FP32),
        (Pointwise.LERP, BF16, FP32),
        (Pointwise.ADDCMUL, BF16, FP32),
        (Pointwise.ADDCDIV, FP16, BF16),
    ],
)
@pytest.mark.interpreted
def test_fused_op_matches_the_reference(backend, few, op, dtype, other):
    for size, alpha in [(0, 1), (1, 0.3), (2, -0.01), (17, 1), (271, 0.9), (few(70_001, 1030), 0.1)]:
        operands = [(torch.rand(size) + 0.5).to(other) for _ in range(OPERANDS[op])]
        with threads(2 if size > 1000 else 1):
            check_pointwise(backend, op, alpha, torch.randn(size).to(dtype), operands)


@pytest.mark.interpreted
def test_fused_op_takes_any_operand_that_the_reference_does(backend):
    target, x = torch.randn(9, 7).to(BF16), torch.randn(9, 7)
    for operand in (x.to(FP64), x.t().contiguous().t(), x[:1].expand(9, 7), torch._neg_view(x)):
        found, expected = target.clone(), target.clone()
        backend.pointwise_(found, [operand], Pointwise.ADD, 0.5, STREAM, 0)
        reference.pointwise_(expected, [operand], Pointwise.ADD, 0.5, STREAM, 0)
        assert same_bits(found, expected)


def test_mismatched_shapes_never_reach_a_kernel():
    out = torch.zeros(4, dtype=BF16)
    with pytest.raises(ValueError, match="shape"):
        ops.round_(out, torch.ones(5), STREAM, 0)
    with pytest.raises(ValueError, match="shape"):
        ops.pointwise_(out, [torch.ones(3)], Pointwise.ADD, 1.0, STREAM, 0)
    assert not out.any()
