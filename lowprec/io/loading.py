"""Loading a checkpoint into any model, on any number of ranks. All is checked before anything changes."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from lowprec._checks import warn
from lowprec.distributed import rank_local
from lowprec.distributed.ranks import Ranks
from lowprec.distributed.shards import IdShard
from lowprec.integrations.dtensor import local_of
from lowprec.io import restore_table
from lowprec.io.delta_log import DeltaLog, has_log, position_in
from lowprec.io.followers import followers_in
from lowprec.io.formats import folder
from lowprec.io.formats.saved_model import MODEL, POSITION, SavedModel
from lowprec.io.matching import Differences, Match
from lowprec.io.model_optimizers import ModelOptimizers
from lowprec.io.model_parts import ModelParts, SavedModule, is_sharded, ranks_of, walk
from lowprec.io.optimizer_wrappers import Optimizers
from lowprec.io.position import POSITION_KEYS, Position
from lowprec.io.resharding import share_of
from lowprec.io.saved_parameter import parameters_of
from lowprec.io.saved_table import SavedTable
from lowprec.io.turns import lock_for
from lowprec.kernels.memory import mark_changed
from lowprec.tables.memory.lazy import fetched
from lowprec.tables.zch_table import table_of
from lowprec.tensor.packing import saved_form
from lowprec.tensor.subclass import SRTensor

_T = TypeVar("_T")


def load(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
    log: DeltaLog | None = None,
) -> object:
    """Restore what :func:`save` wrote, and return its ``extra``. Every rank must call this.

    The ranks, the plan, the precisions and the capacities of ZCH tables may all differ. A folder that
    ``torch.distributed.checkpoint`` wrote loads too, and a stock table's rows then become a ZCH table's ids.
    If anything does not fit, every rank raises and nothing changes. A checkpoint holds pickles, so load only
    one that you trust.

    Args:
        optimizer: Its state and options go by the names of its parameters.
        strict: If False, what the checkpoint lacks starts fresh, as does a dense layer whose shape has
            changed, and what the model lacks is skipped. A warning lists them, and :func:`compare` too.
        log: A :class:`DeltaLog` of the model, which takes the place of the one that was saved.
    """
    ranks = ranks_of(model)
    match = _match(path, model, optimizer, ranks, checks_bytes=True)
    parts, saved, optimizers = match.parts, match.saved, match.optimizers
    with ranks.together():
        parts.check_real()
        if log is not None:
            log._check_follows(parts)
            match.new += [] if has_log(saved) else ["the log"]
    differences = match.differences(ranks)
    if strict and any(differences):
        raise ValueError(f"{differences}; is it another model's? Pass strict=False to load the rest.")
    with ranks.together():
        _check_tensors(match)
        wrappers, extra = saved.named_objects("wrappers"), saved.unpickled("extra")
        optimizers.wrappers.check(wrappers)
        restore_options = optimizers.prepare_options(
            saved.unpickled("options"), match.saved_names, match.without_state, strict
        )
        installs = [
            _named(each.name, partial(each.prepare, match.beside(each.name), match.trainer_of(each.name)))
            for each in parameters_of(parts, optimizers.weights)
            if each.name not in match.fresh
        ]
    is_server = not any(ranks.gather(log is not None))  # replicas must agree, though only one keeps a log
    position = position_in(saved) if is_server and has_log(saved) else None
    tables = {}
    for prefix, shards in match.tables.items():
        module, name = parts.tables[prefix], prefix[:-1] or "the table"
        share = share_of(module, shards, name)
        with ranks.together():
            tables[prefix], take = _named(name, partial(_prepare_table, module, share, match, position))
        installs.append(partial(module._take, take) if isinstance(module, IdShard) else take)
    if any(differences):
        warn(f"{differences}. The first start fresh, and the others are skipped.")

    with lock_for("serving"), _between_requests(parts), _writing_to(parts):
        with ranks.together():
            optimizers.wrappers.restore(wrappers)
            followers = {key: (each, each.position) for key, each in followers_in(parts).items()}
            for blocks, tensor in match.tensors.values():
                blocks.fill(tensor)
        _run_load_hooks(match)
        for each in installs:
            each()
        restore_options()
        for trainer in set(optimizers.trainers.values()):
            rank_local.watch_optimizer(trainer)
        for key, (follower, old) in followers.items():
            if MODEL + key in match.tensors:
                mark_changed(follower.tensor)
                follower.move_to(old.succeeded_by(position or _saved_position(saved, key)))
    if log is not None:
        # The checkpoint's log knew a table only by the first of its names.
        tables = {
            p: own for p, own in tables.items() if p in saved.tables and f"{p}weight" not in saved.first_names
        }
        log._resume(parts, saved, tables, _with_same_bytes(match, tables))
    return extra


def compare(path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers = None) -> Differences:
    """Return what ``load(..., strict=False)`` would start fresh, and what it would skip. Nothing changes.

    No row is read. Every rank of a sharded model must call this.
    """
    ranks = ranks_of(model)
    return _match(path, model, optimizer, ranks, checks_bytes=False).differences(ranks)


def _match(
    path: str | os.PathLike[str], model: nn.Module, optimizer: Optimizers, ranks: Ranks, checks_bytes: bool
) -> Match:
    with ranks.together():
        parts = ModelParts(model)
        optimizers = ModelOptimizers(optimizer, parts.root)
    saved = folder.read(path, ranks, parts.keys(), checks_bytes=checks_bytes)
    with ranks.together():
        return Match(saved, parts, optimizers)


def _between_requests(parts: ModelParts) -> AbstractContextManager[object]:
    """A frozen model's ``load_state_dict`` is a gate, which keeps its requests apart from its loads."""
    return getattr(parts.root.load_state_dict, "closed", nullcontext)()


