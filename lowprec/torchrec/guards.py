"""Refusing the uses of torchrec that would go wrong without a word."""

import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NoReturn
from weakref import WeakSet

from torch import nn
from torch.optim import Optimizer
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBag, ShardedEmbeddingBagCollection
from torchrec.optim.keyed import KeyedOptimizer

from lowprec.tensor.subclass import SRTensor
from lowprec.torchrec.modules import ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, tables_of
from lowprec.zch.table import Table

COLLECTIONS = (ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, EmbeddingBagCollection, EmbeddingCollection)

_SHARDS: "WeakSet[nn.Module]" = WeakSet()
_MARK = "rank_local"
_HOW_TO_SHARE = "to share a table, list several features in its config"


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
    places = [model, *(c for m in model.modules() for c in m._modules.values() if c is not None)]
    users = defaultdict(list)
    for child in places:
        for parameter in child.parameters(recurse=False):
            users[id(parameter)].append(child)
    for holder in holders:
        is_alone = isinstance(holder, Table)  # and so is replaced under all of its names
        for name, table in ({"weight": holder} if is_alone else tables_of(holder)).items():
            found = users[id(table.weight)]
            others = [child for child in found if child is not table]
            if others or (len(found) > 1 and not is_alone):
                raise ValueError(
                    f"{name!r} of a {type(holder).__name__} is tied to a {type([*others, table][0]).__name__}"
                    f" elsewhere in the model, and replacing it would break the tie; {_HOW_TO_SHARE}"
                )


def refuse_leftover_ties(replaced: nn.Module) -> None:
    """Do the job of ``check_untied`` where the model is out of sight: at the first backward pass.

    A gradient for a replaced weight comes from a module that was tied to it, unless the replaced
    module is itself still called, as a reference might be.
    """

    def refuse(name: str, _: Any) -> NoReturn:
        raise RuntimeError(
            f"{name!r} of a {kind} was tied to another module, and sharding it broke the tie; {_HOW_TO_SHARE}"
        )

    def stand_down(*_: Any) -> None:
        while handles:
            handles.pop().remove()

    kind = type(replaced).__name__
    weights = [(name, weight) for name, weight in replaced.named_parameters() if weight.requires_grad]
    handles = [weight.register_hook(functools.partial(refuse, name)) for name, weight in weights]
    handles.append(replaced.register_forward_pre_hook(stand_down))


def watch_shard(shard: nn.Module) -> None:
    """Keep the state of any optimizer that trains ``shard`` from being saved as if it were replicated."""
    _guard_optimizers()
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
def _guard_optimizers() -> None:
    """Wrap the classes: a hook would miss an optimizer that has yet to step, and torchrec's run none."""
    _guard_state_dict(Optimizer, _by_number)
    _guard_state_dict(KeyedOptimizer, lambda optimizer, _: optimizer.params.items())


def _by_number(optimizer: Optimizer, saved: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    for packed, group in zip(saved.get("param_groups", ()), optimizer.param_groups, strict=False):
        yield from zip(packed["params"], group["params"], strict=False)


def _guard_state_dict(kind: Any, keyed_weights: Callable[..., Iterable[tuple[Any, Any]]]) -> None:
    """Put a mark in each shard's entry, where it survives re-keying, and take it out again on load."""
    describe, restore = kind.state_dict, kind.load_state_dict

    @functools.wraps(describe)
    def state_dict(self: Any) -> Any:
        saved, weights = describe(self), {id(shard.weight) for shard in _SHARDS}
        entries = saved.get("state", {})
        for key, weight in keyed_weights(self, saved):
            if id(weight) in weights and entries.get(key):
                entries[key] = {**entries[key], _MARK: _RankLocal()}  # the entry itself is the live state
        return saved

    @functools.wraps(restore)
    def load_state_dict(self: Any, state_dict: Any) -> Any:
        entries = state_dict.get("state", {})
        unmarked = {
            key: {name: value for name, value in entry.items() if name != _MARK}
            for key, entry in entries.items()
            if isinstance(entry, Mapping) and _MARK in entry
        }
        return restore(self, {**state_dict, "state": {**entries, **unmarked}} if unmarked else state_dict)

    kind.state_dict, kind.load_state_dict = state_dict, load_state_dict


def _refuse_our_tables(stock: Any) -> None:
    """Have one of torchrec's sharded modules raise, rather than put its own tables in place of ours."""
    build = stock.__init__

    @functools.wraps(build)
    def checked(self: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        if is_ours(module) and stock is ShardedEmbeddingBag:
            raise TypeError(
                "torchrec's EmbeddingBagSharder would replace this lowprec table with its own, and lose its "
                "values and its rounding. Put the table in an EmbeddingBagCollection and use "
                "lowprec.torchrec.shard(model), or leave that sharder out to replicate it."
            )
        if is_ours(module):
            raise TypeError(
                f"torchrec's stock sharder would replace the lowprec tables of this {type(module).__name__} "
                "with its own, and lose their values and their rounding. Use lowprec.torchrec.shard(model), "
                "or pass sharders=lowprec.torchrec.get_sharders()."
            )
        build(self, module, *args, **kwargs)

    stock.__init__ = checked


_refuse_our_tables(ShardedEmbeddingBag)
_refuse_our_tables(ShardedEmbeddingBagCollection)
_refuse_our_tables(ShardedEmbeddingCollection)
