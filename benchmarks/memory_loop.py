"""The least that a sparse step can cost on one thread: a loop that only touches the memory that it must."""

from typing import Any

import numba
import torch
from harness import Contender
from numba import uint16, uint32

from lowprec.kernels.cpu.simd import LANES, fill, first_lane, load, prefetch, store
from lowprec.kernels.memory import empty_table

_AHEAD = 24
_LINE = 64


def memory_loop(rows: int, width: int) -> Contender:
    """Read each id's bf16 row, and then rewrite it and its four bytes of state, with prefetching."""
    table = empty_table((rows, width), torch.int16, "cpu").zero_()
    state = empty_table((rows,), torch.int32, "cpu").zero_()
    return Contender(
        "the bare memory loop", lambda ids: _touch(table.data_ptr(), state.data_ptr(), 2 * width, ids.numpy())
    )


@numba.njit
def _touch(table: int, state: int, size: int, ids: Any) -> int:
    total, last = fill(0, uint16), len(ids) - 1
    for i in range(len(ids)):
        for line in range(0, size, _LINE):
            prefetch(table + size * ids[min(i + _AHEAD, last)] + line)
        for at in range(table + size * ids[i], table + size * (ids[i] + 1), 2 * LANES):
            total = total + load(at, uint16, LANES)
    for i in range(len(ids)):
        ahead = ids[min(i + _AHEAD, last)]
        prefetch(state + 4 * ahead)
        for line in range(0, size, _LINE):
            prefetch(table + size * ahead + line)
        for at in range(table + size * ids[i], table + size * (ids[i] + 1), 2 * LANES):
            store(at, load(at, uint16, LANES) + 1, LANES)
        store(state + 4 * ids[i], load(state + 4 * ids[i], uint32, 1) + 1, 1)
    return first_lane(total)
