"""A model's usual init code on a ZCH table's weight."""

import copy
import pickle
from functools import partial
from statistics import NormalDist

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lowprec
from lowprec import ZCHEmbedding
from lowprec.kernels import ops, reference
from lowprec.tables.start_distribution import Start
from tests.zch.support import ints, peak_of, train, vectors

DTYPES = [torch.float32, torch.bfloat16, torch.int8]
CAPACITY, WIDTH = 1000, 24
FILLS = {
    "normal_": partial(nn.init.normal_, mean=1, std=0.25),
    "uniform_": partial(nn.init.uniform_, a=-1, b=3),
    "xavier_normal_": nn.init.xavier_normal_,
    "xavier_uniform_": nn.init.xavier_uniform_,
    "kaiming_normal_": nn.init.kaiming_normal_,
    "kaiming_uniform_": nn.init.kaiming_uniform_,
    "trunc_normal_": partial(nn.init.trunc_normal_, std=0.02),
    "narrow trunc_normal_": partial(nn.init.trunc_normal_, std=0.02, a=-0.01, b=0.04),
    "through data": lambda weight: weight.data.normal_(mean=0.0, std=0.1),
    "through detach": lambda weight: weight.detach()[:].uniform_(0, 0.1),
    "scaled": lambda weight: weight.data.normal_().mul_(0.02).add_(0.1),
    "through a flat view": lambda weight: weight.data.view(-1).normal_(),
    "scaled uniform": lambda weight: weight.data[:, :].uniform_(-1, 1).mul_(0.02),
    "the init policy": partial(lowprec.init.uniform_, num_embeddings=100),
}


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("fill", FILLS.values(), ids=FILLS)
def test_ids_start_as_the_rows_of_a_stock_table_do_whenever_they_come(fill, dtype):
    stock, (early, late) = (
        nn.Embedding(CAPACITY, WIDTH),
        [ZCHEmbedding(CAPACITY, WIDTH, dtype=dtype, seed=1) for _ in "ab"],
    )
    ids = torch.arange(CAPACITY) * 7
    early(ids[:500].flip(0))
    for table in (stock, early, late):
        fill(table.weight)
    found, expected = early(ids).detach().cpu(), stock.weight.detach().cpu()
    assert torch.equal(found, late(ids).detach().cpu())
    shares = torch.tensor([0.01, 0.1, 0.5, 0.9, 0.99], device="cpu")
    # The standard error of a normal's 1% quantile is 0.024 deviations here.
    assert_close(found.quantile(shares), expected.quantile(shares), rtol=0, atol=0.17 * expected.std().item())


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16, torch.int4], ids=str)
def test_constants_are_exact(dtype):
    table = ZCHEmbedding(10, 16, dtype=dtype)
    table(ints(1))
    for number, (fill, value) in enumerate(
        [
            (nn.init.zeros_, 0),
            (nn.init.ones_, 1),
            (partial(nn.init.constant_, val=0.5), 0.5),
            (lambda weight: weight.data.__setitem__(slice(None), 2), 2),
        ]
    ):
        fill(table.weight)
        assert table(ints(1, 2 + number)).unique().tolist() == [value]


def test_a_truncated_normal_stays_within_its_ends():
    table = ZCHEmbedding(CAPACITY, WIDTH)
    nn.init.trunc_normal_(table.weight, std=1, a=-0.7, b=0.7)
    assert 0.69 < table(torch.arange(CAPACITY)).abs().max() <= 0.7


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fill_of_two_billion_rows_takes_no_memory(dtype):
    table = ZCHEmbedding(2 * 10**9, 64, dtype=dtype)
    table(torch.arange(200))
    nn.init.xavier_normal_(table.weight)
    assert peak_of(lambda: nn.init.trunc_normal_(table.weight, std=0.02, a=-0.04, b=0.04)) < 5e6
    assert table(torch.arange(400)).std().item() == pytest.approx(0.02 * 0.88, rel=0.03)


