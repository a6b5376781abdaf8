import dataclasses
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import ndcg_score

from lowprec.bench import DataError, Events, RowTable, Settings, ZCHTable, compare, ranking, read, summary
from lowprec.bench.holdout import hold_out
from lowprec.bench.models import TwoTower
from lowprec.bench.ranking import ranking_quality
from lowprec.bench.settings import RECIPES
from lowprec.cli import main

_generator = np.random.default_rng(0)
USERS = _generator.integers(200, size=3000)
ITEMS = USERS % 20 * 20 + _generator.integers(20, size=3000)  # a user likes 20 of the 400
EVENTS = Events.from_arrays({"user": USERS, "item": ITEMS})
ONE = Settings(methods=["zch"], precisions=["bf16-sr"], epochs=3, lr=0.2, dim=16, batch_size=256)


def runs(events=EVENTS, **changes):
    return compare(events, dataclasses.replace(ONE, **changes))["runs"]


def pairs(lines):
    return set(map(tuple, lines.T.tolist()))


def by_sorting(scores, seen, wanted):
    recalls, ndcgs = [], []
    for user in {user for user, _ in wanted}:
        unseen = [item for item in range(scores.shape[1]) if (user, item) not in seen]
        hits = [(user, item) in wanted for item in sorted(unseen, key=lambda item: -scores[user, item])]
        recalls.append(sum(hits[:20]) / sum(hits))
        gain, best = (
            sum(hit / math.log2(place + 2) for place, hit in enumerate(order[:20]))
            for order in (hits, sorted(hits, reverse=True))
        )
        ndcgs.append(gain / best)
    return {"recall_at_20": np.mean(recalls), "ndcg_at_20": np.mean(ndcgs)}


@pytest.mark.parametrize("items", [12, 256, 700])
def test_recall_and_ndcg_are_those_of_a_full_sort(items, monkeypatch):
    monkeypatch.setattr(ranking, "_SCORES_AT_ONCE", 3000)
    generator = np.random.default_rng(items)
    left, right = (torch.from_numpy(generator.normal(size=(size, 4))) for size in (30, items))
    scores, draws = (left @ right.T).numpy(), generator.random((30, items))
    shares = np.maximum(np.linspace(-0.1, 0.3, 30), 0)[:, None] * (scores > -0.5)  # some users want nothing
    seen, wanted = np.stack(np.nonzero(draws > 0.7)), np.stack(np.nonzero(draws < shares))
    expected = by_sorting(scores, pairs(seen), pairs(wanted))
    assert ranking_quality(left, right, seen, wanted) == pytest.approx(expected)


def test_items_that_tie_share_their_places():
    generator = np.random.default_rng(1)
    left, right = (torch.tensor(generator.integers(-1, 2, (size, 3))).float() for size in (40, 300))
    is_wanted, nothing = generator.random((40, 300)) < 0.1, np.empty((2, 0), int)
    wanted = np.stack(np.nonzero(is_wanted))
    found = ranking_quality(left, right, nothing, wanted)
    assert found["ndcg_at_20"] == pytest.approx(ndcg_score(is_wanted, (left @ right.T).numpy(), k=20))
    assert ranking_quality(0 * left, right, nothing, wanted)["recall_at_20"] == pytest.approx(20 / 300)


def test_a_run_learns_the_training_events_alone_and_is_scored_on_its_tables():
    tables = []

    class Direct(RowTable):
        def __init__(self, spec):
            super().__init__(spec)
            self.trained = []
            tables.append(self)

        def insert(self, ids):
            self.trained += ids.tolist()

        def find(self, ids):
            return ids % self.num_rows

    events = Events.from_arrays({"user": USERS, "item": ITEMS}, times=-np.arange(3000), keep_ids=True)
    (run,) = runs(events, methods=[Direct], rows=[400])
    with torch.no_grad():
        left, right = (table.eval()(torch.arange(400)) for table in tables[-2:])
    assert sorted(tables[-2].trained) == sorted(3 * USERS[600:].tolist())
    everything = np.stack([USERS, ITEMS])
    seen = pairs(everything[:, 600:])
    right /= right.norm(dim=1, keepdim=True) ** 0.6
    expected = by_sorting((left @ right.T).numpy(), seen, pairs(everything[:, :600]) - seen)
    assert {name: run[name] for name in expected} == pytest.approx(expected)
    assert run["recall_at_20"] > 0.8


def test_the_loss_over_all_other_items_is_the_cross_entropy_of_their_scores():
    users, items = torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0))
    scores = F.normalize(users) @ (items / items.norm(dim=1, keepdim=True) ** 0.6).T / 0.15
    losses = TwoTower(6)(users, items, items, torch.eye(6, dtype=torch.bool))
    torch.testing.assert_close(losses, F.cross_entropy(scores, torch.arange(6), reduction="none"))


def test_ids_with_no_row_and_a_lone_item_leave_gradients_finite():
    vectors = torch.zeros(3, 2, 4, requires_grad=True)
    TwoTower(1)(*vectors, torch.tensor([[True, True], [False, True]])).sum().backward()
    assert vectors.grad.isfinite().all()


def test_each_precision_trains_at_its_own_rate():
    both = runs(precisions=["fp32", "int8"], lr={"fp32": 0.3})
    assert [run["lr"] for run in both] == [0.3, RECIPES["retrieval"].lr["int8"]]
    for run in both:
        assert runs(precisions=[run["precision"]], lr=run["lr"])[0]["ndcg_at_20"] == run["ndcg_at_20"]


