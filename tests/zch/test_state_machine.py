"""Train, eval, evict, interrupt, save, load and grow, against a model made of dicts."""

import copy
import tempfile
import warnings
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import lowprec
from lowprec import zch
from lowprec.kernels import devices
from tests.zch.support import WIDTH, at_line, interrupt, ints, vectors

BATCH = st.lists(st.integers(-3, 12) | st.sampled_from([-(2**63), 2**63 - 1]), max_size=7)
POLICIES = [None, zch.LRU(), zch.LFU(half_life=1), zch.TTL(2)]
LR = 0.5


class Model:
    def __init__(self, capacity, eviction, min_count):
        self.capacity, self.eviction, self.min_count = capacity, eviction, min_count
        self.row, self.vector, self.squares, self.score, self.seen = {}, {}, {}, {}, {}
        self.second = {}  # the squares that a second optimizer has summed
        self.now = 0
        self.counts = {"hits": 0, "inserts": 0, "misses": 0, "evictions": 0}

    def train(self, batches, has_second=False):
        """Look up each batch, and then take one step."""
        used = []
        for batch in batches:
            self.look_up(batch, used)
            used += [i for i in batch if i in self.row]
        for i in set(used):
            uses = used.count(i)
            self.squares[i] += uses**2
            self.second[i] = self.second.get(i, 0) + has_second * uses**2
            self.vector[i] = self.vector[i] - LR * uses / self.squares[i] ** 0.5

    def look_up(self, batch, pinned):
        self.now += 1
        new = [i for i in dict.fromkeys(batch) if i not in self.row]
        for i in new:
            self.seen[i] = self.seen.get(i, 0) + batch.count(i)
        new = [i for i in new if self.seen[i] >= self.min_count]
        free = self.free_rows()
        victims = sorted(set(self.score) - {*batch, *pinned}, key=lambda i: (self.score[i], self.row[i]))
        if isinstance(self.eviction, zch.TTL):
            victims = [i for i in victims if self.now - self.score[i] > self.eviction.ttl]
        else:
            victims = victims[: max(0, len(new) - len(free))] if self.eviction else []
        for i in victims:
            free.append(self.row.pop(i))
            del self.vector[i], self.squares[i], self.score[i]
            self.second.pop(i, None)
        for i, row in zip(new, free, strict=False):
            self.row[i], self.vector[i], self.squares[i], self.score[i] = row, self.start(i), 0.0, 0

        for i in set(batch) & set(self.row):
            uses = batch.count(i)
            is_lfu = isinstance(self.eviction, zch.LFU)
            self.score[i] = self.score[i] + uses * 2**self.now if is_lfu else self.now
        inserts, misses = min(len(new), len(free)), sum(i not in self.row for i in batch)
        for name, more in zip(
            self.counts, (len(batch) - inserts - misses, inserts, misses, len(victims)), strict=True
        ):
            self.counts[name] += more

    def resize(self, capacity):
        self.capacity = capacity
        moving = sorted((i for i in self.row if self.row[i] >= capacity), key=self.row.get)
        self.row.update(zip(moving, self.free_rows(), strict=False))

    def free_rows(self):
        return sorted(set(range(self.capacity)) - set(self.row.values()))

    @staticmethod
    def start(i):
        return torch.tensor(start_on_the_cpu(i))


@cache
def start_on_the_cpu(i):
    with devices._route_cpu_to("cpu"), torch.device("cpu"):
        table = lowprec.ZCHEmbedding(1, WIDTH, dtype=torch.float32, init_range=(-1, 1), seed=5)
        return table(ints(i))[0].tolist()


@contextmanager
def saved(table, optimizer):
    """Yield a file or, where safetensors is absent, the tensors that it would hold."""
    if find_spec("safetensors"):
        with tempfile.TemporaryDirectory() as folder:
            table.save(Path(folder, "table"), optimizer)
            yield Path(folder, "table")
    else:
        with mock.patch("lowprec.io.formats.file.write") as write:
            table.save("table", optimizer)
        yield {name: tensor.detach().cpu() for name, tensor in write.call_args.args[1].items()}


def squares(table, optimizer):
    """Return each id's Adagrad state, in order of row."""
    sums = optimizer.state.get(table.weight, {}).get("sum", torch.zeros(table.capacity))
    return sums.reshape(table.capacity, -1)[table.state_dict()["occupied"], 0].tolist()


