import math

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from lowprec import ZCHEmbedding, stochastic_round, stochastic_round_integer
from tests.kernels.support import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    FP64,
    GFLOAT,
    any_floats,
    every_value,
    neighbours,
    plausible,
    same_bits,
    spread,
)

pytestmark = pytest.mark.usefixtures("device")

TRIALS = 2**14
SEEDS = st.integers(-(2**63), 2**64 - 1)
LAYOUTS = {
    "transposed": lambda x: x.permute(2, 0, 1),
    "strided": lambda x: x[1::2, :, ::3],
    "expanded": lambda x: x[:, :1].expand(-1, 4, -1),
    "scalar": lambda x: x[1, 2, 3],
    "empty": lambda x: x[:, :0],
    "negated view": lambda x: torch.complex(x, x).conj().imag,
}


def nearest(x, dtype, seed):
    return x.to(dtype)


def truncation(x, dtype, seed):
    below, above = neighbours(x, dtype)
    return torch.where(x < 0, above, below).to(dtype)


@st.composite
def values(draw, dtype, kind):
    """A float32 of either sign, with every binade of the normal or subnormal range equally likely."""
    info = torch.finfo(dtype)
    normal = round(math.log2(info.smallest_normal))
    subnormal = normal + round(math.log2(info.eps)) - 3
    least, most = (normal, int(math.log2(info.max))) if kind == "normal" else (subnormal, normal - 1)
    magnitude = math.ldexp(2**23 + draw(st.integers(0, 2**23 - 1)), draw(st.integers(least, most)) - 23)
    return torch.tensor([min(magnitude, info.max) * draw(st.sampled_from([-1, 1]))])


def check_mean(rounder, dtype, kind, **options):
    @settings(**options)
    @given(values(dtype, kind), SEEDS)
    def check(x, seed):
        below, above = neighbours(x, dtype)
        rounded = rounder(x.repeat(TRIALS), dtype, seed=seed).double()
        assert ((rounded == below) | (rounded == above)).all()
        if below < above:
            assert plausible((rounded == above).sum(), TRIALS, (x - below) / (above - below)), "biased"

    check()


@pytest.mark.parametrize("kind", ["normal", "subnormal"])
@pytest.mark.parametrize("dtype", GFLOAT)
def test_mean_is_the_input(dtype, kind):
    check_mean(stochastic_round, dtype, kind)


