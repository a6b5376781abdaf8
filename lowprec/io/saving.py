"""Saving any model with its optimizers, on one rank or many."""

import os
from dataclasses import replace

from torch import nn

from lowprec.distributed.shards import IdShard
from lowprec.io.blocks import Blocks
from lowprec.io.delta_log import DeltaLog
from lowprec.io.fields import integers
from lowprec.io.followers import followers_in
from lowprec.io.formats import folder
from lowprec.io.formats.saved_model import MODEL, POSITION, TABLE, table_key
from lowprec.io.model_optimizers import ModelOptimizers
from lowprec.io.model_parts import ModelParts, place_of, ranks_of
from lowprec.io.optimizer_wrappers import Optimizers
from lowprec.io.saved_parameter import parameters_of
from lowprec.io.saved_table import SavedTable
from lowprec.io.snapshot import snapshot
from lowprec.io.turns import lock_for
from lowprec.tables.stamps import now
from lowprec.tables.zch_table import table_of


def save(
    path: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    extra: object = None,
    log: DeltaLog | None = None,
) -> None:
    """Write any model, its rounding noise and its optimizers to a new folder.

    A ZCH table costs only the ids that it holds. If the model is sharded or replicated, every rank must call
    this, and all must see the folder. If a write fails, every rank raises ``OSError`` and nothing is left.

    Args:
        path: A folder that holds no checkpoint yet, so that a crash cannot damage the last one.
        model: It may be in ``torch.compile``, DDP, FSDP2 or ``lowprec.torchrec.shard``.
        optimizer: An optimizer or several. Wrappers keep their state too, such as a warm-up's step.
        extra: Anything that can be pickled, such as a step count. The first rank's is saved.
        log: The model's :class:`DeltaLog`, which can then go on after a restart. A serving copy that loads
            this checkpoint can take its next delta.
    """
    ranks, entries = ranks_of(model), folder.FolderEntries()
    with lock_for("serving"):
        with ranks.together():
            parts, time = ModelParts(model), now()
            parts.check_real()
            optimizers = ModelOptimizers(optimizer, parts.root)
            tables = _snapshots(parts, optimizers)
            if log is not None:
                log._describe(parts, tables, entries)
            _add_model(entries, parts, tables, optimizers)
        _check_logs(ranks.gather(None if log is None else log._shard[1]))
        objects: dict[str, object] = {
            "options": optimizers.options(ranks),
            "wrappers": optimizers.wrappers.describe(ranks),
        }
        with ranks.together():
            objects |= {
                "extra": extra,
                "extra_state": {MODEL + k: value for k, value in parts.objects.items()},
            }
            for name, value in objects.items() if ranks.own == 0 else ():
                entries.add_object(name, value)

        def check_unchanged() -> None:
            for prefix, module in parts.tables.items():
                if not table_of(module).is_in_worker and table_of(module).may_have_changed_hands(time):
                    name = prefix[:-1] or "the table"
                    raise RuntimeError(
                        f"{name} gave rows to other ids while it was being saved; save between steps"
                    )

        folder.write(path, entries, ranks, check_unchanged)


def _snapshots(parts: ModelParts, optimizers: ModelOptimizers) -> dict[str, SavedTable]:
    tables = {}
    for prefix, module in parts.tables.items():
        if not isinstance(module, IdShard):
            tables[prefix] = snapshot(table_of(module), optimizers.trainer_of(module.weight))
        elif module._is_holder:
            saved = snapshot(table_of(module), optimizers.trainer_of(module.weight))
            tables[prefix] = replace(
                saved, header={**saved.header, "capacity": integers(module._layout.rows)}
            )
    return tables


def _add_model(
    entries: folder.FolderEntries,
    parts: ModelParts,
    tables: dict[str, SavedTable],
    optimizers: ModelOptimizers,
) -> None:
    for prefix, saved in tables.items():
        for name, tensor in saved.tensors().items():
            entries.add(table_key(prefix, place_of(parts.tables[prefix])) + name, tensor)
    for alias, first in parts.table_aliases.items():
        entries.add_alias(TABLE + alias, TABLE + first)
    first_keys: dict[int, str] = {}
    for key, tensor in (
        {MODEL + key: t for key, t in parts.tensors.items()} | optimizers.fused_state
    ).items():
        if (first := first_keys.setdefault(id(tensor), key)) == key:
            entries.add_blocks(key, Blocks.of(tensor).own)
        else:
            entries.add_alias(key, first)
    for key, follower in followers_in(parts).items():
        if (position := follower.position).marks:
            entries.add(POSITION + key, integers(position.words()))
    for parameter in parameters_of(parts, optimizers.weights):
        parameter.describe(entries, optimizers.trainers.get(parameter.name))


def _check_logs(counts: list[int | None]) -> None:
    """Given how many logs each rank's is one of, if it has one."""
    if None in counts and any(count not in (None, 1) for count in counts):
        raise ValueError(
            f"the model is sharded, so every rank must pass its log, but rank {counts.index(None)} did not"
        )
