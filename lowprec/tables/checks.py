"""Refusing the options, and the uses, that a ZCH table cannot serve."""

from numbers import Integral

import torch

from lowprec._checks import int_at_least
from lowprec.integrations.tensors import tracing_state
from lowprec.tables.policies.admission import Admission
from lowprec.tables.policies.eviction import Eviction

REPLICATED = (
    "a ZCH table cannot train under FSDP or DataParallel, nor a shard of one under DistributedDataParallel: "
    "each rank would give one row to different ids. Shard it with lowprec.torchrec.shard, so that each id "
    "has one owner rank, or replicate the whole table with DistributedDataParallel."
)
SHARED = (
    "a ZCH table that share_memory() has put in shared memory cannot train: each process would give the "
    "same row to a different id. Train a copy.deepcopy of it, or put it in eval mode to fix its ids. "
    "Workers that only read a table do not need share_memory()."
)
NOT_EXPORTABLE = (
    "a live ZCH table cannot be exported, scripted or traced, since its ids are not in torch's tensors; "
    "use lowprec.freeze(model), which gives the same outputs in plain torch"
)


def check_not_exported() -> None:
    """Raise if a lookup is being recorded. ``torch.compile`` may run it between graphs."""
    if torch.compiler.is_exporting() if torch.compiler.is_compiling() else tracing_state():
        raise RuntimeError(NOT_EXPORTABLE)


def check_policies(eviction: object, admission: object) -> None:
    """Raise unless each is a policy of its kind, or None."""
    if not isinstance(eviction, Eviction | None):
        raise TypeError(
            f"eviction must be None or lowprec.zch.Adaptive(), LRU(), LFU() or TTL(...), got {eviction!r}"
        )
    if not isinstance(admission, Admission | None):
        raise TypeError(
            f"admission must be None or lowprec.zch.MinCount(n) or Probability(p), got {admission!r}"
        )


def checked_padding_idx(value: int | None) -> int | None:
    """Return the id that stands for padding, if there is one, as an int."""
    return None if value is None else int_at_least("padding_idx", value, -(2**63), 2**63 - 1)


def check_on_miss(on_miss: str, admission: Admission | None) -> None:
    """Raise unless ``on_miss`` names a choice that can go with ``admission``."""
    if on_miss not in ("zeros", "fallback", "error"):
        raise ValueError(f"on_miss must be 'zeros', 'fallback' or 'error', got {on_miss!r}")
    if admission is not None and on_miss == "error":
        raise ValueError("admission makes new ids miss, so it cannot go with on_miss='error'; choose 'zeros'")


def names_padding(index: object, padding_idx: int | None) -> bool:
    """Return whether ``matrix[index]`` is how models reach the pad's row, to zero it.

    In a ZCH table the pad has no row, and the one of that number is another id's.
    """
    first, *rest = index if type(index) is tuple and index else (index,)
    is_whole_row = all(part is Ellipsis or (type(part) is slice and part == slice(None)) for part in rest)
    return is_whole_number(first) and first == padding_idx and is_whole_row


def is_whole_number(value: object) -> bool:
    """Return whether ``value`` is an integer, Python's or NumPy's, and no bool."""
    return isinstance(value, Integral) and not isinstance(value, bool)
