"""Where the values of a ``torch.distributed.checkpoint`` folder lie in its files.

torch's reader loads the whole of a saved shard to give any part of it. Each is a ``torch.save``
archive inside a file, in which a tensor's bytes lie uncompressed, so they can be read in place.
"""

from collections.abc import Mapping
from typing import BinaryIO

import torch
from torch import Tensor

from lowprec.integrations.patching import attribute
from lowprec.integrations.private_names import private

_FEATURE = "reading a folder that torch.distributed.checkpoint wrote"


def load_archive(stream: BinaryIO, offset: int, length: int, device: str, is_tensor: bool = True) -> object:
    """Return the value in an archive. A tensor on the meta device is not read."""
    view = private("torch.distributed.checkpoint.utils._create_file_view", _FEATURE)(stream, offset, length)
    return torch.load(view, device, weights_only=is_tensor)


def offset_in_archive(meta: Tensor) -> int:
    """Return where the bytes start of a tensor that ``load_archive`` gave on the meta device."""
    start = attribute(meta.untyped_storage(), "_checkpoint_offset", _FEATURE)
    return start + int(meta.storage_offset()) * meta.itemsize


def nested(values: Mapping[str, object], paths: Mapping[str, tuple[str | int, ...]]) -> dict[str, object]:
    """Return the dicts and lists that were flattened to ``values``, given the path of each."""
    return private("torch.distributed.checkpoint._nested_dict.unflatten_state_dict", _FEATURE)(values, paths)
