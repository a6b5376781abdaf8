"""A safetensors file that is replaced whole or not at all, and in which every byte is checked.

Its metadata holds a checksum of the tensors, and a seal: the file's format, and the CRC-32 of the header.
"""

import errno
import json
import os
import re
import secrets
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
import xxhash
from torch import Tensor

from lowprec.io.formats.on_disk import SavedFile, bytes_of
from lowprec.tables.memory import paging

Source = str | os.PathLike[str] | Mapping[str, Tensor]

_FORMAT = 3
_HASH, _CRC = "xxh3", "crc32"  # the tensors' checksum in format 3, and in formats 1 and 2
_SEAL = "lowprec.seal"  # the key, and the start of its value, so that damage to either leaves the other
_SEAL_VALUE = re.compile(rb'"lowprec\.seal (\d+) ([0-9a-f]{8})"')
_BLANK_HASH = "0" * 16
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit
_REREADS = 100
_LOCKED: set[Path] = set()
_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    **{f"U{8 * dtype.itemsize}": dtype for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)},
    **{f"I{8 * dtype.itemsize}": dtype for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{f"F{8 * dtype.itemsize}": dtype for dtype in (torch.float16, torch.float32, torch.float64)},
}


class Header(NamedTuple):
    """All the bytes before a file's tensors, and what they say."""

    text: bytes
    metadata: dict[str, str]
    entries: dict[str, dict]

    def span_of(self, name: str) -> tuple[int, int]:
        """Return where a tensor's bytes start and end in the file."""
        first, end = self.entries[name]["data_offsets"]
        return len(self.text) + first, len(self.text) + end


def write(path: str | os.PathLike[str], tensors: Mapping[str, Tensor]) -> str:
    """Write ``tensors`` beside ``path``, flush them to disk, and rename the result. Return its seal.

    It takes no lock and imports nothing, so a signal handler may call it in the middle of another call.
    """
    path = Path(path).resolve()  # through a link, replace the file and not the link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES.values() or tensor.layout != torch.strided or tensor.is_meta:
            raise TypeError(
                f"cannot save {name!r}: it is {tensor.dtype}, {tensor.layout}, on {tensor.device}"
            )
    draft = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        draft.touch(exist_ok=False)
        mode = (path if path.is_file() else draft).stat().st_mode  # safetensors ignores the umask
        seal = _write_draft(draft, tensors)
        draft.chmod(mode)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)
    return seal


def read(source: Source) -> Mapping[str, Tensor]:
    """Return the tensors of a file that has passed every check, or a dict of tensors as it is."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"expected a path or a dict of tensors, got {type(source).__name__}")
    if not Path(source).is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    for attempt in range(_REREADS, -1, -1):  # safetensors opens it by name, and a writer may replace it
        file = SavedFile(Path(source))
        try:
            header = header_of(file)
            break
        except ValueError:
            if not attempt or os.path.samestat(file.status, os.stat(source)):
                raise
    tensors = tensors_in(file, header)
    check_tensors(file, header)
    return tensors


def header_of(file: SavedFile) -> Header:
    """Return a file's header, checked against its seal and against the file's size."""
    try:
        with safetensors.safe_open(file.path, "np", backend="pread"):
            pass
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{file.path} is truncated or damaged, or is not a safetensors file ({error})"
        ) from None
    if not os.path.samestat(file.status, file.path.stat()):
        raise ValueError(f"{file.path} was replaced while it was being read")
    header = _parsed(file.read)
    text, metadata = header.text, header.metadata
    if _SEAL.encode() not in text and _HASH not in metadata and (_CRC not in metadata or len(metadata) == 1):
        return header  # a state dict that safetensors wrote, or format 1
    seal = _SEAL_VALUE.search(text)
    if not seal or text != _sealed(text):
        raise ValueError(f"{file.path} is damaged: its header does not match its checksum")
    if int(seal[1]) > _FORMAT:
        raise ValueError(
            f"{file.path} has file format {int(seal[1])}, but this lowprec reads up to {_FORMAT}; "
            "upgrade lowprec"
        )
    return header


def seal_of(header: Header) -> str:
    """Return what tells a file from any other, given that it has passed its checks."""
    return f"{header.metadata.get(_SEAL)} {header.metadata.get(_HASH)}"


def tensors_in(file: SavedFile, header: Header) -> dict[str, Tensor]:
    """Return a file's tensors. The large ones are read as their rows are asked for."""
    tensors = {}
    for name, entry in header.entries.items():
        if (dtype := _DTYPES.get(entry["dtype"])) is None:
            raise ValueError(f"{file.path} holds {name!r} as {entry['dtype']}, which lowprec does not save")
        tensors[name] = file.tensor(header.span_of(name)[0], entry["shape"], dtype)
    return tensors


