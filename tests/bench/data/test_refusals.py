"""A broken or ambiguous file is refused, in one line that names the place."""

import gzip
import json

import pytest

from lowprec.bench import DataError, read
from tests.bench.data.samples import (
    HEADER,
    dated,
    lines,
    reviews,
    with_line,
)

BROKEN = {
    "line 40 has 3 fields": with_line(40, "1,2,3"),
    "line 40 has 5 fields": with_line(40, "1,2,3,5,1600000000"),
    "line 40: a quoted field is not closed": with_line(40, '1,"2,3,4'),
    "line 3: a quoted field is not closed": 'user,item,title\n1,2,a\n1,3,"b\n1,4,c\n',
    "line 2: a quoted field is not closed": 'user,item,title\n1,3,"b\n1,4,c\n1,5,"d" e\n1,6,f\n',
    "line 4, .* 'Total' starts a row of totals": "user,item\n1,2\n3,4\nTotal,6\n",
    "line 3, .* '1/31/2024' is not a date like": "user,item,date\n1,2,31/1/2024\n1,2,1/31/2024",
    "line 2, .* known form of date": "user,item,date\n1,2,31 Jan 2024 10:00 IST",
    "line 2, column 'when': an empty field": "user,item,when\n1,2,\n" + 9 * "1,2,2024-01-31\n",
    "line 2: a quote mark opens a field .* up to 4": 'user,item,title\n1,2,"Odd\n1,3,b\n14,4,12"\n1,5,c\n',
    "header comes again with its columns in another order": "user,item\n1,2\n3,4\nitem,user\n5,6\n",
    "line 4, .* starts a footer": "user item\n1 2\n3 4\n(2 rows)\n",
    "'item' holds lists of ids": 'user,item\n1,"[1, 2]"\n2,"[3]"\n3,"[4, 5, 6]"\n',
    "found no separator": "user\n1\n2\n",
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


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (lines(header=list("0123"), spell=lambda u, i, r, t: (u, i, u % 5, i)), "could be a header or a row"),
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


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["2017-07-14-03-52-00", "2017-07-14-03-10-00"], "--date-format"),
        (["21.03.2019 13.45", "21.03.2019 13.10"], "--date-format"),
        (["310118", "010218"], "year last"),
        (["1500000001", "1500000000000"], "in ms, but others are in s"),
    ],
)
def test_times_that_would_be_sorted_wrongly_are_refused(load, times, message):
    with pytest.raises(DataError, match=message):
        load("\n".join(["user,item,date", *(f"1,2,{time}" for time in times)]))


def test_lists_beside_pandas_index_are_refused(load):
    with pytest.raises(DataError, match="pandas' index"):
        load(",0,1,2\n0,7,1,2\n1,8,3,\n2,9,4,5\n", grouped=True)
