"""Reading a ``torch.distributed.checkpoint`` folder: formats 1 and 2, or one from a user's ``dcp.save``.

In format 2 each file ends with a mark, so that a folder that has lost its manifest cannot pass for format 1.
"""

import pickle
from collections import Counter
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from lowprec.integrations.dcp_archive import load_archive, nested, offset_in_archive
from lowprec.integrations.module_hooks import EXTRA_STATE
from lowprec.io import optimizer_state
from lowprec.io.fields import check_version, integers
from lowprec.io.formats import manifest
from lowprec.io.formats.manifest import Manifest, damaged
from lowprec.io.formats.on_disk import MOST_OPEN, Block, SavedFile, assembled
from lowprec.io.formats.saved_model import FUSED, MODEL, STOCK, SavedModel, parameter_key
from lowprec.io.saved_table import BY_ROW, KEYS, OLD_VECTORS, ROW_NUMBERS, SKETCH, SKETCH_IN_USE, SavedTable
from lowprec.tables.memory import lazy
from lowprec.tensor.packing import saved_shape

if TYPE_CHECKING:
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorStorageMetadata

INDEX = ".metadata"

_MARK = b"\nlisted in manifest.lowprec\n"
_NEWEST_KEYS = 2
_PICKLES = ("options", "wrappers", "extra", "extra_state")


def data_in(path: Path) -> list[Path]:
    """Return a folder's data files."""
    return list(path.glob("__*.distcp"))


def check(path: Path, listed: Manifest, share: Collection[str]) -> None:
    """Check the bytes of a ``share`` of the files, and that the folder has none from another save."""
    for each in [path / INDEX, *data_in(path)]:
        if listed.format > 1 and each.name not in listed.files:
            raise damaged(path, f"{each.name} is from another save")
        if listed.format == 1 and SavedFile(each).read(max(0, each.stat().st_size - len(_MARK)), 99) == _MARK:
            raise damaged(path, f"{manifest.NAME} is missing")
    for name in share:
        size = (file := SavedFile(path / name)).status.st_size
        if listed.files[name] != {"bytes": size, "crc32": file.crc32([(0, size)])}:
            raise damaged(path, f"{name} does not match its checksum, or is from another save")


def read(path: Path, model_keys: Collection[str]) -> SavedModel:
    """Return what the folder holds, under the keys of the newest format."""
    folder, saved = _Folder(path), SavedModel()
    is_ours = "format_version" in folder.entries and "options" in folder.entries
    root = MODEL if is_ours else _root_of(folder.entries, model_keys)
    starts: dict[str, list[int]] = {}
    extra_state = [key for key in folder.entries if key.startswith(root) and folder.is_object(key)]
    for key in folder.entries.keys() - extra_state:
        name = key if is_ours else _own_name(key, root)
        if key in _PICKLES and is_ours:
            saved.objects[key] = partial(folder.unpickled, key)
        elif name is not None and not folder.is_object(key):
            saved.tensors[name], starts[name] = folder.tensor(key)
        if not (is_ours or folder.is_object(key)) and (rest := f".{key}".partition(".state.")[2]):
            saved.tensors[STOCK + rest] = folder.tensor(key)[0]
            if rest.rpartition(".")[0] in model_keys:
                saved.tensors.pop(MODEL + key, None)  # the model's keys may have no prefix
    if is_ours:
        check_version(saved.tensors, "format_version", _NEWEST_KEYS)
    if extra_state:
        saved.objects["extra_state"] = partial(folder.rebuilt, extra_state, root)
    for key in [key for key in saved.under(MODEL) if key.rpartition(".")[2] == "last_delta"]:
        prefix = key.removesuffix("last_delta")
        if {MODEL + prefix + name for name in ("ids", "occupied")} <= saved.tensors.keys():
            saved.tables[prefix] = _take_table(saved, prefix, starts)
    return saved


