"""Choosing columns, and reading their ids, labels and numbers."""

import numpy as np
import pytest

from lowprec.bench import DataError, read
from tests.bench.data.samples import ROWS, assert_is_the_clean_data, lines, reviews, with_ids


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
    assert len(set(load(with_ids(lambda n: f"user {n}"), keep_ids=True).ids("userId"))) == len(
        {row[0] for row in ROWS}
    )
    with pytest.raises(DataError, match=r"line 3.*same 64-bit integer"):
        load(f"user,item,label\n-1,1,1\n{2**64 - 1},1,0", keep_ids=True)


def test_a_row_with_an_empty_id_is_kept_and_mentioned(load):
    events = load("user,item,label\n5,NA,yes\n,US,no\nNULL,,yes\n5,NA,no")
    assert events._features["user"].codes.tolist() == [0, -1, -1, 0]
    assert events._features["item"].codes.tolist() == [0, 1, -1, 0]
    assert events.labels.tolist() == [1, 0, 1, 0]
    assert any("'user' is empty in 2 rows" in note for note in events.notes)


def test_null_among_hexadecimal_ids_is_an_empty_id(tmp_path):
    (tmp_path / "log.csv").write_text(
        lines(spell=lambda u, i, r, t: ("NULL" if u == 3 else f"ab{u:06x}", i, r, t))
    )
    empty = sum(row[0] == 3 for row in ROWS)
    assert any(f"is empty in {empty} rows" in note for note in read(tmp_path / "log.csv").notes)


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


def test_typed_numbers_are_never_in_doubt(load):
    columns = {"user": [1, 2], "item": [1, 2], "rating": [4, 3.125]}
    records = '{"user": 1, "item": 1, "rating": 4}\n{"user": 2, "item": 2, "rating": 3.125}'
    for content in (columns, records):
        assert load(content).labels.tolist() == [1, 0]
        assert load(content, dense="rating").dense["rating"].tolist() == [4, 3.125]


def test_a_json_field_counts_however_late_it_first_comes(load):
    events = load(
        6 * reviews() + reviews().replace("{", '{"price": 4.125, ', 1), dense="price", file_order=True
    )
    assert np.flatnonzero(events.dense["price"] == 4.125).tolist() == [300]
