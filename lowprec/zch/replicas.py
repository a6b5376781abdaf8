"""ZCH tables under DDP: each rank takes in the ids of all, so the tables stay identical.

A forward pass is a series of rounds. In each, a rank either brings the ids of a training lookup or says
that it has finished, and it stays until all have. So ranks need not use the same tables. Everything that
an index's decisions depend on is sent: the ids, the time on a TTL's clock, and the rows that are pinned.

No table's lock is held during a collective.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowprec.compat.ddp import offer_models
from lowprec.compat.tensors import no_subclass_functions
from lowprec.distributed.channel import Form
from lowprec.kernels.memory import CHUNK_ELEMENTS, mark_changed
from lowprec.tables.admitter import Admitter
from lowprec.tables.pins import RowLists, pinned_lists, rows_in
from lowprec.tables.policies import eviction
from lowprec.tables.policies.eviction import TTL
from lowprec.tables.zch_group import AGREEMENT
from lowprec.tables.zch_table import MappedTable, OnMiss, Use, table_of
from lowprec.tensor.replicas import Errand, Header, Replicas, is_converted_table, tables_of
from lowprec.zch import checkpoint, gaps, transfer

_MUST_FIT, _HAS_PINS = 1, 2


def watch_ddp() -> None:
    """Have each DDP that is built from now on keep its ZCH tables identical."""
    offer_models(_adopt, priority=1)


class _Offer(NamedTuple):
    """What one rank says of one table, in a round's header."""

    feature: int = -1  # its place among those that have a TTL of their own; -1 is no lookup
    num_ids: int = 0
    time: int = 0  # the bits of the reading of a TTL's clock
    flags: int = 0


class _Joint(NamedTuple):
    """One table's lookup, with the ids of all the ranks."""

    use: Use
    ids: Tensor
    time: float
    pinned: list[Tensor]