def check_tensors(file: SavedFile, header: Header) -> None:
    """Raise unless the tensors' bytes match their checksum."""
    if _HASH in header.metadata:
        is_whole = header.metadata[_HASH] == _hash_of(file, header)
    else:
        is_whole = _CRC not in header.metadata or header.metadata[_CRC] == _crc_of(file, header)
    if not is_whole:
        raise ValueError(f"{file.path} is damaged: its contents do not match their checksum")


def sync_folder(path: Path) -> None:
    """Flush a folder's list of names to disk, where the system can."""
    if os.name != "posix":
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES):
            raise


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Wait for any other process that is in this block for ``folder``, where the system has such locks."""
    with ExitStack() as stack:
        if os.name == "posix" and folder not in _LOCKED:  # a signal handler must not wait for its own process
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                stack.callback(_LOCKED.discard, folder)
                _LOCKED.add(folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _write_draft(draft: Path, tensors: Mapping[str, Tensor]) -> str:
    # safetensors needs all of the bytes in memory at once. For a tensor that would have to be copied,
    # it gets zeros, which take no memory, and the real rows then overwrite them a piece at a time.
    late = {name: tensor for name, tensor in tensors.items() if tensor.numel() and not _is_in_memory(tensor)}
    zeros = paging.untouched([max([1, *(tensor.nbytes for tensor in late.values())])], torch.uint8)
    specs = {
        name: safetensors.TensorSpec(
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=tensor.shape,
            data_ptr=(tensor if tensor.numel() and name not in late else zeros).data_ptr(),
            data_len=tensor.nbytes,
        )
        for name, tensor in tensors.items()
    }
    try:
        safetensors.serialize_file(specs, draft, _metadata(_BLANK_HASH))
    except safetensors.SafetensorError as error:
        if not (code := re.search(r"os error (\d+)|code: (\d+)", str(error))):
            raise ValueError(f"cannot write these tensors: {error}") from None
        raise OSError(number := int(code[1] or code[2]), os.strerror(number)) from error
    file = SavedFile(draft, stays_open=False)
    header = _parsed(file.read)
    with draft.open("r+b") as stream:
        for name, tensor in late.items():
            stream.seek(header.span_of(name)[0])
            for _, piece in paging.pieces(tensor if tensor.dim() else tensor[None]):
                stream.write(bytes_of(piece.detach().cpu().resolve_conj().resolve_neg().contiguous()))
        stream.flush()
        # safetensors orders the metadata at random, and the same tensors should give the same file.
        blank, known = _compact(header.metadata), _compact(_metadata(_hash_of(file, header)))
        stream.seek(0)
        stream.write(_sealed(header.text.replace(blank, known, 1)))
        stream.flush()
        os.fsync(stream.fileno())
    return seal_of(_parsed(file.read))


def _metadata(checksum: str) -> dict[str, str]:
    return {_HASH: checksum, _SEAL: f"{_SEAL} {_FORMAT} 00000000"}


def _compact(metadata: Mapping[str, str]) -> bytes:
    return json.dumps(metadata, separators=(",", ":")).encode()


def _is_in_memory(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and not (tensor.is_conj() or tensor.is_neg())
    return is_plain and tensor.is_cpu and tensor.is_contiguous()


def _parsed(read: Callable[[int, int], bytes]) -> Header:
    text = read(0, 8 + min(int.from_bytes(read(0, 8), "little"), _MOST_HEADER_BYTES))
    entries = json.loads(text[8:])
    return Header(text, entries.pop("__metadata__", None) or {}, entries)


def _sealed(text: bytes) -> bytes:
    """Return a header with the right CRC in its seal: that of the header with zeros there."""
    seal = _SEAL_VALUE.search(text)
    assert seal is not None
    before, after = text[: seal.start(2)], text[seal.end(2) :]
    return b"%s%08x%s" % (before, zlib.crc32(before + b"0" * 8 + after), after)


def _hash_of(file: SavedFile, header: Header) -> str:
    hasher = xxhash.xxh3_64()
    for run in file.runs(len(header.text), file.status.st_size):
        hasher.update(run)
    return hasher.hexdigest()


def _crc_of(file: SavedFile, header: Header) -> str:
    return f"{file.crc32(header.span_of(name) for name in sorted(header.entries)):08x}"