class _Folder:
    def __init__(self, path: Path) -> None:
        from torch.distributed.checkpoint import FileSystemReader  # it is slow to import

        self._path, self._index = path, FileSystemReader(path).read_metadata()
        self.entries, self._files = self._index.state_dict_metadata, dict[str, SavedFile]()
        self._paths = self._index.planner_data or {}

    def is_object(self, key: str) -> bool:
        """Return whether a value is no tensor, or is a part of some module's unsharded extra state."""
        chunks = getattr(self.entries[key], "chunks", None)
        return chunks is None or (EXTRA_STATE in key.split(".") and len(chunks) == 1)

    def tensor(self, key: str) -> tuple[Tensor, list[int]]:
        """Return a tensor, and the first row of each shard that saved it."""
        form = cast("TensorStorageMetadata", self.entries[key])
        chunks = sorted(
            (chunk for chunk in form.chunks if chunk.sizes.numel()), key=lambda c: tuple(c.offsets)
        )
        if not chunks and not form.size.numel():
            return torch.empty(form.size, dtype=form.properties.dtype, device="cpu"), []
        blocks = [Block(tuple(c.offsets), self._block(key, c.offsets, c.sizes)) for c in chunks]
        return assembled(key, blocks, form.size), [block.offsets[0] for block in blocks if block.offsets]

    def unpickled(self, key: str) -> object:
        return pickle.loads(cast(bytes, self._value(key)))

    def rebuilt(self, keys: Collection[str], root: str) -> dict[str, object]:
        """Return the modules' extra state, which ``dcp`` has taken apart."""
        paths = {}
        for key in keys:
            path = self._paths.get(key, (key,))
            depth = next((n + 1 for n, part in enumerate(path) if str(part).endswith(EXTRA_STATE)), len(path))
            paths[key] = (MODEL + ".".join(map(str, path[:depth])).removeprefix(root), *path[depth:])
        return nested({key: self._value(key) for key in keys}, paths)

    def _value(self, key: str) -> object:
        if hasattr(self.entries[key], "chunks"):
            return lazy.fetched(self.tensor(key)[0])
        return self._load(self._place(key, None), "cpu", is_tensor=False)

    def _block(self, key: str, offsets: torch.Size, sizes: torch.Size) -> Tensor:
        meta = self._load(place := self._place(key, offsets), "meta")
        if not isinstance(meta, Tensor) or meta.shape != sizes:
            raise damaged(self._path, f"{key} has the wrong shape")
        if not meta.is_contiguous():
            return cast(Tensor, self._load(place, "cpu"))
        start = self._index.storage_data[place].offset + offset_in_archive(meta)
        return self._file(place).tensor(start, sizes, meta.dtype)

    def _place(self, key: str, offsets: torch.Size | None) -> "MetadataIndex":
        from torch.distributed.checkpoint.metadata import MetadataIndex

        return MetadataIndex(key, offsets)

    def _file(self, place: "MetadataIndex") -> SavedFile:
        name = self._index.storage_data[place].relative_path
        if name not in self._files:
            if not (self._path / name).is_file():
                raise damaged(self._path, f"{name} is missing")
            self._files[name] = SavedFile(self._path / name, stays_open=len(self._files) < MOST_OPEN)
        return self._files[name]

    def _load(self, place: "MetadataIndex", device: str, is_tensor: bool = True) -> object:
        where, file = self._index.storage_data[place], self._file(place)
        with file.opened() as stream:
            try:
                return load_archive(stream, where.offset, where.length, device, is_tensor)
            except Exception as error:
                raise ValueError(
                    f"cannot read {place.fqn} from {file.path}, which is damaged or compressed"
                ) from error


def _root_of(saved_keys: Collection[str], model_keys: Collection[str]) -> str:
    """Return the prefix under which most of a model's keys were saved, as in ``{"model": state}``."""
    wanted, votes = set(model_keys), Counter[str]()
    for key in saved_keys:
        cuts = [0, *(at + 1 for at, letter in enumerate(key) if letter == ".")]
        votes.update(key[:cut] for cut in cuts if key[cut:] in wanted)
    best = [root for root, count in votes.items() if count == max(votes.values())] or [""]
    if len(best) > 1 and not {"", MODEL} & {*best}:
        raise ValueError(
            f"the checkpoint has the model's keys under each of {sorted(best)}; load the one that you want "
            "with torch.distributed.checkpoint"
        )
    return next(root for root in ("", MODEL, best[0]) if root in best)


def _own_name(key: str, root: str) -> str | None:
    """Return our key for one in a user's folder, or None if it is neither the model's nor FBGEMM's."""
    before, is_state, rest = f".{key}".partition(".state.")
    if is_state and key.rpartition(".")[2] in ("momentum1", "momentum2", "exp_avg_sq", "iter"):
        return FUSED + rest if ".weight." in rest and rest.count(".") > 2 and before != root else None
    return MODEL + key.removeprefix(root) if key.startswith(root) else None


def _take_table(saved: SavedModel, prefix: str, starts: Mapping[str, list[int]]) -> list[SavedTable]:
    """Remove a ZCH table's tensors, which have the rows of each shard in turn, and return those shards."""
    names = {MODEL + prefix + name: name for name in (*KEYS, OLD_VECTORS)}
    beside = parameter_key(f"{prefix}weight")
    names |= {beside + name: name for name in saved.under(beside)}
    whole = {name: saved.tensors.pop(key) for key, name in names.items() if key in saved.tensors}
    shape = saved_shape(whole.get(OLD_VECTORS, whole.get("vectors", whole["ids"])))
    bounds = [*(starts[f"{MODEL}{prefix}ids"] or [0]), len(whole["ids"])]
    sketch_bounds = [*starts.get(MODEL + prefix + SKETCH, []), len(whole.get(SKETCH, ()))]
    whole.setdefault("capacity", integers(bounds[-1]))
    count, shards = len(bounds) - 1, []
    for number in range(count):
        own, exact = {}, {}
        for key, value in whole.items():
            name, _, place = key.partition("/")
            if place == f"{number} of {count}":
                exact[name] = value
            elif name in (*BY_ROW, OLD_VECTORS, ROW_NUMBERS) or optimizer_state.is_by_row(name, value, shape):
                own[name] = lazy.run_of(value, *bounds[number : number + 2])
            elif name == SKETCH and len(sketch_bounds) == len(bounds):
                own[name] = lazy.run_of(value, *sketch_bounds[number : number + 2])
            elif not place and name != SKETCH and (count == 1 or name != SKETCH_IN_USE):
                own[name] = value
        if number and "counters" in own:  # they are the totals, which the first shard takes
            own["counters"] = own["counters"] * integers([1, 0, 0, 0, 0])
        shards.append(SavedTable.from_tensors(own | exact))
    return shards
