"""A seeded, synthetic click stream."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowprec.bench.data.events import Events, Feature, spread

_ZIPF = 1.05
_RANK = 4


def synthetic(
    events: int = 100_000, *, users: int = 20_000, items: int = 10_000, churn: float = 1.0, seed: int = 0
) -> Events:
    """Return clicks of users on items, with Zipf ids over 2**50 and a planted signal.

    Each id has a hidden bias and a hidden vector. A click's log-odds are the two biases plus the
    product of the two vectors.

    Args:
        events: How many to make.
        users: How many users are active at one time.
        items: How many items are.
        churn: How many times, in the course of the stream, each of them gives way to a new id.
        seed: Decides everything.

    >>> stream = synthetic(1000)
    >>> len(stream), stream.features
    (1000, ('user', 'item'))
    """
    for name, count in {"events": events, "users": users, "items": items}.items():
        if not isinstance(count, int | np.integer) or count < 1:
            raise ValueError(f"{name} must be a whole number, 1 or more; got {count!r}")
    if not 0 <= churn < math.inf:
        raise ValueError(f"churn must be a finite number, 0 or more; got {churn!r}")
    generator = np.random.default_rng(seed)
    features = {
        "user": _column(generator, events, users, churn),
        "item": _column(generator, events, items, churn),
    }

    def hidden(feature: Feature) -> NDArray[np.float32]:
        return generator.standard_normal(len(feature.counts), np.float32)[feature.codes]

    user, item = features.values()
    logits = 0.8 * (hidden(user) + hidden(item)) - 0.5
    for _ in range(_RANK):
        logits += 0.5 * hidden(user) * hidden(item)
    labels = (generator.logistic(size=events) < logits).astype(np.uint8)
    note = (
        f"Generated with seed {seed}: Zipf({_ZIPF}) ids over 2^50, {users:,} users and {items:,} items "
        f"active at a time, churn {churn:g}. Labels are drawn from a planted factor model."
    )
    return Events("Synthetic click stream", labels, features, notes=(note,))


def _column(generator: Any, events: int, active: int, churn: float) -> Feature:
    weights = np.arange(1, active + 1) ** -_ZIPF
    places = generator.choice(active, events, p=weights / weights.sum())
    # Each place in the ranking changes hands at its own moments.
    holders = (np.linspace(0, churn, events) + generator.random(active)[places]).astype(np.int64)
    distinct, codes = np.unique(holders * active + places, return_inverse=True)
    feature = Feature.of(codes, len(distinct), None)
    return dataclasses.replace(feature, kept=spread(np.arange(len(distinct)), int(generator.integers(2**62))))
