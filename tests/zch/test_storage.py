"""Tables in files. tests/zch/test_large.py shows that they give the bits of those in memory."""

import copy
import errno
import gc
import itertools
import multiprocessing
import os
import resource
import sys
import types
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch

import lowprec
from lowprec import ZCHEmbedding
from lowprec.tables.memory import disk, writeback
from lowprec.zch import LRU, MinCount
from tests.zch.support import WIDTH, assert_same, ints, open_files, snapshot, train, vectors

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they use Linux's limits and page cache")


def build(folder, capacity=10**9, width=WIDTH, **options):
    table = ZCHEmbedding(capacity, width, dtype=torch.float32, seed=0, storage=folder, **options)
    return table, lowprec.optim.Adam(table.parameters(), lr=0.1, sparse_step=True)


def contents(folder):
    return [path.read_bytes() for path in open_files(folder)]


@contextmanager
def files_of_at_most(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_rows_and_state_are_in_files_of_their_own_that_go_with_the_table(tmp_path):
    (table, optimizer), (other, _) = build(tmp_path), build(tmp_path)
    train(table, optimizer, ints(1, 2))
    twin = copy.deepcopy(table)
    table.grow(2 * 10**9, optimizer)
    train(table, optimizer, ints(1, 2))
    state = optimizer.state[table.weight]
    for tensor in (table.weight, state["exp_avg"], state["exp_avg_sq"], twin.weight):
        start = tensor[:2].detach().numpy().tobytes()
        assert sum(data.startswith(start) for data in contents(tmp_path)) == 1
    assert sorted(map(len, contents(tmp_path))) == [0] + [2**20] * 4
    del table, optimizer, other, twin, state, tensor, _
    gc.collect()
    assert not contents(tmp_path)


def test_a_file_is_no_larger_than_its_tables_capacity(tmp_path):
    table, page = build(tmp_path, 3, width=1024)[0], os.sysconf("SC_PAGE_SIZE")
    for capacity in (3, 300):
        table.grow(capacity)
        table(torch.arange(capacity))
        assert 0 <= len(*contents(tmp_path)) - capacity * 4096 < page


def test_the_files_have_no_names_so_a_killed_process_leaves_none(tmp_path):
    train(*(job := build(tmp_path, 10)), ints(1))
    assert (len(contents(tmp_path)), list(tmp_path.iterdir()), job[0].num_ids) == (3, [], 1)


def test_running_out_of_open_files_names_the_limit(tmp_path):
    before, tables = resource.getrlimit(resource.RLIMIT_NOFILE), [build(tmp_path, 10)]
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 5, before[1]))
    try:
        with pytest.raises(OSError, match="ulimit -n"):
            tables.extend(build(tmp_path, 10) for _ in range(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_full_disk_raises_before_anything_changes(tmp_path):
    table, optimizer = build(tmp_path / "rows", width=64, eviction=LRU(), admission=MinCount(1, counters=999))
    large, _ = build(None, width=64)
    many = torch.arange(10, 10_000)
    large(many)
    large.save(tmp_path / "large")
    train(table, optimizer, ints(1, 2))
    table.save(tmp_path / "before", optimizer)
    for call in (
        lambda: table(many),
        lambda: table.import_rows(many, torch.ones(len(many), 64)),
        lambda: table.load(tmp_path / "large"),
    ):
        with files_of_at_most(2**20), pytest.raises(OSError, match="storage needs") as caught:
            call()
        assert caught.value.errno == errno.EFBIG
        table.save(tmp_path / "after", optimizer)
        assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    train(table, optimizer, many)
    assert table.num_ids == len(many) + 2


def test_a_step_whose_state_finds_no_room_changes_no_parameter(tmp_path):
    (table, _), bias = build(tmp_path, 10), torch.nn.Parameter(torch.zeros(WIDTH))
    optimizer = lowprec.optim.Adam([bias, table.weight], sparse_step=True)
    (table(ints(1)) + bias).sum().backward()
    before = snapshot(table)
    with files_of_at_most(0), pytest.raises(OSError, match="storage needs"):
        optimizer.step()
    assert_same(snapshot(table), before)
    assert not bias.any()
    assert not any(optimizer.state.values())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_reads_each_ids_own_vector_or_misses_and_cannot_write(tmp_path):
    table, optimizer = build(tmp_path, 3, eviction=LRU())
    train(table, optimizer, ints(1, 2, 3))
    context = multiprocessing.get_context("fork")
    parent, child = context.Pipe()

    def work():
        torch.set_num_threads(1)
        child.recv()
        child.send(table.eval()(ints(1, 2, 3)).tolist())
        with pytest.raises(RuntimeError, match="belongs to the process"):
            table.train()(ints(7))
        table.weight.data[:2].fill_(9)

    worker = context.Process(target=work)
    worker.start()
    table.grow(4, optimizer)
    train(table, optimizer, ints(2, 3, 4, 5))  # 1 loses its row to 5
    own, before = vectors(table), contents(tmp_path)
    parent.send(None)
    assert parent.poll(60)
    assert parent.recv() == [[0] * WIDTH, own[2], own[3]]
    worker.join(60)
    assert worker.exitcode == 0
    assert contents(tmp_path) == before


def test_a_table_in_files_does_not_leave_them_quietly(tmp_path):
    table, _ = build(tmp_path, 10)
    table(ints(1))
    for call in (table.share_memory, lambda: ForkingPickler.dumps(table)):
        with pytest.raises(RuntimeError, match="cannot move to shared memory"):
            call()
    expected = table.weight.detach().bfloat16()
    table.bfloat16()
    assert expected.view(torch.uint8).numpy().tobytes() in b"".join(contents(tmp_path))
    with pytest.raises(TypeError, match="path of a folder"):
        build(True)


def test_pages_are_asked_for_together_only_when_some_are_missing(tmp_path, monkeypatch):
    table, _ = build(tmp_path, width=1024)  # a row is a page
    table(torch.arange(100))
    asked = []
    monkeypatch.setattr(disk, "_disk_use", lambda: (0, 0, 0))
    monkeypatch.setattr(disk._File, "madvise", lambda _, *call: asked.append(call[1:]))
    table(ints(0))
    asked.clear()
    table(ints(7, 50, 8, 7))
    assert not asked
    monkeypatch.setattr(disk._File, "has_cached", lambda *_: False)
    table.eval()(ints(7, 50, 8, 7, -1))
    if os.sysconf("SC_PAGE_SIZE") == 4096:
        assert asked == [(7 * 4096, 2 * 4096), (50 * 4096, 4096)]


@pytest.mark.parametrize("cause", ["size", "constant writes"])
def test_huge_pages_are_given_up_when_the_disk_would_suffer_and_no_row_is_lost(tmp_path, monkeypatch, cause):
    def has_huge_pages():
        start = f"\n{on_disk[0].weight.data_ptr():x}-"
        flags = Path("/proc/self/smaps").read_text().partition(start)[2].partition("VmFlags:")[2]
        return "hg" in flags.partition("\n")[0].split()

    def step(ids):
        for run in (on_disk, in_memory):
            train(*run, ids)

    if not Path("/sys/kernel/mm/transparent_hugepage").exists():
        pytest.skip("this kernel has no huge pages")
    monkeypatch.setattr(writeback, "changed_bytes_allowed", lambda: 2**40)
    on_disk, in_memory = build(tmp_path, 10**6, 256), build(None, 10**6, 256)
    for _ in range(12):
        step(torch.arange(4000))
    assert has_huge_pages()
    if cause == "size":
        monkeypatch.setattr(writeback, "changed_bytes_allowed", lambda: 2**24)
        step(torch.arange(8000))
    else:
        written = itertools.count(2**50, 2**22)
        monkeypatch.setattr(disk, "_disk_use", lambda: (0, 0, next(written)))
        monkeypatch.setattr(writeback, "_PATIENCE", 0)
        for _ in range(12):
            step(torch.arange(100))
    assert not has_huge_pages()
    step(torch.arange(4000))
    assert all(map(torch.equal, on_disk[0].export_rows(), in_memory[0].export_rows()))


def test_space_that_the_disk_plainly_lacks_is_refused_without_filling_it(monkeypatch, tmp_path):
    table, tries = ZCHEmbedding(2_000_000_000, 64, storage=tmp_path), []
    disk = types.SimpleNamespace(f_blocks=100, f_bfree=10, f_frsize=4096)
    monkeypatch.setattr(os, "fstatvfs", lambda _: disk)
    monkeypatch.setattr(os, "posix_fallocate", lambda *call: tries.append(call), raising=False)
    with pytest.raises(OSError, match="No space left"):
        table(torch.arange(1000))
    assert not tries and table.num_ids == 0
