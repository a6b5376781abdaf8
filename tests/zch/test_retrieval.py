"""Padding, lookups that insert nothing, ``sample`` and ``topk``."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import lowprec
from lowprec import ZCHEmbedding, ZCHEmbeddingBag
from lowprec.zch import LRU, TTL, MinCount
from tests.zch.support import held, ints, peak_of, vectors

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int4]


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("on_miss", ["zeros", "fallback", "error"])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_padding_is_left_out_as_in_torch(mode, on_miss):
    stock = nn.EmbeddingBag(4, 3, mode=mode, padding_idx=0)
    table = ZCHEmbeddingBag(3, 3, mode=mode, dtype=torch.float32, padding_idx=0, on_miss=on_miss)
    table.import_rows(torch.arange(4), stock.weight.detach())
    bags = torch.tensor([[1, 0, 0], [0, 0, 0], [3, 2, 0]])
    for each in (stock, table):
        each(bags).square().sum().backward()
        torch.optim.SGD(each.parameters(), lr=0.1).step()
    assert_close(table.eval()(bags), stock(bags))
    assert held(table) == {1, 2, 3}
    assert table.stats().items() >= {"hits": 3, "misses": 0}.items()


def test_a_pad_that_was_saved_with_a_row_loses_it():
    old, table = ZCHEmbedding(4, 3, eviction=LRU()), ZCHEmbedding(4, 3, eviction=LRU(), padding_idx=-1)
    old(ints(-1, 5))
    table.load_state_dict(old.state_dict())
    old.padding_idx = -1
    for each in (old, table):
        assert held(each) == {5} and not each(ints(-1)).any()


@pytest.mark.usefixtures("device")
def test_each_table_of_a_dict_has_its_own_pad():
    tables = lowprec.EmbeddingDict(
        {name: ZCHEmbedding(9, 3, padding_idx=pad) for name, pad in [("a", 0), ("b", None), ("c", 1)]}
    )
    found = tables(dict.fromkeys(tables, ints(0, 1, 2)))
    assert [held(table) for table in tables.values()] == [{1, 2}, {0, 1, 2}, {0, 2}]
    assert [(~own.any(1)).nonzero().flatten().tolist() for own in found.values()] == [[0], [], [1]]
    tables(dict.fromkeys(tables, ints(7)), insert=False)
    assert not any(7 in held(table) for table in tables.values())


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("policies", [{"eviction": LRU()}, {"eviction": TTL(1), "admission": MinCount(1)}])
def test_a_lookup_that_inserts_nothing_changes_nothing_but_trains_the_ids_held(policies):
    table = ZCHEmbedding(2, 3, dtype=torch.float32, **policies)
    start = table(ints(1, 2)).detach()
    before = table.state_dict()
    found = table(ints(2, 8, 9), insert=False)
    assert_close(table.state_dict(), before)
    assert not found[1:].any()
    found.sum().backward()
    torch.optim.SGD(table.parameters(), lr=1).step()
    assert_close(table.eval()(ints(1, 2)), start - torch.tensor([[0.0], [1]]))


def test_a_row_that_such_a_lookup_read_is_pinned():
    table = ZCHEmbedding(2, 3, eviction=LRU())
    table(ints(1, 2))
    _found = table(ints(1), insert=False)
    table(ints(3))
    assert held(table) == {1, 3}


@pytest.mark.usefixtures("device")
def test_samples_are_uniform_over_the_ids_held_and_follow_the_generator():
    table = ZCHEmbedding(5000, 2)
    with pytest.raises(ValueError, match="no ids"):
        table.sample(1)
    table(torch.arange(4000) * 3)
    table.remove(torch.arange(4000)[torch.arange(4000) % 200 != 7] * 3)
    ids, counts = table.sample(20_000, torch.Generator().manual_seed(0)).unique(return_counts=True)
    assert set(ids.tolist()) == held(table)
    assert (counts - 1000).abs().max() < 5 * 1000**0.5
    assert torch.equal(*(table.sample(9, torch.Generator().manual_seed(1)) for _ in range(2)))
    assert table.sample(0).shape == (0,)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width", [5, 64, 70])
def test_topk_is_that_of_a_matmul(dtype, width):
    table = ZCHEmbedding(900, width, dtype=dtype, init_range=(-1, 1), padding_idx=0)
    table(torch.arange(700) * 5)
    table.remove(torch.arange(0, 700, 3) * 5)
    for shape, k in [
        ((), 3),
        ((3,), 1),
        ((2, 5), 10),
        ((20,), table.num_ids),
        ((70,), 7),
        ((0,), 2),
        ((2,), 0),
    ]:
        queries, rows = torch.randn(*shape, width), table.export_rows()[1].float()
        scores, ids = table.topk(queries, k)
        assert_close(scores, (queries @ rows.T).topk(k).values, rtol=1e-5, atol=1e-4)
        assert_close(scores, (table.eval()(ids) * queries.unsqueeze(-2)).sum(-1), rtol=1e-5, atol=1e-4)
        assert table.contains(ids).all() and ids.sort().values.diff().all()


def test_topk_on_two_threads_makes_no_copy_of_the_table():
    table, queries = ZCHEmbedding(10**9, 64, dtype=torch.int8), torch.randn(64, 64)
    with torch.no_grad():
        table(torch.arange(300_000))
    expected = table.topk(queries, 10)
    torch.set_num_threads(2)
    assert_close(table.topk(queries, 10), expected, rtol=0, atol=0)
    assert peak_of(lambda: table.topk(queries, 10)) < 4e6


def test_bad_arguments_are_named():
    table = ZCHEmbedding(9, 4)
    table(ints(1, 2))
    before = vectors(table)
    for call, message in [
        (lambda: table.topk(torch.ones(4), 3), "only 2 ids"),
        (lambda: table.topk(torch.ones(5), 1), "width, 4"),
        (lambda: table.topk(ints(1, 2, 3, 4), 1), "floating-point"),
        (lambda: table.sample(-1), "n must be"),
        (lambda: ZCHEmbedding(9, 4, padding_idx=0.5), "padding_idx must be"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert vectors(table) == before


def test_insert_reaches_a_table_in_an_inner_dict_or_raises_before_any_lookup():
    table, ids = lowprec.ZCHEmbedding(4, 4), torch.arange(4)
    lowprec.EmbeddingDict({"outer": lowprec.EmbeddingDict({"a": table})})({"outer": {"a": ids}}, insert=False)
    with pytest.raises(TypeError, match=r"Sequential\.forward does not take insert"):
        lowprec.EmbeddingDict({"a": torch.nn.Sequential(table)})({"a": ids}, insert=False)
    assert table.num_ids == 0
