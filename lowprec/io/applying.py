"""Applying a delta to a serving copy: all of it, or none."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lowprec.distributed.owners import shards_of
from lowprec.distributed.shards import IdShard
from lowprec.io import by_id, extra_state
from lowprec.io.changes import as_rows
from lowprec.io.delta_log import DELTA_VERSION
from lowprec.io.fields import check_version, field, integers, vectors_field
from lowprec.io.followers import Follower, followers_in
from lowprec.io.formats import file
from lowprec.io.model_parts import ModelParts
from lowprec.io.position import MOST_SHARDS, Link, Mark, Position
from lowprec.io.turns import take_turn
from lowprec.kernels.memory import mark_changed
from lowprec.tables.index.interface import find
from lowprec.tables.memory import lazy
from lowprec.tables.memory.paging import pieces
from lowprec.tables.stamps import now
from lowprec.tables.zch_table import MappedTable, table_of
from lowprec.tensor.packing import check_values, converted, saved_form, saved_packing, saved_rows, saved_shape
from lowprec.tensor.subclass import SRTensor

_HEADER = ("delta_version", "position", "digest", "follows", "shard")


class _Part(NamedTuple):
    """One table's or tensor's share of a delta. ``prepare`` checks it, and returns what writes it."""

    position: Position
    is_whole: bool
    prepare: Callable[[Position], Callable[[], None]]


def apply_delta(model: nn.Module, delta: file.Source) -> None:
    """Take the next delta of a :class:`~lowprec.DeltaLog`, as a dict or a file: all of it, or none.

    The copy may have other capacities, policies and precisions than the model that trains. The logs of
    all the ranks of a sharded model may be followed together. Other threads may look up ids meanwhile:
    a lookup in a ZCH table sees all of the delta's rows or none.

    Raises:
        ValueError: If the delta does not follow the copy's last one, is from a log that the copy has
            replaced, or does not fit. The message says how to get back in step.
    """
    tensors = file.read(delta)
    link = _link_of(tensors)
    if link is not None:
        take_turn("serving", partial(_apply, ModelParts(model), link, tensors))


def _link_of(delta: Mapping[str, Tensor]) -> Link | None:
    """Return a delta's place, or None for an old one from a rank that had none of its table."""
    version = check_version(delta, "delta_version", DELTA_VERSION)
    log, number = field(delta, "position", torch.int64, 2).tolist()
    shard, shards = _shard_in(delta, "shard") if "shard" in delta else (0, 1)
    if version == DELTA_VERSION:
        follows = lazy.fetched(field(delta, "follows", torch.int64, None)).tolist()
        mark = Mark(log, number, int(field(delta, "digest", torch.int64)))
    else:
        follows, mark = [Mark.without_digest(log, number - 1).digest], Mark.without_digest(log, number)
    return None if shard < 0 else Link(mark, follows, shard, shards)


def _apply(model: ModelParts, link: Link, delta: Mapping[str, Tensor]) -> None:
    model.check_real()
    if int(delta["delta_version"]) < DELTA_VERSION and not link.mark.number:
        delta = {**delta, "replaces": integers([link.shard, link.shards])}
    parts = list(_parts(model, delta).values())
    has_place = not link.mark.number or any(part.position.is_before(link) for part in parts)
    positions = [part.position.after(link, part.is_whole and has_place) for part in parts]
    writes = [part.prepare(position) for part, position in zip(parts, positions, strict=True)]
    extra_state.set_all(model, delta)  # first, since a module may refuse it
    for write in writes:
        write()


def _parts(model: ModelParts, delta: Mapping[str, Tensor]) -> dict[str, _Part]:
    groups: dict[tuple[str, bool], dict[str, Tensor]] = {}
    for key in {key for key in delta if not key.endswith(extra_state.SUFFIX)} - set(_HEADER):
        is_tensor = "/" in key.rpartition(".")[2]
        cut = key.rfind("/" if is_tensor else ".") + 1
        groups.setdefault((key[:cut], is_tensor), {})[key[cut:]] = delta[key]
    parts, followers = {}, followers_in(model) if model.tensors else {}
    covered: Counter[int] = Counter()
    for (prefix, is_tensor), own in sorted(groups.items()):
        name, first = prefix[:-1] or "the table", model.table_aliases.get(prefix, prefix)
        if is_tensor and name in followers:
            prepare = partial(_prepare_tensor, name, followers[name], own)
            parts[name] = _Part(followers[name].position, "replaces" in own, prepare)
            covered[id(followers[name].tensor)] += 1
        elif not is_tensor and first in model.tables and not isinstance(model.tables[first], IdShard):
            table = table_of(model.tables[first])
            covered[id(model.tables[first])] += 1
            prepare = partial(_prepare_table, name, table, own)
            parts[name] = _Part(Position.from_words(table.index.last_delta), "replaces" in own, prepare)
        else:
            raise ValueError(
                f"the delta has {'a tensor' if is_tensor else 'a ZCH table'} called {prefix[:-1]!r}, for "
                "which this copy has no place; build it as the model that trains, unsharded and not frozen"
            )
    if not parts and (model.tables or model.tensors):
        raise ValueError("the delta is damaged: it has no table and no tensor")
    if int(delta["delta_version"]) == DELTA_VERSION:  # older ones are of one table
        _check_covered(model, covered)
    return parts


