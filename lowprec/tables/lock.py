"""Keeping threads and processes from seeing a table in the middle of a change.

Whoever changes a table holds its lock, and counts the change in its version. The lock is reentrant,
so a signal handler may save the table. The main thread takes it only by ``with``, so Ctrl-C cannot leave
it held. A lookup that changes nothing takes no lock: it reads, and reads again if the version has moved.
That also serves guests, the other processes that share the table's memory.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import attrgetter, getitem, methodcaller
from types import CodeType, FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor

from lowprec.compat.optimizers import STEP_CODE
from lowprec.tables.signals import uninterrupted

_T = TypeVar("_T")

_VERSION, _BUSY_UNTIL, _WANTED_UNTIL, _WRITER = range(4)
_FOREVER = 2**63 - 1
_PATIENCE = 5 * 10**9  # nanoseconds that one process waits for another that may have given up
_PAUSE = 2e-4
_LOCKS_PER_FRAME = 8

_words, _stepper, _is_guest = attrgetter("words"), attrgetter("stepper"), attrgetter("is_guest")


class Guard:
    """One table's lock and version. ``shared`` holds the version, if other processes can see the table."""

    def __init__(self, shared: Tensor | None = None) -> None:
        self.lock = threading.RLock()
        self.shared, self.is_guest = shared, shared is not None
        self.words: Any = [0] * 4 if shared is None else shared.numpy()
        self.stepper: int | None = None  # the thread that was last seen to begin an optimizer's step
        self.packed_steps = 0  # how many steps have begun that no lookup may overlap

    @property
    def version(self) -> int:
        """It rises at each change to the rows that ids have."""
        return int(self.words[_VERSION])

    @torch.inference_mode(False)
    def share(self) -> Tensor:
        """Put the version in shared memory, and return it. The caller holds the lock."""
        if self.shared is None:
            shared = torch.tensor(self.words, dtype=torch.int64, device="cpu").share_memory_()
            self.words, self.shared = shared.numpy(), shared
        return self.shared

    def unshare(self) -> None:
        """Leave the guests behind, with memory that will not change again."""
        self.words, self.shared = [int(self.words[_VERSION]), 0, 0, 0], None

    def count_change(self, busy_until: int = 0) -> None:
        """Make the lookups that are under way read again. The caller holds the lock."""
        words = self.words
        while words[_WANTED_UNTIL] and words[_WANTED_UNTIL] > time.monotonic_ns():
            time.sleep(_PAUSE)  # a guest has had to read twice already
        words[_BUSY_UNTIL] = busy_until
        words[_VERSION] += 1

    def count_again(self) -> None:
        """Count one more change, within a change that is counted already."""
        self.words[_VERSION] += 1

    def begin_step(self, is_packed: bool) -> None:
        """Keep training lookups, and guests, out until ``end_step``. The caller holds the lock.

        Packed rows keep every lookup out, since one that is half written has codes under the wrong scale.
        """
        self.stepper = threading.get_ident()
        self.packed_steps += is_packed
        if self.shared is not None and not self.is_guest:
            self.count_change(time.monotonic_ns() + _PATIENCE)  # if the step raises, nobody ends it

    def end_step(self) -> None:
        self.stepper = None
        if self.shared is not None and not self.is_guest:
            self.words[_BUSY_UNTIL] = 0

    def changing(self, work: Callable[[], _T]) -> _T:
        """Do ``work``, which rewrites rows that have ids, so that nobody sees a part of it."""

        def marked() -> _T:
            self.words[_WRITER] = os.getpid()
            self.count_change(_FOREVER)
            try:
                return work()
            finally:
                self.words[_BUSY_UNTIL] = 0

        return exclusively([self], lambda: uninterrupted(marked))


def holding(guards: Sequence[Guard], work: Callable[[], _T]) -> _T:
    """Return ``work()``, done with the lock of each guard. Groups may overlap, so locks have one order."""
    locks = sorted(map(attrgetter("lock"), guards), key=id)
    if locks[1:] and threading.current_thread() is not threading.main_thread():
        return _with_all_or_none(locks, work)
    return _with_locks(locks, work)


def exclusively(guards: Sequence[Guard], work: Callable[[], _T]) -> _T:
    """As ``holding``, once no other thread is in a step, which could undo a row's fresh start."""
    return _between_steps(guards, is_stepping_elsewhere, work)


def reading(guards: Sequence[Guard], work: Callable[[], _T], locked: bool = False) -> _T:
    """Return ``work()`` as of a moment when no table was changing. Unless ``locked``, it may run twice."""
    if not locked and (outcome := _attempt(guards, work)):
        return outcome[0]
    return _between_steps(guards, _is_in_packed_step, partial(when_settled, guards, work))


