"""The description says what was read, and all that was left out."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from tests.bench.data.samples import (
    HEADER,
    ORDERED,
    ROWS,
    assert_is_the_clean_data,
    dated,
    lines,
    reviews,
)


def test_every_row_that_is_left_out_is_mentioned(load):
    events = load("My ratings\n" + lines() + "\n,,,\n" + lines(), limit=60, file_order=True)
    assert events.labels.tolist() == [int(row[2] >= 4) for row in (ROWS + ROWS)[:60]]
    said = "\n".join(events.describe())
    for words in (
        "title: 'My ratings'",
        "Blank rows skipped: 2",
        "header skipped: 1",
        "first 60",
        "4 or more",
    ):
        assert words in said


@pytest.mark.parametrize(
    "content",
    [
        lines().replace("\n", "\n\n", 2) + "\n\n" + lines() + "1,2\n",
        "\n\n" + reviews() + "\n\n" + reviews() + "{",
    ],
    ids=["text", "JSON"],
)
def test_rows_past_the_limit_are_neither_counted_nor_found_at_fault(load, content):
    events = load(content, limit=50)
    assert_is_the_clean_data(events)
    assert [note for note in events.notes if "skipped" in note or "first" in note] == [
        "Blank rows skipped: 2.",
        "Only the first 50 rows were read.",
    ]


def test_a_limit_stops_at_the_end_of_a_row_of_several_lines(load):
    events = load(lines(",", [*HEADER, "review"], lambda *row: (*row, '"a\n\n""b""\nc"')), limit=7)
    assert len(events) == 7 and "Rows with a quoted field that runs over several lines: 7." in events.notes


def test_a_limit_is_mentioned_only_if_it_leaves_rows_out(load):
    for content in (
        lines() + "\n,,,\n",
        reviews() + "\n",
        dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)),
    ):
        for limit in (49, 50, 51):
            events = load(content, limit=limit)
            assert (len(events), "Only the first" in str(events.notes)) == (min(limit, 50), limit < 50)


_FIRST, _LAST = (datetime.fromtimestamp(ORDERED[end][3], UTC) for end in (0, -1))
_DATES = f"from {_FIRST:%Y-%m-%d %H:%M:%S} to {_LAST:%Y-%m-%d %H:%M:%S};"
_DAYS = f"({_FIRST:%Y-%m-%d} to {_LAST:%Y-%m-%d}, if Unix time in"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (lines(), f"from {ORDERED[0][3]} to {ORDERED[-1][3]} {_DAYS} s)"),
        (lines(spell=lambda u, i, r, t: (u, i, r, t * 10**9)), f"{_DAYS} ns)"),
        (lines(spell=lambda u, i, r, t: (u, i, r, t + 0.5)), f"{_DAYS} s)"),
        (lines(spell=lambda u, i, r, t: (u, i, r, u)), "from 1 to 14;"),
        (dated("%d/%m/%Y %H:%M:%S"), _DATES),
        (dated("%Y-%m-%dT%H:%M:%S%z", timezone(timedelta(hours=2))), _DATES),
    ],
    ids=["seconds", "nanoseconds", "fractions", "steps", "day first", "zoned"],
)
def test_the_description_gives_the_first_and_last_time_as_they_were_read(content, words, load):
    assert words in "\n".join(load(content).describe())


def test_the_description_names_no_flag_of_the_command(load):
    assert "--" not in "\n".join(load("user,item,label\n1,2,0\n3,4,1\n").describe())