class ZCHReplicas(Replicas):
    """The tables of one DDP, of which the first are the ZCH ones."""

    def __init__(self, ddp: Any, weights: dict[str, Tensor], modules: list[Any]) -> None:
        super().__init__(ddp, weights)
        self._root, self._owners, self._tables = ddp.module, modules, list(map(table_of, modules))
        self._numbers = {table: number for number, table in enumerate(self._tables)}
        self._stamps: list[Any] = [None] * len(modules)  # what they were when last known to be identical
        self._token: Any = None  # set during a forward pass that has rounds
        self._has_met = False
        self._admitters: dict[tuple[MappedTable, ...], Admitter] = {}

    def describe(self) -> list[str]:
        described = super().describe()
        for number, table in enumerate(self._tables):
            _, evicts, admits = table.policies
            described[number] += (
                f", eviction={_described(evicts)}, admission={admits}, init_range={table.options.init_range}"
            )
        return described

    def copy_from(self, rank: int) -> None:
        super().copy_from(rank)
        self._stamps = list(map(_stamp, self._tables))

    def copy_table(self, number: int, rank: int) -> None:
        if number >= len(self._tables):
            return super().copy_table(number, rank)
        table, channel = self._tables[number], self.channel
        table.check_real()
        state = _index_state(table)
        forms = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in state.items()}
        reports = channel.objects((_digests(table, state), forms, table.is_guest))
        (digests, forms, _), takers = reports[rank], [r for r in reports if r[0] != reports[rank][0]]
        if any(is_guest for *_, is_guest in takers):
            raise RuntimeError(
                f"{self.names[number]} differs between ranks, and on one it belongs to another process, "
                "so it cannot be overwritten; give DistributedDataParallel a copy.deepcopy of it"
            )
        if not takers:
            return None
        if channel.rank != rank:
            state = {
                name: torch.empty(shape, dtype=dtype, device="cpu") for name, (dtype, shape) in forms.items()
            }
        for tensor in state.values():
            channel.broadcast_(tensor, rank)
        table.reserve(rows := len(state["ids"]))
        channel.broadcast_(table.store.values[:rows], rank)  # in place: there may be no room for a second
        mark_changed(table.store.weight)
        if reports[channel.rank][0] != digests:
            transfer.take_ids(table, state)
        return None

    def begin_forward(self, will_sync: bool) -> None:
        # A rank whose tables are in eval mode, in a model that trains, may have peers whose tables are not.
        if any(module.training for module in self._owners) or (will_sync and self._root.training):
            self._token, self.is_broken, self._has_met = AGREEMENT.set(self._agree), False, False

    def catch_up(self) -> None:
        if self._token is not None:
            with no_subclass_functions():
                while self._round({}):
                    pass

    def end_forward(self, has_failed: bool) -> None:
        if self._token is not None:
            AGREEMENT.reset(self._token)
            self._token = None
            if has_failed and not self.is_broken:
                self.channel.last_words(self.header(Errand.FAILED))

    def meet(self, errand: Errand, tables: Sequence[Sequence[int]]) -> list[Header]:
        if errand != Errand.LOOKUP or not self._has_met:  # not at each lookup, of what may be many tables
            self.is_in_doubt |= self._stamps != list(map(_stamp, self._tables))
        self._has_met = True
        headers = super().meet(errand, tables)
        if any(header.is_in_doubt for header in headers):
            self._check_identical(headers)
        return headers

    def _check_identical(self, headers: list[Header]) -> None:
        """Tables that have all been loaded alike, say, may go on. This reads the whole of each."""
        self.is_in_doubt, present = True, [rank for rank, header in enumerate(headers) if header.has_inputs]
        found = self.channel.objects([_digests(table, _index_state(table)) for table in self._tables])
        for number, name in enumerate(self.names[: len(self._tables)]):
            ids, vectors = zip(*(digests[number] for digests in found), strict=True)
            if len(set(ids)) > 1 or len({vectors[rank] for rank in present}) > 1:
                raise RuntimeError(
                    f"the ZCH table {name} is no longer the same on every rank. Load it, grow it or import "
                    "rows on all ranks alike, or before the model is wrapped, when rank 0's is copied. Look "
                    "ids up inside the forward pass of DistributedDataParallel, or else in eval mode."
                )
        self.copy_noise(present[0])
        self._stamps, self.is_in_doubt = list(map(_stamp, self._tables)), False

    def _agree(self, uses: Sequence[Use], ids: Sequence[Tensor]) -> set[MappedTable]:
        """Take in the ids of a training lookup along with the other ranks'. Return the tables that did."""
        own = {
            self._numbers[use.table]: (use, each)
            for use, each in zip(uses, ids, strict=True)
            if use.training and use.table in self._numbers
        }
        if own:
            self._round(own)
        return {use.table for use, _ in own.values()}

    def _round(self, own: dict[int, tuple[Use, Tensor]]) -> bool:
        """Return whether any rank had a lookup."""
        if self.is_broken:
            raise RuntimeError("this forward pass has already failed on another rank")
        mine = [_Offer(flags=_HAS_PINS * bool(_pinned_lists(table))) for table in self._tables]
        for number, (use, ids) in own.items():
            mine[number] = _offer(use, len(ids), mine[number].flags)
        headers = self.meet(Errand.LOOKUP if own else Errand.FINISHED, mine)
        offers = {
            number: [_Offer(*header.tables[number]) for header in headers]
            for number in range(len(mine))
            if any(header.tables[number][0] >= 0 for header in headers)
        }
        if offers:
            self._take_in(offers, [own[number][1] for number in sorted(own)])
        return bool(offers)

    def _take_in(self, offers: dict[int, list[_Offer]], own_ids: list[Tensor]) -> None:
        channel, tables = self.channel, self._tables
        pinning = [number for number, each in offers.items() if _needs_pins(tables[number], each)]
        own_pins = [_pinned_rows(tables[number], channel.device) for number in pinning]
        counts = channel.words(list(map(len, own_pins))) if pinning else [[]] * channel.size
        for rank, sizes in enumerate(counts):
            counts[rank] = sizes + [each[rank].num_ids for each in offers.values() if each[rank].feature >= 0]
        forms: list[list[Form]] = [[(torch.int64, (size,)) for size in sizes] for sizes in counts]
        received = list(map(iter, channel.tensors(own_pins + own_ids, forms)))
        pins: dict[int, list[Tensor]] = {number: [] for number in offers}
        for number in pinning:
            pins[number].append(torch.cat([next(each) for each in received]).to(tables[number].index.device))
        # Ranks that name different features of one table take turns, since each has a TTL of its own.
        turns: dict[tuple[int, str], list[_Joint]] = {}
        for number, each in offers.items():
            table = tables[number]
            given = [
                (offer, next(ids)) for offer, ids in zip(each, received, strict=True) if offer.feature >= 0
            ]
            time = max(_as_float(offer.time) for offer, _ in given)
            must_fit = any(offer.flags & _MUST_FIT for offer, _ in given)
            self.is_in_doubt |= self._stamps[number] != _stamp(table)
            table.follow_weight()
            for turn, feature in enumerate(sorted({offer.feature for offer, _ in given})):
                ids = torch.cat([ids for offer, ids in given if offer.feature == feature])
                on_miss: OnMiss = "error" if must_fit else "zeros"
                use = Use(
                    table, table.revision, True, False, _name_of(table, feature), on_miss, table.withheld
                )
                joint = _Joint(use, ids.to(table.index.device), time, pins[number])
                turns.setdefault((turn, str(table.index.device)), []).append(joint)
        for _, joints in sorted(turns.items()):
            self._admit(joints)
        for number in offers:
            self._stamps[number] = _stamp(tables[number])

    def _admit(self, joints: Sequence[_Joint]) -> None:
        uses, sizes = [joint.use for joint in joints], [len(joint.ids) for joint in joints]
        if (
            admitter := self._admitters.get(key := tuple(use.table for use in uses))
        ) is None or admitter.uses != uses:
            admitter = self._admitters[key] = Admitter(uses)
        lists = [
            RowLists(rows, [(0, len(rows) if other is joint else 0) for other in joints])
            for joint in joints
            for rows in joint.pinned
        ]
        ids, readings = torch.cat([joint.ids for joint in joints]), [joint.time for joint in joints]
        work = partial(admitter.admit, ids, [0, *accumulate(sizes)], lambda: lists, readings)
        for joint, rows in zip(joints, admitter.guard.current.training(work).rows.split(sizes), strict=True):
            joint.pinned.append(rows)  # against the next turn


