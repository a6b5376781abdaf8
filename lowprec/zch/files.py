"""Reading and writing safetensors files. A file is replaced whole or not at all, and every byte is checked.

The header holds the CRC-32 of the tensors, and a seal: the file's format and the CRC-32 of the header itself.
"""

import json
import os
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from lowprec.tables.memory import paging

Source = str | os.PathLike[str] | Mapping[str, Tensor]

_FORMAT = 2  # format 1 had no seal
_CHECKSUM = "crc32"
_SEAL = "lowprec.seal"  # the key, and the start of its value, so that damage to either leaves the other
_SEAL_VALUE = re.compile(rb'"lowprec\.seal (\d+) ([0-9a-f]{8})"')
_REREADS = 100
_DTYPES = {
    torch.bool: "BOOL",
    torch.bfloat16: "BF16",
    **{dtype: f"U{8 * dtype.itemsize}" for dtype in (torch.uint8, torch.uint16, torch.uint32, torch.uint64)},
    **{dtype: f"I{8 * dtype.itemsize}" for dtype in (torch.int8, torch.int16, torch.int32, torch.int64)},
    **{dtype: f"F{8 * dtype.itemsize}" for dtype in (torch.float16, torch.float32, torch.float64)},
}


def write(path: str | os.PathLike[str], tensors: Mapping[str, Tensor]) -> None:
    """Write ``tensors`` beside ``path``, flush them to disk, and rename the result to ``path``.

    It takes no lock and imports nothing, so a signal handler may call it in the middle of another call.
    safetensors' own writer is not used, since it cannot seal its header and hides the system's errors.
    """
    path = Path(path).resolve()  # through a link, replace the file and not the link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))  # so each is aligned
    plain = {name: tensors[name].detach().cpu().contiguous() for name in names}
    header, draft = _header(plain), path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    try:
        with draft.open("xb") as file:
            if path.is_file():
                draft.chmod(path.stat().st_mode)
            file.write(header)
            for tensor in plain.values():
                file.writelines(_in_pieces(tensor))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(path.parent)


def read(source: Source) -> Mapping[str, Tensor]:
    """Return the tensors of a file, or a dict of tensors as it is."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"expected a path or a dict of tensors, got {type(source).__name__}")
    if not Path(source).is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    for _ in range(_REREADS):  # safetensors opens it again by name, and a writer may replace it in between
        with open(source, "rb") as file:
            try:
                return _read(Path(source), file)
            except (ValueError, RuntimeError):
                if os.path.samestat(os.fstat(file.fileno()), os.stat(source)):
                    raise
    with open(source, "rb") as file:
        return _read(Path(source), file)


def field(tensors: Mapping[str, Tensor], name: str, dtype: torch.dtype | None, *shape: int | None) -> Tensor:
    """Return a saved tensor, checked. A dtype of None is any float, and a size of None any size."""
    tensor = tensors.get(name)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the saved data has no tensor called {name!r}; it has {sorted(tensors)}")
    has_dtype = tensor.is_floating_point() if dtype is None else tensor.dtype == dtype
    has_shape = tensor.dim() == len(shape) and all(
        n in (None, size) for n, size in zip(shape, tensor.shape, strict=True)
    )
    if not (has_dtype and has_shape) or tensor.is_meta or tensor.layout != torch.strided:
        sizes = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"the saved {name!r} must be {dtype or 'floating point'} of shape ({sizes}), "
            f"but is {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
        )
    return tensor.detach()


def check_version(tensors: Mapping[str, Tensor], name: str, newest: int) -> None:
    """Raise unless the format that ``name`` gives is one that this release reads."""
    version = int(field(tensors, name, torch.int64))
    if not 1 <= version <= newest:
        raise ValueError(
            f"the saved data has {name} {version}, but this lowprec reads up to {newest}; upgrade lowprec"
        )


def sync_folder(path: Path) -> None:
    """Flush a folder's list of names to disk, where the system can."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _header(tensors: Mapping[str, Tensor]) -> bytes:
    blank = f"{_SEAL} {_FORMAT} 00000000"
    entries: dict[str, object] = {"__metadata__": {_CHECKSUM: _checksum(tensors), _SEAL: blank}}
    end = 0
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPES:
            raise TypeError(f"cannot save {name!r}, which is {tensor.dtype}")
        start, end = end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header.replace(blank.encode(), f"{_SEAL} {_FORMAT} {zlib.crc32(header):08x}".encode(), 1)


def _read(path: Path, file: BinaryIO) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "np") as opened:  # it checks the layout
            metadata = opened.metadata() or {}
            _check_seal(path, file, metadata)
            tensors = _mapped(path, file)
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged, or is not a safetensors file ({error})") from None
    if metadata.get(_CHECKSUM) not in (None, _checksum(tensors)):
        raise ValueError(f"{path} is damaged: its contents do not match their checksum")
    return tensors


def _mapped(path: Path, file: BinaryIO) -> dict[str, Tensor]:
    """Return views of the file, which may be larger than memory. ``pieces`` reads one without keeping it."""
    mapping, tensors = paging.Mapping.of_file(file.fileno(), 0), {}
    start = 8 + int.from_bytes(mapping[:8], "little")
    dtypes = {name: dtype for dtype, name in _DTYPES.items()}
    for name, entry in json.loads(mapping[8:start]).items():
        if name == "__metadata__":
            continue
        if (dtype := dtypes.get(entry["dtype"])) is None:
            raise ValueError(f"{path} holds {name!r} as {entry['dtype']}, which no table saves")
        tensor = mapping.tensor(entry["shape"], dtype, start + entry["data_offsets"][0])
        tensors[name] = tensor.clone() if tensor.data_ptr() % dtype.itemsize else tensor
    return tensors


def _check_seal(path: Path, file: BinaryIO, metadata: Mapping[str, str]) -> None:
    header = file.read(8)
    header += file.read(min(int.from_bytes(header, "little"), os.fstat(file.fileno()).st_size))
    if metadata.get(_SEAL, "").encode() not in header:
        raise ValueError(f"{path} changed while it was being read")
    if _SEAL.encode() not in header and (_CHECKSUM not in metadata or len(metadata) == 1):
        return  # a state dict that safetensors wrote, or format 1
    seal = _SEAL_VALUE.search(header)
    if not seal or int(seal[2], 16) != zlib.crc32(header[: seal.start(2)] + b"0" * 8 + header[seal.end(2) :]):
        raise ValueError(f"{path} is damaged: its header does not match its checksum")
    if int(seal[1]) > _FORMAT:
        raise ValueError(
            f"{path} has file format {int(seal[1])}, but this lowprec reads up to {_FORMAT}; upgrade lowprec"
        )


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        for piece in _in_pieces(tensors[name]):
            checksum = zlib.crc32(piece, checksum)
    return f"{checksum:08x}"


def _in_pieces(tensor: Tensor) -> Iterator[memoryview]:
    for _, piece in paging.pieces(tensor if tensor.dim() else tensor[None]):
        flat = piece.as_strided([piece.numel()], [1])  # a lone element may have had any stride
        yield flat.view(torch.uint8).numpy().data
