import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

import lowprec
from lowprec.bench import DataError, Events, Settings, ZCHTable, compare, read, summary, synthetic

EVENTS = synthetic(4000, users=150, items=100)
ONE = Settings(methods=["zch"], precisions=["bf16-sr"])


def runs(events=EVENTS, **changes):
    return compare(events, dataclasses.replace(ONE, **changes))["runs"]


def test_on_movietweetings_16_bit_zch_matches_fp32_and_beats_modulo(real_data):
    events = read(real_data / "movietweetings/ratings.dat")
    wide, ours = runs(events, precisions=["fp32", "bf16-sr"])
    (hashed,) = runs(events, methods=["modulo"], precisions=["fp32"])
    assert ours["collision_rate"] == ours["miss_rate"] == 0
    assert abs(ours["auc"] - wide["auc"]) <= 0.001
    assert ours["auc"] >= hashed["auc"] + 0.01
    assert ours["table_bytes"] < hashed["table_bytes"]


def test_on_movietweetings_adaptive_eviction_beats_torchrecs_and_modulo_at_equal_bytes(real_data):
    pytest.importorskip("torchrec")
    events = read(real_data / "movietweetings/ratings.dat")
    names = ["zch-adaptive", "torchrec-sorted", "modulo"]
    ours, *others = runs(events, methods=names, capacities=[1 / 16], equal="bytes")
    assert all(ours["auc"] > other["auc"] + 0.005 for other in others)


def test_a_run_is_the_plain_torch_loop_that_scores_each_batch_and_then_trains():
    class Sum(torch.nn.Module):
        def __init__(self, shape):
            super().__init__()

        def forward(self, batch):
            return batch.vectors.sum((1, 2))

    changes = {"optimizer": "sgd", "lr": 0.01, "dim": 2, "init_range": 1e-20, "batch_size": 300}
    (run,) = runs(methods=["modulo"], precisions=["fp32"], rows=[50], model=Sum, **changes)

    rows = torch.tensor(np.stack([EVENTS.ids("user") % 50, EVENTS.ids("item") % 50 + 50], 1))
    weight, scores = torch.zeros(100, 2, requires_grad=True), []
    optimizer = torch.optim.SGD([weight], lr=0.01)
    for own, labels in zip(rows.split(300), torch.tensor(EVENTS.labels).float().split(300), strict=True):
        scores.append(weight[own].sum((1, 2)))
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(scores[-1], labels, reduction="sum").backward()
        optimizer.step()
    chances = torch.cat(scores).detach().double().sigmoid()
    assert run["auc"] == pytest.approx(roc_auc_score(EVENTS.labels[3200:], chances[3200:]), abs=1e-4)
    assert run["log_loss"] == pytest.approx(log_loss(EVENTS.labels[3200:], chances[3200:]), abs=1e-5)
    assert run["curves"]["log_loss"][1] == pytest.approx(log_loss(EVENTS.labels[300:600], chances[300:600]))
    assert (run["model"], run["table_bytes"], run["curves"]["events"][-1]) == ("Sum", 800, 4000)
    assert run["ids_per_second"] == pytest.approx(2 * run["examples_per_second"])


@pytest.mark.parametrize("model", ["factor", "dlrm", "attention"])
def test_each_model_learns_a_signal_and_learns_nothing_from_noise(model):
    generator = np.random.default_rng(0)
    ids = {"user": generator.integers(40, size=5000), "item": generator.integers(40, size=5000)}
    prices = generator.normal(size=5000)
    options = {"model": model, "dense_lr": 0.03}
    for labels in (ids["item"] % 2, prices > 0):
        assert runs(Events.from_arrays(ids, labels, dense={"price": prices}), **options)[0]["auc"] > 0.9
    # By chance alone, the AUC of 1,000 events has a standard deviation of 0.018.
    (noise,) = runs(Events.from_arrays(ids, generator.integers(2, size=5000)), **options)
    assert noise["auc"] == pytest.approx(0.5, abs=0.06)


def test_more_epochs_never_train_on_the_scored_events_before_they_are_scored():
    ids = {"user": np.arange(2000) % 1600, "item": np.arange(2000)}
    labels = np.random.default_rng(0).integers(2, size=2000)
    (run,) = runs(Events.from_arrays(ids, labels), epochs=3)
    assert run["curves"]["events"][-1] == 2 * 1600 + 2000
    assert run["auc"] == pytest.approx(0.5, abs=0.1)  # 3.5 standard deviations, for 400 events
    assert min(run["curves"]["log_loss"]) < 0.6


def test_a_run_does_not_depend_on_its_neighbours_or_disturb_the_caller():
    state = torch.get_rng_state()
    torch.set_num_threads(2)
    (alone,) = runs(model="dlrm")
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == 2
    _, among, ceiling = runs(methods=["modulo", "zch", "unbounded"], model="dlrm")
    assert alone["log_loss"] == among["log_loss"] == ceiling["log_loss"]


def test_sizes_are_swept_in_rows_or_in_bytes():
    distinct = [len(set(EVENTS.ids(name))) for name in EVENTS.features]
    small, large, ceiling = runs(methods=["zch", "unbounded"], capacities=[0.25, 2])
    assert [table["rows"] for table in small["tables"]] == [round(count / 4) for count in distinct]
    assert small["miss_rate"] > 0 == large["miss_rate"]
    assert (ceiling["capacity"], ceiling["rows"]) == (None, sum(distinct))
    wide, narrow, *own = runs(
        methods=["modulo", "zch"], precisions=["fp32", "bf16"], rows=[100], equal="bytes"
    )
    assert (wide["rows"], narrow["rows"]) == (200, 400)
    assert all(0.98 * 12_800 < run["table_bytes"] <= 12_800 for run in (wide, narrow, *own))