def test_a_fill_that_would_flush_to_zero_is_widened_to_the_policys_floor():
    table = ZCHEmbedding(100, 64, dtype=torch.float16)
    with pytest.warns(UserWarning, match="would round to zero"):
        nn.init.uniform_(table.weight, -(2**-25), 2**-25)
    assert table.init_range == pytest.approx((-1e-3, 1e-3))
    assert table(torch.arange(100)).count_nonzero() > 6300


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_start_survives_copies_checkpoints_growth_and_the_meta_device(dtype, tmp_path):
    def build(**options):
        return ZCHEmbedding(10, WIDTH, dtype=dtype, seed=1, **options)

    table, loaded, from_file, meta = build(), build(), build(), build(device="meta")
    for each in (table, meta):
        nn.init.normal_(each.weight)
    table.save(tmp_path / "table")
    loaded.load_state_dict(table.state_dict())
    from_file.load(tmp_path / "table")
    grown = copy.deepcopy(table)
    grown.grow(20)
    others = [loaded, from_file, grown, pickle.loads(pickle.dumps(table)), meta.to_empty(device="cpu")]
    assert table(ints(5)).std() > 0.5
    assert all(torch.equal(other(ints(5)), table(ints(5))) for other in others)
    for each in (table, *others):
        nn.init.ones_(each.weight.data)
        assert each(ints(6)).unique().tolist() == [1]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_pretrained_matrix_is_refused_and_import_rows_takes_it(dtype, is_trained):
    table, matrix = ZCHEmbedding(50, WIDTH, dtype=dtype), torch.randn(50, WIDTH)
    if is_trained:
        train(table, torch.optim.SGD(table.parameters(), lr=1), torch.arange(50).flip(0))
    before = vectors(table)
    for write in [
        lambda: table.weight.copy_(matrix),
        lambda: table.weight.data.copy_(matrix),
        lambda: table.weight.data[:20].copy_(matrix[:20]),
        lambda: table.weight.data.__setitem__(slice(1, 21), matrix[:20]),
        lambda: table.weight.data[:20, :].copy_(matrix[:20]),
        lambda: table.weight.data.narrow(0, 0, 20).copy_(matrix[:20]),
        lambda: setattr(table.weight, "data", matrix),
        lambda: setattr(table, "weight", nn.Parameter(matrix)),
    ]:
        with torch.no_grad(), pytest.raises(ValueError, match="import_rows"):
            write()
    assert vectors(table) == before
    table.import_rows(np.arange(50)[::-1], matrix.double().numpy()[::-1])
    assert_close(table(torch.arange(50)), matrix, rtol=0, atol=0.03)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_another_write_that_would_be_lost_is_refused(dtype):
    table = ZCHEmbedding(50, WIDTH, dtype=dtype)
    weight = table.weight
    weight.data.add_(torch.zeros(50, WIDTH), alpha=-0.1)  # a step by hand, before any id has come
    for write in [
        lambda: weight.data.add_(torch.randn(50, WIDTH)),
        lambda: weight.data.sub_(torch.ones(WIDTH), alpha=0.1),
        weight.data.exponential_,
        weight.data[1:].normal_,
        lambda: weight.data.uniform_(-1, 1).erfinv_(),
        lambda: weight.data.normal_().clamp_(-1, 1),
        lambda: torch.normal(0, 1, (50, WIDTH), out=weight.data),
    ]:
        with pytest.raises(ValueError, match="would be lost"):
            write()
    weight.data[0].zero_()
    with pytest.raises(ValueError, match="import_rows"):
        weight.data[3] = torch.ones(WIDTH)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_fill_returns_the_weight_and_later_ops_act_on_its_values(dtype):
    table = ZCHEmbedding(10, WIDTH, dtype=dtype, padding_idx=0)
    table.weight = weight = nn.init.xavier_normal_(table.weight)
    assert 0.3 < (weight > 0).float().mean() < 0.7
    table.import_rows(ints(5, 6), torch.ones(2, WIDTH))
    weight.data.mul_(0.5)
    weight.data[table.padding_idx].zero_()
    weight.data[table.padding_idx] = 0
    assert table(ints(5, 6)).unique().tolist() == [0.5]
    assert isinstance(nn.Parameter(weight), nn.Parameter)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("capacity", [10, 20])
def test_a_step_by_hand_and_a_backup_go_in_however_small_the_start(dtype, capacity):
    table, ids = ZCHEmbedding(capacity, WIDTH, dtype=dtype), torch.arange(10)
    start, weight = table(ids), table.weight
    backups = [weight.clone().detach(), copy.deepcopy(weight.data)]
    (start * torch.randn(10, WIDTH)).sum().backward()
    for backup in backups:
        weight.data = weight.data - 0.1 * weight.grad.sign()
        assert table(ids).abs().min() > 0.09
        weight.data.copy_(backup)
        assert torch.equal(table(ids), start)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_updates_snapshots_and_other_zch_weights_are_still_copied_in(dtype):
    class Negate(torch.optim.Optimizer):
        def step(self):
            table.weight.data.copy_(-table.weight.data)

    table, other = (ZCHEmbedding(4, WIDTH, dtype=dtype, init_range=(-1, 1)) for _ in range(2))
    first, theirs = table(torch.arange(4)).detach(), other(torch.arange(4)).detach()
    snapshot = table.weight.detach().clone()
    for write, expected in [
        (Negate(table.parameters(), {}).step, -first),
        (lambda: table.weight.data.copy_(table.weight.data * 2), -2 * first),
        (lambda: table.weight.data.copy_(other.weight), theirs),
        (lambda: table.weight.data.copy_(snapshot), first),
    ]:
        write()
        assert_close(table(torch.arange(4)), expected, rtol=0, atol=0.05)


@pytest.mark.interpreted
def test_every_back_end_draws_the_references_normal_values(device):
    bounds, rows = Start(-np.inf, 2.5, 0.5, 1).bounds(torch.float32), torch.arange(20)
    found, expected = torch.empty(20, 37), torch.empty(20, 37, device="cpu")
    ops.init_rows_(found, rows, rows * 3, 5, bounds)
    reference.init_rows_(expected, rows.cpu(), rows.cpu() * 3, 5, bounds)
    assert torch.equal(found.cpu(), expected)


