"""Whether this process is a fork, where OpenMP would wait for threads that were not copied.

This lives apart from the CPU back end, which may first be imported after the fork.
"""

import multiprocessing
import os

_IMPORTED_BY = os.getpid()


def is_forked_child() -> bool:
    """Return whether kernels must stay on the calling thread."""
    if os.getpid() != _IMPORTED_BY:
        return True
    started_by_fork = multiprocessing.get_start_method(allow_none=True) == "fork"
    return started_by_fork and multiprocessing.parent_process() is not None
