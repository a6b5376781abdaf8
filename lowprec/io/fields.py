"""Taking a tensor out of saved data, which may hold anything."""

from collections.abc import Mapping

import torch
from torch import Tensor

from lowprec.tensor.packing import saved_form, saved_packing
from lowprec.tensor.subclass import SRTensor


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


def vectors_field(tensors: Mapping[str, Tensor], name: str, count: int | None) -> Tensor:
    """Return ``count`` saved vectors, checked: floating point, or packed rows in their saved form."""
    if isinstance(tensors.get(name), SRTensor):
        tensors = {name: saved_form(tensors[name])}
    if saved_packing(tensors.get(name)):
        return field(tensors, name, torch.uint8, count, *tensors[name].shape[1:])
    return field(tensors, name, None, count, None)


def check_version(tensors: Mapping[str, Tensor], name: str, newest: int) -> int:
    """Return the format that ``name`` gives, or raise unless this release reads it."""
    version = int(field(tensors, name, torch.int64))
    if not 1 <= version <= newest:
        raise ValueError(
            f"the saved data has {name} {version}, but this lowprec reads up to {newest}; upgrade lowprec"
        )
    return version


def integers(values: object) -> Tensor:
    """Return a number, or lists of them, as they are saved."""
    return torch.tensor(values, dtype=torch.int64, device="cpu")
