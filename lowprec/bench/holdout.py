"""Which events a retrieval run trains on, and which it must find."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lowprec.bench.data import DataError, Events
from lowprec.bench.feed import ITEM, USER

_SEED = 0  # the same for all runs, as the events are
_LEAST_RETURNING = 0.1


class Holdout(NamedTuple):
    """Each array has a line of user codes and a line of item codes."""

    training: NDArray[np.int64]  # the positives that are not held out
    seen: NDArray[np.int64]  # the distinct pairs that are not held out, positive or not, sorted
    wanted: NDArray[np.int64]  # the distinct held-out positives that are scored, sorted
    rule: str  # what was held out, in words
    unscored: int  # the held-out events that give no pair in ``wanted``, or only one that another gives


def hold_out(events: Events) -> Holdout:
    """Set the test set aside, or else a fifth: the latest, or a random one where order means nothing."""
    features = list(events._features.values())
    if len(features) < 2:
        raise DataError(
            f"{events.name}: retrieval needs two id columns; name the user and the item with --ids"
        )
    users, items = features[USER].codes, features[ITEM].codes
    is_whole = (users >= 0) & (items >= 0)
    pairs = np.stack([users[is_whole], items[is_whole]]).astype(np.int64)
    is_positive = events.labels[is_whole] != 0
    if events.test_size:
        is_held, rule = np.flatnonzero(is_whole) >= len(events) - events.test_size, "the given test set"
    else:
        is_held, rule = _chosen(pairs[USER], events.has_time)
    held = events.test_size or int(is_held.sum())

    width = max(len(features[ITEM].counts), 1)
    keys = pairs[USER] * width + pairs[ITEM]
    training, seen = pairs[:, is_positive & ~is_held], np.unique(keys[~is_held])
    wanted = np.setdiff1d(keys[is_positive & is_held], seen)
    wanted = wanted[np.isin(wanted // width, training[USER])]
    if not len(wanted):
        raise DataError(
            f"{events.name}: retrieval has nothing to score, since no user has both a positive to train on "
            f"and a new item among the {held:,} held-out events; use more data, or check --ids"
        )
    seen, wanted = np.stack(np.divmod(seen, width)), np.stack(np.divmod(wanted, width))
    return Holdout(training, seen, wanted, rule, held - wanted.shape[1])


def _chosen(users: NDArray[Any], has_time: bool) -> tuple[NDArray[np.bool_], str]:
    is_late = np.arange(len(users)) >= len(users) * 4 // 5
    if not has_time:
        rule = "a seeded random fifth of the events, since they have no time"
        return np.random.default_rng(_SEED).permutation(is_late), rule
    if np.isin(users[is_late], users[~is_late]).sum() >= _LEAST_RETURNING * is_late.sum():
        return is_late, "the latest fifth of the events"
    # In a log of sessions, the latest events all belong to users whom training never met.
    order, counts = np.argsort(users, kind="stable"), np.bincount(users)
    later = np.empty(len(users), np.int64)  # how many of its user's events follow each
    later[order] = np.cumsum(counts)[users[order]] - 1 - np.arange(len(users))
    held = np.maximum(np.rint(counts / 5), counts > 1)
    return later < held[users], "the latest fifth of each user's events, since few users come back later"
