"""The eviction policies' clocks on a GPU, so that a replay of a CUDA graph moves them as a lookup does."""

import math

import triton
import triton.language as tl

from lowprec.kernels import scoring
from lowprec.kernels.cuda import idmap_record as at
from lowprec.kernels.cuda.idmap_scan import TILE, span
from lowprec.kernels.cuda.launch import kernel
from lowprec.kernels.cuda.records import double, own_tile, pointer

_ERA, _RESCALE = tl.constexpr(scoring.HALF_LIVES_PER_ERA), tl.constexpr(2.0**-scoring.HALF_LIVES_PER_ERA)
_LOWEST, _POWERS = tl.constexpr(scoring.LOWEST), tl.constexpr(scoring.NUM_POWERS)
_INFINITY, _LN2 = tl.constexpr(math.inf), tl.constexpr(math.log(2))


@triton.jit
def tick(record: tl.tensor) -> None:
    """Put ``eviction.tick`` in the record. The clocks do not move yet, since the lookup may be refused."""
    kind, length = tl.load(record + at.SCORING), double(record + at.SPAN)
    times, constants = pointer(record + at.TIMES, tl.float64), pointer(record + at.CONSTANTS, tl.float64)
    now = tl.load(times + tl.load(record + at.CLOCK), kind != 0, 0) + double(record + at.STEP)
    now = tl.maximum(now, double(record + at.READING))
    value, limit, rescale, set_back = now, _real(_INFINITY), _real(1.0), _real(0.0)
    if kind == at.TTL:
        limit, number = now, tl.full([], 0, tl.int64)
        while number < tl.load(record + at.NUM_TIMES):
            limit = tl.maximum(limit, tl.load(times + number))
            number += 1
        value = limit + length
    elif kind == at.ADAPTIVE:
        set_back = tl.floor(now / length) * length
        now -= set_back
        value = now + tl.load(constants + 1)
    elif kind == at.LFU:
        into_era = now - tl.floor(now / (length * _ERA)) * (length * _ERA)
        rescale = tl.where(into_era == 0, _real(_RESCALE), rescale)
        value = two_to_the(into_era / length, constants)
    _put(record + at.NOW, now)
    _put(record + at.VALUE, value)
    _put(record + at.LIMIT, limit)
    _put(record + at.RESCALE, rescale)
    _put(record + at.SET_BACK, set_back)


@kernel
def rebase(records: tl.tensor, num_records: tl.int64) -> None:
    """Bring all the scores down, in the rare lookup after which they would grow too large."""
    counts, share = own_tile(records + at.SHARES, num_records, 1)
    record = counts - at.SHARES
    rescale, set_back = double(record + at.RESCALE), double(record + at.SET_BACK)
    if ((rescale != 1) | (set_back != 0)) & (is_refused(record) == 0):
        start, end = span(tl.load(record + at.END), share, tl.load(counts + 1))
        while start < end:
            row = start + tl.arange(0, TILE)
            scores = pointer(record + at.SCORES, tl.float64) + row
            lowered = tl.load(scores, row < end, 0) * rescale - set_back
            tl.store(scores, tl.maximum(lowered, _real(_LOWEST)), row < end)
            start += TILE
        tl.store(pointer(record + at.BOUNDS, tl.int64) + at.VALID, 0)


@triton.jit
def is_refused(record: tl.tensor) -> tl.tensor:
    """Return whether the lookup had to fit and did not, and so must leave its table as it was."""
    return tl.load(record + at.MUST_FIT) * tl.load(record + at.TURNED_AWAY) != 0


@triton.jit
def two_to_the(x: tl.tensor, powers: tl.tensor) -> tl.tensor:
    """Return ``2 ** x`` for ``0 <= x < 1024``, to within 0.51 of the last place.

    That is as close as the CPU's ``pow``, so the two seldom differ. The GPU's own is coarser.
    """
    steps = tl.floor(x * _POWERS)
    rest, whole = (x - steps / _POWERS) * _real(_LN2), steps.to(tl.int64)
    series = rest * 0
    for order in tl.static_range(7, 1, -1):
        series = (series + 1) * rest / order
    high, low = tl.load(powers + whole % _POWERS * 2), tl.load(powers + whole % _POWERS * 2 + 1)
    scale = ((whole // _POWERS + 1023) << 52).to(tl.float64, bitcast=True)
    return (high + (high * (rest + rest * series) + low)) * scale


@triton.jit
def _real(value: tl.constexpr) -> tl.tensor:
    return tl.full([], value, tl.float64)


@triton.jit
def _put(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.int64, bitcast=True))
