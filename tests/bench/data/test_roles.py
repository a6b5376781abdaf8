"""Columns are told by their names and values. The rows are generated."""

import pytest

from lowprec.bench import DataError

# A header's letters say what its columns hold. Capitals are those that should be chosen.
VALUES = {
    "u": lambda n: 100 + n % 7,
    "i": lambda n: 500 + n % 11,
    "r": lambda n: 1 + n % 5,
    "b": lambda n: n % 2,
    "t": lambda n: 1_500_000_000_000 - n,
    "d": lambda n: f"2020-{12 - n // 10:02}-{28 - n % 10}",
    "s": lambda n: 45_000 - n,
    "n": lambda n: n,
    "f": lambda n: 30.25 + n / 8,
    "w": lambda n: ["view", "buy"][n % 2],
    "e": lambda n: "",
}


def table(header, kinds):
    rows = [",".join(str(VALUES[kind](n)) for kind in kinds.lower()) for n in range(60)]
    return "\n".join([header, *rows])


@pytest.mark.parametrize(
    ("header", "kinds"),
    [
        ("timestamp,visitorid,event,itemid,transactionid", "TUwIe"),
        ("t_dat,customer_id,article_id,price,sales_channel_id", "DUIfb"),
        ("t_dat,customer_id,article_id", "SUI"),
        ("review_id,user_id,business_id,stars,date", "nUIRD"),
        ("User-ID,ISBN,Book-Rating", "UIR"),
        ("InvoiceNo,StockCode,Quantity,InvoiceDate,CustomerID", "nIrDU"),
        ("event_time,event_type,product_id,category_id,price,user_id,user_session", "DwIrfUn"),
        ("order_id,product_id,add_to_cart_order,reordered", "UInb"),
        ("userID,artistID,weight", "UIn"),
        ("uid,sku,is_clicked,created_at", "UIBT"),
        ("anonUserId,parent_asin,avg_rating,release_date,play_time_ms", "UIrdn"),
        ("MEMBER NO,Track Name,Track ID,when", "UwID"),
        ("id_client,wine_id,category_id,score", "UIbR"),
        ("donor_id,item_id,target", "UIn"),
        ("", "UI"),
        ("", "UIT"),
        ("", "UDffI"),
    ],
)
def test_the_user_item_label_and_time_need_no_flags(load, header, kinds):
    events = load(table(header, kinds), keep_ids=True)
    has_time = any(kind in kinds for kind in "TDS")
    rows = range(60)[::-1] if has_time else range(60)
    assert [events.ids(name).tolist() for name in events.features] == [
        [VALUES[kind](n) for n in rows] for kind in "ui"
    ]
    is_positive = (lambda n: n % 5 >= 3) if "R" in kinds else VALUES["b"] if "B" in kinds else lambda n: 1
    assert events.labels.tolist() == [is_positive(n) for n in rows]
    assert events.has_time == has_time


@pytest.mark.parametrize(
    ("header", "kinds", "message"),
    [
        (
            "customer_id,visitor_id,item_id",
            "uni",
            "'customer_id'.*'visitor_id'.* the user; choose with --ids",
        ),
        ("user_id,product_id,article_id", "uni", "'product_id'.*'article_id'.* the item; choose with --ids"),
        ("user_id,wine_id,winery_id", "uni", "'wine_id'.*'winery_id'.* the item; choose with --ids"),
        ("user,item,order_date,ship_date", "uidd", "'order_date'.*'ship_date'.* choose with --time"),
        ("user,item,food_rating,service_rating", "uirr", "'food_rating'.*'service_rating'.* --label"),
        ("user,item,time,created_at", "uind", "'time'.*'created_at'.* choose with --time"),
        ("user,item,rating,user_rating", "uirr", "'rating'.*'user_rating'.* --label"),
        ("user_id,title,genre_id", "uwr", "cannot tell the user and item"),
        ("user_id,category_id,price", "uif", "cannot tell the user and item"),
    ],
)
def test_columns_that_could_each_be_meant_are_named_with_the_flag(load, header, kinds, message):
    with pytest.raises(DataError, match=message):
        load(table(header, kinds))


def test_the_plainest_name_wins_and_its_rival_is_mentioned(load):
    events = load(table("visitor_id,user_id,item_id", "nui"))
    assert events.features == ("user_id", "item_id")
    assert "The user is 'user_id'. To take 'visitor_id', pass --ids." in events.notes


def test_amazons_ratings_have_their_users_first_in_either_order(load):
    rows = [(f"A{n % 3:012}", f"B{n % 7:09}", str(1 + n % 5), str(1_500_000_000 + n)) for n in range(40)]
    plain = load("\n".join(map(",".join, rows)))
    swapped = load("\n".join(",".join((item, user, *rest)) for user, item, *rest in rows))
    assert swapped.features == plain.features == ("user", "item")
    assert (swapped.ids("user") == plain.ids("user")).all()


def test_dashes_under_the_header_are_no_event(load):
    assert len(load("user_id,item_id\n-------,-------\n1,2\n3,4")) == 2
