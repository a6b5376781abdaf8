"""This rank's part of a model's tensor, which may be sharded, and filling that from a saved one."""

from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.integrations.dtensor import local_of
from lowprec.integrations.optional import is_sharded_tensor
from lowprec.io.formats.on_disk import Block, box
from lowprec.io.restore_table import write_vectors
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import pieces
from lowprec.tensor.packing import check_values, converted, saved_form, saved_packing, saved_rows, saved_shape


class Blocks(NamedTuple):
    """The ``shape`` of a tensor's values, and its blocks on this rank, as views in their saved form."""

    shape: tuple[int, ...]
    own: list[Block]
    is_split: bool = False  # whether another rank has any of it that this one lacks

    @staticmethod
    def of(value: Tensor) -> "Blocks":
        if is_sharded_tensor(value):
            whole, shards = value.metadata(), value.local_shards()  # type: ignore[attr-defined]
            form = torch.empty(whole.size, dtype=value.dtype, device="meta")
            own = [Block(tuple(shard.metadata.shard_offsets), shard.tensor.detach()) for shard in shards]
            return Blocks(saved_shape(form), own, True)
        if (local := local_of(value)) is value:
            tensor = saved_form(value)
            return Blocks(saved_shape(tensor), [Block((0,) * tensor.dim(), tensor)])
        # torchrec's DTensors hold a list of shards, where others hold one.
        tensors = local.local_shards() if hasattr(local, "local_shards") else [local]
        chunks, own = value.__create_chunk_list__(), []  # type: ignore[attr-defined]
        for chunk, tensor in zip(chunks, map(saved_form, tensors), strict=False):
            own.append(Block((*chunk.offsets, *[0] * (tensor.dim() - value.dim())), tensor))
        is_split = not all(each.is_replicate() for each in value.placements)  # type: ignore[attr-defined]
        return Blocks(tuple(value.shape), own, is_split)

    def check(self, name: str, saved: Tensor, is_converted: bool) -> None:
        """Raise if this rank's part of ``saved``, which has the right shape, would lose its values here."""
        for offsets, target in self.own:
            if _is_recoded(target, saved) or (is_converted and target.dtype != saved.dtype):
                dtype = (saved_packing(target) or target).dtype
                check_values(name, *saved_rows(_rows_for(offsets, target, saved)), dtype)

    def fill(self, saved: Tensor) -> None:
        """Copy this rank's part of ``saved``, in any precision, a piece at a time."""
        for offsets, target in self.own:
            rows = _rows_for(offsets, target, saved)
            if not target.dim():
                target.copy_(saved)
            elif not _is_recoded(target, saved) and target.shape == rows.shape:
                lazy.copy_rows_(target, rows)
            elif packing := saved_packing(target):
                write_vectors(target.flatten(1), *saved_rows(rows), packing.dtype)
            else:
                for place, piece in pieces(rows):
                    values = converted(*saved_rows(piece), torch.float32) if saved_packing(piece) else piece
                    target[place] = values[:, *box(offsets[1:], target.shape[1:])]


def _is_recoded(target: Tensor, saved: Tensor) -> bool:
    return saved_packing(target) != saved_packing(saved)


def _rows_for(offsets: tuple[int, ...], target: Tensor, saved: Tensor) -> Tensor:
    return lazy.run_of(saved, offsets[0], offsets[0] + len(target)) if target.dim() else saved
