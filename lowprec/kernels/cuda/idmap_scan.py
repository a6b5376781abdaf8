"""What the id map's kernels share: their sizes, and how programs split a pass over all rows.

A pass has a bounded grid, so one that a count on the device calls off costs only its launch.
"""

import triton
import triton.language as tl

from lowprec.kernels.reference import idmap

FREE, TAKEN, LEAVING = tl.constexpr(idmap.FREE), tl.constexpr(idmap.TAKEN), tl.constexpr(idmap.LEAVING)

LANES = tl.constexpr(128)  # one id for each thread of four warps
TILE = tl.constexpr(1024)
MOST_PROGRAMS = tl.constexpr(1024)


def per_id(count: int) -> int:
    """Return the grid of a kernel that gives each of ``count`` entries a lane."""
    return -(-count // LANES.value)


def per_span(count: int) -> int:
    """Return the grid of a pass over ``count`` entries."""
    return min(-(-count // TILE.value), MOST_PROGRAMS.value)


@triton.jit
def lanes() -> tl.tensor:
    """Return the entries of this program, in a ``per_id`` grid."""
    return tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)


@triton.jit
def span(count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return where this program's tiles start and end, in a ``per_span`` grid. Spans are in order."""
    total = tl.cast(count, tl.int64)
    sweep = tl.num_programs(0).to(tl.int64) * TILE
    length = (total + sweep - 1) // sweep * TILE
    start = tl.program_id(0).to(tl.int64) * length
    return start, tl.minimum(start + length, total)
