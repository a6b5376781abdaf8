"""The tables and the sizes that both commands print."""

from collections.abc import Iterator, Sequence

_BYTES = 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_COUNTS = 1000, ("", "k", "M", "G", "T", "P", "E")


def aligned(rows: list[list[str]], labels: int) -> Iterator[str]:
    """Pad columns: the first ``labels`` to the left, and the numbers after them to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(widths[i]) if i < labels else cell.rjust(widths[i]) for i, cell in enumerate(row))
        yield "  ".join(cells).rstrip()


def bytes_text(count: float) -> str:
    """Return a number of bytes in a unit that suits it.

    >>> bytes_text(1_234_567)
    '1.18 MiB'
    """
    return _text(count, *byte_unit(count))


def count_text(count: float) -> str:
    """Return a count in thousands, millions and so on."""
    return _text(count, *_unit(count, *_COUNTS))


def byte_unit(count: float) -> tuple[int, str]:
    """Return the size and the name of the unit that suits a number of bytes."""
    return _unit(count, *_BYTES)


def _unit(number: float, base: int, names: Sequence[str]) -> tuple[int, str]:
    power = sum(number >= base**power for power in range(1, len(names)))
    return base**power, names[power]


def _text(number: float, unit: int, name: str) -> str:
    return f"{number / unit:.{2 if unit > 1 else 0}f} {name}".rstrip()
