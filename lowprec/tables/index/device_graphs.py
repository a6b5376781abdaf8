"""ZCH lookups in a CUDA graph, whose replays the host never hears of.

The device keeps all that a step leaves behind. What the host notes in a lookup, such as its pinned rows,
lasts only until the optimizer's step. So a graph is right if it begins where a step ended.
"""

import weakref
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lowprec.kernels.devices import check_not_captured, is_captured
from lowprec.tables.index.device_map import IdMap
from lowprec.tables.index.interface import IndexRequest
from lowprec.tables.policies.eviction import has_clock

if TYPE_CHECKING:
    from lowprec.tables.index.device import DeviceIndex

_KEPT: "weakref.WeakKeyDictionary[IdMap, set[Any]]" = weakref.WeakKeyDictionary()
_WORDS: list[Tensor] = []  # a graph may outlive its table, so these are never freed


def check(index: "DeviceIndex", request: IndexRequest) -> None:
    """Raise unless each replay of a training lookup that is being captured would be right."""

    def refuse(lookup: str, replay: str) -> None:
        check_not_captured(index.device, f"a training lookup in a ZCH table {lookup}", replay)

    if request.must_fit:
        refuse("with on_miss='error'", "miss without raising")
    if has_clock(index.policies.eviction):
        refuse("whose TTL has a clock", "reuse one reading of it")


def watch(own: IdMap) -> Tensor:
    """Return a word that is set once the map is gone, so that a replay fails and reads no freed memory."""
    if own not in _KEPT:
        _KEPT[own] = set()
        _WORDS.append(own.is_gone)
        weakref.finalize(own, _set, own.is_gone).atexit = False
    return own.is_gone


def keep(own: IdMap, memory: Any) -> None:
    """Keep ``memory``, which a graph uses, for as long as a watched map lives."""
    _KEPT[own].add(memory)


def _set(word: Tensor) -> None:
    if not is_captured(word.device):  # the garbage collector may run at any time
        word.fill_(1)
