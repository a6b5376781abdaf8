"""The kernels that serve many id indexes at once take the decisions of plain torch, one index at a time."""

import math
import random

import pytest
import torch

from lowprec import zch
from lowprec.kernels.scoring import powers
from lowprec.tables.index.device import DeviceIndex
from lowprec.tables.index.interface import IndexContents, IndexRequest, Policies
from lowprec.tables.index.torch_batch import DeviceBatch
from lowprec.tables.policies import eviction

pytestmark = pytest.mark.triton_only


def with_kernels(*arguments):
    from lowprec.tables.index.triton_batch import GpuBatch

    return GpuBatch(*arguments)


def look_up(kind, indexes, ids, pins, withheld=0, must_fit=False, skip=None):
    """Return all that a training lookup reports, and all that the indexes then hold."""
    starts = [0, *torch.tensor(list(map(len, ids))).cumsum(0).tolist()]
    batch, requests = (
        kind(indexes, torch.tensor([i for own in ids for i in own], dtype=torch.int64), starts),
        [],
    )
    for number, index in enumerate(indexes):
        policy, turnovers = index.policies.eviction, len(ids[number]) / index.capacity
        tick = policy and eviction.tick(policy, index.times, None, 1, turnovers, eviction.read_clock(policy))
        if policy and kind is with_kernels:
            advance = eviction.advance(policy, None, turnovers, eviction.read_clock(policy))
            tick = eviction.Tick([], math.nan, advance=advance)
        pinned = torch.tensor(pins, device=index.device) if pins and policy else None
        requests += [IndexRequest(number, tick, pinned, must_fit, withheld)] * (number != skip)
    changes = batch.assign(requests)
    batch.evict()
    batch.insert()
    held = [(*index.contents(), index.size, index.has_turned_away) for index in indexes]
    for index in indexes:
        bits = torch.tensor(index.times, dtype=torch.float64).view(torch.int64).tolist()
        assert torch.cat(index.tallies()).tolist() == [
            index.size,
            *index.counters,
            index.sketch_in_use,
            *bits,
        ]
    changes = [(*change[:3], change.freed is None or freed(change)) for change in changes]
    return batch.rows, changes, str(batch.refusal), held


def freed(change):
    rows = torch.cat([change.freed, *([change.spill.listed()] if change.spill else [])])
    return rows[rows >= 0].sort().values


