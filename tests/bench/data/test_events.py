import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lowprec.bench import DataError, Events, synthetic
from lowprec.bench.data import events as module


def test_spreading_is_one_to_one_and_covers_the_range():
    ids = module.spread(np.arange(200_000), seed=3)
    assert len(np.unique(ids)) == len(ids)
    assert 0 <= ids.min() < 2**40 and 2**50 - 2**40 < ids.max() < 2**50
    # As many balls as bins leave 1/e of the bins empty, whether or not that is a power of two.
    for rows in (2**17, 100_003):
        assert len(np.unique(ids[:rows] % rows)) / rows == pytest.approx(1 - 1 / np.e, abs=0.005)
    assert not np.intersect1d(ids[:100], module.spread(np.arange(100), seed=4)).size


def test_columns_that_are_moved_to_disk_keep_their_values(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 7)
    generator = np.random.default_rng(0)
    ids, times = generator.integers(-20, 20, 100) * 2**55, generator.permutation(100)
    events = Events.from_arrays({"user": np.ma.masked_equal(ids, 0)}, times % 2, times=times, keep_ids=True)
    assert isinstance(events._features["user"].codes.base, np.memmap)
    assert events.ids("user").tolist() == [each or -1 for each in ids[np.argsort(times)]]
    assert sorted(events._features["user"].counts) == sorted(np.unique(ids[ids != 0], return_counts=True)[1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": {"user": [1.0, 2.0]}}, "integers or text, got float64"),
        ({"ids": {"user": ["a", None]}}, "mixed types"),
        ({"ids": {"user": [1]}}, "has shape"),
        ({"ids": {}}, "at least one"),
        ({"labels": [0, 5]}, "0 and 1"),
        ({"times": [1, np.nan]}, "none missing"),
        ({"dense": {"price": [1, np.inf]}}, "infinite"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        Events.from_arrays(**{"ids": {"user": [1, 2]}, "labels": [0, 1], **arguments})


def test_the_synthetic_stream_is_seeded():
    first, again, other = (module.fingerprint(synthetic(500, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_an_unknown_feature_gets_the_names_of_the_real_ones():
    with pytest.raises(KeyError, match="'user', 'item'; got 'movie'"):
        synthetic(10).ids("movie")


def test_the_synthetic_stream_has_a_long_tail_and_churn():
    steady, churning = (synthetic(20_000, users=100, churn=churn) for churn in (0, 2))
    counts = np.sort(steady._features["user"].counts)[::-1]
    assert np.polyfit(np.log(np.arange(1, 101)), np.log(counts), 1)[0] == pytest.approx(-1.05, abs=0.05)
    ids = churning.ids("user")
    assert 2**49 < ids.max() < 2**50
    assert not np.intersect1d(ids[:5000], ids[-4999:]).size


def test_an_items_past_clicks_predict_its_later_ones():
    events = synthetic(20_000, items=50, churn=0)
    codes, labels = events._features["item"].codes, events.labels
    rates = np.bincount(codes[:10_000], labels[:10_000]) / np.bincount(codes[:10_000])
    assert roc_auc_score(labels[10_000:], rates[codes[10_000:]]) > 0.6
