"""How a table's rows are decoded and encoded. Every lookup and every rule goes through these.

A row is written in two moves: ``put`` for each 16 values, then ``commit``. Floats are stored at the
first. A packed row cannot be encoded until all of it is known, so its values wait in scratch space.
"""

from typing import NamedTuple

from lowprec.kernels.cpu import floats, scaled
from lowprec.kernels.cpu.compiler import Constant, Width, inlined
from lowprec.kernels.cpu.noise import noise_lanes
from lowprec.kernels.cpu.simd import Lanes, store
from lowprec.kernels.descriptors import INT4, INT8


class Table(NamedTuple):
    """A ``Descriptor``, inside a kernel."""

    address: int
    codec: Constant
    num_rows: int
    width: Width


class Draft(NamedTuple):
    """A row that is being written: the addresses of room for its float32 values, and of its draws."""

    scratch: int
    noise: int
    nearest: int


@inlined
def fetch(table: Table, row: int, column: int, count: int, to_write: bool = False) -> None:
    """Start loading ``count`` elements of a row. Any row is safe."""
    if not is_scaled(table):
        floats.fetch(_elements(table), row * table.width + column, count, to_write)
    elif column == 0:
        start, size = _start(table, row), row_bytes(table)
        for line in range(0, size, 64):
            floats.fetch_line(start + line, to_write)
        floats.fetch_line(start + size - 1, to_write)


@inlined
def decode(table: Table, row: int, column: int) -> Lanes:
    """Return 16 values of a row from ``column`` on, with zeros past its end."""
    if is_scaled(table):
        return scaled.decode(_start(table, row), _bits(table), table.width, column)
    return floats.read(_elements(table), row * table.width + column, table.width - column)


@inlined
def put(table: Table, row: int, column: int, x: Lanes, draft: Draft) -> None:
    """Give a row up to 16 new values."""
    at, left = row * table.width + column, table.width - column
    if is_scaled(table):
        store(draft.scratch + 4 * column, x, left)
    elif draft.nearest:
        floats.write(_elements(table), at, left, x)
    else:
        floats.write_rounded(_elements(table), at, left, x, noise_lanes(draft.noise + 2 * column, 1))


@inlined
def commit(table: Table, row: int, draft: Draft, is_new: bool) -> None:
    """Finish a row that has all its values. Unless it is new, one that held them already keeps its bits."""
    if is_scaled(table):
        start, bits = _start(table, row), _bits(table)
        if is_new or not scaled.holds(start, bits, table.width, draft.scratch):
            scaled.encode(start, bits, table.width, draft.scratch, draft.noise, draft.nearest)


@inlined
def row_bytes(table: Table) -> int:
    """Return the size of a row."""
    if is_scaled(table):
        return scaled.row_bytes(_bits(table), table.width)
    return table.width * floats.element_bytes(table.codec)


@inlined
def is_scaled(table: Table) -> bool:
    """Return whether the rows are packed."""
    return table.codec == INT8 or table.codec == INT4


@inlined
def _elements(table: Table) -> floats.Floats:
    return floats.Floats(table.address, table.codec)


@inlined
def _bits(table: Table) -> int:
    return 8 if table.codec == INT8 else 4


@inlined
def _start(table: Table, row: int) -> int:
    return table.address + row * row_bytes(table)
