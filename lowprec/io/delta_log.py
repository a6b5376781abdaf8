"""Keeping serving copies of a model up to date with only what has changed."""

import os
import secrets
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import torch
import xxhash
from torch import Tensor, nn

from lowprec.distributed.shards import IdShard
from lowprec.integrations.optional import is_model_parallel
from lowprec.io import extra_state
from lowprec.io.blocks import Blocks
from lowprec.io.changes import TableChanges, TensorChanges
from lowprec.io.fields import integers
from lowprec.io.formats import file
from lowprec.io.formats.folder import FolderEntries
from lowprec.io.formats.on_disk import bytes_of
from lowprec.io.formats.saved_model import SavedModel
from lowprec.io.model_parts import ModelParts, ranks_of, unwrapped, walk
from lowprec.io.position import Mark, Position, joint_digest
from lowprec.io.saved_table import SavedTable
from lowprec.io.turns import take_turn
from lowprec.tables.memory import lazy
from lowprec.tables.zch_table import table_of

DELTA_VERSION = 4

_STATE, _UNSENT, _GONE = "log.state/", "log.unsent/", "log.gone/"


class DeltaLog:
    """Follows a model, or a lone table. The first :meth:`next` gives all of it; each later one, what changed.

    It covers ZCH tables, converted tables, other parameters, saved buffers and extra state. Changes are found
    by comparing a 63-bit digest of each row, so none is missed, whether it came from a gradient, momentum,
    weight decay or a write by hand. That takes 18 bytes a row, and one pass over the model for each delta.

    Pass it to :func:`~lowprec.save` and :func:`~lowprec.load`, and it goes on after a restart. For a
    sharded model, make a log on every rank. One copy can take the deltas of them all.

    >>> from lowprec import ZCHEmbedding, apply_delta
    >>> live, serving = ZCHEmbedding(100, 4), ZCHEmbedding(100, 4).eval()
    >>> log = DeltaLog(live)
    >>> _ = live(torch.tensor([7, 8]))
    >>> apply_delta(serving, log.next())
    >>> _ = live(torch.tensor([8, 9]))
    >>> delta = log.next()
    >>> delta["ids"]
    tensor([9])
    >>> apply_delta(serving, delta)
    >>> serving.num_ids
    3
    """

    def __init__(self, model: nn.Module) -> None:
        self._root = unwrapped(model)
        parts = ModelParts(model)
        for prefix, module in walk(self._root):
            if hasattr(module, "validate_state"):
                raise TypeError(
                    f"{prefix[:-1] or 'the model'} is a {type(module).__name__}, whose map of ids a delta "
                    "cannot carry; use a ZCH collection"
                )
        is_sharded = is_model_parallel(model) or any(
            isinstance(each, IdShard) for each in parts.tables.values()
        )
        is_sharded |= any(Blocks.of(tensor).is_split for tensor in parts.tensors.values())
        ranks = ranks_of(model)
        self._shard = (ranks.own, ranks.size) if is_sharded else (0, 1)
        self._blocks(parts)
        self._start()

    def next(self, path: str | os.PathLike[str] | None = None) -> dict[str, Tensor]:
        """Return the next delta as plain tensors, and write it to ``path`` if one is given.

        Call it between training steps. If the write fails, the log stays where it was.
        """
        return take_turn("logging", partial(self._next, path))

    def _start(self) -> None:
        self._name = _random_word()  # not from a seed: two runs of one script are two logs
        self._number = 0
        # The last delta's digest, and then a word for each checkpoint since, from which a copy may start.
        self._follows: list[int] = []
        self._tables: dict[str, TableChanges] = defaultdict(TableChanges)
        self._tensors: dict[str, TensorChanges] = defaultdict(TensorChanges)
        self._extra_state: dict[str, int] = {}  # digests of what every copy is known to have

    def _next(self, path: str | os.PathLike[str] | None) -> dict[str, Tensor]:
        parts, delta = ModelParts(self._root), dict[str, Tensor]()
        parts.check_real()
        for prefix, module in parts.tables.items():
            if self._is_others(module):
                part = {"replaces": integers([-1, 1])}
            else:
                part = (table := table_of(module)).reading(partial(self._tables[prefix].delta, table))
            delta |= {prefix + name: value for name, value in part.items()}
        for key, blocks in self._blocks(parts).items():
            delta |= {f"{key}/{name}": value for name, value in self._tensors[key].delta(blocks).items()}
        extra = {} if self._shard[0] else extra_state.encoded(parts)
        digests = {key: xxhash.xxh3_64_intdigest(data) for key, data in extra.items()}
        for key, data in extra.items():
            if digests[key] != self._extra_state.get(key):
                delta[key] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        digest = _digest(delta, self._follows[0] if self._follows else self._name)
        header = {"delta_version": DELTA_VERSION, "position": [self._name, self._number], "digest": digest}
        header |= {"follows": self._follows, "shard": self._shard}
        delta |= {name: integers(value) for name, value in header.items()}
        if path is not None:
            file.write(path, delta)
        sent: list[TableChanges | TensorChanges] = [*self._tables.values(), *self._tensors.values()]
        for changes in sent:
            changes.mark_sent()
        self._number, self._follows, self._extra_state = self._number + 1, [digest], digests
        return delta

    def _is_others(self, module: nn.Module) -> bool:
        """Return whether a ZCH table is whole on every rank, and so in the first rank's log."""
        return self._shard[0] > 0 and not isinstance(module, IdShard)

    def _blocks(self, parts: ModelParts) -> dict[str, Blocks]:
        """Return the blocks that this rank sends of each tensor. A tied one comes once."""
        found, seen = {}, set()
        for key, tensor in parts.tensors.items():
            if id(tensor) in seen:
                continue
            seen.add(id(tensor))
            blocks = Blocks.of(tensor)
            if any(
                any(offsets[1:]) or (blocks.shape[1:] != own.shape[1:] and own.is_floating_point())
                for offsets, own in blocks.own
            ):
                raise TypeError(f"{key} is sharded by column, but a delta holds whole rows; shard it by row")
            found[key] = blocks if blocks.is_split or not self._shard[0] else blocks._replace(own=[])
        return found

    def _describe(self, parts: ModelParts, tables: dict[str, SavedTable], entries: FolderEntries) -> None:
        """Add the log to a checkpoint, so that its next delta suits a copy that starts from there too."""
        self._check_follows(parts)
        place, self._extra_state = "{} of {}".format(*self._shard), {}
        if self._number:
            self._follows.append(_random_word())
        entries.add(_STATE + place, integers([self._name, self._number, *self._follows]))
        for prefix, saved in tables.items():
            changes, table = self._tables[prefix], table_of(parts.tables[prefix])
            if not (changes.is_new or self._is_others(parts.tables[prefix])):
                table.reading(partial(changes.look, table))
                unsent = (
                    changes.unsent[: len(saved)] if saved.numbers is None else changes.unsent[saved.numbers]
                )
                tables[prefix] = replace(saved, rows={**saved.rows, "unsent": unsent})
                entries.add(f"{_GONE}{prefix}/{place}", changes.gone)
        for key, blocks in self._blocks(parts).items() if self._number else ():
            self._tensors[key].look(blocks)
            entries.add_blocks(_UNSENT + key, self._tensors[key].flags(blocks))

    def _resume(
        self, parts: ModelParts, saved: SavedModel, tables: Mapping[str, SavedTable], same: Collection[str]
    ) -> None:
        """Go on from a checkpoint, whose ``tables`` were loaded. The ``same`` parts have its very bytes."""
        self._start()
        states = _states(saved)
        if not states or not all(number for _, number, *_ in states):
            return
        if len(states) == self._shard[1]:
            self._name, self._number, *self._follows = states[self._shard[0]]
        else:
            self._number = max(number for _, number, *_ in states)
            self._follows = [joint_digest([state[at] for state in states]) for at in (2, -1)]
        for prefix, own in tables.items():
            module = parts.tables[prefix]
            if "unsent" in own.rows and not self._is_others(module):
                gone = torch.cat([lazy.fetched(each) for each in saved.under(f"{_GONE}{prefix}/").values()])
                if (pad := table_of(module).options.padding_idx) is not None and _has_id(own, pad):
                    gone = torch.cat([gone, integers([pad])])  # the load has removed it
                if isinstance(module, IdShard):
                    gone = gone[torch.from_numpy(module._layout.owners(gone) == module._ranks.own)]
                unsent = lazy.fetched(own.by_row("unsent")) if prefix in same else None
                (table := table_of(module)).reading(partial(self._tables[prefix].resume, table, unsent, gone))
        for key, blocks in self._blocks(parts).items():
            self._tensors[key].resume(blocks, saved.tensors.get(_UNSENT + key) if key in same else None)

    def _check_follows(self, parts: ModelParts) -> None:
        if parts.root is not self._root:
            raise ValueError("log follows another model, or only a part of this one; pass DeltaLog(model)")


