"""A checkpoint's folder: a safetensors file for each rank, and a manifest. It appears whole or not at all."""

import contextlib
import os
import pickle
import re
import secrets
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from urllib.parse import unquote

import torch
from torch import Tensor

from lowprec.distributed.ranks import Ranks
from lowprec.io.formats import dcp_folder, file, manifest
from lowprec.io.formats.manifest import damaged
from lowprec.io.formats.on_disk import MOST_OPEN, Block, SavedFile, assembled, bytes_of
from lowprec.io.formats.saved_model import MODEL, TABLE, SavedModel
from lowprec.io.saved_table import SavedTable
from lowprec.tables.memory.lazy import fetched

_DRAFT, _FILES, _PICKLE, _SAME = ".lowprec-partial-", "rank-*.safetensors", "pickle.", "same."
_TABLE_KEY = re.compile(r"table\.([^/]*)/(\d+) of (\d+)/(.+)")


class FolderEntries:
    """What one rank would write. Where several ranks have the same entry, the first of them writes it."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def add(self, key: str, tensor: Tensor) -> None:
        self.add_blocks(key, [Block((), tensor)])

    def add_blocks(self, key: str, blocks: Collection[Block]) -> None:
        for offsets, tensor in blocks:
            if any(offsets) and tensor.numel():
                self.tensors[f"{key}@{','.join(map(str, offsets))}"] = tensor
            elif not any(offsets):  # a key's own "@" must not pass for the start of its offsets
                self.tensors[f"{key}@" if "@" in key else key] = tensor

    def add_object(self, name: str, value: object) -> None:
        self.add(_PICKLE + name, _as_tensor(pickle.dumps(value)))

    def add_alias(self, key: str, first_key: str) -> None:
        """Note that a tensor or a table is the one that was added under ``first_key``."""
        self.add(_SAME + key, _as_tensor(first_key.encode()))


def write(
    target: str | os.PathLike[str], entries: FolderEntries, ranks: Ranks, check: Callable[[], None]
) -> None:
    """Write in a hidden folder in ``target``, ``check()``, and move the files up. Every rank calls this."""
    with ranks.together():
        if "://" in str(target):
            raise ValueError(f"path must be a folder in the file system, got {target}")
        _check_vacant(path := Path(target))
        new_folders = [each for each in (path, *path.parents) if not each.exists()]
    tokens, keys = zip(*ranks.gather((secrets.token_hex(4), list(entries.tensors))), strict=True)
    taken, draft = set().union(*keys[: ranks.own]), path / (_DRAFT + tokens[0])
    own = {key: tensor for key, tensor in entries.tensors.items() if key not in taken}
    name, is_shared = _FILES.replace("*", str(ranks.own)), False
    try:
        with ranks.together():
            draft.mkdir(parents=True, exist_ok=True)
            (draft / name).touch()
        with ranks.together():
            if unseen := {_FILES.replace("*", str(n)) for n in range(ranks.size)} - set(os.listdir(draft)):
                raise FileNotFoundError(f"another rank wrote {min(unseen)} elsewhere; all must share {path}")
        is_shared = True
        with ranks.together():
            seal = file.write(draft / name, own)
            check()
        seals = dict(ranks.gather((name, seal)))
        with ranks.together():
            if ranks.own == 0:
                with file.alone_in(path):
                    _publish(draft, seals)
                shutil.rmtree(draft, ignore_errors=True)  # before any rank returns
    except OSError:
        with file.alone_in(path):  # another process, or a signal handler, may have taken the folder
            _check_vacant(path)
        raise
    finally:
        if ranks.own == 0 or not is_shared:  # two that removed one folder at once might both fail
            shutil.rmtree(draft, ignore_errors=True)
            for each in new_folders:
                with contextlib.suppress(OSError):  # only an empty one goes
                    each.rmdir()


def read(
    source: str | os.PathLike[str], ranks: Ranks, keys: Collection[str], *, checks_bytes: bool = True
) -> SavedModel:
    """Check every byte of a folder in any format, and return what it holds. Every rank calls this.

    ``keys`` are those of the model's state dict, by which it is found in a folder that ``dcp.save`` wrote.
    """
    with ranks.together():
        path = Path(source)
        if not _is_finished(path):
            raise FileNotFoundError(f"there is no finished checkpoint in {path}")
        listed, status = manifest.read(path), path.stat()
    # Ranks that see one copy of the folder share the work. One with a copy of its own checks all of it.
    manifests, copies = zip(*ranks.gather((listed, (status.st_ino, status.st_ctime_ns))), strict=True)
    if any(other != listed for other in manifests):
        raise ValueError(f"the ranks see different checkpoints at {path}")
    peers = [rank for rank, copy in enumerate(copies) if copy == copies[ranks.own]]
    share = sorted(listed.files)[peers.index(ranks.own) :: len(peers)] if checks_bytes else []
    with ranks.together():
        if listed.format == manifest.FORMAT:
            tensors = _checked_tensors(path, listed.files, share)
        else:
            dcp_folder.check(path, listed, share)
    with ranks.together():  # nothing is unpickled until all the ranks have checked their shares
        return _contents(tensors) if listed.format == manifest.FORMAT else dcp_folder.read(path, keys)


def _is_finished(path: Path) -> bool:
    """In the older formats, which have ``dcp``'s data files, its index came after the manifest."""
    try:
        is_old = bool(dcp_folder.data_in(path)) and not any(path.glob(_FILES))
    except FileNotFoundError:  # the first rank removes it after a save that failed
        return False
    return (path / dcp_folder.INDEX).exists() or ((path / manifest.NAME).exists() and not is_old)