def test_a_table_that_cannot_keep_to_its_bytes_is_named():
    events = Events.from_arrays({"user": EVENTS.ids("user"), "day": np.zeros(4000, int)}, EVENTS.labels)
    results = compare(events, Settings(precisions=["fp32"], equal="bytes"))
    assert [run["over_budget"] for run in results["runs"]] == [[], ["day"]]
    assert "zch fp32 1x is over its budget of bytes for 'day'" in summary.text(results)


def test_seeds_give_paired_intervals():
    results = compare(EVENTS, Settings(precisions=["fp32"], seeds=3, batch_size=500))
    theirs, ours = ([run["auc"] for run in results["runs"][start::2]] for start in (0, 1))
    row = results["summary"][1]
    assert (row["auc_gain"] - row["auc_gain_ci95"], row["auc_gain"] + row["auc_gain_ci95"]) == pytest.approx(
        stats.ttest_rel(ours, theirs).confidence_interval()
    )
    assert f"{np.mean(ours):.4f} ±" in summary.text(results)


def test_a_users_own_method_is_run_under_its_name():
    def choosy(spec):
        return ZCHTable(spec, admission=lowprec.zch.MinCount(3))

    (run,) = runs(methods=[choosy])
    assert run["method"] == "choosy" and run["miss_rate"] > 0
    with pytest.raises(TypeError, match=r"must return a lowprec\.bench\.Table"):
        runs(methods=[lambda spec: torch.nn.Embedding(2, 2)])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives each run's own peak")
def test_peak_memory_is_each_runs_own():
    large, small = runs(methods=["modulo"], precisions=["fp32"], rows=[500_000, 100])
    assert large["added_memory_bytes"] > 0.9 * large["table_bytes"] > 4 * small["added_memory_bytes"]
    assert large["peak_memory_bytes"] > small["peak_memory_bytes"]


def test_runs_that_cannot_be_made_are_skipped_with_the_reason(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setitem(sys.modules, "lowprec.torchrec.managed_collision.baselines", None)
    names = ["torchrec-mpzch", "torchrec-sorted", "modulo"]
    results = compare(EVENTS, Settings(methods=names, precisions=["fp32"], optimizer="sgd", lr=1e6))
    assert not results["runs"]
    for words in ("cannot insert on CPU", "needs a working torchrec", "diverged"):
        assert words in summary.text(results)
    assert "does not fit" in compare(EVENTS, Settings(rows=[2**31 - 1], dim=4096))["skipped"][0]["reason"]


def test_a_column_with_no_ids_at_all_is_harmless():
    columns = {"user": EVENTS.ids("user"), "item": np.ma.masked_all(4000, int)}
    found = runs(Events.from_arrays(columns, EVENTS.labels), methods=["modulo", "zch-lru"], model="attention")
    assert [run["ranks"][0]["lookups"] for run in found] == [4000, 4000]


def test_settings_of_another_type_are_refused():
    with pytest.raises(TypeError, match=r"Settings or None, got dict"):
        compare(EVENTS, {"methods": ["zch"]})


def test_data_that_cannot_be_scored_is_refused():
    with pytest.raises(DataError, match="both positives and negatives"):
        compare(Events.from_arrays({"user": range(10)}, [0, 1] * 4 + [1, 1]))


_SHARDED = {"precisions": ["fp32"], "rows": [1000], "init_range": 1e-20, "model": "dlrm"}
_RETRIEVING = {"methods": ["zch"], "precisions": ["fp32"], "rows": [1000], "task": "retrieval", "lr": 0.1}
_RANK = f"""
import sys
import torch.distributed as dist
from lowprec.bench import Settings, compare, report, summary, synthetic

report.plots._svg = lambda draw, height: ""
dist.init_process_group("gloo", init_method=sys.argv[1], rank=int(sys.argv[2]), world_size=2)
print(summary.text(compare(synthetic(4000, users=150, items=100), Settings(**{_SHARDED}), out="out")))
compare(synthetic(4000, users=150, items=100), Settings(**{_RETRIEVING}), out="retrieval")
dist.destroy_process_group()
"""


def test_two_ranks_match_one_and_report_their_loads(tmp_path):
    command = [sys.executable, "-c", _RANK, (tmp_path / "store").as_uri()]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([*command, rank], cwd=tmp_path, env=environment, stdout=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    try:
        said = [rank.communicate(timeout=300)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]

    sharded = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    for two, one in zip(sharded, compare(EVENTS, Settings(**_SHARDED))["runs"], strict=True):
        for name in ("log_loss", "collision_rate", "insert_rate", "rows"):
            assert two[name] == pytest.approx(one[name], abs=1e-5)
        owners = np.concatenate([EVENTS.ids(name) % 2 for name in EVENTS.features])
        assert [load["lookups"] for load in two["ranks"]] == np.bincount(owners).tolist()
    (two,) = json.loads((tmp_path / "retrieval/results.json").read_text())["runs"]
    (one,) = compare(EVENTS, Settings(**_RETRIEVING))["runs"]
    assert two["insert_rate"] == one["insert_rate"]
    assert two["recall_at_20"] == pytest.approx(one["recall_at_20"], abs=0.08)  # the starting values differ
    assert "Each rank's load" in said[0]
    assert "Each rank's load" in (tmp_path / "out/report.html").read_text()
