import math
import random
import warnings
from collections import Counter

import pytest
import torch

from lowprec import ZCHEmbedding, zch
from lowprec.kernels import devices
from lowprec.tables.policies import adaptive
from tests.zch.support import WIDTH, held, ints


def table_of(capacity, **options):
    return ZCHEmbedding(capacity, WIDTH, eviction=zch.Adaptive(), **options).requires_grad_(False)


class Model:
    """The rule as the manual states it, in floats."""

    def __init__(self, capacity):
        self.capacity, self.now, self.rows, self.uses, self.last = capacity, 0, [], {}, {}

    def worth(self, i):
        idle = (self.now - self.last[i]) / (6 * self.capacity)
        return round(math.log2(1 + self.uses[i]) - idle, 9)

    def look_up(self, batch):
        self.now += len(batch)
        repeats = Counter(batch)
        victims = sorted((self.worth(i), row) for row, i in enumerate(self.rows) if i not in repeats)[::-1]
        for i in sorted((i for i in repeats if i not in self.uses), key=lambda i: -min(repeats[i], 255)):
            if len(self.rows) < self.capacity:
                self.rows.append(i)
            elif victims and victims[-1][0] < math.log2(1 + min(repeats[i], 255)):
                _, row = victims.pop()
                del self.uses[self.rows[row]]
                self.rows[row] = i
            else:
                break
            self.uses[i] = 0
        for i in repeats.keys() & self.uses.keys():
            self.uses[i], self.last[i] = min(self.uses[i] + 1, 255), self.now


def stream(steps, size, seed=0):
    """A popular set that drifts, in a long tail."""
    chance = random.Random(seed)
    return [
        [int(size * chance.paretovariate(0.7) / 8) + step // 7 for _ in range(size)] for step in range(steps)
    ]


@pytest.mark.parametrize("route", ["cpu", "reference"])
@pytest.mark.parametrize(("capacity", "size", "steps"), [(5, 13, 150), (61, 101, 300), (1009, 307, 60)])
def test_ids_and_rows_follow_the_stated_rule(route, capacity, size, steps):
    model = Model(capacity)
    with devices._route_cpu_to(route), warnings.catch_warnings(action="error"):
        table = table_of(capacity)
        for batch in stream(steps, size):
            table(ints(*batch))
            model.look_up(batch)
            assert table.export_rows()[0].tolist() == model.rows
    assert table.stats()["evictions"] > 100
    assert (table.state_dict()["eviction_scores"].long() & 255).tolist() == [
        model.uses[i] for i in model.rows
    ]


def test_threads_that_share_a_lookup_count_each_row_once():
    states = []
    for threads in (1, 4):
        torch.set_num_threads(threads)
        table, generator = table_of(3000), torch.Generator().manual_seed(0)
        for _ in range(5):
            table((torch.rand(50_000, generator=generator) ** 4 * 9000).long())
        states.append([table.state_dict()[name] for name in ("ids", "eviction_scores")])
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert (states[0][1].long() & 255).max() == 5


@pytest.mark.usefixtures("device")
def test_a_flood_of_strangers_leaves_useful_rows_alone_and_a_new_favourite_gets_in():
    table = table_of(8)
    for _ in range(9):
        table(torch.arange(8))
    table(torch.arange(100, 140))
    assert held(table) == set(range(8)) and table.stats()["misses"] == 40
    table(ints(*range(7), *[50] * 6))
    assert held(table) == {*range(7), 50}
    for _ in range(20):
        table(torch.arange(200, 208))
    assert held(table) == set(range(200, 208))


@pytest.mark.usefixtures("device")
def test_a_table_that_must_not_miss_declines_no_id():
    table = table_of(2, on_miss="error")
    for _ in range(4):
        table(ints(1, 2))
    table(ints(1, 3))
    assert held(table) == {1, 3}
    with pytest.raises(KeyError, match="no room"):
        table(ints(4, 5, 6))


@pytest.mark.parametrize("route", ["cpu", "reference"])
def test_neither_a_resume_nor_the_end_of_an_era_changes_a_decision(route, monkeypatch):
    def run(resumes):
        table = table_of(20, admission=zch.MinCount(2, counters=999), seed=1)
        for batch in stream(40, 31):
            if resumes:
                state, table = table.state_dict(), table_of(20, admission=zch.MinCount(2, counters=999))
                table.load_state_dict(state)
            table(ints(*batch))
        return table.state_dict()

    expected = run(resumes=False)
    with devices._route_cpu_to(route):
        torch.testing.assert_close(run(resumes=True), expected, rtol=0, atol=0)
        monkeypatch.setattr(adaptive, "ERA", 2.0**28)
        torch.testing.assert_close(run(resumes=False), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("device")
def test_an_imported_id_counts_as_used_once_just_now():
    table = table_of(3)
    for batch in ([1, 2], [1], [1], [1]):
        table(ints(*batch))
    table.import_rows(ints(3), torch.ones(1, WIDTH))
    table(ints(4))
    assert held(table) == {1, 3, 4}
