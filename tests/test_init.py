import math
import warnings

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from lowprec import ZCHEmbedding, init
from tests.kernels.support import BF16, FP16, FP32, FP64, plausible

pytestmark = pytest.mark.usefixtures("device")


def share_of_zeros(tensor):
    return (tensor == 0).double().mean().item()


@given(st.integers(1, 2**64), st.sampled_from([BF16, FP16, FP32, FP64]))
def test_bound_is_the_usual_one_down_to_a_floor(count, dtype):
    bound = max(count**-0.5, 1e-3 if dtype.itemsize == 2 else 4e9**-0.5)
    assert init.uniform_range(count, dtype) == pytest.approx((-bound, bound), rel=1e-12)


def test_almost_no_fp16_weight_is_zero_at_2_to_the_50_rows_where_all_of_torchrecs_are():
    torchrec = pytest.importorskip("torchrec")
    config = torchrec.EmbeddingBagConfig(num_embeddings=2**50, embedding_dim=64)
    weight = torch.empty(2**14, 64, dtype=FP16)
    assert share_of_zeros(weight.uniform_(config.get_weight_init_min(), config.get_weight_init_max())) == 1
    assert share_of_zeros(init.uniform_(weight, 2**50)) < 1e-4


def test_almost_no_weight_of_a_new_fp16_zch_row_is_zero():
    assert share_of_zeros(ZCHEmbedding(2**14, 64, dtype=FP16)(torch.arange(2**14) * 2**36)) < 1e-4


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64])
@pytest.mark.parametrize("count", [3, 1000, 2**50])
def test_values_are_uniform_and_rounding_never_takes_them_out_of_range(dtype, count):
    low, high = init.uniform_range(count, dtype)
    values = init.uniform_(torch.empty(2**15, dtype=dtype), count).double()
    assert low <= values.min() and values.max() <= high
    assert plausible(values.histc(8, low, high), len(values), 1 / 8).all()


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_zch_rows_stay_within_a_range_whose_ends_the_dtype_lacks(dtype):
    low, high = 1 + torch.finfo(dtype).eps * 0.1, 1 + torch.finfo(dtype).eps * 9.9
    values = ZCHEmbedding(1000, 16, dtype=dtype, init_range=(low, high))(torch.arange(1000)).unique().tolist()
    assert len(values) == 9 and low <= min(values) and max(values) <= high


def test_rows_are_the_default_count():
    assert 0.099 < init.uniform_(torch.empty(100, 400)).abs().max() <= 0.1


def test_every_element_of_a_large_strided_parameter_is_filled_and_no_other():
    whole = torch.full((2, 1100, 1000), math.nan, dtype=BF16)
    weight = torch.nn.Parameter(whole[0].t())
    assert init.uniform_(weight) is weight
    assert whole[0].isfinite().all() and whole[1].isnan().all()


def test_an_srtensor_gets_the_range_of_its_storage():
    weight = ZCHEmbedding(1000, 16, dtype=FP16, init_range=(0, 0)).weight
    assert init.uniform_(weight, 2**50) is weight
    assert weight.stored.dtype == FP16 and 0.00099 < weight.stored.abs().max() <= 0.001


@pytest.mark.filterwarnings("ignore:DTensor random operators")
@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.no_gpu
def test_a_dtensor_shard_is_filled_with_the_range_of_the_whole_table_and_its_storage(converted):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    rows = 2**15
    local = ZCHEmbedding(rows, 64, dtype=FP16, init_range=(0, 0)).weight.detach()
    local = local if converted else local.stored
    stored = getattr(local, "stored", local)
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    try:
        weight = DTensor.from_local(local, init_device_mesh("cpu", (4,)), [Shard(0)])
        for count, bound in [(None, (4 * rows) ** -0.5), (2**50, 1e-3)]:
            assert init.uniform_(weight, count) is weight
            assert share_of_zeros(stored) < 1e-4 and 0.99 * bound < stored.abs().max().item() <= bound
    finally:
        dist.destroy_process_group()


def test_fill_follows_torchs_generator():
    first, second = init.uniform_(torch.empty(9, 9)), init.uniform_(torch.empty(9, 9))
    torch.manual_seed(0)
    assert torch.equal(init.uniform_(torch.empty(9, 9)), first) and not torch.equal(first, second)


def test_empty_scalar_and_meta_tensors_are_accepted():
    assert init.uniform_(torch.empty(0, 4)).shape == (0, 4)
    assert 0 < init.uniform_(torch.tensor(9.0), 4).abs() <= 0.5
    assert init.uniform_(torch.empty(2**50, 64, device="meta")).is_meta


def test_autograd_notices_the_fill():
    weight = torch.ones(3, 3, requires_grad=True)
    loss = weight.square().sum()
    init.uniform_(weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_users_range_is_kept_with_a_warning_if_much_of_it_rounds_to_zero():
    with pytest.warns(UserWarning, match=r"30% of init_range.*float16") as caught:
        table = ZCHEmbedding(1000, 16, dtype=FP16, init_range=(-1e-7, 1e-7))
    assert caught[0].filename == __file__
    assert table.init_range == (-1e-7, 1e-7)
    assert share_of_zeros(table(torch.arange(1000))) == pytest.approx(0.3, abs=0.02)


@pytest.mark.parametrize(("dtype", "bound"), [(BF16, 1e-7), (FP32, 1e-7), (FP16, 1e-5), (FP16, 0)])
def test_a_range_that_survives_or_is_meant_to_be_zero_gives_no_warning(dtype, bound):
    with warnings.catch_warnings(action="error"):
        assert ZCHEmbedding(4, 4, dtype=dtype, init_range=(-bound, bound)).init_range == (-bound, bound)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: init.uniform_range(0, FP16), ValueError, "num_embeddings must be at least 1"),
        (lambda: init.uniform_range(1e9, FP16), TypeError, "num_embeddings must be an integer"),
        (lambda: init.uniform_range(10, torch.int16), ValueError, "dtype must be one of"),
        (lambda: init.uniform_(torch.tensor(1.0)), ValueError, "pass num_embeddings"),
        (lambda: init.uniform_(torch.nn.Embedding(3, 3)), TypeError, "got Embedding"),
        (lambda: ZCHEmbedding(4, 4, init_range=0.1), TypeError, "pair of numbers"),
        (lambda: ZCHEmbedding(4, 4, init_range=(1, -1)), ValueError, "low <= high"),
        (lambda: ZCHEmbedding(4, 4, init_range=(0, math.nan)), ValueError, "low <= high"),
        (lambda: ZCHEmbedding(4, 4, dtype=FP16, init_range=(0, 1e5)), ValueError, "range of torch.float16"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
