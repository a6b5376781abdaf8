"""A training lookup in the id indexes of many tables, in a fixed number of launches and with no wait."""

from collections.abc import Sequence
from itertools import accumulate

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda import admission, ranking, ticks
from lowprec.kernels.cuda import idmap_record as at
from lowprec.kernels.cuda.admission import MOST_COUNTED
from lowprec.kernels.cuda.idmap import bucket_of, mend, push
from lowprec.kernels.cuda.idmap_record import Part
from lowprec.kernels.cuda.idmap_scan import BINS, FREE, LANES, TAKEN, add_up, num_shares, own_items
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.ranking import GREATEST, LEAST
from lowprec.kernels.cuda.records import COUNT, START, Records, double, pointer
from lowprec.kernels.cuda.ticks import is_refused
from lowprec.kernels.descriptors import Spill
from lowprec.kernels.scoring import Scoring

_ONE = tl.constexpr(1)


class Assignment:
    """The steps of ``IdBatch``. ``rows`` has those of ``ids``, and each part has ``counts`` of them.

    Attributes:
        new_rows: For each part, the row that each of its ids is to get, or -1.
        freed: For each part under TTL, the listed rows that expire, with -1 for the others.
        spills: Likewise, the rows that expire and are not listed.
    """

    def __init__(
        self,
        parts: Sequence[Part],
        counts: list[int],
        pinned: Sequence[Tensor | None],
        ids: Tensor,
        rows: Tensor,
    ) -> None:
        self._parts, self._ids, self._rows = parts, ids, rows
        self._new_rows, self._firsts = ids.new_empty(sum(counts)), ids.new_empty(sum(counts))
        self.new_rows = self._new_rows.split_with_sizes(counts)
        self.freed = [None if part.spill is None else ids.new_empty(len(part.shortlist)) for part in parts]
        leaving = [
            None if part.scores is None else new if freed is None else freed
            for part, new, freed in zip(parts, self.new_rows, self.freed, strict=True)
        ]
        sizes = {
            at.LISTED.value: [len(part.shortlist) for part in parts],
            at.SHARES.value: [num_shares(max(part.end, part.sketch_size)) for part in parts],
            at.LEAVING.value: [0 if own is None else len(own) for own in leaving],
            at.PINNED.value: [0 if own is None else len(own) for own in pinned],
        }
        self._totals = {kind: sum(own) for kind, own in sizes.items()}
        spans = [zip(accumulate(own, initial=0), own, strict=False) for own in sizes.values()]
        described = [
            (*listed, *shares, *going, victims, *held, pins, *part[:-1], *part.keys)
            for listed, shares, going, held, victims, pins, part in zip(
                *spans, leaving, pinned, parts, strict=True
            )
        ]
        scratch = ids.new_zeros((len(parts), ranking.SCRATCH_WORDS)).unbind()
        described = [(*own, number, scratch[number]) for number, own in enumerate(described)]
        self._records = Records(counts, described, ids.device)
        spilled = self._records.words[:, at.SPILLED.value]
        self.spills = [
            None if part.spill is None else Spill(part.spill, spilled[number])
            for number, part in enumerate(parts)
        ]

    def choose(self) -> None:
        """Admit ids, and fill in ``new_rows`` and ``freed``."""
        records, ids, rows, count = self._records, self._ids, self._rows, len(self._firsts)
        totals, turns = ids.new_empty(count), ids.new_empty(count, dtype=torch.int32)
        self._launch(_keep_pinned, at.PINNED, LANES, 1)
        ordered = ids.sort(stable=True)
        records.launch(
            admission.sight, LANES.value, ids, rows, *ordered, len(ids), self._firsts, totals, turns
        )
        if any(part.sketch is not None for part in self._parts):
            records.launch(admission.raise_counters, LANES.value, ids, totals)
            self._launch(admission.fade, at.SHARES, _ONE)

        self._launch(ranking.survey, at.LISTED, LANES)
        self._launch(ranking.refill, at.SHARES, _ONE)
        keys = ids.new_empty(self._totals[at.LISTED.value])
        owners = torch.empty_like(keys, dtype=torch.int16 if len(self._parts) < 2**15 else torch.int32)
        self._launch(ranking.make_keys, at.LISTED, LANES, keys, owners)
        by_key = keys.argsort(stable=True)
        by_owner = owners[by_key].argsort(stable=True)
        records.launch(
            _match, LANES.value, rows, *turns.sort(stable=True), keys, by_key, by_owner, self._new_rows
        )
        self._launch(_keep_pinned, at.PINNED, LANES, 0)

    def left_out(self) -> list[int | None]:
        """Return where in the batch each part's first id without room is, if it has one. This waits."""
        words = self._records.words.tolist()
        return [
            part.offset + own[COUNT.value] - from_end if (from_end := own[at.LEFT_FROM_END.value]) else None
            for part, own in zip(self._parts, words, strict=True)
        ]

    def evict(self) -> None:
        """Free the victims' rows, but not in a part that had to fit and did not."""
        self._launch(_free, at.LEAVING, LANES)
        self._launch(_unlink, at.LEAVING, LANES)

    def insert(self) -> None:
        """Give the new ids their rows, score and count the lookups and move the clocks, in the same parts."""
        if any(part.scoring in (Scoring.LFU, Scoring.ADAPTIVE) for part in self._parts):
            self._launch(ticks.rebase, at.SHARES, _ONE)
        self._records.launch(_insert, LANES.value, self._ids, self._new_rows)
        self._records.launch(_score, LANES.value, self._rows, self._new_rows, self._firsts)

    def _launch(
        self, function: object, kind: tl.constexpr, per_program: tl.constexpr, *arguments: object
    ) -> None:
        if total := self._totals[kind.value]:
            self._records.launch(function, per_program.value, *arguments, total=total)


