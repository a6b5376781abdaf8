"""What happens to a table when its process forks, or hands it to another.

A process that shares a table's rows must share its index too, or it would look an id up in a row that has
since gone to another. The process that shared them goes on as the owner, and the rest are workers.

A forked child sees the rows of a table in files as they change, but has the index as it was at the fork. So
it drops the ids whose rows have been stamped since.
"""

import os
import threading
import time
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import TYPE_CHECKING, Any

from torch import Tensor

from lowprec.integrations.patching import once
from lowprec.tables.concurrency.lock import PAUSE
from lowprec.tables.concurrency.workers import SharedVersion
from lowprec.tables.stamps import now

if TYPE_CHECKING:
    from lowprec.tables.zch_table import MappedTable

_TABLES: "weakref.WeakValueDictionary[int, MappedTable]" = weakref.WeakValueDictionary()
_FORKING = threading.local()


def register(table: "MappedTable") -> None:
    """Look after ``table`` in every fork."""
    once(_install)
    _TABLES[id(table)] = table


def share(table: "MappedTable") -> Tensor | None:
    """Move a table to shared memory between two of its changes, and return the tensor of its version."""

    def hand_over() -> Tensor:
        prepare(table)
        table.store.weight.share_memory_()
        table.index.share_memory_()
        return _version_of(table).words

    return None if table.store.values.is_meta else table.guard.exclusively(hand_over)


def prepare(table: "MappedTable") -> None:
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


class ProcessLink:
    """Stands in a table's pickle. It comes out as None, or from multiprocessing as the shared version."""

    def __init__(self, table: "MappedTable") -> None:
        self.table = table

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (None,)


def _received(shared: Tensor | None) -> Tensor | None:
    return shared


def _version_of(table: "MappedTable") -> SharedVersion:
    if table.shared is None:
        table.shared, table.guard.has_workers = SharedVersion(), True
        table.revise()
    return table.shared


def _install() -> None:
    ForkingPickler.register(ProcessLink, lambda link: (_received, (share(link.table),)))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_in_child)


def _before_fork() -> None:
    """Wait for every change that is under way, and let no other begin."""
    tables, _FORKING.locks = [table for reference in _TABLES.valuerefs() if (table := reference())], []
    for table in tables:
        if table.shared is None and (values := table.store.values).is_cpu and values.is_shared():
            share(table)
        elif table.folder is not None and table.store.values.is_cpu:
            table.guard.exclusively(lambda table=table: (table.stamps, _version_of(table)))  # type: ignore[misc]
    while True:
        guards = sorted({table.guard for table in tables}, key=id)
        for guard in guards:
            _FORKING.locks.append(guard.mutex)
            guard.mutex.acquire()
        if not any(guard.current is not guard or guard.is_stepping_elsewhere() for guard in guards):
            return
        _release()
        time.sleep(PAUSE)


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
        table.guard.forget_threads()
        if table.shared is not None and not table.shared.is_in_worker:
            table.shared.is_in_worker = True
            table.revise()
            if table.folder is not None:
                table.shared.catch_up = _LostIds(table)


class _LostIds:
    """Drops from a forked child's index the ids whose rows its parent has since given to others."""

    def __init__(self, table: "MappedTable") -> None:
        self._table, self._seen = table.reference, now() - 1

    def __call__(self, latest: int) -> None:
        if latest > self._seen and (table := self._table()) is not None:
            table.guard.exclusively(lambda: self._drop(table, latest))

    def _drop(self, table: "MappedTable", latest: int) -> None:
        index = table.index
        is_lost = table.stamps.are_after(slice(index.extent), self._seen, latest) & index.occupied()
        rows = is_lost.nonzero().view(-1)
        index.exchange(rows, rows[:0], rows[:0], None)
        self._seen = latest
