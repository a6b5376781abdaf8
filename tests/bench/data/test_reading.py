"""Each known format, and each way that people save a file, gives the clean data."""

import gzip
import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest

from lowprec.bench import DataError, read
from tests.bench.data.samples import (
    HEADER,
    ORDERED,
    RANDOM,
    ROWS,
    assert_is_the_clean_data,
    by_first_appearance,
    dated,
    lines,
    reviews,
    with_ids,
)

SAVED = {
    "MovieLens latest": lines(),
    "MovieLens 1M": lines("::", None),
    "MovieLens 100K": lines("\t", None),
    "MovieTweetings": lines("::", None, lambda u, i, r, t: (u, f"{i:07}", int(2 * r), t)),
    "gzip": gzip.compress(lines().encode()),
    "Amazon": gzip.compress(reviews("A{}".format).encode()),
    "JSON Lines with ids above 2^64": reviews(lambda n: 2**70 + n),
    "JSON Lines from Windows": ("\n" + reviews().replace("\n", "\r\n\r\n")).encode("utf-16"),
    "RecBole": lines("\t", ["user_id:token", "item_id:token", "rating:float", "timestamp:float"]),
    "other types": lines(",", ["user: int64", "item:string", "Rating:Double", "time:long"]),
    "dates, no header": lines(",", None, lambda u, i, r, t: (u, i, r, datetime.fromtimestamp(t, UTC))),
    "pipes": lines("|"),
    "spaces": lines("  "),
    "decimal commas": lines(";").replace(".", ","),
    "decimal commas, no header": lines(";", None).replace(".", ","),
    "Excel's separator line": "sep=;\n" + lines(";"),
    "BOM and CRLF": "\ufeff" + lines().replace("\n", "\r\n"),
    "CR": lines().replace("\n", "\r"),
    "UTF-16": lines("\t").encode("utf-16"),
    "Windows-1252": with_ids(lambda n: f"café{n}").encode("cp1252"),
    "loose header": lines(", ", [" USER ID", "Movie_Id ", "Rating", "TimeStamp"]),
    "blank rows": "\n" + lines().replace("0\n", "0\n\n,,,\n  \n"),
    "title": "Ratings, as exported, in full\n\n" + lines(";"),
    "title, no header": "Ratings\n" + lines("\t", None),
    "trailing separators": lines().replace("\n", ",\n"),
    "header twice": lines() + ",".join(HEADER),
    "quotes": lines(spell=lambda *row: [f'"{value}"'.replace(".", ",") for value in row]),
    "line breaks in quotes": lines(",", [*HEADER, "review"], lambda *row: (*row, '"so, ""good""\n\nreally"')),
    "ISO dates": dated("%Y-%m-%d %H:%M:%S"),
    "zones": lines(
        spell=lambda u, i, r, t: (
            u,
            i,
            r,
            datetime.fromtimestamp(t, timezone(timedelta(hours=u - 7))).isoformat(),
        )
    ),
    "day first": dated("%d.%m.%Y %H:%M"),
    "month first": dated("%m/%d/%y %I:%M %p"),
    "month names": dated("%b %d, %Y %H:%M:%S UTC", separator=";"),
    "as Twitter writes them": dated("%a %b %d %H:%M:%S +0000 %Y"),
    "short month names": dated("%d-%b-%y %H:%M"),
    "year first with slashes": dated("%Y/%m/%d %H:%M:%S.%f"),
    "UTF-16 with no BOM": lines().encode("utf-16-be"),
    "mixed line ends": lines().replace("\n", "\r\n", 9),
    "two files joined": "\ufeff" + lines().replace("0\n", f"0\n\ufeff{','.join(HEADER)}\n", 1),
    "some trailing separators": lines().replace("\n", ",,\n", 9),
    "spaces before quotes": lines(
        ",  ", spell=lambda *row: [f'"{value}"'.replace(".", ",") for value in row]
    ),
    "quoted tabs": lines("\t", [*HEADER, "review"], lambda *row: (*row, '"so\t""good""\nreally"')),
    "quoted fields between tabs": lines("\t", spell=lambda *row: [f'"{value}"' for value in row]),
    "plain quotes between tabs": lines(
        "\t", [*HEADER, "song"], lambda *row: (*row, ['"Pier', 'Lamp 7"'][row[0] % 2])
    ),
    "commas between tabs": lines("\t", [*HEADER, "seen"], lambda *row: (*row, "1,2,3,4,5,6,7")),
    "quoted spaces": lines(" ", [*HEADER, "title"], lambda *row: (*row, '"a long way"')),
    "day first, with a short year": dated("%d.%m.%y %H:%M"),
    "ids that start with a hash": with_ids("#{}".format),
    "apostrophes": with_ids(lambda n: f"'{n}" if n % 2 else f"{n}'"),
    "accents in two forms": with_ids(lambda n: RANDOM.choice(["\u00e9", "e\u0301"]) + str(n)),
    "thousands marks": lines(";", spell=lambda u, i, r, t: (u, i, r, f"{t:,}")),
    "pandas, with its index": lines(",", ["", *"0123"], lambda *row: (ROWS.index(row), *row)),
    "pandas, without": lines(",", list("0123")),
    "sparse ids": with_ids(lambda n: n * 10**6),
    "ids of some lengths that fit 64 bits": with_ids(lambda n: n * 10**17),
    "nanoseconds": lines(spell=lambda u, i, r, t: (u, i, r, 2**62 + t // 60)),
    "text ids": with_ids(lambda n: f"user {n}"),
    "hexadecimal ids": with_ids(lambda n: f"{n * 0x1E1:08x}"),
    "ids above 2^53": with_ids(lambda n: 2**60 + n),
    "ids above 2^64": with_ids(lambda n: 2**70 + n),
    "ids from a float column": with_ids(lambda n: RANDOM.choice([n, float(n)])),
    "Parquet": dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)),
    "typed Parquet": {
        "user": pa.array([2**63 + row[0] for row in ROWS], pa.uint64()),
        "item": pa.array([row[1].to_bytes(2) for row in ROWS]).dictionary_encode(),
        "rating": pa.array([row[2] for row in ROWS], pa.float32()),
        "time": pa.array([row[3] for row in ROWS], pa.timestamp("s", "UTC")),
    },
}


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_data(load, name):
    assert_is_the_clean_data(load(SAVED[name]))


