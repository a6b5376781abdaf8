"""When each row of a ZCH table last changed hands.

A gradient, an optimizer's state or a worker's index is right as of some time. The stamps tell which of its
rows have gone to other ids since.
"""

import itertools
from array import array

import torch
from torch import Tensor

from lowprec.kernels.devices import backend_of
from lowprec.kernels.groups import fill_rows_

_HALF = 2**31  # a stamp is the low 32 bits of a time, so times compare only within half of that range

now = itertools.count(1).__next__  # each call gives a later time than all before it in this process


def as_stamp(time: int) -> int:
    """Return the int32 that stands for a time."""
    return (time + _HALF) % (2 * _HALF) - _HALF


class Stamps:
    """``values`` has an int32 for each row, which is 0 until it first changes hands."""

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self.latest = array("q", [0])  # the time of the last change, where a kernel can write it

    def mark(self, rows: Tensor | slice) -> None:
        """Note that ``rows`` change hands now. A row of -1 is none."""
        self.latest[0] = time = now()
        if isinstance(rows, slice):
            self.values[rows] = as_stamp(time)
        else:
            fill_rows_(self.values, rows, as_stamp(time))

    def are_after(self, rows: Tensor | slice, time: int, until: int | None = None) -> Tensor:
        """Return whether each of ``rows`` last changed hands after ``time``, and no later than ``until``."""
        stamps = self.values[rows if isinstance(rows, slice) else rows.to(self.values.device)]
        ages, longest = stamps - as_stamp(time), min((until or self.latest[0]) - time, _HALF - 1)
        found = (ages > 0) & (ages <= longest) & (stamps != 0)
        return found if isinstance(rows, slice) else found.to(rows.device) & (rows >= 0)

    def rows_after(self, time: int, extent: int, until: int | None = None) -> Tensor:
        """Return the rows of which ``are_after`` holds. On a device, -1 takes the place of each other row."""
        found = self.are_after(slice(extent), time, until)
        if backend_of(found.device) == "cpu":
            return found.nonzero().view(-1)
        return torch.arange(len(found), device=found.device).where(found, -1)
