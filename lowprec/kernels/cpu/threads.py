"""The threads that kernels run on: those of torch's own OpenMP runtime.

A second pool would fight torch's spinning workers for the cores, and Numba's ``parallel=True``
aborts forked children and triples the time to compile.
"""

import ctypes
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from lowprec.integrations.autograd import native_library
from lowprec.kernels.forks import is_forked_child


def team_size() -> int:
    """Return torch's number of threads. libgomp would end those that a smaller team left over."""
    return 1 if is_forked_child() else torch.get_num_threads()


def run(function: Callable[[int], None], block: "array[int]", count: int) -> None:
    """Call a C ``function`` of the address of ``block`` on up to ``count`` threads, of which this is one."""
    start = block.buffer_info()[0]
    if runtime := _openmp():
        runtime.GOMP_parallel(function, start, count, 0)
        return
    helpers = []
    try:
        with suppress(RuntimeError):  # at exit no thread can help, and this one does it all
            for _ in range(count - 1):
                helpers.append(_helpers(count - 1).submit(function, start))
        function(start)
    finally:  # a late helper must not find the memory gone
        wait([helper for helper in helpers if not helper.cancel()])


@cache
def yield_address() -> int:
    """Return the address of a C function that lets another thread have the core, or 0."""
    with suppress(AttributeError, OSError, TypeError):
        return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0
    return 0


@cache
def number_address() -> int:
    """Return the address of a C function that gives a thread's lasting number in its team, or 0."""
    runtime = _openmp()
    return (runtime and ctypes.cast(runtime.omp_get_thread_num, ctypes.c_void_p).value) or 0


@cache
def _openmp() -> Any:
    # A preloaded runtime, such as Intel's, takes the place of the one that torch was linked with.
    for library in (lambda: None, native_library):
        with suppress(AttributeError, OSError, RuntimeError, TypeError):
            runtime = ctypes.CDLL(library())
            runtime.GOMP_parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
            runtime.GOMP_parallel.restype = None
            return runtime
    return None


@cache
def _helpers(count: int) -> ThreadPoolExecutor:
    """Return threads that last, for a torch with no GNU-compatible OpenMP."""
    return ThreadPoolExecutor(count, "lowprec")
