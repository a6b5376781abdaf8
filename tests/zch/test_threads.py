"""Lookups in any mode, from any thread, beside one training thread."""

import contextlib
import copy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, zch
from lowprec.kernels import groups
from lowprec.optim.batches import TableBatch
from lowprec.tables.concurrency.lock import Guard
from lowprec.tables.index import host
from tests.zch.support import WIDTH, elsewhere, held, ints, vectors

pytestmark = pytest.mark.filterwarnings("ignore:this ZCH")

OPTIMIZERS = {
    "by rows": lambda p: lowprec.optim.SGD(p, lr=1, sparse_step=True),
    "dense": lambda p: torch.optim.SGD(p, lr=1),
}


@contextlib.contextmanager
def beside(call):
    """Repeat ``call`` in another thread, with the two switching as often as they can."""
    interval, is_over = sys.getswitchinterval(), threading.Event()

    def repeat():
        while not is_over.is_set():
            call()

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            is_over.set()
            sys.setswitchinterval(interval)
        running.result(60)


def counting_table(capacity):
    """Each id starts at zero, so that its vector counts the gradients that it has had."""
    return ZCHEmbedding(capacity, WIDTH, dtype=torch.float32, init_range=(0, 0), eviction=zch.LFU(10**9))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("clears_late", [False, True])
def test_ids_that_another_thread_inserts_neither_take_nor_lose_a_gradient(kind, mode, clears_late):
    table, hot = counting_table(24), torch.arange(8)
    optimizer = OPTIMIZERS[kind](table.parameters())
    table(hot.repeat(10_000))
    with beside(mode()(lambda: table(torch.randint(8, 10**6, (8,))))):
        for _ in range(60):
            if not clears_late:
                optimizer.zero_grad()
            loss = table(hot).sum()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert table.stats()["evictions"]
    assert all(vector == [-60 if i < 8 else 0] * WIDTH for i, vector in vectors(table).items())


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_row_is_still_pinned_between_its_backward_pass_and_the_arrival_of_its_gradient(kind):
    table = counting_table(2)
    optimizer = OPTIMIZERS[kind](table.parameters())
    table.weight.register_hook(
        lambda _: elsewhere(torch.no_grad()(lambda: table(ints(3, 4)))) is None or None
    )
    table(ints(1, 2)).sum().backward()
    optimizer.step()
    assert vectors(table) == {1: [-1] * WIDTH, 2: [-1] * WIDTH}


def test_a_lookup_leaves_the_gradient_alone_and_the_next_step_mends_it():
    table = counting_table(2)
    optimizer = OPTIMIZERS["dense"](table.parameters())
    table(ints(1, 1, 2)).sum().backward()
    optimizer.step()
    gradient, version = table.weight.grad, table.weight.grad._version
    elsewhere(torch.no_grad()(lambda: table(ints(3))))
    assert table.weight.grad is gradient and gradient._version == version
    optimizer.step()
    assert vectors(table) == {1: [-4] * WIDTH, 3: [0] * WIDTH}


