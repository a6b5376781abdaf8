"""A checkpoint's folder: every byte is checked, and a save is whole or absent."""

import contextlib
import errno
import itertools
import os
import random
import shutil
import sys
import tarfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import lowprec
from lowprec.distributed.ranks import Ranks, default_device
from lowprec.torchrec import load, save, shard
from tests.damage import damaged, handler_at_line, room_for
from tests.torchrec.processes import on_ranks
from tests.torchrec.samples import by_id, everywhere

FILES = ["manifest.lowprec", "rank-0.safetensors", "rank-1.safetensors"]


def build(value):
    """Return a model in which the ids 0 to 7, and the dense weights, all hold ``value``."""
    model = nn.Sequential(lowprec.ZCHEmbedding(20, 2, seed=0), nn.Linear(2, 1, bias=False))
    model[0].import_rows(torch.arange(8), torch.full((8, 2), value))
    nn.init.constant_(model[1].weight, value)
    return shard(model) if dist.is_initialized() else model


def values(model):
    table, head = getattr(model, "module", model)
    return {*table.eval()(torch.arange(8)).view(-1).tolist(), *head.weight.view(-1).tolist()}


def unpacked(name, folder):
    with tarfile.open(Path(__file__).with_name(name)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def spoil(folder, others, draw):
    file, second = (folder / name for name in draw.sample(sorted(os.listdir(folder)), 2))
    other, kind = draw.choice(others), draw.randrange(9)
    theirs = other / file.name if (other / file.name).exists() else others[0] / FILES[1]
    if kind == 0:
        file.unlink()
    elif kind == 1:
        shutil.copy(theirs, file)
    elif kind == 2 and (folder / ".metadata").exists():
        shutil.copy(theirs, folder / "__2_0.distcp")
    elif kind == 3:
        first_bytes = file.read_bytes()
        shutil.copy(second, file)
        second.write_bytes(first_bytes)
    else:
        file.write_bytes(damaged(file.read_bytes(), theirs.read_bytes(), draw))
    if draw.random() < 0.2:  # as if it were format 1
        (folder / "manifest.lowprec").unlink(missing_ok=True)


@on_ranks(2)
@pytest.mark.parametrize("format", [2, 3])
def test_random_damage_raises_on_every_rank_before_any_pickle_is_loaded(tmp_path, format):
    good, bad, model, draw = tmp_path / "good", tmp_path / "bad", build(3.0), random.Random(0)
    save(good, build(1.0))
    save(tmp_path / "other", build(2.0))
    others = [tmp_path / "other", unpacked("format_1.tar.xz", tmp_path / str(dist.get_rank())) / "zch"]
    assert sorted(os.listdir(good)) == FILES
    source = good if format == 3 else unpacked("folder_2.tar.xz", tmp_path / f"old {dist.get_rank()}")
    for _ in range(75):
        dist.barrier()
        if dist.get_rank() == 0:
            shutil.rmtree(bad, ignore_errors=True)
            spoil(shutil.copytree(source, bad), others, draw)
        dist.barrier()
        refusal = pytest.raises((ValueError, FileNotFoundError), match=r"damaged|no finished")
        with (
            mock.patch("lowprec.io.formats.folder._contents") as new,
            mock.patch("pickle.load") as old,
            refusal,
        ):
            load(bad, model)
        assert not new.called and not old.called
    assert values(model) == {3}
    (good / "notes.txt").write_text("a file of the user's")
    load(good, model)
    assert values(model) == {1}


@on_ranks(2)
def test_each_copy_of_a_folder_is_checked_whole_and_all_must_be_of_one_save(tmp_path):
    model, own = build(3.0), tmp_path / str(dist.get_rank())
    save(tmp_path / "good", build(1.0))
    save(tmp_path / "other", build(2.0))
    for name in FILES:
        shutil.copytree(tmp_path / "good", own, dirs_exist_ok=True)
        if dist.get_rank():
            (own / name).write_bytes((own / name).read_bytes() + b"\0")
        with pytest.raises(ValueError, match="damaged"):
            load(own, model)
    with pytest.raises(ValueError, match="different checkpoints"):
        load(tmp_path / ("good", "other")[dist.get_rank()], model)
    with pytest.raises(OSError, match="all must share"):
        save(own / "new", model)
    assert values(model) == {3} and not (own / "new").exists()


@on_ranks(2)
def test_a_write_that_fails_on_one_rank_raises_oserror_on_all_and_leaves_nothing(tmp_path):
    model, path = build(1.0), tmp_path / "runs" / "step"
    (tmp_path / "runs").mkdir(exist_ok=True)
    full = OSError(errno.ENOSPC, "No space left on device")
    failures = [mock.patch("safetensors.serialize_file", side_effect=full)]
    failures += [mock.patch(name, side_effect=full) for name in ("os.fsync", "pathlib.Path.replace")]
    failures += [mock.patch("lowprec.io.formats.file.sync_folder", side_effect=full)]
    for rank, failure in [*((0, each) for each in failures), (1, failures[1])]:
        with (
            pytest.raises(OSError) as caught,
            failure if dist.get_rank() == rank else contextlib.nullcontext(),
        ):
            save(path / "deeper", model)
        assert everywhere(caught.value.errno) == [errno.ENOSPC] * 2 and not os.listdir(path.parent)
    save(path, model)


def test_a_failed_write_keeps_its_error_while_another_rank_removes_the_folder(tmp_path):
    with contextlib.ExitStack() as later:

        def fail(*_):
            later.enter_context(mock.patch("pathlib.Path.glob", side_effect=FileNotFoundError))
            raise OSError(errno.ENOSPC, "No space left on device")

        with mock.patch("safetensors.serialize_file", fail), pytest.raises(OSError) as caught:
            save(tmp_path / "step", nn.Linear(1, 1))
    assert caught.value.errno == errno.ENOSPC and not os.listdir(tmp_path)


@pytest.mark.parametrize("size", [0, 1000, 3000, 100_000])
def test_a_full_disk_raises_oserror_and_leaves_the_users_files(tmp_path, size):
    model = nn.Linear(300, 300)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(OSError) as caught, room_for(size):
        save(tmp_path, model)
    assert caught.value.errno == errno.EFBIG and os.listdir(tmp_path) == ["notes.txt"]


def test_a_save_may_interrupt_another_to_the_same_folder(tmp_path):
    outer, inner, handled = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False), []

    def attempt(model):
        with contextlib.suppress(FileExistsError):
            save(path, model)
            return model.weight.item()

    for number in itertools.count():
        path = tmp_path / str(number)
        with handler_at_line(number, "formats/folder.py", lambda: handled.append(attempt(inner))):
            first = attempt(outer)
        if len(handled) == number:
            break
        load(path, loaded := nn.Linear(1, 1, bias=False))
        assert {first, handled[-1]} == {loaded.weight.item(), None} and len(os.listdir(path)) == 2
    assert number > 50


