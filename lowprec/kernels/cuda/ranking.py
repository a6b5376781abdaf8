"""Ranking rows for new ids on a GPU, exactly, from a shortlist.

Free rows go first, in order. The others have an int64 key, which is their score's place in the order of
floats, and go in the order of their keys and then of their numbers.

A table's shortlist holds, in ascending order, every free row up to one bound, and every other row up to a
second, which is a key and a row. That stays true as ids come and go: scores only rise, and a row changes
hands only if it is listed. So a lookup ranks the shortlist alone, and finds the expired rows there.
The bounds are those of the list whose serial number is beside them. Any other list counts as empty.

When too few of the listed rows are left, or the time has passed the bound, a pass over the table lists the
first rows afresh. A radix selection finds the bound's key, a byte at each phase, and two more phases count
and collect the rows. If more rows have expired than the list can hold, the rest go to the table's spill.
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
from lowprec.kernels.cuda.records import own_tile, pointer

LEAST, GREATEST = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)

_BYTES = tl.constexpr(8)

# A table's scratch space: | the sketch's census | a histogram for each byte | three tallies for each share |
_TALLIES = tl.constexpr(BINS.value * (1 + _BYTES.value))
SCRATCH_WORDS = _TALLIES.value + 3 * MOST_SHARES.value


@kernel
def survey(records: tl.tensor, num_records: tl.int64) -> None:
    """Count the listed rows that this lookup could have, or give -1 if others may have expired."""
    record, item, exists, _ = own_items(records, num_records, at.LISTED)
    bounds = pointer(record + at.BOUNDS, tl.int64)
    is_valid = tl.load(bounds + at.VALID) == tl.load(record + at.SERIAL)
    has_all_victims = is_valid & (tl.load(bounds + at.LAST_KEY) >= _limit(record))
    if (tl.load(record + at.SCORING) == at.TTL) & (has_all_victims == 0):
        tl.store(record + at.AVAILABLE, -1)
    elif has_all_victims & (tl.load(bounds + at.LAST_FREE) == GREATEST):  # no other row could be had
        tl.store(record + at.AVAILABLE, GREATEST)
    elif tl.load(record + at.WANTED) > 0:
        keys, _victims = _listed(record, item, exists)
        add_up(record + at.AVAILABLE, keys != GREATEST)


@kernel
def refill(records: tl.tensor, num_records: tl.int64) -> None:
    """List the first rows afresh, if the lookup wants more than the shortlist has."""
    counts, _ = own_tile(records + at.SHARES, num_records, 1)
    record, shares = counts - at.SHARES, tl.load(counts + 1)
    if tl.load(record + at.WANTED) > tl.load(record + at.AVAILABLE):
        own, size = pointer(record + at.SCRATCH, tl.int64), tl.load(pointer(record + at.SIZE, tl.int64))
        length, num_rows = tl.load(record + at.LISTED + 1), tl.load(record + at.END)
        # Rows expire however many are free, so under TTL the free ones get half of the list at most.
        is_halved = (tl.load(record + at.SCORING) == at.TTL) & (length < num_rows)
        num_free = tl.minimum(num_rows - size, tl.where(is_halved, length // 2, length))
        has_all = tl.where(tl.load(record + at.SCORING) != 0, size, 0) <= length - num_free
        selections = tl.where(has_all | (num_free == length), 0, _BYTES).to(tl.int64)
        task = claim(record + at.CLAIMS, shares, selections + 2)
        while task < (selections + 2) * shares:
            phase, share = task // shares, task % shares
            last, rank = _narrowed(own + BINS, tl.minimum(phase, selections), length - num_free)
            last = tl.where(has_all, GREATEST, last)
            if phase < selections:
                _select(record, share, shares, own + BINS * (1 + phase), last, 56 - 8 * phase)
            elif phase == selections:
                _count(record, share, shares, own + _TALLIES, last)
            else:
                _collect(record, share, shares, own + _TALLIES, last, rank, num_free)
            finish(record + at.CLAIMS)
            task = claim(record + at.CLAIMS, shares, selections + 2)


@kernel
def make_keys(records: tl.tensor, num_records: tl.int64, keys: tl.tensor, owners: tl.tensor) -> None:
    """Write the key of each listed row and its table. Under TTL, write the expired rows too."""
    record, item, exists, start = own_items(records, num_records, at.LISTED)
    own, victims = _listed(record, item, exists)
    tl.store(keys + start + item, own, exists)
    tl.store(owners + start + item, tl.load(record + at.NUMBER).to(owners.dtype.element_ty), exists)
    if tl.load(record + at.SCORING) == at.TTL:
        tl.store(pointer(record + at.LEAVING_ROWS, tl.int64) + item, victims, exists)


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
        key, _is_free = _keys(record, tl.where(row < end, row, -1))
        digit = (key - low).to(tl.uint64, bitcast=True) >> shift.to(tl.uint64)
        counts += tl.histogram((digit & 255).to(tl.int32), BINS, mask=digit < BINS)
        start += TILE
    tl.atomic_add(histogram + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, sem="relaxed")


@triton.jit
def _count(
    record: tl.tensor, share: tl.tensor, shares: tl.tensor, tallies: tl.tensor, last: tl.tensor
) -> None:
    """Count a share's free rows, its keys below the last one wanted, and those that tie. Empty the list."""
    start, end = span(tl.load(record + at.END), share, shares)
    free, below, tied = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
    while start < end:
        row = start + tl.arange(0, TILE)
        key, is_free = _keys(record, tl.where(row < end, row, -1))
        free += is_free.to(tl.int32)
        below += (key < last).to(tl.int32)
        tied += ((key == last) & (key != GREATEST)).to(tl.int32)
        start += TILE
    tl.store(tallies + share, tl.sum(free).to(tl.int64))
    tl.store(tallies + MOST_SHARES + share, tl.sum(below).to(tl.int64))
    tl.store(tallies + 2 * MOST_SHARES + share, tl.sum(tied).to(tl.int64))
    start, end = span(tl.load(record + at.LISTED + 1), share, shares)
    while start < end:
        place = start + tl.arange(0, TILE)
        tl.store(pointer(record + at.SHORTLIST, tl.int32) + place, -1, place < end)
        start += TILE
    bounds = pointer(record + at.BOUNDS, tl.int64)
    tl.store(bounds + at.LAST_KEY, last)
    tl.store(bounds + at.LAST_FREE, GREATEST)
    tl.store(bounds + at.VALID, tl.load(record + at.SERIAL))


