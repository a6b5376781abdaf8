"""The memory of an id index on the CPU: one array of 8-byte words, so that one address describes it.

::

    | header | buckets | each row's id | each row's score | occupied bits | pinned bits |

The header has the sizes, the counters, and where each part starts. ``cpu.idmap`` explains the buckets.
"""

from itertools import accumulate

CAPACITY, NUM_BUCKETS, ROW_MASK, SIZE, FIRST_FREE, NEXT_FREE, SKETCH_IN_USE = range(7)
LOOKUPS, HITS, INSERTS, MISSES, EVICTIONS = range(7, 12)
BUCKETS, IDS, SCORES, OCCUPIED, PINNED, END = range(12, 18)

BUCKET_WORDS = 8  # a cache line
_HEADER_WORDS = 24
_IDS_PER_BUCKET = 11  # of 15: at more, full buckets make searches long


def header(capacity: int, has_scores: bool) -> list[int]:
    """Return the header of an empty index. Its entry ``END`` is the length of the whole."""
    buckets, bits = capacity // _IDS_PER_BUCKET + 1, -(-capacity // 64)
    lengths = BUCKET_WORDS * buckets, capacity, capacity * has_scores, bits, bits * has_scores
    sizes = [capacity, buckets, 2 ** capacity.bit_length() - 1]
    return [*sizes, *[0] * (BUCKETS - len(sizes)), *accumulate(lengths, initial=_HEADER_WORDS)]


def heap_share(capacity: int) -> int:
    """Return how many rows a scan aims to put in the heap of victims. It has room for twice as many."""
    return capacity // 16 + 1
