"""The id map's kernels, against Python's own dicts, sorts and sums."""

import math
import random

import pytest
import torch

from lowprec import ZCHEmbedding, zch
from lowprec.kernels import devices
from lowprec.kernels.idmaps import hashed, idmap_for
from lowprec.kernels.reference import idmap as reference
from lowprec.kernels.reference.idmap import LEAVING, TAKEN, Candidates, Index
from lowprec.kernels.streams import signed

pytestmark = pytest.mark.triton_only

EDGES = [-(2**63), -1, 0, 1, 2**31, 2**32, 2**63 - 1]


@pytest.fixture(params=["triton", "reference"])
def kernels(request, device):
    if request.param == "reference":
        return reference
    if devices.backend_of(device) != "triton":
        pytest.skip("needs Triton")
    return idmap_for(device)


def empty_index(capacity, buckets):
    heads, links = (torch.full((size,), -1, dtype=torch.int32) for size in (buckets, capacity))
    flags = torch.zeros(capacity + 1, dtype=torch.uint8)
    return Index(heads, links, torch.zeros(capacity, dtype=torch.int64), flags)


def launch_every_kernel():
    kernels, index = idmap_for(torch.get_default_device()), empty_index(4, 8)
    rows = torch.arange(2)
    kernels.insert_(index, kernels.hash_ids(rows, 5), rows)
    table = ZCHEmbedding(4, 8, eviction=zch.TTL(2), admission=zch.MinCount(1, counters=4))
    table(rows) + table(rows)  # the first one's rows are pinned in the second
    ZCHEmbedding(4, 8, eviction=zch.LFU())(rows)
    for dtype in (torch.float32, torch.bfloat16):
        kernels.fill_rows_(torch.ones(3, 2, dtype=dtype), rows, 0)


@pytest.mark.parametrize("key", [0, 2**31, -7, signed(0xDEADBEEF12345678)])
def test_a_hash_has_the_bits_of_the_cpus(kernels, key):
    ids = torch.tensor([*EDGES, *range(200)])
    with devices._route_cpu_to("cpu"):
        expected = hashed(ids.cpu(), key)
    assert (kernels.hash_ids(ids, key) & (2**63 - 1)).tolist() == expected.tolist()


def test_long_chains_lose_only_the_ids_that_leave(kernels):
    chance, index, row_of = random.Random(0), empty_index(2500, 40), {}
    universe = [*EDGES, *(chance.randrange(-(2**63), 2**63) for _ in range(240))]
    for share in (0.5, 1, 0.1):
        new = [i for i in universe if i not in row_of]
        rows = chance.sample(sorted(set(range(2500)) - set(row_of.values())), len(new))
        rows[::7] = [-1] * len(rows[::7])
        kernels.insert_(index, torch.tensor(new), torch.tensor(rows))
        row_of |= {i: row for i, row in zip(new, rows, strict=True) if row >= 0}
        gone = [row_of.pop(i) for i in chance.sample(sorted(row_of), int(share * len(row_of)))]
        index.flags[gone] = LEAVING
        reference.release_(index, torch.tensor(len(gone)))
        assert kernels.find(index, torch.tensor(universe)).tolist() == [row_of.get(i, -1) for i in universe]
        assert index.flags.nonzero().view(-1).tolist() == sorted(row_of.values())


@pytest.mark.parametrize(
    ("wanted", "limit"),
    [(0, math.inf), (20, math.inf), (20, None), (90, None), (1100, math.inf), (3000, 0.0)],
)
def test_rows_go_free_first_and_then_by_score_and_row(wanted, limit):
    chance, capacity = random.Random(1), 3100
    some = [-1e300, -2.5, -0.0, 0.0, 5e-324, 1.0, math.nextafter(1, 2), 7.0, 2.0**256]
    scores = [chance.choice([*some, chance.gauss(0, 9)]) for _ in range(capacity + 1)]
    free, held, in_use = (set(chance.sample(range(capacity), size)) for size in (40, 300, 300))

    def mask(rows):
        return torch.tensor([row in rows for row in range(capacity + 1)], dtype=torch.uint8)

    index = empty_index(capacity, 2)._replace(flags=mask(set(range(capacity)) - free) * TAKEN)
    candidates, victims = None, []
    if limit is not None:
        doubles = torch.tensor([*scores, limit], dtype=torch.float64)
        candidates = Candidates(doubles[:-1], doubles[-1], mask(held), mask(in_use))
        victims = [row for row in set(range(capacity)) - free - held - in_use if scores[row] < limit]
    expected = (sorted(free) + sorted(victims, key=lambda row: (scores[row], row)))[:wanted]
    rows = reference.lowest(index, torch.tensor(capacity - 40), torch.tensor(wanted), 3200, candidates)
    assert rows.tolist() == expected + [-1] * (3200 - len(expected))
    if limit == 0:
        assert reference.expire_(index, candidates) == len(victims)
        assert (index.flags == LEAVING).nonzero().view(-1).tolist() == sorted(victims)


def test_a_score_is_rounded_after_each_use():
    scores, expected = torch.tensor([0.3, 1.0, 1.0], dtype=torch.float64), 0.3
    reference.add_(scores, torch.tensor([0, -1] * 150), 0.1)
    for _ in range(150):
        expected += 0.1
    assert scores.tolist() == [expected, 1, 1]
    assert expected != 0.3 + 150 * 0.1


@pytest.mark.parametrize(("least", "most"), [(0, 2), (0, 40), (255, 255)])
def test_a_crowded_sketch_is_halved_until_a_quarter_is_in_use(least, most):
    counts, in_use = torch.randint(least, most + 1, (3100,), dtype=torch.uint8), torch.tensor(3000)
    expected = counts.tolist()
    reference.fade_(counts, in_use, torch.tensor(False))
    assert (counts.tolist(), in_use) == (expected, 3000)
    reference.fade_(counts, in_use, torch.tensor(True))
    while 4 * sum(map(bool, expected)) > 3100:
        expected = [count // 2 for count in expected]
    assert (counts.tolist(), in_use) == (expected, sum(map(bool, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", [lambda t: t, torch.t, lambda t: t[:, 3], lambda t: t[1:, 2:5]])
def test_filling_rows_touches_no_other(kernels, dtype, view):
    whole = torch.rand(40, 37).to(dtype)
    expected = whole.clone()
    view(expected)[[0, 35]] = 0.3
    kernels.fill_rows_(view(whole), torch.tensor([-1, 35, *[-1] * 40, 0]), 0.3)
    assert torch.equal(whole, expected)