def has_log(saved: SavedModel) -> bool:
    """Return whether a checkpoint was saved with a log."""
    return bool(saved.under(_STATE))


def position_in(saved: SavedModel) -> Position:
    """Return where a copy stands that starts from a checkpoint with a log."""
    marks = [
        Mark(name, number - 1, follows[-1]) if number else Mark() for name, number, *follows in _states(saved)
    ]
    return Position(tuple(marks) if any(map(any, marks)) else ())


def _states(saved: SavedModel) -> list[list[int]]:
    """Return each rank's log as its name, its next number, and what that follows."""
    found = saved.under(_STATE)
    places = [f"{number} of {len(found)}" for number in range(len(found))]
    return [lazy.fetched(found[place]).tolist() for place in places if place in found]


def _has_id(saved: SavedTable, wanted: int) -> bool:
    return bool(((lazy.fetched(saved.rows["ids"]) == wanted) & lazy.fetched(saved.rows["occupied"])).any())


def _random_word() -> int:
    return secrets.randbits(62) + 1


def _digest(delta: Mapping[str, Tensor], earlier: int) -> int:
    """A resumed trainer that repeats its steps exactly thus repeats its deltas."""
    hasher = xxhash.xxh3_64(seed=earlier)
    for name, tensor in delta.items():
        hasher.update(f"{name}{tuple(tensor.shape)}".encode())
        hasher.update(bytes_of(tensor) if tensor.numel() else b"")
    return hasher.intdigest() >> 2 | 1