class Machine(RuleBasedStateMachine):
    @initialize(
        capacity=st.integers(1, 8),
        eviction=st.sampled_from(POLICIES),
        min_count=st.integers(1, 2),
        kind=st.sampled_from(["dense", "sparse", "fused"]),
    )
    def build(self, capacity, eviction, min_count, kind):
        warnings.filterwarnings("ignore", "this ZCH")
        self.model, self.kind = Model(capacity, eviction, min_count), kind
        self.table, self.optimizer = self.fresh(capacity, seed=5)
        self.add_second()
        self.follow()

    def fresh(self, capacity, seed):
        admission = zch.MinCount(2, counters=2**16) if self.model.min_count == 2 else None
        policies = {"eviction": self.model.eviction, "admission": admission, "sparse": self.kind == "sparse"}
        table = lowprec.ZCHEmbedding(
            capacity, WIDTH, dtype=torch.float32, init_range=(-1, 1), seed=seed, **policies
        )
        if self.kind == "fused":
            return table, lowprec.optim.RowwiseAdagrad(table.parameters(), LR, sparse_step=True)
        return table, torch.optim.Adagrad(table.parameters(), LR)

    def add_second(self):
        """It moves no weight, and misses some steps."""
        self.model.second = {}
        if self.kind == "fused":
            self.second = lowprec.optim.Adagrad(self.table.parameters(), 0, sparse_step=True)
        else:
            self.second = torch.optim.Adagrad(self.table.parameters(), 0)

    def follow(self):
        self.log = zch.DeltaLog(self.table)
        if not hasattr(self, "serving"):
            self.serving = lowprec.ZCHEmbedding(20, WIDTH, dtype=torch.float32).eval()

    @rule(batches=st.lists(BATCH, min_size=1, max_size=3), clear_late=st.booleans(), has_second=st.booleans())
    def train(self, batches, clear_late, has_second=False):
        for batch in batches:
            self.step(batch, clear_late)
            if has_second:
                self.second.step()
            self.model.train([batch], has_second)

    def step(self, batch, clear_late=False):
        if not clear_late:
            self.optimizer.zero_grad()
        loss = self.table.train()(ints(*batch)).sum()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    @rule(batches=st.lists(BATCH, min_size=2, max_size=3))
    def sum_gradients_by_hand(self, batches):
        self.optimizer.zero_grad()
        total, weight = None, self.table.train().weight
        for batch in batches:
            (gradient,) = torch.autograd.grad(self.table(ints(*batch)).sum(), weight)
            total = gradient if total is None else total + gradient
        weight.grad = total
        self.optimizer.step()
        self.model.train(batches)

    @precondition(lambda self: devices.backend_of(self.table.weight.device) == "cpu")
    @rule(batch=BATCH, line=st.integers(0, 900))
    def interrupt_a_step_and_go_back_to_a_checkpoint(self, batch, line):
        parts = self.table, self.optimizer, self.second
        states = copy.deepcopy([part.state_dict() for part in parts])
        looked_up, stepped = copy.deepcopy(self.model), copy.deepcopy(self.model)
        looked_up.look_up(batch, [])
        stepped.train([batch])
        at_line(line, interrupt, lambda: self.step(batch))

        with saved(self.table, self.optimizer) as source:
            table, optimizer = self.fresh(self.model.capacity, seed=99)
            table.load(source, optimizer)
        for (i, vector), square in zip(vectors(table).items(), squares(table, optimizer), strict=True):
            assert any(
                square == each.squares[i] and torch.allclose(torch.tensor(vector), each.vector[i], atol=1e-5)
                for each in (self.model, looked_up, stepped)
                if i in each.row
            )
        self.optimizer.zero_grad()
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        self.follow()

    @rule(batch=BATCH)
    def evaluate(self, batch):
        out = self.table.eval()(ints(*batch))
        for i, vector in zip(batch, out, strict=True):
            torch.testing.assert_close(vector, self.model.vector.get(i, torch.zeros(WIDTH)))

    @rule(more=st.integers(0, 3))
    def grow(self, more):
        self.model.resize(self.model.capacity + more)
        del self.second
        self.table.grow(self.model.capacity, self.optimizer)
        self.add_second()

    @rule(spare=st.integers(0, 3))
    def save_and_load_into_another_capacity(self, spare):
        self.model.resize(max(1, len(self.model.row) + spare))
        with saved(self.table, self.optimizer) as source:
            self.table, self.optimizer = self.fresh(self.model.capacity, seed=99)
            self.table.load(source, self.optimizer)
        self.add_second()
        self.follow()

    @rule()
    def restart_from_state_dicts(self):
        states = self.table.state_dict(), self.optimizer.state_dict(), self.second.state_dict()
        self.table, self.optimizer = self.fresh(self.model.capacity, seed=99)
        self.table.load_state_dict(states[0])
        self.optimizer.load_state_dict(states[1])
        sums = self.model.second
        self.add_second()
        self.model.second = sums
        self.second.load_state_dict(states[2])
        self.follow()

    @rule()
    def send_a_delta(self):
        self.serving.apply_delta(self.log.next())
        assert vectors(self.serving) == vectors(self.table)

    @invariant()
    def agrees_with_the_model(self):
        ids, values = self.table.export_rows()
        assert ids.tolist() == sorted(self.model.row, key=self.model.row.get)
        torch.testing.assert_close(list(values), [self.model.vector[i] for i in ids.tolist()])
        assert squares(self.table, self.optimizer) == [self.model.squares[i] for i in ids.tolist()]
        assert squares(self.table, self.second) == [self.model.second.get(i, 0) for i in ids.tolist()]
        assert self.table.stats().items() >= self.model.counts.items()


@pytest.mark.interpreted
def test_a_table_agrees_with_the_model(device):
    is_interpreted = device.type == "cpu" and devices.backend_of(device) == "triton"
    run_machine(examples=9 if is_interpreted else 50)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("eviction", "min_count", "kind"), [(POLICIES[1], 1, "fused"), (POLICIES[2], 2, "sparse")], ids=repr
)
def test_a_table_agrees_with_the_model_through_a_run_of_evictions(device, eviction, min_count, kind):
    """The interpreter has time for so few random runs that they seldom fill a table."""
    machine = Machine()
    machine.build(3, eviction, min_count, kind)
    for batches, then in [
        ([[0, 0, -1, -1, 5, 5], [5, 7, 7]], lambda: machine.grow(1)),
        ([[8, 9, 8, 9, 0]], lambda: machine.save_and_load_into_another_capacity(0)),
        ([[1, 1, 2, 2, 3, 3, 8], [4, 4, 6, 6, 7, 7, 10, 10, 11, 11]], machine.send_a_delta),
    ]:
        machine.train(batches, clear_late=True)
        then()
        machine.agrees_with_the_model()
    assert machine.model.counts["evictions"] > 6 and machine.model.counts["misses"]


def test_a_table_on_a_device_without_triton_agrees_with_the_model():
    with devices._route_cpu_to("reference"):
        run_machine(examples=20)


def run_machine(examples):
    run_state_machine_as_test(Machine, settings=settings(max_examples=examples, stateful_step_count=15))
