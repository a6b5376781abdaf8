"""The Numba back end. ``read``, ``spread``, ``start_rows_`` and ``step_rows_`` serve many tables."""

from lowprec.kernels.cpu.init import start_rows_
from lowprec.kernels.cpu.inputs import copied_offsets, copied_rows, offsets_of
from lowprec.kernels.cpu.lookup import read, spread
from lowprec.kernels.cpu.pointwise import pointwise_, round_
from lowprec.kernels.cpu.routing import route
from lowprec.kernels.cpu.single import (
    bag_entries,
    dense_step_,
    gather,
    init_rows_,
    pool,
    scatter_,
    sparse_step_,
    sum_rows,
)
from lowprec.kernels.cpu.step import MAX_WIDTH, step_rows_

__all__ = [
    "MAX_WIDTH",
    "bag_entries",
    "copied_offsets",
    "copied_rows",
    "dense_step_",
    "gather",
    "init_rows_",
    "offsets_of",
    "pointwise_",
    "pool",
    "read",
    "round_",
    "route",
    "scatter_",
    "sparse_step_",
    "spread",
    "start_rows_",
    "step_rows_",
    "sum_rows",
]
