import gzip
import json
import random
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lowprec.bench import DataError, read
from lowprec.bench.data import ids as id_reading
from lowprec.bench.data import text as text_reading

HEADER = ["userId", "movieId", "rating", "timestamp"]
_random = random.Random(0)
ROWS = [
    (
        _random.randrange(1, 15),
        _random.randrange(1, 900),
        _random.randrange(1, 11) / 2,
        1_600_000_000 + 86_400 * _random.randrange(300) + 60 * _random.randrange(3),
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


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        path = tmp_path / "data"
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path, **options)

    return load


@pytest.fixture(params=[False, True], ids=["one block", "many blocks"])
def _any_block_size(request, monkeypatch):
    if request.param:
        monkeypatch.setattr(text_reading, "_BLOCK_CHARACTERS", 200)
        monkeypatch.setattr(id_reading, "_LEAST_ROWS", 4)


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
    "nanoseconds": lines(spell=lambda u, i, r, t: (u, i, r, 2**62 + t // 60)),
    "text ids": with_ids(lambda n: f"user {n}"),
    "hexadecimal ids": with_ids(lambda n: f"{n * 0x1E1:08x}"),
    "ids above 2^53": with_ids(lambda n: 2**60 + n),
    "ids above 2^64": with_ids(lambda n: 2**70 + n),
    "ids from a float column": with_ids(lambda n: _random.choice([n, float(n)])),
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


def test_gzipped_parquet_gives_the_clean_data(load, tmp_path):
    load(SAVED["Parquet"])
    assert_is_the_clean_data(load(gzip.compress((tmp_path / "data").read_bytes())))


BROKEN = {
    "line 40 has 3 fields": with_line(40, "1,2,3"),
    "line 40 has 5 fields": with_line(40, "1,2,3,5,1600000000"),
    "line 40: a quoted field is not closed": with_line(40, '1,"2,3,4'),
    "line 42, column 'rating': 'good' is not a number": with_line(40, "\n\n1,2,good,4"),
    "line 41, column 'rating': an empty field": with_line(39, '1,"a\nb",3,4\n1,2,,4'),
    "line 40, column 'rating': '45' is not on a": with_line(40, "1,2,45,4"),
    "line 40, column 'timestamp': an empty field": with_line(40, "1,2,3,"),
    "line 40, column 'timestamp': 'soon'": with_line(40, "1,2,3,soon"),
    "line 40, column 'userId': '1.15292E.18' is an id that was rounded": with_line(40, "1.15292E+18,2,3,4"),
    "line 152, column 'rating': '7' is above 5": lines() + 2 * lines(header=None) + "1,2,7,4",
    "line 52, column 'timestamp': '31/02/2021' is not a date": dated("%d/%m/%Y") + "1,2,3,31/02/2021",
    "line 2, .* '21/03/15' may have": "user,item,label,date\n1,2,0,21/03/15\n1,2,1,20/03/16",
    "'date'.*'time'.* choose with --time": "user,item,label,date,time\n1,2,0,20240101,1530",
    "line 2, .* in another order": "user,item,label,date\n1,2,0,01/02/2024\n1,2,1,02/01/2024",
    "line 3, .* thousands comma": "user;item;rating\n1;2;4\n1;2;4,125",
    "line 3, .* thousands point": "user;item;rating\n1;2;4\n1;2;4.125",
    "line 3, column 'click': '2' is not 0 or 1": "user,item,click\n1,2,0\n1,2,2",
    "line 1 looks like a row": "1,2,3,4\n" + lines(),
    "line 1 starts 3 columns with no header": "1,2,3\n4,5,1\n",
    "columns 3 .* and 4 .* choose with --label": "user,item,rating,click\n1,2,3,1",
    "cannot tell the user and item columns among 'a', 'b'": lines(header=list("abcd")),
    "line 40, .* a spreadsheet has rounded": with_line(40, "1,2,3,1.65000E+12"),
    "line 2, .* year last": dated("%d%m%Y"),
    "line 4, .* thousands point": "user;item;rating\n1;2;4\n1;2;NA\n1;2;4.125",
    "line 1 starts 3 columns": "alice,book,yes\nbob,pen,no",
    "line 51 is not one whole JSON object": reviews() + '{"overall": 5, "asin"',
    "line 1 is not one whole JSON object": json.dumps([{"user": 1, "item": 2}], indent=1),
    "line 1 is not one .* '# reviews'": "# reviews\n" + reviews(),
    "line 52, column 'overall': an empty field": reviews() + '\n{"reviewerID": 1, "asin": 2}',
    "line 51, column 'asin': it holds a list": reviews() + '{"asin": [2]}',
    "'item_id:token_seq' holds lists": "user_id:token\titem_id:token_seq\n1\t2 3",
    "holds the words 'view', 'buy'; .* --positive": "user,item,label\n1,2,buy\n1,3,view\n2,3,view",
    "libsvm": "1 3:1 10:0.5\n-1 4:1 11:1\n0\n+1 3:1 12:1e-3\n",
    "libsvm's": "# ranking\n2 qid:1 1:0.5 2:1 # a\n0 qid:1 1:0.1 3:1 # b\n",
    "libffm": "1\t0:3:1\t1:10:0.5\n0\t0:4:1\t1:11:1\n",
    "MIND": "1\tU1\t11/11/2019 9:05:58 AM\tN1 N2\tN3-1 N4-0\n2\tU2\t11/12/2019 6:11:30 PM\t\tN5-0 N3-1\n",
    "MIND's": "1\tU1\t11/11/2019 9:05:58 AM\tN1 N2\tN3 N4\n",
    "is empty": "\n\n",
    "no rows": ",".join(HEADER),
    "not text": b"PK\x03\x04\0\0\0\x08",
    "ended before": gzip.compress(lines().encode())[:-20],
    "Parquet magic bytes": b"PAR1 and nothing more",
    "row 2, column 'user': the id .* is a float": {"user": [1.0, 2.0**60], "item": [1, 2], "label": [0, 1]},
    "column 'item' holds list": {"user": [1], "item": [[1, 2]], "label": [0]},
}


@pytest.mark.usefixtures("_any_block_size")
@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_or_ambiguous_file_gets_one_line_that_names_the_place(load, message):
    with pytest.raises(DataError, match=message) as caught:
        load(BROKEN[message])
    assert "\n" not in str(caught.value)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(DataError, match="nothing: No such file"):
        read(tmp_path / "nothing")
    with pytest.raises(DataError, match="is a folder"):
        read(tmp_path)


def test_options_settle_what_is_ambiguous(load):
    dates = "user,item,label,date\n1,2,0,01/02/2024\n1,2,1,02/01/2024"
    assert load(dates, date_format="%m/%d/%Y").labels.tolist() == [0, 1]
    assert load(dates, date_format="%d/%m/%Y").labels.tolist() == [1, 0]
    prices = "user;item;label;price\n1;2;0;1,250\n1;2;1;"
    assert load(prices, dense=["price"], decimal=",").dense["price"][0] == 1.25
    assert load(prices, dense=["price"], decimal=".").dense["price"][0] == 1250


def test_columns_can_be_named_or_numbered(load):
    shuffled = {"spell": lambda u, i, r, t: (t, "x", r * 20, i, u)}
    named = lines(header=["At", "-", "Score", "Product name", "Who"], **shuffled)
    assert_is_the_clean_data(load(named, ids=["who", "product_name"], label="score", time="at", positive=80))
    assert_is_the_clean_data(
        load(lines(header=None, **shuffled), ids=["5", "4"], label="3", time="1", positive=80)
    )
    with pytest.raises(DataError, match="no column 'whom'; the columns are 'At'"):
        load(named, ids=["whom"], label="score")
    with pytest.raises(DataError, match="'Score' is given two parts"):
        load(named, ids=["who"], label="score", dense=["score"])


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
    ("texts", "expected"),
    [
        (["-1", "0", str(2**53 + 1), str(2**63 - 1)], [-1, 0, 2**53 + 1, 2**63 - 1]),
        ([str(2**63), str(2**64 - 2)], [-(2**63), -2]),
        (["0xFF", "12e45678", "10"], [255, 0x12E45678, 16]),
    ],
)
def test_kept_ids_keep_every_bit(load, texts, expected):
    events = load("user,item,label\n" + "".join(f"{text},1,1\n" for text in texts), keep_ids=True)
    assert events.ids("user").tolist() == expected


def test_kept_ids_are_never_merged(load):
    assert len(set(load(SAVED["text ids"], keep_ids=True).ids("userId"))) == len({row[0] for row in ROWS})
    with pytest.raises(DataError, match=r"line 3.*same 64-bit integer"):
        load(f"user,item,label\n-1,1,1\n{2**64 - 1},1,0", keep_ids=True)


def test_a_row_with_an_empty_id_is_kept_and_mentioned(load):
    events = load("user,item,label\n5,NA,yes\n,US,no\nNULL,,yes\n5,NA,no")
    assert events._features["user"].codes.tolist() == [0, -1, -1, 0]
    assert events._features["item"].codes.tolist() == [0, 1, -1, 0]
    assert events.labels.tolist() == [1, 0, 1, 0]
    assert any("'user' is empty in 2 rows" in note for note in events.notes)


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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(header=["0", "1", "2", "3"]), "could be a header or a row"),
        (lines(header=None, spell=lambda u, i, r, t: (u, i, r, u % 2)), "no timestamp"),
        (lines(header=None, spell=lambda u, i, r, t: (u, i, r, i / 4)), "no timestamp"),
        (lines(header=None, spell=lambda u, i, r, t: (u, t, i + 10, t)), "column 3, .* no ratings"),
        (lines(header=None, spell=lambda u, i, r, t: (u, r, u % 5, t)), "column 2 holds fractions"),
        (lines(header=None, spell=lambda u, i, r, t: (u, 20240101 + u, r, t)), "column 2 holds dates"),
    ],
)
def test_four_columns_that_only_look_like_ratings_are_refused(text, message, tmp_path):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(DataError, match=message):
        read(tmp_path / "log.csv")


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


