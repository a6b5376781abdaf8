"""A lock that lets lookups overlap each other, but not a change to the whole table."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class SharedLock:
    """``with lock`` shares it. ``with lock.exclusive()`` waits for those who do, and bars new ones."""

    def __init__(self) -> None:
        self._door = threading.Lock()
        self._condition = threading.Condition(threading.Lock())
        self._sharers = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedLock, ()

    def __enter__(self) -> None:
        with self._door, self._condition:
            self._sharers += 1

    def __exit__(self, *_: Any) -> None:
        with self._condition:
            self._sharers -= 1
            if self._door.locked():
                self._condition.notify()

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with self._door:
            with self._condition:
                self._condition.wait_for(lambda: not self._sharers)
            yield
