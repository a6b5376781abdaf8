"""A large table's file leaves out the rows that ids have left, and still resumes exactly."""

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding
from lowprec.io.formats import file as files
from lowprec.tables.memory import lazy, paging
from lowprec.zch import LRU, TTL, MinCount
from tests.zch.support import WIDTH, assert_same, snapshot, train, vectors

KEPT = torch.arange(3, 400, 10)
GONE = torch.arange(400)[torch.arange(400) % 10 != 3]


@pytest.fixture(autouse=True)
def _every_table_is_large(monkeypatch):
    monkeypatch.setattr(paging, "PAGED_BYTES", 0)
    monkeypatch.setattr(paging, "_PIECE_ELEMENTS", 200)


def ours(parameters):
    return lowprec.optim.Adagrad(parameters, lr=0.1, sparse_step=True, initial_accumulator_value=0.5)


def build(capacity=1000, optimize=ours, **options):
    table = ZCHEmbedding(capacity, WIDTH, **{"eviction": LRU(), "on_miss": "fallback", "seed": 1} | options)
    return table, optimize(table.parameters())


def thinned(*arguments, **options):
    table, optimizer = build(*arguments, **options)
    train(table, optimizer, torch.arange(400))
    table.remove(GONE)
    return table, optimizer


@pytest.mark.parametrize("capacity", [400, 1000])
@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({}, 40),
        ({"dtype": torch.int4, "eviction": TTL(9)}, 40),
        ({"optimize": torch.optim.Adam, "state_dtype": torch.bfloat16}, 40),
        ({"optimize": lambda each: torch.optim.SGD(each, momentum=0.5), "sparse": True}, 40),
        ({"optimize": lambda each: torch.optim.AdamW(each, weight_decay=9)}, None),  # it changes free rows
    ],
)
def test_a_file_has_only_the_rows_that_a_resume_needs(tmp_path, capacity, options, rows):
    first, second = thinned(capacity, **options), build(capacity, **options)
    for run, ids in ((first, KEPT), (second, torch.arange(500, 900))):
        train(*run, ids)
    first[0].save(tmp_path / "table", first[1])
    saved = files.read(tmp_path / "table")
    assert len(saved["vectors"]) == rows if rows else "row_numbers" not in saved
    second[0].load(tmp_path / "table", second[1])
    for run in (first, second):
        train(*run, torch.arange(0, 600, 3))
    assert_same(snapshot(second[0]), snapshot(first[0]))


def test_a_fallback_still_reads_what_a_dense_step_left_before_the_table_grew(tmp_path):
    (first, optimizer), (second, _) = (
        thinned(400, lambda each: torch.optim.AdamW(each, weight_decay=9)),
        build(),
    )
    train(first, optimizer, KEPT)
    first.grow(1000)
    first.save(tmp_path / "table")
    second.load(tmp_path / "table")
    assert_same(snapshot(second), snapshot(first))


def test_a_sketch_that_is_nearly_empty_is_saved_as_its_counters_in_use(tmp_path):
    (first, _), (second, _) = (build(10**9, admission=MinCount(3), on_miss="zeros") for _ in range(2))
    first(torch.cat([KEPT, KEPT, KEPT[:5]]))
    first.save(tmp_path / "table")
    assert (tmp_path / "table").stat().st_size < 5000  # the sketch has 32 MiB
    second.load(tmp_path / "table")
    assert second.metadata(KEPT)["sightings"][5:].tolist() == [2] * 35
    saved = files.read(tmp_path / "table")
    with pytest.raises(ValueError, match="not all in the sketch"):
        second.load({**saved, "admission_places": -saved["admission_places"]})


@pytest.mark.parametrize("capacity", [40, 41, 200])
def test_listed_rows_load_into_a_smaller_table_with_their_state(tmp_path, capacity):
    first, second = thinned(dtype=torch.float32), build(capacity, dtype=torch.float32)
    first[0].save(tmp_path / "table", first[1])
    with torch.inference_mode():
        build(capacity, dtype=torch.int8)[0].load(tmp_path / "table")
    second[0].load(tmp_path / "table", second[1])
    for run in (first, second):
        train(*run, KEPT)
    assert vectors(second[0]) == vectors(first[0])
    with pytest.raises(ValueError, match="holds 40 ids but capacity is 39"):
        build(39)[0].load(tmp_path / "table")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("row_numbers", lambda rows: rows.flip(0), "ascending"),
        ("row_numbers", lambda rows: rows - 4, "ascending"),
        ("row_numbers", lambda rows: rows[1:], "shape"),
        ("eviction_scores", lambda scores: scores[1:], "shape"),
        ("format_version", lambda version: version + 1, "upgrade"),
    ],
)
def test_a_bad_list_of_rows_is_refused(tmp_path, name, spoil, message):
    table, _ = thinned()
    table.save(tmp_path / "table")
    saved, before = dict(files.read(tmp_path / "table")), snapshot(table)
    with pytest.raises(ValueError, match=message):
        table.load(saved | {name: spoil(saved[name])})
    assert_same(snapshot(table), before)


def test_lazy_rows_read_as_the_tensors_that_they_stand_for():
    source, rows = torch.arange(600.0).view(100, 3, 2), torch.arange(1, 200, 2)
    gapped = torch.full((200, 3, 2), 7.0).index_copy(0, rows, source)
    for tensor, expected in [
        (lazy.spread(source, rows, 7), gapped),
        (lazy.picked(lazy.joined([gapped], gapped), rows.int()), source),
        (lazy.joined([source[:0], source[:30], source[:0], source[30:]], source), source),
    ]:
        for read in (
            torch.clone,
            lambda t: t[29:77],
            lambda t: t[5:5],
            lambda t: t.flatten(1)[rows[:50].flip(0)],
        ):
            assert type(read(tensor)) is torch.Tensor and torch.equal(read(tensor), read(expected))
        with pytest.raises(RuntimeError, match="cannot be written"):
            tensor.zero_()
