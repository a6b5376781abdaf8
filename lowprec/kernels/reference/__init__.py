"""Rounding, lookups and steps in plain torch: their definition, and the back end of last resort."""

from lowprec.kernels.reference.init import init_rows_
from lowprec.kernels.reference.lookup import bag_entries, gather, pool, sum_rows
from lowprec.kernels.reference.rounding import round_, round_integer
from lowprec.kernels.reference.rows import scatter_
from lowprec.kernels.reference.update import dense_step_, pointwise_, sparse_step_

__all__ = [
    "bag_entries",
    "dense_step_",
    "gather",
    "init_rows_",
    "pointwise_",
    "pool",
    "round_",
    "round_integer",
    "scatter_",
    "sparse_step_",
    "sum_rows",
]
