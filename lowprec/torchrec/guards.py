"""Refusing the uses of torchrec that would go wrong without a word."""

import functools
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.modules import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, tables_of
from lowprec.zch.table import Table

COLLECTIONS = (ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, EmbeddingBagCollection, EmbeddingCollection)

_SHARDS: "WeakSet[nn.Module]" = WeakSet()
_SEEN: "WeakSet[Optimizer]" = WeakSet()


def is_ours(module: nn.Module) -> bool:
    """Return whether ``module`` holds a ZCH table or a converted one."""
    has_zch = any(isinstance(child, Table) for child in module.modules())
    return has_zch or any(isinstance(parameter, SRTensor) for parameter in module.parameters())


def check_not_subclassed(path: str, module: nn.Module) -> None:
    """Raise if ``module`` is a collection whose own code would be lost when it is replaced."""
    if isinstance(module, COLLECTIONS) and type(module) not in COLLECTIONS:
        raise TypeError(
            f"{path or 'the model'} is a {type(module).__name__}, a subclass of a collection, and replacing "
            "it would lose its code; make it a module that holds a collection"
        )


def check_ordinary(tables: Mapping[str, Any]) -> None:
    """Raise if a table has settings that its replacement would not have."""
    for name, table in tables.items():
        if hasattr(table.weight, "_in_backward_optimizers") or hasattr(table.weight, "_optimizer_classes"):
            raise ValueError(
                f"table {name!r} has an optimizer from apply_optimizer_in_backward, which is for FBGEMM's "
                "tables. Leave that call out, and afterwards give the tables to an ordinary optimizer, such "
                "as lowprec.optim.RowwiseAdagrad(..., sparse_step=True)."
            )
        for option, default in {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}.items():
            if getattr(table, option, default) != default:
                raise ValueError(f"table {name!r} sets {option}, which torchrec's configs cannot express")


def check_untied(model: nn.Module, holders: Iterable[nn.Module]) -> None:
    """Raise if anything else in ``model`` has the weight of a table that is about to be replaced."""
    uses: dict[int, int] = {}
    for module in model.modules():
        for child in module._modules.values():
            for parameter in () if child is None else child.parameters(recurse=False):
                uses[id(parameter)] = uses.get(id(parameter), 0) + 1
    for parameter in model.parameters(recurse=False):
        uses[id(parameter)] = uses.get(id(parameter), 0) + 1
    for holder in holders:
        if isinstance(holder, Table):  # a table that stands alone is replaced under all of its names
            others = [m for m in model.modules() if m is not holder]
            tied = ["weight"] * any(p is holder.weight for m in others for p in m.parameters(recurse=False))
        else:
            tied = [name for name, table in tables_of(holder).items() if uses[id(table.weight)] > 1]
        if tied:
            raise ValueError(
                f"{tied[0]!r} of a {type(holder).__name__} is tied to another module, and replacing it would "
                "break the tie; to share a table, list several features in its config"
            )


def watch_shard(shard: nn.Module) -> None:
    """Keep the state of any optimizer that trains ``shard`` from being saved as if it were replicated."""
    _install_step_hook()
    _SHARDS.add(shard)


class _RankLocal:
    """Stops ``torch.distributed.checkpoint``, which would keep one rank's state for all. Others pass it."""

    def __create_write_items__(self, *_: Any) -> NoReturn:
        raise ValueError(
            "this optimizer trains sharded tables, so each rank's state is different, but "
            "torch.distributed.checkpoint would keep only one; "
            "use lowprec.torchrec.save(path, model, optimizer)"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()

    def __deepcopy__(self, memo: Any) -> "_RankLocal":
        return self


@functools.cache
def _install_step_hook() -> None:
    register_optimizer_step_post_hook(_mark_optimizer)


@torch.compiler.disable
def _mark_optimizer(optimizer: Optimizer, *_: Any) -> None:
    if optimizer in _SEEN or not hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        return
    _SEEN.add(optimizer)
    optimizer.register_state_dict_post_hook(_mark_state)


def _mark_state(optimizer: Optimizer, state: dict[str, Any]) -> None:
    weights = {id(shard.weight) for shard in _SHARDS}
    if any(id(weight) in weights and own for weight, own in optimizer.state.items()):
        state["rank_local"] = _RankLocal()


def _refuse_our_tables(stock: Any) -> None:
    """Have one of torchrec's sharded collections raise, rather than put its own tables in place of ours."""
    build = stock.__init__

    @functools.wraps(build)
    def checked(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if is_ours(module):
            raise TypeError(
                f"torchrec's stock sharder would replace the lowprec tables of this {type(module).__name__} "
                "with its own, and lose their values and their rounding. Use lowprec.torchrec.shard(model), "
                "or pass sharders=lowprec.torchrec.get_sharders()."
            )
        build(self, module, *args, **kwargs)

    stock.__init__ = checked


_refuse_our_tables(ShardedEmbeddingBagCollection)
_refuse_our_tables(ShardedEmbeddingCollection)
