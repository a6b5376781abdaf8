"""What a step asks of a device: a few calls for any number of tables, no wait, and all of it replayable."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

import lowprec
from lowprec import optim, zch
from lowprec.kernels import groups, memory
from tests.cuda import stand_in
from tests.cuda.models import DEVICE, OPTIMIZERS, assert_same, converted, features, hashed, held, train

pytestmark = [pytest.mark.launches, pytest.mark.stand_in, pytest.mark.triton]


def test_the_stand_in_notices_waits_and_mixed_devices():
    x = torch.ones(2, device=DEVICE)
    for read in (
        lambda: x[0].item(),
        x.tolist,
        x.nonzero,
        lambda: x[x > 0],
        lambda: torch.ones(1).to(DEVICE),
    ):
        with stand_in.counted() as log:
            read()
        assert log.waits, read
        with pytest.raises(RuntimeError, match="capture"), stand_in.captured():
            read()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


def counted_step(forward, optimizer):
    """Return the log of a step, without the first one's setting up or any loss."""
    output = forward()
    gradient = torch.ones_like(output)
    output.backward(gradient)
    optimizer.step()
    optimizer.zero_grad()
    with stand_in.counted() as log:
        forward().backward(gradient)
        optimizer.step()
    return log


@pytest.mark.parametrize("mode", [None, "sum", "mean"])
def test_a_step_of_a_converted_table_makes_at_most_16_calls(mode):
    table = (
        nn.Embedding(9, 8, padding_idx=2) if mode is None else nn.EmbeddingBag(9, 8, mode=mode, padding_idx=2)
    )
    table.weight = nn.Parameter(lowprec.SRTensor(table.weight.detach().bfloat16().to(DEVICE)))
    arguments = [torch.arange(40, device=DEVICE) % 9, torch.tensor([0, 30]).to(DEVICE)][: 2 if mode else 1]
    log = counted_step(lambda: table(*arguments), optim.AdamW(table.parameters(), sparse_step=True))
    assert len(log.calls) <= 15 and not log.waits, vars(log)  # 1,024 ids or more add one


def test_a_step_of_a_converted_collection_makes_at_most_16_calls_for_any_number_of_tables():
    logs = []
    for count in (1, 6):
        model, given = converted([8] * count).to(DEVICE), features(count, 40).to(DEVICE)
        optimizer = optim.RowwiseAdagrad(model.parameters(), sparse_step=True, capturable=True)
        logs.append(vars(counted_step(lambda: model(given).values(), optimizer)))  # noqa: B023
    assert logs[0] == logs[1] and len(logs[0]["calls"]) <= 15 and not logs[0]["waits"], logs


@pytest.mark.parametrize("eviction", [zch.Adaptive(), zch.TTL(1)])
def test_a_step_of_a_zch_collection_makes_at_most_40_calls_for_any_number_of_tables(eviction):
    logs = []
    for count in (1, 3):
        model, given = hashed(count, DEVICE, eviction), features(count, 40, most=99).to(DEVICE)
        optimizer = optim.RowwiseAdagrad(model.parameters(), sparse_step=True)
        logs.append(vars(counted_step(lambda: model(given).values(), optimizer)))  # noqa: B023
    assert logs[0] == logs[1] and len(logs[0]["calls"]) <= 39 and not logs[0]["waits"], logs


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_replays_of_a_captured_step_equal_eager_steps(name):
    def start(device, capturable):
        torch.manual_seed(0)
        model = converted([8, 8]).to(device)
        model.scale = nn.Parameter(torch.full((16,), 2.0, device=device))
        lr = torch.tensor(0.125).to(device)
        return model, OPTIMIZERS[name](model.parameters(), lr, sparse_step=True, capturable=capturable), lr

    def step(model, optimizer, given):
        optimizer.zero_grad()
        (model(given).values() * model.scale).square().sum().backward()
        optimizer.step()

    batches = [features(2, 6, seed) for seed in range(4)]
    eager, eager_optimizer, eager_lr = start(DEVICE, False)
    for number, given in enumerate(batches):
        eager_lr.fill_(0.125 if number < 3 else 0.25)
        step(eager, eager_optimizer, given.to(DEVICE))

    model, optimizer, lr = start(DEVICE, True)
    step(model, optimizer, batches[0].to(DEVICE))
    static = batches[1].to(DEVICE)
    with stand_in.captured() as graph:
        step(model, optimizer, static)
    for given, rate in zip(batches[2:], (0.125, 0.25), strict=True):
        static.values().copy_(given.values()), static.lengths().copy_(given.lengths()), lr.fill_(rate)
        graph.replay()
    assert_same(held(model, optimizer), held(eager, eager_optimizer))


def test_what_a_replay_would_get_wrong_refuses_to_be_captured():
    table, ids = lowprec.ZCHEmbedding(4, 8, device=DEVICE), torch.arange(2, device=DEVICE)
    table(ids).sum().backward()
    plain, new = optim.SGD(table.parameters()), optim.Adam(table.parameters(), capturable=True)
    for call, message in (
        (plain.step, "capturable=True"),
        (new.step, "first step"),
        (lambda: table(ids), "ZCH"),
    ):
        with pytest.raises(RuntimeError, match=message), stand_in.captured():
            call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8])
def test_a_stock_optimizer_keeps_foreach_for_the_dense_layers(dtype):
    from torchao.quantization import quantize_

    model = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 2), nn.Linear(2, 2)).to(DEVICE)
    quantize_(model, lowprec.stochastic_rounding_config(dtype), lambda module, _: module is model[0])
    model(torch.arange(2, device=DEVICE)).sum().backward()
    with stand_in.counted() as log:
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert log.calls.count("_foreach_add_") == 1, log.calls


def test_a_fused_stock_step_widens_a_table_in_a_few_large_pieces():
    assert len(list(memory.chunks((4_000_000, 64), 0, memory.chunk_size(torch.empty(0, device=DEVICE))))) == 4
    weights = [
        lowprec.SRTensor(torch.ones(2**10, 8, dtype=torch.bfloat16), seed=0),
        torch.ones(2),
        torch.ones(3),
    ]
    results = []
    for device in ("cpu", DEVICE):
        own = [nn.Parameter(each.to(device, copy=True)) for each in weights]
        for each in own:
            each.grad = torch.ones(each.shape, device=device)
        sizes = mock.patch.object(memory, "DEVICE_CHUNK_ELEMENTS", 2**12)
        with sizes, mock.patch("lowprec.tensor.fallback.CHUNK_ELEMENTS", 64), stand_in.counted() as log:
            torch.optim.SGD(own, 0.001, fused=True).step()
        results.append([(each.detach() + 0).cpu() for each in own])
    assert log.calls.count("_fused_sgd_") == 2 + 1, log.calls
    torch.testing.assert_close(*results, atol=2**-8, rtol=0)


def test_tables_that_share_launches_get_the_bits_that_each_gets_alone():
    results = []
    for route in (nullcontext(), mock.patch.object(groups, "_triton_for", lambda *_: None)):
        torch.manual_seed(0)
        model = converted([8, 4, 8, 12], [torch.bfloat16, torch.float16, torch.bfloat16, torch.int8])
        optimizer = optim.Adam(model.to(DEVICE).parameters(), 0.1, sparse_step=True)
        with route:
            train(model, optimizer, [features(4, 7).to(DEVICE)])
        results.append(held(model, optimizer))
    assert_same(*results)