def _check_covered(model: ModelParts, counts: Counter[int]) -> None:
    """Raise unless the delta has exactly one part for each table and tensor, which are counted by id."""
    held = {prefix[:-1]: module for prefix, module in model.tables.items()} | model.tensors
    if left_out := [name for name, part in held.items() if not counts[id(part)]]:
        raise ValueError(
            f"the delta has nothing for this copy's {', '.join(left_out)}, which would go stale; build it as "
            "the model that trains, with the same ties, or pass only the part that the log follows"
        )
    if tied := [name for name, part in held.items() if counts[id(part)] > 1]:
        raise ValueError(f"{tied[0]} is tied to another part of this copy, but not in the model that trains")


def _prepare_table(
    name: str, table: MappedTable, delta: Mapping[str, Tensor], position: Position
) -> Callable[[], None]:
    ids = evicted = integers([])
    vectors = torch.empty(0, table.store.weight.shape[1], device="cpu")
    shard, shards = _shard_in(delta, "replaces") if "replaces" in delta else (-1, 1)
    if delta.keys() != {"replaces"}:  # or else it is in another rank's log
        ids = field(delta, "ids", torch.int64, None).cpu()
        vectors = vectors_field(delta, "vectors", len(ids))
        evicted = lazy.fetched(field(delta, "evicted", torch.int64, None)).cpu()

    def prepare() -> Callable[[], None]:
        gone = evicted
        if shard >= 0:  # it replaces whatever is there of its shard
            is_stale = table.index.occupied().clone()
            for _, some in pieces(ids):
                found = find(table.index, some)
                is_stale[found[found >= 0]] = False
            stale = table.index.ids_of(is_stale).cpu()
            gone = stale[shards_of(stale, shards) == shard]
        try:
            return by_id.prepare_write(table, ids, vectors, gone, position.words())
        except ValueError as error:
            raise ValueError(f"cannot apply the delta to {name}: {error}") from None

    def write() -> None:  # another thread may have given rows to ids since the check
        (checked if table.stamps.latest[0] <= time and table.replaced_at <= time else prepare())()

    time, checked = now(), table.guard.unchanging(prepare)
    return partial(table.guard.exclusively, write)


def _prepare_tensor(
    name: str, follower: Follower, delta: Mapping[str, Tensor], position: Position
) -> Callable[[], None]:
    tensor, shape = follower.tensor, tuple(field(delta, "shape", torch.int64, None)[:].tolist())
    target = saved_form(tensor)
    if shape != saved_shape(target):
        raise ValueError(f"the delta's {name} has shape {shape}, but this copy's has {saved_shape(target)}")
    values = delta.get("values", as_rows(target)[:0])
    is_split = "rows" in delta and saved_shape(values)[1:] == shape[1:]
    target = target if is_split else as_rows(target)
    numbers = lazy.fetched(field(delta, "rows", torch.int64, len(values))) if "rows" in delta else None
    fits = (
        len(values) in (0, len(target))
        if numbers is None
        else ((numbers >= 0) & (numbers < len(target))).all()
    )
    if not fits or saved_shape(values)[1:] != saved_shape(target)[1:]:
        raise ValueError(f"the delta is damaged: its rows of {name} do not fit the shape {shape}")
    dtype, is_recoded = (
        (saved_packing(target) or target).dtype,
        saved_packing(values) != saved_packing(target),
    )
    if is_recoded or isinstance(tensor, SRTensor):
        check_values(f"the delta's {name}", *saved_rows(values), dtype)

    @torch.inference_mode(target.is_inference())
    def write() -> None:
        for place, piece in pieces(values):
            if is_recoded:
                piece = converted(*saved_rows(piece), dtype).view(len(piece), *target.shape[1:])
            target[place if numbers is None else numbers[place].to(target.device)] = piece.to(target)
        mark_changed(tensor)
        follower.move_to(position)

    return write


def _shard_in(delta: Mapping[str, Tensor], name: str) -> tuple[int, int]:
    shard, shards = field(delta, name, torch.int64, 2).tolist()
    if not (-1 <= shard < shards and 1 <= shards <= MOST_SHARDS):
        raise ValueError(f"the delta is damaged: it is from shard {shard} of {shards}")
    return shard, shards
