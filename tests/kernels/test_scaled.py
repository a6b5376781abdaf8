"""Each back end's kernels on packed rows, against the reference."""

import pytest
import torch

from lowprec.kernels import reference
from lowprec.kernels.reference.scaled import DTYPES, decode, encode
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream
from tests.kernels.support import BF16, FP32, Guards, any_floats

pytestmark = [pytest.mark.interpreted, pytest.mark.parametrize("dtype", DTYPES, ids=str)]

STREAM = new_stream(99, 2, 2**32 + 1)
WIDTHS, SOME_WIDTHS = (1, 2, 7, 17, 33, 64, 65, 130, 1030), (7, 64, 67)


def awkward(width):
    """Return rows of every kind that the codec treats apart."""
    x = torch.randn(24, width)
    x[1] += 9
    x[2] -= 9
    x[3], x[4], x[5], x[6] = 0.3, 0.0, -0.0, 3e38
    x[7] *= 1e-3
    x[8] *= 1e-33
    x[9] *= 1e-42
    x[10] = x[10].clamp(-3, 3) * 1e38
    x[11, -1], x[12, 0], x[13, width // 2], x[14] = torch.nan, torch.inf, -torch.inf, torch.inf
    x[15], x[16] = x[15].relu(), -x[16].relu()
    x[17] = 1000 + x[17] * 1e-4
    x[18:21] = any_floats(3 * width).view(3, width).nan_to_num()
    return x


def test_lookups_give_the_references_values(backend, few, dtype):
    for width in few(WIDTHS, SOME_WIDTHS):
        rows, offsets = torch.randint(-1, 24, (30,)), torch.tensor([0, 0, 4, 5, 12])
        table, tame = encode(awkward(width), dtype), encode(torch.randn(24, width), dtype)
        with Guards() as guards:
            found = backend.gather(guards.around(table, 1), rows, width)
            torch.testing.assert_close(
                found, reference.gather(table, rows, width), rtol=0, atol=0, equal_nan=True
            )
            bags = (rows[:12], offsets, None, False, width)
            found = backend.pool(guards.around(tame, 3), *bags)
            torch.testing.assert_close(found, reference.pool(tame, *bags))


@pytest.mark.parametrize("nearest", [False, True])
def test_written_rows_have_the_references_bits(backend, few, dtype, nearest):
    for width in few(WIDTHS, SOME_WIDTHS):
        expected, rows = encode(torch.randn(30, width) + 3, dtype), torch.randperm(30)[:24]
        values = awkward(width)
        values[22] = decode(expected[rows[22]], dtype, width)
        with Guards() as guards:
            found = guards.around(expected, 1)
            backend.scatter_(found, rows, guards.around(values), STREAM, 2**58 + 3, nearest)
        reference.scatter_(expected, rows, values, STREAM, 2**58 + 3, nearest)
        assert torch.equal(found, expected)


def test_new_rows_have_the_references_bits(backend, few, dtype):
    for width in few(WIDTHS, SOME_WIDTHS):
        expected, rest = encode(torch.randn(9, width), dtype), (-5, [-1e-3, 1e-3, -9e-4, 9e-4], width)
        rows, ids = torch.tensor([8, 0, 3]), torch.tensor([-1, 2**62, 7])
        with Guards() as guards:
            backend.init_rows_(found := guards.around(expected, 1), rows, ids, *rest)
        reference.init_rows_(expected, rows, ids, *rest)
        assert torch.equal(found, expected)


@pytest.mark.parametrize(
    ("rule", "state_dtype", "nearest", "l2"),
    [(Rule.SGD, FP32, True, 0.0), (Rule.ROWWISE_ADAGRAD, FP32, False, 0.0), (Rule.ADAM, BF16, False, 0.02)],
)
@pytest.mark.parametrize("name", ["dense_step_", "sparse_step_"])
def test_steps_match_the_reference(backend, few, dtype, rule, state_dtype, nearest, l2, name):
    scalars = list(Scalars(0.05, l2=l2, eps=1e-8, keep=0.9, gain=0.1, square_gain=0.01))
    for width in few((2, 7, 33, 130), (7, 72)):
        shape = (20, 1 if rule == Rule.ROWWISE_ADAGRAD else width)
        states = [(torch.rand(shape) + 0.1).to(state_dtype) for _ in range(rule.num_states)]
        before = [encode(torch.randn(20, width) + 4 * (torch.rand(20, 1) < 0.3), dtype), *states]
        grad = torch.randn(20, width).index_fill(0, torch.arange(5), 0)
        gradient = [grad] if name == "dense_step_" else [torch.arange(15), grad[:15], None, None]
        expected = [x.clone() for x in before]
        getattr(reference, name)(expected[0], expected[1:], *gradient, rule, scalars, STREAM, nearest)
        with Guards() as guards:
            found = [guards.around(x, 1) for x in before]
            getattr(backend, name)(found[0], found[1:], *gradient, rule, scalars, STREAM, nearest)

        if rule != Rule.ADAM:
            assert torch.equal(found[0][:5], before[0][:5])
        if rule == Rule.SGD:
            assert torch.equal(found[0], expected[0])
        # Float32 arithmetic in another order tips a rare value over. Other noise would tip a third.
        difference = decode(found[0], dtype, width) - decode(expected[0], dtype, width)
        assert (difference.abs() > 1e-5).sum() <= 1 + difference.numel() // 500
        torch.testing.assert_close(found[1:], expected[1:])
