"""Ranking rows for new ids on a GPU, exactly, from a shortlist.

Each row has an int64 key: the least if it is free, its score's place in the order of floats if it
may be evicted, and otherwise the greatest. Rows go in the order of their keys, and then of their numbers.

A table's shortlist holds, in ascending order, every row that comes no later than its ``bound``,
which is a key and a row. That stays true as ids come and go: scores only rise, and a row changes
hands only if it is listed. So a lookup ranks the shortlist alone.

When too few of the listed rows are left, a pass over the table lists the first rows afresh. A radix
selection finds the bound's key, a byte at each phase, and two more phases count and collect the rows.
"""

import triton
import triton.language as tl

from lowprec.kernels.cuda import idmap_record as at
from lowprec.kernels.cuda.idmap_scan import (
    BINS,
    FREE,
    MOST_SHARES,
    TAKEN,
    TILE,
    add_up,
    claim,
    finish,
    own_items,
    span,
)
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import double, own_tile, pointer

LEAST, GREATEST = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)

_BYTES = tl.constexpr(8)

# A table's scratch space: | the sketch's census | a histogram for each byte | two tallies for each share |
_TALLIES = tl.constexpr(BINS.value * (1 + _BYTES.value))
SCRATCH_WORDS = _TALLIES.value + 2 * MOST_SHARES.value


@kernel
def survey(records: tl.tensor, num_records: tl.int64) -> None:
    """Count the listed rows that this lookup could have."""
    record, item, exists, _ = own_items(records, num_records, at.LISTED)
    bound = pointer(record + at.BOUND, tl.int64)
    if tl.load(record + at.IS_STALE) != 0:
        tl.store(bound, LEAST)
        tl.store(bound + 1, -1)
    elif tl.load(bound) == GREATEST:  # no other row could ever be had
        tl.store(record + at.AVAILABLE, GREATEST)
    elif tl.load(record + at.WANTED) > 0:
        add_up(record + at.AVAILABLE, _listed_keys(record, item, exists) != GREATEST)


@kernel
def refill(records: tl.tensor, num_records: tl.int64) -> None:
    """List the first rows afresh, if the lookup wants more than the shortlist has."""
    counts, _ = own_tile(records + at.SHARES, num_records, 1)
    record, shares = counts - at.SHARES, tl.load(counts + 1)
    if tl.load(record + at.WANTED) > tl.load(record + at.AVAILABLE):
        own = pointer(record + at.SCRATCH, tl.int64)
        length, num_rows = tl.load(record + at.LISTED + 1), tl.load(record + at.END)
        free = num_rows - tl.load(pointer(record + at.SIZE, tl.int64))
        has_all = tl.where(tl.load(record + at.SCORES) != 0, num_rows, free) <= length
        selections = tl.where(has_all | (free >= length), 0, _BYTES).to(tl.int64)
        task = claim(record + at.CLAIMS, shares, selections + 2)
        while task < (selections + 2) * shares:
            phase, share = task // shares, task % shares
            last, rank = _narrowed(own + BINS, tl.minimum(phase, selections), length)
            last = tl.where(has_all, GREATEST, last)
            if phase < selections:
                _select(record, share, shares, own + BINS * (1 + phase), last, 56 - 8 * phase)
            elif phase == selections:
                _count(record, share, shares, own + _TALLIES, last)
            else:
                _collect(record, share, shares, own + _TALLIES, last, rank)
            finish(record + at.CLAIMS)
            task = claim(record + at.CLAIMS, shares, selections + 2)


@kernel
def make_keys(records: tl.tensor, num_records: tl.int64, keys: tl.tensor, owners: tl.tensor) -> None:
    """Write the key of each listed row, the greatest if this lookup cannot have it, and its table."""
    record, item, exists, start = own_items(records, num_records, at.LISTED)
    number = tl.load(record + at.NUMBER)
    tl.store(keys + start + item, _listed_keys(record, item, exists), exists)
    tl.store(owners + start + item, number.to(owners.dtype.element_ty), exists)


@kernel
def list_expired(records: tl.tensor, num_records: tl.int64) -> None:
    """Write each row of a table that has a limit if it has expired and is not kept, and otherwise -1."""
    record, row, exists, _ = own_items(records, num_records, at.LEAVING, TILE)
    if double(record + at.LIMIT) < float("inf"):
        key = _keys(record, tl.where(exists, row, -1))
        is_low = (key != LEAST) & (key != GREATEST)
        goes = is_low & (tl.load(pointer(record + at.KEPT, tl.uint8) + row, is_low, 0) == 0)
        tl.store(pointer(record + at.LEAVING_ROWS, tl.int64) + row, tl.where(goes, row, -1), exists)