def when_settled(guards: Sequence[Guard], work: Callable[[], _T]) -> _T:
    """As ``reading``, for a caller that holds the locks. Those do not stop another process."""
    guests = list(filter(_is_guest, guards))
    return _as_guest(guests, work) if guests else work()


def without_readers(guard: Guard, work: Callable[[], _T]) -> _T:
    """Do ``work``, which may free memory that a lookup with no lock is reading. The caller holds the lock."""
    if guard.shared is not None:  # its memory has moved for the last time
        return work()
    before = guard.words[_BUSY_UNTIL]
    try:
        guard.count_change(_FOREVER)
        others = sys._current_frames().keys() - {threading.get_ident()}
        for thread, frame in [(thread, _frame_of(thread, _attempt.__code__)) for thread in others]:
            while frame is not None and _frame_of(thread, _attempt.__code__) is frame:
                time.sleep(_PAUSE)
        return work()
    finally:
        guard.words[_BUSY_UNTIL] = before


def is_stepping_elsewhere(guard: Guard) -> bool:
    """Return whether another thread is in an optimizer's step on the table."""
    thread = guard.stepper
    return thread is not None and thread != threading.get_ident() and is_running(thread, STEP_CODE)


def is_running(thread: int, code: CodeType) -> bool:
    """Return whether ``code`` is on a thread's stack. Unlike a flag, an exception cannot leave this stale."""
    return _frame_of(thread, code) is not None


def _between_steps(guards: Sequence[Guard], is_busy: Callable[[Guard], bool], work: Callable[[], _T]) -> _T:
    outcome: list[_T] = []

    def attempt() -> None:
        if not (any(map(_stepper, guards)) and any(map(is_busy, guards))):
            outcome.append(work())

    while holding(guards, attempt) or not outcome:
        time.sleep(_PAUSE)
    return outcome.pop()


def _is_in_packed_step(guard: Guard) -> bool:
    return guard.packed_steps > 0 and is_stepping_elsewhere(guard)


def _frame_of(thread: int, code: CodeType) -> FrameType | None:
    frame = sys._current_frames().get(thread)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame


def _with_all_or_none(locks: list[Any], work: Callable[[], _T]) -> _T:
    """Never wait with a lock held: a signal handler, which keeps no order, may need that one.

    This is for other threads than the main one, so no interrupt can come between these lines.
    """
    while True:
        taken = list(takewhile(methodcaller("acquire", False), locks))
        try:
            if len(taken) == len(locks):
                return work()
        finally:
            for lock in taken:
                lock.release()
        with locks[len(taken)]:
            pass


def _with_locks(locks: list[Any], work: Callable[[], _T]) -> _T:
    if not locks:
        return work()
    a, b, c, d, e, f, g, h = (locks + locks[-1:] * _LOCKS_PER_FRAME)[:_LOCKS_PER_FRAME]
    with a, b, c, d, e, f, g, h:  # several to a frame, or a thousand tables would pass the recursion limit
        return _with_locks(locks[_LOCKS_PER_FRAME:], work)


def _attempt(guards: Sequence[Guard], work: Callable[[], _T]) -> list[_T]:
    """Return a list of ``work()``, or an empty one if a table changed meanwhile."""
    before = _changes(guards)
    if max(_column(guards, _BUSY_UNTIL)) > time.monotonic_ns():
        return []
    if any(map(_stepper, guards)) and any(map(_is_in_packed_step, guards)):
        return []
    try:
        outcome = [work()]
    except Exception:
        if _changes(guards) == before:
            raise
        return []
    return outcome if _changes(guards) == before else []


def _changes(guards: Sequence[Guard]) -> list[int]:
    return [*_column(guards, _VERSION), *map(attrgetter("packed_steps"), guards)]


def _as_guest(guests: Sequence[Guard], work: Callable[[], _T]) -> _T:
    try:
        while not (outcome := _attempt(guests, work)):
            for guest in guests:
                guest.words[_WANTED_UNTIL] = time.monotonic_ns() + _PATIENCE
                if guest.words[_BUSY_UNTIL] == _FOREVER and not _is_alive(int(guest.words[_WRITER])):
                    raise RuntimeError(
                        "the process that owns this ZCH table ended in the middle of a change to it"
                    )
            time.sleep(_PAUSE)
        return outcome[0]
    finally:
        for guest in guests:
            guest.words[_WANTED_UNTIL] = 0


def _column(guards: Sequence[Guard], place: int) -> list[int]:
    return list(map(getitem, map(_words, guards), [place] * len(guards)))


def _is_alive(process: int) -> bool:
    try:
        if os.name == "posix":
            os.kill(process, 0)  # this sends nothing
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    return True