def _check_vacant(path: Path) -> None:
    if _is_finished(path):
        raise FileExistsError(
            f"{path} holds a checkpoint already; save to a new folder. If ranks save together, pass the "
            "wrapped model and not its .module."
        )


def _publish(draft: Path, seals: Mapping[str, str]) -> None:
    """Move the files up. The manifest goes last, since it is what makes a checkpoint."""
    path = draft.parent
    manifest.write(draft, seals)
    # These are from saves that were killed, or that this one interrupted and that now cannot finish.
    drafts = set(path.glob(f"{_DRAFT}*")) - {draft}
    stale = [each for each in path.glob(_FILES) if each.name not in seals]
    stale += [path / manifest.NAME, *old] if (old := dcp_folder.data_in(path)) else []
    _check_vacant(path)
    try:
        for other in drafts:
            shutil.rmtree(other, ignore_errors=True)
        for each in stale:
            each.unlink(missing_ok=True)
        for name in seals:
            (draft / name).replace(path / name)
        file.sync_folder(path)
        (draft / manifest.NAME).replace(path / manifest.NAME)
        file.sync_folder(path)
    finally:
        if not _is_finished(path):
            for name in seals:
                (path / name).unlink(missing_ok=True)


def _checked_tensors(path: Path, seals: Mapping[str, object], share: Collection[str]) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for number, (name, seal) in enumerate(seals.items()):
        header = file.header_of(opened := SavedFile(path / name, stays_open=number < MOST_OPEN))
        if file.seal_of(header) != seal:
            raise damaged(path, f"{name} is from another save")
        tensors |= file.tensors_in(opened, header)
        if name in share:
            file.check_tensors(opened, header)
    return tensors


def _contents(tensors: Mapping[str, Tensor]) -> SavedModel:
    saved, blocks = SavedModel(), defaultdict(list)
    shards: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in tensors.items():
        key, _, place = name.rpartition("@") if "@" in name else (name, "", "")
        blocks[key].append(Block(tuple(map(int, place.split(","))) if place else (0,) * tensor.dim(), tensor))
    for key, own in blocks.items():
        ends = ([at + size for at, size in zip(offsets, t.shape, strict=True)] for offsets, t in own)
        tensor = assembled(key, own, [max(side) for side in zip(*ends, strict=True)])
        if match := _TABLE_KEY.fullmatch(key):
            shards[unquote(match[1])][int(match[2])][match[4]] = tensor
        elif key.startswith(_PICKLE):
            saved.objects[key.removeprefix(_PICKLE)] = partial(_unpickled, tensor)
        else:
            saved.tensors[key] = tensor
    for prefix, parts in shards.items():
        saved.tables[prefix] = [SavedTable.from_tensors(parts[number]) for number in sorted(parts)]
    for key in saved.under(_SAME):
        first = bytes(bytes_of(fetched(saved.tensors.pop(_SAME + key)))).decode()
        if key.startswith(TABLE):
            key, first = key.removeprefix(TABLE), first.removeprefix(TABLE)
            saved.tables[key], saved.first_names[f"{key}weight"] = saved.tables[first], f"{first}weight"
        else:
            saved.tensors[key] = saved.tensors[first]
            saved.first_names[key.removeprefix(MODEL)] = first.removeprefix(MODEL)
    return saved


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _unpickled(data: Tensor) -> object:
    return pickle.loads(bytes_of(fetched(data)))
