import copy
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag
from tests.zch.support import hear_from

pytestmark = pytest.mark.usefixtures("device")

EDGES = [-(2**63), -1, 0, 1, 2**32, 2**63 - 1]
IDS = st.sampled_from(EDGES) | st.integers(2, 12) | st.integers(-(2**63), 2**63 - 1)
BAGS = st.lists(st.lists(IDS, max_size=5), max_size=5)
WIDTH = 5


def contents(table):
    return {name: value.clone() for name, value in table.state_dict().items()}


def assert_unchanged(table, before):
    torch.testing.assert_close(contents(table), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:this ZCH")
@given(
    batches=st.lists(st.tuples(BAGS, st.booleans()), min_size=1, max_size=4),
    capacity=st.integers(1, 12),
    mode=st.sampled_from(["sum", "weighted", "mean", "max", "sequence"]),
    sparse=st.booleans(),
    include_last=st.booleans(),
)
def test_outputs_and_gradients_match_a_dict_and_functional(batches, capacity, mode, sparse, include_last):
    options = {"sparse": sparse, "init_range": (-1, 1), "seed": 0}
    pooling = {"mode": mode.replace("weighted", "sum"), "include_last_offset": include_last}
    table = ZCHEmbedding(capacity, WIDTH, **options) if mode == "sequence" else None
    table = table or ZCHEmbeddingBag(capacity, WIDTH, **options, **pooling)
    row_of = {}
    for bags, training in batches:
        flat = [i for bag in bags for i in bag]
        for i in flat if training else ():
            if len(row_of) < capacity:
                row_of.setdefault(i, len(row_of))
        ids = torch.tensor(flat, dtype=torch.int64)
        rows = torch.tensor([row_of.get(i, capacity) for i in flat], dtype=torch.int64)
        offsets = torch.tensor([0, *map(len, bags)]).cumsum(0)[: len(bags) + include_last]
        weights = [
            torch.linspace(-1, 2, len(flat), requires_grad=True) if mode == "weighted" else None for _ in "ab"
        ]

        table.train(training).zero_grad()
        out = table(ids) if mode == "sequence" else table(ids, offsets, weights[0])
        padded = F.pad(table.weight.stored.float(), (0, 0, 0, 1)).requires_grad_()
        if mode == "sequence":
            expected = F.embedding(rows, padded, padding_idx=capacity)
        elif not bags:
            expected = padded[:0]
        else:
            expected = F.embedding_bag(
                rows, padded, offsets, per_sample_weights=weights[1], padding_idx=capacity, **pooling
            )
        torch.testing.assert_close(out, expected)

        grad = torch.randn_like(out)
        torch.autograd.backward([out, expected], [grad, grad])
        assert table.weight.grad.is_sparse == sparse
        torch.testing.assert_close(table.weight.grad.to_dense(), padded.grad[:capacity])
        if mode == "weighted" and flat:
            torch.testing.assert_close(weights[0].grad, weights[1].grad)
        assert table.num_ids == len(row_of)
        assert table.contains(ids).tolist() == [i in row_of for i in flat]


@pytest.mark.parametrize("stride", [1, 2**32, 0x1E3779B97F4A7C15])
def test_no_id_collides_or_is_turned_away_up_to_full_capacity(stride):
    ids = torch.arange(-100_000, 100_000) * stride  # so many that some share their 32 bits of hash
    table = ZCHEmbedding(len(ids), 1, dtype=torch.float32)
    table(ids)
    table.weight.data[:, 0] = torch.arange(1.0, len(ids) + 1)
    assert table(ids).unique().tolist() == list(range(1, len(ids) + 1))
    assert not table.contains(torch.arange(100_000, 300_000) * stride).any()


def test_starting_values_depend_on_seed_and_id_alone():
    ids = torch.randint(-(2**63), 2**63 - 1, (50,))
    first, second, other = (ZCHEmbedding(size, 70, seed=seed) for size, seed in ((50, 1), (99, 1), (50, 2)))
    second(ids.flip(0))
    assert torch.equal(first(ids), second(ids))
    assert not (first(ids) == other(ids)).all(1).any()
    assert len(first(ids).unique(dim=0)) == 50


def test_without_a_seed_torchs_generator_decides():
    def vector(seed):
        torch.manual_seed(seed)
        return ZCHEmbedding(4, WIDTH)(torch.tensor([1]))

    assert torch.equal(vector(0), vector(0))
    assert not torch.equal(vector(0), vector(1))


def test_a_huge_virtual_fp16_table_starts_uniform_and_almost_never_zero():
    table = ZCHEmbedding(20_000, 64, dtype=torch.float16)
    for values in (table.weight.stored.double(), table(torch.arange(20_000) << 35).double()):
        assert (values == 0).double().mean() < 1e-4
        assert values.abs().max() <= 1e-3
        deviation = 1e-3 / 3**0.5
        assert abs(values.mean()) < 5 * deviation / values.numel() ** 0.5
        assert values.std().item() == pytest.approx(deviation, rel=0.005)


def test_a_range_that_flushes_is_kept_with_a_warning():
    with pytest.warns(UserWarning, match="rounds to zero"):
        table = ZCHEmbedding(4, WIDTH, dtype=torch.float16, init_range=(-1e-8, 1e-8))
    assert not table(torch.tensor([1])).any()


def test_eval_changes_nothing():
    table = ZCHEmbedding(4, WIDTH, eviction=lowprec.zch.LFU(), admission=lowprec.zch.MinCount(1))
    table(torch.tensor([1, 2]))
    before = contents(table)
    table.eval()(torch.tensor([2, 3]))
    assert_unchanged(table, before)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_fallback_reads_a_fixed_row_and_never_trains_it(mode):
    table = ZCHEmbeddingBag(50, WIDTH, mode=mode, on_miss="fallback")
    table(torch.arange(50).view(-1, 1))
    strangers = torch.arange(1000, 1200).view(-1, 1)
    out = table.eval()(strangers)
    rows = (out[:, None] == table.weight.stored).all(2).nonzero()[:, 1]
    assert len(rows) == 200
    assert len(rows.unique()) > 40
    assert torch.equal(out, table(strangers))
    (out.sum() + table(torch.tensor([[7]])).sum()).backward()
    assert table.weight.grad.any(1).nonzero().tolist() == [[7]]


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("eviction", [None, lowprec.zch.LRU()])
def test_on_miss_error_names_the_id_and_changes_nothing(training, eviction):
    table = ZCHEmbedding(3, WIDTH, on_miss="error", eviction=eviction)
    table(torch.tensor([1, 2]))
    before = contents(table)
    with pytest.raises(KeyError, match="id 99" if training else "id 77"):
        table.train(training)(torch.tensor([1, 77, 88, 99] if eviction else [1, 77, 99]))
    assert_unchanged(table, before)


def test_a_full_table_warns_once():
    table = ZCHEmbedding(2, WIDTH)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for start in range(4):
            table(torch.arange(start, start + 2))
            hear_from(table)
    assert ["is full" in str(warning.message) for warning in caught] == [True]


@pytest.mark.parametrize(
    ("name", "sparse"), [("SGD", True), ("Adagrad", True), ("SparseAdam", True), ("Adam", False)]
)
def test_stock_optimizers_follow_fp32_where_nearest_rounding_stalls(name, sparse):
    ids, steps, means = torch.arange(500) << 40, 100, []
    for options in ({"dtype": torch.float32}, {}, {"rounding": "nearest"}):
        table = ZCHEmbedding(600, 20, init_range=(1.5, 1.5), sparse=sparse, **options)
        optimizer = getattr(torch.optim, name)(table.parameters(), lr=1e-3)
        for _ in range(steps):
            optimizer.zero_grad()
            table(ids).sum().backward()
            optimizer.step()
        means.append(table(ids).double().mean())
    bound = 5 * 2**-8 * (steps / 10_000) ** 0.5  # each rounding's deviation is at most half a spacing
    assert abs(means[1] - means[0]) < bound < abs(means[2] - means[0])


def ints(*values):
    return torch.tensor(values, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.tensor([[5.0]]),), TypeError, "float cannot hold"),
        ((torch.tensor([[True]]),), TypeError, "int64 or int32"),
        (([[5]],), TypeError, "got list"),
        ((ints(5, 6),), ValueError, "offsets must be given"),
        ((ints(5, 6).view(1, 2), ints(0)), ValueError, "offsets must be None"),
        ((ints(5, 6).view(1, 1, 2),), ValueError, "1-D or 2-D"),
        ((ints(5, 6), ints(1)), ValueError, "start with 0"),
        ((ints(5, 6), ints()), ValueError, "start with 0"),
        ((ints(5, 6), ints(0, 3)), ValueError, "only 2 ids"),
        ((ints(5, 6), ints(0, 2, 1)), ValueError, "must not decrease"),
        ((ints(5, 6), ints(0, -(2**63))), ValueError, "must not decrease"),
        ((ints(5, 6), torch.tensor([0.0])), TypeError, "offsets must be"),
        ((ints(5, 6), ints(0), torch.ones(3)), ValueError, "per_sample_weights"),
        ((ints(5, 6), ints(0), ints(1, 1)), TypeError, "per_sample_weights"),
        ((ints(5, 6).to("meta"), ints(0)), ValueError, "is on meta"),
    ],
)
@pytest.mark.no_gpu
def test_bad_input_is_named_and_inserts_nothing(arguments, error, message):
    table = ZCHEmbeddingBag(4, WIDTH, mode="sum")
    before = contents(table)
    with pytest.raises(error, match=message):
        table(*arguments)
    assert_unchanged(table, before)


