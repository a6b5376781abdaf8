"""Reading a few rows at a time from a ``torch.distributed.checkpoint`` folder.

torch's reader loads the whole of a saved shard to give any part of it. Each is a ``torch.save``
archive inside a file, in which a tensor's bytes lie uncompressed, so they can be read in place.
"""

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from lowprec.compat.names import private

_file_view = private("torch.distributed.checkpoint.utils._create_file_view", "reading a checkpoint's folder")

_PIECE_BYTES = 2**21
_MOST_OPEN = 128

Fetch = Callable[[int, int], Tensor]


class SavedFolder:
    """``keys`` are all that it holds, and ``forms`` has a meta tensor for each that is a tensor.

    The files that it has read stay open, so a load can finish even if the folder is deleted meanwhile.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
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
        self._files: dict[str, BinaryIO] = {}
        self._located: dict[MetadataIndex, tuple[Tensor, int]] = {}
        weakref.finalize(self, _close, self._files)

    def starts(self, key: str) -> list[int]:
        """Return the first row of each saved shard of a tensor."""
        return [chunk.offsets[0] for chunk in self._chunks[key]]

    def read(self, key: str) -> Tensor:
        """Return the whole of a tensor."""
        whole = torch.empty_like(self.forms[key], device="cpu")
        for chunk in self._chunks[key]:
            self.fill(
                whole[_place(chunk.offsets, chunk.sizes)],
                MetadataIndex(key, chunk.offsets),
                [0] * whole.dim(),
            )
        return whole

    def rows(self, key: str, first: int, count: int) -> Tensor:
        """Return a run of a tensor's rows."""
        return self.reader(key, first, count)(0, count)

    def reader(self, key: str, first: int, count: int) -> Fetch:
        """Check that a run of a tensor's rows can be read. Return what reads those from one to another."""
        form, end = self.forms[key], first + count
        chunks = [c for c in self._chunks[key] if first - c.sizes[0] < c.offsets[0] < end and count]
        found = sum(
            (min(c.offsets[0] + c.sizes[0], end) - max(c.offsets[0], first)) * c.sizes[1:].numel()
            for c in chunks
        )
        if found != count * form.shape[1:].numel():
            raise ValueError(f"the checkpoint in {self.path} is damaged: rows of {key} are missing")
        for chunk in chunks:
            if self._locate(MetadataIndex(key, chunk.offsets))[0].shape != chunk.sizes:
                raise ValueError(f"the checkpoint in {self.path} is damaged: {key} has the wrong shape")

        def fetch(start: int, stop: int) -> Tensor:
            rows = torch.empty(stop - start, *form.shape[1:], dtype=form.dtype, device="cpu")
            for chunk in chunks:
                skip = first + start - chunk.offsets[0]
                _, *columns = _place(chunk.offsets, chunk.sizes)  # FBGEMM's tables may be cut by column
                if len(part := rows[max(0, -skip) : max(0, chunk.sizes[0] - skip), *columns]):
                    self.fill(part, MetadataIndex(key, chunk.offsets), [max(0, skip), *[0] * len(columns)])
            return rows

        return fetch

    def fill(self, target: Tensor, chunk: MetadataIndex, offsets: Any) -> None:
        """Copy to ``target`` the part of a saved shard that starts at ``offsets``."""
        saved, start = self._locate(chunk)
        part = _place(offsets, target.shape)
        if saved[part].shape != target.shape:
            raise ValueError(f"the checkpoint in {self.path} is damaged: {chunk.fqn} has the wrong shape")
        if not (saved.dim() and saved.numel() and saved.is_contiguous()):
            target.copy_(self._loaded(chunk, "cpu")[part])
            return
        row_bytes = saved.nbytes // len(saved)
        is_direct = target.is_cpu and target.is_contiguous() and type(target) is Tensor
        is_direct &= (target.dtype, target.shape[1:]) == (saved.dtype, saved.shape[1:])
        with self._opened(chunk) as file:
            file.seek(start + offsets[0] * row_bytes)
            for rows in target.split(max(1, _PIECE_BYTES // row_bytes)):
                shape = len(rows), *saved.shape[1:]
                buffer = rows if is_direct else torch.empty(shape, dtype=saved.dtype, device="cpu")
                flat = buffer.as_strided([buffer.numel()], [1])  # a lone element may have had any stride
                if file.readinto(flat.view(torch.uint8).numpy().data) != buffer.nbytes:  # type: ignore[attr-defined]
                    raise ValueError(f"{file.name} is truncated")
                if not is_direct:
                    rows.copy_(buffer[:, *part[1:]])

    def _locate(self, chunk: MetadataIndex) -> tuple[Tensor, int]:
        """Return a saved shard as a meta tensor, and where its bytes start in their file."""
        if chunk not in self._located:
            tensor = self._loaded(chunk, "meta")
            skip = tensor.untyped_storage()._checkpoint_offset + tensor.storage_offset() * tensor.itemsize
            self._located[chunk] = tensor, self._places[chunk].offset + skip
        return self._located[chunk]

    def _loaded(self, chunk: MetadataIndex, device: str) -> Any:
        place = self._places[chunk]
        with self._opened(chunk) as file:
            try:
                return torch.load(_file_view(file, place.offset, place.length), device, weights_only=True)
            except Exception as error:
                reason = f"cannot read {chunk.fqn} from {file.name}, which is damaged or compressed"
                raise ValueError(reason) from error

    @contextlib.contextmanager
    def _opened(self, chunk: MetadataIndex) -> Iterator[BinaryIO]:
        name = self._places[chunk].relative_path
        if name not in self._files and len(self._files) < _MOST_OPEN:
            self._files[name] = (self.path / name).open("rb")
        with (
            contextlib.nullcontext(self._files[name])
            if name in self._files
            else (self.path / name).open("rb") as file
        ):
            yield file


class StreamingReader(dcp.FileSystemReader):
    """torch's reader, but one that fills a large tensor a piece at a time."""

    def __init__(self, folder: SavedFolder) -> None:
        super().__init__(folder.path)
        self._folder = folder

    def read_data(self, plan: Any, planner: Any) -> Any:
        rest = []
        for item in plan.items:
            is_tensor = item.storage_index.fqn in self._folder.forms
            if is_tensor and self.storage_data[item.storage_index].length > _PIECE_BYTES:
                target = planner.resolve_tensor(item).detach()
                self._folder.fill(target, item.storage_index, item.storage_offsets)
                planner.commit_tensor(item, target)
            else:
                rest.append(item)
        return super().read_data(dataclasses.replace(plan, items=rest), planner)


class CopylessPlanner(dcp.DefaultSavePlanner):
    """torch's writer copies a tensor that is only a part of its storage, as a table's rows in use are."""

    def resolve_data(self, write_item: Any) -> Any:
        data = super().resolve_data(write_item)
        if type(data) is not Tensor or not (
            data.is_cpu and data.is_contiguous() and data.nbytes > _PIECE_BYTES
        ):
            return data
        memory = data.detach().view(-1).view(torch.uint8).numpy()
        return torch.from_numpy(memory).view(data.dtype).view(data.shape)


def flattened(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of nested dicts and lists, under the keys that they have in a folder."""
    planner = dcp.DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(dict(state))
    return planner.state_dict


def _place(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def _close(files: dict[str, BinaryIO]) -> None:
    for file in files.values():
        file.close()
