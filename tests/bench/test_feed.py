from collections import defaultdict

import numpy as np
import torch

from lowprec.bench import Events
from lowprec.bench.feed import Vocabulary, in_time_order
from lowprec.bench.ranks import Ranks


def steps(events, batch_size, history):
    vocabulary = Vocabulary(list(events._features.values()), 0, Ranks())
    return in_time_order(events, len(events), batch_size, history, vocabulary)


def test_a_history_is_the_users_last_likes_from_earlier_batches_only():
    generator = np.random.default_rng(0)
    users, items, labels = (generator.integers(most, size=90) for most in (4, 30, 2))
    columns = {"user": np.ma.masked_equal(users, 0), "item": np.ma.masked_equal(items, 0)}
    events, liked = Events.from_arrays(columns, labels, keep_ids=True), defaultdict(list)
    for step in steps(events, 16, 3):
        rows = range(step.start, step.start + len(step.labels))
        ids, places, size = step.lookups
        grid = torch.zeros(size, dtype=torch.int64).index_copy(0, places, torch.cat(ids))
        expected = [[users[row], items[row], *(liked[users[row]] + [0] * 3)[:3]] for row in rows]
        assert grid.view(5, -1).T.tolist() == expected
        assert step.has_history.tolist() == [[each != 0 for each in line[2:]] for line in expected]
        for row in rows:
            if labels[row] and users[row] and items[row]:
                liked[users[row]].insert(0, items[row])
    assert rows[-1] == 89


def test_numbers_are_squashed_and_empty_ones_are_zero():
    events = Events.from_arrays({"user": [1, 2, 3]}, [0, 1, 0], dense={"x": [np.e - 1, np.nan, 1 - np.e**2]})
    (step,) = steps(events, 8, 0)
    torch.testing.assert_close(step.dense, torch.tensor([[1.0], [0], [-2]]))
