"""Each back end's optimizer steps, against the reference."""

import pytest
import torch

from lowprec.kernels import ops, reference
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream
from tests.kernels.support import BF16, FP16, FP32, FP64, Guards, bits, same_bits, threads

STREAM = new_stream(99, 2, 2**32 + 1)
PLAIN = Scalars(lr=0.05, eps=1e-8, keep=0.9, gain=0.1, square_gain=0.01)
EVERY_OPTION = Scalars(0.05, -1, 0.02, 0.99, 1e-3, 0.8, 0.3, 0.05, 1.7)
# A step that alters its gradient compiles apart from one that does not, so each case takes one pair.
UNALTERED = PLAIN, EVERY_OPTION._replace(sign=1, l2=0)
ALTERED = PLAIN._replace(sign=-1), EVERY_OPTION
ODD_WIDTHS = (1, 2, 7, 8, 17, 65, 130, 1030)


def tables(rule, shape, dtype, state_dtype):
    states = [(torch.rand(shape[0], width) + 0.1).to(state_dtype) for width in rule.state_widths(shape[1])]
    if rule.num_rowwise == 2:
        states[:2] = states[0].float(), (10 ** (6 * torch.rand(shape[0], 1)) - 1).floor()
    return [torch.randn(shape).to(dtype), *states]


def check_step(backend, name, before, gradient, rule, scalars, nearest):
    expected, rest = [x.clone() for x in before], (rule, list(scalars), STREAM, nearest)
    getattr(reference, name)(expected[0], expected[1:], *gradient, *rest)
    with Guards() as guards:
        found = [guards.around(x, 1) for x in before]
        getattr(backend, name)(found[0], found[1:], *(guards.around(x, 3) for x in gradient), *rest)
    for mine, theirs in zip(found, expected, strict=True):
        if mine.dtype == FP32:
            torch.testing.assert_close(mine, theirs)
        else:
            # Float32 arithmetic in another order tips a rare element over. Other noise would tip a third.
            assert (bits(mine) != bits(theirs)).sum() <= 1 + mine.numel() // 500
            torch.testing.assert_close(mine, theirs, rtol=torch.finfo(mine.dtype).eps, atol=1e-6)
    return found


@pytest.mark.parametrize(
    ("rule", "dtype", "state_dtype", "nearest", "options"),
    [
        (Rule.SGD, BF16, FP32, True, ALTERED),
        (Rule.MOMENTUM, FP16, FP32, False, UNALTERED),
        (Rule.NESTEROV, FP32, BF16, False, ALTERED),
        (Rule.ADAGRAD, BF16, FP32, False, UNALTERED),
        (Rule.ROWWISE_ADAGRAD, BF16, FP32, False, UNALTERED),
        (Rule.ADAM, BF16, BF16, False, UNALTERED),
        (Rule.AMSGRAD, FP16, BF16, False, ALTERED),
        (Rule.ROWWISE_ADAM, BF16, BF16, False, ALTERED),
    ],
)
@pytest.mark.interpreted
def test_dense_step_matches_the_reference(backend, few, rule, dtype, state_dtype, nearest, options):
    for shape in few([(0, 3), (1, 1), (17, 1), (1, 2), (3, 85), (37, 33)], [(0, 3), (37, 33)]):
        for scalars in options:
            before = tables(rule, shape, dtype, state_dtype)
            check_step(backend, "dense_step_", before, [torch.randn(shape)], rule, scalars, nearest)


@pytest.mark.parametrize(
    ("rule", "dtype", "state_dtype", "nearest", "scaled", "options", "widths"),
    [
        (Rule.SGD, FP16, FP32, True, False, UNALTERED, ODD_WIDTHS),
        (Rule.NESTEROV, FP32, FP32, False, True, ALTERED, ODD_WIDTHS),
        (Rule.ADAGRAD, BF16, BF16, True, False, UNALTERED, ODD_WIDTHS),
        (Rule.ROWWISE_ADAGRAD, BF16, FP32, False, False, UNALTERED, (*ODD_WIDTHS, 64, 8192, 8193)),
        (Rule.ROWWISE_ADAGRAD, FP16, BF16, False, True, ALTERED, (*ODD_WIDTHS, 16)),
        (Rule.AMSGRAD, BF16, BF16, False, False, ALTERED, (*ODD_WIDTHS, 8191)),
        (Rule.ROWWISE_ADAM, BF16, BF16, False, True, ALTERED, ODD_WIDTHS),
        (Rule.ROWWISE_RMSPROP, FP32, FP32, False, False, UNALTERED, ODD_WIDTHS),
    ],
)
@pytest.mark.interpreted
def test_sparse_step_matches_the_reference_and_leaves_other_rows_alone(
    backend, few, rule, dtype, state_dtype, nearest, scaled, options, widths
):
    for width in few(widths, (7, 8, 264) if rule.num_rowwise else (7, 8)):
        num_rows = 60 if width < few(1000, 100) else 6
        for count, scalars, shared in [
            (few(70, 12), options[0], True),
            (few(30, 8), options[1], False),
            (0, options[0], False),
        ]:
            rows = torch.randint(-1, num_rows, (count,))
            rows[:1], rows[1:2] = 0, num_rows - 1
            rows[rows % 4 == 2] = -1
            sources = torch.randint(5, (count,)) if shared else None
            scales = torch.randn(count) if scaled else None
            gradient = [rows, torch.randn(5 if shared else count, width), sources, scales]
            before = tables(rule, (num_rows, width), dtype, state_dtype)
            after = check_step(backend, "sparse_step_", before, gradient, rule, scalars, nearest)
            others = ~torch.isin(torch.arange(num_rows), rows)
            assert all(same_bits(a[others], b[others]) for a, b in zip(after, before, strict=True))


