"""A table's file and a delta's: every byte is checked, and a write is whole or absent."""

import errno
import itertools
import os
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lowprec
from lowprec import ZCHEmbedding, zch
from lowprec.io.formats import file as files
from tests.damage import damaged, handler_at_line, room_for
from tests.zch.support import WIDTH, assert_same, ints, snapshot, train, vectors

SAVED = Path(__file__).parents[1] / "saved"


def build(*ids):
    table = ZCHEmbedding(6, WIDTH, eviction=zch.LRU(), seed=0)
    optimizer = lowprec.optim.SGD(table.parameters(), lr=0.1, momentum=0.9, sparse_step=True)
    if ids:
        train(table, optimizer, ints(*ids))
    return table, optimizer


def saved(form, path, *ids):
    table, optimizer = build(*ids)
    table.save(path, optimizer) if form == "table" else zch.DeltaLog(table).next(path)
    return path.read_bytes()


@pytest.mark.parametrize("form", ["table", "delta"])
def test_random_damage_is_refused_and_changes_nothing(form, tmp_path):
    path, draw = tmp_path / "file", random.Random(0)
    raw, other = saved(form, path, 1, 2, 3), saved(form, path, 4, 5, 6)
    table, optimizer = build(7)
    load = table.apply_delta if form == "delta" else lambda path: table.load(path, optimizer)
    before = snapshot(table), optimizer.state[table.weight]["momentum_buffer"].clone()
    for _ in range(500):
        path.write_bytes(damaged(raw, other, draw))
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    assert_same((snapshot(table), optimizer.state[table.weight]["momentum_buffer"]), before)
    path.write_bytes(raw)
    load(path)
    assert vectors(table) == vectors(build(1, 2, 3)[0])


def test_no_bit_of_a_file_goes_unchecked(tmp_path):
    files.write(path := tmp_path / "file", {"ids": ints(1), "weight": torch.ones(3)})
    raw = path.read_bytes()
    flips = [(at, raw[at] ^ 1 << bit) for at in range(len(raw)) for bit in range(8)]
    padding = [(at, ord("\n")) for at in range(len(raw)) if raw[at] == ord(" ")]  # JSON reads both alike
    for at, byte in flips + padding:
        path.write_bytes(raw[:at] + bytes([byte]) + raw[at + 1 :])
        with pytest.raises(ValueError, match="damaged"):
            files.read(path)


def test_damage_to_the_checksums_names_cannot_pass_for_a_file_that_has_none(tmp_path):
    raw = saved("table", path := tmp_path / "file", 1)
    names = [(b'"xxh3"', b'"xxh4"'), (b'"lowprec.seal"', b'"lowprec.sea1"'), (b".seal 3", b".sea1 3")]
    for first, second in itertools.combinations(names, 2):
        path.write_bytes(raw.replace(*first).replace(*second).replace(b"_buffer", b"_buffet"))
        with pytest.raises(ValueError, match="damaged"):
            files.read(path)


def test_safetensors_and_lowprec_read_each_others_files(tmp_path):
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.bfloat16, torch.float16]
    tensors = {str(dtype): torch.arange(3).to(dtype) for dtype in (*dtypes, torch.float32, torch.float64)}
    tensors |= {"empty": torch.ones(0, 4), "scalar": torch.tensor(7), "é": torch.arange(6.0).view(2, 3).T}
    tensors["column"] = torch.arange(6).view(1, 6)[:, 2]
    files.write(tmp_path / "ours", tensors)
    assert_same(theirs := load_file(tmp_path / "ours"), tensors)
    for metadata in (None, {"format": "pt"}):
        save_file(theirs, tmp_path / "theirs", metadata)
        assert_same(files.read(tmp_path / "theirs"), tensors)


def test_the_saved_examples_of_file_format_2_open():
    """Synthetic: ids -1 and 2**62 started at 1, and had one step of 0.5. Never write them again."""
    table, served = ZCHEmbedding(3, 2, eviction=zch.LRU()), ZCHEmbedding(3, 2).eval()
    optimizer = lowprec.optim.RowwiseAdagrad(table.parameters())
    table.load(SAVED / "table_file_2.safetensors", optimizer)
    served.apply_delta(SAVED / "delta_file_2.safetensors")
    assert vectors(table) == vectors(served) == {-1: [0.5, 0.5], 2**62: [0.5, 0.5]}
    assert optimizer.state[table.weight]["sum"].tolist() == [1, 1, 0]


def test_a_newer_file_format_is_refused(tmp_path):
    with mock.patch.object(files, "_FORMAT", 4):
        saved("table", tmp_path / "file", 1)
    with pytest.raises(ValueError, match=r"file format 4.*upgrade"):
        build()[0].load(tmp_path / "file")


def test_a_failed_write_raises_oserror_and_leaves_only_the_old_file(tmp_path):
    raw, (table, _) = saved("table", path := tmp_path / "file", 1), build(2)
    log = zch.DeltaLog(table)
    for write in (table.save, log.next):
        with pytest.raises(OSError) as caught, room_for(200):
            write(path)
        assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(path.resolve()))
        assert os.listdir(tmp_path) == ["file"] and path.read_bytes() == raw
    assert log.next()["position"][1] == 0


def test_a_write_may_interrupt_another_at_any_line(tmp_path):
    path, outer, inner, seen = tmp_path / "file", {"a": ints(1)}, {"a": ints(2, 3)}, []

    def handler():
        files.write(path, inner)
        seen.append(files.read(path)["a"].tolist())

    for number in itertools.count():
        with handler_at_line(number, "formats/file.py", handler):
            files.write(path, outer)
        assert files.read(path)["a"].tolist() in ([1], [2, 3]) and os.listdir(tmp_path) == ["file"]
        if len(seen) == number:
            break
    assert seen == [[2, 3]] * number and number > 20


def test_a_file_that_is_replaced_while_it_is_read_is_not_called_damaged(tmp_path):
    files.write(path := tmp_path / "file", {"a": ints(1)})
    newer = [{"b": ints(2, 3)}]

    def replace_then_open(*arguments, **options):
        if newer:
            files.write(path, newer.pop())
        return safe_open(*arguments, **options)

    with mock.patch("safetensors.safe_open", replace_then_open):
        assert files.read(path)["b"].tolist() == [2, 3]
