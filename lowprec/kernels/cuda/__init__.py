"""The Triton back end. Each function hands what it has no kernel for to its ``reference`` twin."""

from lowprec.kernels.cuda.grouping import sum_rows
from lowprec.kernels.cuda.init import init_rows_, start_rows_
from lowprec.kernels.cuda.inputs import arranged, checked_rows, closed_offsets
from lowprec.kernels.cuda.lookup import bag_entries, gather, pool, read, spread
from lowprec.kernels.cuda.pointwise import pointwise_, round_
from lowprec.kernels.cuda.scaled import has_kernel
from lowprec.kernels.cuda.step import can_step, dense_step_, scatter_, sparse_step_, step_

__all__ = [
    "arranged",
    "bag_entries",
    "can_step",
    "checked_rows",
    "closed_offsets",
    "dense_step_",
    "gather",
    "has_kernel",
    "init_rows_",
    "pointwise_",
    "pool",
    "read",
    "round_",
    "scatter_",
    "sparse_step_",
    "spread",
    "start_rows_",
    "step_",
    "sum_rows",
]
