"""The Triton back end. Each function hands what it has no kernel for to its ``reference`` twin."""

from lowprec.kernels.cuda.grouping import sum_rows
from lowprec.kernels.cuda.init import init_rows_
from lowprec.kernels.cuda.lookup import bag_entries, gather, pool
from lowprec.kernels.cuda.pointwise import pointwise_, round_
from lowprec.kernels.cuda.step import dense_step_, scatter_, sparse_step_

__all__ = [
    "bag_entries",
    "dense_step_",
    "gather",
    "init_rows_",
    "pointwise_",
    "pool",
    "round_",
    "scatter_",
    "sparse_step_",
    "sum_rows",
]
