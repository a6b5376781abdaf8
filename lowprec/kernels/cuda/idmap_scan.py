"""What the id index's kernels share: their sizes, and how programs split a pass over a whole table.

Such a pass is rare, and only the device knows when it is due. So all of its phases are one launch,
of a bounded number of programs that exit at once if it is not. Otherwise they claim tasks in order,
each a share of a phase, and a task begins when all of the earlier phases' are done. Those have been
claimed by programs that are running, so no program waits for one that has yet to be scheduled.
"""

import triton
import triton.language as tl

from lowprec.kernels.cuda.records import own_tile
from lowprec.kernels.reference import idmap

FREE, TAKEN = tl.constexpr(idmap.FREE), tl.constexpr(idmap.TAKEN)

LANES = tl.constexpr(128)  # one id for each thread of four warps
TILE = tl.constexpr(1024)
BINS = tl.constexpr(256)
MOST_SHARES = tl.constexpr(256)

_TILES_PER_SHARE = 4


def num_shares(count: int) -> int:
    """Return among how many programs to split a pass over ``count`` entries."""
    return min(count // (_TILES_PER_SHARE * TILE.value) + 1, MOST_SHARES.value)


@triton.jit
def own_items(
    records: tl.tensor, num_records: tl.tensor, KIND: tl.constexpr, ITEMS: tl.constexpr = LANES
) -> tuple[tl.tensor, ...]:
    """Return this program's record, its items of one kind, which exist, and where the record's start."""
    counts, first = own_tile(records + KIND, num_records, ITEMS)
    items = first + tl.arange(0, ITEMS)
    return counts - KIND, items, items < tl.load(counts + 1), tl.load(counts)


@triton.jit
def claim(claims: tl.tensor, shares: tl.tensor, phases: tl.tensor) -> tl.tensor:
    """Return the number of the next task once it may begin, or one past the last if none is left."""
    task = tl.atomic_add(claims, 1)
    due = tl.where(task < shares * phases, task // shares * shares, 0)
    done = tl.atomic_add(claims + 1, 0)
    while done < due:
        done = tl.atomic_add(claims + 1, 0)
    tl.debug_barrier()
    return task


@triton.jit
def finish(claims: tl.tensor) -> None:
    """Count a task as done, once all of this program's threads have written."""
    tl.debug_barrier()
    tl.atomic_add(claims + 1, 1)


@triton.jit
def span(count: tl.tensor, share: tl.tensor, shares: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where a share of ``count`` entries starts and ends. Shares are in order."""
    length = (count + shares * TILE - 1) // (shares * TILE) * TILE
    return share * length, tl.minimum((share + 1) * length, count)


@triton.jit
def add_up(total: tl.tensor, marks: tl.tensor) -> None:
    """Add to ``total`` the sum of a program's ``marks``."""
    count = tl.sum(marks.to(tl.int64))
    tl.atomic_add(total, count, count != 0, sem="relaxed")


@triton.jit
def mix(values: tl.tensor) -> tl.tensor:
    """SplitMix64's output function."""
    x = values.to(tl.uint64, bitcast=True) + 0x9E3779B97F4A7C15
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return (x ^ (x >> 31)).to(tl.int64, bitcast=True)
