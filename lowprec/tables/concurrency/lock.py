"""Keeping threads from seeing a table in the middle of a change.

Tables that are looked up together share one ``Guard``, which is a reader-writer lock. It is reentrant, so a
signal handler may read or save a table. Locks are only ever taken by ``with``, so Ctrl-C cannot leave one
held, and no thread holds two guards at once.
"""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from lowprec.tables.gradients.pins import Lookup

_T = TypeVar("_T")

PAUSE = 1e-4  # seconds between two looks at something that gives no signal

_SERIALS = itertools.count()
_BUSY: Any = object()


@dataclass(slots=True)
class RunningStep:
    """An optimizer's step, which keeps every other thread's lookups out.

    It must not hold a table: gradients hold the guard, and Python cannot collect a cycle through ``.grad``.
    """

    thread: int
    is_running: Callable[[], bool]


class Guard:
    """The lock of some tables, and their lookups that still await a gradient or a step."""

    def __init__(self) -> None:
        self._serial = next(_SERIALS)
        self._successor: Guard | None = None  # once its tables have joined others
        self.lookups: set[weakref.ref[Lookup]] = set()
        self.unclaimed: list[Lookup] = []  # those of them that no graph holds
        self.stepped_at = 0  # when a step last ended
        self._last_steps: dict[frozenset[object], int] = {}  # and when on each set of tables
        self.rewritten_at = 0  # when rows last changed hands outside a lookup, pinned or not
        self.has_workers = False  # whether another process may see one of the tables
        self.forget_threads()

    def forget_threads(self) -> None:
        """Start with no lock held, as a forked child must."""
        self.mutex = threading.RLock()
        self._visits: dict[
            threading.Lock, int
        ] = {}  # a lock that each lookup holds while it runs, and its thread
        self._writers: set[object] = set()
        self._step: RunningStep | None = None

    @staticmethod
    def joined(guards: Iterable["Guard"]) -> "Guard":
        """Return one guard that serves the tables of all of ``guards`` from now on."""
        oldest, *others = sorted({guard.current for guard in guards}, key=lambda guard: guard._serial)
        for other in others:
            other.exclusively(lambda other=other: other._hand_over(oldest))  # type: ignore[misc]
        return oldest

    @property
    def current(self) -> "Guard":
        """The guard that has taken this one's place, or else this one."""
        return self if self._successor is None else self._successor.current

    def reading(self, work: Callable[[], _T]) -> _T:
        """Return ``work()``, a lookup that changes nothing. Other such lookups may run beside it."""
        outcome = self._visit(lambda: _BUSY if self._is_closed() else work())
        return self.unchanging(lambda: self._visit(work)) if outcome is _BUSY else outcome

    def training(self, work: Callable[[], _T]) -> _T:
        """Return ``work()``, a lookup that may change the tables."""
        self.check_not_in_lookup()
        return self.exclusively(lambda: self._visit(work))

    def unchanging(self, work: Callable[[], _T]) -> _T:
        """Return ``work()``, done while nothing changes. Lookups that only read go on meanwhile."""
        while True:
            with self.mutex:
                if self._successor is not None:
                    break
                if not self.is_stepping_elsewhere():
                    return work()
            time.sleep(PAUSE)
        return self._successor.exclusively(work)

    def exclusively(self, work: Callable[[], _T]) -> _T:
        """Return ``work()``, done while no other thread uses the tables."""
        turn = object()
        try:
            self._writers.add(turn)
            # The mutex is not held yet, since a signal handler in one of these lookups may need it.
            for visit, thread in list(self._visits.items()):
                if thread != threading.get_ident():
                    with visit:
                        pass
            return self.unchanging(work)
        finally:
            self._writers.discard(turn)

    def begin(self, step: RunningStep) -> None:
        """Keep other threads out for as long as ``step`` runs."""
        self.exclusively(lambda: setattr(self.current, "_step", step))

    def note_step(self, tables: frozenset[object], time: int) -> None:
        """Note that a step on ``tables`` has ended."""
        self.stepped_at = self._last_steps[tables] = time

    def last_step_of(self, table: object) -> int:
        """Return when a step on ``table`` last ended."""
        return max((time for tables, time in list(self._last_steps.items()) if table in tables), default=0)

    def is_stepping_elsewhere(self) -> bool:
        """Return whether another thread is in an optimizer's step on the tables."""
        step = self._step
        return step is not None and step.thread != threading.get_ident() and step.is_running()

    def is_stepping_here(self) -> bool:
        """Return whether this thread is in one."""
        step = self._step
        return step is not None and step.thread == threading.get_ident() and step.is_running()

    def check_not_in_lookup(self) -> None:
        """Raise if a signal handler is about to change a table whose lookup it has interrupted."""
        for visit, thread in list(self._visits.items()):
            if thread == threading.get_ident() and visit.locked():
                raise RuntimeError(
                    "a signal handler may read or save a ZCH table, but cannot change it in mid-lookup"
                )

    def _is_closed(self) -> bool:
        return bool(self._writers) or self._successor is not None or self.is_stepping_elsewhere()

    def _visit(self, work: Callable[[], _T]) -> _T:
        visit = threading.Lock()
        with visit:
            try:
                self._visits[visit] = threading.get_ident()
                return work()
            finally:
                self._visits.pop(visit, None)

    def _hand_over(self, other: "Guard") -> None:
        own, other = sorted((self.current, other.current), key=lambda guard: -guard._serial)
        if own is not other:
            other.lookups |= own.lookups
            other.unclaimed += own.unclaimed
            other.stepped_at = max(other.stepped_at, own.stepped_at)
            other._last_steps |= own._last_steps
            other.rewritten_at = max(other.rewritten_at, own.rewritten_at)
            other.has_workers |= own.has_workers
            own._successor = other
