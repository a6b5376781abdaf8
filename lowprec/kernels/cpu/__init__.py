"""The Numba back end. Each function hands what it has no kernel for to its ``reference`` twin."""

import platform

from numba.core.registry import cpu_target

from lowprec.kernels.cpu.grouping import sum_rows
from lowprec.kernels.cpu.init import init_rows_
from lowprec.kernels.cpu.lookup import bag_entries, gather, pool
from lowprec.kernels.cpu.pointwise import pointwise_, round_
from lowprec.kernels.cpu.step import dense_step_, sparse_step_

__all__ = [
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


def is_usable() -> bool:
    """Return False on x86 without F16C, where LLVM would call fp16 routines that Numba lacks."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return platform.machine().lower() not in ("x86_64", "amd64") or "+f16c" in features