def test_any_separator_can_be_named(load):
    for separator in ("\x01", "<>", "\u00a6"):
        assert_is_the_clean_data(load(lines(separator), separator=separator))


def test_a_line_that_counts_from_zero_is_a_header_or_a_row_as_the_user_says(load):
    text = "0,1,2\n5,6,1\n7,8,0\n"
    sizes = [len(load(text, ids=["1", "2"], header=header)) for header in (True, False)]
    assert sizes == [2, 3]
    assert len(load("0,1\n0,5\n1,4\n")) == 3


@pytest.mark.parametrize("step", [1, 1000, 10**9, 10**9 + 1, 0.5])
def test_times_of_any_range_are_sorted_with_ties_in_the_files_order(load, step):
    times = np.random.default_rng(0).integers(-20, 20, 300) * 10**8 * step + step
    events = load({"user": range(300), "item": range(300), "time": times}, keep_ids=True)
    assert events.ids("user").tolist() == sorted(range(300), key=times.__getitem__)


def test_gzipped_parquet_gives_the_clean_data(load, tmp_path):
    load(SAVED["Parquet"])
    assert_is_the_clean_data(load(gzip.compress((tmp_path / "data").read_bytes())))


def criteo_rows():
    generator = random.Random(1)
    return [
        [str(row % 2)]
        + [generator.choice(["", str(generator.randrange(-1, 5000))]) for _ in range(13)]
        + [generator.choice(["", "", f"{generator.getrandbits(32):08x}"]) for _ in range(26)]
        for row in range(30)
    ]


@pytest.mark.parametrize("end", [lambda line: line, str.rstrip, lambda line: line + "\t"])
def test_criteo_is_read_with_or_without_its_trailing_tabs(load, end):
    rows = criteo_rows()
    events = load("\n".join(end("\t".join(row)) for row in rows), keep_ids=True)
    assert events.labels.tolist() == [int(row[0]) for row in rows]
    for column in range(1, 14):
        np.testing.assert_array_equal(
            events.dense[f"I{column}"], [float(row[column] or "nan") for row in rows]
        )
    for column in range(1, 27):
        assert events.ids(f"C{column}").tolist() == [int(row[13 + column] or "-1", 16) for row in rows]


def test_criteos_unlabelled_file_is_refused(load):
    with pytest.raises(DataError, match="no labels"):
        load("\n".join("\t".join(row[1:]) for row in criteo_rows()))


def test_kuairand_is_sorted_by_its_finest_time_and_hides_other_feedback(load):
    header = ["user_id", "video_id", "date", "time_ms", "is_click", "is_like", "play_time_ms"]
    events = load(lines(",", header, lambda u, i, r, t: (u, i, 20220408, t * 1000, int(r >= 4), 0, 9)))
    assert_is_the_clean_data(events)
    assert "KuaiRand" in events.notes[0]
    assert not events.dense


def test_the_real_files_are_read_as_their_publishers_describe(real_data):
    for name, size, distinct in [
        ("movietweetings/ratings.dat", 100_000, [16_554, 10_506]),
        ("ml-latest-small/ratings.csv", 100_836, [610, 9_724]),
    ]:
        events = read(real_data / name)
        assert (len(events), [len(feature.counts) for feature in events._features.values()]) == (
            size,
            distinct,
        )
    assert list(read(real_data / "kuairand/kuairand_joined_sample.csv").features) == ["user_id", "video_id"]
    with pytest.raises(DataError, match="no rows"):
        read(real_data / "kuairand/log_header_only.csv")


def test_a_log_of_sessions_is_read_once_its_columns_are_named(load):
    log = lines(
        ",", None, lambda u, i, r, t: (f"s{u}", f"{datetime.fromtimestamp(t, UTC):%FT%T.000Z}", f"i{i}", "S")
    )
    with pytest.raises(DataError, match=r"column 2 holds dates.*--ids") as caught:
        load(log)
    assert "--positive" not in str(caught.value)
    events = load(log, ids=["1", "3"], time="2")
    assert (events.has_labels, events.has_time) == (False, True)
    assert events._features["column 3"].codes.tolist() == by_first_appearance(row[1] for row in ORDERED)


@pytest.mark.parametrize("rows", ["u1,i7\nu2,i8\nu3,i9\n", "ann,pen\nbo,ink\nann,ink\n"])
def test_a_first_row_of_words_is_not_taken_for_a_header(load, rows):
    assert len(load(rows, ids=["1", "2"])) == len(load("who,what\n" + rows, ids=["1", "2"])) == 3


@pytest.mark.parametrize(
    "text",
    [
        "user,item\n1,2\nUser,ITEM\n3,4\n5,6\n",
        "user item\n---- ----\n1 2\n\nuser item\n---- ----\n3 4\n5 6\n",
        " user | item\n------+------\n 1 | 2\n 3 | 4\n 5 | 6\n",
        "# user item\n1 2\n3 4\n5 6\n",
    ],
)
def test_headers_as_databases_and_numpy_write_them_are_no_events(load, text):
    assert len(load(text)) == 3
