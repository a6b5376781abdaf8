"""Forked and spawned processes, which may share a table's memory."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.multiprocessing

import lowprec
from lowprec import ZCHEmbedding, zch
from lowprec.tables.zch_table import table_of
from tests.distributed.ranks import processes
from tests.zch.support import WIDTH, held, ints, train, vectors

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:this ZCH"),
]

FORK = torch.multiprocessing.get_context("fork")


def serve(table, pipe):
    """Answer each request with what it returns for the table, or with its error."""
    while request := pipe.recv():
        try:
            pipe.send(request[0](table, *request[1:]))
        except Exception as error:
            pipe.send(error)


@pytest.fixture
def worker():
    started = []

    def start(table, context=FORK):
        ours, theirs = context.Pipe()
        started.append(context.Process(target=serve, args=(table, theirs), daemon=True))
        started[-1].start()

        def ask(*request):
            ours.send(request)
            assert ours.poll(300)
            return ours.recv()

        return ask

    yield start
    for process in started:
        process.kill()
        process.join()


def read(table, *ids):
    with torch.no_grad():
        return table.eval()(ints(*ids))[:, 0].tolist()


def insert(table, *ids):
    table.train()(ints(*ids))
    return held(table)


def own_values(ids, generation):
    return (ids + 1000.0 * generation)[:, None].expand(-1, WIDTH)


def strangers_seen(table, rounds):
    """Count the vectors that are not wholly one of those that `own_values` gives their ids."""
    ids, wrong = torch.arange(1, 200), 0
    with torch.no_grad():
        for _ in range(rounds):
            out = table.eval()(ids)
            is_own = (out % 1000 == ids[:, None]).all(1) & (out == out[:, :1]).all(1)
            wrong += int((~is_own & out.any(1)).sum())
    return wrong


def plain_table(capacity=2):
    table = ZCHEmbedding(capacity, WIDTH, dtype=torch.float32)
    table.import_rows(ints(1, 2), own_values(ints(1, 2), 0))
    return table


def replace_contents(table, ids, generation):
    source = ZCHEmbedding(table.capacity, WIDTH, dtype=torch.float32)
    source.import_rows(ids, own_values(ids, generation))
    if generation % 2:
        table.apply_delta(zch.DeltaLog(source).next())
    else:
        table.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    "share", [lambda table: table.share_memory(), lambda table: table.weight.share_memory_()]
)
@pytest.mark.parametrize("generation", [1, 2], ids=["delta", "load"])
def test_a_forked_worker_that_shares_the_rows_follows_the_owners_changes(worker, share, generation):
    share(table := plain_table())
    ask = worker(table)
    replace_contents(table, ints(3, 2), generation)
    assert ask(read, 1, 2, 3) == [0, 1000 * generation + 2, 1000 * generation + 3]
    table.grow(3)
    replace_contents(table, ints(7, 8, 9), 1)
    assert ask(read, 3, 7) == [1000 * generation + 3, 0]


def test_a_worker_never_reads_a_strangers_vector_or_half_of_one_while_the_owner_writes(worker):
    table = plain_table(100).share_memory()
    ask, seen = worker(table), []
    asking = threading.Thread(target=lambda: seen.append(ask(strangers_seen, 400)))
    asking.start()
    generation = 0
    while asking.is_alive():
        replace_contents(table, torch.randperm(199)[:100] + 1, generation := generation + 1)
    assert seen == [0]


def test_a_table_that_is_handed_to_a_worker_goes_on_training_and_only_its_owner_changes_it(worker):
    def build():
        table = ZCHEmbedding(3, WIDTH, eviction=zch.LRU(), admission=zch.MinCount(1), seed=0)
        optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), lr=0.1, sparse_step=True)
        train(table, optimizer, ints(1, 2, 3))
        return table, optimizer

    (table, optimizer), (alone, its_optimizer) = build(), build()
    ask = worker(table, processes())
    for ids in (ints(4, 5), ints(5, 6)):
        train(table, optimizer, ids)
        train(alone, its_optimizer, ids)
    assert vectors(table) == vectors(alone)
    assert ask(read, *range(7)) == read(alone, *range(7))
    assert "belongs to the process that shared it" in str(ask(insert, 9))


def test_a_worker_whose_owner_died_in_mid_change_says_so(worker):
    table = plain_table().share_memory()
    ask, change = worker(table), table_of(table).changing
    writer = FORK.Process(target=change, args=(lambda: os.kill(os.getpid(), signal.SIGKILL),))
    writer.start()
    writer.join()
    assert "ended in the middle of a change" in str(ask(read, 1))


def test_a_fork_waits_for_another_threads_change_and_inherits_no_lock(worker):
    table, has_begun = plain_table(3), threading.Event()

    def slow_change():
        table.import_rows(ints(1), own_values(ints(1), 1))
        has_begun.set()
        time.sleep(0.2)
        table.import_rows(ints(2), own_values(ints(2), 1))

    changer = threading.Thread(target=table_of(table).changing, args=(slow_change,))
    changer.start()
    has_begun.wait(60)
    ask = worker(table)
    changer.join()
    assert ask(read, 1, 2) == [1001, 1002]
    assert ask(insert, 3) == {1, 2, 3}
    assert held(table) == {1, 2}
