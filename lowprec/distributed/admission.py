"""Training lookups in replicated ZCH tables: each rank admits the ids of all, as if they were one batch.

Everything that an index's decisions depend on is sent: the ids, the time on a TTL's clock, and the rows that
are pinned. So every copy admits and evicts alike.
"""

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lowprec.distributed.ranks import Form, Ranks
from lowprec.tables.gradients.pins import RowLists, pinned_lists, rows_in
from lowprec.tables.lookups.row_assignment import Admitter
from lowprec.tables.policies import eviction
from lowprec.tables.policies.eviction import TTL
from lowprec.tables.zch_table import MappedTable, OnMiss, Use

Lookups = dict[int, tuple[Use, Tensor]]  # this rank's use of each table and its ids, by the table's number


class Offer(NamedTuple):
    """What one rank is about to send for one table."""

    feature: int = -1  # its place among those that have a TTL of their own; -1 is no lookup
    num_ids: int = 0
    num_pinned: int = 0
    time: int = 0  # the bits of the reading of a TTL's clock
    must_fit: int = 0


class _JointLookup(NamedTuple):
    """One table's lookup, with the ids of all the ranks."""

    use: Use
    ids: Tensor
    time: float
    pinned: list[Tensor]


class JointAdmission:
    """The ZCH tables of some replicas. The ranks exchange what ``offer`` returns, and then call ``admit``.

    Attributes:
        may_differ: Whether a table is known to have changed in some other way since ``mark_identical``.
    """

    def __init__(self, tables: Sequence[MappedTable], ranks: Ranks) -> None:
        self._tables, self._ranks, self.may_differ = tables, ranks, False
        self._numbers = {table: number for number, table in enumerate(tables)}
        self._versions: list[tuple[int, int] | None] = [None] * len(tables)
        self._admitters: dict[tuple[MappedTable, ...], Admitter] = {}

    def mark_identical(self) -> None:
        """Note that the tables are now the same on every rank."""
        self._versions, self.may_differ = list(map(_version, self._tables)), False

    def note_changes(self) -> None:
        """Bring ``may_differ`` up to date."""
        self.may_differ |= self._versions != list(map(_version, self._tables))

    def select(self, uses: Sequence[Use], ids: Sequence[Tensor]) -> Lookups:
        """Return the part of a lookup that trains these tables."""
        return {
            self._numbers[use.table]: (use, each)
            for use, each in zip(uses, ids, strict=True)
            if use.training and use.table in self._numbers
        }

    def offer(self, own: Lookups) -> tuple[list[Offer], list[list[RowLists]]]:
        """Check a lookup, and return each table's offer and its pinned rows. Nothing changes."""
        pinned, offers = list(map(_pinned_lists, self._tables)), []
        for number, lists in enumerate(pinned):
            count = sum(end - first for _, spans in lists for first, end in spans)
            offers.append(_offer(*own[number], count) if number in own else Offer(num_pinned=count))
        return offers, pinned

    def admit(self, offers: Sequence[Sequence[Offer]], own: Lookups, pinned: list[list[RowLists]]) -> bool:
        """Admit every rank's ids, and return whether any had a lookup. ``offers`` is by table, then rank."""
        used = {number: each for number, each in enumerate(offers) if any(o.feature >= 0 for o in each)}
        if not used:
            return False
        pinning = [number for number, each in used.items() if _needs_pins(self._tables[number], each)]
        forms: list[list[Form]] = []
        for rank in range(self._ranks.size):
            sizes = [used[number][rank].num_pinned for number in pinning]
            sizes += [each[rank].num_ids for each in used.values() if each[rank].feature >= 0]
            forms.append([(torch.int64, (size,)) for size in sizes])
        sent = [_rows_in(pinned[number], self._ranks.device) for number in pinning]
        sent += [own[number][1] for number in sorted(own)]
        received = list(map(iter, self._ranks.gather_uneven(sent, forms)))
        pins = {number: [torch.cat([next(each) for each in received])] for number in pinning}
        # Ranks that name different features of one table take turns, since each has a TTL of its own.
        turns: dict[tuple[int, str], list[_JointLookup]] = {}
        for number, each in used.items():
            table = self._tables[number]
            given = [(o, next(ids)) for o, ids in zip(each, received, strict=True) if o.feature >= 0]
            self.may_differ |= self._versions[number] != _version(table)
            for turn, lookup in enumerate(_joint_lookups(table, given, pins.get(number, []))):
                turns.setdefault((turn, str(table.index.device)), []).append(lookup)
        for _, lookups in sorted(turns.items()):
            self._run(lookups)
        for number in used:
            self._versions[number] = _version(self._tables[number])
        return True

    def _run(self, lookups: Sequence[_JointLookup]) -> None:
        uses, sizes = [lookup.use for lookup in lookups], [len(lookup.ids) for lookup in lookups]
        tables = tuple(use.table for use in uses)
        if (admitter := self._admitters.get(tables)) is None or admitter.uses != uses:
            admitter = self._admitters[tables] = Admitter(uses)
        lists = [
            RowLists(rows, [(0, len(rows) if other is lookup else 0) for other in lookups])
            for lookup in lookups
            for rows in lookup.pinned
        ]
        ids, readings = torch.cat([lookup.ids for lookup in lookups]), [lookup.time for lookup in lookups]
        work = partial(admitter.admit, ids, [0, *accumulate(sizes)], lambda: lists, readings)
        found = admitter.guard.current.training(work)
        for lookup, rows in zip(lookups, found.rows.split(sizes), strict=True):
            lookup.pinned.append(rows)  # against the next turn


