"""Turning the ids that users have into int64."""

from collections.abc import Iterable, Mapping
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

__all__ = ["hash_ids"]

_PIECE = 2**16  # values of an array that are Python objects at a time


def hash_ids(values: Any) -> Tensor:
    """Return an int64 id for each string, bytes or UUID: the same on every machine and in every release.

    The id is the XXH3 64-bit hash, with seed 0, read as signed. A string is hashed as its UTF-8 bytes,
    and a ``uuid.UUID`` as its 16 bytes, so a UUID and its text have different ids. Among ``n`` distinct
    values, about ``n**2 / 2**65`` pairs share an id: a chance of 1 in 3,700 at 100 million. The hash is
    not cryptographic, so it neither hides a value nor stops someone from crafting a collision.

    Args:
        values: One value, a list or other iterable, a NumPy array, whose shape the result takes, or an
            Arrow array. A null is an error, and so is a whole data frame or dict.

    >>> hash_ids(["user:7", b"user:7", ""])
    tensor([  29187807295497908,   29187807295497908, 3244421341483603138])
    """
    if isinstance(values, (str, bytes, bytearray, UUID)):
        return hash_ids([values])[0]
    if isinstance(values, Mapping) or hasattr(type(values), "columns"):  # it would iterate over its names
        raise TypeError(
            f"values is a {type(values).__name__}; pass one column of it, as in hash_ids(values[name]), "
            "or a list of its keys"
        )
    if isinstance(values, np.ndarray):
        shape, flat = values.shape, values.reshape(-1)
        pieces = (_from_numpy(flat[at : at + _PIECE]) for at in range(0, len(flat), _PIECE))
    elif hasattr(values, "to_pylist"):
        shape = (len(values),)
        pieces = (_from_arrow(values[at : at + _PIECE]) for at in range(0, len(values), _PIECE))
    elif isinstance(values, Iterable):
        listed = list(values)
        shape, pieces = (len(listed),), (listed[at : at + _PIECE] for at in range(0, len(listed), _PIECE))
    else:
        raise TypeError(f"values must be strings, bytes or UUIDs, got {type(values).__name__}")
    hashes = np.empty(shape, np.uint64)
    for number, piece in enumerate(pieces):
        first = number * _PIECE
        hashes.reshape(-1)[first : first + len(piece)] = np.fromiter(
            map(xxh3_64_intdigest, _encoded(piece, first)), np.uint64, len(piece)
        )
    return torch.from_numpy(hashes.view(np.int64))


def _from_numpy(values: np.ndarray) -> list[Any]:
    """NumPy takes the zero bytes that end an ``S`` value for padding. That is safe only for text."""
    if values.dtype.kind == "S":
        for value in values[np.strings.str_len(values) < values.itemsize].tolist():
            _check_is_text(value, values.itemsize)
    return values.tolist()


def _check_is_text(value: bytes, size: int) -> None:
    if b"\0" in value or value.decode(errors="ignore").encode() != value:
        raise ValueError(
            f"{value!r} is not UTF-8 text, so its S{size} array may have dropped zero bytes from its end. "
            f"If every value has {size} bytes, pass values.view('V{size}'); if not, values.astype(object)."
        )


def _from_arrow(values: Any) -> list[Any]:
    if getattr(getattr(values, "type", None), "extension_name", None) != "arrow.uuid":
        return values.to_pylist()
    # That would make two Python objects of each UUID on the way to its bytes.
    return values.cast(values.type.storage_type).to_numpy(zero_copy_only=False).tolist()


def _encoded(values: list[Any], first: int) -> Iterable[bytes | bytearray]:
    kinds = set(map(type, values))
    if kinds == {str}:
        return map(str.encode, values)
    return values if kinds == {bytes} else map(_bytes_of, values, range(first, first + len(values)))


def _bytes_of(value: Any, place: int) -> bytes | bytearray:
    if isinstance(value, UUID):
        return value.bytes
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, (bytes, bytearray)):
        return value
    hint = "; a table takes integers as they are" if isinstance(value, (int, np.integer, Tensor)) else ""
    raise TypeError(f"values must be strings, bytes or UUIDs, but value {place} is {value!r}{hint}")
