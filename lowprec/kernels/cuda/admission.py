"""Which of a lookup's ids want a row: those that have none, once each, if their table admits them."""

import triton
import triton.language as tl

from lowprec.kernels import rules
from lowprec.kernels.cuda import idmap_record as at
from lowprec.kernels.cuda.floats import power
from lowprec.kernels.cuda.idmap_scan import BINS, TILE, add_up, claim, finish, mix, own_items, span
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import COUNT, START, double, own_tile, pointer
from lowprec.kernels.cuda.ticks import tick

MOST_COUNTED = tl.constexpr(rules.MOST_COUNTED)

_HASHES = tl.constexpr(rules.SKETCH_HASHES)
_POSITIVE = tl.constexpr(2**63 - 1)


@kernel
def sight(
    records: tl.tensor,
    num_records: tl.int64,
    ids: tl.tensor,
    rows: tl.tensor,
    ordered: tl.tensor,
    places: tl.tensor,
    size: tl.int64,
    firsts: tl.tensor,
    totals: tl.tensor,
    turns: tl.tensor,
) -> None:
    """Keep the rows in use, and write where each id first appears, its total in the sketch and its turn.

    The batch has ``size`` ids, and ``ordered`` and ``places`` are their stable sort. Sorting by turn
    puts each table's ids in the order in which they get rows, and last those that want none.
    Each table's first program also works out the time.
    """
    record, item, exists, start = own_items(records, num_records, START)
    if tl.min(item) == 0:
        tick(record)
    offset = tl.load(record + at.OFFSET)
    own, row = tl.load(ids + offset + item, exists, 0), tl.load(rows + offset + item, exists, -1)
    begin = _search(ordered, places, size, own, offset)
    sightings = _search(ordered, places, size, own, offset + tl.load(record + COUNT)) - begin
    first = tl.load(places + begin, exists, 0) - offset
    is_new = exists & (row < 0) & (first == item)
    if tl.load(record + at.KEPT) != 0:
        tl.store(pointer(record + at.KEPT, tl.uint8) + row, 1, row >= 0)

    if tl.load(record + at.SKETCH) != 0:
        total = tl.full(item.shape, MOST_COUNTED, tl.int64)
        for number in tl.static_range(_HASHES):
            before = tl.load(pointer(record + at.SKETCH, tl.uint8) + _counter(record, own, number), is_new, 0)
            total = tl.minimum(total, before.to(tl.int64))
            add_up(pointer(record + at.IN_USE, tl.int64), is_new & (before == 0))
        total = tl.where(is_new, tl.minimum(total + sightings, MOST_COUNTED), 0)
        tl.store(totals + start + item, total, exists)
        add_up(record + at.UNKNOWN, is_new)
        is_new &= total >= tl.load(record + at.NEEDED)
    elif double(record + at.DECLINE) > 0:
        lookups = tl.load(pointer(record + at.TOTALS, tl.int64) + at.LOOKUPS)
        key = mix(tl.load(record + at.KEYS) + lookups)  # as `derive` takes in one more word
        draw = (_hashed(own, key) >> 10).to(tl.float64) * 2.0**-53
        is_new &= draw >= power(double(record + at.DECLINE), tl.where(is_new, sightings, 0))

    claims = tl.where(tl.load(record + at.SCORING) == at.ADAPTIVE, tl.minimum(sightings, MOST_COUNTED), 1)
    number = tl.load(record + at.NUMBER)
    turn = number * BINS + MOST_COUNTED - tl.where(is_new, claims, 0)
    tl.store(turns + start + item, turn.to(tl.int32), exists)
    tl.store(firsts + start + item, first, exists)
    add_up(record + at.WANTED, is_new)


