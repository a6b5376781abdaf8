"""Layouts that write a user or an item once, with all its events after it. All are generated."""

import json

import pytest

from lowprec.bench import DataError

pytestmark = pytest.mark.usefixtures("_any_block_size")

LISTS = {100 + user: [(11 * user + 17 * n) % 60 for n in range(user % 7)] for user in range(1, 40)}
PAIRS = [(user, item) for user, items in LISTS.items() for item in items]
SESSIONS = [
    {
        "session": user,
        "events": [
            {"aid": item, "ts": 1_650_000_000_000 - item, "type": "carts" if item % 2 else "clicks"}
            for item in items
        ],
    }
    for user, items in LISTS.items()
]


def lists(separator=" ", first=None, end="\n"):
    return "".join(
        f"{user}{first or separator}{separator.join(map(str, items))}{end}" for user, items in LISTS.items()
    )


def films(row=lambda user: f"{user},{1 + user % 5},2004-05-{1 + user % 28:02}"):
    return "".join(
        f"{film}:\n" + "".join(row(user) + "\n" for user in users) for film, users in LISTS.items()
    )


def pairs(events):
    return list(zip(*(events.ids(name).tolist() for name in events.features), strict=True))


@pytest.mark.parametrize(
    "content",
    [
        lists(),
        lists("\t"),
        lists(","),
        lists(";", end=";;\r\n\r\n"),
        lists("  ", end=" \n"),
        lists(first="\t"),
        "Training split\n\n" + lists(),
        "user_id item_ids\n" + lists(),
        lists().encode("utf-16"),
    ],
    ids=["spaces", "tabs", "commas", "spreadsheet", "loose", "tab after user", "title", "header", "UTF-16"],
)
def test_lightgcns_lists_give_an_event_for_each_item(load, content):
    events = load(content, keep_ids=True)
    assert pairs(events) == PAIRS
    assert "LightGCN" in events.notes[0] and "Lines of a user with no items: 5." in events.notes
    assert not events.has_labels and not events.has_time


@pytest.mark.parametrize(
    "content", ["1 5 6\n2 7 5\n3 5 8\n", "1 5\n2 7 5\n3 5 8 \n", "ann pen ink\nbo ink\n"]
)
def test_lists_that_could_be_a_table_need_the_flag(load, content):
    with pytest.raises(DataError, match="--grouped"):
        load(content.replace("ann pen ink\nbo ink", "ann pen ink\nann pen\nbo pen ink"))
    assert len(load(content, grouped=True)) == len(content.split()) - content.count("\n")


def test_a_table_whose_last_columns_may_be_empty_is_not_taken_for_lists(load):
    rows = [f"{n},{n + 50},{n % 2 or ''},{n % 4 // 3 or ''}\n" for n in range(40)]
    assert len(load("user,item,a,b\n" + "".join(rows))) == 40


@pytest.mark.parametrize(
    "content",
    [
        "".join(json.dumps(session) + "\n" for session in SESSIONS),
        {name: [session[name] for session in SESSIONS] for name in ("session", "events")},
    ],
    ids=["JSON Lines", "Parquet"],
)
def test_ottos_sessions_give_an_event_for_each_entry(load, content):
    expected = sorted(PAIRS, key=lambda pair: -pair[1])
    events = load(content, keep_ids=True, positive="carts")
    assert pairs(events) == expected and "OTTO" in events.notes[0]
    assert events.labels.tolist() == [item % 2 for _, item in expected]
    assert not load(content).has_labels
    assert pairs(load(content, keep_ids=True, file_order=True, limit=4)) == PAIRS[:4]


@pytest.mark.parametrize(
    "content",
    [films(), films().replace(",", ";").replace(":\n", ":;;\r\n"), "Ratings\n" + films().replace(",", "\t")],
    ids=["as published", "spreadsheet", "title and tabs"],
)
def test_the_netflix_prizes_ratings_belong_to_the_film_above_them(load, content):
    expected = sorted(((user, film) for film, user in PAIRS), key=lambda pair: pair[0] % 28)
    events = load(content, keep_ids=True)
    assert pairs(events) == expected and "Netflix" in events.notes[0]
    assert events.labels.tolist() == [int(1 + user % 5 >= 4) for user, _ in expected]


def test_the_netflix_prizes_files_without_ratings_are_positives(load):
    for row in (str, "{},2005-01-02".format):
        assert pairs(load(films(row), keep_ids=True)) == [(user, film) for film, user in PAIRS]


def test_a_limit_counts_events_and_not_lines(load):
    for content in (lists(), films()):
        events = load(content, limit=20)
        assert len(events) == 20 and "Only the first 20 rows were read." in events.notes


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (films() + "7,3\n", f"line {len(LISTS) + len(PAIRS) + 1} is neither a film nor 3 fields"),
        (films() + "7,good,2004-05-06\n", f"line {len(LISTS) + len(PAIRS) + 1}, column 'rating': 'good'"),
        (lists(",") + "7,3,,4\n", "line 40 has an empty field"),
        (json.dumps(SESSIONS[0]) + '\n{"session": 1, "events": 5}', "line 2: 'events' is no list"),
    ],
    ids=["short", "word", "gap", "no list"],
)
def test_a_broken_line_is_named(load, content, message):
    with pytest.raises(DataError, match=message):
        load(content)
