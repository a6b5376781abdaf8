import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lowprec
from lowprec import DeltaLog, apply_delta
from tests.io.support import Model, answers, train, trainable
from tests.zch.support import held, ints


def restarted(path, **options):
    model, optimizer = trainable(seed=1, **options)
    lowprec.load(path, model, optimizer, log=(log := DeltaLog(model)))
    return model, optimizer, log


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8, torch.int4], ids=str)
def test_a_delta_has_only_the_changed_rows_of_every_kind_of_tensor(dtype):
    (model, optimizer), server = trainable(dtype=dtype), Model(dtype=dtype, seed=1)
    log = DeltaLog(model)
    train(model, optimizer, 0, 8, 16, 24, 32)
    apply_delta(server, log.next())
    train(model, optimizer, 36)
    apply_delta(server, delta := log.next())
    assert (
        sorted(delta["tables.a.ids"].tolist()) == delta["converted.weight/rows"].tolist() == [*range(36, 44)]
    )
    assert delta["tables.a.evicted"].tolist() == [0, 1, 2, 3]
    assert answers(server) == answers(model)


def test_a_restarted_log_sends_only_what_changed_to_old_and_new_servers(tmp_path):
    (model, optimizer), server, late = trainable(), Model(seed=2), Model(seed=3)
    log = DeltaLog(model)
    train(model, optimizer, 0, 8, 16)
    apply_delta(server, log.next())
    train(model, optimizer, 16)  # saved, but not yet sent
    lowprec.save(tmp_path, model, optimizer, log=log)
    lowprec.load(tmp_path, late)
    model, optimizer, log = restarted(tmp_path)
    train(model, optimizer, 24)
    delta = log.next()
    assert sorted(delta["tables.a.ids"].tolist()) == [*range(16, 32)]
    for each in (server, late):
        apply_delta(each, delta)
        assert answers(each) == answers(model)


def test_a_server_that_is_ahead_of_a_restarted_log_refuses_it_and_can_get_back_in_step(tmp_path):
    (model, optimizer), server = trainable(), Model(seed=2)
    log = DeltaLog(model)
    apply_delta(server, log.next())
    lowprec.save(tmp_path, model, optimizer, log=log)
    train(model, optimizer, 0)
    apply_delta(server, log.next())
    model, optimizer, log = restarted(tmp_path)
    deltas, before = [], answers(server)
    for first in (50, 60):
        train(model, optimizer, first)
        deltas.append(log.next())
        with pytest.raises(ValueError, match="To get back in step"):
            apply_delta(server, deltas[-1])
    assert answers(server) == before
    lowprec.load(tmp_path, server)
    for delta in deltas:
        apply_delta(server, delta)
    assert answers(server) == answers(model)


def test_a_replaced_logs_first_delta_does_not_bring_an_erased_id_back(tmp_path):
    (model, optimizer), server = trainable(), Model(seed=2)
    train(model, optimizer, 0)
    apply_delta(server, old := DeltaLog(model).next())
    model.tables.a.remove(ints(3))
    apply_delta(server, DeltaLog(model).next())
    lowprec.save(tmp_path, server)
    lowprec.load(tmp_path, rebooted := Model())
    for each in (server, rebooted):
        with pytest.raises(ValueError, match="a newer one has replaced"):
            apply_delta(each, old)
        assert 3 not in held(each.tables.a)


@pytest.mark.parametrize("fault", ["capacity", "shape", "name"])
def test_a_delta_that_does_not_fit_one_part_changes_no_other(fault):
    (model, optimizer), server = trainable(), Model(seed=2)
    train(model, optimizer, 0, 8)
    if fault == "capacity":
        server.tables["b"] = lowprec.ZCHEmbedding(10, 16)
    elif fault == "shape":
        server.top = nn.Linear(16, 2)
    else:
        server.tables["c"] = server.tables.pop("b")
    before = answers(server)
    with pytest.raises(ValueError, match=r"tables\.b|top\."):
        apply_delta(server, DeltaLog(model).next())
    assert answers(server) == before


@settings(max_examples=25, deadline=None)
@given(st.lists(st.one_of(st.integers(0, 80), st.sampled_from(["send", "restart", "join"])), max_size=12))
def test_servers_follow_any_mix_of_steps_deltas_and_restarts(tmp_path_factory, events):
    (model, optimizer), servers = trainable(capacity=16), [Model(seed=2)]
    log = DeltaLog(model)
    for event in [*events, "send"]:
        if isinstance(event, int):
            train(model, optimizer, event)
        elif event == "send":
            delta = log.next()
            for server in servers:
                apply_delta(server, delta)
                assert answers(server) == answers(model)
        else:
            lowprec.save(path := tmp_path_factory.mktemp("day"), model, optimizer, log=log)
            if event == "restart":
                model, optimizer, log = restarted(path, capacity=16)
            else:
                servers.append(Model(seed=3))
                lowprec.load(path, servers[-1])


class Vocabulary(nn.Linear):
    def __init__(self, words=()):
        super().__init__(2, 2)
        self.words, self.is_closed = words, False

    def get_extra_state(self):
        return {"words": self.words, "counts": torch.ones(2)}

    def set_extra_state(self, state):
        if self.is_closed:
            raise KeyError("closed")
        self.words = state["words"]


def test_extra_state_is_sent_when_it_changes_and_reaches_a_server_that_starts_from_a_checkpoint(tmp_path):
    model, server, late = Vocabulary(["a"]), Vocabulary(), Vocabulary()
    log = DeltaLog(model)
    log.next(tmp_path / "first")
    apply_delta(server, tmp_path / "first")
    assert server.words == ["a"]
    apply_delta(server, delta := log.next())
    assert "_extra_state/saved" not in delta
    model.words = ["b"]
    lowprec.save(tmp_path / "day", model, log=log)
    lowprec.load(tmp_path / "day", late)
    model.words = ["a"]
    apply_delta(late, log.next())
    assert late.words == ["a"]


def test_a_module_that_refuses_its_extra_state_leaves_the_server_as_it_was():
    model, server = (nn.Sequential(Vocabulary(words), Vocabulary(words)) for words in (["a"], []))
    before, delta, server[1].is_closed = server[0].weight.clone(), DeltaLog(model).next(), True
    with pytest.raises(KeyError, match="closed"):
        apply_delta(server, delta)
    assert server[0].words == [] and torch.equal(server[0].weight, before)


def test_extra_state_that_needs_a_pickle_is_refused_by_name():
    with pytest.raises(TypeError, match=r"cannot carry 0\._extra_state"):
        DeltaLog(nn.Sequential(Vocabulary(range(3)))).next()


def test_a_server_that_has_forgotten_its_ids_refuses_the_next_delta():
    table, server = lowprec.ZCHEmbedding(64, 8), lowprec.ZCHEmbedding(64, 8).eval()
    table(ints(1, 2))
    apply_delta(server, (log := DeltaLog(table)).next())
    server.reset_parameters()
    with pytest.raises(ValueError, match="needs the base"):
        apply_delta(server, log.next())
