"""torch's own optimizers on our tables, against the same program on ``nn.Embedding`` in fp32."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import lowprec
from lowprec.tables.gradients.row_gradient import RowGradient
from tests.tensor.drift import converted

KINDS = [optim.SGD, optim.Adagrad, optim.Adam, optim.AdamW, optim.SparseAdam]
ROWS, WIDTH = 30, 7

pytestmark = pytest.mark.usefixtures("device")


def twins(sparse=False):
    """Return a stock table, and an fp32 ZCH one with the same vector in each row."""
    stock = nn.Embedding(ROWS, WIDTH, sparse=sparse)
    ours = lowprec.ZCHEmbedding(ROWS, WIDTH, dtype=torch.float32, sparse=sparse)
    ours.import_rows(torch.arange(ROWS), stock.weight.detach())
    return stock, ours


def loss_of(table, step):
    return (table((torch.tensor([0, 0, 1, 5]) + 3 * step) % ROWS) - 1).square().sum()


def vectors(table):
    return table(torch.arange(ROWS)).detach()


def database_options(kind):
    """Return each set of options that PyTorch's optimizer database has for ``kind``."""
    with mock.patch("torch.backends.disable_global_flags"):  # the import would freeze them for all tests
        database = pytest.importorskip("torch.testing._internal.common_optimizers")
    (info,) = [info for info in database.optim_db if info.optim_cls is kind]
    ways = [{}, *({way: True} for way in info.supported_impls if way in ("foreach", "fused"))]
    found = [{**each.kwargs, **way} for each in info.optim_inputs_func(device="cpu") for way in ways]
    return [each for each in found if not (each.get("foreach") and torch.is_tensor(each.get("lr")))]


@pytest.mark.no_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_every_option_in_the_optimizer_database_gives_fp32s_weights_and_state(kind):
    all_options = database_options(kind)
    assert len(all_options) > 2
    for options in all_options:
        runs = [
            (table, kind(table.parameters(), **copy.deepcopy(options))) for table in twins(kind is KINDS[-1])
        ]
        for step in range(6):
            for table, optimizer in runs:
                optimizer.zero_grad()
                loss_of(table, step).backward()
                optimizer.step()
        (stock, theirs), (table, ours) = runs
        assert kind is optim.SparseAdam or not table.weight.grad.is_built, options
        assert_close(vectors(table), vectors(stock), msg=lambda text, options=options: f"{options}: {text}")
        assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_closures_hooks_clipping_and_schedulers_act_as_in_fp32(kind):
    def run(table):
        optimizer, seen = kind(table.parameters(), lr=0.1, weight_decay=0.1), []
        scheduler = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        optimizer.register_step_pre_hook(lambda *_: seen.append(table.weight.detach().clone()))
        optimizer.register_step_post_hook(lambda *_: seen.append(table.weight.grad.to_dense().clone()))
        for step in range(5):

            def closure(step=step):
                optimizer.zero_grad()
                (loss := loss_of(table, step)).backward()
                seen.append(nn.utils.clip_grad_norm_(table.parameters(), 1.0))
                return loss.detach()

            seen.append(optimizer.step(closure))
            scheduler.step()
        return seen, vectors(table)

    assert_close(*map(run, twins()))


@pytest.mark.no_gpu
@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_unscales_and_skips_a_step_that_overflows(fused):
    def run(table):
        optimizer, scaler = (
            optim.Adam(table.parameters(), 0.1, eps=1, fused=fused),
            torch.amp.GradScaler("cpu"),
        )
        for step, factor in enumerate([1, torch.inf, 1]):
            optimizer.zero_grad()
            scaler.scale(loss_of(table, step) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return vectors(table), optimizer.state[table.weight]["step"]

    assert_close(*map(run, twins()))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_a_converted_table_follows_fp32_and_each_loads_the_others_state(kind):
    stock = nn.Embedding(ROWS, WIDTH)
    stock.weight.data = stock.weight.data.half().float()
    table = converted(copy.deepcopy(stock), torch.float16)
    optimizers = [kind(each.parameters(), lr=0.05) for each in (stock, table)]
    for step in range(6):
        for each, optimizer in zip((stock, table), optimizers, strict=True):
            optimizer.zero_grad()
            loss_of(each, step).backward()
            optimizer.step()
        assert isinstance(table.weight.grad, RowGradient) and not table.weight.grad.is_built
        saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in optimizers]
        for optimizer, state in zip(optimizers, reversed(saved), strict=True):
            optimizer.load_state_dict(state)
    assert_close(vectors(table), vectors(stock), rtol=0, atol=6 * 2**-9)


def test_a_term_over_the_whole_weight_adds_to_the_rows_gradient():
    stock = nn.EmbeddingBag(ROWS, WIDTH, mode="mean", padding_idx=2)
    stock.weight.data = stock.weight.data.bfloat16().float()
    table = converted(copy.deepcopy(stock))
    for _ in range(3):  # later passes know that a dense term comes
        for each in (stock, table):
            each.zero_grad()
            (each(torch.tensor([[1, 2, 1], [4, 1, 9]])).square().sum() + (each.weight**2).sum()).backward()
        assert_close(table.weight.grad.to_dense(), stock.weight.grad)


@pytest.mark.no_gpu
def test_native_code_can_read_and_write_a_gradient():
    table = converted(nn.Embedding(ROWS, WIDTH))
    table(torch.tensor([3, 3])).sum().backward()
    table.share_memory()
    memory = torch.from_dlpack(table.weight.grad)
    assert memory.data_ptr() == table.weight.grad.data_ptr()
    assert memory[3].tolist() == [2] * WIDTH
    table.weight.grad.numpy()[:] = 1
    assert table.weight.grad.sum() == ROWS * WIDTH
