"""A ``torch.distributed.checkpoint`` folder that appears whole or not at all, with every byte checked.

A manifest gives each file's size and CRC-32, and has a checksum of its own. Each file also ends with a mark,
which torch ignores, so that a folder that has lost its manifest cannot pass for format 1, which had none.
"""

import contextlib
import json
import os
import secrets
import shutil
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp

from lowprec.compat.saved_folder import CopylessPlanner, SavedFolder, StreamingReader
from lowprec.distributed.ranks import Failure, Ranks
from lowprec.zch.files import sync_folder

_FORMAT = 2
_MANIFEST, _INDEX, _DATA, _DRAFT = "manifest.lowprec", ".metadata", "__*.distcp", ".lowprec-partial-"
_MARK = b"\nlisted in manifest.lowprec\n"
_BYTES_AT_ONCE = 2**20


def write(target: str | os.PathLike[str], state: dict[str, Any], ranks: Ranks) -> None:
    """Save ``state`` in a hidden folder inside ``target``, then move its files up. Every rank calls this."""
    with ranks.together():
        path = Path(target)
        if "://" in str(target):
            raise ValueError(f"path must be a folder in the file system, got {target}")
        _check_vacant(path)
        new_folders = [each for each in (path, *path.parents) if not each.exists()]
    draft = path / (_DRAFT + ranks.gather(secrets.token_hex(4))[0])
    try:
        with _plain_errors(ranks):
            dcp.save(state, storage_writer=_Writer(draft), planner=CopylessPlanner(), **_group(ranks))
        with ranks.together():
            seen = os.listdir(draft)
        names = sorted(set().union(*ranks.gather(seen)))
        with ranks.together():
            if unseen := set(names) - set(seen):
                raise FileNotFoundError(f"another rank wrote {min(unseen)} elsewhere; all must share {path}")
            own = {name: _seal(draft / name) for name in names[ranks.own :: ranks.size]}
        sums = {name: entry for part in ranks.gather(own) for name, entry in part.items()}
        with ranks.together():
            if ranks.own == 0:
                _publish(draft, sums)
    except OSError:
        _check_vacant(path)  # another save, as from a signal handler, may have taken the folder
        raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        for each in new_folders:
            with contextlib.suppress(OSError):  # only an empty one goes
                each.rmdir()


def check(path: Path, ranks: Ranks) -> SavedFolder:
    """Check every byte of a folder, and only then unpickle its index."""
    with ranks.together():
        if not (path / _INDEX).is_file():
            raise FileNotFoundError(f"there is no finished checkpoint in {path}")
        sums, status = _read_manifest(path), (path / _INDEX).stat()
    # Ranks that see one copy of the folder share the work. One with a copy of its own checks all of it.
    all_sums, copies = zip(*ranks.gather((sums, (status.st_ino, status.st_ctime_ns))), strict=True)
    if any(other != sums for other in all_sums):
        raise ValueError(f"the ranks see different checkpoints at {path}")
    peers = [rank for rank, copy in enumerate(copies) if copy == copies[ranks.own]]
    with ranks.together():
        for name in sorted(sums)[peers.index(ranks.own) :: len(peers)]:
            if not (path / name).is_file():
                raise _damaged(path, f"{name} is missing")
            if _checksum(path / name) != sums[name]:
                raise _damaged(path, f"{name} does not match its checksum, or is from another save")
    with ranks.together():
        return SavedFolder(path)


def read(saved: SavedFolder, state: dict[str, Any], ranks: Ranks) -> None:
    """Fill ``state`` from a folder that has passed ``check``."""
    with _plain_errors(ranks):
        dcp.load(state, storage_reader=StreamingReader(saved), **_group(ranks))


class _Writer(dcp.FileSystemWriter):
    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:  # when a write fails, so does torch.save's clean-up, which hides it
            raise error.__context__ or error from None


def _check_vacant(path: Path) -> None:
    if (path / _INDEX).exists():
        raise FileExistsError(f"{path} holds a checkpoint already; save to a new folder")


