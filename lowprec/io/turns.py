"""Letting one thread at a time make a delta, and one at a time apply a delta or save."""

import os
import threading
from collections.abc import Callable
from typing import TypeVar

from lowprec.tables.concurrency.signals import uninterrupted

_T = TypeVar("_T")

_LOCKS: dict[tuple[int, str], "threading.RLock"] = {}  # by process too: a fork may find one held


def lock_for(job: str) -> "threading.RLock":
    """Return this process's lock for ``job``."""
    return _LOCKS.setdefault((os.getpid(), job), threading.RLock())


def take_turn(job: str, work: Callable[[], _T]) -> _T:
    """Return ``work()``, which no other thread's ``job`` and no signal handler sees a part of."""
    with lock_for(job):
        return uninterrupted(work)
