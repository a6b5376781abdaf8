"""Keeping other processes from seeing a shared table in the middle of a change.

A lock would outlast an owner that is killed. So the owner counts its changes in shared memory, and a worker
reads again if the count has moved meanwhile.
"""

import os
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from lowprec.tables.concurrency.lock import PAUSE

_T = TypeVar("_T")

_VERSION, _BUSY_UNTIL, _WANTED_UNTIL, _WRITER, _LAST_STAMP, _NUM_WORDS = range(6)
_FOREVER = 2**63 - 1
_PATIENCE = 5 * 10**9  # nanoseconds that one process waits for another that may have given up


class SharedVersion:
    """One table's count of changes. A worker is given the owner's ``words``."""

    catch_up: Callable[[int], None] | None = None  # mends a worker's own index, given the owner's last stamp

    @torch.inference_mode(False)
    def __init__(self, words: Tensor | None = None) -> None:
        self.is_in_worker = words is not None
        self.words = torch.zeros(_NUM_WORDS, dtype=torch.int64, device="cpu") if words is None else words
        self._words = self.words.share_memory_().numpy()

    def begin_change(self, is_sure_to_end: bool = True) -> None:
        """Keep workers out until ``end_change``, or for some seconds if that call may never come."""
        words = self._words
        while words[_WANTED_UNTIL] > time.monotonic_ns():
            time.sleep(PAUSE)  # a worker has had to read twice already
        words[_WRITER] = os.getpid()
        words[_BUSY_UNTIL] = _FOREVER if is_sure_to_end else time.monotonic_ns() + _PATIENCE
        words[_VERSION] += 1

    def end_change(self, last_stamp: int) -> None:
        """Let workers in again."""
        self._words[_LAST_STAMP] = last_stamp
        self._words[_VERSION] += 1
        self._words[_BUSY_UNTIL] = 0


def read_in_worker(versions: Sequence[SharedVersion], work: Callable[[], _T]) -> _T:
    """Return ``work()`` as of a moment when no owner was changing its table. It may run more than once."""
    try:
        while not (outcome := _attempt(versions, work)):
            for words in (version._words for version in versions):
                words[_WANTED_UNTIL] = time.monotonic_ns() + _PATIENCE
                if words[_BUSY_UNTIL] == _FOREVER and not psutil.pid_exists(int(words[_WRITER])):
                    raise RuntimeError(
                        "the process that owns this ZCH table ended in the middle of a change to it"
                    )
            time.sleep(PAUSE)
        return outcome[0]
    finally:
        for version in versions:
            version._words[_WANTED_UNTIL] = 0


def _attempt(versions: Sequence[SharedVersion], work: Callable[[], _T]) -> list[_T]:
    """Return a list of ``work()``, or an empty one if a table changed meanwhile."""

    def counts() -> list[int]:
        return [version._words[_VERSION] for version in versions]

    before = counts()
    if any(version._words[_BUSY_UNTIL] > time.monotonic_ns() for version in versions):
        return []
    for version in versions:
        if version.catch_up is not None:
            version.catch_up(int(version._words[_LAST_STAMP]))
    try:
        outcome = [work()]
    except Exception:
        if counts() == before:
            raise
        return []
    return outcome if counts() == before else []