def test_labels_may_be_words(load):
    def spell(u, i, r, t):
        return u, i, 7, ("buy" if r == 5 else "cart") if r >= 4 else ("pv" if r > 1 else "fav"), t

    taobao = lines(",", None, spell)
    named = lines(",", ["user", "item", "kind", "Event type", "time"], spell).replace("buy", "Buy", 1)
    assert_is_the_clean_data(load(taobao, positive="buy, cart"))
    assert_is_the_clean_data(load(named, positive=["buy", "cart"]))
    clicks = taobao.replace("pv", "click").replace("cart", "click").replace("fav", "click")
    assert len(load("1,2,3,click,4\n" + clicks, ids=["1", "2"], label="4", positive="buy")) == 51
    for positive, message in [
        (None, "words 'pv', .*'buy'"),
        (1, "words 'pv'"),
        ("buy,kart", "'kart'.*'cart'"),
    ]:
        with pytest.raises(DataError, match=message):
            load(taobao, positive=positive)
    with pytest.raises(DataError, match=r"line 51, .* an empty field is no label"):
        load(taobao + "1,2,3,,1600000000", positive="buy")
    with pytest.raises(ValueError, match="decimal point"):
        load(lines(), positive="3,5")
    with pytest.raises(DataError, match="--positive needs labels"):
        load("user,item\n1,2", positive=1)


