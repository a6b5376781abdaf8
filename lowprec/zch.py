"""For zero-collision-hash tables: which ids get a row, which lose theirs, and deltas for serving.

A policy is a frozen dataclass, whose fields are its arguments.
"""

from lowprec.io.delta_log import DeltaLog
from lowprec.tables.policies.admission import MinCount, Probability
from lowprec.tables.policies.eviction import LFU, LRU, TTL, Adaptive

__all__ = ["LFU", "LRU", "TTL", "Adaptive", "DeltaLog", "MinCount", "Probability"]
