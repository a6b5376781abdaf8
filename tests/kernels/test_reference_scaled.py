"""The packed rows' definition: unbiased, tight, and in the layout that torch's fused lookup reads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lowprec.kernels.reference.scaled import DTYPES, decode, encode, reencode, row_bytes

ALL_DRAWS = torch.arange(2**16)
TOP = {torch.int8: 255, torch.int4: 15}

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def draws_for(x, seed=0):
    return torch.randint(2**16, x.shape, generator=torch.Generator().manual_seed(seed))


def rounded(x, dtype, draws=None):
    return decode(encode(x, dtype, draws), dtype, x.shape[-1])


def spans(x):
    return x.amax(-1, keepdim=True) - x.amin(-1, keepdim=True)


@each_dtype
@pytest.mark.parametrize("width", [1, 2, 3, 16, 17, 63, 64, 65, 130])
@pytest.mark.parametrize(("size", "centre"), [(1, 0), (1e-3, 0), (1e-20, 0), (1e30, 0), (0.01, 5), (1, -40)])
def test_a_value_lands_within_one_step(dtype, width, size, centre):
    x = normal(50, width) * size + centre
    packed = encode(x, dtype, draws_for(x))
    assert packed.shape == (50, row_bytes(dtype, width))
    assert packed.shape[1] == 8 + (width if dtype == torch.int8 else (width + 1) // 2)
    # The two bf16 numbers of a fine row may each be off by one part in 128.
    slack = x.abs().amax(-1, keepdim=True) * 2e-7 + spans(x) / 64 * (dtype == torch.int4 and width > 64)
    assert ((decode(packed, dtype, width) - x).abs() <= spans(x) / TOP[dtype] + slack).all()
    assert ((rounded(x, dtype) - x).abs() <= spans(x) / TOP[dtype] / 2 + slack).all()


@each_dtype
@pytest.mark.parametrize(("size", "centre"), [(1, 0), (1e-3, 0), (1, 9)])
def test_the_mean_over_every_draw_is_the_value(dtype, size, centre):
    row = normal(7) * size + centre
    x = row.expand(2**16, -1)
    # Each value's draw takes every value, and the sum of the first two is held still.
    draws = torch.stack([ALL_DRAWS, -ALL_DRAWS % 2**16, *[ALL_DRAWS] * 5], 1)
    mean_codes = (rounded(x, dtype, draws).double() - rounded(x, dtype, draws).amin(1, keepdim=True)).mean(0)
    stored_span = spans(rounded(x[:1], dtype, draws[:1])).double()
    tolerance = 3e-7 * row.abs().max() + spans(row) / TOP[dtype] / 2**16
    assert ((mean_codes / stored_span * spans(row) + row.min() - row).abs() <= tolerance).all()
    assert ((rounded(row, dtype) - row).abs() > 100 * tolerance).any()


@pytest.mark.parametrize("column", [0, 1, 2])
@pytest.mark.parametrize("own_draw", [0, 40_000, 2**16 - 1])
def test_a_fine_rows_span_and_offset_are_unbiased_whatever_a_value_draws(column, own_draw):
    row = torch.tensor([0.1234, -0.0567, 0.3456, -0.7001, 0.9003])
    draws = torch.zeros(2**16, 5, dtype=torch.int64)
    draws[:, column], draws[:, int(column == 0)] = own_draw, ALL_DRAWS
    mean = rounded(row.expand(2**16, -1), torch.int4, draws).double().mean(0)
    step = (row[4] - row[3]).double() / 21
    code = ((row[column] - row[3]) / step + own_draw / 2**16).floor()
    assert mean[column] == pytest.approx(float(row[3] + code * step), abs=2e-7)


@each_dtype
@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**31), st.integers(8, 80), st.floats(-12, 6), st.sampled_from([0, 0.5, 20]))
def test_rounding_is_unbiased_and_the_test_rejects_nearest(dtype, seed, width, exponent, centre):
    row, count = (normal(width, seed=seed) + centre) * 10**exponent, 2000
    x = row.expand(count, -1)
    # An error lies in an interval one step long, so its deviation is at most half of that.
    bound = 5.5 * 0.6 * spans(row) / TOP[dtype] / count**0.5
    assert ((rounded(x, dtype, draws_for(x, seed)).double().mean(0) - row).abs() <= bound).all()
    assert ((rounded(row, dtype) - row).abs() > bound).any()


@each_dtype
def test_small_updates_add_up_and_do_not_widen_a_row(dtype):
    start = rounded(normal(200, 16), dtype)
    push = normal(16, seed=1).sign() * 2e-4
    x = nearest = start
    for step in range(300):
        x, nearest = rounded(x + push, dtype, draws_for(x, step)), rounded(nearest + push, dtype)
    assert ((x - start) / (300 * push)).mean() == pytest.approx(1, abs=0.2)
    assert ((nearest - start) / (300 * push)).mean() < 0.5
    assert (spans(x) / spans(start)).mean() < 1.05


@each_dtype
@pytest.mark.parametrize("value", [0.0, 0.3, -1e-42, 1e-3, -7e37])
def test_a_constant_row_is_exact(dtype, value):
    x = torch.full((3, 5), value)
    assert torch.equal(rounded(x, dtype, draws_for(x)), x)


@each_dtype
def test_zeros_are_zero_bytes(dtype):
    assert not encode(torch.tensor([[0.0, -0.0, 0.0]]), dtype).any()
    assert not decode(torch.zeros(2, row_bytes(dtype, 9), dtype=torch.uint8), dtype, 9).any()


@each_dtype
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_a_value_that_is_not_finite_makes_its_row_nan_and_no_other(dtype, value):
    x = normal(3, 6)
    clean = rounded(x, dtype)
    x[1, 4] = value
    assert rounded(x, dtype)[1].isnan().all()
    assert torch.equal(rounded(x, dtype)[::2], clean[::2])


@each_dtype
def test_the_largest_values_saturate(dtype):
    x = torch.tensor([[-3e38, 3e38, 3e38], [3e38, 3e38, 3e38]])
    torch.testing.assert_close(rounded(x, dtype, draws_for(x)), x.sign() * 2.0**126)


@each_dtype
def test_a_row_that_holds_its_values_keeps_its_bits(dtype):
    x = normal(400, 33) + normal(400, 1, seed=1) * 3
    packed = encode(x, dtype, draws_for(x))
    values = decode(packed, dtype, 33)
    values[7, 2] += 1
    is_changed = (reencode(packed, values, dtype, draws_for(x, 1)) != packed).any(1)
    assert is_changed.nonzero().tolist() == [[7]]


def test_int8_rows_are_read_by_torchs_fused_lookup():
    packed, rows = encode(normal(20, 13), torch.int8), torch.arange(20)
    served = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(packed, rows, rows)
    torch.testing.assert_close(served, decode(packed, torch.int8, 13), rtol=0, atol=1e-6)


def test_a_row_around_zero_has_22_levels_in_int4():
    x = torch.linspace(-1, 1, 64)
    assert len(rounded(x, torch.int4).unique()) == 22
    assert len(rounded(x + 2, torch.int4).unique()) == 16
