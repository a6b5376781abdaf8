"""Filling stock tables from ZCH ones, by id."""

import torch
from torch import Tensor, nn

from lowprec.serving.frozen_tables import FrozenTable, TiedLinear
from lowprec.serving.live_rows import is_zch, piece_rows
from lowprec.torchrec.frozen.freezer import TorchrecFreezer


def copy_to_stock(model: nn.Module, stock: nn.Module) -> None:
    """Fill a model that has stock tables from its ZCH twin, so that row ``i`` is the vector of id ``i``.

    A ZCH table's rows are not in that order, so its state dict cannot go in a stock table. The row of
    an id that ``model`` lacks gets zeros, or its fallback. Unlike a miss, that row counts in a bag's mean.

    Args:
        model: A model that is live or frozen. If it is sharded, every rank must call this.
        stock: The same model, not sharded, with an ``nn.Embedding`` or ``nn.EmbeddingBag`` for each table,
            as in torchrec's collections. If an id is outside its table, this raises and nothing changes.

    >>> from lowprec import ZCHEmbedding
    >>> table, stock = ZCHEmbedding(100, 4), nn.Embedding(10, 4)
    >>> vectors = table(torch.tensor([7, 2]))
    >>> copy_to_stock(table, stock)
    >>> torch.equal(stock(torch.tensor([7, 2])), vectors)
    True
    """
    is_live = any(map(is_zch, model.modules())) or not any(
        isinstance(m, FrozenTable) for m in model.modules()
    )
    frozen = TorchrecFreezer(model).frozen() if is_live else model
    named = frozen.named_modules(remove_duplicate=False)
    tables = {f"{path}." if path else "": table for path, table in named if isinstance(table, FrozenTable)}
    rest = {key: value for key, value in frozen.state_dict().items() if not key.startswith(tuple(tables))}
    named = frozen.named_modules(remove_duplicate=False)
    rest |= {f"{path}.weight": layer.weight for path, layer in named if isinstance(layer, TiedLinear)}
    targets, keys = stock.state_dict(keep_vars=True), {*rest, *(prefix + "weight" for prefix in tables)}
    if odd := sorted(keys ^ set(targets)):
        raise ValueError(
            f"only one of the two models has {odd[0]}; stock must be the same but for its tables"
        )
    for key, target in targets.items():
        if not isinstance(target, Tensor):  # a module's extra state
            continue
        if type(target) not in (Tensor, nn.Parameter) or target.is_meta:
            raise TypeError(f"the stock model's {key} must be a plain tensor, and not on the meta device")
        if key in rest and rest[key].shape != target.shape:
            raise ValueError(f"{key} has shape {tuple(rest[key].shape)}, but {tuple(target.shape)} in stock")
    for prefix, table in tables.items():
        _check_fits(prefix + "weight", table, targets[prefix + "weight"])

    stock.load_state_dict(rest, strict=False)
    for prefix, table in tables.items():
        weight, step = targets[prefix + "weight"].detach(), piece_rows(table.embedding_dim)
        for first in range(0, len(weight), step):
            weight[first : first + step] = table._decoded(torch.arange(first, min(first + step, len(weight))))


def _check_fits(key: str, table: FrozenTable, weight: Tensor) -> None:
    if weight.shape[1:] != (table.embedding_dim,):
        raise ValueError(f"{key} has width {table.embedding_dim}, but shape {tuple(weight.shape)} in stock")
    ids = table._held(table.arrays())[0]
    if len(strays := ids[(ids < 0) | (ids >= len(weight))]):
        raise ValueError(
            f"{key} holds id {int(strays[0])}, which is outside the stock table's {len(weight):,} rows; "
            "give that more rows, or serve lowprec.freeze(model)"
        )