@triton.jit
def _narrowed(histograms: tl.tensor, done: tl.tensor, rank: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where the keys still in question start after ``done`` bytes, and how many of them are wanted."""
    low, byte = tl.full([], LEAST, tl.int64), tl.full([], 0, tl.int64)
    while byte < done:
        counts = tl.load(histograms + byte * BINS + tl.arange(0, BINS), volatile=True)
        is_all_wanted = tl.cumsum(counts, 0) < rank
        low += tl.sum(is_all_wanted.to(tl.int64)) << (56 - 8 * byte)
        rank -= tl.sum(tl.where(is_all_wanted, counts, 0))
        byte += 1
    return low, rank


@triton.jit
def _select(
    record: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    histogram: tl.tensor,
    low: tl.tensor,
    shift: tl.tensor,
) -> None:
    """Count the keys in question by their next byte."""
    start, end = span(tl.load(record + at.END), share, shares)
    counts = tl.full([BINS], 0, tl.int32)
    while start < end:
        row = start + tl.arange(0, TILE)
        key = _keys(record, tl.where(row < end, row, -1))
        digit = (key - low).to(tl.uint64, bitcast=True) >> shift.to(tl.uint64)
        counts += tl.histogram((digit & 255).to(tl.int32), BINS, mask=digit < BINS)
        start += TILE
    tl.atomic_add(histogram + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def _count(
    record: tl.tensor, share: tl.tensor, shares: tl.tensor, tallies: tl.tensor, last: tl.tensor
) -> None:
    """Count a share's keys that are below the last one wanted, and those that tie. Empty the shortlist."""
    start, end = span(tl.load(record + at.END), share, shares)
    below, tied = tl.full([TILE], 0, tl.int32), tl.full([TILE], 0, tl.int32)
    while start < end:
        row = start + tl.arange(0, TILE)
        key = _keys(record, tl.where(row < end, row, -1))
        below += (key < last).to(tl.int32)
        tied += ((key == last) & (key != GREATEST)).to(tl.int32)
        start += TILE
    tl.store(tallies + share, tl.sum(below).to(tl.int64))
    tl.store(tallies + MOST_SHARES + share, tl.sum(tied).to(tl.int64))
    start, end = span(tl.load(record + at.LISTED + 1), share, shares)
    while start < end:
        place = start + tl.arange(0, TILE)
        tl.store(pointer(record + at.SHORTLIST, tl.int32) + place, -1, place < end)
        start += TILE
    tl.store(pointer(record + at.BOUND, tl.int64), last)


@triton.jit
def _collect(
    record: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    tallies: tl.tensor,
    last: tl.tensor,
    rank: tl.tensor,
) -> None:
    """List the rows below the last key, and the first ``rank`` of those that tie with it."""
    other = tl.arange(0, MOST_SHARES)
    below = tl.sum(tl.load(tallies + other, other < share, 0, volatile=True))
    tied = tl.sum(tl.load(tallies + MOST_SHARES + other, other < share, 0, volatile=True))
    end_below = below + tl.load(tallies + share, volatile=True)
    end_tied = tl.minimum(tied + tl.load(tallies + MOST_SHARES + share, volatile=True), rank)
    start, end = span(tl.load(record + at.END), share, shares)
    while (start < end) & ((below < end_below) | (tied < end_tied)):
        row = start + tl.arange(0, TILE)
        key = _keys(record, tl.where(row < end, row, -1))
        is_below, is_tied = key < last, (key == last) & (key != GREATEST)
        ties = tied + tl.cumsum(is_tied.to(tl.int32), 0)
        place = below + tl.cumsum(is_below.to(tl.int32), 0) + tl.minimum(ties, rank) - 1
        is_chosen = (is_below | (is_tied & (ties <= rank))) & (place < tl.load(record + at.LISTED + 1))
        tl.store(pointer(record + at.SHORTLIST, tl.int32) + place, row.to(tl.int32), is_chosen)
        tl.store(pointer(record + at.BOUND, tl.int64) + 1 + row * 0, row, is_tied & (ties == rank))
        below += tl.sum(is_below.to(tl.int32))
        tied += tl.sum(is_tied.to(tl.int32))
        start += TILE


@triton.jit
def _listed_keys(record: tl.tensor, item: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Return the keys of listed rows, with the greatest for those that are kept, or now past the bound."""
    row = tl.load(pointer(record + at.SHORTLIST, tl.int32) + item, exists, -1).to(tl.int64)
    key, bound = _keys(record, row), pointer(record + at.BOUND, tl.int64)
    is_within = (key < tl.load(bound)) | ((key == tl.load(bound)) & (row <= tl.load(bound + 1)))
    is_taken = is_within & (key != LEAST) & (key != GREATEST)
    is_kept = tl.load(pointer(record + at.KEPT, tl.uint8) + row, is_taken, 0) != 0
    return tl.where(is_within & ~is_kept, key, GREATEST)


@triton.jit
def _keys(record: tl.tensor, row: tl.tensor) -> tl.tensor:
    """A row of -1 has the greatest key."""
    flag = tl.load(pointer(record + at.FLAGS, tl.uint8) + row, row >= 0, TAKEN)
    scored = tl.where(tl.load(record + at.SCORES) != 0, row, -1)
    is_scored = (scored >= 0) & (flag == TAKEN)
    score = tl.load(pointer(record + at.SCORES, tl.float64) + row, is_scored, 0)
    bits = score.to(tl.int64, bitcast=True)
    ordered = tl.where(bits < 0, -(bits & GREATEST), bits)
    may_go = is_scored & (score < double(record + at.LIMIT))
    return tl.where(flag == FREE, LEAST, tl.where(may_go, ordered, GREATEST))
