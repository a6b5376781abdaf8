"""Copying one rank's tables over the others', in place, and telling whether the copies are alike."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor, nn

from lowprec.distributed.ranks import Ranks
from lowprec.kernels.memory import mark_changed
from lowprec.tables.memory.paging import digest_of
from lowprec.tables.optimizer_state import plain
from lowprec.tables.policies.eviction import TTL, Eviction
from lowprec.tables.zch_table import MappedTable, table_of


class _ZCHModule(Protocol):
    """What a ZCH module offers, since the saved form of its index is defined in a later layer."""

    def _index_state(self) -> dict[str, Tensor]:
        """Return all that the table saves but its vectors. ``ids`` has an entry for each row to copy."""

    def _load_index_state(self, state: Mapping[str, Tensor]) -> None:
        """Take what a replica's ``_index_state`` returned, once the table has that replica's vectors."""


class Checksums(NamedTuple):
    """Those of a ZCH table's two parts."""

    ids: int  # with their scores, and all else that the index holds
    vectors: int


def is_whole_zch(module: nn.Module) -> bool:
    """Return whether ``module`` is a whole ZCH table, and not a shard of one."""
    table = vars(module).get("_held")
    return isinstance(table, MappedTable) and table.options.has_every_id


def noise_of(weight: Tensor) -> Tensor | None:
    """Return the noise stream of an ``SRTensor``, and None for any other tensor."""
    return getattr(weight, "_stream", None)


def describe_weight(name: str, weight: Tensor) -> str:
    """Return what must be the same on every rank before a weight is copied."""
    return (
        f"{name} of shape {tuple(weight.shape)} in {getattr(weight, 'storage_dtype', weight.dtype)}, "
        f"{getattr(weight, '_settings', 'unrounded')}, requires_grad={weight.requires_grad}"
    )


def describe_table(name: str, module: nn.Module) -> str:
    """Return what must be the same on every rank before a table is copied."""
    weight = describe_weight(name, module.get_parameter("weight"))
    if not is_whole_zch(module):
        return f"{weight}, max_norm={getattr(module, 'max_norm', None)}"
    table = table_of(module)
    _, eviction, admission = table.policies
    return (
        f"{weight}, eviction={_describe_eviction(eviction)}, admission={admission}, "
        f"init_range={table.options.init_range}, padding_idx={table.options.padding_idx}"
    )


def check_alike(descriptions: list[str], ranks: Ranks) -> None:
    """Raise, on every rank, unless all have the same ``descriptions``."""
    first, *others = ranks.gather(descriptions)
    for rank, other in enumerate(others, 1):
        if other != first:
            only_first = [table for table in first if table not in other]
            only_other = [table for table in other if table not in first]
            raise RuntimeError(
                "a replicated model needs the same tables, in the same order, on every rank; "
                f"rank 0 has {only_first or first}, but rank {rank} has {only_other or other}"
            )


def copy_rows(weight: Tensor, ranks: Ranks, source: int) -> None:
    """Give a weight the bits that it has on rank ``source``."""
    ranks.broadcast_(plain(weight).data, source)
    mark_changed(weight)


def copy_noise(weights: Sequence[Tensor], ranks: Ranks, source: int) -> None:
    """Have the weights round as they do on rank ``source``."""
    if streams := [stream for weight in weights if (stream := noise_of(weight)) is not None]:
        theirs = ranks.gather([stream.tolist() for stream in streams])[source]
        for stream, words in zip(streams, theirs, strict=True):
            stream.numpy()[:] = words


def copy_zch_table(name: str, module: nn.Module, ranks: Ranks, source: int) -> None:
    """Give a ZCH table the ids and vectors that it has on rank ``source``. Unused rows are not touched."""
    table, zch = table_of(module), cast(_ZCHModule, module)
    table.check_real()
    state = zch._index_state()
    forms = {key: (tensor.dtype, tuple(tensor.shape)) for key, tensor in state.items()}
    reports = ranks.gather((_checksums(table, state), table.is_in_worker, forms))
    wanted, _, forms = reports[source]
    are_workers = [is_in_worker for checksums, is_in_worker, _ in reports if checksums != wanted]
    if any(are_workers):
        raise RuntimeError(
            f"{name} differs between ranks, and on one it belongs to another process, so it cannot be "
            "overwritten; replicate a copy.deepcopy of it"
        )
    if not are_workers:
        return
    if ranks.own != source:
        state = {key: torch.empty(shape, dtype=dtype, device="cpu") for key, (dtype, shape) in forms.items()}
    for tensor in state.values():
        ranks.broadcast_(tensor, source)
    table.reserve(num_rows := len(state["ids"]))
    ranks.broadcast_(table.store.values[:num_rows], source)  # in place: there may be no room for a second
    mark_changed(table.store.weight)
    if reports[ranks.own][0] != wanted:
        zch._load_index_state(state)


def checksums_of(module: nn.Module) -> Checksums:
    """Return what is equal for two ZCH tables only if they are identical."""
    return _checksums(table_of(module), cast(_ZCHModule, module)._index_state())


def _checksums(table: MappedTable, state: Mapping[str, Tensor]) -> Checksums:
    vectors = table.store.values[: len(state["ids"])]
    return Checksums(digest_of(*[state[key] for key in sorted(state)]), digest_of(vectors))


def _describe_eviction(policy: Eviction | None) -> str:
    if not isinstance(policy, TTL):
        return repr(policy)
    spans = dict(sorted(policy.ttl.items())) if isinstance(policy.ttl, Mapping) else policy.ttl
    return f"TTL({spans}{', clock' if policy.clock else ''})"  # each rank has a clock of its own