def test_an_exit_in_the_middle_of_a_save_is_still_an_exit(tmp_path):
    with pytest.raises(SystemExit), handler_at_line(150, "formats/file.py", sys.exit):
        save(tmp_path / "new", build(1.0))
    assert not os.listdir(tmp_path)


def test_a_save_clears_away_one_that_was_killed(tmp_path):
    (tmp_path / ".lowprec-partial-0").mkdir()
    for name in (".lowprec-partial-0/__0_0.distcp", "__0_0.distcp", "rank-1.safetensors"):
        (tmp_path / name).write_text("unfinished")
    save(tmp_path, build(1.0))
    load(tmp_path, model := build(2.0))
    assert values(model) == {1} and len(os.listdir(tmp_path)) == 2


def test_a_saved_example_of_folder_format_2_opens(tmp_path):
    """Two ranks wrote it, from ``build(0.5)``. Never write it again."""
    model = build(1.0)
    assert load(unpacked("folder_2.tar.xz", tmp_path), model) == {"step": 3}
    assert values(model) == {0.5}


@on_ranks(1, 2)
@pytest.mark.parametrize(("name", "first"), [("shortened", 0), ("listed", 16)])
def test_a_saved_example_of_a_large_table_opens(tmp_path, name, first):
    """Two ranks wrote these from a billion int8 rows. Never write them again.

    Each looked up the ids below 20, which had vectors of 1, and row-wise Adagrad took a step of 0.5.
    The second table had ``MinCount``. Its ids below 16 were then removed, and id 99 was seen once.
    """
    path = unpacked("large_tables.tar.xz", tmp_path / str(dist.get_rank())) / name
    admission = lowprec.zch.MinCount(2, counters=1000) if first else None
    model = shard(nn.Sequential(lowprec.ZCHEmbedding(20, 2, eviction=lowprec.zch.LRU(), admission=admission)))
    table, optimizer = model.module[0], lowprec.optim.RowwiseAdagrad(model.parameters())
    load(path, model, optimizer)
    assert by_id(table, table.weight) == {id: [0.5, 0.5] for id in range(first, 20)}
    assert by_id(table, optimizer.state[table.weight]["sum"]) == dict.fromkeys(range(first, 20), 1)
    if first and dist.get_world_size() == 2:
        assert sum(everywhere(table.metadata(torch.tensor(99))["sightings"].item())) == 1
    frozen = lowprec.freeze(nn.Sequential(lowprec.ZCHEmbedding(1, 2)), checkpoint=path)
    assert frozen(torch.arange(20))[:, 0].tolist() == [0] * first + [0.5] * (20 - first)


def test_a_newer_folder_format_and_a_url_are_refused(tmp_path, monkeypatch):
    with mock.patch("lowprec.io.formats.manifest.FORMAT", 4):
        save(tmp_path, build(1.0))
    with pytest.raises(ValueError, match=r"folder format 4.*upgrade"):
        load(tmp_path, build(1.0))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="in the file system"):
        save("memory://run", build(1.0))


@pytest.mark.parametrize(
    ("backends", "bound", "expected"),
    [
        ("cuda:nccl", None, "cuda:3"),
        ("cpu:gloo,cuda:nccl", None, "cuda:3"),
        ("cuda:nccl", torch.device("cuda:1"), "cuda:1"),
        ("cpu:gloo,cuda:gloo", None, "cpu"),
    ],
)
def test_the_default_device_is_cuda_in_any_group_that_has_nccl(monkeypatch, backends, bound, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda _: backends)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert default_device(mock.Mock(bound_device_id=bound)) == torch.device(expected)


def test_objects_are_gathered_on_the_models_device(monkeypatch):
    calls = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", calls.device)
    monkeypatch.setattr(dist, "all_gather_object", calls.gather)
    Ranks(mock.Mock(size=lambda: 2), torch.device("cuda:1")).gather(None)
    assert calls.mock_calls[0] == mock.call.device(torch.device("cuda:1"))
    assert [call[0] for call in calls.mock_calls[1:]] == ["device().__enter__", "gather", "device().__exit__"]
