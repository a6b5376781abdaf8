"""The Numba back end. Each function hands what it has no kernel for to its ``reference`` twin."""

import platform
from collections.abc import Callable
from typing import Any

from numba.core.registry import cpu_target

from lowprec.kernels.cpu import init, lookup, step
from lowprec.kernels.cpu.grouping import sum_rows
from lowprec.kernels.cpu.pointwise import pointwise_, round_
from lowprec.kernels.cpu.step import dense_step_
from lowprec.kernels.tasks import Task, finish

__all__ = [
    "TASKS",
    "bag_entries",
    "dense_step_",
    "gather",
    "init_rows_",
    "is_usable",
    "pointwise_",
    "pool",
    "round_",
    "sparse_step_",
    "sum_rows",
]

TASKS: dict[str, Callable[..., Task[Any]]] = {}  # by name, the ops that several tables can do together


def _at_once(task: Callable[..., Task[Any]]) -> Callable[..., Any]:
    TASKS[task.__name__] = task
    return lambda *args, **kwargs: finish(task(*args, **kwargs))


bag_entries = _at_once(lookup.bag_entries)
gather = _at_once(lookup.gather)
init_rows_ = _at_once(init.init_rows_)
pool = _at_once(lookup.pool)
sparse_step_ = _at_once(step.sparse_step_)


def is_usable() -> bool:
    """Return False on x86 without F16C, where LLVM would call fp16 routines that Numba lacks."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return platform.machine().lower() not in ("x86_64", "amd64") or "+f16c" in features
