"""Reading a few rows at a time from a ``torch.distributed.checkpoint`` folder.

torch's reader loads the whole of a saved shard to give any part of it. Each is a ``torch.save``
archive inside a file, in which a tensor's bytes lie uncompressed, so they can be read in place.
"""

import bisect
import functools
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from lowprec.compat.names import private

_file_view = private("torch.distributed.checkpoint.utils._create_file_view", "freezing a checkpoint")


class SavedFolder:
    """``keys`` are all that it holds, and ``forms`` has a meta tensor for each that is a tensor."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        metadata = dcp.FileSystemReader(path).read_metadata()
        saved, self._places = metadata.state_dict_metadata, metadata.storage_data
        tensors = {key: form for key, form in saved.items() if isinstance(form, dcp.TensorStorageMetadata)}
        self.keys = set(saved)
        self.forms = {
            k: torch.empty(f.size, dtype=f.properties.dtype, device="meta") for k, f in tensors.items()
        }
        self._chunks = {
            key: sorted((c for c in form.chunks if c.sizes.numel()), key=lambda chunk: tuple(chunk.offsets))
            for key, form in tensors.items()
        }
        self._located = functools.cache(self._locate)

    def starts(self, key: str) -> list[int]:
        """Return the first row of each saved shard of a tensor."""
        return [chunk.offsets[0] for chunk in self._chunks[key]]

    def read(self, key: str) -> Tensor:
        """Return the whole of a tensor."""
        whole = torch.empty_like(self.forms[key], device="cpu")
        for chunk in self._chunks[key]:
            part = tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))
            whole[part] = self._loaded(key, chunk.offsets, "cpu")
        return whole

    def rows(self, key: str, first: int, count: int) -> Tensor:
        """Return rows of a tensor that were all in one shard."""
        chunk, form = self._chunks[key][bisect.bisect(self.starts(key), first) - 1], self.forms[key]
        path, start, is_contiguous = self._located(key, chunk.offsets)
        first -= chunk.offsets[0]
        if not is_contiguous or chunk.sizes[1:] != form.shape[1:] or first + count > chunk.sizes[0]:
            raise ValueError(f"the checkpoint's {key} was not saved as runs of whole rows")
        rows = torch.empty(count, *form.shape[1:], dtype=form.dtype, device="cpu")
        with path.open("rb") as file:
            file.seek(start + first * rows[0].nbytes)
            if file.readinto(rows.view(torch.uint8).numpy().data) != rows.nbytes:
                raise ValueError(f"{path} is truncated")
        return rows

    def _locate(self, key: str, offsets: torch.Size) -> tuple[Path, int, bool]:
        place, tensor = self._places[MetadataIndex(key, offsets)], self._loaded(key, offsets, "meta")
        within = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.element_size()
        return self._path / place.relative_path, place.offset + within, tensor.is_contiguous()

    def _loaded(self, key: str, offsets: torch.Size, device: str) -> Any:
        place = self._places[MetadataIndex(key, offsets)]
        path = self._path / place.relative_path
        with path.open("rb") as file:
            try:
                return torch.load(_file_view(file, place.offset, place.length), device, weights_only=True)
            except Exception as error:
                raise ValueError(f"cannot read {key} from {path}, which is damaged or compressed") from error
