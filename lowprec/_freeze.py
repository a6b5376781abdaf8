"""``freeze``, which joins the frozen tables of ``serving`` with what ``torchrec`` adds to them."""

import os
import sys
from collections.abc import Mapping

import torch
from torch import nn

from lowprec._checks import int_at_least
from lowprec.serving.arrays import MAX_ROWS
from lowprec.serving.checkpoint import open_checkpoint
from lowprec.serving.freezer import ByTable, Freezer
from lowprec.tensor.dtypes import TABLE_DTYPES


def freeze(
    model: nn.Module,
    *,
    dtype: ByTable[torch.dtype] = None,
    capacity: ByTable[int] = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Return a copy of ``model`` for serving, in which each of lowprec's tables is plain torch.

    The copy has the same ``forward``, and gives what ``model`` gives in eval mode. It can go through
    ``torch.export``, AOTInductor, ONNX and TorchScript, and what they make runs without lowprec.
    ``model`` is left as it was. docs/serving.md has the details.

    A frozen table keeps the live one's plain attributes, such as ``padding_idx``. It has ``num_ids``,
    ``contains``, ``sample``, ``topk``, and ``export_rows``, whose vectors are float32.

    ``dtype`` and ``capacity`` are each one value, or a dict by a table's name or by its path in the model.

    Args:
        model: A model, a collection or a table. If it is sharded, every rank must call this, and each
            gets the whole of it.
        dtype: The tables' storage: ``torch.float32``, ``bfloat16``, ``float16``, ``int8`` or ``int4``,
            rounded to nearest. ``None`` keeps each table's own.
        capacity: How many ids each ZCH table has room for. Shapes then do not depend on the ids, so an
            exported graph takes any later freeze with the same capacity. ``None`` leaves no spare room.
        checkpoint: A folder from :func:`lowprec.save`, on any number of ranks. All values then
            come from there, so ``model`` may be on the meta device. One process does this alone.

    >>> from lowprec import ZCHEmbeddingBag
    >>> table = ZCHEmbeddingBag(1000, 8, mode="sum")
    >>> _ = table(torch.tensor([[2**60, -1, 7]]))
    >>> frozen = freeze(table, dtype=torch.int8)
    >>> frozen.num_ids, frozen(torch.tensor([[7, 8]])).shape
    (3, torch.Size([1, 8]))
    """
    if not isinstance(model, nn.Module):
        hint = "; for a saved one, call freeze(model, checkpoint=folder)"
        raise TypeError(
            f"model must be an nn.Module, got {type(model).__name__}"
            + hint * isinstance(model, (str, os.PathLike))
        )
    for each in dtype.values() if isinstance(dtype, Mapping) else [dtype]:
        if each is not None and each not in TABLE_DTYPES:
            raise ValueError(
                f"dtype must be None or one of {', '.join(map(str, TABLE_DTYPES))}; got {each!r}"
            )
    for room in capacity.values() if isinstance(capacity, Mapping) else [capacity]:
        if room is not None:
            int_at_least("capacity", room, 0, MAX_ROWS - 1)
    kind = Freezer
    if sys.modules.get("torchrec") is not None:  # optional, and slow to import
        from lowprec.torchrec.frozen.freezer import TorchrecFreezer

        kind = TorchrecFreezer
    freezer = kind(model, dtype, capacity)
    if checkpoint is not None:
        freezer.checkpoint = open_checkpoint(checkpoint, freezer.model)
    return freezer.frozen()
