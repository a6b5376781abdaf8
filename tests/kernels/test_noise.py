"""The generator, and the independence of what is drawn from it."""

import itertools

import pytest
import torch

from lowprec.kernels import ops, reference
from lowprec.kernels.reference.philox import hashed_with, noise_at, noise_run, philox
from lowprec.kernels.rules import STATE_MULTIPLIERS, Rule, Scalars
from lowprec.kernels.streams import Purpose, derive, new_stream, signed
from tests.kernels.support import BF16, plausible

CPU = torch.device("cpu")
COUNT = 2**15


def halves(words):
    numbers = [int(word, 16) for word in words.split()]
    return [signed(low | high << 32) for low, high in zip(numbers[::2], numbers[1::2], strict=True)]


# The counters, keys and known answers that the authors publish with Random123.
ZEROS, ONES = ("0 0 0 0", "0 0"), ("ffffffff " * 4, "ffffffff " * 2)
PI = "243f6a88 85a308d3 13198a2e 03707344", "a4093822 299f31d0"


@pytest.mark.parametrize(
    ("counter", "key", "options", "answer"),
    [
        (*ZEROS, {}, "5f6fb709 0d893f64 4f121f81 4f730a48"),
        (*ONES, {}, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        (*PI, {}, "4dfccaba 190a87f0 c47362ba b6b5242a"),
        (*ZEROS, {"rounds": 10}, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (*ONES, {"rounds": 10}, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (*PI, {"rounds": 10}, "d16cfe09 94fdcceb 5001e420 24126ea1"),
    ],
)
def test_philox_gives_its_published_answers(counter, key, options, answer):
    low, high = halves(counter)
    words = philox(torch.tensor(low), high, *halves(key), **options)
    assert " ".join(f"{word:08x}" for word in words.tolist()) == answer


def test_key_hash_gives_the_first_output_of_splitmix64():
    assert derive(0) == signed(0xE220A8397B1DCDAF)


def test_nearby_seeds_tables_and_purposes_all_get_different_keys():
    triples = list(itertools.product(range(-8, 24), range(32), Purpose))
    assert len({derive(*triple) for triple in triples}) == len(triples)


@pytest.mark.parametrize("bits", [16, 32])
@pytest.mark.parametrize("start", [0, 5, 2**32 - 21, 2**35 - 21, 2**60 + 3])
def test_a_position_has_one_draw_however_it_is_reached(bits, start):
    run = noise_run(start, 50, bits, 7, 3, CPU)
    assert torch.equal(run, noise_at(start + torch.arange(50), bits, 7, 3))
    assert torch.equal(run[13:], noise_run(start + 13, 37, bits, 7, 3, CPU))


@pytest.mark.parametrize("bits", [16, 32])
def test_each_bit_of_a_draw_is_fair_at_each_place_in_a_block(bits):
    draws = noise_run(0, COUNT, bits, derive(0), 0, CPU).view(-1, 8)
    assert not (draws >> bits).any()
    assert plausible((draws.unsqueeze(-1) >> torch.arange(bits) & 1).sum(0), len(draws), 0.5).all()


def coin_flips(stream, start=0):
    """Return +1 or -1 for the way that each of many midpoints is rounded."""
    out = torch.empty(COUNT, dtype=BF16)
    ops.round_(out, torch.full((COUNT,), 1 + 2.0**-8), stream, start)
    return torch.where(out > 1, 1.0, -1.0).double()


def unrelated_at_each_shift(a, b):
    agreements = (COUNT + torch.fft.irfft(torch.fft.rfft(a) * torch.fft.rfft(b).conj())) / 2
    return plausible(agreements, COUNT, 0.5)


def test_elements_are_uncorrelated_at_every_distance():
    flips = coin_flips(new_stream(0))
    unrelated = unrelated_at_each_shift(flips, flips)
    unrelated[COUNT // 2] = plausible((flips[: COUNT // 2] == flips[COUNT // 2 :]).sum(), COUNT // 2, 0.5)
    assert unrelated[1:].all()


def test_no_seed_table_step_or_far_position_gives_a_shifted_copy_of_another():
    parent = new_stream(0)
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 2), (1, 1, 0), (0, 1, 1), (-1, 0, 0)]
    keys += [(2**32, 0, 0), (0, 2**32, 0), (0, 0, 2**32)]
    streams = [new_stream(*key) for key in keys]
    flips = [coin_flips(stream) for stream in streams]
    flips += [coin_flips(parent, start) for start in (2**31, 2**32, 2**35)]
    for a, b in itertools.combinations(flips, 2):
        assert unrelated_at_each_shift(a, b).all()


@pytest.mark.parametrize("shift", [1, 8, 1000])
def test_the_check_rejects_a_shifted_copy(shift):
    stream = new_stream(0)
    assert not unrelated_at_each_shift(coin_flips(stream), coin_flips(stream, shift)).all()


def worst_covariance(first, second):
    """Over all draws, and fractions in 256ths, return how far two roundings get from independence."""
    draws = torch.arange(2**16)
    cells = (draws * first % 2**16 >> 8) * 256 + (draws * second % 2**16 >> 8)
    joint = cells.bincount(minlength=2**16).view(256, 256).cumsum(0).cumsum(1).double() / 2**16
    return (joint - joint[:, -1:] * joint[-1:]).abs().max()


def test_draws_of_a_weight_and_its_states_are_uniform_and_almost_independent_in_pairs():
    for multiplier in STATE_MULTIPLIERS:
        assert len((torch.arange(2**16) * multiplier % 2**16).unique()) == 2**16
    assert all(worst_covariance(*pair) < 2e-4 for pair in itertools.combinations((1, *STATE_MULTIPLIERS), 2))
    assert worst_covariance(1, 3) > 0.05


def test_draws_that_are_hashed_with_two_values_are_uniform_and_almost_independent():
    draws = torch.arange(2**16)

    def covariance(a, b):
        cells = (a >> 8) * 256 + (b >> 8)
        joint = cells.bincount(minlength=2**16).view(256, 256).cumsum(0).cumsum(1).double() / 2**16
        return (joint - joint[:, -1:] * joint[-1:]).abs().max()

    # Values that differ in one bit are the hardest case. Random permutations reach about 0.004.
    one = torch.tensor(1.5).view(torch.int32)
    first = hashed_with(draws, one.view(torch.float32))
    for bit in range(32):
        other = hashed_with(draws, (one ^ torch.tensor(1 << bit).int()).view(torch.float32))
        assert torch.equal(other.sort().values, draws)
        assert max(covariance(first, other), covariance(draws, other)) < 0.006
    assert covariance(first, (first + 12345) % 2**16) > 0.05


def test_a_step_rounds_a_weight_and_its_states_without_correlation():
    # All four results fall at the midpoint 1 + 2**-8.
    tensors, half = [torch.ones(COUNT // 8, 8, dtype=BF16) for _ in range(4)], 2.0**-8
    scalars = Scalars(lr=0, shrink=1 + half, keep=1, gain=half / 3, square_gain=half / 8)
    grad = torch.full((COUNT // 8, 8), 3.0)
    reference.dense_step_(tensors[0], tensors[1:], grad, Rule.AMSGRAD, list(scalars), new_stream(0), False)
    assert all(plausible((tensor > 1).sum(), COUNT, 0.5) for tensor in tensors)
    for a, b in itertools.combinations([2 * (tensor.flatten() > 1).double() - 1 for tensor in tensors], 2):
        assert unrelated_at_each_shift(a, b).all()


def test_one_element_is_a_fair_coin_over_steps():
    stream, steps, ups = new_stream(0), 1000, 0
    out, x = torch.empty(64, dtype=BF16), torch.full((64,), 1 + 2.0**-8)
    for _ in range(steps):
        ops.round_(out, x, stream, 0)
        ops.advance_(stream)
        ups = ups + (out > 1)
    assert plausible(ups, steps, 0.5).all()