def assert_same(first, second):
    assert first[2] == second[2]
    torch.testing.assert_close((*first[:2], first[3]), (*second[:2], second[3]), rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _short_lists(device, monkeypatch):
    monkeypatch.setattr("lowprec.tables.index.triton_batch._LEAST_LISTED", 1)
    monkeypatch.setattr("lowprec.tables.index.triton_batch._LISTED_PER_ID", 2)


@pytest.mark.parametrize(
    "policies",
    [
        [(zch.LRU(), None), (zch.LFU(half_life=1), zch.MinCount(2, counters=61))],
        [(None, zch.Probability(0.6)), (zch.Adaptive(), None), (zch.TTL(3), None)],
    ],
)
def test_shortlists_that_run_out_are_refilled_and_change_no_decision(device, policies, few):
    chance = random.Random(0)
    pair = [[DeviceIndex(40, Policies(3, *own), device) for own in policies] for _ in range(2)]
    for index in (*pair[0], *pair[1]):
        index.times = [251.0] * len(index.times)  # LFU's scores are about to be scaled back
        tick = index.policies.eviction and eviction.tick(index.policies.eviction, index.times, None, 0)
        index.exchange(torch.arange(0), torch.arange(36), torch.full((36,), -1), tick)
    for step in range(few(200, 7)):
        ids = [[chance.randrange(-50, 60) for _ in range(5)] for _ in policies]
        ids = [own + own[: 1 + own[0] % 3] for own in ids] if step != 5 else [[], *ids[1:]]
        options = {"withheld": 2 * (step < 1), "must_fit": step % 7 == 6, "skip": {3: 0}.get(step)}
        pins = [-1, *chance.sample(range(19), 2)] * (step % 2 == 0)
        assert_same(
            *(
                look_up(k, own, ids, pins, **options)
                for k, own in zip((with_kernels, DeviceBatch), pair, strict=True)
            )
        )
    assert all(index.counters[-1] for index in pair[0] if index.policies.eviction)


def test_a_pass_that_many_programs_share_orders_rows_by_score_and_then_number(device):
    chance, capacity = random.Random(1), 4200
    some = [-1e300, -2.5, -0.0, 0.0, 5e-324, 1.0, 7.0]
    scores = [chance.choice(some) if chance.random() < 0.02 else 8 + chance.random() for _ in range(capacity)]
    occupied = torch.arange(capacity, device="cpu") % 1000 != 7
    index = DeviceIndex(capacity, Policies(0, zch.LRU(), None), device)
    saved = torch.tensor(scores, dtype=torch.float64, device="cpu")
    index.load(
        IndexContents(torch.arange(capacity, device="cpu"), occupied, saved, [9.0], None, 0, [0] * 5, (0, 0))
    )
    order = sorted(range(capacity), key=lambda row: (-float("inf") if row % 1000 == 7 else scores[row], row))
    used, pinned = order[6], order[9]
    rows = look_up(with_kernels, [index], [[used, *range(-30, 0)]], [pinned])[0]
    assert rows.tolist() == [used, *[row for row in order if row not in (used, pinned)][:30]]


@pytest.mark.parametrize("taken", [30, 60])
def test_rows_expire_as_in_plain_torch_however_few_of_them_the_shortlist_holds(device, taken, few):
    chance, now, spilled = random.Random(taken), 0.0, 0
    policy = zch.TTL(8, lambda: now)
    pair = [DeviceIndex(60, Policies(3, policy, None), device) for _ in range(2)]
    scores = torch.tensor([float(chance.choice([1, 2, 3, 5, 5, 5, 5, 7])) for _ in range(taken)])
    for index in pair:
        rows = index.exchange(torch.arange(0), torch.arange(taken), torch.full((taken,), -1), None)
        index.scores[rows] = scores.double()
    for step in range(few(300, 9)):
        now += chance.choice([0, 0.1, 0.1, 0.3] * 9 + [9]) if step > 8 else 1.25
        ids, pins = [[chance.randrange(99) for _ in range(3)]], [chance.randrange(taken)]
        results = [
            look_up(k, [own], ids, pins) for k, own in zip((with_kernels, DeviceBatch), pair, strict=True)
        ]
        assert_same(*results)
        spilled += len(results[0][1][0][3]) > len(pair[0].shortlist.rows) // 2
    assert spilled and len(pair[0].shortlist.rows) < 30


def test_lfus_growing_weight_is_the_cpus_or_seldom_its_neighbour(device):
    from lowprec.kernels.cuda.launch import launch
    from tests.cuda.probes import powers_of_two

    exponents = [step / 10_000 for step in range(0, 2_560_000, 625)] + [step / 21 for step in range(4096)]
    x, constants = (torch.tensor(own, dtype=torch.float64) for own in (exponents, powers()))
    launch(powers_of_two, 1, x, constants, SIZE=len(x))
    gaps = (x.view(torch.int64) - x.new_tensor([2.0**own for own in exponents]).view(torch.int64)).abs()
    assert gaps.max() <= 1 and gaps.sum() < len(x) / 200


@pytest.mark.parametrize("policy", [zch.LRU(), zch.TTL(0.5)])
def test_a_lookup_reads_no_score_beyond_the_shortlist(device, policy):
    index = DeviceIndex(64, Policies(0, policy, None), device)
    rows = index.exchange(torch.arange(0), torch.arange(64), torch.full((64,), -1), None)
    index.scores[rows] = torch.where(rows < 3, rows / 4, 9).double()
    assert look_up(with_kernels, [index], [[100, 100]], [])[0].tolist() == [0, 0]
    index.scores[63] = -1.0  # which a pass over the table would find
    assert look_up(with_kernels, [index], [[101, 102]], [])[0].tolist() == [1, 2]
    assert index.occupied()[63]