def test_nothing_is_learned_from_noise():
    (run,) = runs(Events.from_arrays({"user": USERS, "item": np.random.default_rng(1).permutation(ITEMS)}))
    # Chance is 20 in about 390, with a standard deviation of 0.011 over 570 pairs.
    assert run["recall_at_20"] == pytest.approx(20 / 390, abs=0.04)


def test_a_log_with_no_time_holds_out_a_random_fifth():
    events = Events.from_arrays({"user": np.arange(1000) // 10, "item": np.arange(1000)})
    split = hold_out(events)
    assert "random" in split.rule and pairs(split.wanted) == pairs(hold_out(events).wanted)
    assert sorted([*split.training[1], *split.wanted[1]]) == list(range(1000))
    assert len(split.wanted[1]) == 200 and 400 < split.wanted[1].mean() < 600


def test_a_log_of_sessions_holds_out_the_end_of_each():
    steps = np.arange(1000)
    split = hold_out(Events.from_arrays({"user": steps // 10, "item": steps}, times=steps))
    assert "each user's" in split.rule and split.wanted[1].tolist() == steps[steps % 10 >= 8].tolist()


def test_only_positives_are_learned_and_sought_but_every_item_met_is_seen():
    users = np.ma.masked_equal([0, 0, 1, 9] + [0] * 12 + [0, 0, 0, 1], 9)
    items, labels = [0, 1, 2, 0] + [0] * 12 + [1, 2, 3, 0], [1, 0, 0, 1] + [1] * 12 + [1, 1, 0, 1]
    split = hold_out(Events.from_arrays({"user": users, "item": items}, labels, times=range(20)))
    assert (pairs(split.training), pairs(split.seen)) == ({(0, 0)}, {(0, 0), (0, 1), (1, 2)})
    assert pairs(split.wanted) == {(0, 2)}


@pytest.mark.parametrize("method", ["modulo", "zch-lru", "zch-ttl", "torchrec-sorted", "unbounded"])
def test_each_kind_of_method_is_scored_without_being_changed(method):
    if "torchrec" in method:
        pytest.importorskip("torchrec")
    events = Events.from_arrays({"user": USERS, "item": ITEMS}, keep_ids=True)  # so a tenth of them collide
    (run,) = runs(events, methods=[method], capacities=[0.9], epochs=2, ttl=3)
    assert run["recall_at_20"] > 0.2


def test_a_method_that_inserts_while_it_is_scored_is_refused():
    class Restless(ZCHTable):
        def train(self, mode=True):
            return self

    events = Events.from_arrays({"user": USERS, "item": np.arange(3000)})
    with pytest.raises(ValueError, match="Restless moved ids"):
        runs(events, methods=[Restless], epochs=1)


def test_a_run_that_diverges_is_skipped():
    results = compare(EVENTS, dataclasses.replace(ONE, optimizer="sgd", lr=1e38))
    assert not results["runs"] and "diverged" in summary.text(results)


@pytest.mark.parametrize(
    ("ids", "changes", "error", "message"),
    [
        ({"user": USERS}, {}, DataError, "needs two id columns"),
        ({"user": range(99), "item": range(99)}, {}, DataError, "nothing to score"),
        ({"user": USERS, "item": ITEMS}, {"task": "click"}, DataError, "has no labels"),
        ({"user": USERS, "item": ITEMS}, {"model": "dlrm"}, ValueError, "'dlrm' predicts labels"),
    ],
)
def test_what_retrieval_cannot_do_is_refused(ids, changes, error, message):
    with pytest.raises(error, match=message):
        runs(Events.from_arrays(ids), **changes)


def test_the_command_takes_a_file_with_no_labels_for_retrieval(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("user,item,note\n" + "".join(map("{},{},x\n".format, USERS, ITEMS)))
    arguments = f"bench {tmp_path}/log.csv --out {tmp_path}/out --precisions fp32 --epochs 1 --seeds 2"
    assert main(arguments.split()) == 0
    said, page = capsys.readouterr().out, (tmp_path / "out/report.html").read_text("utf-8")
    hashed, own = json.loads((tmp_path / "out/results.json").read_text())["summary"]
    assert own["recall_at_20_gain"] == pytest.approx(own["recall_at_20"] - hashed["recall_at_20"])
    for words in (f"{own['ndcg_at_20']:.4f} ±", "a seeded random fifth", "Columns not used"):
        assert words in said and words in page
    assert "Recall@20 (higher is better)" in page and "AUC" not in said + page


def test_on_gowalla_16_bit_zch_retrieves_better_than_modulo(real_data):
    events = read(real_data / "gowalla/checkins.csv")
    hashed, own = runs(events, methods=["modulo", "zch"], batch_size=4096, lr=0.1)
    assert own["recall_at_20"] > 1.2 * hashed["recall_at_20"] > 0.01


def test_on_the_published_gowalla_split_five_epochs_reach_three_quarters_of_mf_bpr(real_data):
    events = read(real_data / "gowalla/train.txt", test=real_data / "gowalla/test.txt")
    results = compare(events, Settings(methods=["zch"], precisions=["int8-sr"], epochs=5))
    sizes = [results["data"][name] for name in ("training_events", "scored_pairs", "scored_users")]
    assert sizes == [810_128, 217_242, 29_858]
    assert results["runs"][0]["recall_at_20"] > 0.75 * 0.1627
