"""Making a change that takes several statements look like one to signal handlers and Ctrl-C."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

_T = TypeVar("_T")

_SIGNALS = sorted(signal.valid_signals())


def uninterrupted(work: Callable[[], _T]) -> _T:
    """Return ``work()``. The Python handlers of signals that arrive meanwhile run afterwards.

    Blocking the signals would not do: another thread would take them, and Python would still run
    their handlers here.
    """
    if threading.current_thread() is not threading.main_thread():
        return work()
    handlers: dict[int, Any] = {n: own for n in _SIGNALS if callable(own := signal.getsignal(n))}
    arrived: list[tuple[int, FrameType | None]] = []
    is_holding = True

    def hold(number: int, frame: FrameType | None) -> None:
        if is_holding:
            arrived.append((number, frame))
        else:  # an interrupt has kept the real handler from being put back
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        return work()
    finally:
        is_holding = False
        try:
            for number, handler in handlers.items():
                signal.signal(number, handler)
        finally:
            _deliver(arrived, handlers)


def _deliver(arrived: list[tuple[int, FrameType | None]], handlers: dict[int, Any]) -> None:
    """Run every handler, even if an earlier one raises."""
    if arrived:
        number, frame = arrived.pop(0)
        try:
            handlers[number](number, frame)
        finally:
            _deliver(arrived, handlers)
