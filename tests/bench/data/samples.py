"""Fifty synthetic ratings, and ways to spell them."""

import json
import random
from datetime import UTC, datetime

HEADER = ["userId", "movieId", "rating", "timestamp"]
RANDOM = random.Random(0)
ROWS = [
    (
        RANDOM.randrange(1, 15),
        RANDOM.randrange(1, 900),
        RANDOM.randrange(1, 11) / 2,
        1_600_000_000 + 86_400 * RANDOM.randrange(300) + 60 * RANDOM.randrange(3),
    )
    for _ in range(50)
]
ORDERED = sorted(ROWS, key=lambda row: row[3])


def lines(separator=",", header=HEADER, spell=lambda *row: row):
    rows = [spell(*row) for row in ROWS]
    return "".join(separator.join(map(str, row)) + "\n" for row in ([header] if header else []) + rows)


def dated(form, zone=UTC, separator=","):
    return lines(
        separator, spell=lambda u, i, r, t: (u, i, r, datetime.fromtimestamp(t, zone).strftime(form))
    )


def with_ids(form):
    return lines(spell=lambda u, i, r, t: (form(u), form(i), r, t))


def reviews(spell=lambda n: n):
    records = [
        {"overall": r, "reviewerID": spell(u), "asin": f"B{i:09}", "unixReviewTime": t}
        | ({"reviewText": 'so, "good"\n\u2028', "style": {"size": [1]}, "reviewTime": "x"} if u % 3 else {})
        for u, i, r, t in ROWS
    ]
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def with_line(number, line):
    own = lines().splitlines()
    own[number - 1] = line
    return "\n".join(own)


def by_first_appearance(values):
    numbers = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def assert_is_the_clean_data(events):
    assert events.labels.tolist() == [int(row[2] >= 4) for row in ORDERED]
    assert [feature.codes.tolist() for feature in events._features.values()] == [
        by_first_appearance(row[column] for row in ORDERED) for column in (0, 1)
    ]
