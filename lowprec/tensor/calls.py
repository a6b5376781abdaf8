"""Which call an op on an ``SRTensor`` is a part of. The op alone does not say.

``empty_like(weight)`` may be a user's new table, the weight's next home, or scratch inside a dropout.
"""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any


class _Call(threading.local):
    function: Any = None  # the torch function that Python called with an SRTensor, while it runs
    is_move = False


CALL = _Call()

SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor")


@contextlib.contextmanager
def moving() -> Iterator[None]:
    """Have the copies made here take the place of their originals."""
    was_move, CALL.is_move = CALL.is_move, True
    try:
        yield
    finally:
        CALL.is_move = was_move


def is_called_by(packages: tuple[str, ...]) -> bool:
    """Return whether one of torch's ``packages`` led here, with none of the user's code in between."""
    frame: Any = sys._getframe(1)
    while frame is not None:
        name = frame.f_globals.get("__name__", "")
        if name.startswith(packages):
            return True
        if not name.startswith(("torch.", "lowprec.")):
            return False
        frame = frame.f_back
    return False