@pytest.mark.parametrize("kind", ["normal", "subnormal"])
@pytest.mark.parametrize("dtype", GFLOAT)
@pytest.mark.parametrize("rounder", [nearest, truncation])
def test_check_of_the_mean_rejects_biased_rounding(rounder, dtype, kind):
    with pytest.raises(AssertionError, match="biased"):
        check_mean(rounder, dtype, kind, phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_small_updates_add_up_where_nearest_rounding_stalls(dtype):
    weight, update, steps = torch.ones(4096, dtype=dtype), 2.0**-13, 512
    assert torch.equal((weight.float() + update).to(dtype), weight)
    for _ in range(steps):
        stochastic_round(weight.float() + update, dtype, out=weight)
    spacing = torch.finfo(dtype).eps
    assert plausible(((weight.double() - 1) / spacing).sum(), steps * len(weight), update / spacing)


@pytest.mark.parametrize("source", [FP32, FP64])
@pytest.mark.parametrize("dtype", GFLOAT)
def test_result_is_a_neighbour_with_the_sign_of_the_input(dtype, source):
    x = torch.cat([any_floats(50_000).to(source), spread(50_000, 2.0**-30, 2.0**17, source)])
    x = x[x.isfinite()]
    rounded, (below, above) = stochastic_round(x, dtype).double(), neighbours(x, dtype)
    assert ((rounded == below) | (rounded == above)).all()
    assert torch.equal(rounded.signbit(), x.signbit())


@pytest.mark.parametrize("dtype", GFLOAT)
def test_every_representable_value_stays_including_zeros_and_infinities(dtype):
    exact = every_value(dtype)
    exact = exact.repeat(2**17 // len(exact))
    exact = exact[~exact.float().isnan()]
    for source in (FP32, FP64, dtype):
        assert same_bits(stochastic_round(exact.to(source), dtype), exact)


@pytest.mark.parametrize("dtype", GFLOAT)
def test_nan_of_any_payload_stays_nan(dtype):
    edges = [1, 2, 0xFFFF, 0x10000, 0x3FFFFF, 0x400000, 0x7F0000, 0x7FFFFF]
    payloads = torch.cat([torch.tensor(edges).repeat(100), torch.randint(1, 2**23, (10_000,))])
    narrow, wide = (0x7F800000 | payloads).int(), 0x7FF << 52 | payloads
    for x in (
        narrow.view(FP32),
        (narrow | -(2**31)).view(FP32),
        wide.view(FP64),
        (wide | -(2**63)).view(FP64),
    ):
        assert stochastic_round(x, dtype).float().isnan().all()


@pytest.mark.parametrize("source", [FP32, FP64])
@pytest.mark.parametrize("dtype", GFLOAT)
def test_finite_values_past_the_range_saturate_and_infinities_follow_torch(dtype, source):
    most = torch.finfo(dtype).max
    x = torch.tensor([most * (1 + 2**-20), most * 1.003, torch.finfo(source).max], dtype=source).repeat(1000)
    assert (stochastic_round(x, dtype).double() == most).all()
    assert (stochastic_round(-x, dtype).double() == -most).all()
    infinities = torch.tensor([math.inf, -math.inf], dtype=source).repeat(100)
    assert same_bits(stochastic_round(infinities, dtype), infinities.to(dtype))


@pytest.mark.parametrize(("source", "dtype"), [(FP16, BF16), (BF16, FP16), (BF16, E4M3), (E4M3, E5M2)])
def test_narrow_input_rounds_as_its_float32_value_does(source, dtype):
    x = every_value(source)
    x = x[~x.float().isnan()]
    assert same_bits(stochastic_round(x, dtype, seed=1), stochastic_round(x.float(), dtype, seed=1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [BF16, E5M2, None])
def test_bits_depend_on_row_major_position_and_not_on_strides(dtype, layout):
    def rounded(x):
        return stochastic_round_integer(x, seed=3) if dtype is None else stochastic_round(x, dtype, seed=3)

    x = LAYOUTS[layout](torch.randn(6, 5, 37))
    assert same_bits(rounded(x), rounded(torch.tensor(x.flatten().tolist())).view(x.shape))


@pytest.mark.parametrize("shape", [(1100, 1001), (2, 2**20 + 3)])
def test_large_strided_input_is_rounded_in_pieces_without_seams(shape):
    x = torch.randn(shape[::-1]).t()
    assert same_bits(stochastic_round(x, BF16, seed=3), stochastic_round(x.contiguous(), BF16, seed=3))


def test_meta_input_gives_a_meta_result():
    x = torch.empty(2**40, 3, device="meta")
    for result, dtype in [(stochastic_round(x, FP16), FP16), (stochastic_round_integer(x), FP32)]:
        assert (result.shape, result.dtype, result.device) == (x.shape, dtype, x.device)


@pytest.mark.no_gpu
def test_default_device_and_dtype_change_nothing():
    x = torch.randn(100)
    expected = stochastic_round(x, E4M3, seed=1), stochastic_round(x, BF16, seed=1)
    torch.set_default_dtype(FP64)
    try:
        with torch.device("meta"):
            found = stochastic_round(x, E4M3, seed=1), stochastic_round(x, BF16, seed=1)
    finally:
        torch.set_default_dtype(FP32)
    assert all(map(same_bits, found, expected))


def test_result_is_a_plain_tensor_without_a_gradient():
    table = ZCHEmbedding(10, 4)
    for x in (nn.Parameter(torch.randn(3)), table.weight):
        rounded = stochastic_round(x, BF16)
        assert type(rounded) is torch.Tensor and not rounded.requires_grad
    assert same_bits(rounded, table.weight.stored)


@pytest.mark.parametrize("rounder", [lambda x, **k: stochastic_round(x, BF16, **k), stochastic_round_integer])
def test_a_seed_leaves_torchs_generator_alone_and_no_seed_follows_it(rounder):
    x, before = torch.rand(1000), torch.get_rng_state()
    assert torch.equal(rounder(x, seed=5), rounder(x, seed=5))
    assert not torch.equal(rounder(x, seed=5), rounder(x, seed=5 + 2**32))
    assert torch.equal(torch.get_rng_state(), before)
    first, second = rounder(x), rounder(x)
    torch.set_rng_state(before)
    assert torch.equal(rounder(x), first) and not torch.equal(first, second)


def test_compiled_calls_draw_fresh_noise_and_keep_the_rounding():
    def both(x):
        return stochastic_round(x, BF16).float(), stochastic_round_integer(x)

    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    x = torch.full((TRIALS,), 1.25 + 2.0**-9, requires_grad=True)
    (cast, whole), (cast_again, whole_again) = compiled(x), compiled(x)
    assert plausible((cast > x).sum(), TRIALS, 0.25) and plausible((whole > x).sum(), TRIALS, 0.25 + 2.0**-9)
    assert not torch.equal(cast, cast_again) and not torch.equal(whole, whole_again)
    assert (torch.autograd.grad(whole.sum(), x)[0] == 1).all()


@pytest.mark.interpreted
def test_out_may_be_strided_and_nothing_around_it_changes():
    x, whole = torch.randn(7, 9), torch.zeros(9, 14, dtype=FP16)
    out = whole[:, ::2].t()
    assert stochastic_round(x, FP16, seed=2, out=out) is out
    assert same_bits(out, stochastic_round(x, FP16, seed=2)) and not whole[:, 1::2].any()


@pytest.mark.interpreted
def test_out_may_overlap_the_input():
    x = torch.randn(1000)
    expected = stochastic_round(x, BF16, seed=2)
    assert same_bits(stochastic_round(x, BF16, seed=2, out=x.view(BF16)[1000:]), expected)


def test_autograd_notices_a_write_to_out():
    out = torch.ones(4, dtype=BF16)
    loss = (torch.ones(4, dtype=BF16, requires_grad=True) * out).sum()
    stochastic_round(torch.randn(4), BF16, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "floating-point tensor, got list"),
        ({"x": torch.ones(4, dtype=torch.int64)}, TypeError, "got torch.int64"),
        ({"x": torch.ones(4).to_sparse()}, TypeError, "dense"),
        ({"dtype": FP32}, ValueError, "dtype must be one of"),
        ({"dtype": "bf16"}, ValueError, "got 'bf16'"),
        ({"seed": 1.5}, TypeError, "seed must be an integer"),
        ({"seed": 2**64}, ValueError, "64 bits"),
        ({"out": torch.zeros(4, dtype=FP16)}, TypeError, "torch.bfloat16"),
        ({"out": torch.zeros(5, dtype=BF16)}, ValueError, r"\(4,\)"),
        ({"out": torch.zeros(4, dtype=BF16, device="meta")}, ValueError, "device"),
        ({"out": torch.zeros(1, dtype=BF16).expand(4)}, ValueError, "expanded"),
        ({"out": torch.zeros(4, dtype=BF16, requires_grad=True)}, ValueError, "no_grad"),
    ],
)
@pytest.mark.no_gpu
def test_bad_arguments_are_named_and_change_nothing(change, error, message):
    out, before = torch.zeros(4, dtype=BF16), torch.get_rng_state()
    with pytest.raises(error, match=message):
        stochastic_round(**{"x": torch.ones(4), "dtype": BF16, "out": out, **change})
    assert not out.any() and torch.equal(torch.get_rng_state(), before)


def check_integer_mean(rounder, **options):
    @settings(**options)
    @given(st.floats(-1000, 1000), st.sampled_from([BF16, FP16, FP32, FP64]), SEEDS)
    def check(value, dtype, seed):
        x = torch.full((TRIALS,), value, dtype=dtype)
        rounded, value = rounder(x, seed=seed), x[0].item()
        assert rounded.dtype == dtype
        assert set(rounded.unique().tolist()) <= {math.floor(value), math.ceil(value)}
        assert plausible((rounded > x).sum(), TRIALS, value % 1), "biased"

    check()


def test_integer_mean_is_the_input():
    check_integer_mean(stochastic_round_integer)


@pytest.mark.parametrize("rounder", [torch.round, torch.trunc])
def test_check_of_the_integer_mean_rejects_biased_rounding(rounder):
    with pytest.raises(AssertionError, match="biased"):
        check_integer_mean(lambda x, seed: rounder(x), phases=[Phase.generate], report_multiple_bugs=False)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
def test_integer_rounding_keeps_whole_and_special_values(dtype):
    info = torch.finfo(dtype)
    kept = torch.tensor([0, 1, 2 / info.eps - 1, 2 / info.eps, info.max, math.inf], dtype=dtype).repeat(100)
    for x in (kept, -kept):
        assert same_bits(stochastic_round_integer(x), x)
    assert stochastic_round_integer(torch.full((100,), math.nan, dtype=dtype)).isnan().all()
    assert stochastic_round_integer(torch.full((100,), -0.25, dtype=dtype)).signbit().all()


def test_integer_gradient_passes_straight_through():
    x, upstream = torch.randn(3, 4, requires_grad=True), torch.randn(4, 3)
    stochastic_round_integer(2 * x.t()).backward(upstream)
    assert torch.equal(x.grad, 2 * upstream.t())


def test_integer_gradient_passes_through_torch_func():
    x, direction = torch.randn(2, 50)
    found = torch.func.grad(lambda x: (stochastic_round_integer(x, seed=0) * direction).sum())(x)
    assert torch.equal(found, direction)


def test_integer_rounding_refuses_integers():
    with pytest.raises(TypeError, match="floating-point"):
        stochastic_round_integer(torch.arange(3))
