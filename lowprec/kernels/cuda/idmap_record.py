"""The record of one table in a training lookup, which all of the id index's kernels read.

Its items are the lookup's ids. Four more kinds of item each have a start and a count too.
"""

from typing import NamedTuple

from torch import Tensor

from lowprec.kernels.cuda.records import fields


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
    totals: Tensor  # hits, inserts, misses, evictions, and ids that found no room
    must_fit: bool

    kept: Tensor | None  # uint8: which rows may not be evicted, during this lookup only
    shortlist: Tensor  # see `ranking`
    bound: Tensor
    is_stale: bool  # whether the shortlist is out of date

    scores: Tensor | None
    limit: float  # only a row that scores less may be evicted
    value: float  # see `Tick`
    adds: bool
    ladder: Tensor | None
    clock: float  # on which the ladder stands
    set_back: float

    sketch: Tensor | None  # in whole 4-byte words
    sketch_size: int
    in_use: Tensor | None
    needed: int  # the sightings that admit an id
    decline: float  # or the chance that one sighting does not
    keys: tuple[int, ...]  # four, for the hashes of either


# Where each kind of item starts. Its count follows, and for the last two the address of their rows.
LISTED, _, SHARES, _, LEAVING, _, LEAVING_ROWS, PINNED, _, PINNED_ROWS = fields(10)
OFFSET, HEADS, LINKS, IDS, FLAGS, NUM_BUCKETS, SIZE, END, TOTALS, MUST_FIT = fields(10, 12)
KEPT, SHORTLIST, BOUND, IS_STALE = fields(4, 22)
SCORES, LIMIT, VALUE, ADDS, LADDER, CLOCK, SET_BACK = fields(7, 26)
SKETCH, SKETCH_SIZE, IN_USE, NEEDED, DECLINE, KEYS, _, _, _ = fields(9, 33)
NUMBER, SCRATCH = fields(2, 42)  # the record's place, and its zeroed `ranking.SCRATCH_WORDS`
# The kernels' own counts, which start at zero. `CLAIMS` and `FADE_CLAIMS` are two words each.
WANTED, AVAILABLE, UNKNOWN, IS_CROWDED, TURNED_AWAY, LEFT_FROM_END, CLAIMS, _, FADE_CLAIMS, _ = fields(10, 44)
