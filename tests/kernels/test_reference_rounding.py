"""Exact statements about rounding, made by choosing the random bits."""

import pytest
import torch
from gfloat import RoundMode, round_ndarray

from lowprec.kernels.reference.rounding import TARGETS, round_integer_with_noise, round_with_noise
from tests.kernels.support import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    GFLOAT,
    gfloat_format,
    neighbours,
    same_bits,
    spread,
)

# From here up, all of a float32's fraction fits in the noise. docs/rounding.md quotes these.
EXACT_FROM = {BF16: 2.0**-149, FP16: 2.0**-17, E4M3: 2.0**-18, E5M2: 2.0**-25}
ALL_NOISE = torch.arange(2**16)


def nearest(x, dtype, noise, bits):
    return x.to(dtype)


def truncation(x, dtype, noise, bits):
    return round_with_noise(x, dtype, torch.zeros_like(noise), bits)


def a_bit_short(x, dtype, noise, bits):
    return round_with_noise(x, dtype, noise & ~1, bits)


def enumerable_values(dtype):
    """Return values in and between all ranges of ``dtype``, whose fractions fit in 16 bits."""
    info = torch.finfo(dtype)
    least = info.smallest_normal * info.eps
    edges = torch.tensor([least / 2, info.smallest_normal - least / 4, 2 - 2.0**-17, -info.max * 0.999])
    x = torch.cat([spread(12, least, info.max), spread(6, least / 64, info.smallest_normal), edges])
    below, above = neighbours(x, dtype)
    unit = ((above - below) * 2.0**-16).clamp(min=2.0**-149)
    return ((x / unit).round() * unit).float()


def enumerated_bias(rounder, x, dtype):
    # Sums of 2**16 short significands are exact in float64.
    means = [rounder(value.expand(2**16), dtype, ALL_NOISE, 16).double().mean() for value in x]
    return torch.stack(means) - x.double()


def chance_of_growing(rounder, x, bits):
    """Bisect for the least noise that takes each value away from zero: 2**32 are too many to list."""
    smaller = rounder(torch.zeros(len(x), dtype=torch.int64)).double()
    stays = torch.zeros(len(x), dtype=torch.int64)
    for bit in reversed(range(bits)):
        trial = stays | 1 << bit
        stays = torch.where(rounder(trial).double() == smaller, trial, stays)
    return smaller, (2**bits - 1 - stays).double() / 2**bits


def bias_in_steps(x, dtype):
    """Return E[SR(x)] - x over the distance between neighbours, with the noise that the library uses."""
    bits = TARGETS[dtype].noise_bits
    smaller, chance = chance_of_growing(lambda noise: round_with_noise(x, dtype, noise, bits), x, bits)
    below, above = neighbours(x, dtype)
    assert torch.equal(smaller, torch.where(x < 0, above, below))
    return torch.where(above > below, chance - (x - smaller).abs() / (above - below), chance)


@pytest.mark.parametrize("dtype", GFLOAT)
def test_mean_over_all_random_bits_is_exactly_the_input(dtype):
    assert not enumerated_bias(round_with_noise, enumerable_values(dtype), dtype).any()


@pytest.mark.parametrize("dtype", GFLOAT)
@pytest.mark.parametrize("rounder", [nearest, truncation])
def test_enumeration_rejects_biased_rounding(dtype, rounder):
    assert enumerated_bias(rounder, enumerable_values(dtype)[:4], dtype).all()


def test_enumeration_rejects_noise_that_is_one_bit_short():
    assert enumerated_bias(a_bit_short, torch.tensor([1 + 2.0**-23]), BF16).all()


@pytest.mark.parametrize("dtype", GFLOAT)
def test_float32_is_exactly_unbiased_wherever_its_fraction_fits_the_noise(dtype):
    assert not bias_in_steps(spread(4000, EXACT_FROM[dtype], torch.finfo(dtype).max), dtype).any()


@pytest.mark.parametrize("dtype", [FP16, E4M3, E5M2])
def test_exactness_ends_where_the_docs_say(dtype):
    assert bias_in_steps(spread(100, EXACT_FROM[dtype] / 2, EXACT_FROM[dtype]), dtype).any()


@pytest.mark.parametrize("dtype", GFLOAT)
@pytest.mark.parametrize("source", [FP32, FP64])
def test_bias_is_at_most_half_a_unit_of_noise_for_any_input(dtype, source):
    info, bound = torch.finfo(dtype), 2.0 ** -(TARGETS[dtype].noise_bits + 1)
    x = torch.cat(
        [
            spread(3000, info.smallest_normal * 2.0**-20, info.max, source),
            spread(1000, torch.finfo(source).smallest_normal / 2**20, info.smallest_normal, source),
        ]
    )
    worst = bias_in_steps(x, dtype).abs().max()
    assert worst <= bound
    assert worst > 0.9 * bound or (source, dtype) == (FP32, BF16)


@pytest.mark.parametrize("dtype", GFLOAT)
def test_same_random_bits_give_the_result_of_gfloat(dtype):
    bits = TARGETS[dtype].noise_bits
    x = spread(100_000, EXACT_FROM[dtype], min(4 * torch.finfo(dtype).max, torch.finfo(FP32).max))
    noise = torch.randint(2**bits, x.shape)
    expected = round_ndarray(
        gfloat_format(dtype), x.double().numpy(), RoundMode.Stochastic, True, noise.numpy(), bits
    )
    assert same_bits(round_with_noise(x, dtype, noise, bits).double(), torch.from_numpy(expected))


def test_integer_mean_over_all_random_bits_is_exactly_the_input():
    for value in [0.5, -0.25, 2.0**-16, 2.0**-16 - 1, 3 + 77 / 2**16, -100 - 2.0**-16, 2**23 - 0.5, 7.0]:
        x = torch.full((2**16,), value)
        assert round_integer_with_noise(x, ALL_NOISE, 16).double().mean() == value
        if value % 1:
            assert value not in (x.round().double().mean(), x.trunc().double().mean())


@pytest.mark.parametrize(
    ("source", "least", "bound"), [(FP32, 2.0**-9, 0), (FP32, 2.0**-60, 2.0**-33), (FP64, 2.0**-60, 2.0**-33)]
)
def test_integer_bias_is_within_its_bound(source, least, bound):
    x = spread(4000, least, 2.0**30, source)
    smaller, chance = chance_of_growing(lambda noise: round_integer_with_noise(x, noise, 32), x, 32)
    assert torch.equal(smaller, x.double().trunc())
    assert (chance - x.double().frac().abs()).abs().max() <= bound
