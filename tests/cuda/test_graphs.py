"""Each replay of a captured step is a new step, and what a replay would get wrong cannot be captured."""

import copy
import time
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn

from lowprec import ZCHEmbedding, optim, zch
from lowprec.kernels.scoring import elapsed
from lowprec.tables.policies import adaptive
from lowprec.tables.zch_table import table_of
from tests.cuda import stand_in
from tests.cuda.models import DEVICE, OPTIMIZERS, assert_same, configs, converted, features, held

pytestmark = [pytest.mark.launches, pytest.mark.stand_in, pytest.mark.triton]

POLICIES = {
    "t0": (None, zch.Probability(0.5), []),
    "t1": (zch.LRU(), zch.MinCount(2, counters=200), [0.0]),
    "t2": (zch.LFU(half_life=3), None, [3 * 256 - 4.0]),  # its scores are scaled back in a replay,
    "t3": (
        zch.Adaptive(),
        None,
        [adaptive.ERA - 4 * elapsed(5 / 7) + 256],
    ),  # and these are set back
    "t4": (zch.TTL(1), None, [0.0]),
}


def short_lists():
    return mock.patch.multiple("lowprec.tables.index.triton_batch", _LEAST_LISTED=1, _LISTED_PER_ID=2)


def ids(*values):
    return torch.tensor(values).to(DEVICE)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_replays_of_a_converted_collections_step_equal_eager_steps(name):
    def start(device, capturable):
        torch.manual_seed(0)
        model = converted(configs([8, 4])).to(device)
        model.scale = nn.Parameter(torch.full((12,), 2.0, device=device))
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


@pytest.mark.filterwarnings("ignore:this ZCH")
def test_replays_of_a_zch_collections_step_equal_the_cpus_eager_steps_under_every_policy():
    from torchrec import DataType

    from lowprec.torchrec import ZCHEmbeddingBagCollection

    def run(device):
        tables = configs([8] * len(POLICIES), 7, data_type=DataType.BF16, averages=False)
        eviction, admission = ({name: own[kind] for name, own in POLICIES.items()} for kind in (0, 1))
        model = ZCHEmbeddingBagCollection(
            tables, device=device, eviction=eviction, admission=admission, seed=1
        )
        for name, table in model.embedding_bags.items():
            table_of(table).index.times = POLICIES[name][2]
        # These numbers keep the arithmetic exact, so that only the noise rounds.
        optimizer = OPTIMIZERS["sgd"](
            model.parameters(), 0.125, sparse_step=True, capturable=device == DEVICE
        )
        batches = [features(len(POLICIES), 5, seed, most=11) for seed in range(7)]
        static, outputs = copy.deepcopy(batches[0]).to(device), []

        def step():
            optimizer.zero_grad()
            (output := model(static).values()).sum().backward()
            optimizer.step()
            return output.detach()

        for number, given in enumerate(batches):
            static.values().copy_(given.values()), static.lengths().copy_(given.lengths())
            if device == "cpu" or number in (0, 6):
                output = step()
            elif number == 1:
                with stand_in.captured() as graph:
                    output = step()
            else:
                graph.replay()
            outputs.append(output.to("cpu", copy=True))
        counts = [table.stats() for table in model.embedding_bags.values()]
        assert all(own["evictions"] for own in counts[1:]) and all(own["misses"] for own in counts[:2]), (
            counts
        )
        return outputs, held(model, optimizer)

    assert_same(run(DEVICE), run("cpu"))


@pytest.mark.parametrize("eviction", [zch.LRU(), zch.TTL({"a": 1, "b": 3})])
def test_replays_of_a_lone_tables_step_allow_for_what_is_done_between_them(eviction):
    def run(is_captured):
        table = ZCHEmbedding(12, 8, eviction=eviction, on_miss="fallback", seed=1, device=DEVICE)
        optimizer = optim.Adam(table.parameters(), 0.1, sparse_step=True, capturable=is_captured)
        static, source = ids(0, 1), ZCHEmbedding(12, 8, seed=2)

        def step():  # the first lookup's rows are pinned in the second, and the last gradient is still there
            loss = (table(static[:1], feature="a") * table(static[1:] + 1, feature="b")).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        step()
        with stand_in.captured() if is_captured else nullcontext() as graph:
            step()
        source(torch.arange(20, 31))
        for number, between in enumerate(
            [
                lambda: table.apply_delta(zch.DeltaLog(source).next()),  # it frees rows and brings new ids
                lambda: table(ids(*range(40, 48)), feature="a").detach(),  # it takes a longer shortlist
                lambda: None,
            ]
        ):
            between()
            static.copy_(ids(50 + number, 20 + number))
            graph.replay() if is_captured else step()
            yield held(table, optimizer)

    with short_lists():
        assert_same(list(run(True)), list(run(False)))


def trained(make=lambda table: optim.SGD(table.parameters(), sparse_step=True, capturable=True), **options):
    table = ZCHEmbedding(64, 8, **{"eviction": zch.LRU(), **options}, device=DEVICE)
    optimizer = make(table)
    table(ids(1, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return table


def test_a_step_that_a_replay_would_get_wrong_refuses_to_be_captured():
    table = ZCHEmbedding(4, 8, device=DEVICE)
    table(ids(0, 1)).sum().backward()
    plain, new = optim.SGD(table.parameters()), optim.Adam(table.parameters(), capturable=True)
    for call, message in ((plain.step, "capturable=True"), (new.step, "first step")):
        with pytest.raises(RuntimeError, match=message), stand_in.captured():
            call()


def test_a_lookup_that_a_replay_would_get_wrong_refuses_to_be_captured_and_changes_nothing():
    with short_lists():
        pinned, unstepped = trained(), ZCHEmbedding(4, 8, device=DEVICE)
        output, _ = pinned(ids(3)), unstepped(ids(1, 2))
        for table, count, message in (
            (trained(on_miss="error"), 2, "on_miss='error'"),
            (trained(eviction=zch.TTL(9, time.monotonic)), 2, "TTL has a clock"),
            (pinned, 2, "awaits its backward pass"),
            (unstepped, 2, "yet to take a step"),
            (trained(), 9, "first training lookup of this size"),
        ):
            given, before = ids(*range(5, 5 + count)), copy.deepcopy(table.state_dict())
            with pytest.raises(RuntimeError, match=message), stand_in.captured():
                table(given)
            assert_same(table.state_dict(), before)
    del output
    with pytest.raises(RuntimeError, match="first use"), stand_in.captured():
        ZCHEmbedding(4, 8, device=DEVICE).eval()(given)


def test_the_step_that_would_ask_whether_the_table_is_full_can_be_captured():
    table = trained()
    optimizer = torch.optim.SGD(table.parameters())
    optimizer.zero_grad()
    with stand_in.captured() as graph:
        for _ in range(256):
            optimizer.step()
    assert not graph


@pytest.mark.parametrize("change", ["load", "grow"])
def test_a_replay_trips_an_assertion_once_the_tables_index_is_gone(change):
    table, given = trained().eval(), ids(1, 2)
    with stand_in.captured() as graph:
        table(given)
    graph.replay()
    table.grow(65) if change == "grow" else table.load_state_dict(copy.deepcopy(table.state_dict()))
    with pytest.raises(RuntimeError, match="since this graph was captured"):
        graph.replay()