def test_dense_and_sparse_steps_give_the_same_bits_at_any_thread_count(backend):
    before, grad = tables(Rule.AMSGRAD, (3001, 33), BF16, BF16), torch.randn(3001, 33)
    rows, rest = torch.randperm(3001), (Rule.AMSGRAD, list(EVERY_OPTION), STREAM, False)
    results = []
    for count in (1, 3):
        dense, sparse = [x.clone() for x in before], [x.clone() for x in before]
        with threads(count):
            backend.dense_step_(dense[0], dense[1:], grad, *rest)
            backend.sparse_step_(sparse[0], sparse[1:], rows, grad, rows, None, *rest)
        results += torch.stack(dense), torch.stack(sparse)
    assert all(same_bits(result, results[0]) for result in results[1:])


def test_sparse_step_draws_the_right_noise_at_positions_past_32_bits(cpu, tmp_path):
    num_rows, width = 2**32 // 65 + 9, 65
    path = tmp_path / "table"  # a file with holes, so only the touched pages exist
    try:
        weight = torch.from_file(str(path), shared=True, size=num_rows * width, dtype=BF16).view(-1, width)
        rows = torch.tensor([2**31 // width, 2**32 // width, num_rows - 1])
        gradient, results = (rows, torch.randn(3, width), None, None), []
        for backend in (cpu, reference):
            weight[rows], state = 1, torch.empty(num_rows, 1).index_fill_(0, rows, 1)
            backend.sparse_step_(weight, [state], *gradient, Rule.ROWWISE_ADAGRAD, list(PLAIN), STREAM, False)
            results.append(weight[rows])
    finally:
        path.unlink(missing_ok=True)
    assert same_bits(*results) and (results[0] != 1).any(1).all()


@pytest.mark.parametrize("dtype", [BF16, FP64])
@pytest.mark.interpreted
def test_strided_and_float64_weights_get_the_references_step(backend, dtype):
    weight = torch.ones(5, 9, dtype=BF16).t() if dtype == BF16 else torch.ones(9, 5, dtype=FP64)
    grad, rest = torch.randn(9, 5), (Rule.SGD, list(PLAIN), STREAM, False)
    dense, sparse, expected = weight.clone(), weight.clone(), weight.clone()
    backend.dense_step_(dense, [], grad, *rest)
    backend.sparse_step_(sparse, [], torch.arange(9), grad, None, None, *rest)
    reference.dense_step_(expected, [], grad, *rest)
    assert same_bits(dense, expected) and same_bits(sparse, expected)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"rows": torch.tensor([0, 9])}, IndexError),
        ({"rows": torch.tensor([0, 2**63 - 1])}, IndexError),
        ({"rows": torch.tensor([0, 1, 2])}, IndexError),
        ({"sources": torch.tensor([0, 2])}, IndexError),
        ({"values": torch.ones(2, 4)}, ValueError),
        ({"states": []}, ValueError),
        ({"states": [torch.ones(8, 1)]}, ValueError),
    ],
)
def test_a_bad_gradient_or_state_raises_before_any_row_changes(change, error):
    weight, state = torch.ones(9, 5, dtype=BF16), torch.ones(9, 1)
    good = {"states": [state], "rows": torch.tensor([0, 1]), "values": torch.ones(2, 5), "sources": None}
    with pytest.raises(error):
        ops.sparse_step_(
            weight, *(good | change).values(), None, Rule.ROWWISE_ADAGRAD, list(PLAIN), STREAM, False
        )
    assert (weight == 1).all() and (state == 1).all()
