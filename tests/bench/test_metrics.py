import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as oracle

from lowprec.bench import metrics


@pytest.mark.parametrize("digits", [0, 6], ids=["many ties", "few ties"])
def test_quality_agrees_with_scikit_learn(digits):
    generator = np.random.default_rng(0)
    logits = generator.normal(-1, 2, 3000).round(digits).astype(np.float32)
    labels = (generator.logistic(size=3000) < logits).astype(np.uint8)
    chances = special.expit(logits.astype(np.float64))
    loss = oracle.log_loss(labels, chances)
    assert metrics.quality(logits, labels) == pytest.approx(
        {
            "auc": oracle.roc_auc_score(labels, logits),
            "log_loss": loss,
            "normalized_entropy": loss / oracle.log_loss(labels, np.full(3000, labels.mean())),
            "mae": oracle.mean_absolute_error(labels, chances),
            "mse": oracle.mean_squared_error(labels, chances),
        },
        rel=1e-10,
    )


def test_a_confident_mistake_costs_its_logit_and_does_not_overflow():
    assert metrics.quality(np.float32([-2000, -2000]), np.uint8([1, 0]))["log_loss"] == 1000


@pytest.mark.parametrize("count", [2, 3, 5, 30, 1000])
def test_intervals_agree_with_scipy(count):
    values = np.random.default_rng(count).normal(size=count)
    mean, half = metrics.interval(values.tolist())
    assert (mean - half, mean + half) == pytest.approx(stats.ttest_1samp(values, 0).confidence_interval())


def test_one_seed_gives_no_interval():
    assert metrics.interval([0.5]) == (0.5, None)
