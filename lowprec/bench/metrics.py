"""Measures of quality, and intervals over seeds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

# For each task. Runs are compared by the first, and the first two are plotted.
QUALITY = {
    "click": ("auc", "normalized_entropy", "log_loss", "mae", "mse"),
    "retrieval": ("recall_at_20", "ndcg_at_20"),
}


def quality(logits: NDArray[Any], labels: NDArray[Any]) -> dict[str, float]:
    """Score predictions of labels, among which are both 0 and 1.

    Normalised entropy is the log loss over that of always predicting these labels' own rate.
    """
    loss, rate = float(log_losses(logits, labels).mean()), float(labels.mean())
    errors = np.exp(-np.logaddexp(0, -logits.astype(np.float64))) - labels
    return {
        "auc": auc(logits, labels),
        "normalized_entropy": -loss / (rate * math.log(rate) + (1 - rate) * math.log1p(-rate)),
        "log_loss": loss,
        "mae": float(np.abs(errors).mean()),
        "mse": float(np.square(errors).mean()),
    }


def log_losses(logits: NDArray[Any], labels: NDArray[Any]) -> NDArray[np.float64]:
    """Return each event's log loss."""
    return np.logaddexp(0, np.where(labels, -logits, logits).astype(np.float64))


def auc(scores: NDArray[Any], labels: NDArray[Any]) -> float:
    """Return the chance that a positive scores above a negative. A tie counts for half.

    >>> auc(np.array([0.1, 0.4, 0.4, 0.9]), np.array([0, 0, 1, 1]))
    0.875
    """
    negatives, positives = np.sort(scores[labels == 0]), np.sort(scores[labels != 0])
    twice = sum(int(np.searchsorted(negatives, positives, side).sum()) for side in ("left", "right"))
    return twice / (2 * len(negatives) * len(positives))


def interval(values: Sequence[float]) -> tuple[float, float | None]:
    """Return the mean, and the half-width of its 95% Student interval if there are several values."""
    if len(values) < 2:
        return values[0], None
    error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    return math.fsum(values) / len(values), _student(len(values) - 1) * error


def _student(freedom: int) -> float:
    # With t = sqrt(freedom) * tan(angle), the density is a power of cos(angle) on a finite range.
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(0.95, mass / mass[-1], edges[1:]))