@kernel
def raise_counters(records: tl.tensor, num_records: tl.int64, ids: tl.tensor, totals: tl.tensor) -> None:
    """Raise each id's counters as far as its total. Going no further keeps shared counters low."""
    record, item, exists, start = own_items(records, num_records, START)
    if tl.load(record + at.SKETCH) != 0:
        own = tl.load(ids + tl.load(record + at.OFFSET) + item, exists, 0)
        total = tl.load(totals + start + item, exists, 0).to(tl.int32)
        for number in tl.static_range(_HASHES):
            # No atomic operation takes a byte, so its word is swapped until the byte is high enough.
            place = tl.where(
                total > 0, _counter(record, own, number), (item * 4) % tl.load(record + at.SKETCH_SIZE)
            )
            word, shift = pointer(record + at.SKETCH, tl.int32) + (place >> 2), (place & 3).to(tl.int32) * 8
            seen = tl.load(word, total > 0, 0)
            lack = tl.maximum(total - (seen >> shift & 255), 0)
            while tl.max(lack) > 0:
                found = tl.atomic_cas(word, seen, seen + (lack << shift), sem="relaxed")
                lack = tl.where(found == seen, 0, tl.maximum(total - (found >> shift & 255), 0))
                seen = found
        is_crowded = 4 * tl.load(pointer(record + at.IN_USE, tl.int64)) > tl.load(record + at.SKETCH_SIZE)
        tl.store(record + at.IS_CROWDED, tl.where(is_crowded, tl.load(record + at.UNKNOWN), 0))


@kernel
def fade(records: tl.tensor, num_records: tl.int64) -> None:
    """Halve a crowded sketch until a quarter is in use. A census says what outlasts each halving."""
    counts, _ = own_tile(records + at.SHARES, num_records, 1)
    record, shares = counts - at.SHARES, tl.load(counts + 1)
    if tl.load(record + at.IS_CROWDED) != 0:
        sketch, size = pointer(record + at.SKETCH, tl.uint8), tl.load(record + at.SKETCH_SIZE)
        value = tl.arange(0, BINS)
        census = pointer(record + at.SCRATCH, tl.int64) + value
        task = claim(record + at.FADE_CLAIMS, shares, 2)
        while task < 2 * shares:
            start, end = span(size, task % shares, shares)
            if task < shares:
                found = tl.full([BINS], 0, tl.int32)
                while start < end:
                    place = start + tl.arange(0, TILE)
                    found += tl.histogram(tl.load(sketch + place, place < end, 0).to(tl.int32), BINS)
                    start += TILE
                tl.atomic_add(census, found.to(tl.int64), (found > 0) & (value > 0), sem="relaxed")
            else:
                counted, halvings = tl.load(census, volatile=True), tl.full([], 1, tl.int32)
                left = tl.sum(tl.where(value >= 2, counted, 0))
                while 4 * left > size:
                    halvings += 1
                    left = tl.sum(tl.where((value >> halvings) > 0, counted, 0))
                tl.store(pointer(record + at.IN_USE, tl.int64), left)
                while start < end:
                    place = start + tl.arange(0, TILE)
                    count = tl.load(sketch + place, place < end, 0).to(tl.int32)
                    tl.store(sketch + place, (count >> halvings).to(tl.uint8), place < end)
                    start += TILE
            finish(record + at.FADE_CLAIMS)
            task = claim(record + at.FADE_CLAIMS, shares, 2)


@triton.jit
def _search(
    ordered: tl.tensor, places: tl.tensor, size: tl.tensor, own: tl.tensor, place: tl.tensor
) -> tl.tensor:
    """Return how many of the sorted pairs of an id and its place come before ``(own, place)``."""
    low, left = tl.zeros(own.shape, tl.int64), tl.cast(size, tl.int64)
    while left > 0:
        half = (left + 1) >> 1
        probe = low + half - 1
        other, where = tl.load(ordered + probe), tl.load(places + probe)
        low = tl.where((other < own) | ((other == own) & (where < place)), probe + 1, low)
        left -= half
    return low


@triton.jit
def _counter(record: tl.tensor, ids: tl.tensor, number: tl.constexpr) -> tl.tensor:
    return _hashed(ids, tl.load(record + at.KEYS + number)) % tl.load(record + at.SKETCH_SIZE)


@triton.jit
def _hashed(ids: tl.tensor, key: tl.tensor) -> tl.tensor:
    return mix(mix(ids) ^ key) & _POSITIVE