def _seal(file: Path) -> dict[str, int]:
    _append(file, _MARK)
    return _checksum(file)


def _publish(draft: Path, sums: Mapping[str, Any]) -> None:
    """Move the files up. The index goes last, since it is what makes a checkpoint."""
    path, text = draft.parent, json.dumps({"format": _FORMAT, "files": sums}, sort_keys=True).encode()
    _append(draft / _MANIFEST, _with_checksum(text))
    names = [*sorted(sums.keys() - {_INDEX}), _MANIFEST]
    drafts, stale = (
        set(path.glob(f"{_DRAFT}*")) - {draft},
        [f for f in path.glob(_DATA) if f.name not in sums],
    )
    _check_vacant(path)
    try:
        # These are from saves that were killed, or that this one interrupted and that now cannot finish.
        for other in drafts:
            shutil.rmtree(other, ignore_errors=True)
        for file in stale:
            file.unlink(missing_ok=True)
        for name in names:
            (draft / name).replace(path / name)
        sync_folder(path)
        (draft / _INDEX).replace(path / _INDEX)
        sync_folder(path)
    finally:
        if not (path / _INDEX).exists():
            for name in names:
                (path / name).unlink(missing_ok=True)


def _read_manifest(path: Path) -> dict[str, Any]:
    """Return each file's size and checksum. Format 1 has none."""
    data = list(path.glob(_DATA))
    if not (path / _MANIFEST).is_file():
        if any(map(_is_marked, [path / _INDEX, *data])):
            raise _damaged(path, f"{_MANIFEST} is missing")
        return {}
    whole = (path / _MANIFEST).read_bytes()
    text = whole.partition(b"\n")[0]
    if whole != _with_checksum(text) or not text:
        raise _damaged(path, f"{_MANIFEST} does not match its checksum")
    manifest = json.loads(text)
    if manifest["format"] > _FORMAT:
        raise ValueError(
            f"{path} has folder format {manifest['format']}, but this lowprec reads up to {_FORMAT}; "
            "upgrade lowprec"
        )
    if strays := [file.name for file in data if file.name not in manifest["files"]]:
        raise _damaged(path, f"{min(strays)} is from another save")
    return manifest["files"]


def _is_marked(file: Path) -> bool:
    with file.open("rb") as stream:
        stream.seek(max(0, file.stat().st_size - len(_MARK)))
        return stream.read() == _MARK


def _with_checksum(line: bytes) -> bytes:
    return b"%s\n%08x\n" % (line, zlib.crc32(line))


def _checksum(file: Path) -> dict[str, int]:
    checksum = 0
    with file.open("rb") as stream:
        while block := stream.read(_BYTES_AT_ONCE):
            checksum = zlib.crc32(block, checksum)
        return {"bytes": stream.tell(), "crc32": checksum}


def _append(file: Path, data: bytes) -> None:
    with file.open("ab") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"the checkpoint in {path} is damaged: {reason}")


def _group(ranks: Ranks) -> dict[str, Any]:
    return {"process_group": ranks.group, "no_dist": ranks.group is None}


@contextlib.contextmanager
def _plain_errors(ranks: Ranks) -> Iterator[None]:
    """Turn a ``CheckpointException``, which ``except Exception`` would miss, into an ordinary error."""
    try:
        with ranks.on_device(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            warnings.filterwarnings("ignore", "Please use DTensor")  # torchrec has ShardedTensors too
            yield
    except dcp.CheckpointException as error:
        causes = {rank: cause for rank, (cause, _) in error.failures.items()}
        if isinstance(causes.get(ranks.own), (KeyboardInterrupt, SystemExit)):
            raise causes[ranks.own] from None
        rank, cause = min(causes.items())
        if isinstance(cause, OSError):
            raise Failure.of(cause).error(rank) from error
        raise RuntimeError(f"the checkpoint failed on rank {rank}: {cause!r}") from error
