"""The list of a folder's files, with what tells each from any other. It has a checksum of its own."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

NAME = "manifest.lowprec"
FORMAT = 3


class Manifest(NamedTuple):
    """``files`` has each file's seal, or in format 2 its size and CRC-32. Format 1 has no manifest."""

    format: int
    files: Mapping[str, object]


def write(folder: Path, files: Mapping[str, str]) -> None:
    """Write the manifest of ``folder``, and flush it to disk."""
    text = json.dumps({"format": FORMAT, "files": files}, sort_keys=True).encode()
    with (folder / NAME).open("wb") as stream:
        stream.write(_with_checksum(text))
        stream.flush()
        os.fsync(stream.fileno())


def read(folder: Path) -> Manifest:
    """Return the manifest of ``folder``, checked."""
    if not (folder / NAME).is_file():
        return Manifest(1, {})
    whole = (folder / NAME).read_bytes()
    text = whole.partition(b"\n")[0]
    if whole != _with_checksum(text) or not text:
        raise damaged(folder, f"{NAME} does not match its checksum")
    found = json.loads(text)
    if found["format"] > FORMAT:
        raise ValueError(
            f"{folder} has folder format {found['format']}, but this lowprec reads up to {FORMAT}; "
            "upgrade lowprec"
        )
    for name in found["files"]:
        if Path(name).name != name or not (folder / name).is_file():
            raise damaged(folder, f"{name} is missing")
    return Manifest(found["format"], found["files"])


def damaged(folder: Path, reason: str) -> ValueError:
    """Return the error for a folder that fails a check."""
    return ValueError(f"the checkpoint in {folder} is damaged: {reason}")


def _with_checksum(line: bytes) -> bytes:
    return b"%s\n%08x\n" % (line, zlib.crc32(line))
