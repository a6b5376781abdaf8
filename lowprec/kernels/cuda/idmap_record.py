"""The record of one table in a training lookup, which all of the id index's kernels read.

Its items are the lookup's ids. Four more kinds of item each have a start and a count too.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from lowprec.kernels.cuda.records import fields
from lowprec.kernels.scoring import Scoring


class Part(NamedTuple):
    """One table's part in a training lookup. What its policies do not need is None or zero."""

    offset: int  # of its ids in the batch
    heads: Tensor  # these four are a `reference.idmap.Index`
    links: Tensor
    ids: Tensor
    flags: Tensor
    num_buckets: int
    size: Tensor  # how many rows are taken
    end: int  # rows from here on are withheld
    totals: Tensor  # lookups, hits, inserts, misses, evictions, and ids that found no room
    must_fit: bool

    kept: Tensor | None  # uint8: which rows may not be evicted, during this lookup only
    shortlist: Tensor  # see `ranking`
    serial: int
    bounds: Tensor
    spill: Tensor | None  # int32, under TTL: room for the expired rows that are not listed

    scores: Tensor | None
    scoring: int  # a `Scoring`
    constants: Tensor | None  # the ladder, or `scoring.powers()`
    times: Tensor | None
    num_times: int
    clock: int  # these four are an `Advance`
    step: float
    reading: float
    span: float

    sketch: Tensor | None  # in whole 4-byte words
    sketch_size: int
    in_use: Tensor | None
    needed: int  # the sightings that admit an id
    decline: float  # or the chance that one sighting does not
    keys: tuple[int, ...]  # four for the sketch's hashes, or one from which each lookup's is derived


# Where each kind of item starts. Its count follows, and for the last two the address of their rows.
LISTED, _, SHARES, _, LEAVING, _, LEAVING_ROWS, PINNED, _, PINNED_ROWS = fields(10)
OFFSET, HEADS, LINKS, IDS, FLAGS, NUM_BUCKETS, SIZE, END, TOTALS, MUST_FIT = fields(10, 12)
KEPT, SHORTLIST, SERIAL, BOUNDS, SPILL = fields(5, 22)
SCORES, SCORING, CONSTANTS, TIMES, NUM_TIMES, CLOCK, STEP, READING, SPAN = fields(9, 27)
SKETCH, SKETCH_SIZE, IN_USE, NEEDED, DECLINE, KEYS, _, _, _ = fields(9, 36)
NUMBER, SCRATCH = fields(2, 45)  # the record's place, and its zeroed `ranking.SCRATCH_WORDS`
# The kernels' own counts, which start at zero. `CLAIMS` and `FADE_CLAIMS` are two words each.
WANTED, AVAILABLE, UNKNOWN, IS_CROWDED, TURNED_AWAY, LEFT_FROM_END, SPILLED = fields(7, 47)
CLAIMS, _, FADE_CLAIMS, _ = fields(4, 54)
NOW, VALUE, LIMIT, RESCALE, SET_BACK = fields(5, 58)  # the lookup's `Tick`, which `ticks.tick` works out

LOOKUPS, HITS, INSERTS, MISSES, EVICTIONS, NO_ROOM = fields(6, 0)  # of `totals`
LAST_KEY, LAST_TIED, LAST_FREE, VALID = fields(4, 0)  # of `bounds`
LRU, LFU, ADAPTIVE, TTL = (tl.constexpr(int(kind)) for kind in Scoring)
