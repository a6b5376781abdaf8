"""The noise and optimizer state of a parameter that is no ZCH table. Its values are saved apart."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from lowprec.distributed.shards import Shard
from lowprec.integrations.dtensor import local_of, with_local
from lowprec.io import optimizer_state
from lowprec.io.blocks import Blocks
from lowprec.io.fields import field
from lowprec.io.formats.folder import FolderEntries
from lowprec.io.formats.on_disk import Block
from lowprec.io.formats.saved_model import parameter_key
from lowprec.io.model_parts import ModelParts, place_of, walk
from lowprec.tables.memory import lazy
from lowprec.tensor.subclass import SRTensor


class SavedParameter:
    """``blocks`` are this rank's parts of ``weight``, in the order in which it holds them."""

    def __init__(self, name: str, weight: Tensor, shard: Shard | None, blocks: Blocks) -> None:
        self.name, self.weight, self.blocks, self.local = name, weight, blocks, local_of(weight)
        self.shard = shard

    def describe(self, entries: FolderEntries, optimizer: Optimizer | None) -> None:
        """Add what this rank writes."""
        if self.shard is not None and not self.shard._is_holder:
            return
        state = {"rng_state": self.local._stream.clone()} if isinstance(self.local, SRTensor) else {}
        if optimizer is not None:
            self._check_can_distribute(optimizer)
            state |= optimizer_state.describe(optimizer, self.weight)
        if self.blocks.is_split:  # its rows must be able to go to other ranks
            state, dense = optimizer_state.densified(state, None, len(self.local))
            state |= dense
        for name, value in state.items():
            key = parameter_key(self.name) + name
            if self.blocks.is_split and optimizer_state.is_by_row(name, value, self.local.shape):
                entries.add_blocks(key, self._cut(value))
                continue
            if self.shard is not None:
                entries.add(f"{key}/{place_of(self.shard)}", value)
            if self.shard is None or not self.shard._number:
                entries.add(key, value)

    def prepare(self, saved: Mapping[str, Tensor], optimizer: Optimizer | None) -> Callable[[], None]:
        """Check what is saved under this parameter's key, and return what installs it."""
        header, by_row, exact = (dict[str, Tensor]() for _ in range(3))
        for key, value in saved.items():
            name, _, place = key.partition("/")
            if place:
                exact |= {name: value} if place == place_of(self.shard) else {}
            elif optimizer_state.is_by_row(name, value, self.blocks.shape):
                by_row[name] = value
            elif self.shard is not None and name.endswith("rng_state"):
                header[name] = self.shard._own_stream(field(saved, key, torch.int64, 4))
            else:
                header[name] = value
        if self.shard is not None and not self.shard._is_holder:
            return lambda: None
        header |= exact
        if self.blocks.is_split:
            header, dense = optimizer_state.densified(header, None, self.blocks.shape[0])
            by_row |= dense
        stream = field(header, "rng_state", torch.int64, 4) if "rng_state" in header else None
        give_state = None
        if optimizer is not None:
            place_rows = partial(self._place, optimizer, by_row)
            give_state = optimizer_state.prepare(header, by_row, optimizer, self.weight, place_rows)

        def install() -> None:
            if isinstance(self.local, SRTensor) and stream is not None:
                self.local._stream.copy_(stream)
            state = {} if give_state is None else give_state()
            for name in {key.split(".", 2)[2].rpartition(".")[0] for key in by_row} & state.keys():
                state[name] = with_local(self.weight, cast(Tensor, state[name]))

        return install

    def _place(
        self, optimizer: Optimizer, by_row: Mapping[str, Tensor], key: str, dtype: torch.dtype
    ) -> Callable[[], Tensor]:
        saved = by_row[key]
        is_full = saved.shape == self.blocks.shape
        shape = self.local.shape if is_full else (len(self.local), *saved.shape[1:])
        memory = optimizer_state.memory_for(optimizer, self.weight, shape, dtype)

        def copy() -> Tensor:
            new = memory()
            if self.blocks.is_split:
                Blocks(tuple(saved.shape), self._cut(new)).fill(saved)
                return new
            return lazy.copy_rows_(new, saved)

        return copy

    def _cut(self, state: Tensor) -> list[Block]:
        """Return this rank's state by row as blocks of the whole's."""
        parts = state.split([len(block.tensor) for block in self.blocks.own])
        return [
            Block(block.offsets[: state.dim()], part)
            for block, part in zip(self.blocks.own, parts, strict=True)
        ]

    def _check_can_distribute(self, optimizer: Optimizer) -> None:
        has_whole_rows = self.local.shape[1:] == self.weight.shape[1:]
        shapes = [self.weight.shape, *[self.weight.shape[:1]] * has_whole_rows]
        for name, value in optimizer.state.get(self.weight, {}).items():
            if local_of(value) is not value and value.dim() and value.shape not in shapes:
                raise TypeError(
                    f"the {name!r} state of {self.name} is a DTensor of another shape, which load could not "
                    "restore; leave its optimizer out, and save that with torch.distributed.checkpoint"
                )


def parameters_of(parts: ModelParts, weights: Mapping[str, Tensor]) -> list[SavedParameter]:
    """Return those of a model's ``weights`` that are no ZCH tables."""
    tables = {id(module.weight) for module in parts.tables.values()}
    shards = {id(module.weight): module for _, module in walk(parts.root) if isinstance(module, Shard)}
    found = []
    for name, weight in weights.items():
        if id(weight) not in tables:
            shard = shards.get(id(weight))
            blocks = Blocks.of(weight if shard is None else shard.state_dict()["weight"])
            found.append(SavedParameter(name, weight, shard, blocks))
    return found