@kernel
def _keep_pinned(records: tl.tensor, num_records: tl.int64, mark: tl.int64) -> None:
    record, item, exists, _ = own_items(records, num_records, at.PINNED)
    row = tl.load(pointer(record + at.PINNED_ROWS, tl.int64) + item, exists, -1)
    is_row = (row >= 0) & (row < tl.load(record + at.END))
    tl.store(pointer(record + at.KEPT, tl.uint8) + row, tl.cast(mark, tl.uint8), is_row)


@kernel
def _match(
    records: tl.tensor,
    num_records: tl.int64,
    rows: tl.tensor,
    turns: tl.tensor,
    places: tl.tensor,
    keys: tl.tensor,
    by_key: tl.tensor,
    by_owner: tl.tensor,
    new_rows: tl.tensor,
) -> None:
    """Pair each table's ids, in their turns, with its listed rows, in their order. Stop keeping rows."""
    record, rank, exists, start = own_items(records, num_records, START)
    claims = MOST_COUNTED - tl.load(turns + start + rank, exists, MOST_COUNTED) % BINS
    first = tl.load(record + at.LISTED)
    is_listed = (claims > 0) & (rank < tl.load(record + at.LISTED + 1))
    entry = tl.load(by_key + tl.load(by_owner + first + rank, is_listed, 0), is_listed, 0)
    key = tl.load(keys + entry, is_listed, GREATEST)
    row = tl.load(pointer(record + at.SHORTLIST, tl.int32) + entry - first, key != GREATEST, -1).to(tl.int64)
    place = tl.load(places + start + rank, exists, 0)
    if (tl.load(record + at.SCORING) == at.ADAPTIVE) & (tl.load(record + at.MUST_FIT) == 0):
        # An id must outscore its victim. To be declined is not to lack room.
        is_taken = (row >= 0) & (key != LEAST)
        score = tl.load(pointer(record + at.SCORES, tl.float64) + row, is_taken, 0)
        clock = double(record + at.NOW) + double(record + at.SET_BACK)
        worth = tl.load(pointer(record + at.CONSTANTS, tl.float64) + claims) + clock
        row = tl.where(is_taken & (score >= worth), -1, row)
    else:
        is_left_out = (claims > 0) & (row < 0)
        add_up(record + at.TURNED_AWAY, is_left_out)
        from_end = tl.max(tl.where(is_left_out, start + tl.load(record + COUNT) - place, 0))
        tl.atomic_max(record + at.LEFT_FROM_END, from_end, from_end > 0, sem="relaxed")
    tl.store(new_rows + place, row, exists)
    if tl.load(record + at.KEPT) != 0:
        used = tl.load(rows + tl.load(record + at.OFFSET) + rank, exists, -1)
        tl.store(pointer(record + at.KEPT, tl.uint8) + used, 0, used >= 0)


@kernel
def _free(records: tl.tensor, num_records: tl.int64) -> None:
    record, item, exists, _ = own_items(records, num_records, at.LEAVING)
    count, spilled = tl.load(record + at.LEAVING + 1), tl.load(record + at.SPILLED)
    while tl.max((exists & (item < count + spilled)).to(tl.int32)) > 0:
        row = _leaving(record, item, exists)
        flags = pointer(record + at.FLAGS, tl.uint8) + row
        is_taken = tl.load(flags, row >= 0, FREE) == TAKEN
        add_up(pointer(record + at.TOTALS, tl.int64) + at.EVICTIONS, is_taken)
        add_up(pointer(record + at.SIZE, tl.int64), -is_taken.to(tl.int64))
        tl.debug_barrier()  # every thread has read the flags
        tl.store(flags, FREE, is_taken)
        item += count
    tl.store(pointer(record + at.BOUNDS, tl.int64) + at.VALID, 0, spilled > 0)  # it lacks those free rows


