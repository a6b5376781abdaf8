"""The memory of an id index on the CPU: one array of 8-byte words, so that one address describes it.

::

    | header | clocks | buckets | each row's id | each row's score | occupied bits | pinned bits | heap |

The header has the sizes, the counters, and where each part starts. ``cpu.idmap`` explains the buckets, and
``cpu.victims`` the heap.
"""

from itertools import accumulate

ROOM, NUM_BUCKETS, ROW_MASK, NUM_CLOCKS, SIZE, FIRST_FREE = range(6)
EXTENT, SKETCH_IN_USE, LOOKUPS, HITS, INSERTS, MISSES, EVICTIONS = range(6, 13)
HEAP_STATE, HEAP_COUNT, CEILING, CEILING_ROW = range(13, 17)
CLOCKS, BUCKETS, IDS, SCORES, OCCUPIED, PINNED, HEAP_KEYS, HEAP_ROWS, END = range(17, 26)

BUCKET_WORDS = 8  # a cache line
_HEADER_WORDS = 32
_IDS_PER_BUCKET = 11  # of 15: at more, full buckets make searches long
_ROWS_PER_CANDIDATE = 16


def header(room: int, num_clocks: int) -> list[int]:
    """Return the header of an empty index of ``room`` rows. One with no clock has no scores either.

    Its entry ``END`` is the length of the whole.
    """
    buckets, bits, has_scores = room // _IDS_PER_BUCKET + 1, -(-room // 64), num_clocks > 0
    candidates = (room // _ROWS_PER_CANDIDATE + 1) * has_scores  # the heap has room for twice as many
    lengths = [num_clocks + -num_clocks % BUCKET_WORDS, BUCKET_WORDS * buckets, room, room * has_scores]
    lengths += [bits, bits * has_scores, 2 * candidates, candidates]
    sizes = [room, buckets, 2 ** room.bit_length() - 1, num_clocks]
    return [*sizes, *[0] * (CLOCKS - len(sizes)), *accumulate(lengths, initial=_HEADER_WORDS)]