def _adopt(ddp: Any, synced: set[int], obstacle: str) -> ZCHReplicas | None:
    if not (weights := tables_of(ddp, synced, _is_zch)):
        return None
    if obstacle and ddp.process_group.size() > 1:
        raise RuntimeError(
            f"DistributedDataParallel cannot keep a ZCH table the same on every rank with {obstacle}; "
            "leave that out, or shard the table with lowprec.torchrec.shard"
        )
    if obstacle:
        return None
    owners = [module for module in ddp.module.modules() if _is_zch(module)]
    modules = [next(m for m in owners if m.weight is weight) for weight in weights.values()]
    return ZCHReplicas(ddp, weights | tables_of(ddp, synced, is_converted_table), modules)


def _is_zch(module: Any) -> bool:
    """A shard is no replica: it has only its own rank's ids."""
    table = vars(module).get("_held")
    return isinstance(table, MappedTable) and table.options.has_every_id


def _described(policy: Any) -> str:
    if not isinstance(policy, TTL):
        return repr(policy)
    spans = dict(sorted(policy.ttl.items())) if isinstance(policy.ttl, Mapping) else policy.ttl
    return f"TTL({spans}{', clock' if policy.clock else ''})"  # each rank has a clock of its own


def _offer(use: Use, num_ids: int, flags: int) -> _Offer:
    """Check a lookup, and read its clock. Nothing changes."""
    table, policy = use.table, use.table.policies.eviction
    table.check_may_train()
    eviction.advance(policy, use.feature)  # it checks the feature
    feature, time = 0, eviction.read_clock(policy)
    if isinstance(policy, TTL) and isinstance(policy.ttl, Mapping):
        feature = sorted(policy.ttl).index(use.feature or "")
    (bits,) = struct.unpack("q", struct.pack("d", time))
    return _Offer(feature, num_ids, bits, flags | _MUST_FIT * (table.on_miss == "error"))


def _as_float(bits: int) -> float:
    return struct.unpack("d", struct.pack("q", bits))[0]


def _needs_pins(table: MappedTable, offers: list[_Offer]) -> bool:
    """Return whether a lookup may evict while some rank has rows pinned. Every rank answers alike."""
    policy = table.policies.eviction
    if policy is None or not any(offer.flags & _HAS_PINS for offer in offers):
        return False
    return isinstance(policy, TTL) or table.index.size + sum(o.num_ids for o in offers) > table.capacity


def _name_of(table: MappedTable, feature: int) -> str | None:
    policy = table.policies.eviction
    return (
        sorted(policy.ttl)[feature] if isinstance(policy, TTL) and isinstance(policy.ttl, Mapping) else None
    )


def _pinned_lists(table: MappedTable) -> list[RowLists]:
    return pinned_lists(table.guard, {table.reference: 0}) if table.policies.eviction else []


def _pinned_rows(table: MappedTable, device: torch.device) -> Tensor:
    rows = rows_in(_pinned_lists(table), 0, device)
    return torch.empty(0, dtype=torch.int64, device=device) if rows is None else rows.unique()


def _stamp(table: MappedTable) -> tuple[int, int]:
    """Return what any change to a table's ids, scores or clocks moves on."""
    return table.stamps.latest[0], table.index.counters[0]


def _index_state(table: MappedTable) -> dict[str, Tensor]:
    def describe() -> dict[str, Tensor]:
        table.fill_free_rows(table.extent, rows := gaps.needed_length(table))
        return checkpoint.describe(table.index, rows)

    return table.guard.holding(describe)


def _digests(table: MappedTable, state: dict[str, Tensor]) -> tuple[int, int]:
    """Return checksums of a table's index, given its saved form, and of its vectors."""
    vectors = table.store.values[: len(state["ids"])]
    return _checksum([state[name] for name in sorted(state)]), _checksum([vectors])


def _checksum(tensors: list[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        for chunk in tensor.reshape(-1).split(CHUNK_ELEMENTS) if tensor.numel() else ():
            total = zlib.crc32(chunk.cpu().contiguous().view(torch.uint8).numpy().data, total)
    return total