def _joint_lookups(
    table: MappedTable, given: list[tuple[Offer, Tensor]], pinned: list[Tensor]
) -> list[_JointLookup]:
    """Return a lookup for each feature that a rank has named. They share one list of pinned rows."""
    table.follow_weight()
    device, names, lookups = table.index.device, _ttl_features(table), []
    time = max(struct.unpack("d", struct.pack("q", offer.time))[0] for offer, _ in given)
    on_miss: OnMiss = "error" if any(offer.must_fit for offer, _ in given) else "zeros"
    pinned = [rows.to(device) for rows in pinned]
    for feature in sorted({offer.feature for offer, _ in given}):
        ids = torch.cat([ids for offer, ids in given if offer.feature == feature])
        name = names[feature] if names else None
        use = Use(table, table.revision, True, False, name, on_miss, table.withheld)
        lookups.append(_JointLookup(use, ids.to(device), time, pinned))
    return lookups


def _offer(use: Use, ids: Tensor, num_pinned: int) -> Offer:
    table, policy = use.table, use.table.policies.eviction
    table.check_may_train()
    eviction.advance(policy, use.feature)  # it checks the feature
    feature = names.index(use.feature or "") if (names := _ttl_features(table)) else 0
    (time,) = struct.unpack("q", struct.pack("d", eviction.read_clock(policy)))
    return Offer(feature, len(ids), num_pinned, time, table.on_miss == "error")


def _ttl_features(table: MappedTable) -> list[str]:
    policy = table.policies.eviction
    return sorted(policy.ttl) if isinstance(policy, TTL) and isinstance(policy.ttl, Mapping) else []


def _needs_pins(table: MappedTable, offers: Sequence[Offer]) -> bool:
    """Return whether a lookup may evict while some rank has rows pinned. Every rank answers alike."""
    if not any(offer.num_pinned for offer in offers):
        return False
    if isinstance(table.policies.eviction, TTL) or table.index.device.type != "cpu":  # its size takes a wait
        return True
    return table.index.size + sum(offer.num_ids for offer in offers) > table.capacity


def _pinned_lists(table: MappedTable) -> list[RowLists]:
    return pinned_lists(table.guard, {table.reference: 0}) if table.policies.eviction else []


def _rows_in(lists: list[RowLists], device: torch.device) -> Tensor:
    rows = rows_in(lists, 0, device)
    return torch.empty(0, dtype=torch.int64, device=device) if rows is None else rows


def _version(table: MappedTable) -> tuple[int, int]:
    """Return what any change to a table's ids, scores or clocks moves on."""
    # On a device, the count of lookups would take a wait, and every training lookup moves the stamp.
    return table.stamps.latest[0], table.index.counters[0] if table.index.device.type == "cpu" else 0