@kernel
def _unlink(records: tl.tensor, num_records: tl.int64) -> None:
    """Mend the chain of each row's last id. For a row that was free already, that changes nothing."""
    record, item, exists, _ = own_items(records, num_records, at.LEAVING)
    count, spilled = tl.load(record + at.LEAVING + 1), tl.load(record + at.SPILLED)
    while tl.max((exists & (item < count + spilled)).to(tl.int32)) > 0:
        row = _leaving(record, item, exists)
        own = tl.load(pointer(record + at.IDS, tl.int64) + row, row >= 0, 0)
        head = pointer(record + at.HEADS, tl.int32) + bucket_of(own, tl.load(record + at.NUM_BUCKETS))
        mend(head, pointer(record + at.LINKS, tl.int32), pointer(record + at.FLAGS, tl.uint8), row >= 0)
        item += count


@triton.jit
def _leaving(record: tl.tensor, item: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Return rows that are to be free, or -1. The items past the list's end are those of the spill."""
    beyond = item - tl.load(record + at.LEAVING + 1)
    listed = tl.load(pointer(record + at.LEAVING_ROWS, tl.int64) + item, beyond < 0, -1)
    is_spilled = exists & (beyond >= 0) & (beyond < tl.load(record + at.SPILLED))
    spilled = tl.load(pointer(record + at.SPILL, tl.int32) + beyond, is_spilled, -1)
    return tl.where(is_refused(record), -1, tl.maximum(listed, spilled.to(tl.int64)))


@kernel
def _insert(records: tl.tensor, num_records: tl.int64, ids: tl.tensor, new_rows: tl.tensor) -> None:
    record, item, exists, start = own_items(records, num_records, START)
    row = tl.where(is_refused(record), -1, tl.load(new_rows + start + item, exists, -1))
    heads, links = pointer(record + at.HEADS, tl.int32), pointer(record + at.LINKS, tl.int32)
    held, flags = pointer(record + at.IDS, tl.int64), pointer(record + at.FLAGS, tl.uint8)
    own = tl.load(ids + tl.load(record + at.OFFSET) + item, exists, 0)
    push(own, row, heads, links, held, flags, tl.load(record + at.NUM_BUCKETS))
    add_up(pointer(record + at.SIZE, tl.int64), row >= 0)
    add_up(pointer(record + at.TOTALS, tl.int64) + at.INSERTS, row >= 0)
    if tl.load(record + at.SCORES) != 0:
        score = tl.where(tl.load(record + at.SCORING) == at.LFU, 0.0, double(record + at.VALUE))
        tl.store(pointer(record + at.SCORES, tl.float64) + row, score, row >= 0)


@kernel
def _score(
    records: tl.tensor, num_records: tl.int64, rows: tl.tensor, new_rows: tl.tensor, firsts: tl.tensor
) -> None:
    record, item, exists, start = own_items(records, num_records, START)
    if is_refused(record) == 0:
        own, totals = rows + tl.load(record + at.OFFSET) + item, pointer(record + at.TOTALS, tl.int64)
        first = tl.load(firsts + start + item, exists, 0)
        added = tl.load(new_rows + start + first, exists, -1)
        row, is_first = tl.maximum(tl.load(own, exists, -1), added), first == item
        tl.store(own, row, exists)
        add_up(totals + at.HITS, (row >= 0) & ~(is_first & (added >= 0)))
        add_up(totals + at.MISSES, exists & (row < 0))
        add_up(totals + at.NO_ROOM, tl.where(item == 0, tl.load(record + at.TURNED_AWAY), 0))
        add_up(totals + at.LOOKUPS, item == 0)

        if tl.load(record + at.SCORES) != 0:
            times = pointer(record + at.TIMES, tl.float64)
            tl.store(times + tl.load(record + at.CLOCK), double(record + at.NOW))
            scores, value = pointer(record + at.SCORES, tl.float64) + row, double(record + at.VALUE)
            if tl.load(record + at.SCORING) == at.LFU:
                # Every term is the same, so the order of a row's additions cannot change their rounding.
                tl.atomic_add(scores, tl.broadcast_to(value, row.shape), row >= 0, sem="relaxed")
            else:
                before = tl.load(scores, is_first & (row >= 0), 0)
                after = tl.maximum(before, value)
                if tl.load(record + at.SCORING) == at.ADAPTIVE:
                    ladder, clock = pointer(record + at.CONSTANTS, tl.float64), double(record + at.NOW)
                    uses = before.to(tl.int64) & MOST_COUNTED
                    uses += ((before != tl.load(ladder + uses) + clock) & (uses < MOST_COUNTED)).to(tl.int64)
                    after = tl.load(ladder + uses) + clock
                tl.debug_barrier()  # every thread has read the scores
                tl.store(scores, after, is_first & (row >= 0))
