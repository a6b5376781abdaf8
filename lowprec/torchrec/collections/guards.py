"""Refusing the uses of torchrec that would go wrong without a word."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection

from lowprec.integrations.exporting import has_forward_hooks
from lowprec.integrations.module_hooks import children
from lowprec.modules.grouping import is_plain_zch
from lowprec.modules.zch_module import TableModule
from lowprec.torchrec.collections.zch_collections import (
    ZCHEmbeddingBagCollection,
    ZCHEmbeddingCollection,
    tables_of,
)

COLLECTIONS = (ZCHEmbeddingBagCollection, ZCHEmbeddingCollection, EmbeddingBagCollection, EmbeddingCollection)

_HOW_TO_SHARE = "to share a table, list several features in its config"


def check_not_subclassed(path: str, module: nn.Module) -> None:
    """Raise if ``module`` is a collection whose own code would be lost when it is replaced."""
    if isinstance(module, COLLECTIONS) and type(module) not in COLLECTIONS:
        raise TypeError(
            f"{path or 'the model'} is a {type(module).__name__}, a subclass of a collection, and replacing "
            "it would lose its code; make it a module that holds a collection"
        )


def check_ordinary(tables: Mapping[str, Any], is_alone: bool = False) -> None:
    """Raise if a table has settings or code that its replacement would lack. A lone one keeps its hooks."""
    for name, table in tables.items():
        for option, default in {"padding_idx": None, "max_norm": None, "scale_grad_by_freq": False}.items():
            if getattr(table, option, default) != default and not isinstance(table, TableModule):
                raise ValueError(f"table {name!r} sets {option}, which torchrec's configs cannot express")
        if not (is_alone or is_plain_zch(table) or runs_only_stock_code(table)):
            raise ValueError(
                f"table {name!r} has a forward or forward hooks of its own, which its replacement would not "
                "run; move that code to the collection's hooks, or to the module that calls it"
            )


def runs_only_stock_code(table: nn.Module) -> bool:
    """Return whether calling a table does no more than torch's own lookup."""
    forward = getattr(table.forward, "__func__", None)
    return forward in (nn.Embedding.forward, nn.EmbeddingBag.forward) and not has_forward_hooks(table)


def check_untied(model: nn.Module, holders: Iterable[nn.Module]) -> None:
    """Raise if anything else in ``model`` has the weight of a table that is about to be replaced."""
    places = [model, *(c for m in model.modules() for c in children(m).values())]
    users = defaultdict(list)
    for child in places:
        for parameter in child.parameters(recurse=False):
            users[id(parameter)].append(child)
    for holder in holders:
        is_alone = isinstance(holder, TableModule)  # and so is replaced under all of its names
        for name, table in ({"weight": holder} if is_alone else tables_of(holder)).items():
            found = users[id(table.weight)]
            others = [child for child in found if child is not table]
            if others or (len(found) > 1 and not is_alone):
                raise ValueError(
                    f"{name!r} of a {type(holder).__name__} is tied to a {type([*others, table][0]).__name__}"
                    f" elsewhere in the model, and replacing it would break the tie; {_HOW_TO_SHARE}"
                )


def refuse_leftover_ties(replaced: nn.Module, sharded: nn.Module) -> None:
    """Do the job of ``check_untied`` where the model is out of sight: at the first backward pass.

    A gradient for a replaced weight comes from a module that was tied to it, unless the replaced
    module is itself still called, as a reference might be.
    """

    def refuse(name: str, _: object) -> NoReturn:
        raise RuntimeError(
            f"{name!r} of a {kind} was tied to another module, and sharding it broke the tie; {_HOW_TO_SHARE}"
        )

    def stand_down(*_: object) -> None:
        while handles:
            handles.pop().remove()

    kind, kept = type(replaced).__name__, set(sharded.parameters())
    weights = [(name, w) for name, w in replaced.named_parameters() if w.requires_grad and w not in kept]
    handles = [weight.register_hook(functools.partial(refuse, name)) for name, weight in weights]
    handles.append(replaced.register_forward_pre_hook(stand_down))