@triton.jit
def _collect(
    record: tl.tensor,
    share: tl.tensor,
    shares: tl.tensor,
    tallies: tl.tensor,
    last: tl.tensor,
    rank: tl.tensor,
    num_free: tl.tensor,
) -> None:
    """List the first ``num_free`` free rows, those below the last key, and the first ``rank`` that tie."""
    free, end_free = _tallied(tallies, share)
    below, end_below = _tallied(tallies + MOST_SHARES, share)
    tied, end_tied = _tallied(tallies + 2 * MOST_SHARES, share)
    end_free, end_tied = tl.minimum(end_free, num_free + 1), tl.minimum(end_tied, rank)
    bounds, limit = pointer(record + at.BOUNDS, tl.int64), _limit(record)
    spills = (tl.load(record + at.SCORING) == at.TTL) & (last < limit)
    start, end = span(tl.load(record + at.END), share, shares)
    while (start < end) & (spills | (free < end_free) | (below < end_below) | (tied < end_tied)):
        row = start + tl.arange(0, TILE)
        key, is_free = _keys(record, tl.where(row < end, row, -1))
        is_below, is_tied = key < last, (key == last) & (key != GREATEST)
        frees, ties = free + tl.cumsum(is_free.to(tl.int32), 0), tied + tl.cumsum(is_tied.to(tl.int32), 0)
        place = below + tl.cumsum(is_below.to(tl.int32), 0) - 1
        place += tl.minimum(frees, num_free) + tl.minimum(ties, rank)
        is_chosen = (is_free & (frees <= num_free)) | is_below | (is_tied & (ties <= rank))
        has_place = is_chosen & (place < tl.load(record + at.LISTED + 1))
        tl.store(pointer(record + at.SHORTLIST, tl.int32) + place, row.to(tl.int32), has_place)
        tl.store(bounds + at.LAST_TIED + row * 0, row, is_tied & (ties == rank))
        tl.store(bounds + at.LAST_FREE + row * 0, row - 1, is_free & (frees == num_free + 1))
        if spills:
            is_spilled = _unless_kept(record, row, (key < limit) & ~is_chosen)
            first = tl.atomic_add(record + at.SPILLED, tl.sum(is_spilled.to(tl.int64)), sem="relaxed")
            place = first + tl.cumsum(is_spilled.to(tl.int32), 0) - 1
            tl.store(pointer(record + at.SPILL, tl.int32) + place, row.to(tl.int32), is_spilled)
        free += tl.sum(is_free.to(tl.int32))
        below += tl.sum(is_below.to(tl.int32))
        tied += tl.sum(is_tied.to(tl.int32))
        start += TILE


@triton.jit
def _tallied(tallies: tl.tensor, share: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the sum of the tallies of the shares before this one, and that with its own."""
    other = tl.arange(0, MOST_SHARES)
    counts = tl.load(tallies + other, other <= share, 0, volatile=True)
    return tl.sum(tl.where(other < share, counts, 0)), tl.sum(counts)


@triton.jit
def _listed(record: tl.tensor, item: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the keys by which listed rows go to new ids, and the rows that may be evicted, or -1.

    A free row has the least key, and one that this lookup cannot have has the greatest.
    """
    bounds = pointer(record + at.BOUNDS, tl.int64)
    exists &= tl.load(bounds + at.VALID) == tl.load(record + at.SERIAL)
    row = tl.load(pointer(record + at.SHORTLIST, tl.int32) + item, exists, -1).to(tl.int64)
    key, is_free = _keys(record, row)
    last, last_free = tl.load(bounds + at.LAST_KEY), tl.load(bounds + at.LAST_FREE)
    is_within = (key < last) | ((key == last) & (row <= tl.load(bounds + at.LAST_TIED)))
    may_go = _unless_kept(record, row, is_within & (key < _limit(record)))
    key = tl.where(may_go & (last_free == GREATEST), key, GREATEST)  # or a free row may come before it
    return tl.where(is_free & (row <= last_free), LEAST, key), tl.where(may_go, row, -1)


@triton.jit
def _unless_kept(record: tl.tensor, row: tl.tensor, is_low: tl.tensor) -> tl.tensor:
    return tl.load(pointer(record + at.KEPT, tl.uint8) + row, is_low, 1) == 0


@triton.jit
def _keys(record: tl.tensor, row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return rows' keys, which are the greatest where there is no score, and which rows are free."""
    flag = tl.load(pointer(record + at.FLAGS, tl.uint8) + row, row >= 0, TAKEN)
    is_scored = (tl.where(tl.load(record + at.SCORING) != 0, row, -1) >= 0) & (flag == TAKEN)
    bits = tl.load(pointer(record + at.SCORES, tl.int64) + row, is_scored, GREATEST)
    return _ordered(bits), flag == FREE


@triton.jit
def _limit(record: tl.tensor) -> tl.tensor:
    """Return the key from which no row may be evicted."""
    return _ordered(tl.load(record + at.LIMIT))


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    return tl.where(bits < 0, -(bits & GREATEST), bits)
