"""Running under ``torchrun``: each rank holds the rows of its own ids, and a copy of the model."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch import Tensor

_T = TypeVar("_T")


class Ranks(NamedTuple):
    """This process's place. An id belongs to rank ``id % size``, which knows it as ``id // size``."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def combined(self, vectors: Tensor) -> Tensor:
        """Fill in the vectors that other ranks looked up. Gradients reach only this rank's own."""
        if self.size == 1:
            return vectors
        total = vectors.detach().clone()
        dist.all_reduce(total, group=self.group)
        return total + (vectors - vectors.detach())

    def gathered(self, value: _T) -> list[_T]:
        """Return every rank's ``value``."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values


@contextlib.contextmanager
def joined() -> Iterator[Ranks]:
    """Join the other ranks, if this process is one of several."""
    is_initialized = dist.is_available() and dist.is_initialized()
    if not is_initialized and not ("RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1):
        yield Ranks()
        return
    group = dist.new_group(backend="gloo") if is_initialized else dist.init_process_group("gloo")
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size(), group)
    finally:
        dist.destroy_process_group(group)
