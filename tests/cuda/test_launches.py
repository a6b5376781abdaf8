"""What a step asks of a device: a few calls for any number of tables, no wait, and no pass over them."""

from unittest import mock

import pytest
import torch
from torch import nn

import lowprec
from lowprec import optim, zch
from lowprec.kernels import groups, memory
from tests.cuda import stand_in
from tests.cuda.models import DEVICE, assert_same, assorted, configs, converted, features, hashed, held, train
from tests.tensor.drift import op_by_op

pytestmark = [pytest.mark.launches, pytest.mark.stand_in, pytest.mark.triton]

IDS = 1024  # of each feature. Fewer take fewer calls.
FORMATS = torch.bfloat16, torch.int8, torch.float16
EVICTIONS = [zch.LRU(), zch.LFU(), zch.Adaptive(), zch.TTL(1)]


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
    with stand_in.idle():
        output = forward()
        gradient = torch.ones_like(output)
        output.backward(gradient)
        optimizer.step()
        optimizer.zero_grad()
        with stand_in.counted() as log:
            forward().backward(gradient)
            optimizer.step()
    assert not log.waits
    return log


def collection_step(model, given):
    optimizer = optim.RowwiseAdagrad(model.parameters(), sparse_step=True, capturable=True)
    given = given.to(DEVICE)
    return counted_step(lambda: model(given).values(), optimizer)


@pytest.mark.parametrize("mode", [None, "sum", "mean"])
def test_a_step_of_a_converted_table_makes_at_most_16_calls(mode):
    table = (
        nn.Embedding(9, 8, padding_idx=2) if mode is None else nn.EmbeddingBag(9, 8, mode=mode, padding_idx=2)
    )
    table.weight = nn.Parameter(lowprec.SRTensor(table.weight.detach().bfloat16().to(DEVICE)))
    arguments = [torch.arange(IDS, device=DEVICE) % 9, torch.tensor([0, 30]).to(DEVICE)][: 2 if mode else 1]
    log = counted_step(lambda: table(*arguments), optim.AdamW(table.parameters(), sparse_step=True))
    assert len(log.calls) <= 16, log.calls


def test_a_step_of_a_converted_collection_makes_at_most_16_calls_for_1_table_or_100_assorted_ones():
    def calls(count):
        with stand_in.idle():
            model = converted(assorted(count), FORMATS, is_weighted=True, device=DEVICE)
        return collection_step(model, features(2 * count, IDS, is_weighted=True)).calls

    one, many = calls(1), calls(100)
    assert one == many and len(one) <= 16, (one, many)


@pytest.mark.parametrize("eviction", EVICTIONS)
def test_a_step_of_a_zch_collection_makes_at_most_40_calls_for_1_table_or_100_assorted_ones(eviction):
    def calls(count):
        with stand_in.idle():
            model = hashed(assorted(count), DEVICE, eviction, is_weighted=True)
        return collection_step(model, features(2 * count, IDS, is_weighted=True)).calls

    one, many = calls(1), calls(100)
    assert one == many and len(one) <= 40, (one, many)


@pytest.mark.parametrize("eviction", [None, *EVICTIONS])
def test_no_grid_allocation_or_op_of_a_step_grows_with_the_capacity(eviction):
    def sizes(capacity):
        with stand_in.idle():
            table = lowprec.ZCHEmbedding(
                capacity, 1, eviction=eviction, admission=zch.MinCount(2), on_miss="fallback", device=DEVICE
            )
        ids, optimizer = torch.arange(40, device=DEVICE), optim.Adam(table.parameters(), sparse_step=True)
        return counted_step(lambda: table(ids) + table(ids), optimizer).sizes

    small, large = sizes(2**20), sizes(2**20 + 2**18)  # from here on, a rare pass has all of its programs
    assert small == large and max(size for _, *own in small for size in own) <= 4096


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
            op_by_op(torch.optim.SGD)(own, 0.001, fused=True).step()
        results.append([(each.detach() + 0).cpu() for each in own])
    assert log.calls.count("_fused_sgd_") == 2 + 1, log.calls
    torch.testing.assert_close(*results, atol=2**-8, rtol=0)


@pytest.mark.parametrize("most_forms", [16, 2])
def test_tables_that_share_launches_get_the_bits_that_each_gets_alone(most_forms):
    results = []
    for route in (
        mock.patch("lowprec.kernels.cuda.records._MOST_FORMS", most_forms),
        mock.patch.object(groups, "_triton_for", lambda *_: None),
    ):
        torch.manual_seed(0)
        model = (
            converted(configs([8, 3, 300, 12], 2), FORMATS)
            if most_forms == 16
            else hashed(assorted(3), DEVICE, None)
        )
        optimizer = optim.Adam(model.to(DEVICE).parameters(), 0.1, sparse_step=True)
        with route:
            train(model, optimizer, [features(6, 70 if most_forms == 16 else 2, most=2).to(DEVICE)])
        results.append(held(model, optimizer))
    assert_same(*results)


def test_a_converted_table_with_two_features_takes_the_cpus_step():
    results = []
    for device in (DEVICE, "cpu"):
        torch.manual_seed(0)
        model = converted(assorted(2)).to(device)
        optimizer = optim.SGD(model.parameters(), 0.125, sparse_step=True)
        (output := model(features(4, 5).to(device)).values()).backward(
            torch.arange(120.0).view(3, 40).to(device)
        )
        optimizer.step()
        results.append((output.cpu(), held(model, optimizer)))
    assert_same(*results)


@pytest.mark.parametrize("is_pooled", [True, False])
def test_features_in_any_order_become_the_batch_that_they_do_on_the_cpu(is_pooled):
    from torchrec import KeyedJaggedTensor

    from lowprec.torchrec.collections.features import Schema

    tables = assorted(2)
    schema = Schema(tables, dict.fromkeys(["t0", "t1"]), is_pooled=is_pooled, is_weighted=is_pooled)
    lengths = torch.tensor([2, 0, 0, 0, 1030, 1, 1, 1, 0, 3])
    ids, keys = torch.randperm(int(lengths.sum())), ["f1", "f3", "f0", "unused", "f2"]
    given = KeyedJaggedTensor(keys, ids, torch.rand(len(ids)), lengths).sync()
    on_device, on_cpu = (schema.read(given.to(own), torch.device(own)).batch for own in (DEVICE, "cpu"))
    torch.testing.assert_close(on_device, on_cpu, rtol=0, atol=0, check_device=False)
    for wrong in ([3, -1, 0, 0, 1030, 1, 1, 1, 0, 3], [2, 0, 0, 1, 1029, 1, 1, 1, 0, 3]):
        given.lengths().copy_(torch.tensor(wrong))
        with pytest.raises(RuntimeError, match="add up to length_per_key"):
            schema.read(given.to(DEVICE), torch.device(DEVICE))
