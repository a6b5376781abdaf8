"""What happens to a table when its process forks, or hands it to another.

A process that shares a table's rows must share its index too, or it would look an id up in a row that
has since gone to another. The process that shared them goes on as the owner, and the rest are guests.
"""

import os
import threading
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from operator import attrgetter
from typing import Any

from torch import Tensor

from lowprec.compat.hooks import once
from lowprec.tables.forks import ChildsWords, Handovers
from lowprec.tables.lock import exclusively, is_stepping_elsewhere, without_readers

_TABLES: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_FORKING = threading.local()


def register(table: Any) -> None:
    """Look after ``table`` in every fork."""
    once(_install)
    _TABLES[id(table)] = table


def share(table: Any) -> Tensor | None:
    """Move a table to shared memory between two of its changes, and return the tensor of its version."""

    def move() -> None:
        table.store.weight.share_memory_()
        table.index.share_memory_()

    def hand_over() -> Tensor:
        table.finish_change()
        prepare(table)
        without_readers(table.guard, move)
        return table.guard.share()

    return None if table.store.values.is_meta else exclusively([table.guard], hand_over)


def prepare(table: Any) -> None:
    """Fill a table that is about to be shared, since a shared index cannot grow, or raise if it cannot be."""
    if not (values := table.store.values).is_cpu:  # the version is on the host, but the rows change later
        raise RuntimeError(
            f"a ZCH table on {values.device} cannot be shared with another process, which could read a row "
            "after it has gone to a new id; send a state_dict() or deltas, or a copy on the CPU"
        )
    if table.folder is not None and table.folder.holds(values):
        raise RuntimeError(
            "a ZCH table with storage= cannot move to shared memory, as it would to reach a spawned process; "
            "fork the workers, or have each load a saved copy"
        )
    table.fill_all("sharing it between processes", "fork the workers, or have each load a saved copy")


class Link:
    """Stands in a table's pickle. It comes out as None, or from multiprocessing as the shared version."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (None,)


def _received(shared: Tensor | None) -> Tensor | None:
    return shared


def _install() -> None:
    ForkingPickler.register(Link, lambda link: (_received, (share(link.table),)))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)


def _before_fork() -> None:
    """Wait for every change that is under way, and let no other begin."""
    tables = sorted(
        filter(None, map(weakref.ref.__call__, _TABLES.valuerefs())), key=lambda t: id(t.guard.lock)
    )
    _FORKING.locks = []
    while True:
        for lock in map(attrgetter("guard.lock"), tables):
            _FORKING.locks.append(lock)
            lock.acquire()
        if not any(is_stepping_elsewhere(table.guard) for table in tables):
            break
        _release()
        time.sleep(1e-3)
    for table in tables:
        if (values := table.store.values).is_cpu and values.is_shared():
            share(table)
        elif table.folder is not None and values.is_cpu and not table.guard.is_guest:
            table.finish_change()
            table.handovers = table.handovers or Handovers()
            table.handovers.before_fork(table.extent)
            table.guard.share()


def _release() -> None:
    locks = getattr(_FORKING, "locks", [])
    while locks:
        try:  # noqa: SIM105
            locks.pop().release()
        except RuntimeError:  # an interrupt came before it was taken
            pass


def _in_child() -> None:
    _release()
    for table in _TABLES.values():
        table.guard.lock, table.guard.stepper = threading.RLock(), None
        table.guard.is_guest = table.guard.shared is not None
        if table.handovers is not None:
            table.guard.words, table.handovers = ChildsWords(table, table.handovers), None