def _writing_to(parts: ModelParts) -> AbstractContextManager[object]:
    """A model that was built under ``inference_mode`` can be written only there."""
    is_for_inference = any(not is_sharded(t) and t.is_inference() for t in parts.tensors.values())
    return torch.inference_mode() if is_for_inference else nullcontext()


def _named(name: str, prepare: Callable[[], _T]) -> _T:
    try:
        return prepare()
    except ValueError as error:
        raise ValueError(f"cannot load {name}: {error}") from None


def _check_tensors(match: Match) -> None:
    for key, (blocks, tensor) in match.tensors.items():
        name = key.removeprefix(MODEL)
        is_converted = isinstance(local_of(match.optimizers.weights.get(name)), SRTensor)
        blocks.check(f"the checkpoint's {name}", tensor, is_converted)
    for prefix, module in walk(match.parts.root):
        if check := getattr(module, "_check_checkpoint", None):
            check(match.saved.under(MODEL + prefix))


def _prepare_table(
    module: SavedModule, saved: SavedTable, match: Match, position: Position | None
) -> tuple[SavedTable, Callable[[], None]]:
    table = table_of(module)
    if not isinstance(module, IdShard):
        new = Position.from_words(table.index.last_delta).succeeded_by(
            position or Position.from_saved(saved.header)
        )
        header = {name: value for name, value in saved.header.items() if name not in POSITION_KEYS}
        saved = replace(saved, header=header | (new if new.marks else Position()).saved())
    is_holder = not isinstance(module, IdShard) or module._is_holder
    optimizer = match.trainer_of(match.optimizers.name_of(module.weight)) if is_holder else None
    saved = saved.fitted(table.capacity)
    return saved, restore_table.prepare(table, saved, optimizer)


def _run_load_hooks(match: Match) -> None:
    """Modules now see a load, and take what was not filled in place: objects, and frozen tables."""
    state: dict[str, object] = {}
    for key, value in match.parts.state.items():
        if key in match.objects:
            state[key] = match.objects[key]
        elif key not in match.fresh:
            state[key] = saved_form(value) if isinstance(value, Tensor) and not is_sharded(value) else value
    match.parts.root.load_state_dict(state | match.resized, strict=False)


def _saved_position(saved: SavedModel, key: str) -> Position:
    words = saved.tensors.get(POSITION + key)
    return Position() if words is None else Position.from_words(fetched(words).tolist())


def _with_same_bytes(match: Match, tables: Mapping[str, SavedTable]) -> set[str]:
    """Return the tables and tensors that were loaded in the precision that was saved."""
    pairs = {p: (saved_form(match.parts.tables[p].weight), own.rows["vectors"]) for p, own in tables.items()}
    for key, (blocks, tensor) in match.tensors.items():
        pairs |= {key.removeprefix(MODEL): (block.tensor, tensor) for block in blocks.own[:1]}
    return {
        key
        for key, (own, saved) in pairs.items()
        if (own.dtype, own.shape[1:]) == (saved.dtype, saved.shape[1:])
    }
