"""The Numba back end. ``Spread``, ``reader`` and ``table_steps`` serve many tables at once."""

from lowprec.kernels.cpu.gradients import Spread, record_of
from lowprec.kernels.cpu.init import start_rows_
from lowprec.kernels.cpu.inputs import copied_offsets, offsets_of
from lowprec.kernels.cpu.lookup import reader
from lowprec.kernels.cpu.norms import norm_of
from lowprec.kernels.cpu.pointwise import pointwise_, round_
from lowprec.kernels.cpu.routing import route
from lowprec.kernels.cpu.search import best_keys
from lowprec.kernels.cpu.single import (
    bag_entries,
    checked,
    dense_step_,
    gather,
    init_rows_,
    pool,
    scatter_,
    sparse_step_,
    sum_rows,
)
from lowprec.kernels.cpu.step import table_steps

__all__ = [
    "Spread",
    "bag_entries",
    "best_keys",
    "checked",
    "copied_offsets",
    "dense_step_",
    "gather",
    "init_rows_",
    "norm_of",
    "offsets_of",
    "pointwise_",
    "pool",
    "reader",
    "record_of",
    "round_",
    "route",
    "scatter_",
    "sparse_step_",
    "start_rows_",
    "sum_rows",
    "table_steps",
]
