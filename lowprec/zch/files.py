"""Reading and writing safetensors files. A file is replaced whole or not at all."""

import os
import secrets
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

Source = str | os.PathLike[str] | Mapping[str, Tensor]

_CHECKSUM = "crc32"


def write(path: str | os.PathLike[str], tensors: Mapping[str, Tensor]) -> None:
    """Write ``tensors`` beside ``path``, flush them to disk, and rename the result to ``path``."""
    from safetensors.torch import save_file

    path = Path(path).resolve()  # through a link, replace the file and not the link
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {path.parent} does not exist")
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        draft.touch()
        mode = (path if path.is_file() else draft).stat().st_mode  # safetensors ignores the umask
        save_file(plain, draft, metadata={_CHECKSUM: _checksum(plain)})
        draft.chmod(mode)
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        _sync(path.parent)


def read(source: Source) -> Mapping[str, Tensor]:
    """Return the tensors of a file, or a dict of tensors as it is."""
    if isinstance(source, Mapping):
        return source
    from safetensors import SafetensorError, safe_open

    if not isinstance(source, (str, os.PathLike)):
        raise TypeError(f"expected a path or a dict of tensors, got {type(source).__name__}")
    if not Path(source).is_file():
        raise FileNotFoundError(f"there is no file at {source}")
    try:
        with safe_open(source, "pt") as file:
            names, expected = file.keys(), (file.metadata() or {}).get(_CHECKSUM)
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{source} is truncated, or is not a safetensors file ({error})") from None
    if expected not in (None, _checksum(tensors)):
        raise ValueError(f"{source} is damaged: its contents do not match their checksum")
    return tensors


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


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].cpu().reshape(-1).view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