def test_a_json_field_counts_however_late_it_first_comes(load):
    events = load(
        6 * reviews() + reviews().replace("{", '{"price": 4.125, ', 1), dense="price", file_order=True
    )
    assert np.flatnonzero(events.dense["price"] == 4.125).tolist() == [300]


def test_typed_numbers_are_never_in_doubt(load):
    columns = {"user": [1, 2], "item": [1, 2], "rating": [4, 3.125]}
    records = '{"user": 1, "item": 1, "rating": 4}\n{"user": 2, "item": 2, "rating": 3.125}'
    for content in (columns, records):
        assert load(content).labels.tolist() == [1, 0]
        assert load(content, dense="rating").dense["rating"].tolist() == [4, 3.125]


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


def test_a_limit_is_mentioned_only_if_it_leaves_rows_out(load):
    for content in (lines() + "\n,,,\n", reviews() + "\n", SAVED["Parquet"]):
        for limit in (49, 50, 51):
            events = load(content, limit=limit)
            assert (len(events), "Only the first" in str(events.notes)) == (min(limit, 50), limit < 50)


def test_null_among_hexadecimal_ids_is_an_empty_id(tmp_path):
    (tmp_path / "log.csv").write_text(
        lines(spell=lambda u, i, r, t: ("NULL" if u == 3 else f"ab{u:06x}", i, r, t))
    )
    empty = sum(row[0] == 3 for row in ROWS)
    assert any(f"is empty in {empty} rows" in note for note in read(tmp_path / "log.csv").notes)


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
