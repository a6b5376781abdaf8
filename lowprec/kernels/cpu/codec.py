"""How a table's rows are decoded and encoded. Every lookup and every rule goes through these."""

from typing import Any, NamedTuple

from lowprec.kernels.cpu import floats
from lowprec.kernels.cpu.compiler import Constant, Width, inlined


class Table(NamedTuple):
    """A ``Descriptor``, inside a kernel."""

    address: int
    codec: Constant
    num_rows: int
    width: Width


@inlined
def fetch(table: Table, row: int, column: int, count: int) -> None:
    """Start loading ``count`` elements of a row. Any row is safe."""
    floats.fetch(_elements(table), row * table.width + column, count)


@inlined
def decode(table: Table, row: int, column: int) -> Any:
    """Return 16 values of a row from ``column`` on, with zeros past its end."""
    return floats.read(_elements(table), row * table.width + column, table.width - column)


@inlined
def encode(table: Table, row: int, column: int, x: Any) -> None:
    """Store up to 16 values of a row, rounding to nearest."""
    floats.write(_elements(table), row * table.width + column, table.width - column, x)


@inlined
def encode_rounded(table: Table, row: int, column: int, x: Any, draws: Any) -> None:
    """Store up to 16 values of a row, rounding stochastically with 16-bit ``draws``."""
    floats.write_rounded(_elements(table), row * table.width + column, table.width - column, x, draws)


@inlined
def _elements(table: Table) -> Any:
    return floats.Floats(table.address, table.codec)
