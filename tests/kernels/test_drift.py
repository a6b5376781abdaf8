"""A packed row is rewritten at every step, so an error too small to see in one write must not add up."""

import pytest
import torch

from lowprec.kernels.reference.scaled import DTYPES, decode, encode
from lowprec.kernels.rules import Rule, Scalars
from lowprec.kernels.streams import new_stream

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)

# int4 has one layout for rows around zero, another for the rest, and both within a wide row.
each_layout = pytest.mark.parametrize(("width", "centre"), [(16, 0), (16, 4), (80, 0)])


def some_rows(count, width, centre, dtype):
    return encode((torch.randn(count, width) + centre) * (1 + torch.rand(count, 1)), dtype)


def z_score(errors):
    """Rows are independent, so the mean of their errors is normal, with a deviation that they show."""
    return float(errors.mean() / errors.std().clamp(min=1e-30) * len(errors) ** 0.5)


@each_layout
def test_weight_decay_matches_exact_arithmetic_over_a_long_run(backend, dtype, width, centre):
    steps, decay = 4000, 2.0**-20
    table = some_rows(256, width, centre, dtype)
    expected = decode(table, dtype, width).double() * (1 - decay) ** steps
    scalars, grad = list(Scalars(1.0, l2=decay)), torch.zeros(256, width)
    for step in range(steps):
        backend.dense_step_(table, [], grad, Rule.SGD, scalars, new_stream(1, 0, step), False)
    found = decode(table, dtype, width).double()
    assert abs(z_score((found - expected).mean(1))) < 5
    assert abs(z_score(found.amax(1) - expected.amax(1))) < 5


@pytest.mark.interpreted
@each_layout
def test_changing_one_value_leaves_the_rest_of_its_row_where_they_were(backend, few, dtype, width, centre):
    count, steps = few((2000, 300), (64, 4))
    table, rows = some_rows(count, width, centre, dtype), torch.arange(count)
    start = decode(table, dtype, width)
    middle, spans = start.median(1, keepdim=True), start.amax(1, keepdim=True) - start.amin(1, keepdim=True)
    for step in range(steps):
        values = decode(table, dtype, width).scatter_(1, middle.indices, middle.values + spans / 1000)
        backend.scatter_(table, rows, values, new_stream(2, 0, step), 0, False)
    moves = ((decode(table, dtype, width) - start) / spans).scatter_(1, middle.indices, 0)
    # A few rows take some steps of one float32 spacing to reach a header that gives back its own range.
    assert moves.abs().max() < 1e-5


@pytest.mark.interpreted
def test_a_new_header_gives_the_greatest_value_with_no_bias(backend, few, dtype):
    count = few(100_000, 1000)
    values, table = torch.randn(count, 8) + 4, some_rows(count, 8, 0, dtype)
    values = values.abs() * (1 + torch.rand(count, 1))
    backend.scatter_(table, torch.arange(count), values, new_stream(3), 0, False)
    errors = (decode(table, dtype, 8).amax(1).double() - values.amax(1)) / (values.amax(1) - values.amin(1))
    assert errors.abs().max() < 1e-6
    assert abs(errors.mean()) < 2e-9 + 5 * errors.std() / count**0.5