@pytest.mark.no_gpu
def test_weights_need_a_sum_and_a_last_offset_must_be_the_end():
    with pytest.raises(NotImplementedError, match="mode='sum'"):
        ZCHEmbeddingBag(4, WIDTH)(ints(5), ints(0), torch.ones(1))
    with pytest.raises(ValueError, match="must end with len"):
        ZCHEmbeddingBag(4, WIDTH, include_last_offset=True)(ints(5, 6), ints(0, 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 0}, "capacity"),
        ({"capacity": 2**50}, "capacity"),
        ({"embedding_dim": 2.5}, "embedding_dim"),
        ({"dtype": torch.int16}, "dtype"),
        ({"on_miss": "zero"}, "on_miss"),
        ({"eviction": "lru"}, "eviction"),
        ({"eviction": lowprec.zch.LRU}, "eviction"),
        ({"admission": 3}, "admission"),
        ({"admission": lowprec.zch.MinCount(2), "on_miss": "error"}, "admission"),
        ({"init_range": (1, -1)}, "init_range"),
        ({"state_dtype": torch.float16}, "state_dtype"),
        ({"rounding": "up"}, "rounding"),
        ({"seed": 1.5}, "seed"),
        ({"mode": "min"}, "mode"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ZCHEmbeddingBag(**{"capacity": 4, "embedding_dim": WIDTH, **options})


def test_any_shape_stride_and_integer_width_is_looked_up():
    table, ids = ZCHEmbedding(30, WIDTH), torch.arange(24).view(2, 3, 4)
    expected = table(ids)
    assert torch.equal(table(ids.int().permute(2, 0, 1)), expected.permute(2, 0, 1, 3))
    assert torch.equal(table(ids[0, 0, 1]), expected[0, 0, 1])
    assert table(ids[:, :0]).shape == (2, 0, 4, WIDTH)


def test_jagged_input_is_looked_up_as_by_the_torch_twins():
    ids = torch.nested.nested_tensor([ints(1, 2), ints(3)], layout=torch.jagged)
    vectors = ZCHEmbedding(4, WIDTH, seed=0)(ids).unbind()
    pooled = ZCHEmbeddingBag(4, WIDTH, mode="sum", seed=0)(ids)
    torch.testing.assert_close(pooled, torch.stack([part.sum(0) for part in vectors]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_copy_is_equal_and_independent(duplicate):
    table = ZCHEmbedding(3, WIDTH, eviction=lowprec.zch.LRU())
    table(ints(1, 2))
    before, other = contents(table), duplicate(table)
    assert_unchanged(other, before)
    other(ints(3, 4, 5))
    assert other.contains(ints(1, 5)).tolist() == [False, True]
    assert_unchanged(table, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_meta_table_allocates_nothing_and_then_equals_one_built_directly(dtype, device):
    assert ZCHEmbedding(2**31 - 1, 1024, dtype=dtype, device="meta").weight.is_meta
    table = ZCHEmbedding(9, WIDTH, dtype=dtype, seed=4, device="meta")
    with pytest.raises(RuntimeError, match="to_empty"):
        table(ints(1))
    assert_unchanged(table.to_empty(device=device), contents(ZCHEmbedding(9, WIDTH, dtype=dtype, seed=4)))


def test_a_table_first_used_under_inference_mode_can_still_train():
    table = ZCHEmbedding(2, WIDTH, eviction=lowprec.zch.LRU())
    optimizer = torch.optim.SGD(table.parameters(), lr=1)
    with torch.inference_mode():
        for start in range(3):
            table(ints(start))
    table(ints(8, 9)).sum().backward()
    optimizer.step()
    assert (table(ints(8, 9)) < -0.9).all()


def test_threads_that_train_at_once_still_give_each_id_its_own_row():
    table, batches = ZCHEmbedding(40_000, 1), torch.arange(40_000).split(500)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(table, batches))
    assert table.export_rows()[0].sort().values.tolist() == list(range(40_000))


@pytest.mark.no_gpu
def test_a_table_in_shared_memory_serves_but_refuses_to_train():
    table = ZCHEmbedding(4, WIDTH)
    expected = table(ints(1))
    table.share_memory()
    with pytest.raises(RuntimeError, match="shared memory"):
        table(ints(2))
    assert torch.equal(table.eval()(ints(1)), expected)


def test_an_average_that_copied_the_weight_but_not_the_ids_says_so():
    table, unrelated = ZCHEmbedding(4, WIDTH), ZCHEmbedding(4, WIDTH)
    average = copy.deepcopy(table)
    table(ints(1))
    before = unrelated.weight.detach().clone()
    with torch.no_grad():
        average.weight.lerp_(table.weight, 0.5)
        with pytest.raises(RuntimeError, match="mix two ZCH tables"):
            unrelated.weight.lerp_(table.weight, 0.5)
    assert torch.equal(unrelated.weight, before)
    with pytest.raises(RuntimeError, match="AveragedModel"):
        average.eval()(ints(1))


def test_a_table_with_a_written_weight_and_no_ids_warns():
    table = ZCHEmbedding(4, WIDTH)
    with torch.no_grad():
        table.weight.lerp_(torch.ones(table.weight.shape), 0.5)
    with pytest.warns(UserWarning, match="holds no ids"):
        table.eval()(ints(1))


@pytest.mark.parametrize("name", ["capacity", "embedding_dim", "virtual_size", "init_range", "num_ids"])
def test_what_a_table_would_ignore_cannot_be_set(name):
    table = ZCHEmbedding(4, WIDTH)
    with pytest.raises(AttributeError, match=name):
        setattr(table, name, getattr(table, name))


def test_on_miss_can_be_set_and_is_checked_as_the_argument_is():
    table = ZCHEmbedding(4, WIDTH).eval()
    with pytest.raises(ValueError, match="got 'bogus'"):
        table.on_miss = "bogus"
    table.on_miss = "error"
    with pytest.raises(KeyError, match="id 3"):
        table(torch.tensor([3]))
    with pytest.raises(ValueError, match="admission makes new ids miss"):
        ZCHEmbedding(4, WIDTH, admission=lowprec.zch.MinCount(2)).on_miss = "error"


def test_a_warning_points_at_the_users_line():
    table = ZCHEmbedding(1, WIDTH)
    with pytest.warns(UserWarning, match="this ZCHEmbedding is full") as caught:
        torch.nn.Sequential(table)(torch.tensor([1, 2]))
        hear_from(table)
    assert Path(caught[0].filename).is_relative_to(Path(__file__).parent)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("offsets", [None, [0, 1, 2, 3], [0, 0, 2, 3], [0, 1, 2]], ids=str)
def test_bags_of_one_id_and_their_look_alikes_train_as_torchs(mode, offsets):
    values, ids = torch.randn(6, 3).bfloat16().float(), torch.tensor([4, 1, 4, 2])
    stock = torch.nn.EmbeddingBag.from_pretrained(values, freeze=False, mode=mode)
    ours = ZCHEmbeddingBag(6, 3, mode=mode)
    ours.import_rows(torch.arange(6), values)
    arguments = (ids[:, None],) if offsets is None else (ids, torch.tensor(offsets))
    actual, expected = ours(*arguments), stock(*arguments)
    torch.testing.assert_close(actual, expected)
    (actual.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(ours.weight.grad, stock.weight.grad)
