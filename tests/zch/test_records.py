import math

import pytest
import torch
from safetensors.torch import load_file

import lowprec
from lowprec import ZCHEmbedding
from lowprec.zch import LFU, LRU, TTL, Adaptive, DeltaLog, MinCount
from tests.zch.support import WIDTH, assert_same, held, ints, snapshot, train, vectors

SECRET = 0x1234_5678_9ABC_DEF1


@pytest.mark.parametrize("make", [torch.optim.Adam, lambda p: lowprec.optim.Adam(p, sparse_step=True)])
@pytest.mark.parametrize("policies", [{}, {"eviction": LFU(5), "admission": MinCount(1)}])
def test_a_removed_id_leaves_no_trace_in_a_file(device, make, policies, tmp_path):
    table = ZCHEmbedding(8, WIDTH, seed=0, dtype=torch.float32, device=device, **policies)
    optimizer = make(table.parameters())
    train(table, optimizer, ints(1, SECRET, 2).to(device))
    others = {key: value for key, value in vectors(table).items() if key != SECRET}
    traces = [ints(SECRET), table.weight[1], optimizer.state[table.weight]["exp_avg_sq"][1]]
    traces = [trace.detach().cpu().numpy().tobytes() for trace in traces]
    table.save(tmp_path / "before", optimizer)

    assert table.remove(ints(SECRET, 99, SECRET)) == 1
    table.save(tmp_path / "after", optimizer)
    assert vectors(table) == others
    assert all(trace in (tmp_path / "before").read_bytes() for trace in traces)
    assert not any(trace in (tmp_path / "after").read_bytes() for trace in traces)
    assert not table.metadata(ints(SECRET)).get("sightings", 0)


def test_the_gradient_of_a_removed_id_does_not_reach_the_next_in_its_row(device):
    table, fresh = (ZCHEmbedding(2, WIDTH, dtype=torch.float32, seed=0, device=device) for _ in range(2))
    optimizer = lowprec.optim.SGD(table.parameters(), lr=1.0, sparse_step=True)
    table(ints(1, 2).to(device)).sum().backward()
    table.remove(ints(1))
    for each in (table, fresh):
        (2 * each(ints(3).to(device))).sum().backward()
    optimizer.step()
    torch.optim.SGD(fresh.parameters(), lr=1.0).step()
    assert vectors(table)[3] == vectors(fresh)[3]


def test_removing_between_a_lookup_and_its_backward_pass_raises():
    table = ZCHEmbedding(4, WIDTH)
    loss = table(ints(1, 2)).sum()
    table.remove(ints(1))
    with pytest.raises(RuntimeError, match="ids removed"):
        loss.backward()


def test_removing_unknown_ids_changes_nothing():
    table = ZCHEmbedding(4, WIDTH, eviction=LRU(), admission=MinCount(2, counters=64), seed=0)
    table(ints(1, 1, 2))
    before = snapshot(table)
    assert table.remove(torch.arange(100, 140)) == table.remove(ints()) == 0
    assert_same(snapshot(table), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int4])
def test_a_removal_reaches_serving_and_a_copy_may_make_it_first(dtype):
    live, *copies = (ZCHEmbedding(4, WIDTH, dtype=dtype) for _ in range(3))
    live(ints(1, 2, 3))
    log = DeltaLog(live)
    base = log.next()
    for copy in copies:
        copy.apply_delta(base)
    assert live.remove(ints(2)) == copies[0].remove(ints(2)) == 1
    delta = log.next()
    for copy in copies:
        copy.apply_delta(delta)
        assert held(copy) == {1, 3}


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (None, {}),
        (LRU(), {"last_seen": [1, 2, math.nan]}),
        (LFU(half_life=1), {"uses": [1.0, 1.5, math.nan]}),
        (Adaptive(), {"uses": [1, 2, math.nan], "worth": [2 * 0.5 ** (1 / 24), 3, math.nan]}),
        (TTL(5), {"last_seen": [1, 2, math.nan], "expires": [6, 7, math.nan]}),
        (TTL(5, clock=lambda: 100), {"last_seen": [100, 100, math.nan], "expires": [105, 105, math.nan]}),
        (TTL({"a": 3, "b": 9}), {"expires": [4, 5, math.nan]}),
    ],
)
def test_metadata_is_in_the_policys_own_terms(device, policy, expected):
    table = ZCHEmbedding(4, WIDTH, eviction=policy, device=device)
    for ids in (ints(1, 1, 2), ints(2)):
        table(ids.to(device), feature="a")
    before, known = snapshot(table), table.metadata(ints(1, 2, 3)[None])
    assert known.pop("held").tolist() == [[True, True, False]]
    wanted = {name: torch.tensor([values], dtype=torch.float64) for name, values in expected.items()}
    torch.testing.assert_close(known, wanted, equal_nan=True, rtol=1e-5, atol=0)
    assert_same(snapshot(table), before)


def test_metadata_counts_the_sightings_of_ids_that_wait(device):
    table = ZCHEmbedding(4, WIDTH, admission=MinCount(3), device=device)
    table(ints(1, 2, 2).to(device))
    assert table.metadata(ints(1, 2, 3))["sightings"].tolist() == [1, 2, 0]


def test_an_expired_id_leaves_no_trace_in_a_file(tmp_path):
    table = ZCHEmbedding(100, 8, eviction=TTL(2), seed=0)
    with torch.no_grad():
        vector = table(ints(111, 222))[1].bfloat16()
        for _ in range(5):
            table(ints(111))
    table.save(tmp_path / "table")
    saved = load_file(tmp_path / "table")
    assert 111 in saved["ids"] and 222 not in saved["ids"]
    assert not (saved["vectors"] == vector).all(1).any()
