"""Ctrl-C, and a signal handler that saves, at every moment of a change."""

import itertools
import signal

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding, zch
from lowprec.kernels import groups
from lowprec.tables.memory.lazy import fetched
from tests.zch.support import WIDTH, at_line, elsewhere, held, interrupt, ints, train, vectors

NEW = ints(10, 11)


def build(eviction):
    table = ZCHEmbedding(6, WIDTH, eviction=eviction, seed=0)
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters(), lr=0.1, sparse_step=True)
    for ids in (ints(0, 1, 2), ints(3, 4)):
        train(table, optimizer, ids)
    return table, optimizer


def by_id(saved):
    """Return each id's vector and state in a checkpoint, and those of the free rows."""
    saved = {name: fetched(value) for name, value in saved.items()}
    rows = zip(saved["vectors"].tolist(), saved["optimizer.RowwiseAdagrad.sum.tensor"].tolist(), strict=True)
    ids = [
        i if is_held else None for i, is_held in zip(saved["ids"].tolist(), saved["occupied"], strict=True)
    ]
    rows = list(zip(ids, rows, strict=True))
    assert torch.equal(saved["eviction_scores"].isfinite(), saved["occupied"])
    return {i: row for i, row in rows if i is not None}, [row for i, row in rows if i is None]


@pytest.fixture
def checkpoint(monkeypatch):
    written = []
    monkeypatch.setattr("lowprec.io.formats.file.write", lambda _, state: written.append(by_id(state)))
    return lambda table, optimizer: table.save("table", optimizer) or written.pop()


@pytest.mark.parametrize("eviction", [zch.LRU(), zch.TTL(1)], ids=repr)
@pytest.mark.parametrize("is_stopped", [True, False], ids=["Ctrl-C", "handler"])
def test_at_any_line_of_a_lookup_each_id_has_its_own_vector_and_state(eviction, is_stopped, checkpoint):
    whole, its_optimizer = build(eviction)
    before, _ = checkpoint(whole, its_optimizer)
    whole(NEW)
    after, _ = checkpoint(whole, its_optimizer)

    for number in itertools.count():
        (table, optimizer), saved = build(eviction), []

        def save(table=table, optimizer=optimizer, saved=saved):
            saved.append(checkpoint(table, optimizer))

        if not at_line(number, interrupt if is_stopped else save, lambda table=table: table(NEW)):
            break
        save()
        for rows, free_rows in saved:
            assert all(row == (before | after)[i] for i, row in rows.items())
            assert rows.keys() >= before.keys() & after.keys()
            assert all(
                state == 0 and vector not in [v for v, _ in before.values()] for vector, state in free_rows
            )
        if is_stopped:
            assert table.num_ids == len(held(table))
            assert torch.equal(table(NEW), whole.eval()(NEW))
        else:
            assert saved[-1][0] == after
    assert number > 200


def with_delta(table, optimizer):
    source = ZCHEmbedding(6, WIDTH, seed=1)
    source(ints(4, 20, 21))
    delta = zch.DeltaLog(source).next()
    return lambda: table.apply_delta(delta)


def with_load(table, optimizer):
    source = ZCHEmbedding(6, WIDTH, eviction=zch.LRU(), seed=1)
    source(ints(4, 20, 21))
    return lambda: table.load(source.state_dict())


CHANGES = {
    "delta": with_delta,
    "load": with_load,
    "import": lambda table, _: lambda: table.import_rows(ints(0, 30), torch.ones(2, WIDTH)),
    "grow": lambda table, optimizer: lambda: table.grow(9, optimizer),
    "reset": lambda table, _: table.reset_parameters,
    "step": lambda table, optimizer: lambda: train(table, optimizer, ints(3, 4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_signal_sees_all_of_a_change_or_none_and_leaves_no_lock_held(change, checkpoint):
    table, optimizer = build(zch.LRU())
    outcomes = [checkpoint(table, optimizer)[0]]
    CHANGES[change](table, optimizer)()
    outcomes.append(checkpoint(table, optimizer)[0])

    def handler(*_):
        saved.append(checkpoint(table, optimizer)[0])
        raise KeyboardInterrupt

    previous = signal.signal(signal.SIGUSR1, handler)
    try:
        for number in itertools.count(step=7):
            (table, optimizer), saved = build(zch.LRU()), []
            if not at_line(
                number, lambda: signal.raise_signal(signal.SIGUSR1), CHANGES[change](table, optimizer)
            ):
                break
            assert len(saved) == 1 and saved[0] in outcomes
            assert signal.getsignal(signal.SIGUSR1) is not signal.SIG_DFL
            signal.signal(signal.SIGUSR1, handler)
            assert (
                elsewhere(lambda table=table, optimizer=optimizer: checkpoint(table, optimizer))[0]
                in outcomes
            )
            train(table, optimizer, NEW)
            assert vectors(table).keys() >= {10, 11}
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert number > 50


def test_a_handler_that_changes_the_table_in_mid_lookup_is_refused(monkeypatch):
    table, _ = build(zch.LRU())
    monkeypatch.setattr(groups, "read", lambda *_: table.import_rows(NEW[:1], torch.ones(1, WIDTH)))
    with pytest.raises(RuntimeError, match="cannot change it in mid-lookup"):
        table(NEW)


def test_saving_as_a_step_ends_keeps_the_state_of_its_new_ids(checkpoint):
    (table, optimizer), (other, its_optimizer), saved = build(zch.LRU()), build(zch.LRU()), []
    optimizer.register_step_post_hook(lambda *_: saved.append(checkpoint(table, optimizer)))
    train(table, optimizer, NEW)
    train(other, its_optimizer, NEW)
    assert saved == [checkpoint(other, its_optimizer)] == [checkpoint(table, optimizer)]
    assert saved[0][0][10][1] > 0
