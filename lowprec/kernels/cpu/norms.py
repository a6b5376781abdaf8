"""The norm of each gradient of a lookup, in one call and with no copy. Clipping asks for them all."""

import math
from array import array
from functools import lru_cache
from typing import NamedTuple

from numba import float32, float64

from lowprec.kernels.cpu.codec import Table
from lowprec.kernels.cpu.compiler import Doubles, Width
from lowprec.kernels.cpu.gradients import Spread, given_at
from lowprec.kernels.cpu.grouping import Sort, Sorting, groups_of, is_sorted, sorted_of, sum_group
from lowprec.kernels.cpu.launch import stage
from lowprec.kernels.cpu.simd import LANES, address_of, fill, load, stack, total
from lowprec.kernels.cpu.step import MAX_WIDTH
from lowprec.kernels.descriptors import FP32


class _Measuring(NamedTuple):
    sorting: Sorting
    norms: Doubles


def norm_of(spread: Spread, number: int) -> float | None:
    """Return the 2-norm of a table's gradient, or None if some rows are too wide for the kernel."""
    if spread.norms is None and max(spread.widths) <= MAX_WIDTH:
        norms = array("d", [0] * len(spread.widths))
        _sort(spread.heights, spread.widths).run(spread.records, 64, True, norms.buffer_info()[0])
        spread.norms = norms
    return None if spread.norms is None else spread.norms[number] * abs(spread.factor(number))


@lru_cache(maxsize=256)
def _sort(heights: tuple[int, ...], widths: tuple[int, ...]) -> Sort:
    return Sort(heights, [_measure.over(list(enumerate(widths)))])


def _whole_table(_number: int, _width: int, call: _Measuring) -> tuple[int, int]:
    return 1 if is_sorted(call.sorting) else 0, 0


@stage(_whole_table)
def _measure(_first: int, _last: int, number: int, width: Width, call: _Measuring) -> None:
    """Rows are added in ascending order, so the number of threads changes no bit."""
    gradient, squares = sorted_of(number, call.sorting), 0.0
    values = Table(given_at(call.sorting.records[number]).values, FP32, -1, width)
    row = address_of(stack(float32, width))
    for partition in range(gradient.partitions):
        groups = groups_of(gradient, partition)
        for i in range(groups.size):
            sum_group(row, values, groups, i, float32(1))
            lanes = fill(0, float32)
            for column in range(0, width, LANES):
                x = load(row + 4 * column, float32, width - column)
                lanes = lanes + x * x
            squares += float64(total(lanes))
    call.norms[number] = math.sqrt(squares)