def test_the_normal_quantile_is_accurate_to_the_last_draw():
    shares = torch.cat([torch.logspace(-7.2, -0.3, 500), 1 - torch.logspace(-7, -0.3, 500)])
    expected = torch.tensor([NormalDist().inv_cdf(share) for share in shares.tolist()])
    assert_close(reference.init.normal_quantile(shares), expected, rtol=0, atol=0.002)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_write_through_any_view_or_index_takes_effect_or_raises(dtype):
    table, ids = ZCHEmbedding(50, WIDTH, dtype=dtype), torch.arange(50)
    for write in [
        lambda: nn.init.orthogonal_(table.weight),
        lambda: table.weight.data.__setitem__(ids, torch.randn(50, WIDTH)),
        lambda: table.weight.data.__setitem__([1, 2], torch.randn(2, WIDTH)),
    ]:
        with pytest.raises(ValueError, match="import_rows"):
            write()
    nn.init.normal_(table.weight.data.T, std=2)
    assert 1.8 < table(ids).std() < 2.2


def test_zeroing_the_paddings_gradient_leaves_every_id_its_own():
    table, ids = ZCHEmbedding(10, WIDTH, padding_idx=0, dtype=torch.float32), ints(7, 8)
    (before := table(ids)).sum().backward()
    table.weight.grad[0] = 0
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert_close(table(ids), before - 1)


@pytest.mark.parametrize(
    "zero",
    [
        lambda matrix: matrix[0].zero_(),
        lambda matrix: matrix.data[np.int64(0)].fill_(0),
        lambda matrix: matrix.__setitem__((0, slice(None)), 0),
        lambda matrix: matrix.__setitem__((0, ...), 0),
    ],
)
def test_each_way_to_zero_the_paddings_row_spares_the_id_that_has_it(zero):
    table, ids = ZCHEmbedding(10, WIDTH, padding_idx=0, dtype=torch.float32), ints(7, 8)
    table.import_rows(ids, torch.full((2, WIDTH), 3.0))
    table(ids).sum().backward()
    zero(table.weight.data), zero(table.weight.grad), table.weight.data.select(0, 0).zero_()
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert table(ids).eq(2).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scaling_keeps_what_has_been_written_since_a_fill(dtype):
    table, ids = ZCHEmbedding(10, WIDTH, dtype=dtype), ints(7, 8)
    table.import_rows(ids, torch.ones(2, WIDTH))
    snapshot = table.weight.detach().clone()
    table.weight.data.zero_().add_(snapshot).add_(snapshot).div_(4)
    assert table.eval()(ids).eq(0.5).all()
    nn.init.zeros_(table.weight)
    torch._foreach_add_([table.weight.data], 4)
    table.weight.data.mul_(0.5)
    assert table(ids).eq(2).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_table_that_has_ids_follows_an_initialiser_or_refuses_it(dtype):
    table = ZCHEmbedding(CAPACITY, WIDTH, dtype=dtype)
    table(ints(1, 2, 3))
    for init in (lambda w: w.data.normal_().clamp_(-1, 1), partial(nn.init.trunc_normal_, a=1, b=2)):
        with pytest.raises(ValueError, match="import_rows"):
            init(table.weight)
    nn.init.normal_(table.weight.T)
    table.weight.data.mul_(torch.tensor(0.02))
    assert 0.019 < table(torch.arange(CAPACITY)).std() < 0.021


def test_zero_rows_do_not_pass_a_pretrained_matrix_off_as_the_tables_own():
    table, matrix = ZCHEmbedding(CAPACITY, WIDTH), torch.randn(CAPACITY, WIDTH)
    nn.init.zeros_(table.weight)
    table(ints(7, 3, 5))
    matrix[100:103] = 0
    with pytest.raises(ValueError, match="import_rows"):
        table.weight.data.copy_(matrix)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("clone", [lambda weight: weight.detach().clone(), copy.deepcopy])
def test_a_clone_cannot_be_copied_back_once_a_row_has_gone_to_another_id(dtype, clone):
    table = ZCHEmbedding(4, WIDTH, dtype=dtype, eviction=lowprec.zch.LRU())
    table.import_rows(torch.arange(4), torch.full((4, WIDTH), 100.0))
    with torch.no_grad():
        shadow, new = clone(table.weight), table(ints(10))
        with pytest.raises(RuntimeError, match="AveragedModel"):
            table.weight.copy_(shadow.lerp_(table.weight, 0.5))
        table.weight.copy_(shadow.copy_(table.weight))
        assert torch.equal(table(ints(10)), new)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_two_tables_are_combined_only_while_their_rows_have_the_same_ids(dtype):
    table, twin = (ZCHEmbedding(4, WIDTH, dtype=dtype, eviction=lowprec.zch.LRU()) for _ in "ab")
    table.import_rows(torch.arange(4), torch.ones(4, WIDTH))
    twin.load_state_dict(table.state_dict())
    with torch.no_grad():
        twin.weight.add_(table.weight)
        table(ints(10))
        with pytest.raises(RuntimeError, match="AveragedModel"):
            twin.weight.add_(table.weight)
    assert twin.eval()(torch.arange(4)).eq(2).all()