def test_no_row_changes_hands_in_the_middle_of_another_threads_step():
    table, pool = counting_table(1), ThreadPoolExecutor(1)

    class ReadsThenWrites(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            before = table.weight + 1
            self.lookup = pool.submit(table, ints(2))
            with contextlib.suppress(TimeoutError):
                self.lookup.result(0.2)
            table.weight.copy_(before)

    table(ints(1))
    (optimizer := ReadsThenWrites(table.parameters())).step()
    optimizer.lookup.result(60)
    assert vectors(table) == {2: [0] * WIDTH}


def test_a_step_that_raised_keeps_no_thread_waiting():
    table = counting_table(1)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(table.parameters()).step(lambda: 1 / 0)
    elsewhere(lambda: table(ints(1)))
    assert held(table) == {1}


def test_an_eval_lookup_reads_an_ids_own_vector_or_misses_while_rows_change_hands():
    table, ids = ZCHEmbedding(50, WIDTH, eviction=zch.LRU(), seed=0), torch.arange(100)
    expected, reader = (
        ZCHEmbedding(100, WIDTH, seed=0)(ids).detach(),
        table.__class__.__new__(table.__class__),
    )
    vars(reader).update(vars(table), training=False)

    @torch.no_grad()
    def read():
        out = reader(ids)
        assert torch.equal(out[out.any(1)], expected[out.any(1)])

    with beside(read), torch.no_grad():
        for _ in range(300):
            table(torch.randperm(100)[:50])


@pytest.mark.parametrize("by_name", [True, False])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_steps_closure_may_wait_for_a_training_lookup_in_another_thread(kind, by_name):
    """As it does on a GPU, where the backward pass of an activation checkpoint has its own thread."""
    table = ZCHEmbedding(4, WIDTH, dtype=torch.float32, eviction=zch.LRU())
    optimizer, before = OPTIMIZERS[kind](table.parameters()), table(ints(1, 2)).detach()

    def closure():
        (loss := elsewhere(lambda: table(ints(1, 2)).sum())).backward()
        return loss

    loss = optimizer.step(closure=closure) if by_name else optimizer.step(closure)
    assert loss == before.sum() and torch.equal(table(ints(1, 2)), before - 1)


@pytest.mark.parametrize("share", [ForkingPickler.dumps, ZCHEmbedding.share_memory])
def test_a_table_moves_to_shared_memory_only_once_the_lookups_under_way_have_ended(share, monkeypatch):
    table = ZCHEmbedding(4, WIDTH)
    expected, read, addresses, is_reading = table(ints(1)), groups.read, [], threading.Event()

    def slow_read(tables, *rest):
        addresses.append(tables[0].data_ptr())
        is_reading.set()
        time.sleep(0.2)
        addresses.append(tables[0].data_ptr())
        return read(tables, *rest)

    monkeypatch.setattr(groups, "read", slow_read)
    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(torch.no_grad()(table.eval()), ints(1))
        assert is_reading.wait(60)
        share(table)
        assert torch.equal(served.result(60), expected)
    assert addresses[0] == addresses[1] != table.weight.stored.data_ptr()


def test_a_thread_that_waits_for_one_table_of_a_group_holds_no_other():
    """A signal handler that has interrupted work on the second may want to save the first."""
    first, second = Guard(), Guard()
    with ThreadPoolExecutor(1) as pool:
        with second.mutex:
            waiting = pool.submit(Guard.joined, [first, second])
            time.sleep(0.2)
            assert first.mutex.acquire(timeout=10)
            first.mutex.release()
        assert waiting.result(60) is first is second.current


@pytest.mark.parametrize("dtype", [torch.int8, torch.int4], ids=str)
def test_lookup_never_reads_a_packed_row_that_a_step_has_half_written(dtype, monkeypatch):
    def half_write_first(steps, step=TableBatch.take):
        whole = table.weight.stored.clone()
        table.weight.stored[:, :2] ^= 0xFF
        reads.append(pool.submit(read))
        time.sleep(0.05)
        table.weight.stored.copy_(whole)
        step(steps)

    def read():
        with torch.no_grad():
            return table(ints(7))

    table, reads = ZCHEmbedding(10, 16, dtype=dtype), []
    optimizer = lowprec.optim.SGD(table.parameters(), lr=1, sparse_step=True)
    table(ints(7)).sum().backward()
    optimizer.step()
    table.eval()
    monkeypatch.setattr(TableBatch, "take", half_write_first)
    with ThreadPoolExecutor(1) as pool:
        optimizer.step()
    assert torch.equal(reads[0].result(), read())


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_copy_pairs_each_id_with_its_own_vector_while_the_table_trains(is_shared, monkeypatch):
    def train_first(index, get_state=host.HostIndex.__getstate__):
        wait([pool.submit(torch.no_grad()(table), ints(3, 4))], 0.1)
        return get_state(index)

    table = ZCHEmbedding(2, WIDTH, eviction=zch.LRU())
    table(ints(1, 2))
    before, source = vectors(table), ForkingPickler.loads(ForkingPickler.dumps(table)) if is_shared else table
    monkeypatch.setattr(host.HostIndex, "__getstate__", train_first)
    with ThreadPoolExecutor(1) as pool:
        _, twin = copy.deepcopy((ints(0), source))
    assert held(table) == {3, 4} and vectors(twin) in (before, vectors(table))


def test_a_table_moves_only_once_another_threads_step_has_ended():
    def share_meanwhile(*_):
        moves.append(pool.submit(table.share_memory))
        wait(moves, 0.1)
        assert not table.weight.stored.is_shared()

    table, moves, pool = ZCHEmbedding(4, WIDTH), [], ThreadPoolExecutor(1)
    optimizer = torch.optim.SGD(table.parameters())
    optimizer.register_step_pre_hook(share_meanwhile)
    table(ints(1)).sum().backward()
    optimizer.step()
    assert moves[0].result(60).weight.stored.is_shared()
